"""Collectives on Python values. Each also works in a process that is alone."""

import math
import os
import time
import uuid
from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack, suppress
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
from pydist.shell.groups import Group, backend_name, is_open_to_anyone, resolve
from pydist.shell.objects import object_to_tensor, tensor_to_object
from pydist.shell.plain import plain_to_tensor, tensor_to_plain

T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)

_NEW_FILE_SECONDS = 5.0


def barrier(*, group: Group | None = None, **kwargs: Any) -> None:
    """Wait for all ranks. Each must call this, and not torch's barrier. Alone, it does nothing.

    Args:
        group: By default the default process group.
        **kwargs: For `torch.distributed.barrier`.

    Example:
        >>> pydist.barrier()
    """
    with collective(group, "barrier") as channel, channel.all_or_raise():
        pass
    # The group's own barrier also waits for the work that is queued on its devices.
    if isinstance(resolved := resolve(group), ProcessGroup) and resolved.size() > 1:
        if backend_name(resolved, device := get_current_device()) == "nccl":
            kwargs.setdefault("device_ids", [device.index])
        dist.barrier(resolved, **kwargs)


@overload
def average(
    metrics: Mapping[Key, SupportsFloat], count: SupportsFloat = 1.0, *, group: Group | None = None
) -> dict[Key, float]: ...
@overload
def average(
    metrics: Sequence[SupportsFloat] | Tensor,
    count: SupportsFloat = 1.0,
    *,
    group: Group | None = None,
) -> list[float]: ...
def average(
    metrics: Mapping[Key, SupportsFloat] | Sequence[SupportsFloat] | Tensor,
    count: SupportsFloat = 1.0,
    *,
    group: Group | None = None,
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
    with collective(group, "average") as channel, channel.all_or_raise() as ballot:
        if not 0 <= (weight := _number(count, "count")) < math.inf:
            raise PydistError(f"count must be finite and not negative, not {weight}")
        listed = (
            metrics.reshape(-1) if isinstance(metrics, Tensor) and not metrics.ndim else metrics
        )
        items: Any = listed.items() if isinstance(listed, Mapping) else enumerate(listed)
        values = {key: _number(value, f"metric {key!r}") if weight else 0.0 for key, value in items}
        own = {key_text(key): key for key in values}
        ballot.vote("report", (channel.rank, dict(zip(own, values.values(), strict=True)), weight))
        if weight:
            ballot.vote("the metrics", "names" if isinstance(metrics, Mapping) else len(values))
    ballot.require_same("the metrics")
    reports = ballot.values("report", tuple[int, dict[str, float], float])
    means = weighted_means([report[1:] for report in reports])
    if not isinstance(metrics, Mapping):
        return list(means.values())
    return {own[text] if text in own else key_from(text): mean for text, mean in means.items()}


def _number(value: SupportsFloat, what: str) -> float:
    try:
        return float(value.detach() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise PydistError(f"{what} must be one number, not {value!r}") from error


@overload
def share(obj: None = None, src: int = 0, *, group: Group | None = None) -> Any: ...
@overload
def share(obj: T | None, src: int = 0, *, group: Group | None = None) -> T: ...
def share(obj: object = None, src: int = 0, *, group: Group | None = None) -> Any:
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
    with collective(group, "share") as channel:
        # Each rank decides this for itself, whatever the sender says.
        may_pickle = not is_open_to_anyone(channel.group)
        with channel.all_or_raise() as ballot:
            if (root := as_int(src, "src", least=0)) >= channel.size:
                raise PydistError(f"src={src} is not a rank of a group of {channel.size}")
            ballot.vote("src", root)
            if channel.rank == root and channel.size > 1:
                data = object_to_tensor(obj) if may_pickle else plain_to_tensor(obj)
                ballot.vote("size", len(data))
        ballot.require_same("src")
        if channel.size == 1:
            return obj
        with channel.abort_on_error():
            if channel.rank != root:
                data = torch.empty(ballot.tally("size", int)[root], dtype=torch.uint8, device="cpu")
            channel.broadcast(data, root)
    if channel.rank == root:
        return obj
    return tensor_to_object(data) if may_pickle else tensor_to_plain(data, root)


def appears(path: Path) -> bool:
    """Whether a file that another host has just made is here. Listing refreshes an NFS cache."""
    deadline = time.monotonic() + _NEW_FILE_SECONDS
    while True:
        with suppress(OSError):
            if path.name in os.listdir(path.parent):
                return True
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)


def is_shared_disk(path: str | os.PathLike[str], *, group: Group | None = None) -> bool:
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
    with collective(group, "is_shared_disk") as channel:
        if channel.size == 1:
            return True
        with ExitStack() as cleanup:
            with channel.all_or_raise() as ballot:
                if channel.rank == 0:
                    for missing in [p for p in (*folder.parents[::-1], folder) if not p.exists()]:
                        missing.mkdir()
                        cleanup.callback(missing.rmdir)
                    probe = folder / f".pydist-probe-{uuid.uuid4().hex}"
                    probe.touch()
                    cleanup.callback(probe.unlink)
                    ballot.vote("probe", probe.name)
            shared = all(channel.gather(appears(folder / ballot.tally("probe", str)[0]), bool))
        channel.gather(None, type(None))
    return shared
