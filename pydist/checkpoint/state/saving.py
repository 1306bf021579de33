"""`save_state`: a whole run in one folder, which changes all at once."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Literal, NamedTuple, overload

from pydist.checkpoint.bad_steps import require_no_worse
from pydist.checkpoint.commit import commit, commit_state_alone, small_files
from pydist.checkpoint.formats.training_state import (
    DIGEST_BYTES,
    LISTING,
    PREFIX,
    FileDigests,
    StateListing,
    listing_bytes,
    roles_in,
)
from pydist.checkpoint.readers.folder import PathLike
from pydist.checkpoint.review import (
    NewModel,
    Replacement,
    Review,
    refusing_together,
    review_folder,
)
from pydist.checkpoint.state.collecting import TOP, Collected, collect
from pydist.checkpoint.state.modules import Layouts
from pydist.checkpoint.state.staging import Spare, idle_spares
from pydist.checkpoint.states import (
    kinds_listed,
    read_listing,
    remember_state,
    remove_states,
    states_at_stake,
)
from pydist.checkpoint.storage.draft import Draft
from pydist.checkpoint.storage.local import flush, write_file
from pydist.checkpoint.storage.pending import BackgroundSave, wait_before_saving
from pydist.checkpoint.writing import Job, Shards, folder_to_save, shared_draft, write_shards
from pydist.core.errors import PydistError
from pydist.core.models.spec import ModelSpec
from pydist.reshard.started import Work
from pydist.shell.channel import Collective, collective
from pydist.shell.groups import Group, side_group
from pydist.shell.timeouts import TIMEOUT, Timeout, as_timedelta
from pydist.weights.sharded_model import first_module

_STEP = "save_state"


class _Target(NamedTuple):
    """The folder of a save, and what its review has decided."""

    folder: Path
    replacement: Replacement
    review: Review


def _write_tensors(
    channel: Collective,
    draft: Draft,
    state_folder: Path,
    collected: Collected,
    replaces_weights: bool,
) -> dict[str, Shards]:
    """Collective. Writes each bundle. The model at the top gets its index only at the commit."""
    written = {}
    for name, bundle in collected.bundles.items():
        job = Job(
            bundle.model,
            is_partial=name != TOP,
            replaces_weights=replaces_weights,
            masks=bundle.masks,
            makes_digests=True,
        )
        folder = draft.shards if name == TOP else state_folder / name
        shards = write_shards(channel, folder, job, bundle.layout, bundle.tensors)
        written[name] = shards
        if name == TOP:
            continue
        with channel.all_or_raise():
            if channel.rank == 0:
                files = small_files(
                    shards.homes, shards.total_bytes, bundle.companions, bundle.model
                )
                for file, data in files.items():
                    write_file(folder / file, [data])
                flush(folder)
    return written


def _write_digests(
    channel: Collective, state_folder: Path, written: Mapping[str, Shards]
) -> dict[str, tuple[FileDigests, ...]]:
    """Collective. Each writer stores one table. Returns where every file's digests are."""
    table_name = f"digests-{channel.rank:05}.bin"
    with channel.all_or_raise() as ballot:
        table = bytearray()
        own_files = []
        for name, shards in written.items():
            for number, digester in shards.digesters.items():
                first = len(table) // DIGEST_BYTES
                digests = FileDigests(table=table_name, first=first, seed=digester.seed)
                own_files.append((name, number, digests))
                table += digester.table
        if table:
            write_file(state_folder / table_name, [memoryview(table)])
        ballot.vote("digests", own_files)

    by_number: dict[str, dict[int, FileDigests]] = {name: {} for name in written}
    for vote in ballot.values("digests", list[tuple[str, int, FileDigests]]):
        for name, number, digests in vote:
            by_number[name][number] = digests
    return {
        name: tuple(files[number] for number in range(len(files)))
        for name, files in by_number.items()
    }


def _require_no_bad_step(
    folder: Path, listing: StateListing, written: Mapping[str, Shards]
) -> None:
    """Refuse to replace the folder's finite weights or moments by ones that are not."""
    flawed = {name: shards.flaws for name, shards in written.items() if shards.flaws}
    if not flawed:
        return
    old_folders = {}
    for state in states_at_stake(folder, is_state=True):
        with suppress(PydistError):
            old_roles = roles_in(read_listing(state))
            old_folders.update({role: state / name for name, role in old_roles.items()})

    roles = roles_in(listing)
    for name, flaws in flawed.items():
        if name == TOP:
            require_no_worse(flaws, folder, "the model", folder)
        else:
            require_no_worse(flaws, old_folders.get(roles[name]), roles[name], folder)


def _commit(
    draft: Draft, name: str, collected: Collected, written: Mapping[str, Shards], review: Review
) -> None:
    """Make the drafted state with that name the folder's, and remove the one before."""
    folder = draft.path.parent
    top = collected.bundles.get(TOP)
    if top is None:
        commit_state_alone(draft, name)
    else:
        shards = written[TOP]
        companions = review.companions_for(top.companions)
        commit(draft, shards.homes, shards.total_bytes, companions, {}, top.model, name)
        review.remove_stale_files(folder)
    remove_states(folder, but=name, keeps_pointer=top is None)


def _write(channel: Collective, target: _Target, collected: Collected) -> None:
    drafting = shared_draft(channel, target.folder, None, target.replacement)
    with drafting as (draft, replaces_weights):
        name = PREFIX + draft.token
        state_folder = draft.shards / name
        # Noted now, because a save can fail after its state has become the folder's.
        remember_state(name, collected.listing)

        with channel.all_or_raise():
            for subfolder in ("", *collected.bundles):
                (state_folder / subfolder).mkdir(exist_ok=True)
            for file, data in collected.files.items():
                write_file(state_folder / file, [data])
        written = _write_tensors(channel, draft, state_folder, collected, replaces_weights)
        digests = _write_digests(channel, state_folder, written)

        with refusing_together(channel):
            if channel.rank == 0:
                if replaces_weights:
                    _require_no_bad_step(target.folder, collected.listing, written)
                listing = collected.listing.model_copy(update={"digests": digests})
                write_file(state_folder / LISTING, [listing_bytes(listing)])
                flush(state_folder)
                _commit(draft, name, collected, written, target.review)


def _review(channel: Collective, folder: Path, collected: Collected, *, overwrite: bool) -> _Target:
    replacement = Replacement(overwrite, kinds_listed(collected.listing))
    top = collected.bundles.get(TOP)
    new_model = None if top is None else NewModel(top.layout, top.weights, top.companions)
    return _Target(folder, replacement, review_folder(channel, folder, replacement, new_model))


def _start_writing(
    channel: Collective,
    target: _Target,
    collected: Collected,
    spares: list[Spare],
    timeout: timedelta,
) -> Work[None]:
    """Collective. Copies the tensors to host memory, and writes the copies in a thread."""
    aside = side_group(channel.group, timeout)
    spare = spares.pop() if spares else Spare()

    def write() -> None:
        try:
            with collective(aside, _STEP, timeout) as side_channel:
                _write(side_channel, target, snapshot)
        finally:
            spares.append(spare)

    save = BackgroundSave(target.folder, write)
    with channel.all_or_raise():
        snapshot = spare.snapshot(collected)
    try:
        save.start()
    except BaseException:
        if save.cancel():
            # The other ranks' threads have started, and must not wait for this rank's. It joins
            # their call only to give up, so that all ranks count the same calls.
            with collective(aside, _STEP, timeout) as side_channel, side_channel.abort_on_error():
                raise
        raise
    return Work(save, [], [])


@overload
def save_state(
    path: PathLike,
    state: Mapping[str, object],
    *,
    layout: Layouts | None = None,
    model: ModelSpec | None = None,
    group: Group | None = None,
    background: Literal[False] = False,
    overwrite: bool = False,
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
    overwrite: bool = False,
    timeout: Timeout = TIMEOUT,
) -> Work[None]: ...
@overload
def save_state(
    path: PathLike,
    state: Mapping[str, object],
    *,
    layout: Layouts | None = None,
    model: ModelSpec | None = None,
    group: Group | None = None,
    background: bool,
    overwrite: bool = False,
    timeout: Timeout = TIMEOUT,
) -> Work[None] | None: ...
def save_state(
    path: PathLike,
    state: Mapping[str, object],
    *,
    layout: Layouts | None = None,
    model: ModelSpec | None = None,
    group: Group | None = None,
    background: bool = False,
    overwrite: bool = False,
    timeout: Timeout = TIMEOUT,
) -> Work[None] | None:
    """Save a training run, so that `load_state` can resume it in any layout. Collective.

    The entry "model" becomes a Hugging Face folder at `path`. An earlier state there stays whole
    until the new one is. It is replaced only if this process has loaded or written it, and the new
    one has all its entries. No rank gathers a tensor, and nothing is pickled.

    Args:
        path: A folder that all ranks see.
        state: Modules, optimizers, random generators, anything with `state_dict` and
            `load_state_dict`, and plain values, by name.
        layout: That of "model", or a mapping by name, where `layout_of` cannot tell it.
        model: For Megatron's modules, as for `layout_of`.
        group: By default the default process group.
        background: Copy the state to host memory, and return a handle with `done()` and `wait()`.
            That memory is kept for the next such save, for as long as the first module lives.
            A failure that nobody waits for is raised by the next save, or fails the process.
        overwrite: Replace whatever state or model the folder holds. Even so, finite weights or
            moments are never replaced by a NaN or an infinity.
        timeout: The longest wait for another rank, in seconds or as a timedelta.

    Raises:
        PydistError: An entry cannot be saved, or the save would lose what the folder holds.
        RankError: Another rank failed.

    Example:
        >>> model = torch.nn.Linear(3, 2)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> pydist.save_state("run", {"model": model, "optimizer": optimizer, "step": 7})
    """
    limit = as_timedelta(timeout)
    with collective(group, _STEP, limit) as channel:
        with channel.all_or_raise() as ballot:
            folder = folder_to_save(path).absolute()
            wait_before_saving()
            ballot.vote("background", bool(background))
        ballot.require_same("background")

        collected = collect(channel, state, layout, model)
        target = _review(channel, folder, collected, overwrite=bool(overwrite))
        if background:
            spares = idle_spares(first_module(state.values()))
            return _start_writing(channel, target, collected, spares, limit)
        _write(channel, target, collected)
        return None
