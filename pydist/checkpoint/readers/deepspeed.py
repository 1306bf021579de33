"""Reads the model in a folder that a DeepSpeed engine has saved, at any stage of ZeRO.

The weights are the optimizer's float32 masters, as for DeepSpeed's own `zero_to_fp32`. They lie in
flat buffers, in the order of the model file's `param_shapes`:

- At stages 1 and 2, each group of parameters is one buffer, of which each rank has a range.
- At stage 3, each parameter is cut evenly. A rank's buffers hold its part of each in turn.

What no optimizer steps, such as a frozen weight or a buffer, is in the model files.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydist.checkpoint.readers.archives import parsing
from pydist.checkpoint.readers.base import ReadRequest
from pydist.checkpoint.readers.chunked_reader import ChunkedReader, chunked_reader
from pydist.checkpoint.readers.chunks import ChunkedTensor
from pydist.checkpoint.readers.dcp import load_with_whole_tensors
from pydist.checkpoint.readers.reshaping import FlatBuffer, joined
from pydist.checkpoint.readers.trees import ChunkedTensors, StateTree, Unreadable, module_tensors
from pydist.checkpoint.storage.paths import StoredPath
from pydist.core.errors import PydistError, abbreviate
from pydist.core.geometry.partition import ceil_div, round_up
from pydist.core.limits import MAX_RANKS
from pydist.core.values import as_int, as_shape

_MODEL_FILE = "mp_rank_00_model_states.pt"
_RANKS_MODEL_FILE = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
_OPTIMIZER_FILE = re.compile(r"((?:bf16_)?zero_pp_rank_)\d+(_mp_rank_00_optim_states\.pt)")
_OTHER_PARALLELISM = re.compile(r".*(mp_rank_(?!00_)\d+_|layer_\d+[-_]|expert_\d+_).*_states\.pt")
NO_OPTIMIZER = Unreadable(
    "pydist reads only the weights of DeepSpeed's own files. Resume them with "
    "engine.load_checkpoint, and save_state then writes a state that fits any layout; or leave the "
    "optimizer out to start it afresh"
)
"""Stands for the optimizer in the tree of a run whose optimizer DeepSpeed has saved."""


def read_deepspeed(folder: StoredPath, request: ReadRequest) -> ChunkedReader | None:
    """The reader for one tag's folder, such as `global_step100`."""
    names = folder.names()
    if not any(name.endswith(("_model_states.pt", "_optim_states.pt")) for name in names):
        return None
    cut_files = [name for name in names if _OTHER_PARALLELISM.fullmatch(name)]
    if cut_files:
        raise _other_parallelism_error(folder, abbreviate(cut_files, 2))

    is_stage_3 = any(re.fullmatch(_RANKS_MODEL_FILE.format(r"\d+"), name) for name in names)
    files = [folder / (_RANKS_MODEL_FILE.format(0) if is_stage_3 else _MODEL_FILE)]
    first = load_with_whole_tensors(files[0])
    with parsing(files[0]):
        if first.get("ds_autoep_layers") or first.get("autoep_layers"):
            raise _other_parallelism_error(folder, "experts on ranks of their own")
        tensors = dict(module_tensors(first["module"], "its module"))
        size = as_int(first["dp_world_size"], "dp_world_size", least=1)

    optimizer_files = _optimizer_files(folder, names, size, is_required=is_stage_3)
    optimizers = [load_with_whole_tensors(file) for file in optimizer_files]
    models = [first]
    if is_stage_3 and first.get("frozen_param_shapes"):
        files += [folder / _RANKS_MODEL_FILE.format(rank) for rank in range(1, len(optimizers))]
        models += map(load_with_whole_tensors, files[1:])

    with parsing(folder):
        states = [optimizer["optimizer_state_dict"] for optimizer in optimizers]
        if is_stage_3:
            tensors = _stage_3_tensors(tensors, models, states)
        elif states:
            tensors |= _masters_by_group(first["param_shapes"], states)
        for alias, name in first.get("shared_params", {}).items():
            if name in tensors:
                tensors[alias] = tensors[name]
        tree = _values_in(first) | {"model": tensors, "optimizer": NO_OPTIMIZER}

    all_files = [*files, *optimizer_files]
    return chunked_reader(folder, all_files, tensors, lambda rank: tree, size)


def _other_parallelism_error(folder: StoredPath, sign: str) -> PydistError:
    return PydistError(
        f"{folder} has {sign}, so DeepSpeed cut the model by tensor, pipeline or expert "
        "parallelism, which pydist does not read; save the model with engine.save_16bit_model"
    )


def _optimizer_files(
    folder: StoredPath, names: Sequence[str], size: int, *, is_required: bool
) -> list[StoredPath]:
    """Every rank's file of the optimizer. Before stage 3, the model file can do without them."""
    matches = [match for match in map(_OPTIMIZER_FILE.fullmatch, names) if match]
    if not matches:
        if is_required:
            raise PydistError(
                f"{folder} has no *_optim_states.pt, and at ZeRO's stage 3 only those files hold "
                "the weights"
            )
        return []
    prefix, suffix = matches[0].groups()
    files = []
    # Under sequence parallelism, more ranks than `size` divide the optimizer.
    for rank in range(min(max(size, len(matches)), MAX_RANKS)):
        file = folder / f"{prefix}{rank}{suffix}"
        if file.name not in names:
            raise PydistError(f"{file} is missing")
        files.append(file)
    return files


def _require_all_ranks(states: Sequence[StateTree]) -> None:
    counts = states[0]["partition_count"]
    count = max(counts) if isinstance(counts, list) else counts
    if count != len(states):
        raise PydistError(
            f"{count} ranks divided its optimizer, and it has the files of {len(states)}; "
            "keep all of one save's files, and no others"
        )


def _masters_by_group(
    shapes_by_group: Sequence[Mapping[str, Any]], states: Sequence[StateTree]
) -> dict[str, ChunkedTensor]:
    """The masters of stage 1 or 2, from each rank's state of the optimizer."""
    _require_all_ranks(states)
    paddings_by_group = states[0].get("param_alignment_paddings")
    masters = {}
    for group, shapes in enumerate(shapes_by_group):
        ranges = [state["single_partition_of_fp32_groups"][group] for state in states]
        buffer = FlatBuffer(joined(ranges))
        paddings = paddings_by_group[group] if paddings_by_group else [0] * len(shapes)
        offset = 0
        for (name, shape), padding in zip(shapes.items(), paddings, strict=True):
            masters[name] = buffer.tensor_at(offset, as_shape(shape))
            offset += math.prod(shape) + as_int(padding, "a padding", least=0)

        # DeepSpeed pads a group to a multiple of this, and saves some of that padding.
        multiple = 2 * len(states)
        if round_up(offset, multiple) != round_up(buffer.numel, multiple):
            raise PydistError(f"group {group} has {buffer.numel} elements, for {offset} of weights")
    return masters


def _stage_3_tensors(
    placeholders: ChunkedTensors, models: Sequence[StateTree], states: Sequence[StateTree]
) -> dict[str, ChunkedTensor]:
    """The tensors of stage 3. The module's own `placeholders` hold only its buffers' values."""
    _require_all_ranks(states)
    first = models[0]
    tensors = {name: placeholders[name] for name in first["buffer_names"] if name in placeholders}
    for name, shape in (first.get("frozen_param_shapes") or {}).items():
        parts = [model["frozen_param_fragments"][name] for model in models]
        tensors[name] = FlatBuffer(joined(parts)).tensor_at(0, as_shape(shape))
    tensors.update(_masters_by_parameter(first["param_shapes"], states))
    return tensors


def _masters_by_parameter(
    shapes_by_group: Sequence[Mapping[str, Any]], states: Sequence[StateTree]
) -> Iterator[tuple[str, ChunkedTensor]]:
    buffers = [FlatBuffer(joined(state["fp32_flat_groups"])) for state in states]
    offset = 0
    for shapes in shapes_by_group:
        for name, sizes in shapes.items():
            shape = as_shape(sizes)
            part_numel = ceil_div(math.prod(shape), len(buffers))
            parts = [buffer.tensor_at(offset, (part_numel,)) for buffer in buffers]
            yield name, FlatBuffer(joined(parts)).tensor_at(0, shape)
            offset += part_numel
    if any(buffer.numel != offset for buffer in buffers):
        raise PydistError(f"its ranks' buffers do not each have {offset} elements")


def _values_in(model_file: StateTree) -> StateTree:
    """The step counts, the scheduler's state and the user's `client_state`."""
    internal = re.compile(
        r"module|buffer_names|optimizer|(frozen_)?param_\w+|shared_params|data_sampler|random_ltd"
        r"|sparse_tensor_module_names|(dp|mp)_world_size|ds_\w+|checkpoint_parallel_\w+"
        r"|universal_checkpoint_info"
    )
    return {
        key: value
        for key, value in model_file.items()
        if value is not None and not internal.fullmatch(str(key))
    }
