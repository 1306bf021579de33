"""`save_state`: a whole run in one folder, which changes all at once.

The state is collected, and the folder is reviewed for what the save would lose. Then all ranks
write into a temporary folder, and rank 0 adds the listing and commits. A background save does that
writing in a thread, from copies of the tensors, and over a process group of its own.
"""

from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from typing import Literal, NamedTuple, overload

from pydist.checkpoint.formats.adapters import ADAPTER_WEIGHTS
from pydist.checkpoint.formats.file_names import shard_name
from pydist.checkpoint.formats.training_state import (
    DIGEST_BYTES,
    LISTING,
    PREFIX,
    TOP_FOLDER,
    FileDigests,
    StateListing,
    folder_roles,
    listing_bytes,
)
from pydist.checkpoint.readers.huggingface import read_listing
from pydist.checkpoint.state.collecting import CollectedState, TensorFolder, collect_state
from pydist.checkpoint.state.modules import (
    Layouts,
    require_same_entries,
    take_modules,
    vote_on_entries,
)
from pydist.checkpoint.state.staging import Stager, idle_stagers
from pydist.checkpoint.storage.base import PathLike, ignoring_damage
from pydist.checkpoint.storage.lookup import absolute_path
from pydist.checkpoint.storage.paths import StoredPath
from pydist.checkpoint.storage.pending import BackgroundSave, wait_before_saving
from pydist.checkpoint.writers.commit import (
    NewCheckpoint,
    NewState,
    Obsolete,
    small_files,
)
from pydist.checkpoint.writers.flaws import require_no_worse
from pydist.checkpoint.writers.folder import SharedSave, shared_save
from pydist.checkpoint.writers.review import (
    NewModel,
    Replacement,
    ReviewOutcome,
    holds_weights,
    review_folder,
)
from pydist.checkpoint.writers.shards import ShardSet, WriteJob, WrittenShards, write_shards
from pydist.checkpoint.writers.states import (
    kinds_listed,
    remember_state,
    states_at_stake,
)
from pydist.core.job.messages import Ballot
from pydist.core.models.adapter import LoraMode, checked_lora_mode
from pydist.core.models.spec import ModelSpec, sizes_bytes_of
from pydist.reshard.executor.progress import progress_bar
from pydist.reshard.started import Work
from pydist.shell.collective import Collective, collective
from pydist.shell.groups import GroupLike, side_group
from pydist.shell.timeouts import TIMEOUT, Timeout, as_timedelta
from pydist.weights.sharded_model import first_module

_STEP = "save_state"


class SaveOptions(NamedTuple):
    """The options of `save_state`."""

    layout: Layouts | None
    model: ModelSpec | None
    lora: LoraMode
    group: GroupLike | None
    background: bool
    overwrite: bool
    timeout: timedelta


class Succession(NamedTuple):
    """What a save means for the folders of a run's other steps. Only rank 0's counts."""

    superseded: tuple[StoredPath, ...] = ()
    """The states that the new one stands in for, with the latest first."""
    after_commit: Callable[[], None] = lambda: None


class _SaveTarget(NamedTuple):
    """The folder of a save, and what its review has decided."""

    folder: StoredPath
    replacement: Replacement
    review: ReviewOutcome
    after_commit: Callable[[], None]


def _review_target(
    channel: Collective,
    folder: StoredPath,
    collected: CollectedState,
    succession: Succession,
    *,
    overwrite: bool,
) -> _SaveTarget:
    """Collective. Refuse a save that would lose what the folder holds."""
    replacement = Replacement(overwrite, kinds_listed(collected.listing), succession.superseded)
    top = collected.folders.get(TOP_FOLDER)
    new_model = None if top is None else NewModel(top.layout, top.weights, top.aux_files)
    review = review_folder(channel, folder, replacement, new_model)
    return _SaveTarget(folder, replacement, review, succession.after_commit)


def _tensor_bytes(collected: CollectedState) -> int:
    models = (folder.model for folder in collected.folders.values())
    return sum(sum(sizes_bytes_of(model).values()) for model in models)


def _write_state(channel: Collective, target: _SaveTarget, collected: CollectedState) -> None:
    """Collective. Write a collected state, and commit it."""
    with shared_save(channel, target.folder, None, target.replacement) as save:
        temp_dir = save.temp_dir
        name = PREFIX + temp_dir.token
        state_folder = temp_dir.files / name
        # Noted now, because a save can fail after its state has become the folder's.
        remember_state(name, collected.listing)

        written = _write_files(channel, save, state_folder, collected)
        with channel.all_or_raise() as ballot:
            if channel.rank == 0:
                _write_indexes(state_folder, collected, written)
            _write_digests(ballot, channel.rank, state_folder, written)
        digests = _agreed_digests(ballot, written)

        with channel.all_or_refuse():
            if channel.rank == 0:
                if save.replaces_weights:
                    for old in (*target.replacement.superseded, target.folder):
                        _require_no_bad_step(old, collected.listing, written)
                listing = collected.listing.model_copy(update={"digests": digests})
                (state_folder / LISTING).stage([listing_bytes(listing)])
                state_folder.sync()
                _commit(save, name, collected, written, target.review)
                target.after_commit()


def _stage_files(folder: StoredPath, files: Mapping[str, bytes]) -> None:
    folder.storage.run_all([partial((folder / key).stage, [data]) for key, data in files.items()])


def _write_files(
    channel: Collective, save: SharedSave, state_folder: StoredPath, collected: CollectedState
) -> dict[str, WrittenShards]:
    """Collective. Write the values and the tensors. Returns the tensors' shards, by folder."""

    def write_values() -> None:
        state_folder.make_folder()
        for name in collected.folders:
            (state_folder / name).make_folder()
        _stage_files(state_folder, collected.value_files)

    sets = []
    for name, folder in collected.folders.items():
        is_top = name == TOP_FOLDER
        job = WriteJob(
            folder.model,
            is_partial=not is_top,
            replaces_weights=save.replaces_weights,
            masks=folder.masks,
            progress=False,
            makes_digests=True,
            suffix=save.temp_dir.shard_suffix if is_top else "",
        )
        target = save.temp_dir.files if is_top else state_folder / name
        sets.append(ShardSet(target, job, folder.layout, folder.tensors))
    if collected.adapter is not None:
        adapter = collected.adapter
        suffix = save.temp_dir.shard_suffix
        job = WriteJob(adapter.model, max_file_bytes=None, progress=False, suffix=suffix)
        sets.append(ShardSet(save.temp_dir.files, job, adapter.layout, adapter.tensors))
    written = write_shards(channel, sets, before=write_values)
    return dict(zip(collected.folders, written, strict=False))


def _write_indexes(
    state_folder: StoredPath, collected: CollectedState, written: Mapping[str, WrittenShards]
) -> None:
    """Write each folder's index and config. The top folder gets its own only at the commit."""
    names = [name for name in collected.folders if name != TOP_FOLDER]
    files: dict[str, bytes] = {}
    for name in names:
        folder = collected.folders[name]
        shards = written[name]
        own_files = small_files(
            shards.weight_map, shards.total_bytes, folder.aux_files, folder.model
        )
        files |= {f"{name}/{key}": data for key, data in own_files.items()}
    _stage_files(state_folder, files)
    for name in names:
        (state_folder / name).sync()


def _write_digests(
    ballot: Ballot, rank: int, state_folder: StoredPath, written: Mapping[str, WrittenShards]
) -> None:
    """Write the digests of all this rank's tensor files as one table, and vote where each is."""
    table_name = f"digests-{rank:05}.bin"
    table = bytearray()
    locations = []
    for folder_name, shards in written.items():
        for file_number, digester in shards.digesters.items():
            first = len(table) // DIGEST_BYTES
            digests = FileDigests(table=table_name, first=first, seed=digester.seed)
            locations.append((folder_name, file_number, digests))
            table += digester.table
    if table:
        (state_folder / table_name).stage([memoryview(table)])
    ballot.vote("digests", locations)


def _agreed_digests(
    ballot: Ballot, written: Mapping[str, WrittenShards]
) -> dict[str, tuple[FileDigests, ...]]:
    """By folder, where the digests of each of its files are, whichever rank has written it."""
    by_folder: dict[str, dict[int, FileDigests]] = {name: {} for name in written}
    for locations in ballot.values("digests", list[tuple[str, int, FileDigests]]):
        for folder_name, file_number, digests in locations:
            by_folder[folder_name][file_number] = digests

    in_order = {}
    for folder_name, by_number in by_folder.items():
        in_order[folder_name] = tuple(by_number[number] for number in range(len(by_number)))
    return in_order


def _require_no_bad_step(
    folder: StoredPath, listing: StateListing, written: Mapping[str, WrittenShards]
) -> None:
    """Refuse to replace the folder's finite weights or moments by ones that are not."""
    flaws_by_folder = {name: shards.flaws for name, shards in written.items() if shards.flaws}
    if not flaws_by_folder or not holds_weights(folder):
        return

    # Folders are numbered anew by each save, so old and new are matched by what they hold.
    old_folders_by_role = {}
    for old_state in states_at_stake(folder, is_state=True):
        with ignoring_damage():
            for name, role in folder_roles(read_listing(old_state)).items():
                old_folders_by_role[role] = old_state / name

    roles = folder_roles(listing)
    for name, flaws in flaws_by_folder.items():
        if name == TOP_FOLDER:
            require_no_worse(flaws, folder, "the model", folder)
        else:
            require_no_worse(flaws, old_folders_by_role.get(roles[name]), roles[name], folder)


def _stage_adapter(save: SharedSave, adapter: TensorFolder) -> dict[str, str]:
    """Write an adapter's small files beside its tensors' one. Returns `NewState.exports`."""
    temp_dir = save.temp_dir
    exports = {}
    for name, data in adapter.aux_files.as_bytes().items():
        exports[name] = f".{temp_dir.token}-{name}"
        (temp_dir.files / exports[name]).stage([data])
    return exports | {ADAPTER_WEIGHTS: shard_name(0, 1, temp_dir.shard_suffix)}


def _commit(
    save: SharedSave,
    name: str,
    collected: CollectedState,
    written: Mapping[str, WrittenShards],
    review: ReviewOutcome,
) -> None:
    """Make the written state with that name the folder's, and remove the one before."""
    top = collected.folders.get(TOP_FOLDER)
    if top is None:
        exports = _stage_adapter(save, collected.adapter) if collected.adapter else {}
        stale_files = set(review.stale_files).difference(exports)
        save.commit(NewState(name, exports), Obsolete(stale_files, states=True))
    else:
        shards = written[TOP_FOLDER]
        aux_files = review.files_to_write(top.aux_files)
        checkpoint = NewCheckpoint(
            shards.weight_map, shards.total_bytes, aux_files, top.model, state=name
        )
        save.commit(checkpoint, Obsolete(review.stale_files, states=True))


def _start_background_save(
    channel: Collective,
    target: _SaveTarget,
    collected: CollectedState,
    stagers: list[Stager],
    timeout: timedelta,
) -> Work[None]:
    """Collective. Copy the tensors to host memory, and write the copies in a thread.

    The save takes a stager from `stagers` if there is one, and adds its stager when it has ended.
    """
    # The thread's collective calls must not mix with those that training goes on making.
    thread_group = side_group(channel.group, timeout)
    stager = stagers.pop() if stagers else Stager()

    def write() -> None:
        try:
            with collective(thread_group, _STEP, timeout) as thread_channel:
                _write_state(thread_channel, target, staged)
        finally:
            stagers.append(stager)

    save = BackgroundSave(target.folder, write)
    with channel.all_or_raise():
        staged = stager.stage(collected, channel.rank)
    try:
        save.start()
    except BaseException:
        if save.cancel():
            # The other ranks' threads have started, and must not wait for this rank's. It joins
            # their call only to give up, so that all ranks count the same calls.
            with (
                collective(thread_group, _STEP, timeout) as thread_channel,
                thread_channel.abort_on_error(),
            ):
                raise
        raise
    return Work(save, [], [])


def save_run(
    path: PathLike, state: Mapping[str, object], options: SaveOptions, succession: Succession
) -> Work[None] | None:
    """`save_state`, for a state that may supersede those in other folders. Collective."""
    with collective(options.group, _STEP, options.timeout) as channel:
        with channel.all_or_raise() as ballot:
            folder = absolute_path(path, options.timeout)
            wait_before_saving()
            ballot.vote("background", options.background)
            ballot.vote("lora", checked_lora_mode(options.lora))
            kinds = vote_on_entries(ballot, state, options.layout)
        ballot.require_same("background")
        ballot.require_same("lora")
        require_same_entries(ballot)

        modules = take_modules(channel, state, kinds, options.layout, options.model)
        collected = collect_state(channel, state, kinds, modules, options.lora)
        target = _review_target(channel, folder, collected, succession, overwrite=options.overwrite)
        if options.background:
            stagers = idle_stagers(first_module(state.values()))
            return _start_background_save(channel, target, collected, stagers, options.timeout)
        with progress_bar("save", _tensor_bytes(collected)):
            _write_state(channel, target, collected)
        return None


@overload
def save_state(
    path: PathLike,
    state: Mapping[str, object],
    *,
    layout: Layouts | None = None,
    model: ModelSpec | None = None,
    lora: LoraMode = "merge",
    group: GroupLike | None = None,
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
    lora: LoraMode = "merge",
    group: GroupLike | None = None,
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
    lora: LoraMode = "merge",
    group: GroupLike | None = None,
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
    lora: LoraMode = "merge",
    group: GroupLike | None = None,
    background: bool = False,
    overwrite: bool = False,
    timeout: Timeout = TIMEOUT,
) -> Work[None] | None:
    """Save a training run, so that `load_state` can resume it in any layout. Collective.

    The entry "model" becomes a Hugging Face folder at `path`. An earlier state there stays whole
    until the new one is. It is replaced only if this process has loaded or written it, and the new
    one has all its entries. No rank gathers a tensor, and nothing is pickled.

    Args:
        path: A folder that all ranks see, or a bucket's URL.
        state: Modules, optimizers, random generators, anything with `state_dict` and
            `load_state_dict`, and plain values, by name.
        layout: That of "model", or a mapping by name, where `layout_of` cannot tell it.
        model: For Megatron's modules, as for `layout_of`.
        lora: With "adapter", peft models are saved without their frozen bases, and `path` becomes
            a folder that peft opens. A load then needs a model that has the same base.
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
    options = SaveOptions(
        layout=layout,
        model=model,
        lora=lora,
        group=group,
        background=bool(background),
        overwrite=bool(overwrite),
        timeout=as_timedelta(timeout),
    )
    return save_run(path, state, options, Succession())
