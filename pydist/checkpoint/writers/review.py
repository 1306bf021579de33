"""Refuses a save that would lose what its folder holds, or that would not open as it was saved."""

import fnmatch
import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from pydist.checkpoint.formats.adapters import ADAPTER_FILES, ADAPTER_SPEC
from pydist.checkpoint.formats.checkpoint import contradictions
from pydist.checkpoint.formats.file_names import (
    ADAPTER_CONFIG,
    CONFIG,
    distributed_shards,
    pickled_models,
)
from pydist.checkpoint.formats.training_state import MODEL, POINTER, EntryKind
from pydist.checkpoint.readers.huggingface import read_config, read_folder, without_file_name
from pydist.checkpoint.readers.pretrained import module_behind
from pydist.checkpoint.readers.reading import model_of_config
from pydist.checkpoint.storage.base import ignoring_damage
from pydist.checkpoint.storage.paths import StoredPath
from pydist.checkpoint.writers.aux_files import AuxFiles, FileName
from pydist.checkpoint.writers.states import is_known, require_replaceable, states_at_stake
from pydist.core.errors import PydistError, abbreviate
from pydist.core.layouts.kinds.live import LiveLayout
from pydist.core.layouts.kinds.unsharded import Headers, worth_naming
from pydist.core.layouts.layout import Layout
from pydist.core.layouts.naming import recognise
from pydist.core.memo import recall
from pydist.core.models.block_fp8 import SCALE_SUFFIX
from pydist.core.models.quantized import plain_model
from pydist.core.models.spec import ModelSpec, listed_model, model_without, stored_form
from pydist.integrations.transformers.mapping import trace_loading
from pydist.shell.collective import Collective
from pydist.weights.binding.binding import Weights
from pydist.weights.binding.modules import class_of, pretrained_in

_PICKLES_INDEX = "pytorch_model.bin.index.json"
_SHARD_WITH_TOKEN = re.compile(r"model-\d+-of-\d+-[0-9a-f]{8}\.safetensors")
_OR_OVERWRITE = "save to another folder, or pass overwrite=True (--overwrite)"


class Replacement(NamedTuple):
    """What a save puts in the place of what its folder holds."""

    overwrite: bool
    state_entries: Mapping[str, EntryKind] | None = None
    """The kind of each entry of the new training state. None for a plain checkpoint."""
    superseded: tuple[StoredPath, ...] = ()
    """On rank 0, other folders whose states the new one stands in for, with the latest first."""

    def require_allowed(self, folder: StoredPath) -> None:
        """Refuse to replace a training state that is not this process's to replace."""
        if self.overwrite:
            return
        entries = self.state_entries
        states = states_at_stake(folder, is_state=entries is not None)
        # A step that is only superseded stays, so it may be another run's. But a resumed run
        # would miss the entries that the new step lacks.
        for latest in self.superseded[:1]:
            states += [
                state for state in states_at_stake(latest, is_state=True) if is_known(state.name)
            ]
        require_replaceable(states, {MODEL: "module"} if entries is None else entries)


class NewModel(NamedTuple):
    """The model that becomes the folder's checkpoint."""

    layout: Layout
    weights: Weights | None
    aux_files: AuxFiles
    is_copy: bool = False
    """Whether its config and its tensors come from one checkpoint, and agree as they did there."""


class ReviewOutcome(NamedTuple):
    """What a review has decided about a save that it allows."""

    omits_config: bool = False
    """Whether the new config was only a guess, and does not describe the tensors."""
    stale_files: tuple[FileName, ...] = ()
    """Files that belong to the old model. They are removed once the new one is committed."""

    def files_to_write(self, aux_files: AuxFiles) -> AuxFiles:
        """The small files to save, which are those given, less a config that does not fit."""
        return aux_files._replace(config_json=None) if self.omits_config else aux_files


def _other_formats(names: Collection[str]) -> list[str]:
    """Weights that some readers take in place of those that the index lists."""
    consolidated = fnmatch.filter(names, "consolidated*.safetensors")
    return [*pickled_models(names), *consolidated, *distributed_shards(names)]


def _adapter_of_state(folder: StoredPath) -> list[str]:
    """The files of the adapter that `save_state` has put beside the folder's state, if it has."""
    names = folder.names() if folder.is_dir() else []
    is_ours = ADAPTER_SPEC in names and POINTER in names
    return [name for name in ADAPTER_FILES if is_ours and name in names]


def _has_safetensors(folder: StoredPath) -> bool:
    """Whether a folder has any weights, but for a state's adapter and a killed save's shards."""
    names = set(folder.names()).difference(_adapter_of_state(folder))
    files = [name for name in names if name.endswith(".safetensors")]
    if folder.storage.is_remote and not any(name.endswith(".index.json") for name in names):
        return not all(map(_SHARD_WITH_TOKEN.fullmatch, files))
    return bool(files)


def holds_weights(folder: StoredPath) -> bool:
    """Whether a save to the folder replaces any weights, be they a model's or a state's."""
    has_model = _has_safetensors(folder) or pickled_models(folder.names())
    return bool(has_model or states_at_stake(folder, is_state=True))


def _not_replaced(old: Headers, new: NewModel) -> list[str]:
    """The folder's tensors of which the new model has no counterpart, in any spelling."""
    unmatched = old.keys() - new.layout.model.shapes.keys()
    unmatched = {name for name in unmatched if not name.endswith(SCALE_SUFFIX)}
    for model in (stored_form(new.layout.model), new.layout.model):
        with suppress(PydistError):
            unmatched -= set(recognise(model, unmatched).values())

    # transformers' loader may know further names, such as those of an older release.
    module = module_behind(new.layout, new.weights) if worth_naming(unmatched) else None
    if module is not None:
        with suppress(PydistError):
            for sources in trace_loading(module, old).sources.values():
                unmatched -= {source.name for source in sources}
    return worth_naming(unmatched)


def _model_claimed_by(config: dict[str, Any], new: NewModel) -> ModelSpec | None:
    """The model that a config describes, or None if neither a table nor transformers knows it."""
    with suppress(ValueError):
        return model_of_config(config, pretrained_in(new.weights))
    return None


def _faults_of(claimed: ModelSpec, new: NewModel) -> str:
    """How a config's model differs from the new one. Empty if it opens as it was saved.

    A part that is added beside the config's own, such as a value head, changes none of them.
    """
    saved = plain_model(new.layout.model)
    if not contradictions(claimed, saved):
        return ""
    saved = stored_form(saved)
    known_names = recognise(stored_form(claimed), saved.shapes).values()
    known_parts = {name.partition(".")[0] for name in known_names}
    added = [name for name in saved.shapes if name.partition(".")[0] not in known_parts]
    return contradictions(claimed, model_without(saved, added) if known_parts else saved)


def _own_faults(new: NewModel) -> str:
    claimed = _model_claimed_by(json.loads(new.aux_files.config_json or "{}"), new)
    return _faults_of(claimed, new) if claimed else ""


def _own_config_fits(new: NewModel) -> bool:
    """Whether the config that comes with the model may be saved. A wrong one is never saved."""
    is_pretrained = pretrained_in(new.weights) is not None
    was_read = new.layout.model.config_json and not isinstance(new.layout, LiveLayout)
    if new.is_copy or (was_read and not is_pretrained):
        return True

    # Of the module, only its class and its config's count.
    module = pretrained_in(new.weights)
    key = (
        new.aux_files.config_json,
        None if module is None else (class_of(module), type(module.config)),
    )
    faults = recall(new.layout.model, "faults of its config", key, partial(_own_faults, new))
    if faults and is_pretrained:
        raise PydistError(
            f"the model's config does not describe these tensors: {faults}. from_pretrained would "
            "open another model; correct the config, or pass the model's state_dict() to save the "
            "tensors with no config"
        )
    # Any other module merely has a `config`, which may be that of a model inside it.
    return not faults


def _is_kept_config_stale(
    folder: StoredPath, old: Headers, new: NewModel, *, overwrite: bool
) -> bool:
    """Whether the folder's config must go, where the new model brings none."""
    config = None
    with ignoring_damage():
        config = without_file_name(read_config(folder, folder.names()))
    if not config:
        return False

    # Of an unknown config, all that is known is the tensors beside which it stood.
    claimed = _model_claimed_by(config, new)
    described = claimed
    if described is None and old:
        described = listed_model(old)
    faults = _faults_of(described, new) if described else ""
    if faults and not overwrite:
        raise PydistError(
            f"the {CONFIG} that is already in {folder} does not describe these tensors: {faults}. "
            f"Put the right config there first, {_OR_OVERWRITE}"
        )
    return bool(faults and claimed)


def _require_no_adapter(folder: StoredPath, names: Collection[str], new: NewModel) -> None:
    """Refuse to save a model beside an adapter that was trained for other weights."""
    # Tensors that keep peft's own names are opened only by pydist, which applies no adapter.
    has_peft_names = any(".base_layer." in name for name in new.layout.model.shapes)
    if ADAPTER_CONFIG in names and not has_peft_names:
        raise PydistError(
            f"{folder} has an {ADAPTER_CONFIG}, so from_pretrained would apply that adapter on "
            "top of the saved weights; save to another folder, or move the adapter out"
        )


def _stale_copies(folder: StoredPath, names: Collection[str], *, overwrite: bool) -> list[str]:
    """The old model's copies in other formats, which only `overwrite` allows a save to delete."""
    copies = _other_formats(names)
    if copies and not overwrite:
        raise PydistError(
            f"{folder} also has {abbreviate(copies)}, whose old weights some readers would take in "
            f"place of the new ones; {_OR_OVERWRITE} to delete them"
        )
    if copies and _PICKLES_INDEX in names:
        copies.append(_PICKLES_INDEX)
    return copies


def _old_headers(folder: StoredPath) -> Headers:
    """The shapes and dtypes of the tensors that a folder holds."""
    with ignoring_damage():  # What cannot be read is what a killed save has left.
        _, stored = read_folder(folder)
        return stored.headers if stored else {}
    return {}


def _review_model(folder: StoredPath, new: NewModel, *, overwrite: bool) -> ReviewOutcome:
    """Check a new model against its own config, and then against what the folder holds."""
    has_config = new.aux_files.config_json is not None
    omits_config = has_config and not _own_config_fits(new)
    if not folder.is_dir():
        return ReviewOutcome(omits_config)

    names = folder.names()
    _require_no_adapter(folder, names, new)
    stale_files = _stale_copies(folder, names, overwrite=overwrite)

    old = _old_headers(folder)
    lost = [] if overwrite else _not_replaced(old, new)
    if lost:
        raise PydistError(
            f"this save would delete {abbreviate(lost)} from {folder}, and the new model has no "
            f"such tensor; {_OR_OVERWRITE}"
        )

    keeps_old_config = omits_config or not has_config
    if keeps_old_config and _is_kept_config_stale(folder, old, new, overwrite=overwrite):
        stale_files.append(CONFIG)
    return ReviewOutcome(omits_config, tuple(stale_files))


def _require_no_model(folder: StoredPath) -> None:
    """Refuse to replace a model by a training state that has none."""
    if folder.is_dir() and _has_safetensors(folder):
        raise PydistError(
            f'{folder} holds a model, and this state has no "model" to replace it; '
            f"{_OR_OVERWRITE} to delete the model"
        )


def review_folder(
    channel: Collective, folder: StoredPath, replacement: Replacement, new: NewModel | None
) -> ReviewOutcome:
    """Refuse a save before it writes anything, or say what it must do. Collective.

    `new` is None for a training state that has no model.
    """
    # Rank 0 may be outside the layout, and then has no module to look at.
    reviewer = new.layout.ranks[0] if new else 0
    with channel.all_or_refuse() as ballot:
        ballot.vote("overwrite", replacement.overwrite)
        if channel.rank == 0:
            if new is None and not replacement.overwrite:
                _require_no_model(folder)
            replacement.require_allowed(folder)
            if new is None:
                ballot.vote("review", ReviewOutcome(stale_files=tuple(_adapter_of_state(folder))))
        if new is not None and channel.rank == reviewer:
            ballot.vote("review", _review_model(folder, new, overwrite=replacement.overwrite))
    ballot.require_same("overwrite")
    return ballot.values("review", ReviewOutcome)[0]
