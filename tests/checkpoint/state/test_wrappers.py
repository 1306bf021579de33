"""Whatever holds optimizers resumes as they do, and keeps any state of its own."""

import copy
import sys
import warnings
from unittest import mock

import pytest
import torch

from pydist import PydistError, load_state, save_state
from pydist.checkpoint.state.entries import kinds
from tests import stacks
from tests.checkpoint.state.small_runs import learn, small
from tests.checkpoint.state.trainers import sharded
from tests.models import assert_same
from tests.ranks import on_ranks
from tests.stacks.engines import STACKS


def two_optimizers(model):
    return [
        torch.optim.SGD(model[0].parameters(), 0.001, momentum=0.9),
        torch.optim.AdamW(model[2].parameters(), 0.01),
    ]


class Together:
    """It is no `Optimizer`, and it has a count of its own."""

    def __init__(self, model):
        self.optimizers = two_optimizers(model)
        self.calls = 0

    def step(self):
        self.calls += 1
        for optimizer in self.optimizers[: 1 + self.calls % 2]:
            optimizer.step()

    def zero_grad(self):
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def state_dict(self):
        return {"calls": self.calls, "inner": [x.state_dict() for x in self.optimizers]}

    def load_state_dict(self, saved):
        self.calls = saved["calls"]
        for optimizer, state in zip(self.optimizers, saved["inner"], strict=True):
            optimizer.load_state_dict(state)


class Lookahead(torch.optim.Optimizer):
    def __init__(self, model):
        self.inner = torch.optim.AdamW(model.parameters(), 0.01)
        self.param_groups = self.inner.param_groups
        self.slow = [x.detach().clone() for x in model.parameters()]

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for slow, fast in zip(self.slow, self.inner.param_groups[0]["params"], strict=True):
            fast.copy_(slow.lerp_(fast, 0.5))

    def zero_grad(self):
        self.inner.zero_grad()

    def state_dict(self):
        inner = self.inner.state_dict()
        return {"fast": inner["state"], "param_groups": inner["param_groups"], "slow": self.slow}

    def load_state_dict(self, saved):
        self.slow = saved["slow"]
        self.inner.load_state_dict({"state": saved["fast"], "param_groups": saved["param_groups"]})
        self.param_groups = self.inner.param_groups


class WithCopies:
    """As an offloading optimizer does, it steps copies, which its `state_dict` leaves out."""

    def __init__(self, model):
        self.copies = {x: x.detach().double() for x in model.parameters()}
        self.inner = torch.optim.AdamW(self.copies.values(), 0.01)

    def step(self):
        for parameter, wide in self.copies.items():
            wide.grad = parameter.grad.double()
        self.inner.step()
        for parameter, wide in self.copies.items():
            parameter.detach().copy_(wide)

    def zero_grad(self):
        for parameter in self.copies:
            parameter.grad = None

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, saved):
        self.inner.load_state_dict(saved)


def run_of(kind, seed, wrap=copy.copy):
    model = wrap(small(seed))
    return {"model": model, "optimizer": kind(model)}


def go_on(state, steps):
    learn(state["model"], state["optimizer"], steps)
    return {k: getattr(x, "full_tensor", x.clone)() for k, x in state["model"].state_dict().items()}


def assert_resumes(kind, folder):
    first = run_of(kind, 0, sharded)
    go_on(first, range(3))
    save_state(folder, first)
    wanted = go_on(first, range(3, 6))
    for state in (run_of(kind, 1, sharded), first):
        load_state(folder, state)
        assert_same(go_on(state, range(3, 6)), wanted)
    return wanted


@on_ranks(2)
def test_wrappers_of_a_users_own(rank, tmp_path):
    wanted = assert_resumes(Together, folder := tmp_path / "together")
    load_state(folder, whole := run_of(Together, 1))
    torch.testing.assert_close(go_on(whole, range(3, 6)), wanted)

    bare = run_of(two_optimizers, 1)
    with pytest.raises(PydistError, match='1 wrapper.s. with state.*skip="optimizer.wrapper"'):
        load_state(folder, bare)
    load_state(folder, bare, skip="optimizer.wrapper")
    save_state(tmp_path / "list", bare)
    swapped = run_of(lambda model: dict(enumerate(two_optimizers(model)[::-1])), 2)
    load_state(tmp_path / "list", swapped)
    for ours, theirs in zip(swapped["optimizer"].values(), bare["optimizer"][::-1], strict=True):
        assert len(ours.state) == 2
        torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])

    def crossed(model):
        return two_optimizers(model[::-1])

    with pytest.raises(PydistError, match="not the kind that was saved: only one has betas"):
        load_state(tmp_path / "list", run_of(crossed, 1))

    for kind, reason in [(Lookahead, "Lookahead has tensors"), (WithCopies, "in no module")]:
        assert_resumes(kind, folder := tmp_path / kind.__name__)
        with pytest.raises(PydistError, match=f"fits only the layout.*{reason}"):
            load_state(folder, run_of(kind, 1))


def test_a_wrapper_that_an_older_release_saved_as_an_object(tmp_path):
    go_on(first := run_of(Together, 0), range(3))
    with mock.patch.object(kinds, "is_optimizer", return_value=False):
        save_state(tmp_path, first)
    load_state(tmp_path, second := run_of(Together, 1))
    assert_same(go_on(second, range(3, 6)), go_on(first, range(3, 6)))


@pytest.mark.stacks
@pytest.mark.skipif("torchtitan" not in STACKS, reason="not asked for")
@on_ranks(2, seconds=280)
def test_torchtitans_container(rank, tmp_path):
    sys.path[:0] = stacks.site("torchtitan")
    warnings.simplefilter("ignore")
    from torchtitan.components.optim.optimizer import AdamW, OptimizersContainer

    def container(model, parts=None):
        weights = AdamW.Config(pattern="weight", lr=0.01)
        config = OptimizersContainer.Config(optimizers=[weights, AdamW.Config(pattern="bias")])
        return OptimizersContainer(config, model_parts=parts or [model])

    def by_stage(model):
        return container(model, [model[0], model[2]])

    wanted = assert_resumes(container, tmp_path)
    load_state(tmp_path, staged := run_of(by_stage, 1))
    assert len(staged["optimizer"]) == 4
    torch.testing.assert_close(go_on(staged, range(3, 6)), wanted)
