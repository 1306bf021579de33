"""A Hugging Face config as plain JSON values."""

import json
from collections.abc import Mapping
from typing import Any, Protocol

from pydist.core.errors import PydistError


class ConfigObject(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


def plain_config(config: Mapping[str, object] | ConfigObject) -> dict[str, Any]:
    """A config as plain JSON values. A quantised model's is refused."""
    if not isinstance(config, Mapping) and not hasattr(config, "to_dict"):
        raise PydistError(
            f"a config is a mapping or a transformers config, not {type(config).__name__}; "
            "for a folder or a hub name, use read_model"
        )
    given = dict(config) if isinstance(config, Mapping) else config.to_dict()
    try:
        text = json.dumps(given, default=lambda value: str(value).removeprefix("torch."))
    except (TypeError, ValueError, RecursionError) as error:
        raise PydistError(f"the config cannot be written as JSON: {error}") from error
    values: dict[str, Any] = json.loads(text)
    if values.get("quantization_config"):
        raise PydistError(
            "the config has a quantization_config, and pydist does not move quantised weights; "
            "use the unquantised checkpoint"
        )
    return values
