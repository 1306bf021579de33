"""`load_state`: fills a run's objects from a saved state, in whatever layout they now have.

A load has two halves. In the first, the ranks match each entry with what was saved, and list the
writes that would restore it. Whatever can be refused is refused there. The second runs the writes.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from pydist._warnings import warn
from pydist.checkpoint.formats.training_state import MODEL, EntryKind
from pydist.checkpoint.readers.dispatch import read_checkpoint
from pydist.checkpoint.readers.reading import model_in
from pydist.checkpoint.state import foreign, foreign_megatron  # noqa: F401  They register states.
from pydist.checkpoint.state.entries.state_dicts import is_flat_state_dict
from pydist.checkpoint.state.entries.wrappers import has_optimizer_class, torch_optimizer
from pydist.checkpoint.state.modules import (
    Layouts,
    ModuleEntry,
    gather_arrangements,
    given_layout,
    require_same_entries,
    take_module,
    take_modules,
    vote_on_entries,
)
from pydist.checkpoint.state.restoring import LoadPlan
from pydist.checkpoint.state.restoring_objects import ObjectRestorer
from pydist.checkpoint.state.restoring_optimizers import add_optimizer
from pydist.checkpoint.state.saved import Loader, SavedState, state_in
from pydist.checkpoint.storage.base import PathLike
from pydist.checkpoint.storage.lookup import stored_path
from pydist.checkpoint.storage.paths import StoredPath
from pydist.checkpoint.storage.pending import wait_before_reading
from pydist.core.errors import PydistError, abbreviate
from pydist.core.models.function import allowed_names
from pydist.core.models.names import SkipPatterns
from pydist.core.models.spec import ModelSpec
from pydist.integrations.megatron import module as megatron
from pydist.reshard.executor.progress import progress_bar
from pydist.shell.collective import Collective, collective
from pydist.shell.groups import GroupLike
from pydist.shell.timeouts import TIMEOUT, Timeout, as_timedelta


def _open_state(
    path: StoredPath, model: ModelSpec | None, allow_different: Collection[str]
) -> SavedState:
    """The training state in a folder, whichever library saved it."""
    if not path.is_dir():
        raise PydistError(f"{path} is no folder")
    reader = read_checkpoint(path, model, allow_different=allow_different, wants_state=True)
    state = state_in(reader)
    if state is None:
        raise PydistError(f"{path} has no training state; load_checkpoint reads a model alone")
    return state


def _saved_model(
    path: StoredPath, module: object, allow_different: Collection[str]
) -> ModelSpec | None:
    """The model of the saved config, if the module is Megatron's and so cannot tell its own."""
    if not megatron.chunks_of(megatron.as_one_module(module)):
        return None
    reader = _open_state(path, None, allow_different).module(MODEL, has_adapters=False)
    return model_in(reader, path) if reader.config else None


class _LoadPlanner:
    """The first half of a load. Every method whose name begins with `add` is collective.

    Args:
        channel: The load.
        saved: The state that is loaded.
        state: The live entries.
        kinds: The kind of each entry that is to be loaded.
        skip: What the caller means not to load.

    Attributes:
        plan: The writes.
        values: The plain values that the load returns.
    """

    def __init__(
        self,
        channel: Collective,
        saved: SavedState,
        state: Mapping[str, object],
        kinds: Mapping[str, EntryKind],
        skip: SkipPatterns,
    ) -> None:
        self._channel = channel
        self._saved = saved
        self._state = state
        self._kinds = kinds
        self._skip = skip
        # Other libraries' files do not say what kind of thing an entry was.
        self._saved_kinds = saved.entries() if saved.is_native else {}
        self._is_same_layout = False
        self.plan = LoadPlan(saved, channel.rank, skip)
        self.values: dict[str, Any] = {}

    def add_modules(
        self, live_modules: Iterable[ModuleEntry], allow_different: Collection[str]
    ) -> None:
        """Add the modules, and the state dicts that stand for saved modules. This comes first."""
        channel = self._channel
        saved = self._saved
        modules = [module for module in live_modules if not self._was_state_dict(module.name)]
        for name in self._state_dicts_of_modules():
            modules.append(take_module(channel, name, self._state[name]))
            self.values[name] = self._state[name]
        modules.sort(key=lambda module: module.name)

        arrangements = gather_arrangements(channel, modules)
        is_same_size = channel.size == saved.size
        is_all_unchanged = is_same_size and saved.arrangement in (None, arrangements.overall)
        is_unchanged = {
            name: is_all_unchanged or saved.arrangement_of(name) == arrangement
            for name, arrangement in arrangements.by_module.items()
        }
        self._is_same_layout = is_same_size and all(is_unchanged.values())
        with channel.all_or_raise():
            for module in modules:
                is_same_layout = is_unchanged[module.name]
                self.plan.add_module(module, allow_different, is_same_layout=is_same_layout)

    def add_other_entries(self, any_size: SkipPatterns, generators: bool | None) -> None:
        """Add all but the modules. The arguments are those of `load_state`."""
        objects = ObjectRestorer(
            self._channel, self.plan, any_size, is_same_layout=self._is_same_layout
        )
        kinds = {name: kind for name, kind in self._kinds.items() if name not in self.plan.modules}
        kinds |= dict.fromkeys(filter(self._was_object, kinds), "object")

        # Optimizers come first, since their schedulers follow their groups.
        for name, kind in kinds.items():
            if kind in ("module", "optimizer") and self._was_state_dict(name):
                objects.add_owner_of_state_dict(name, self._state[name])
            elif kind == "optimizer":
                self._add_optimizer(name, objects)

        for name, kind in kinds.items():
            if kind == "object":
                # The save may have listed only the object's `state_dict()`.
                was_value = self._saved_kinds.get(name) == "value"
                objects.add_object(name, "value" if was_value else "object", self._state[name])
            elif kind == "generator":
                objects.add_generator(name, self._state[name])
            elif kind == "value":
                self._add_listed_value(name, objects)

        resumes = self._add_unlisted_values(objects)
        restores_generators = resumes if generators is None else generators
        saved_generators = self._saved.generators()
        if saved_generators and restores_generators:
            objects.add_global_generators(saved_generators)

    def _was_object(self, name: str) -> bool:
        """Whether a wrapper around optimizers was saved only through its `state_dict`."""
        entry = self._state[name]
        if self._kinds[name] != "optimizer" or not hasattr(entry, "load_state_dict"):
            return False
        if self._saved.is_native:
            return self._saved_kinds.get(name) == "object"
        return not has_optimizer_class(entry)

    def _was_state_dict(self, name: str) -> bool:
        """Whether the save listed only the `state_dict()` of what is now listed itself."""
        entry = self._state[name]
        can_load = isinstance(entry, nn.Module) or torch_optimizer(entry) is not None
        return can_load and self._saved_kinds.get(name) == "value"

    def _state_dicts_of_modules(self) -> list[str]:
        """Collective. The plain values that are flat state dicts, and were saved as modules."""
        with self._channel.all_or_raise() as ballot:
            names = []
            for name, kind in self._kinds.items():
                is_flat = kind == "value" and is_flat_state_dict(self._state[name])
                if is_flat and self._saved_kinds.get(name, "module") == "module":
                    names.append(name)
            ballot.vote("flat", names)
        return sorted(set().union(*ballot.values("flat", list[str])))

    def _add_optimizer(self, name: str, objects: ObjectRestorer) -> None:
        objects.group_origins |= add_optimizer(
            self._channel, self.plan, name, self._state[name], is_same_layout=self._is_same_layout
        )

    def _add_listed_value(self, name: str, objects: ObjectRestorer) -> None:
        with self._channel.all_or_raise():
            saved_kind = self._saved_kinds.get(name, "value")
            if saved_kind != "value":
                raise PydistError(
                    f"{name!r} is a saved {saved_kind} in {self._saved.path}, and no plain "
                    f"value; list the {saved_kind} itself"
                )
        self.values[name] = objects.add_value(name, self._state[name])

    def _add_unlisted_values(self, objects: ObjectRestorer) -> bool:
        """Read the plain values that the state does not list. Returns whether the run resumes.

        It does not if the load takes only weights out of a state that has more, as for evaluation.
        """
        saved = self._saved
        with self._channel.all_or_raise():
            unlisted = {
                name: kind for name, kind in saved.entries().items() if name not in self._kinds
            }
            takes_only_weights = all(kind in ("module", "value") for kind in self._kinds.values())
            leaves_objects_out = any(kind != "value" for kind in unlisted.values())
            resumes = not (takes_only_weights and leaves_objects_out)

            returned = []
            unused = []
            for name, kind in unlisted.items():
                if self._skip.matches(name):
                    continue
                if kind == "value" and (resumes or objects.fits_without_resuming(name)):
                    returned.append(name)
                else:
                    unused.append(name)
            if unused:
                warn(
                    f"{saved.path} also has {abbreviate(unused, 12)}, which the state has no "
                    "place for"
                )

        for name in returned:
            self.values[name] = objects.add_value(name, None)
        return resumes


def _run_writes(channel: Collective, plan: LoadPlan) -> None:
    """Collective. The second half of a load. Its errors say that the objects are partly written."""
    try:
        with channel.all_or_raise(), torch.no_grad(), progress_bar("load", plan.nbytes):
            for write in plan.writes:
                write()
    except BaseException as error:
        vars(error)["destination"] = "partial"
        raise


def load_state(
    path: PathLike,
    state: Mapping[str, object],
    *,
    layout: Layouts | None = None,
    model: ModelSpec | None = None,
    group: GroupLike | None = None,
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
        path: A folder from `save_state`, or one that another trainer has saved. It may be a
            bucket's URL.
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
            an object's own `load_state_dict` has failed, or a bucket has failed part-way.
        RankError: Another rank failed.

    Example:
        >>> pydist.save_state("run", {"model": torch.nn.Linear(3, 2), "step": 7})
        >>> pydist.load_state("run", {"model": torch.nn.Linear(3, 2)})
        {'step': 7}
    """
    with collective(group, "load_state", as_timedelta(timeout)) as channel:
        with channel.all_or_raise() as ballot:
            kinds = vote_on_entries(ballot, state, layout)
        require_same_entries(ballot)

        with channel.all_or_raise() as ballot:
            skipped = SkipPatterns(skip)
            fits_any_size = SkipPatterns(any_size)
            allowed = allowed_names(allow_different)
            if not isinstance(generators, bool | None):
                raise PydistError(f"generators must be True, False or None, not {generators!r:.60}")
            options = (skipped.patterns, fits_any_size.patterns, generators)
            ballot.vote("skip, any_size and generators", options)
            wait_before_reading(path)
            folder = stored_path(path, channel.timeout)
            if model is None and given_layout(MODEL, layout) is None:
                model = _saved_model(folder, state.get(MODEL), allowed)
        ballot.require_same("skip, any_size and generators")

        # A pattern that is meant for tensors, such as "*", must not drop a listed entry.
        kinds = {name: kind for name, kind in kinds.items() if name not in skipped.patterns}
        modules = take_modules(channel, state, kinds, layout, model)
        with channel.all_or_raise() as ballot:
            live_model = modules[MODEL].layout.model if MODEL in modules else None
            saved = _open_state(folder, model or live_model, allowed)
            models = {name: module.layout.model for name, module in modules.items()}
            saved.begin(Loader(channel.rank, channel.size, models, skipped))
            ballot.vote("which save they see", saved.token)
        ballot.require_same("which save they see")

        planner = _LoadPlanner(channel, saved, state, kinds, skipped)
        planner.add_modules(modules.values(), allowed)
        planner.add_other_entries(fits_any_size, generators)
        _run_writes(channel, planner.plan)
        saved.mark_loaded()
    return planner.values
