"""`CheckpointManager`: a run's steps in one place, saved in the background and pruned."""

from collections.abc import Iterable, Mapping
from functools import partial
from types import TracebackType
from typing import Any, Self

from pydist.checkpoint.state.loading import load_state
from pydist.checkpoint.state.modules import Layouts
from pydist.checkpoint.state.saving import SaveOptions, Succession, save_run
from pydist.checkpoint.state.steps import (
    Retention,
    StepPlan,
    latest_step,
    look_at_step,
    look_at_steps,
    prune,
    require_place_for_steps,
    step_path,
)
from pydist.checkpoint.storage.base import PathLike
from pydist.checkpoint.storage.lookup import absolute_path
from pydist.checkpoint.storage.paths import StoredPath
from pydist.checkpoint.storage.pending import wait_before_saving, wait_for_saves
from pydist.core.errors import PydistError, abbreviate
from pydist.core.models.adapter import LoraMode, checked_lora_mode
from pydist.core.models.spec import ModelSpec
from pydist.core.values import as_int
from pydist.reshard.started import Work
from pydist.shell.collective import collective
from pydist.shell.groups import GroupLike
from pydist.shell.timeouts import TIMEOUT, Timeout, as_timedelta

_LAST_STEP = 2**63 - 1


def _as_step(value: object) -> int:
    step = as_int(value, "the step", least=0)
    if step > _LAST_STEP:
        raise PydistError(f"the step is over the limit of {_LAST_STEP}")
    return step


class CheckpointManager:
    """Saves a run's steps in the background, keeps the last few, and resumes. Collective.

    Each step is an ordinary training state, in the folder `step-N` of the place. A step is listed
    only once it is whole, and older ones are removed only after that. So a run that is killed at
    any moment can be resumed. Leaving the `with` block waits for the last save, and raises its
    failure.

    Args:
        place: A folder that all ranks see, or a bucket's URL.
        keep: How many steps stay, or None for all. Another run's steps stay too, unless this run
            has resumed from them.
        layout: As for `save_state` and `load_state`.
        model: As for `save_state` and `load_state`.
        lora: As for `save_state`.
        group: By default the default process group.
        background: Whether `save` returns once the state has been copied to host memory.
        overwrite: The default for `save`.
        timeout: The longest wait for another rank, in seconds or as a timedelta.

    Example:
        >>> state = {"model": torch.nn.Linear(3, 2)}
        >>> with pydist.CheckpointManager("run", keep=2) as saves:
        ...     first = 0 if saves.latest() is None else saves.load(state)["step"]
        ...     for step in range(first + 1, 4):
        ...         saves.save(step, state | {"step": step})
        >>> saves.steps()
        [2, 3]
    """

    def __init__(
        self,
        place: PathLike,
        keep: int | None = 3,
        *,
        layout: Layouts | None = None,
        model: ModelSpec | None = None,
        lora: LoraMode = "merge",
        group: GroupLike | None = None,
        background: bool = True,
        overwrite: bool = False,
        timeout: Timeout = TIMEOUT,
    ) -> None:
        self._options = SaveOptions(
            layout=layout,
            model=model,
            lora=checked_lora_mode(lora),
            group=group,
            background=bool(background),
            overwrite=bool(overwrite),
            timeout=as_timedelta(timeout),
        )
        self._saving: Work[None] | None = None
        self._loaded_step: int | None = None
        """The step that was loaded, until the next save."""
        self._is_closed = False

        with collective(group, "CheckpointManager", self._options.timeout) as channel:
            with channel.all_or_refuse() as ballot:
                keep = None if keep is None else as_int(keep, "keep", least=1)
                ballot.vote("keep", keep)
                self._place_name = str(absolute_path(place, self._options.timeout))
                wait_for_saves()
                if channel.rank == 0:
                    require_place_for_steps(self._place())
            ballot.require_same("keep")
        self._retention = Retention(keep)

    def _place(self) -> StoredPath:
        """The place as it is now. A bucket's path remembers its listings, so each call has one."""
        return absolute_path(self._place_name, self._options.timeout)

    def steps(self) -> list[int]:
        """The whole steps, in rising order, once the last save has ended. Not collective."""
        wait_for_saves()
        return [folder.step for folder in look_at_steps(self._place()) if folder.is_whole]

    def latest(self) -> int | None:
        """The last of `steps()`, or None if there is none. Not collective."""
        wait_for_saves()
        return latest_step(self._place())

    def path(self, step: int) -> str:
        """The folder or the URL of a step, for `from_pretrained`, `load_checkpoint` and the like.

        Args:
            step: It need not have been saved.

        Example:
            >>> pydist.CheckpointManager("/runs/first").path(7)
            '/runs/first/step-7'
        """
        return str(step_path(self._place(), _as_step(step)))

    def save(
        self, step: int, state: Mapping[str, object], *, overwrite: bool | None = None
    ) -> None:
        """Save a step, and then prune. It first waits for the save before. Collective.

        A step supersedes the latest one, so it must have all that step's entries, and its weights
        and moments must be finite if that step's are.

        Args:
            step: A whole number. It may be earlier than the latest step only after a `load` of an
                earlier one, and only if this process wrote the later steps, which are deleted.
            state: As for `save_state`.
            overwrite: Treat all steps as this run's: replace this one, delete the later ones and
                prune the earlier ones. The step may then lack entries too.

        Raises:
            PydistError: The save would lose other work, or the save before it has failed.
            RankError: Another rank failed.

        Example:
            >>> with pydist.CheckpointManager("run") as saves:
            ...     saves.save(100, {"model": torch.nn.Linear(3, 2), "step": 100})
        """
        options = self._options
        if overwrite is not None:
            options = options._replace(overwrite=bool(overwrite))

        plan = StepPlan([], [])
        with collective(options.group, "CheckpointManager.save", options.timeout) as channel:
            with channel.all_or_raise() as ballot:
                if self._is_closed:
                    raise PydistError("this CheckpointManager is closed; make a new one")
                step = _as_step(step)
                ballot.vote("the step", step)
                self.wait()
                wait_before_saving()
            ballot.require_same("the step")
            place = self._place()
            with channel.all_or_refuse():
                if channel.rank == 0:
                    plan = self._retention.plan(
                        place, step, loaded_step=self._loaded_step, overwrite=options.overwrite
                    )

        superseded = tuple(folder.path for folder in plan.superseded)
        succession = Succession(superseded, partial(prune, plan, step))
        self._saving = save_run(step_path(place, step), state, options, succession)
        self._loaded_step = None

    def load(
        self,
        state: Mapping[str, object],
        step: int | None = None,
        *,
        skip: str | Iterable[str] = (),
        any_size: str | Iterable[str] = (),
        allow_different: str | Iterable[str] = (),
        generators: bool | None = None,
    ) -> dict[str, Any]:
        """Fill a run's objects from a step, in any layout, and return its plain values. Collective.

        Args:
            state: As for `load_state`.
            step: By default the latest.
            skip, any_size, allow_different, generators: As for `load_state`.

        Raises:
            PydistError: There is no such step, it does not fit, or the last save has failed.
            RankError: Another rank failed.

        Example:
            >>> with pydist.CheckpointManager("run") as saves:
            ...     saves.save(100, {"model": torch.nn.Linear(3, 2), "epoch": 2})
            ...     saves.load({"model": torch.nn.Linear(3, 2)})
            {'epoch': 2}
        """
        options = self._options
        with collective(options.group, "CheckpointManager.load", options.timeout) as channel:
            with channel.all_or_refuse() as ballot:
                step = None if step is None else _as_step(step)
                ballot.vote("the step", step)
                self.wait()
                if channel.rank == 0:
                    ballot.vote("found", self._find(step))
            ballot.require_same("the step")
        (found,) = ballot.values("found", int)

        values = load_state(
            self.path(found),
            state,
            layout=options.layout,
            model=options.model,
            group=options.group,
            timeout=options.timeout,
            skip=skip,
            any_size=any_size,
            allow_different=allow_different,
            generators=generators,
        )
        self._loaded_step = found
        return values

    def _find(self, step: int | None) -> int:
        """A step that is whole, by default the latest."""
        found = self.latest() if step is None else step
        if found is None:
            raise PydistError(
                f"{self._place_name} has no whole step; load only if latest() is not None"
            )
        if step is not None and not look_at_step(self._place(), step).is_whole:
            steps = abbreviate([str(whole) for whole in self.steps()[::-1]], 12) or "none"
            raise PydistError(f"{self._place_name} has no whole step {step}; it has {steps}")
        return found

    def wait(self) -> None:
        """Wait for the last save and its pruning, and raise its failure. Not collective."""
        saving = self._saving
        if saving is None:
            return
        try:
            saving.wait()
        finally:
            if saving.done():  # After an interrupt it is still under way.
                self._saving = None

    def close(self) -> None:
        """As `wait`, and refuse further saves. The steps can still be listed and loaded."""
        self._is_closed = True
        self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            self.close()
        except Exception as failure:
            if error is None:
                raise
            # The block's own error may well be the cause, and must not be hidden.
            error.add_note(f"pydist: the last save has failed too: {failure}")
