"""State that is not cut like its parameter resumes in its own layout, and is refused in another."""

import copy
import enum
import json
from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch import nn

import pydist
from pydist import PydistError, load_state, save_state
from tests.checkpoint.state.trainers import sharded
from tests.models import assert_same
from tests.ranks import on_ranks


class Side(enum.Enum):
    LEFT = 1
    RIGHT = 2


class Moments(NamedTuple):
    first: torch.Tensor
    count: int


class Projector:
    def __init__(self, gradient):
        self.basis = torch.linalg.svd(gradient, full_matrices=False).Vh[:1].T
        self.side = Side.RIGHT
        self.noise = torch.Generator().manual_seed(1)


def decay(count):
    return 1 / count


class Projected(torch.optim.Optimizer):
    """As GaLore does, it keeps an object for each matrix. A function is among its settings."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01, "schedule": decay})

    @torch.no_grad()
    def step(self, closure):
        closure()
        for group in self.param_groups:
            for parameter in (x for x in group["params"] if x.ndim == 2):
                state = self.state[parameter]
                projector = state.setdefault("projector", Projector(parameter.grad))
                assert projector.side is Side.RIGHT
                first, count = state.get("moments", (0, 0))
                first = first + parameter.grad @ projector.basis
                first += torch.rand(first.shape, generator=projector.noise)
                state["moments"] = Moments(first, count + 1)
                parameter -= group["lr"] * group["schedule"](count + 1) * first @ projector.basis.T

    def load_state_dict(self, saved):
        parameters = self.param_groups[0]["params"]
        self.state.clear()
        self.state.update({parameters[key]: state for key, state in saved["state"].items()})


class Factored(torch.optim.Optimizer):
    """Adafactor's idea. torch's own cannot step DTensors."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure):
        closure()
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            squares = parameter.grad.square()
            for key, dim in {"rows": -1, "columns": 0}.items():
                sums = squares.sum(dim, keepdim=True)
                state[key] = state[key] + sums if key in state else sums
            parameter -= 0.01 * parameter.grad / (state["rows"] + state["columns"]).sqrt()


class Renaming(torch.optim.AdamW):
    def state_dict(self):
        return {"inner": super().state_dict()}

    def load_state_dict(self, saved):
        super().load_state_dict(saved["inner"])


class OwnedMomentum(torch.optim.SGD):
    """As in distributed Muon, each replica steps some parameters, and sends them to the others."""

    def __init__(self, parameters):
        super().__init__(parameters, 0.001, momentum=0.9)

    def step(self, closure):
        closure()
        owners = {
            x: n % dist.get_world_size() for n, x in enumerate(self.param_groups[0]["params"])
        }
        for parameter, owner in owners.items():
            if owner != dist.get_rank():
                parameter.grad = None
        super().step()
        for parameter, owner in owners.items():
            dist.broadcast(parameter.data, owner)


class LocalMomentum(torch.optim.SGD):
    """As in DeMo, each replica has a momentum of its own, and the weights are averaged."""

    def __init__(self, parameters):
        super().__init__(parameters, 0.001, momentum=0.9)

    def step(self, closure):
        closure()
        for parameter in self.param_groups[0]["params"]:
            parameter.grad *= 1 + dist.get_rank()
        super().step()
        for parameter in self.param_groups[0]["params"]:
            dist.all_reduce(parameter.data.div_(dist.get_world_size()))


def eight_bit(parameters):
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(parameters, min_8bit_size=16)


def transformers_adafactor(parameters):
    from transformers.optimization import Adafactor

    return Adafactor(parameters)


def run_of(kind, seed=0, wrap=lambda model: model, width=6):
    torch.manual_seed(seed)
    model = wrap(nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 3)))
    return {"model": model, "optimizer": kind(model.parameters())}


def learn(state, steps):
    """Returns this rank's weights."""
    model, optimizer = state.values()
    for step in steps:

        @torch.enable_grad()
        def closure(step=step):
            optimizer.zero_grad()
            loss = (model(torch.arange(15.0).view(3, 5).sin() + step) - 1).square().sum()
            loss.backward()
            return loss

        optimizer.step(closure)
    return {k: getattr(x, "_local_tensor", x).clone() for k, x in model.state_dict().items()}


def assert_resumes(make, folder, **options):
    first = make(seed=0)
    learn(first, range(2))
    work = save_state(folder, first, **options)
    wanted = learn(first, range(2, 5))
    if work:
        work.wait()
    for state in (make(seed=1), first):
        load_state(folder, state)
        assert_same(learn(state, range(2, 5)), wanted)


KINDS = [
    torch.optim.Adafactor,
    partial(torch.optim.LBFGS, lr=0.01, max_iter=2),
    transformers_adafactor,
    eight_bit,
    Projected,
    Renaming,
]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_one_process_goes_on_bit_for_bit(kind, tmp_path):
    assert_resumes(partial(run_of, kind), tmp_path, background=True)


@on_ranks(2)
def test_ranks_go_on_bit_for_bit_and_only_in_their_layout(rank, tmp_path):
    cases = [
        (torch.optim.Adafactor, pydist.wrap_ddp, "Adafactor's row_var for 0.weight is neither"),
        (Factored, sharded, "Factored's rows for 0.weight"),
        (eight_bit, pydist.wrap_ddp, "AdamW8bit's qmap1 for 0.weight"),
        (OwnedMomentum, copy.copy, "only some of .* OwnedMomentum's momentum_buffer for 0.bias"),
        (LocalMomentum, copy.copy, "momentum_buffer for 0.weight differs between replicas"),
        (Renaming, sharded, "Renaming's state_dict.. does not have torch's"),
    ]
    alone = [dist.new_group([number]) for number in range(2)][rank]
    for number, (kind, wrap, reason) in enumerate(cases):
        assert_resumes(partial(run_of, kind, wrap=wrap), folder := tmp_path / str(number))
        message = f'optimizer fits only the layout of the 2 rank.*{reason}.*skip="optimizer"'
        other = run_of(kind, wrap=copy.copy if wrap is sharded else sharded)
        before = learn(other, ())
        with pytest.raises(PydistError, match=message):
            load_state(folder, other)
        assert_same(learn(other, ()), before)
        with pytest.raises(PydistError, match=message):
            load_state(folder, run_of(kind), group=alone)
        load_state(folder, other, skip="optimizer")

    # What replicas have alike is stored once.
    assert_resumes(partial(run_of, Renaming, width=60_000), folder := tmp_path / "large")
    (index,) = folder.glob("*/*-optimizer/*.index.json")
    names = json.loads(index.read_text())["weight_map"]
    assert len(names) == 3
    assert all(name.endswith("of-rank-0") for name in names)


def test_changes_to_the_run(tmp_path):
    first = run_of(torch.optim.Adafactor)
    learn(first, range(2))
    save_state(tmp_path, first)
    for other in (torch.optim.AdamW, lambda x: torch.optim.Adafactor(list(x)[::-1])):
        with pytest.raises(PydistError, match="with the same groups and kind of optimizer"):
            load_state(tmp_path, run_of(other))

    second = run_of(partial(torch.optim.Adafactor, lr=0.5, weight_decay=0.25))
    load_state(tmp_path, second, skip="optimizer.lr")
    (group,) = second["optimizer"].param_groups
    assert (group["lr"], group["weight_decay"]) == (0.5, 0)

    second["optimizer"].state[second["model"][0].weight]["row_var"][0] = torch.nan
    with pytest.raises(PydistError, match="a NaN in 'optimizer', and finite values are never"):
        save_state(tmp_path, second)


@pytest.mark.parametrize("value", [print, json.JSONDecoder(), nn.Linear(1, 1)])
def test_what_only_a_pickle_could_make_again_is_refused(value, tmp_path):
    state = run_of(torch.optim.AdamW)
    state["optimizer"].state[state["model"][0].weight]["helper"] = value
    with pytest.raises(PydistError, match="has (print|a JSONDecoder|a Linear), which .* pickle"):
        save_state(tmp_path / "run", state)
    assert not (tmp_path / "run").exists()
