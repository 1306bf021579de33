"""What a save must say before it writes: what it leaves out, deletes or contradicts."""

import fnmatch
import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydist.core.errors import PydistError, some
from pydist.core.formats.checkpoint import headers_in
from pydist.core.formats.claims import contradictions
from pydist.core.layouts.kinds.live import LiveLayout
from pydist.core.layouts.kinds.unsharded import Headers, worth_naming
from pydist.core.layouts.layout import Layout
from pydist.core.layouts.naming import recognise
from pydist.core.models.block_fp8 import SCALE
from pydist.core.models.quantized import plain_model
from pydist.core.models.spec import ModelSpec, listed_model, stored_form
from pydist.shell.checkpoints.folder import CONFIG, file_names, pickled_models, read_folder
from pydist.shell.checkpoints.pretrained import module_behind
from pydist.shell.checkpoints.reading import model_of_config
from pydist.tensors.weights.binding import Weights
from pydist.tensors.weights.modules import pretrained_in
from pydist.tensors.weights.transformers_mapping import trace_loading


def _not_replaced(old: Headers, layout: Layout, weights: Weights | None) -> Collection[str]:
    """The folder's tensors of which the new checkpoint has no counterpart, in any spelling."""
    left = {name for name in old if not name.endswith(SCALE)}
    for model in (stored_form(layout.model), layout.model):
        with suppress(PydistError):
            left -= set(recognise(model, left).values())
    if worth_naming(left) and (module := module_behind(layout, weights)) is not None:
        with suppress(PydistError):
            sources = trace_loading(module, old).sources
            left -= {source.name for each in sources.values() for source in each}
    return worth_naming(left)


def _claimed(config: dict[str, Any], weights: Weights | None, old: Headers) -> ModelSpec | None:
    """What a config describes. Failing that, the tensors that it stood beside, if any."""
    with suppress(ValueError):
        return model_of_config(config, pretrained_in(weights))
    return listed_model(old) if old else None


def old_weights_in(folder: Path) -> Iterator[str]:
    names = file_names(folder) if folder.is_dir() else []
    if others := [*pickled_models(names), *fnmatch.filter(names, "consolidated*.safetensors")]:
        yield f"{folder} also has {some(others)}, whose old weights some readers prefer"


def remarks(
    folder: Path, layout: Layout, weights: Weights | None, config_json: str | None
) -> Iterator[str]:
    yield from old_weights_in(folder)
    kept, old = None, dict[str, tuple[tuple[int, ...], str]]()
    if folder.is_dir():
        with suppress(PydistError):
            kept, stored = read_folder(folder)
            old = dict(headers_in(stored or {}))
    if lost := _not_replaced(old, layout, weights):
        yield f"this save deletes {some(lost)} from {folder}, and the new model has no such tensor"
    config, has_own = json.loads(config_json) if config_json else kept, config_json is not None
    # A model that was read from a config or from its files agrees with that config already.
    is_certain = config_json and layout.model.config_json and not isinstance(layout, LiveLayout)
    if not config or (is_certain and pretrained_in(weights) is None):
        return
    claimed = _claimed(config, weights, {} if has_own else old)
    if claimed and (faults := contradictions(claimed, plain_model(layout.model))):
        whose = f"the {CONFIG} that is saved" if has_own else f"the {CONFIG} that is already"
        yield f"{whose} in {folder} does not describe these tensors: {faults}"
