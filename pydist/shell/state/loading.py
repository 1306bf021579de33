"""`load_state`: fills a run's objects from a saved state, in whatever layout they now have."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pydist.core.errors import PydistError, some
from pydist.core.formats.training_state import MODEL, Kind
from pydist.core.models.spec import ModelSpec
from pydist.shell.checkpoints.folder import PathLike
from pydist.shell.checkpoints.foreign import Foreign
from pydist.shell.checkpoints.pending import wait_before_reading
from pydist.shell.checkpoints.readers import contents_of
from pydist.shell.checkpoints.reading import model_in
from pydist.shell.group.channel import Channel, collective
from pydist.shell.group.groups import Group
from pydist.shell.group.timeouts import TIMEOUT, Timeout, as_timedelta
from pydist.shell.state.foreign import state_in
from pydist.shell.state.placed import Layouts, Placed, arrangement_of, kinds_in, layout_for, place
from pydist.shell.state.restoring import Restorer
from pydist.shell.state.saved import Saved, open_own
from pydist.tensors.training.objects import access_to
from pydist.tensors.training.optimizers import gather_parameters
from pydist.tensors.training.values import sharded_in
from pydist.tensors.warning import warn
from pydist.tensors.weights import megatron


def _open(path: Path, model: ModelSpec | None) -> Saved:
    if not path.is_dir():
        raise PydistError(f"{path} is no folder")
    if saved := open_own(path):
        return saved
    if isinstance(contents := contents_of(path, model), Foreign):
        return state_in(contents)
    raise PydistError(f"{path} has no training state; load_checkpoint reads a model alone")


def _saved_model(path: Path, module: object) -> ModelSpec | None:
    """Megatron's modules do not know their model, and the files may."""
    if not megatron.chunks_of(megatron.as_one_module(module)):
        return None
    contents = _open(path, None).module(MODEL, has_adapters=False)
    return model_in(contents, path) if contents.config else None


class _Loader:
    def __init__(
        self, channel: Channel, saved: Saved, modules: list[Placed], arrangement: str
    ) -> None:
        self._channel, self._saved, self._modules = channel, saved, modules
        self._has_size = channel.size == saved.size
        self._is_same = self._has_size and saved.arrangement in (None, arrangement)
        self._restorer = Restorer(saved, channel.rank, is_same=self._is_same)
        self.writes, self.values = self._restorer.writes, dict[str, Any]()

    def modules(self) -> None:
        with self._channel.together():
            for placed in self._modules:
                self._restorer.module(placed)
                extras = self._saved.extras(placed.name)
                found = extras.read(self._channel.rank)
                own = placed.bound.extras if isinstance(placed.weights, nn.Module) else {}
                own = own if self._is_same or not extras.differs else {}
                kept = {name: value for name, value in found.items() if name in own}
                if lost := [name for name in found if name not in kept]:
                    warn(f"{placed.name}'s {some(lost)} has no place here, and is not loaded")
                if kept and isinstance(placed.weights, nn.Module):
                    self.writes.append(partial(placed.weights.load_state_dict, kept, strict=False))

    def optimizer(self, name: str, optimizer: object) -> None:
        with self._channel.together() as ballot:
            stored, taken = self._restorer.optimizer(name, optimizer)
            ballot.vote("taken", taken)
        with self._channel.together():
            if lost := sorted(set(stored).difference(*ballot.values("taken", list[str]))):
                warn(f"{name} does not step {some(lost)}, whose saved state is not loaded")

    def other(self, name: str, kind: Kind, given: object) -> None:
        channel, saved = self._channel, self._saved
        with channel.together():
            now = access.get() if (access := access_to(given)) else given
            value = saved.value(name, kind, now, sharded := sharded_in(now, name))
        placed = None
        if any(channel.gather(bool(value.tensors and sharded), bool)):
            placed = place(channel, name, sharded, None, None)
        with channel.together():
            if placed and value.tensors:
                self._restorer.fill(value.tensors, placed.layout, sharded)
            if value.differs and not (self._is_same if kind == "object" else self._has_size):
                fact = f"{name} differed between the {saved.size} ranks that saved it"
                if kind == "object":
                    raise PydistError(f"{fact}, and so fits no other layout; leave it out")
                if kind == "generator":
                    warn(f"{fact}; each of those ranks gets its own, and any others keep theirs")
                    if channel.rank >= saved.size:
                        return
                else:
                    warn(f"{fact}; rank r gets that of rank r % {saved.size}")
            found = value.read(channel.rank)
            if access:
                self.writes.append(partial(access.set, found))
            else:
                self.values[name] = found


def load_state(
    path: PathLike,
    state: Mapping[str, object],
    *,
    layout: Layouts | None = None,
    model: ModelSpec | None = None,
    group: Group | None = None,
    timeout: Timeout = TIMEOUT,
) -> dict[str, Any]:
    """Fill a run's objects in place, in any layout, and return its plain values. Collective.

    A warning names whatever was saved and is not loaded.

    Args:
        path: A folder from `save_state`, or one of DCP's, Megatron's or verl's.
        state: As for `save_state`. Plain values may be left out, and optimizers need no first step.
        layout: As for `save_state`.
        model: For Megatron's modules or files. By default, that of the saved config.
        group: By default the default process group.
        timeout: The longest wait for another rank, in seconds or as a timedelta.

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
        with channel.together():
            wait_before_reading(path)
            folder = Path(path).expanduser()
            if not (model or layout_for(MODEL, layout)):
                model = _saved_model(folder, state.get(MODEL))
        gather_parameters(state[name] for name in kinds)
        modules = [
            place(channel, x, state[x], layout, model) for x in kinds if kinds[x] == "module"
        ]
        arrangement = arrangement_of(channel, modules)
        with channel.together() as ballot:
            known = (placed.layout.model for placed in modules if placed.name == MODEL)
            saved = _open(folder, model or next(known, None))
            loader = _Loader(channel, saved, modules, arrangement)
            ballot.vote("which save they see", saved.token)
        ballot.require_same("which save they see")
        loader.modules()
        for name in (name for name, kind in kinds.items() if kind == "optimizer"):
            loader.optimizer(name, state[name])
        for name in (name for name, kind in kinds.items() if kind not in ("module", "optimizer")):
            loader.other(name, kinds[name], state[name])
        with channel.together():
            left = {name: kind for name, kind in saved.entries().items() if name not in kinds}
            if unused := [name for name, kind in left.items() if kind != "value"]:
                warn(f"{path} also has {some(unused, 12)}, which the state has no place for")
        for name in (name for name, kind in left.items() if kind == "value"):
            loader.other(name, "value", None)
        try:
            with channel.together(), torch.no_grad():
                for write in loader.writes:
                    write()
        except BaseException as error:
            vars(error)["destination"] = "partial"
            raise
        saved.mark_loaded()
    return loader.values
