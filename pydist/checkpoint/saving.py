"""Saves a layout's weights as a Hugging Face folder."""

import json
from collections.abc import Iterable, Sequence

import torch
from torch import nn

from pydist.checkpoint.formats.adapters import adapter_files
from pydist.checkpoint.formats.checkpoint import saved_model
from pydist.checkpoint.storage.base import PathLike
from pydist.checkpoint.writers.aux_files import AuxFiles, aux_files_of
from pydist.checkpoint.writers.casting import wide_tensors
from pydist.checkpoint.writers.folder import write_folder
from pydist.checkpoint.writers.shards import MAX_FILE_BYTES, WriteJob
from pydist.core.dtypes import CASTABLE, dtype_name
from pydist.core.errors import PydistError, abbreviate
from pydist.core.layouts.layout import Layout
from pydist.core.models.spec import ModelSpec
from pydist.core.values import as_int
from pydist.shell.collective import Collective, collective
from pydist.shell.groups import GroupLike
from pydist.shell.timeouts import TIMEOUT, Timeout, as_timedelta
from pydist.weights.binding.binding import BoundTensors, Weights
from pydist.weights.binding.modules import has_adapters
from pydist.weights.sharded_model import ShardedModel

_IS_PEFT = (
    "this is a peft model, and from_pretrained would find none of its weights in the folder; save "
    "merge_and_unload() for the whole model, call its own save_pretrained for the adapters, or "
    "pass its state_dict() for a folder that only pydist reopens"
)


def save_checkpoint(
    path: PathLike,
    layout: Layout,
    weights: Weights | Sequence[nn.Module] | None,
    *,
    group: GroupLike | None = None,
    max_file_bytes: int = MAX_FILE_BYTES,
    progress: bool | None = None,
    timeout: Timeout = TIMEOUT,
    dtype: str | torch.dtype | None = None,
    skip: str | Iterable[str] = (),
    overwrite: bool = False,
) -> None:
    """Write a sharded safetensors folder that `from_pretrained` opens. Collective.

    A transformers model is saved as by `save_pretrained`. An earlier checkpoint in the folder
    stays whole until the new one is. Finite weights are never replaced by a NaN or an infinity.

    Args:
        path: A folder that all ranks see, or a bucket's URL.
        layout: How the weights lie.
        weights: A module or a mapping of tensors, or None on a rank outside the layout.
        group: By default the default process group.
        max_file_bytes: The size of a file, unless it has only one tensor. A writer holds no
            more than this at a time, or than 4 MiB.
        progress: Whether rank 0 shows a bar. By default a terminal gets one after a few seconds.
        timeout: The longest wait for another rank, in seconds or as a timedelta.
        dtype: Cast floating tensors to this, and say so in the config. Those that transformers
            keeps in float32 stay as they are. A cast that overflows is refused.
        skip: Shell-style patterns of the entries that are meant to be left out.
        overwrite: Replace a training state, or a model that has tensors which this one lacks. The
            old model's copies in other formats go too, as does a config that no longer fits.

    Raises:
        PydistError: The weights do not fit the layout or their config, or the save would lose
            what the folder holds.
        RankError: Another rank failed.

    Example:
        >>> module = torch.nn.Linear(3, 2)
        >>> pydist.save_checkpoint("step-2", pydist.layout_of(module), module)
    """
    with collective(group, "save_checkpoint", as_timedelta(timeout)) as channel:
        with channel.all_or_raise() as ballot:
            ballot.vote("max_file_bytes", as_int(max_file_bytes, "max_file_bytes", least=1))
            if has_adapters(weights):
                raise PydistError(_IS_PEFT)
        ballot.require_same("max_file_bytes")
        sharded = ShardedModel(channel, weights, layout=layout, skip=skip)
        tensors = sharded.checked(channel)
        model, aux_files = describe_save(channel, sharded, tensors, dtype)
        job = WriteJob(model, max_file_bytes, progress)
        write_folder(
            channel, path, job, layout, tensors, aux_files, overwrite=overwrite, is_copy=False
        )


def describe_save(
    channel: Collective,
    sharded: ShardedModel,
    tensors: BoundTensors,
    dtype: object,
) -> tuple[ModelSpec, AuxFiles]:
    """The model that the files will hold, and the small files beside them. Collective.

    A save that would leave out one of the weights' entries is refused.
    """
    layout = sharded.layout
    # The layout's first rank describes the model for all. Rank 0 may have no module.
    describer = layout.ranks[0]
    with channel.all_or_raise() as ballot:
        cast_dtype = None if dtype is None else dtype_name(dtype)
        if cast_dtype not in (None, *CASTABLE):
            raise PydistError(f"dtype must be one of {', '.join(CASTABLE)}, not {cast_dtype}")
        ballot.vote("dtype", cast_dtype)
        left_out = sharded.left_out(tensors)
        if left_out:
            raise PydistError(
                f"the layout has no place for {abbreviate(left_out, 12)}, which would be lost; "
                "name them in skip= if that is meant, or save a whole run with save_state"
            )
        plain = sharded.plain(values=False)
        if channel.rank == describer and sharded.adapter:
            ballot.vote("aux_files", AuxFiles.of(None, adapter_files(sharded.adapter)))
        elif channel.rank == describer:
            ballot.vote("aux_files", aux_files_of(layout, plain, cast_dtype))
    ballot.require_same("dtype")
    aux_files = ballot.tally("aux_files", AuxFiles)[describer]

    with channel.all_or_raise() as ballot:
        # Only one rank does this, as it builds the model on the meta device, which takes a while.
        if cast_dtype and channel.rank == describer:
            config = json.loads(aux_files.config_json or "null")
            ballot.vote("wide", wide_tensors(config, layout.model.shapes, cast_dtype))
    with channel.all_or_raise():
        votes = ballot.values("wide", list[str])
        wide = votes[0] if votes else []
        omitted = [*aux_files.unsaved, *sharded.skipped]
        return saved_model(layout, cast_dtype, omitted, wide), aux_files
