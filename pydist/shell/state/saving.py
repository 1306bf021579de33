"""`save_state`: a whole run in one folder, which changes all at once."""

import logging
import shutil
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Literal, overload

from pydist.core.errors import PydistError
from pydist.core.formats.training_state import LISTING, POINTER, PREFIX, listing_bytes
from pydist.core.models.spec import ModelSpec
from pydist.shell.checkpoints.commit import commit, commit_state_alone, small_files
from pydist.shell.checkpoints.draft import Draft
from pydist.shell.checkpoints.folder import PathLike
from pydist.shell.checkpoints.readers import holds_checkpoint
from pydist.shell.checkpoints.writing import Job, folder_to_save, shared_draft, write_shards
from pydist.shell.group.channel import Channel, collective
from pydist.shell.group.groups import Group, side_group, side_turns
from pydist.shell.group.timeouts import TIMEOUT, Timeout, as_timedelta
from pydist.shell.state.collecting import TOP, Collected, collect
from pydist.shell.state.placed import Layouts, first_module
from pydist.shell.state.snapshots import spare_of
from pydist.shell.stores.local import Local, flush, write_file
from pydist.shell.sync.started import Started, wait_if_forgotten

_STEP = "save_state"


def _write_state(channel: Channel, folder: Path, collected: Collected) -> None:
    """All but the model at the top."""
    with channel.together():
        for name in ("", *collected.bundles):
            (folder / name).mkdir(exist_ok=True)
        for name, data in collected.files.items():
            write_file(folder / name, [data])
    for name, (layout, model, tensors, companions) in collected.bundles.items():
        if name == TOP:
            continue
        shards = write_shards(channel, folder / name, Job(model, is_partial=True), layout, tensors)
        with channel.together():
            if channel.rank == 0:
                for file, data in small_files(*shards, companions, model).items():
                    write_file(folder / name / file, [data])
                flush(folder / name)
    with channel.together():
        if channel.rank == 0:
            flush(write_file(folder / LISTING, [listing_bytes(collected.listing)]).parent)


def _remove_older(draft: Draft, name: str, *, has_model: bool) -> None:
    folder = draft.path.parent
    if has_model:
        (folder / POINTER).unlink(missing_ok=True)
    for path in folder.glob(PREFIX + "[0-9a-f]" * 8):
        if path.name != name:
            shutil.rmtree(path, ignore_errors=True)


def _write(channel: Channel, path: PathLike, collected: Collected) -> None:
    with shared_draft(channel, path, None) as draft:
        top, name = collected.bundles.get(TOP), PREFIX + draft.token
        with channel.together():
            if not top and holds_checkpoint(Local(draft.path.parent)):
                raise PydistError(
                    f'{path} holds a model, and this state has no "model" to replace it'
                )
        _write_state(channel, draft.shards / name, collected)
        shards = top and write_shards(
            channel, draft.shards, Job(top.model), top.layout, top.tensors
        )
        with channel.together():
            if channel.rank == 0:
                if top and shards:
                    commit(draft, *shards, top.companions, {}, top.model, name)
                else:
                    commit_state_alone(draft, name)
                _remove_older(draft, name, has_model=top is not None)


def _write_aside(
    group: Group | None, timeout: timedelta, path: PathLike, collected: Collected
) -> None:
    try:
        with collective(group, _STEP, timeout) as channel:
            _write(channel, path, collected)
    except Exception as error:
        logging.getLogger("pydist").error("the background save to %s has failed: %s", path, error)
        raise


@overload
def save_state(
    path: PathLike,
    state: Mapping[str, object],
    *,
    layout: Layouts | None = None,
    model: ModelSpec | None = None,
    group: Group | None = None,
    background: Literal[False] = False,
    timeout: Timeout = TIMEOUT,
) -> None: ...
@overload
def save_state(
    path: PathLike,
    state: Mapping[str, object],
    *,
    layout: Layouts | None = None,
    model: ModelSpec | None = None,
    group: Group | None = None,
    background: Literal[True],
    timeout: Timeout = TIMEOUT,
) -> Started[None]: ...
@overload
def save_state(
    path: PathLike,
    state: Mapping[str, object],
    *,
    layout: Layouts | None = None,
    model: ModelSpec | None = None,
    group: Group | None = None,
    background: bool,
    timeout: Timeout = TIMEOUT,
) -> Started[None] | None: ...
def save_state(
    path: PathLike,
    state: Mapping[str, object],
    *,
    layout: Layouts | None = None,
    model: ModelSpec | None = None,
    group: Group | None = None,
    background: bool = False,
    timeout: Timeout = TIMEOUT,
) -> Started[None] | None:
    """Save a training run, so that `load_state` can resume it in any layout. Collective.

    The entry "model" becomes a Hugging Face folder at `path`. An earlier state there stays whole
    until the new one is. No rank gathers a tensor, and nothing is pickled.

    Args:
        path: A folder that all ranks see.
        state: Modules, optimizers, random generators, anything with `state_dict` and
            `load_state_dict`, and plain values, by name.
        layout: That of "model", or a mapping by name, where `layout_of` cannot tell it.
        model: For Megatron's modules, as for `layout_of`.
        group: By default the default process group.
        background: Copy the state to host memory, and return a handle with `done()` and `wait()`.
            That memory is kept for the next such save, for as long as the first module lives.
        timeout: The longest wait for another rank, in seconds or as a timedelta.

    Raises:
        PydistError: An entry cannot be saved, and the message names it.
        RankError: Another rank failed.

    Example:
        >>> model = torch.nn.Linear(3, 2)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> pydist.save_state("run", {"model": model, "optimizer": optimizer, "step": 7})
    """
    limit = as_timedelta(timeout)
    with collective(group, _STEP, limit) as channel:
        with channel.together() as ballot:
            folder = folder_to_save(path).absolute()
            spare = spare_of(first_module(state.values() if isinstance(state, Mapping) else ()))
            wait_if_forgotten(spare.started)
            ballot.vote("background", bool(background))
        ballot.require_same("background")
        collected = collect(channel, state, layout, model)
        if not background:
            side_turns(group).wait()
            _write(channel, folder, collected)
            return None
        aside = side_group(group, limit)
        with channel.together():
            collected = spare.snapshot(collected)
    future = side_turns(group).start(lambda: _write_aside(aside, limit, folder, collected))
    spare.started = Started(future, [], [])
    return spare.started
