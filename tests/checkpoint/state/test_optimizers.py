"""An optimizer and its scheduler resume as their own `state_dict` and `load_state_dict` would."""

import copy
import io

import pytest
import torch
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import lr_scheduler

import pydist
from pydist import PydistError, load_state, save_state
from pydist.checkpoint.formats.param_groups import GroupMember, SavedParam, group_origin
from pydist.core.models.names import SkipPatterns
from pydist.shell.packing import pack_text
from tests import ranks
from tests.checkpoint.state.small_runs import learn, small
from tests.checkpoint.state.trainers import sharded
from tests.models import assert_same


class Counting(torch.optim.Optimizer):
    """Counts in its groups, and under a key of `state` that is no parameter."""

    def __init__(self, parameters, lr=0.001):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        self.state["calls"] = self.state.get("calls", 0) + 1
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for parameter in group["params"]:
                state = self.state[parameter]
                state.setdefault("sum", torch.zeros_like(parameter)).add_(parameter.grad)
                state["phase"] = [*state.get("phase", []), "warm"]
                parameter -= group["lr"] * state["sum"] / (group["step"] + self.state["calls"])


class Overriding(torch.optim.AdamW):
    """Has a key of its own, and nests a moment as bitsandbytes does."""

    rounds = 0

    def step(self):
        self.rounds += 1
        self.param_groups[0]["lr"] = 0.01 / self.rounds
        super().step()

    def state_dict(self):
        saved = copy.deepcopy(super().state_dict())
        for state in saved["state"].values():
            state["inner"] = {"first": state.pop("exp_avg")}
        return saved | {"rounds": self.rounds}

    def load_state_dict(self, saved):
        self.rounds = saved["rounds"]
        for state in saved["state"].values():
            state["exp_avg"] = state.pop("inner")["first"]
        super().load_state_dict(saved)


def hooked(parameters):
    """Its hooks keep a moment in float16, which a resumed run therefore gets rounded."""

    def narrow(optimizer, saved):
        states = saved["state"].items()
        saved["state"] = {key: x | {"exp_avg": -x["exp_avg"].half()} for key, x in states}

    def widen(optimizer, saved):
        states = saved["state"].items()
        saved["state"] = {key: x | {"exp_avg": -x["exp_avg"].float()} for key, x in states}

    optimizer = torch.optim.Adam(parameters)
    optimizer.register_state_dict_post_hook(narrow)
    optimizer.register_load_state_dict_pre_hook(widen)
    optimizer.register_load_state_dict_post_hook(lambda x: x.param_groups[0].update(lr=0.125))
    return optimizer


def made(kind, seed, steps, wrap=lambda model: model):
    model = wrap(small(seed))
    optimizer = kind([{"params": model.parameters()}, {"params": []}])
    learn(model, optimizer, range(steps))
    return {"model": model, "optimizer": optimizer}


def by_torch(source, destination):
    file = io.BytesIO()
    torch.save({name: entry.state_dict() for name, entry in source.items()}, file)
    file.seek(0)
    for name, saved in torch.load(file).items():
        destination[name].load_state_dict(saved)


@pytest.mark.parametrize("kind", [Counting, Overriding, hooked])
@pytest.mark.parametrize(("saved_steps", "live_steps"), [(3, 0), (3, 5), (0, 2)])
def test_the_result_is_that_of_torch_save_and_load(kind, saved_steps, live_steps, tmp_path):
    source, wanted, resumed = made(kind, 0, saved_steps), *(made(kind, 1, live_steps) for _ in "ab")
    by_torch(source, wanted)
    save_state(tmp_path, source)
    load_state(tmp_path, resumed)
    assert resumed["optimizer"].param_groups[1] == wanted["optimizer"].param_groups[1]
    for state in (wanted, resumed):
        learn(*state.values(), range(3, 6))
    assert_same(resumed["model"].state_dict(), wanted["model"].state_dict())


@ranks.on_ranks(2)
def test_hooks_and_counters_cross_layouts(rank, tmp_path):
    for kind in (Counting, Overriding, hooked):
        source, wanted = made(kind, 0, 3, sharded), made(kind, 1, 0)
        by_torch(made(kind, 0, 3), wanted)
        save_state(tmp_path / kind.__name__, source)
        resumed = made(kind, 1, 0, pydist.wrap_ddp)
        load_state(tmp_path / kind.__name__, resumed)
        for state in (wanted, resumed):
            learn(*state.values(), range(3, 6))
        torch.testing.assert_close(
            resumed["model"].module.state_dict(), wanted["model"].state_dict()
        )

    # One rank steps nothing of the second group, and still gets its settings.
    def zero(rate):
        model = pydist.wrap_ddp(small(0))
        *rest, last = model.parameters()
        groups = [{"params": rest}, {"params": [last], "lr": rate}]
        return {"model": model, "optimizer": ZeroRedundancyOptimizer(groups, Overriding, lr=0.01)}

    first, second = zero(0.5), zero(0.25)
    learn(*first.values(), range(2))
    save_state(tmp_path / "zero", first)
    load_state(tmp_path / "zero", second)
    assert second["optimizer"].param_groups[1]["lr"] == 0.5
    for state in (first, second):
        learn(*state.values(), range(2, 4))
    assert_same(second["model"].state_dict(), first["model"].state_dict())


def test_parameters_that_only_one_side_steps(tmp_path):
    def stepping(layers, frozen=()):
        model = small(0)
        for layer in frozen:
            model[layer].requires_grad_(False)
        parameters = [x for layer in layers for x in model[layer].parameters()]
        return {"model": model, "optimizer": torch.optim.AdamW(parameters)}

    def saved(name, state):
        learn(*state.values(), range(2))
        save_state(tmp_path / name, state)
        return tmp_path / name

    both, first = saved("both", stepping([0, 2])), saved("first", stepping([0]))
    with pytest.raises(PydistError, match="does not step model.2.bias, model.2.weight.*skip="):
        load_state(both, stepping([0]))
    with pytest.raises(PydistError, match="no saved state for model.2.weight, model.2.bias"):
        load_state(first, stepping([0, 2]))
    load_state(both, stepping([0]), skip="2.*")
    load_state(first, state := stepping([0, 2]), skip="model.2.*")
    assert len(state["optimizer"].state) == 2
    with pytest.warns(UserWarning, match="model.2.bias, model.2.weight is frozen now"):
        load_state(both, stepping([0], frozen=[2]))

    # A parameter that never had a gradient has no state to lose, or to lack.
    load_state(first, stepping([0, 2], frozen=[2]))
    unused = saved("unused", stepping([0, 2], frozen=[2]))
    for layers in ([0], [0, 2]):
        load_state(unused, state := stepping(layers))
        assert len(state["optimizer"].state) == 2


class Decay:
    """A schedule with a state of its own."""

    def __init__(self, rate):
        self.rate = rate

    def __call__(self, step):
        return self.rate**step


SCHEDULES = {
    "lambda": lambda x, rates: lr_scheduler.LambdaLR(x, [Decay(1 - rate) for rate in rates]),
    "cosine": lambda x, rates: lr_scheduler.CosineAnnealingWarmRestarts(x, 4),
    "one cycle": lambda x, rates: lr_scheduler.OneCycleLR(x, rates, total_steps=9),
    "cyclic": lambda x, rates: lr_scheduler.CyclicLR(x, rates, [9 * rate for rate in rates], 2),
    "plateau": lambda x, rates: lr_scheduler.ReduceLROnPlateau(
        x, patience=0, min_lr=[rate / 500 for rate in rates]
    ),
    "sequential": lambda x, rates: lr_scheduler.SequentialLR(
        x, [lr_scheduler.LinearLR(x), lr_scheduler.CosineAnnealingLR(x, 5)], [4]
    ),
    "chained": lambda x, rates: lr_scheduler.ChainedScheduler(
        [lr_scheduler.LambdaLR(x, Decay(0.5)), lr_scheduler.ExponentialLR(x, 0.9)]
    ),
}
RATES = {"0.weight": 0.01, "0.bias": 0.01, "2.weight": 0.02, "2.bias": 0.04}
GROUPS = [["0.weight", "0.bias"], ["2.weight"], [], ["2.bias"]]


class Scheduled:
    def __init__(self, schedule, names_by_group):
        self.model = small(0)
        rates = [RATES[names[0]] if names else 0.5 for names in names_by_group]
        groups = [
            {"params": [self.model.get_parameter(name) for name in names], "lr": rate}
            for names, rate in zip(names_by_group, rates, strict=True)
        ]
        self.optimizer = torch.optim.AdamW(groups)
        self.scheduler = schedule(self.optimizer, rates)

    def train(self, steps):
        is_plateau = isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau)
        for step in steps:
            learn(self.model, self.optimizer, [step])
            self.scheduler.step(*[1.0] * is_plateau)
        return self


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_follows_groups_that_have_moved_or_split(name, tmp_path):
    first = Scheduled(SCHEDULES[name], GROUPS).train(range(3))
    save_state(tmp_path, vars(first))
    first.train(range(3, 8))
    for groups in (GROUPS[::-1], [["2.bias"], ["0.bias"], [], ["2.weight"], ["0.weight"]]):
        second = Scheduled(SCHEDULES[name], groups)
        load_state(tmp_path, vars(second))
        assert_same(second.train(range(3, 8)).model.state_dict(), first.model.state_dict())


def test_an_unknown_list_by_group_is_refused_only_if_the_groups_have_moved(tmp_path):
    class Floored(lr_scheduler.ExponentialLR):
        def __init__(self, optimizer, rates):
            self.floors = rates
            super().__init__(optimizer, 0.9)

    save_state(tmp_path, vars(Scheduled(Floored, GROUPS)))
    load_state(tmp_path, vars(Scheduled(Floored, GROUPS)))
    with pytest.raises(PydistError, match="scheduler.floors may have an item for each.*same order"):
        load_state(tmp_path, vars(Scheduled(Floored, GROUPS[::-1])))


def test_megatrons_groups_are_told_apart_by_its_rule_of_decay():
    groups = [{"wd_mult": x, "weight_decay": 0.1 * x, "betas": ()} for x in (1.0, 0.0)]
    matrix = GroupMember("w", 2, SavedParam(groups, {}))
    norm = GroupMember("norm", 1, SavedParam(groups, {}))
    live = {"weight_decay": 0.01, "betas": ()}

    def settings(members, skip=()):
        return group_origin(
            "optimizer", live, members, SkipPatterns(skip), pack_text, names_algorithm=False
        ).settings

    assert [settings([member])["weight_decay"] for member in (matrix, norm)] == [0.1, 0]
    with pytest.raises(PydistError, match="w and norm in one group.*weight_decay of 0.1 and 0.0"):
        settings([matrix, norm])
    assert "weight_decay" not in settings([matrix, norm], "optimizer.weight_decay")
