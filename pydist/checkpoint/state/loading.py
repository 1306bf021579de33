"""`load_state`: fills a run's objects from a saved state, in whatever layout they now have.

A load has two halves. In the first, the ranks match each entry with what was saved, and list the
writes that would restore it. Whatever can be refused is refused there. The second runs the writes.
"""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pydist._warnings import warn
from pydist.checkpoint.formats.training_state import MODEL, Kind
from pydist.checkpoint.formats.urls import without_secrets
from pydist.checkpoint.readers.dispatch import contents_of
from pydist.checkpoint.readers.folder import PathLike
from pydist.checkpoint.readers.foreign import ChunkedReader
from pydist.checkpoint.readers.reading import model_in
from pydist.checkpoint.state.entries.optimizers import gather_parameters, torch_optimizer
from pydist.checkpoint.state.entries.state_dicts import is_flat_state_dict
from pydist.checkpoint.state.foreign import state_in
from pydist.checkpoint.state.modules import (
    Layouts,
    Placed,
    arrangements_of,
    kinds_in,
    layout_for,
    place,
)
from pydist.checkpoint.state.restoring import Restorer
from pydist.checkpoint.state.restoring_objects import ObjectRestorer
from pydist.checkpoint.state.restoring_optimizers import OptimizerRestorer
from pydist.checkpoint.state.saved import Own, Saved, open_own
from pydist.checkpoint.storage.pending import wait_before_reading
from pydist.core.errors import PydistError, some
from pydist.core.models.function import allowed_names
from pydist.core.models.skipping import Skip
from pydist.core.models.spec import ModelSpec
from pydist.integrations.megatron import module as megatron
from pydist.shell.channel import Collective, collective
from pydist.shell.groups import Group
from pydist.shell.timeouts import TIMEOUT, Timeout, as_timedelta


def _open(path: Path, model: ModelSpec | None, allow_different: Collection[str]) -> Saved:
    if not path.is_dir():
        raise PydistError(f"{without_secrets(path)} is no folder")
    own = open_own(path)
    if own is not None:
        return own
    contents = contents_of(path, model, allow_different=allow_different)
    if isinstance(contents, ChunkedReader):
        return state_in(contents)
    raise PydistError(f"{path} has no training state; load_checkpoint reads a model alone")


def _saved_model(path: Path, module: object, allow_different: Collection[str]) -> ModelSpec | None:
    """Megatron's modules do not know their model, and the files may."""
    if not megatron.chunks_of(megatron.as_one_module(module)):
        return None
    contents = _open(path, None, allow_different).module(MODEL, has_adapters=False)
    return model_in(contents, path) if contents.config else None


class _Loader:
    """The first half of a load. Every method is collective.

    Args:
        channel: The load.
        saved: The state that is loaded.
        state: The live entries.
        kinds: What each of those is.
        skip: What the caller means not to load.
    """

    def __init__(
        self,
        channel: Collective,
        saved: Saved,
        state: Mapping[str, object],
        kinds: Mapping[str, Kind],
        skip: Skip,
    ) -> None:
        self._channel = channel
        self._saved = saved
        self._state = state
        self._kinds = kinds
        self._skip = skip
        # Other libraries' files do not say what kind of thing an entry was.
        self._saved_kinds = saved.entries() if isinstance(saved, Own) else {}
        self._is_same = False
        self.restorer = Restorer(saved, channel.rank, skip)
        self.values: dict[str, Any] = {}

    def _was_state_dict(self, name: str) -> bool:
        """Whether the save listed only the `state_dict()` of what is now listed itself."""
        entry = self._state[name]
        can_load = isinstance(entry, nn.Module) or torch_optimizer(entry) is not None
        return can_load and self._saved_kinds.get(name) == "value"

    def modules(self, placed_modules: Iterable[Placed], allow_different: Collection[str]) -> None:
        """Also takes the state dicts that stand for saved modules."""
        channel, saved = self._channel, self._saved
        with channel.all_or_raise() as ballot:
            values = (name for name, kind in self._kinds.items() if kind == "value")
            flat = (name for name in values if is_flat_state_dict(self._state[name]))
            ballot.vote("flat", [x for x in flat if self._saved_kinds.get(x, "module") == "module"])
        state_dicts = sorted(set().union(*ballot.values("flat", list[str])))
        modules = [placed for placed in placed_modules if not self._was_state_dict(placed.name)]
        modules += (place(channel, name, self._state[name], None, None) for name in state_dicts)
        modules.sort(key=lambda placed: placed.name)
        self.values |= {name: self._state[name] for name in state_dicts}

        arrangements = arrangements_of(channel, modules)
        has_size = channel.size == saved.size
        is_all_same = has_size and saved.arrangement in (None, arrangements.whole)
        is_same = {
            name: is_all_same or saved.arrangement_of(name) == arrangement
            for name, arrangement in arrangements.by_module.items()
        }
        self._is_same = has_size and all(is_same.values())
        with channel.all_or_raise():
            for placed in modules:
                self.restorer.module(placed, allow_different, is_same=is_same[placed.name])

    def others(self, any_size: Skip, generators: bool | None) -> None:
        """Optimizers come first, since their schedulers follow their groups."""
        objects = ObjectRestorer(self._channel, self.restorer, any_size, is_same=self._is_same)
        left = {x: kind for x, kind in self._kinds.items() if x not in self.restorer.modules}
        for name, kind in left.items():
            if kind in ("module", "optimizer") and self._was_state_dict(name):
                objects.saved_as_state_dict(name, self._state[name])
            elif kind == "optimizer":
                self._optimizer(name, objects)

        for name, kind in left.items():
            entry, saved_kind = self._state[name], self._saved_kinds.get(name, kind)
            if kind == "object":
                objects.stateful(name, "value" if saved_kind == "value" else kind, entry)
            elif kind == "generator":
                objects.generator(name, entry)
            elif kind == "value":
                with self._channel.all_or_raise():
                    if saved_kind != kind:
                        raise PydistError(
                            f"{name!r} is a saved {saved_kind} in {self._saved.path}, and no plain "
                            f"value; list the {saved_kind} itself"
                        )
                self.values[name] = objects.value(name, entry)

        resumes = self._unlisted(objects)
        saved_generators = self._saved.generators()
        if saved_generators and (resumes if generators is None else generators):
            objects.global_generators(saved_generators)

    def _optimizer(self, name: str, objects: ObjectRestorer) -> None:
        optimizer = self._state[name]
        with self._channel.all_or_raise() as ballot:
            restorer = OptimizerRestorer(self.restorer, name, optimizer)
            restorer.prepare(ballot, is_same=self._is_same)
        with self._channel.all_or_raise():
            restorer.require_all_taken(ballot)
        if restorer.origins:
            objects.origins[id(torch_optimizer(optimizer))] = restorer.origins

    def _unlisted(self, objects: ObjectRestorer) -> bool:
        """Read the plain values that the state does not list. Returns whether the run resumes.

        It does not if the load takes only weights out of more, as for evaluation.
        """
        saved = self._saved
        with self._channel.all_or_raise():
            entries = saved.entries().items()
            unlisted = {name: kind for name, kind in entries if name not in self._kinds}
            takes_only_weights = all(kind in ("module", "value") for kind in self._kinds.values())
            leaves_out = any(kind != "value" for kind in unlisted.values())
            resumes = not (takes_only_weights and leaves_out)

            wanted = [name for name in unlisted if not self._skip.matches(name)]
            names = [name for name in wanted if unlisted[name] == "value"]
            names = [name for name in names if objects.can_return(name, resumes=resumes)]
            unused = [name for name in wanted if name not in names]
            if unused:
                warn(f"{saved.path} also has {some(unused, 12)}, which the state has no place for")
        for name in names:
            self.values[name] = objects.value(name, None)
        return resumes


def load_state(
    path: PathLike,
    state: Mapping[str, object],
    *,
    layout: Layouts | None = None,
    model: ModelSpec | None = None,
    group: Group | None = None,
    timeout: Timeout = TIMEOUT,
    skip: str | Iterable[str] = (),
    any_size: str | Iterable[str] = (),
    allow_different: str | Iterable[str] = (),
    generators: bool | None = None,
) -> dict[str, Any]:
    """Fill a run's objects in place, in any layout, and return its plain values. Collective.

    A listed entry gets all that was saved of it, or the load is refused. A warning names the saved
    entries that are not listed.

    Args:
        path: A folder from `save_state`, or one of DCP's, Megatron's or verl's.
        state: As for `save_state`. Plain values may be left out, and optimizers need no first step.
            The tensors of a state dict are filled in place.
        layout: As for `save_state`.
        model: For Megatron's modules or files. By default, that of the saved config.
        group: By default the default process group.
        timeout: The longest wait for another rank, in seconds or as a timedelta.
        skip: Shell-style patterns of what is meant not to be loaded: entries, an optimizer's keys
            as in "optimizer.weight_decay", and tensors or parameters that only one side has.
        any_size: Patterns of entries that each rank saved for itself, and that are right in another
            layout all the same. Rank r gets what rank r modulo the old size saved.
        allow_different: Settings in which a model's config may differ from the saved one, such as
            "rope_theta".
        generators: Whether to restore the global random generators. By default they are, unless
            the load takes only weights out of a state that has more.

    Raises:
        PydistError: The files are broken, or do not fit an entry. Nothing has been written, unless
            an object's own `load_state_dict` has failed.
        RankError: Another rank failed.

    Example:
        >>> pydist.save_state("run", {"model": torch.nn.Linear(3, 2), "step": 7})
        >>> pydist.load_state("run", {"model": torch.nn.Linear(3, 2)})
        {'step': 7}
    """
    with collective(group, "load_state", as_timedelta(timeout)) as channel:
        kinds = kinds_in(channel, state, layout)
        with channel.all_or_raise() as ballot:
            skipped, fits_any_size = Skip(skip), Skip(any_size)
            allowed = allowed_names(allow_different)
            if not isinstance(generators, bool | None):
                raise PydistError(f"generators must be True, False or None, not {generators!r:.60}")
            options = (skipped.patterns, fits_any_size.patterns, generators)
            ballot.vote("skip, any_size and generators", options)
            wait_before_reading(path)
            folder = Path(path).expanduser()
            if not (model or layout_for(MODEL, layout)):
                model = _saved_model(folder, state.get(MODEL), allowed)
        ballot.require_same("skip, any_size and generators")

        # A pattern that is meant for tensors, such as "*", must not drop a listed entry.
        kinds = {name: kind for name, kind in kinds.items() if name not in skipped.patterns}
        gather_parameters(state[name] for name in kinds)
        module_names = [name for name, kind in kinds.items() if kind == "module"]
        modules = {name: place(channel, name, state[name], layout, model) for name in module_names}
        with channel.all_or_raise() as ballot:
            live_model = modules[MODEL].layout.model if MODEL in modules else None
            saved = _open(folder, model or live_model, allowed)
            ballot.vote("which save they see", saved.token)
        ballot.require_same("which save they see")

        loader = _Loader(channel, saved, state, kinds, skipped)
        loader.modules(modules.values(), allowed)
        loader.others(fits_any_size, generators)
        try:
            with channel.all_or_raise(), torch.no_grad():
                for write in loader.restorer.writes:
                    write()
        except BaseException as error:
            vars(error)["destination"] = "partial"
            raise
        saved.mark_loaded()
    return loader.values
