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
from pydist.core.job.ballot import Ballot
from pydist.core.layouts.kinds.live import LiveLayout
from pydist.core.layouts.kinds.unsharded import Headers, worth_naming
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.layouts.naming import recognise
from pydist.core.models.block_fp8 import SCALE
from pydist.core.models.quantized import plain_model
from pydist.core.models.spec import ModelSpec, listed_model, stored_form
from pydist.core.planning.planner import Planner
from pydist.core.planning.replicas import replicas_of
from pydist.shell.checkpoints.folder import CONFIG, file_names, pickled_models, read_folder
from pydist.shell.checkpoints.pretrained import module_behind
from pydist.shell.checkpoints.reading import model_of_config
from pydist.shell.sync.verification import unequal_replicas, vote_on_replicas
from pydist.tensors.copying.scratch import Scratch
from pydist.tensors.weights.binding import Bound, Weights
from pydist.tensors.weights.modules import has_adapters, pretrained_in
from pydist.tensors.weights.transformers_mapping import trace_loading

_SAMPLE_NUMEL = 1 << 16
"""Enough of a tensor to tell two layers apart, at no cost to a save."""


def vote_on_weights(
    ballot: Ballot, layout: Layout, weights: Weights | None, rank: int, *, has_state: bool
) -> None:
    """Check the weights before the first file, and not at the last."""
    if has_adapters(weights):
        raise PydistError(
            "this is a peft model, and from_pretrained would find none of its weights in the "
            "folder; save merge_and_unload() for the whole model, call its own save_pretrained "
            "for the adapters, or pass its state_dict() for a folder that only pydist reopens"
        )
    planner = Planner(layout, [layout], None, None)
    bound = Bound(weights, end := planner.ends(rank)[0], "source")
    bound.check_settings()
    ballot.vote("the layout", planner.digest)
    replicas = replicas_of(planner.source, end.shard, planner.moves)
    vote_on_replicas(ballot, replicas, bound.memory, Scratch(), _SAMPLE_NUMEL)
    if strays := bound.stray_parameters():
        raise PydistError(
            f"the layout has no place for the parameters {some(strays)}, which would be lost; "
            "if that is meant, pass a mapping without them"
        )
    unsaved = [x for x in map(str, bound.unplaced()) if not x.endswith("_extra_state")]
    ballot.vote("unsaved", [] if has_state else unsaved)


def remarks_on_weights(ballot: Ballot, layout: Layout) -> Iterator[str]:
    if unsaved := dict.fromkeys(n for names in ballot.values("unsaved", list[str]) for n in names):
        yield f"{some(unsaved, 12)} will not be saved: the layout has no such tensor"
    if unequal := unequal_replicas(ballot, index_of(layout)):
        first, second = next(iter(unequal.values()))
        yield (
            f"{some(unequal)} differs between ranks {first} and {second}, which the layout calls "
            "replicas, and only one is saved; pipeline stages must not give layers the same name"
        )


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
