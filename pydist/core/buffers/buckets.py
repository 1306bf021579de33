"""Where parameters lie in a flat, bucketed buffer, and the intervals of a portion of them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Self

import numpy as np
from pydantic import model_validator

from pydist.core.buffers.intervals import check_count, merge_intervals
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
    blocks: list[Ints] = [np.empty((0, 2), np.int64)]
    portions = [
        (first, run * count, 1, 0) if run in (0, pitch) else (first, run, count, pitch)
        for first, run, count, pitch in _portions(
            spec, keys, split_dims, portion_size, portion_rank
        )
    ]
    check_count(sum(count for _, _, count, _ in portions))
    for first, run, count, pitch in portions:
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
    return sum(run * count for _, run, count, _ in portions)
