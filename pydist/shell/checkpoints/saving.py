"""Saves a layout's weights as a Hugging Face folder, after saying what a user should know."""

import json
from pathlib import Path

import torch

from pydist.core.dtypes import CASTABLE, dtype_name
from pydist.core.errors import PydistError
from pydist.core.formats.checkpoint import saved_model
from pydist.core.formats.training_state import PREFIX
from pydist.core.layouts.layout import Layout, require_within
from pydist.core.models.spec import ModelSpec
from pydist.core.values import as_int
from pydist.shell.checkpoints.casting import wide_tensors
from pydist.shell.checkpoints.companions import Companions, companions_of
from pydist.shell.checkpoints.folder import PathLike
from pydist.shell.checkpoints.review import remarks, remarks_on_weights, vote_on_weights
from pydist.shell.checkpoints.writing import MAX_FILE_BYTES, Job, folder_to_save, write_folder
from pydist.shell.group.channel import Channel, collective
from pydist.shell.group.groups import Group
from pydist.shell.group.timeouts import TIMEOUT, Timeout, as_timedelta
from pydist.tensors.warning import warn
from pydist.tensors.weights.binding import Weights


def save_checkpoint(
    path: PathLike,
    layout: Layout,
    weights: Weights | None,
    *,
    group: Group | None = None,
    max_file_bytes: int = MAX_FILE_BYTES,
    progress: bool = False,
    timeout: Timeout = TIMEOUT,
    dtype: str | torch.dtype | None = None,
) -> None:
    """Write a sharded safetensors folder that `from_pretrained` opens. Collective.

    A transformers model is saved as by `save_pretrained`. An earlier checkpoint in the folder
    stays whole until the new one is. Warnings come before any file changes, and name what is left
    out, what is deleted, and what config.json contradicts.

    Args:
        path: A folder that all ranks see.
        layout: How the weights lie.
        weights: A module or a mapping of tensors, or None on a rank outside the layout.
        group: By default the default process group.
        max_file_bytes: The size of a file, unless it has only one tensor. A writer holds no
            more than this at a time, or than 4 MiB.
        progress: Show a bar on rank 0.
        timeout: The longest wait for another rank, in seconds or as a timedelta.
        dtype: Cast floating tensors to this, and say so in the config. Those that transformers
            keeps in float32 stay as they are, and a warning names any that overflow.

    Raises:
        PydistError: The weights do not fit the layout, or the folder cannot take them.
        RankError: Another rank failed.

    Example:
        >>> module = torch.nn.Linear(3, 2)
        >>> pydist.save_checkpoint("step-2", pydist.layout_of(module), module)
    """
    with collective(group, "save_checkpoint", as_timedelta(timeout)) as channel:
        with channel.together() as ballot:
            ballot.vote("max_file_bytes", as_int(max_file_bytes, "max_file_bytes", least=1))
        ballot.require_same("max_file_bytes")
        model, companions = what_to_save(channel, layout, weights, dtype, folder_to_save(path))
        job = Job(model, max_file_bytes, "save" if progress else None)
        write_folder(channel, path, job, layout, weights, companions)


def what_to_save(
    channel: Channel,
    layout: Layout,
    weights: Weights | None,
    dtype: object,
    folder: Path | None = None,
    *,
    has_state: bool = False,
) -> tuple[ModelSpec, Companions]:
    """Collective. It checks the weights, and warns of what a save to `folder` would lose.

    With `has_state`, what the layout has no place for is saved elsewhere.
    """
    rank, first = channel.rank, layout.ranks[0]
    with channel.together() as ballot:
        name = None if dtype is None else dtype_name(dtype)
        if name not in (None, *CASTABLE):
            raise PydistError(f"dtype must be one of {', '.join(CASTABLE)}, not {name}")
        require_within(layout, channel.size)
        ballot.vote("dtype", name)
        vote_on_weights(ballot, layout, weights, rank, has_state=has_state)
        if rank == first:
            ballot.vote("companions", companions := companions_of(layout, weights, name))
            said = [*remarks(folder, layout, weights, companions.config_json)] if folder else []
            if folder and not has_state and any(folder.glob(f"{PREFIX}*")):
                said.append(f"load_state will no longer read the training state in {folder}")
            ballot.vote("remarks", said)
    for topic in ("the layout", "dtype"):
        ballot.require_same(topic)
    companions = ballot.tally("companions", Companions)[first]
    said = [*ballot.tally("remarks", list[str])[first], *remarks_on_weights(ballot, layout)]

    with channel.together() as answer:
        for remark in said:
            warn(remark)
        if name and rank == first:  # It builds the model on meta, which takes a while.
            config = json.loads(companions.config_json or "null")
            answer.vote("wide", wide_tensors(config, layout.model.shapes, name))
    with channel.together():
        wide = next(iter(answer.values("wide", list[str])), [])
        return saved_model(layout, name, companions.unsaved, wide), companions
