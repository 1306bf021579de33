"""Where parameters lie in a flat, bucketed buffer, and which intervals hold a portion of them.

A *portion* of a parameter is one of the equal parts into which one of its dims is split.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from pydantic import model_validator

from pydist.core.buffers.intervals import check_count, merge_intervals
from pydist.core.errors import PydistError, abbreviate
from pydist.core.geometry.partition import round_up
from pydist.core.geometry.views import Ints
from pydist.core.models.listing import resolve_ties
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
        """The interval of the buffer that belongs to a data-parallel rank.

        Args:
            dp_rank: From 0 to `dp_size - 1`.

        Raises:
            PydistError: There is no such rank.

        Example:
            >>> pydist.Bucket(start_idx=4, end_idx=10, dp_size=2).share(1)
            (7, 10)
        """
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


def _known_names(names: Iterable[str], known: Mapping[str, object], what: str) -> list[str]:
    """The argument called `what` as a list, checked to hold only names in `known`."""
    if isinstance(names, str):
        raise PydistError(f"{what} must be a list of names, not the string {names!r}")
    names = list(names)
    unknown = [name for name in names if name not in known]
    if unknown:
        raise PydistError(f"{what} names {abbreviate(unknown)}, which the buffer does not have")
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
    """Place parameters in one flat buffer, in reverse: the order in which their gradients arrive.

    Args:
        shapes: Each parameter's shape, in forward order.
        dp_size: Every bucket ends at a multiple of this, so that ranks share it equally.
        bucket_size: A bucket closes once it spans this many elements. None: never.
        own_bucket: Names that get a bucket to themselves.
        tied: Each alias, and the name whose span it shares.
        param_align: Every parameter starts at a multiple of this.
        bucket_align: Every bucket also ends at a multiple of this.

    Raises:
        PydistError: A size is not positive, a name is unknown, or a tie joins unequal shapes.

    Example:
        >>> spec = pydist.build_param_spec({"w": (2, 3), "b": (3,)}, dp_size=2)
        >>> spec.params["w"].start_idx, spec.numel
        (3, 10)
    """
    shape_of = {name: as_shape(shape, f"the shape of {name}") for name, shape in shapes.items()}
    ties = resolve_ties(tied or {}, shape_of)
    all_names = shape_of | ties
    isolated = {ties.get(name, name) for name in _known_names(own_bucket, all_names, "own_bucket")}
    param_align = as_int(param_align, "param_align", least=1)
    bucket_multiple = math.lcm(
        as_int(dp_size, "dp_size", least=1), as_int(bucket_align, "bucket_align", least=1)
    )
    limit = math.inf if bucket_size is None else as_int(bucket_size, "bucket_size", least=1)

    params: dict[str, ContiguousParamSpec] = {}
    buckets: list[Bucket] = []
    bucket_start = 0  # Of the bucket that is being filled.
    end = 0  # Of all that has been placed.

    def close_bucket() -> None:
        nonlocal bucket_start, end
        if end > bucket_start:
            end = round_up(end, bucket_multiple)
            buckets.append(Bucket(start_idx=bucket_start, end_idx=end, dp_size=dp_size))
            bucket_start = end

    untied = [name for name in shape_of if name not in ties]
    for name in reversed(untied):
        if name in isolated:
            close_bucket()
        start = round_up(end, param_align)
        end = start + math.prod(shape_of[name])
        params[name] = ContiguousParamSpec(start_idx=start, end_idx=end, shape=shape_of[name])
        if name in isolated or end - bucket_start >= limit:
            close_bucket()
    close_bucket()

    in_forward_order = {name: params[ties.get(name, name)] for name in all_names}
    return BufferSpec(params=in_forward_order, buckets=tuple(buckets), tied=ties)


class _Portion(NamedTuple):
    """One parameter's portion, as intervals of equal length at equal distances in the buffer."""

    start: int
    length: int
    repeats: int = 1
    stride: int = 0

    def joined(self) -> "_Portion":
        """The same elements as one interval, if the intervals touch or are empty."""
        if self.length in (0, self.stride):
            return _Portion(self.start, self.length * self.repeats)
        return self

    def intervals(self) -> Ints:
        first = np.array([self.start, self.start + self.length])
        intervals: Ints = np.arange(self.repeats)[:, None] * self.stride + first
        return intervals


def _portions(
    spec: BufferSpec,
    keys: Iterable[str],
    split_dims: Mapping[str, int | None],
    portion_size: int,
    portion_rank: int,
) -> Iterator[_Portion]:
    """Each key's portion. The arguments are those of `param_intervals_from_keys`."""
    _check_index("portion_rank", portion_rank, as_int(portion_size, "portion_size", least=1))
    names = _known_names(keys, spec.params, "keys")
    chosen = set(names)
    for name in names:
        if spec.tied.get(name) in chosen:
            continue
        param = spec.params[name]
        if name not in split_dims:
            raise PydistError(f"split_dims lacks {name}; give a dim, or None for the whole tensor")
        dim = split_dims[name]
        if dim is None:
            yield _Portion(param.start_idx, param.numel)
            continue

        if not -len(param.shape) <= as_int(dim, f"the split dim of {name}") < len(param.shape):
            raise PydistError(f"{name} has shape {param.shape}, and so no dim {dim} to split")
        if param.shape[dim] % portion_size:
            raise PydistError(
                f"{name} has size {param.shape[dim]} in dim {dim}, "
                f"which portion_size={portion_size} cannot divide"
            )
        # The portion has one interval for each index of the dims before `dim`.
        repeats = math.prod(param.shape[:dim])
        stride = math.prod(param.shape[dim:])
        length = stride // portion_size
        yield _Portion(param.start_idx + portion_rank * length, length, repeats, stride)


def param_intervals_from_keys(
    spec: BufferSpec,
    keys: Iterable[str],
    *,
    split_dims: Mapping[str, int | None],
    portion_size: int,
    portion_rank: int,
) -> Ints:
    """The merged intervals of one portion of some parameters, as int64 with shape (N, 2).

    Args:
        spec: The buffer.
        keys: The parameters, in the order wanted. An alias is skipped if its target is among them.
        split_dims: For each key, the dim that is cut into equal parts, or None for all of it.
        portion_size: The number of parts.
        portion_rank: Which part.

    Raises:
        PydistError: A key is unknown or lacks a dim, or `portion_size` does not divide that dim.

    Example:
        >>> spec = pydist.build_param_spec({"w": (2, 4)})
        >>> options = dict(split_dims={"w": 1}, portion_size=2, portion_rank=1)
        >>> pydist.param_intervals_from_keys(spec, ["w"], **options).tolist()
        [[2, 4], [6, 8]]
    """
    portions = _portions(spec, keys, split_dims, portion_size, portion_rank)
    joined = [portion.joined() for portion in portions]
    check_count(sum(portion.repeats for portion in joined))
    no_intervals = np.empty((0, 2), np.int64)
    intervals = [portion.intervals() for portion in joined]
    return merge_intervals(np.concatenate([no_intervals, *intervals]))


def param_size_from_keys(
    spec: BufferSpec,
    keys: Iterable[str],
    *,
    split_dims: Mapping[str, int | None],
    portion_size: int,
    portion_rank: int,
) -> int:
    """How many elements `param_intervals_from_keys` covers.

    Args:
        spec, keys, split_dims, portion_size, portion_rank: As for that function.

    Raises:
        PydistError: Where that function would.

    Example:
        >>> spec = pydist.build_param_spec({"w": (2, 4)})
        >>> options = dict(split_dims={"w": 1}, portion_size=2, portion_rank=1)
        >>> pydist.param_size_from_keys(spec, ["w"], **options)
        4
    """
    portions = _portions(spec, keys, split_dims, portion_size, portion_rank)
    return sum(portion.length * portion.repeats for portion in portions)
