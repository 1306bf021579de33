"""Data-parallel training: the model's wrapper and each rank's share of the data."""

import math
from collections.abc import Callable, Sequence, Sized
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar, cast, overload

from torch import nn
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, IterableDataset

from pydist.core.errors import PydistError
from pydist.core.job import sampling
from pydist.core.values import as_int
from pydist.shell.groups import GroupLike, resolve
from pydist.shell.helpers.epochs import EpochLoader, Epochs
from pydist.shell.identity import get_global_rank, get_world_size

T = TypeVar("T")
Loader = TypeVar("Loader")


class DataParallelModule(nn.Module):
    """The type of what `wrap_ddp` returns: a module that has `no_sync()`.

    It is for annotations only. The value is a `DistributedDataParallel`, or in a process that is
    alone, the module that was given.
    """

    no_sync: Callable[[], AbstractContextManager[None]]
    """A context in which gradients accumulate, and are not averaged over the ranks."""


def wrap_ddp(
    module: nn.Module, *, group: GroupLike | None = None, **kwargs: Any
) -> DataParallelModule:
    """DistributedDataParallel with the right device arguments; the module itself when alone.

    Either way the result has `no_sync()`.

    Args:
        module: Already on its device.
        group: By default the default process group.
        **kwargs: For DistributedDataParallel.

    Raises:
        PydistError: The job has several ranks but no process group.

    Example:
        >>> pydist.wrap_ddp(torch.nn.Identity())
        Identity()
    """
    resolved = resolve(kwargs.pop("process_group", group))
    if resolved is None and get_world_size() > 1:
        raise PydistError("the job has several ranks but no group; call init_process_group first")
    if resolved is None or resolved.size() == 1:
        if not hasattr(module, "no_sync"):
            vars(module)["no_sync"] = nullcontext
        return cast(DataParallelModule, module)
    if not isinstance(resolved, ProcessGroup):
        raise PydistError("DistributedDataParallel needs a process group, and not a connection")
    # DistributedDataParallel takes `device_ids` only for a module that lies on one accelerator.
    devices = list({param.device for param in module.parameters()})
    if len(devices) == 1 and devices[0].type != "cpu":
        kwargs.setdefault("device_ids", devices)
    return cast(
        DataParallelModule, DistributedDataParallel(module, process_group=resolved, **kwargs)
    )


@overload
def loader(
    dataset: Dataset[Any] | Sized,
    *,
    shuffle: bool = False,
    seed: int = 0,
    start_epoch: int = 0,
    group: GroupLike | None = None,
    klass: Callable[..., Loader],
    **kwargs: Any,
) -> Loader: ...
@overload
def loader(
    dataset: Dataset[T] | Sequence[T],
    *,
    shuffle: bool = False,
    seed: int = 0,
    start_epoch: int = 0,
    group: GroupLike | None = None,
    **kwargs: Any,
) -> EpochLoader[T]: ...
@overload
def loader(
    dataset: Sized,
    *,
    shuffle: bool = False,
    seed: int = 0,
    start_epoch: int = 0,
    group: GroupLike | None = None,
    **kwargs: Any,
) -> EpochLoader[Any]: ...
def loader(
    dataset: Dataset[Any] | Sized,
    *,
    shuffle: bool = False,
    seed: int = 0,
    start_epoch: int = 0,
    group: GroupLike | None = None,
    klass: Callable[..., object] = DataLoader,
    **kwargs: Any,
) -> object:
    """A loader of this rank's samples.

    Unless `klass` is given, it has `state_dict` and `load_state_dict`, and resumes mid-epoch at any
    size. `accelerator.prepare` leaves it as it is, so move its batches to the device yourself.

    Args:
        dataset: One with a length and indices.
        shuffle: For training: every rank takes the same number of steps, and each pass has a new
            order. Without it, each sample comes exactly once over all ranks.
        seed, start_epoch: Reproduce those orders.
        group: By default the default process group.
        klass: The loader's class.
        **kwargs: For `klass`.

    Raises:
        PydistError: The dataset is iterable, a sampler is given, or `drop_last` would lose
            evaluation samples.

    Example:
        >>> [batch.tolist() for batch in pydist.loader(range(3), batch_size=2)]
        [[0, 1], [2]]
    """
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        raise PydistError("loader needs a dataset with a length and indices, not an iterable one")
    samplers = kwargs.keys() & {"sampler", "batch_sampler"}
    if samplers:
        raise PydistError(f"loader chooses the samples itself, so it takes no {samplers.pop()}")
    drop_last = bool(kwargs.get("drop_last"))
    if drop_last and not shuffle:
        raise PydistError("drop_last would lose evaluation samples; use it with shuffle=True")

    resolved = resolve(group)
    rank = resolved.rank() if resolved else get_global_rank()
    world_size = resolved.size() if resolved else get_world_size()
    share = (len(dataset), rank, world_size)
    seed = as_int(seed, "seed", least=0)
    start_epoch = as_int(start_epoch, "start_epoch", least=0)
    epochs = Epochs(share, seed, start_epoch, drop_last)

    if klass is DataLoader:
        klass = EpochLoader
        epochs.look_size = math.inf
        epochs.shuffle = bool(shuffle)
    else:
        epochs.look_size = kwargs.get("batch_size") or 1
    has_epochs = shuffle or klass is EpochLoader
    sampler = epochs if has_epochs else sampling.evaluation_samples(*share)

    data_loader = klass(dataset, sampler=sampler, **kwargs)
    if isinstance(data_loader, DataLoader):
        # accelerate would cut it over the ranks a second time, and so lose samples.
        vars(data_loader)["_is_accelerate_prepared"] = True
    return data_loader
