"""What resuming must know of data loaders other than pydist's own.

Such a loader counts the samples that its own rank has taken. Every rank saves the same count, and
on another number of ranks that count means other samples.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler

from pydist.checkpoint.state.entries.kinds import objects_within
from pydist.integrations.torch.compat import TORCHDATA
from pydist.weights.binding.modules import is_a

_SAMPLE_COUNT_KEYS = {"_num_yielded", "num_yielded", "samples_yielded", "examples_iterable"}
"""Keys in the states of torchdata's loaders and of Hugging Face's streamed datasets."""


def _loaders_in(value: object) -> list[DataLoader[Any]]:
    return [inner for inner in objects_within(value) if isinstance(inner, DataLoader)]


def has_sample_counts(state: object) -> bool:
    """Whether a value is, or holds, the state of a loader that counts its own samples."""
    if not isinstance(state, Mapping):
        return False
    return not _SAMPLE_COUNT_KEYS.isdisjoint(state) or any(map(has_sample_counts, state.values()))


def counts_own_samples(value: object, state: object) -> bool:
    """Whether an object with this state is a rank's position in its share of the data."""
    if has_sample_counts(state):
        return True
    loaders = _loaders_in(value)
    if loaders and all(is_a(loader, ["EpochLoader"]) for loader in loaders):
        return False  # pydist's own loader counts the samples of all ranks.
    if isinstance(value, Sampler | Dataset):
        return True
    # Any other stateful iterable is taken for a loader, since a wrong guess is only a refusal.
    is_iterable = hasattr(value, "__iter__") or hasattr(value, "__next__")
    return is_iterable and not isinstance(value, Mapping)


def _data_share(loader: DataLoader[Any]) -> dict[str, int] | None:
    """Facts that fix a rank's share of the data. None if the loader may divide it in any way."""
    if isinstance(loader.dataset, IterableDataset) or loader.batch_size is None:
        return None
    sampler: Any = loader.sampler
    if isinstance(sampler, DistributedSampler):
        replicas = sampler.num_replicas
    elif type(sampler).__name__ in ("SequentialSampler", "RandomSampler"):
        replicas = 1
    else:
        return None
    dataset: Any = loader.dataset
    return {"samples": len(dataset), "replicas": replicas, "batch_size": loader.batch_size}


def _batches_yielded(state: Mapping[str, int]) -> int:
    """How far a StatefulDataLoader that has no workers is in its pass."""
    if "_num_yielded" not in state:
        raise TORCHDATA.error_for("_num_yielded")
    return state["_num_yielded"]


def loader_details(value: object, state: Any) -> dict[str, Any]:
    """What is saved beside a loader's own state. It is empty for any other object.

    "shares" tells a load whether each rank still has the share of the data that it had, and
    "epoch" is the epoch that pydist's sampler was in.
    """
    details: dict[str, Any] = {}
    if not counts_own_samples(value, state):
        return details
    shares = [_data_share(loader) for loader in _loaders_in(value)]
    if shares and None not in shares:
        details["shares"] = shares

    loader: Any = value
    if is_a(loader, ["StatefulDataLoader"]) and is_a(loader.sampler, ["Epochs"]):
        # This is `pydist.loader(klass=...)`, whose script never calls `set_epoch`.
        has_drawn = loader.num_workers > 0 or _batches_yielded(state) > 0
        sampler = loader.sampler
        details["epoch"] = sampler.began.epoch if has_drawn else sampler.state()["epoch"]
    return details


class _FirstPass:
    """Stands in for a StatefulDataLoader's `_get_iterator`, once.

    A loader draws a seed for each pass. The unbroken run drew this pass's before the save, so the
    resumed one must leave the generator as it is.
    """

    def __init__(self, loader: Any) -> None:
        # Under another name, the loader would never call this, and would draw a seed too many.
        TORCHDATA.read(loader, "_get_iterator")
        self._loader = loader

    def __call__(self) -> Any:
        del self._loader._get_iterator
        with torch.random.fork_rng(devices=[]):
            return self._loader._get_iterator()


def finish_resuming(value: object, details: Mapping[str, Any]) -> None:
    """Do what a loader's `load_state_dict` has left undone, given its saved `loader_details`."""
    for loader in _loaders_in(value):
        if is_a(loader, ["StatefulDataLoader"]) and vars(loader)["next_iter_state"] is not None:
            vars(loader)["_get_iterator"] = _FirstPass(loader)
        sampler: Any = loader.sampler
        if "epoch" in details and is_a(sampler, ["Epochs"]):
            sampler.set_epoch(details["epoch"])
