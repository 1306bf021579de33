"""The round loop, with all ranks in this process."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pydist import TorchLayout, VllmLayout
from pydist.reshard.executor import simulate
from pydist.reshard.executor.simulate import InMemory
from tests.core.planning.helpers import check
from tests.models import spec
from tests.strategies import layout_pairs


@pytest.mark.slow
@settings(max_examples=25)
@given(layout_pairs(), st.integers())
def test_ranks_may_run_in_any_order(pair, seed):
    def drive(*loops):
        """One rank goes as far ahead as it can, and then another."""
        waiting, rng = dict.fromkeys(loops, lambda: True), random.Random(seed)
        while waiting:
            loop = next(x for x in rng.sample(list(waiting), len(waiting)) if waiting[x]())
            while loop in waiting and waiting[loop]():
                waiting[loop] = next(loop, None)
                waiting = {each: wait for each, wait in waiting.items() if wait}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(simulate, "drive", drive)
        check(*pair, staging_bytes=6000)


def test_a_lost_message_is_a_deadlock_and_no_hang(monkeypatch):
    class Lossy(InMemory):
        def send(self, round_, sends):
            super().send(round_, sends if round_ < 2 else [])

    monkeypatch.setattr(simulate, "InMemory", Lossy)
    with pytest.raises(AssertionError, match="deadlock"):
        check(TorchLayout(model=spec(), dp=2, fsdp=True), VllmLayout(model=spec(), tp=2), 3000)
