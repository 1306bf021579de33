"""The small files of a stored adapter: peft's config, and pydist's own description.

peft's config gives ranks and scales as patterns, which only a model can resolve. The description
has them resolved, so that an adapter goes from its files to an engine with no model and no peft.
"""

from collections.abc import Mapping

from pydantic import ValidationError

from pydist.checkpoint.formats.file_names import ADAPTER_CONFIG
from pydist.core.errors import PydistError
from pydist.core.models.adapter import AdapterSpec

ADAPTER_SPEC = "adapter_spec.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
"""peft opens an adapter only from this one file, and knows no index."""
ADAPTER_FILES = (ADAPTER_WEIGHTS, ADAPTER_CONFIG, ADAPTER_SPEC)


def adapter_files(spec: AdapterSpec) -> dict[str, bytes]:
    """The files that go beside an adapter's tensors, by name."""
    return {
        ADAPTER_CONFIG: spec.config_json.encode(),
        ADAPTER_SPEC: spec.model_dump_json().encode(),
    }


def adapter_in(files: Mapping[str, bytes]) -> AdapterSpec | None:
    """The adapter that a stored model's small files describe, or None if it is no adapter."""
    if ADAPTER_SPEC not in files:
        return None
    try:
        return AdapterSpec.model_validate_json(files[ADAPTER_SPEC])
    except ValidationError as error:
        raise PydistError(f"{ADAPTER_SPEC} is damaged: {error}") from None
