"""Where parameters lie in a flat, bucketed buffer, and the intervals of a portion of them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Self

import numpy as np
from pydantic import model_validator

from pydist.core.buffers.intervals import merge_intervals
from pydist.core.errors import PydistError, some
from pydist.core.geometry.partition import round_up
from pydist.core.geometry.views import Ints
from pydist.core.models.ties import resolve_ties
from pydist.core.values import EMPTY, Count, Frozen, Map, Shape, Size, as_int, as_shape


class ContiguousParamSpec(Frozen):
    """A parameter's span `[start_idx, end_idx)` in a flat buffer."""

    start_idx: Count
    end_idx: Count
    shape: Shape

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.numel != math.prod(self.shape):
            raise PydistError(
                f"the span [{self.start_idx}, {self.end_idx}) has {self.numel} elements, "
                f"but shape {self.shape} has {math.prod(self.shape)}"
            )
        return self

    @property
    def numel(self) -> int:
        return self.end_idx - self.start_idx


class Bucket(Frozen):
    """A span of whole parameters, padded so that data-parallel ranks share it equally."""

    start_idx: Count
    end_idx: Count
    dp_size: Size

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.end_idx < self.start_idx or (self.end_idx - self.start_idx) % self.dp_size:
            raise PydistError(
                f"{self.dp_size} ranks cannot share [{self.start_idx}, {self.end_idx}) equally"
            )
        return self

    def share(self, dp_rank: int) -> tuple[int, int]:
        """The interval of the buffer that belongs to a data-parallel rank."""
        _check_index("dp_rank", dp_rank, self.dp_size)
        size = (self.end_idx - self.start_idx) // self.dp_size
        return self.start_idx + dp_rank * size, self.start_idx + (dp_rank + 1) * size


class BufferSpec(Frozen):
    """A flat buffer. `params` is in forward order, and gives an alias its target's span."""

    params: Map[ContiguousParamSpec]
    buckets: tuple[Bucket, ...]
    tied: Map[str] = EMPTY

    @property
    def numel(self) -> int:
        return self.buckets[-1].end_idx if self.buckets else 0


def _check_index(what: str, index: int, size: int) -> None:
    if as_int(index, what, least=0) >= size:
        raise PydistError(f"{what} must be from 0 to {size - 1}, not {index}")


def _names(names: Iterable[str], known: Mapping[str, object], what: str) -> list[str]:
    if isinstance(names, str):
        raise PydistError(f"{what} must be a list of names, not the string {names!r}")
    names = list(names)
    if unknown := [name for name in names if name not in known]:
        raise PydistError(f"{what} names {some(unknown)}, which the buffer does not have")
    return names


def build_param_spec(
    shapes: Mapping[str, Sequence[int]],
    *,
    dp_size: int = 1,
    bucket_size: int | None = 40_000_000,
    own_bucket: Iterable[str] = (),
    tied: Mapping[str, str] | None = None,
    param_align: int = 1,
    bucket_align: int = 1,
) -> BufferSpec:
    """Place parameters, given in forward order, in reverse: the order their gradients arrive.

    A parameter starts at a multiple of `param_align`. A bucket closes once it spans `bucket_size`
    elements (`None`: never) and ends at a multiple of `dp_size` and of `bucket_align`. A name in
    `own_bucket` gets a bucket to itself. `tied` maps an alias to the name whose span it shares.
    """
    sizes = {name: as_shape(shape, f"the shape of {name}") for name, shape in shapes.items()}
    ties = resolve_ties(tied or {}, sizes)
    alone = {ties.get(name, name) for name in _names(own_bucket, sizes | ties, "own_bucket")}
    param_align = as_int(param_align, "param_align", least=1)
    step = math.lcm(
        as_int(dp_size, "dp_size", least=1), as_int(bucket_align, "bucket_align", least=1)
    )
    limit = math.inf if bucket_size is None else as_int(bucket_size, "bucket_size", least=1)

    params: dict[str, ContiguousParamSpec] = {}
    buckets: list[Bucket] = []
    opened = end = 0

    def close_bucket() -> None:
        nonlocal opened, end
        if end > opened:
            end = round_up(end, step)
            buckets.append(Bucket(start_idx=opened, end_idx=end, dp_size=dp_size))
            opened = end

    for name in reversed([name for name in sizes if name not in ties]):
        if name in alone:
            close_bucket()
        start = round_up(end, param_align)
        end = start + math.prod(sizes[name])
        params[name] = ContiguousParamSpec(start_idx=start, end_idx=end, shape=sizes[name])
        if name in alone or end - opened >= limit:
            close_bucket()
    close_bucket()
    ordered = {name: params[ties.get(name, name)] for name in sizes | ties}
    return BufferSpec(params=ordered, buckets=tuple(buckets), tied=ties)


def _portions(
    spec: BufferSpec,
    keys: Iterable[str],
    split_dims: Mapping[str, int | None],
    portion_size: int,
    portion_rank: int,
) -> Iterator[tuple[int, int, int, int]]:
    """Each key's portion, as its first element, a run length, a number of runs and their pitch."""
    _check_index("portion_rank", portion_rank, as_int(portion_size, "portion_size", least=1))
    names = _names(keys, spec.params, "keys")
    chosen = set(names)
    for name in names:
        if spec.tied.get(name) in chosen:
            continue
        param = spec.params[name]
        if name not in split_dims:
            raise PydistError(f"split_dims lacks {name}; give a dim, or None for the whole tensor")
        dim = split_dims[name]
        if dim is None:
            yield param.start_idx, param.numel, 1, 0
            continue
        if not -len(param.shape) <= as_int(dim, f"the split dim of {name}") < len(param.shape):
            raise PydistError(f"{name} has shape {param.shape}, and so no dim {dim} to split")
        if param.shape[dim] % portion_size:
            raise PydistError(
                f"{name} has size {param.shape[dim]} in dim {dim}, "
                f"which portion_size={portion_size} cannot divide"
            )
        pitch = math.prod(param.shape[dim:])
        run = pitch // portion_size
        yield param.start_idx + portion_rank * run, run, math.prod(param.shape[:dim]), pitch


def param_intervals_from_keys(
    spec: BufferSpec,
    keys: Iterable[str],
    *,
    split_dims: Mapping[str, int | None],
    portion_size: int,
    portion_rank: int,
) -> Ints:
    """The merged intervals of one portion of each of `keys`, in their order.

    `split_dims` maps a name to the dim that is cut into `portion_size` equal parts, or to `None`
    for the whole tensor. An alias is skipped when its target is among the keys.
    """
    blocks: list[Ints] = [np.empty((0, 2), np.int64)]
    for first, run, count, pitch in _portions(spec, keys, split_dims, portion_size, portion_rank):
        blocks.append(np.arange(count)[:, None] * pitch + np.array([first, first + run]))
    return merge_intervals(np.concatenate(blocks))


def param_size_from_keys(
    spec: BufferSpec,
    keys: Iterable[str],
    *,
    split_dims: Mapping[str, int | None],
    portion_size: int,
    portion_rank: int,
) -> int:
    """How many elements `param_intervals_from_keys` covers for the same arguments."""
    portions = _portions(spec, keys, split_dims, portion_size, portion_rank)
    return sum(run * count for _, run, count, _ in portions)
