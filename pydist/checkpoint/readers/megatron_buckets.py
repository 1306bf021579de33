"""Finds each parameter's moments in the flat buckets of Megatron's `dp_reshardable` format.

That format is Megatron's default. Each model-parallel rank saves its optimizer's buckets as they
are, and nothing says which parameter lies where: Megatron itself resumes them only in the same
tensor, pipeline and expert parallelism. But two facts give the places away.

- A bucket is saved as one chunk for each parameter, so the chunks' ends include the parameters'.
- Each bucket has the float32 masters too, and a master rounds to its saved weight.

So the parameter at an offset is the one whose size reaches the end of a chunk, and whose first
values are those of the masters there. Several may fit, as norms do that have not left 1 yet. Then
the order decides: a buffer has its parameters from the model's last to its first.

The result is as if Megatron had saved `fully_reshardable`, and so fits any layout.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from pydist.checkpoint.readers.chunks import ChunkedTensor
from pydist.checkpoint.readers.megatron import EMBEDDING, MegatronReader
from pydist.checkpoint.readers.reshaping import FlatBuffer, joined, selected, sliced
from pydist.checkpoint.readers.trees import ChunkedTensors, StateTree, resolved
from pydist.core.errors import PydistError, abbreviate
from pydist.core.geometry.partition import round_up
from pydist.core.limits import MAX_LAYERS

_BUCKET = re.compile(
    r"(?:chained_(\d+)\.)?optimizer\.distributed\.dp_group_idx_(\d+)\.gbuf_idx_(\d+)"
    r"\.dtype_.*\.bucket_idx_(\d+)\.(\w+)"
)
_RANKS_OBJECT = re.compile(r"(.*\.dp_group_idx_\d+)\.(optimizer|grad_scaler)/shard_0_1")
_MASTERS = "param"
_ALIGNMENT = 64
"""Each parameter begins at a multiple of so many elements."""
_SAMPLE_NUMEL = 64
_ORDER_IN_LAYER = (
    ".linear_proj.",
    ".input_layernorm.",
    ".q_layernorm.",
    ".k_layernorm.",
    ".kv_layernorm.",
    ".self_attention.",
    ".pre_mlp_layernorm.",
    ".router.",
    ".experts.",
    ".shared_experts.",
)
"""The order of a layer's modules, as far as two of them may have equal weights."""
_LAYERS_AT_ENDS = {
    "embedding": -1,
    "decoder": MAX_LAYERS,
    "mtp": MAX_LAYERS + 1,
    "output_layer": MAX_LAYERS + 2,
}
"""Where the parameters that belong to no layer come, by the start of their names."""
_WAY_OUT = (
    "resume it in Megatron, and save it with save_state or --dist-ckpt-optim-fully-reshardable"
)


class _BucketKey(NamedTuple):
    model_rank: int
    """The rank within the group for tensor, expert and pipeline parallelism, in that order."""
    optimizer: int
    buffer: int
    bucket: int


class _Position(NamedTuple):
    """Where a parameter comes in the model."""

    layer: int
    module: int
    expert: int

    @classmethod
    def of(cls, name: str) -> "_Position":
        layer = re.match(r"decoder\.layers\.(\d+)\.", name)
        expert = re.search(r"\.local_experts\.(\d+)\.", name)
        modules = [index for index, module in enumerate(_ORDER_IN_LAYER) if module in name]
        return cls(
            int(layer[1]) if layer else _LAYERS_AT_ENDS.get(name.partition(".")[0], MAX_LAYERS),
            min(modules, default=len(_ORDER_IN_LAYER)),
            int(expert[1]) if expert else -1,
        )


class _Parameter(NamedTuple):
    """What one tensor-parallel rank held of a saved weight."""

    position: _Position
    name: str
    tp_rank: int
    tp_size: int
    dim: int
    """The dim along which the weight was cut."""
    spans: tuple[range, ...]
    """The rank's parts of that dim. A gated layer has one of the gate, and one of the rest."""
    shape: tuple[int, ...]


class _Form(NamedTuple):
    """What is needed to take a sample of a bucket that compares with a parameter's."""

    numel: int
    sample_numel: int
    dtype: str


def _spans_by_dim(tensor: ChunkedTensor) -> list[list[range]]:
    """For each dim, the distinct ranges into which the saving ranks had cut it."""
    spans_by_dim = []
    for dim in range(len(tensor.shape)):
        bounds = {span for chunk in tensor.chunks for span in chunk.window[dim]}
        spans_by_dim.append([range(*span) for span in sorted(bounds)])
    return spans_by_dim


def _parameters_of(weights: ChunkedTensors) -> Iterator[_Parameter]:
    """Each rank's part of each weight. The weights' chunks show how they were cut."""
    tp_size = len(_spans_by_dim(weights[EMBEDDING])[0])
    expert_outputs = (name for name in weights if re.search(r"experts\.\d+\.linear_fc2\.w", name))
    expert_output = next(expert_outputs, None)
    etp_size = len(_spans_by_dim(weights[expert_output])[1]) if expert_output else tp_size

    for name, weight in weights.items():
        position = _Position.of(name)
        size = tp_size if position.expert < 0 else etp_size
        spans_by_dim = _spans_by_dim(weight)
        dim = max(range(len(spans_by_dim)), key=lambda dim: len(spans_by_dim[dim]))
        all_spans = spans_by_dim[dim]
        for rank in range(size):
            spans = tuple(all_spans if len(all_spans) == 1 else all_spans[rank::size])
            shape = (*weight.shape[:dim], sum(map(len, spans)), *weight.shape[dim + 1 :])
            yield _Parameter(position, name, rank, size, dim, spans, shape)


class _Finder:
    """Tells which parameter lies at each place of the buckets, which it is shown one by one."""

    def __init__(self, reader: MegatronReader) -> None:
        self._maps = reader.maps
        self._by_sample: dict[_Form, dict[bytes, list[_Parameter]]] = {}
        self._found: set[_Parameter] = set()
        self._layer = math.inf
        """The layer of the last parameter in this buffer."""
        for parameter in _parameters_of(reader.tensors):
            first_row = sliced(reader.tensors[parameter.name], parameter.dim, parameter.spans[0])
            while len(first_row.shape) > 1:
                first_row = selected(first_row, 0, 0)
            start = sliced(first_row, 0, range(min(first_row.shape[0], _SAMPLE_NUMEL)))
            form = _Form(math.prod(parameter.shape), start.shape[0], start.dtype)
            by_sample = self._by_sample.setdefault(form, {})
            by_sample.setdefault(self._sample(start, form), []).append(parameter)

    def _sample(self, values: ChunkedTensor, form: _Form) -> bytes:
        """Some values as the weight's dtype rounds them."""
        import torch

        rounded = self._maps.whole(values, "a bucket").to(getattr(torch, form.dtype))
        return rounded.double().numpy().tobytes()

    def begin_buffer(self) -> None:
        self._layer = math.inf

    def parameters_in(self, masters: FlatBuffer, model_rank: int) -> list[tuple[int, _Parameter]]:
        """The parameters of the buffer's next bucket, each with its offset."""
        chunk_ends = set(masters.chunk_ends)
        located = []
        offset = 0
        while offset < masters.numel:
            candidates: list[_Parameter] = []
            for form, by_sample in self._by_sample.items():
                if offset + form.numel in chunk_ends and offset + form.numel <= masters.numel:
                    sample = self._sample(masters.tensor_at(offset, (form.sample_numel,)), form)
                    candidates += by_sample.get(sample, ())
            parameter = self._choose(candidates, model_rank)
            located.append((offset, parameter))
            offset = round_up(offset + math.prod(parameter.shape), _ALIGNMENT)
        return located

    def _choose(self, candidates: Sequence[_Parameter], model_rank: int) -> _Parameter:
        """Of the parameters that fit, the next one on the way back through the model."""
        possible = []
        for parameter in candidates:
            # A tied embedding is on the last stage too.
            is_free = parameter not in self._found or parameter.name == EMBEDDING
            if is_free and parameter.tp_rank == model_rank % parameter.tp_size:
                possible.append(parameter)
        if not possible:
            raise PydistError(
                "its optimizer's buckets have masters that round to none of the saved weights, so "
                f"pydist cannot tell whose they are; {_WAY_OUT}"
            )
        ahead = [parameter for parameter in possible if parameter.position.layer <= self._layer]
        chosen = max(ahead or possible, key=lambda parameter: parameter.position)
        rivals = {other.name for other in possible if other.position == chosen.position}
        if len(rivals) > 1:
            raise PydistError(
                f"{abbreviate(sorted(rivals))} begin with equal values, so pydist cannot tell "
                f"whose moments its optimizer's buckets have; {_WAY_OUT}"
            )
        self._found.add(chosen)
        if chosen.name != EMBEDDING:
            self._layer = chosen.position.layer
        return chosen


def _buckets_in(tree: StateTree) -> dict[_BucketKey, dict[str, FlatBuffer]]:
    """Each bucket's tensors, by their keys in the optimizer's state."""
    buckets: dict[_BucketKey, dict[str, FlatBuffer]] = {}
    for name, node in tree.items():
        match = _BUCKET.fullmatch(str(name))
        if match:
            optimizer, model_rank, buffer, bucket = (int(part or 0) for part in match.groups()[:4])
            key = _BucketKey(model_rank, optimizer, buffer, bucket)
            buckets.setdefault(key, {})[match[5]] = FlatBuffer(node)
    return buckets


def ranks_settings(tree: StateTree) -> dict[str, StateTree]:
    """The groups and the scaler that go with the buckets, for each model-parallel rank."""
    settings: dict[str, StateTree] = {}
    for name, node in tree.items():
        match = _RANKS_OBJECT.fullmatch(str(name))
        if match:
            owner, kind = match.groups()
            (settings.setdefault(owner, {})[kind],) = resolved(node)
    return settings


def moments_in_buckets(reader: MegatronReader) -> dict[str, dict[str, ChunkedTensor]]:
    """By Megatron's key, each moment of each parameter. It is empty if there are no buckets."""
    buckets = _buckets_in(reader.tree(0))
    if not buckets:
        return {}
    finder = _Finder(reader)
    parts: dict[tuple[str, str], dict[_Parameter, ChunkedTensor]] = {}
    stages: dict[int, set[int]] = {}

    # The last rank has the last layers and experts, so this too goes back through the model.
    in_order = sorted(buckets, key=lambda key: (-key.model_rank, *key[1:]))
    for _, keys_of_buffer in groupby(in_order, lambda key: key[:3]):
        finder.begin_buffer()
        for key in keys_of_buffer:
            if _MASTERS not in buckets[key]:
                raise PydistError(f"its optimizer's buckets have no masters; {_WAY_OUT}")
            for offset, parameter in finder.parameters_in(buckets[key][_MASTERS], key.model_rank):
                for moment, buffer in buckets[key].items():
                    part = buffer.tensor_at(offset, parameter.shape)
                    parts.setdefault((moment, parameter.name), {})[parameter] = part
                layer, _, expert = parameter.position
                if 0 <= layer < MAX_LAYERS and expert < 0:
                    stages.setdefault(layer, set()).add(key.model_rank // parameter.tp_size)
    if any(len(found_on) > 1 for found_on in stages.values()):
        raise PydistError(f"pydist cannot tell its layers' equal weights apart; {_WAY_OUT}")

    moments: dict[str, dict[str, ChunkedTensor]] = {}
    for (moment, name), by_parameter in parts.items():
        moments.setdefault(moment, {})[name] = _whole_moment(by_parameter)
    return moments


def _whole_moment(parts: Mapping[_Parameter, ChunkedTensor]) -> ChunkedTensor:
    """A weight's moment, from each tensor-parallel rank's part. Replicas' parts are equal."""
    first = next(iter(parts))
    if len(parts) != first.tp_size:
        raise PydistError(f"its optimizer's buckets lack a rank's part of {first.name}")
    by_begin = {}
    for parameter, part in parts.items():
        offset = 0
        for span in parameter.spans:
            by_begin[span.start] = sliced(part, parameter.dim, range(offset, offset + len(span)))
            offset += len(span)
    return joined([by_begin[begin] for begin in sorted(by_begin)], first.dim)
