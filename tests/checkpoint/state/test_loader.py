"""`pydist.loader` goes on mid-epoch at any size."""

import itertools
import os
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pydist
from tests import ranks


class Counted:
    def __init__(self, size):
        self.size, self.read = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.read.append(index)
        return index


def loaders(data, size, **options):
    for rank in range(size):
        with mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(size)):
            yield pydist.loader(data, **options)


def samples(batches):
    return [sample for batch in batches for sample in batch.tolist()]


@given(
    st.integers(1, 60),
    st.lists(st.tuples(*[st.integers(1, 4)] * 2, st.integers(0, 3)), max_size=3),
    st.booleans(),
)
def test_no_sample_is_repeated_skipped_or_read_in_vain(count, stops, shuffle):
    data, state, seen = Counted(count), None, []
    for size, batch_size, steps in [*stops, (1, 2, None)]:
        if steps is not None and len(seen) + size * batch_size * steps > count:
            continue
        shares = list(loaders(data, size, shuffle=shuffle, batch_size=batch_size, seed=len(seen)))
        for loader in shares:
            if state:
                loader.load_state_dict(state)
            seen += samples(itertools.islice(loader, steps))
        state, *others = (loader.state_dict() for loader in shares)
        assert others == [state] * (size - 1)
    assert sorted(seen) == sorted(data.read) == list(range(count))
    assert (state["epoch"], state["taken"]) == (1, 0)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_samples_that_workers_drew_ahead_and_looks_do_not_count(workers):
    options = {"shuffle": True, "batch_size": 2, "num_workers": workers}
    first, second = (pydist.loader(range(20), seed=seed, **options) for seed in (0, 1))
    list(first)
    batches = iter(first)
    assert len(samples(itertools.islice(batches, 3))) == 6
    next(iter(first))
    second.load_state_dict(first.state_dict())
    next(iter(second))
    assert samples(second) == samples(batches)
    assert samples(second) == samples(first)


@pytest.mark.slow
def test_an_iterator_that_was_made_before_the_load_goes_on_from_the_saved_place():
    first, second = (pydist.loader(range(9), shuffle=True, num_workers=x) for x in (0, 1))
    batches, early = iter(first), iter(second)
    assert len(samples(itertools.islice(batches, 3))) == 3
    second.load_state_dict(first.state_dict())
    assert samples(early) == samples(batches)


@pytest.mark.slow
def test_workers_that_persist_draw_no_second_seed_after_a_load(tmp_path):
    def made():
        return pydist.loader(range(2), shuffle=True, num_workers=1, persistent_workers=True)

    first, second = made(), made()
    list(first)
    pydist.save_state(tmp_path, {"data": first})
    wanted = samples(first), torch.rand(()).item()
    pydist.load_state(tmp_path, {"data": second})
    assert (samples(second), torch.rand(()).item()) == wanted


def test_another_dataset_is_refused():
    state = pydist.loader(range(5)).state_dict()
    with pytest.raises(pydist.PydistError, match="has samples=6, and was saved with 5"):
        pydist.loader(range(6)).load_state_dict(state)


def prepared_by_accelerate(rank):
    from accelerate import Accelerator

    loader = pydist.loader(range(8), batch_size=2)
    return samples(Accelerator(cpu=True).prepare(loader))


@pytest.mark.slow
def test_accelerate_does_not_cut_it_a_second_time():
    assert sorted(itertools.chain(*ranks.run(2, prepared_by_accelerate))) == list(range(8))
