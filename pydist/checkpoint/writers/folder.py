"""A whole save of a Hugging Face folder: the review, the hidden folder, the shards, the commit."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pydist.checkpoint.formats.urls import without_secrets
from pydist.checkpoint.storage.base import PathLike
from pydist.checkpoint.storage.history import VersionHistory
from pydist.checkpoint.storage.local import LocalStorage
from pydist.checkpoint.storage.lookup import is_url
from pydist.checkpoint.storage.pending import wait_before_saving
from pydist.checkpoint.writers.aux_files import AuxFiles
from pydist.checkpoint.writers.commit import NewCheckpoint, model_commit
from pydist.checkpoint.writers.flaws import require_no_worse
from pydist.checkpoint.writers.review import (
    NewModel,
    Replacement,
    holds_weights,
    review_folder,
)
from pydist.checkpoint.writers.schedule import writers_of
from pydist.checkpoint.writers.shards import MOST_WRITERS, WriteJob, write_shards
from pydist.checkpoint.writers.states import remove_states, states_at_stake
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
    carried: Mapping[str, Path] = EMPTY,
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
        folder = folder_to_save(path)
        wait_before_saving()
    replacement = Replacement(bool(overwrite))
    users_weights = weights.weights if isinstance(weights, BoundTensors) else weights
    new_model = NewModel(layout, users_weights, aux_files, is_copy)
    review = review_folder(channel, folder, replacement, new_model)
    aux_files = review.companions_for(aux_files)

    with shared_temp_dir(channel, path, layout, replacement) as (temp_dir, replaces_weights):
        job = job._replace(replaces_weights=replaces_weights)
        shards = write_shards(channel, temp_dir.files, job, layout, weights)
        with channel.all_or_refuse():
            if channel.rank == 0:
                if replaces_weights:
                    require_no_worse(shards.flaws, folder, "the model", folder)
                replaces_state = bool(states_at_stake(folder, is_state=False))
                checkpoint = NewCheckpoint(
                    shards.homes, shards.total_bytes, aux_files, job.model, carried=carried
                )
                model_commit(temp_dir, checkpoint).run()
                review.remove_stale_files(folder)
                if replaces_state:
                    remove_states(folder)


def folder_to_save(path: PathLike) -> Path:
    """The folder that a user has named for a save. A URL is refused."""
    if is_url(path):
        url = without_secrets(str(path))
        raise PydistError(f"{url} is a URL; a save needs a folder, and Publisher takes a URL")
    return Path(path).expanduser()


@contextmanager
def shared_temp_dir(
    channel: Collective, path: PathLike, layout: Layout | None, replacement: Replacement
) -> Iterator[tuple[TempDir, bool]]:
    """Open a save's hidden folder on rank 0, and check that the writers see it. Collective.

    The writers are those of `layout`, or every rank if there is none. This yields the hidden
    folder, and whether the save replaces any weights.
    """
    with ExitStack() as cleanup:
        with channel.all_or_raise() as ballot:
            folder = folder_to_save(path)
            if channel.rank == 0:
                if folder.is_dir() and VersionHistory(LocalStorage(folder)).numbers:
                    raise PydistError(f"{folder} has published versions; save to another folder")
                temp_dir = cleanup.enter_context(open_temp_dir(folder))
                # Again, now that the lock is held: another process may have saved since the review.
                replacement.require_allowed(folder)
                ballot.vote("draft", (temp_dir.path.name, temp_dir.in_place, str(path)))
                ballot.vote("replaces weights", holds_weights(folder))
        hidden_name, in_place, first_ranks_path = ballot.tally("draft", tuple[str, bool, str])[0]
        (replaces_weights,) = ballot.values("replaces weights", bool)
        temp_dir = TempDir(folder / Path(hidden_name).name, in_place)

        with channel.all_or_raise():
            # A rank that names another folder may be in another save, and so must see this one.
            most_writers = MOST_WRITERS if first_ranks_path == str(path) else channel.size
            must_see = not layout or channel.rank in writers_of(layout, most_writers)
            if must_see and not appears(temp_dir.path):
                raise PydistError(f"this rank's {folder} is not rank 0's; save to a shared folder")
        yield temp_dir, replaces_weights
        with channel.all_or_raise():
            cleanup.close()
