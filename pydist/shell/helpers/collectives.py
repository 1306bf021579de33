"""Collectives on Python values. Each also works in a process that is alone."""

import math
import os
import time
import uuid
from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, SupportsFloat, TypeVar, overload

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from pydist.core.errors import PydistError
from pydist.core.job.metrics import key_from, key_text, weighted_means
from pydist.core.values import as_int
from pydist.shell.collective import collective
from pydist.shell.devices import get_current_device
from pydist.shell.groups import GroupLike, backend_name, is_open_to_anyone, resolve
from pydist.shell.objects import (
    object_to_tensor,
    plain_to_tensor,
    tensor_to_object,
    tensor_to_plain,
)
from pydist.shell.timeouts import wait_until

T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)

_NEW_FILE_SECONDS = 5.0
"""How long a file that one host has made may take to show on another."""


def barrier(*, group: GroupLike | None = None, **kwargs: Any) -> None:
    """Wait for all ranks. Each must call this, and not torch's barrier. Alone, it does nothing.

    Args:
        group: By default the default process group.
        **kwargs: For `torch.distributed.barrier`.

    Example:
        >>> pydist.barrier()
    """
    with collective(group, "barrier") as call, call.all_or_raise():
        pass
    # The group's own barrier also waits for the work that is queued on its devices.
    resolved = resolve(group)
    if isinstance(resolved, ProcessGroup) and resolved.size() > 1:
        device = get_current_device()
        if backend_name(resolved, device) == "nccl":
            kwargs.setdefault("device_ids", [device.index])
        dist.barrier(resolved, **kwargs)


@overload
def average(
    metrics: Mapping[Key, SupportsFloat],
    count: SupportsFloat = 1.0,
    *,
    group: GroupLike | None = None,
) -> dict[Key, float]: ...
@overload
def average(
    metrics: Sequence[SupportsFloat] | Tensor,
    count: SupportsFloat = 1.0,
    *,
    group: GroupLike | None = None,
) -> list[float]: ...
def average(
    metrics: Mapping[Key, SupportsFloat] | Sequence[SupportsFloat] | Tensor,
    count: SupportsFloat = 1.0,
    *,
    group: GroupLike | None = None,
) -> dict[Key, float] | list[float]:
    """The mean of metrics over ranks, in float64. Collective.

    Args:
        metrics: A sequence, or a mapping whose keys are each averaged over the ranks that have it.
        count: This rank's weight, such as its number of samples. With 0 it adds nothing.
        group: By default the default process group.

    Raises:
        PydistError: A value is not one number, or the ranks' sequences differ in length.
        RankError: Another rank failed.

    Example:
        >>> pydist.average({"loss": torch.tensor(0.5)}, count=32)
        {'loss': 0.5}
    """
    with collective(group, "average") as call, call.all_or_raise() as ballot:
        weight = _number(count, "count")
        if not 0 <= weight < math.inf:
            raise PydistError(f"count must be finite and not negative, not {weight}")
        values = _values_by_key(metrics, has_weight=weight > 0)
        # Keys travel as text, since JSON has no others.
        own_keys = {key_text(key): key for key in values}
        values_by_text = dict(zip(own_keys, values.values(), strict=True))
        ballot.vote("report", (call.rank, values_by_text, weight))
        if weight:
            ballot.vote("the metrics", "names" if isinstance(metrics, Mapping) else len(values))
    ballot.require_same("the metrics")

    reports = ballot.values("report", tuple[int, dict[str, float], float])
    means = weighted_means([(rank_values, rank_weight) for _, rank_values, rank_weight in reports])
    if not isinstance(metrics, Mapping):
        return list(means.values())
    means_by_key: dict[Any, float] = {}
    for text, mean in means.items():
        key = own_keys[text] if text in own_keys else key_from(text)
        means_by_key[key] = mean
    return means_by_key


def _values_by_key(
    metrics: Mapping[Key, SupportsFloat] | Sequence[SupportsFloat] | Tensor, *, has_weight: bool
) -> dict[Any, float]:
    """Metrics as floats, by their keys or positions. A rank with no weight may hold anything."""
    if isinstance(metrics, Tensor) and metrics.ndim == 0:
        metrics = metrics.reshape(-1)
    items: Any = metrics.items() if isinstance(metrics, Mapping) else enumerate(metrics)
    if not has_weight:
        return {key: 0.0 for key, _ in items}
    return {key: _number(value, f"metric {key!r}") for key, value in items}


def _number(value: SupportsFloat, what: str) -> float:
    try:
        return float(value.detach() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise PydistError(f"{what} must be one number, not {value!r}") from error


@overload
def share(obj: None = None, src: int = 0, *, group: GroupLike | None = None) -> Any: ...
@overload
def share(obj: T | None, src: int = 0, *, group: GroupLike | None = None) -> T: ...
def share(obj: object = None, src: int = 0, *, group: GroupLike | None = None) -> Any:
    """One rank's object on every rank. Collective. Tensors in it arrive on the CPU.

    In a process group, or a connection with a key, it travels as a pickle. Unpickling runs code,
    so that trusts every rank. A connection with no key carries no pickle, and takes plain data,
    tensors, layouts and models.

    Args:
        obj: Counts only on rank `src`.
        src: The rank that has it.
        group: By default the default process group.

    Raises:
        PydistError: `src` is no rank, or the ranks disagree on it. Or the object needs a pickle,
            and the connection has no key.
        RankError: Another rank failed.

    Example:
        >>> pydist.share({"seed": 7})
        {'seed': 7}
    """
    with collective(group, "share") as call:
        # Each rank decides this for itself, whatever the sender says.
        may_pickle = not is_open_to_anyone(call.group)
        with call.all_or_raise() as ballot:
            root = as_int(src, "src", least=0)
            if root >= call.size:
                raise PydistError(f"src={src} is not a rank of a group of {call.size}")
            ballot.vote("src", root)
            if call.rank == root and call.size > 1:
                data = object_to_tensor(obj) if may_pickle else plain_to_tensor(obj)
                ballot.vote("size", len(data))
        ballot.require_same("src")
        if call.size == 1:
            return obj
        with call.abort_on_error():
            if call.rank != root:
                nbytes = ballot.tally("size", int)[root]
                data = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
            call.broadcast(data, root)
    if call.rank == root:
        return obj
    return tensor_to_object(data) if may_pickle else tensor_to_plain(data, root)


def appears(path: Path) -> bool:
    """Whether a file that another host has just made shows here within a few seconds."""

    def is_listed() -> bool:
        try:
            return path.name in os.listdir(path.parent)  # Listing refreshes an NFS cache.
        except OSError:
            return False

    return wait_until(is_listed, time.monotonic() + _NEW_FILE_SECONDS, pause_seconds=0.05)


def _make_probe(folder: Path, cleanup: ExitStack) -> Path:
    """Make an empty file with a new name. `cleanup` removes it, and the folders made for it."""
    top_down = [*reversed(folder.parents), folder]
    missing_folders = [ancestor for ancestor in top_down if not ancestor.exists()]
    for missing in missing_folders:
        missing.mkdir()
        cleanup.callback(missing.rmdir)
    probe = folder / f".pydist-probe-{uuid.uuid4().hex}"
    probe.touch()
    cleanup.callback(probe.unlink)
    return probe


def is_shared_disk(path: str | os.PathLike[str], *, group: GroupLike | None = None) -> bool:
    """Whether every rank sees the same folder. Collective. Nothing is left behind.

    Args:
        path: Each rank's name for it. It need not exist.
        group: By default the default process group.

    Raises:
        RankError: Another rank failed, as rank 0 does if it cannot write there.

    Example:
        >>> pydist.is_shared_disk("checkpoints")
        True
    """
    folder = Path(path).absolute()
    with collective(group, "is_shared_disk") as call:
        if call.size == 1:
            return True
        with ExitStack() as cleanup:
            with call.all_or_raise() as ballot:
                if call.rank == 0:
                    ballot.vote("probe", _make_probe(folder, cleanup).name)
            probe_name = ballot.tally("probe", str)[0]
            sightings = call.gather(appears(folder / probe_name), bool)
        call.gather(None, type(None))  # No rank returns before rank 0 has cleaned up.
    return all(sightings)
