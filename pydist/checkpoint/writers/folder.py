"""A whole save of a Hugging Face folder: the review, the hidden folder, the shards, the commit."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pydist.checkpoint.formats.versions import MANIFESTS
from pydist.checkpoint.storage.base import PathLike
from pydist.checkpoint.storage.history import VersionHistory
from pydist.checkpoint.storage.lookup import absolute_path
from pydist.checkpoint.storage.paths import StoredPath
from pydist.checkpoint.storage.pending import wait_before_saving
from pydist.checkpoint.writers.aux_files import AuxFiles
from pydist.checkpoint.writers.commit import (
    NewCheckpoint,
    NewState,
    Obsolete,
    OpenSave,
    commit_on_disk,
)
from pydist.checkpoint.writers.flaws import require_no_worse
from pydist.checkpoint.writers.review import (
    NewModel,
    Replacement,
    holds_weights,
    review_folder,
)
from pydist.checkpoint.writers.schedule import writers_of
from pydist.checkpoint.writers.shards import MOST_WRITERS, ShardSet, WriteJob, write_shards
from pydist.checkpoint.writers.states import states_at_stake
from pydist.checkpoint.writers.temp_dir import TempDir, open_temp_dir
from pydist.core.errors import PydistError
from pydist.core.layouts.layout import Layout
from pydist.core.values import EMPTY
from pydist.shell.collective import Collective
from pydist.shell.helpers.collectives import appears
from pydist.weights.binding.binding import BoundTensors, Weights


def write_folder(
    channel: Collective,
    path: PathLike,
    job: WriteJob,
    layout: Layout,
    weights: Weights | BoundTensors | None,
    aux_files: AuxFiles,
    carried: Mapping[str, StoredPath] = EMPTY,
    *,
    overwrite: bool = False,
    is_copy: bool = True,
) -> None:
    """Write a model, and make it the checkpoint at `path`. Collective.

    Args:
        channel: The call that saves.
        path: The folder, as the user gave it.
        job: What the shards are to hold.
        layout: The layout of `weights`.
        weights: This rank's tensors.
        aux_files: The config and the other small files.
        carried: On rank 0, files to copy in, by their paths in the folder.
        overwrite: Whether to replace what the review would protect.
        is_copy: Whether the config and the weights come from one checkpoint.
    """
    with channel.all_or_raise():
        folder = absolute_path(path, channel.timeout)
        wait_before_saving()
    replacement = Replacement(bool(overwrite))
    users_weights = weights.weights if isinstance(weights, BoundTensors) else weights
    new_model = NewModel(layout, users_weights, aux_files, is_copy)
    review = review_folder(channel, folder, replacement, new_model)
    aux_files = review.files_to_write(aux_files)

    with shared_save(channel, folder, layout, replacement) as save:
        temp_dir = save.temp_dir
        job = job._replace(replaces_weights=save.replaces_weights, suffix=temp_dir.shard_suffix)
        (shards,) = write_shards(channel, [ShardSet(temp_dir.files, job, layout, weights)])
        with channel.all_or_refuse():
            if channel.rank == 0:
                if save.replaces_weights:
                    require_no_worse(shards.flaws, folder, "the model", folder)
                replaces_state = bool(states_at_stake(folder, is_state=False))
                checkpoint = NewCheckpoint(
                    shards.weight_map, shards.total_bytes, aux_files, job.model, carried=carried
                )
                save.commit(checkpoint, Obsolete(review.stale_files, replaces_state))


class SharedSave(NamedTuple):
    """A save that has begun, as every rank sees it."""

    temp_dir: TempDir
    replaces_weights: bool
    """Whether the folder holds any weights, or the save supersedes another folder's."""
    commit: Callable[[NewCheckpoint | NewState, Obsolete], None]
    """As `OpenSave.commit`, and then it lets other saves in again. Only rank 0 calls it."""


@contextmanager
def open_save(folder: StoredPath) -> Iterator[OpenSave]:
    """Keep other saves out of a folder, and make a hidden folder in it. Only rank 0 calls this."""
    if folder.storage.is_remote:
        from pydist.checkpoint.writers.bucket import open_bucket_save  # It imports obstore.

        with open_bucket_save(folder) as save:
            yield save
    else:
        with open_temp_dir(folder) as temp_dir:
            yield OpenSave(temp_dir, partial(commit_on_disk, temp_dir))


@contextmanager
def shared_save(
    channel: Collective, folder: StoredPath, layout: Layout | None, replacement: Replacement
) -> Iterator[SharedSave]:
    """Begin a save on rank 0, and check that the writers see its hidden folder. Collective.

    The writers are those of `layout`, or every rank if there is none.
    """
    with ExitStack() as cleanup:
        with channel.all_or_raise() as ballot:
            if channel.rank == 0:
                is_place = folder.is_dir() and (folder / MANIFESTS).is_dir()
                if is_place and VersionHistory(folder.as_storage()).numbers:
                    raise PydistError(f"{folder} has published versions; save to another folder")
                opened = cleanup.enter_context(open_save(folder))
                # Again, now that the lock is held: another process may have saved since the review.
                replacement.require_allowed(folder)
                temp_dir = opened.temp_dir
                ballot.vote("draft", (temp_dir.path.name, temp_dir.in_place, str(folder)))
                ballot.vote(
                    "replaces weights", bool(replacement.superseded) or holds_weights(folder)
                )
        hidden_name, in_place, first_ranks_path = ballot.tally("draft", tuple[str, bool, str])[0]
        (replaces_weights,) = ballot.values("replaces weights", bool)
        temp_dir = TempDir(folder / Path(hidden_name).name, in_place)

        with channel.all_or_raise():
            # A rank that names another folder may be in another save, and so must see this one.
            most_writers = MOST_WRITERS if first_ranks_path == str(folder) else channel.size
            must_see = not layout or channel.rank in writers_of(layout, most_writers)
            if must_see and channel.rank != 0 and not _appears(temp_dir.path):
                raise PydistError(f"this rank's {folder} is not rank 0's; save to a shared folder")

        def commit(new: NewCheckpoint | NewState, obsolete: Obsolete) -> None:
            opened.commit(new, obsolete)
            # The ballot that follows then also says that the folder is free for the next save.
            cleanup.close()

        yield SharedSave(temp_dir, replaces_weights, commit)


def _appears(folder: StoredPath) -> bool:
    """Whether a folder that another rank has just made is there. A mount may show it late."""
    folder.refresh()
    return folder.is_dir() if folder.on_disk is None else appears(folder.on_disk)
