"""Data-parallel training: the model's wrapper and each rank's share of the data."""

from collections.abc import Callable, Iterator, Sized
from typing import Any, TypeVar, overload

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from pydist.core.errors import PydistError
from pydist.core.job import sampling
from pydist.core.values import as_int
from pydist.shell.group.groups import Group, resolve
from pydist.shell.group.identity import get_global_rank, get_world_size

Loader = TypeVar("Loader")


def wrap_ddp(module: nn.Module, *, group: Group | None = None, **kwargs: Any) -> nn.Module:
    """DistributedDataParallel with the right device arguments; the module itself when alone.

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
        return module
    device, *others = {param.device for param in module.parameters()} or {torch.device("cpu")}
    if device.type != "cpu" and not others:
        kwargs.setdefault("device_ids", [device])
    return DistributedDataParallel(module, process_group=resolved, **kwargs)


class _Epochs(Sampler[int]):
    def __init__(self, share: tuple[int, int, int], seed: int, epoch: int, drop_last: bool) -> None:
        self._share, self._seed, self._epoch, self._drop_last = share, seed, epoch, drop_last

    def __len__(self) -> int:
        size, _, world_size = self._share
        return sampling.training_count(size, world_size, drop_last=self._drop_last)

    def __iter__(self) -> Iterator[int]:
        # A generator: a DataLoader with workers makes an iterator that it never starts.
        epoch, self._epoch = self._epoch, self._epoch + 1
        yield from sampling.training_samples(
            *self._share, seed=self._seed, epoch=epoch, drop_last=self._drop_last
        )

    def set_epoch(self, epoch: int) -> None:
        """Never needed, but trainers call it."""
        self._epoch = epoch


@overload
def loader(
    dataset: Dataset[Any] | Sized,
    *,
    shuffle: bool = False,
    seed: int = 0,
    start_epoch: int = 0,
    group: Group | None = None,
    klass: Callable[..., Loader],
    **kwargs: Any,
) -> Loader: ...
@overload
def loader(
    dataset: Dataset[Any] | Sized,
    *,
    shuffle: bool = False,
    seed: int = 0,
    start_epoch: int = 0,
    group: Group | None = None,
    **kwargs: Any,
) -> DataLoader[Any]: ...
def loader(
    dataset: Dataset[Any] | Sized,
    *,
    shuffle: bool = False,
    seed: int = 0,
    start_epoch: int = 0,
    group: Group | None = None,
    klass: Callable[..., object] = DataLoader,
    **kwargs: Any,
) -> object:
    """A loader of this rank's samples.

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
    if taken := kwargs.keys() & {"sampler", "batch_sampler"}:
        raise PydistError(f"loader chooses the samples itself, so it takes no {taken.pop()}")
    drop_last = bool(kwargs.get("drop_last"))
    if drop_last and not shuffle:
        raise PydistError("drop_last would lose evaluation samples; use it with shuffle=True")
    resolved = resolve(group)
    place = (
        (resolved.rank(), resolved.size()) if resolved else (get_global_rank(), get_world_size())
    )
    share = (len(dataset), *place)
    epochs = _Epochs(
        share, as_int(seed, "seed", least=0), as_int(start_epoch, "start_epoch", least=0), drop_last
    )
    return klass(
        dataset, sampler=epochs if shuffle else sampling.evaluation_samples(*share), **kwargs
    )
