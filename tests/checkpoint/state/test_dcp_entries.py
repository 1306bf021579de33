"""An entry of a DCP folder goes to what it was saved from, as `dcp.load` would have it."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.optim import lr_scheduler

import pydist
from pydist import PydistError, cli, load_state
from tests.checkpoint.helpers import all_tensors_in
from tests.models import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def trained(seed, steps=1):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 2))
    optimizer = torch.optim.AdamW([{"params": [parameter]} for parameter in model.parameters()])
    for _ in range(steps):
        model(torch.rand(3)).square().sum().backward()
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


def exported(objects):
    return {name: each.state_dict() for name, each in objects.items()}


def under(prefix, objects):
    return {f"{prefix}.{name}": each for name, each in objects.items()}


def test_an_actor_and_a_critic(tmp_path):
    folder, actor, critic = tmp_path / "dcp", exported(trained(1)), exported(trained(2))
    tree = {"actor": actor | {"step": 1}, "critic": critic | {"step": 2}}
    dcp.save({"app": tree}, checkpoint_id=folder)

    first, second = trained(0, 0), trained(0, 0)
    untouched = {name: tensor.clone() for name, tensor in first["model"].state_dict().items()}
    model, optimizer = first.values()
    for state, message in [
        (first, "several entries called 'model': app.actor.model, app.critic.model"),
        ({"actor.model": model, "optimizer": optimizer}, "several entries called 'optimizer'"),
        ({"actor.model": model, "critic.optimizer": optimizer}, "was saved with app.critic.model"),
        ({"actor.model": model, "app.actor.model": second["model"]}, "would both get"),
    ]:
        with pytest.raises(PydistError, match=message):
            load_state(folder, state)
        assert_same(model.state_dict(), untouched)

    values = load_state(folder, under("actor", first) | under("critic", second))
    assert values == {"app.actor.step": 1, "app.critic.step": 2}
    torch.testing.assert_close([exported(first), exported(second)], [actor, critic])

    layout = pydist.TorchLayout(model=pydist.read_model(folder, entry="critic.model"))
    with pytest.raises(PydistError, match="several entries called 'model'.*entry="):
        pydist.load_checkpoint(folder, layout)
    assert_same(pydist.load_checkpoint(folder, layout, entry="critic.model"), critic["model"])
    assert cli.main(["convert", str(folder), str(tmp_path / "out")]) == 2
    assert cli.main(["convert", str(folder), str(tmp_path / "out"), "--entry=critic.model"]) == 0
    assert_same(all_tensors_in(tmp_path / "out"), critic["model"])


def test_a_lone_optimizer_is_not_given_to_any_module(tmp_path):
    actor, critic = exported(trained(1)), exported(trained(2))
    tree = {"model": actor["model"], "critic": critic["model"], "critics": critic["optimizer"]}
    dcp.save(tree, checkpoint_id=tmp_path)
    with pytest.raises(PydistError, match="no optimizer called 'optimizer'; it has critics"):
        load_state(tmp_path, trained(0, 0))


def test_an_outer_entry_hides_an_inner_one(tmp_path):
    saved, average = exported(trained(1)), trained(2)["model"].state_dict()
    tree = saved | {"step": 5, "ema": {"model": average, "step": 4}}
    dcp.save({"app": tree}, checkpoint_id=tmp_path)
    state, ema = trained(0, 0), trained(0, 0)["model"]
    assert load_state(tmp_path, state | {"ema.model": ema}) == {"step": 5, "app.ema.step": 4}
    torch.testing.assert_close([exported(state), ema.state_dict()], [saved, average])


def cosine(optimizer):
    return transformers.get_cosine_schedule_with_warmup(optimizer, 2, 10)


def in_sequence(optimizer):
    parts = [cosine(optimizer), lr_scheduler.MultiStepLR(optimizer, [2, 3])]
    return lr_scheduler.SequentialLR(optimizer, parts, [4])


class Decay:
    def __init__(self):
        self.rate = 0.5

    def __call__(self, step):
        return self.rate**step


def mixed(optimizer):
    return lr_scheduler.LambdaLR(optimizer, [cosine(optimizer).lr_lambdas[0], Decay()])


@pytest.mark.parametrize("schedule", [cosine, in_sequence, mixed])
def test_a_schedule_with_empty_parts_goes_on(tmp_path, schedule):
    def made():
        state = trained(0, 0)
        scaler = torch.amp.GradScaler("cpu", enabled=False)
        return state | {"scheduler": schedule(state["optimizer"]), "scaler": scaler}

    def rates(state, steps):
        found = []
        for _ in range(steps):
            state["model"](torch.ones(3)).sum().backward()
            state["optimizer"].step()
            state["scheduler"].step()
            found.append(state["scheduler"].get_last_lr())
        return found

    rates(unbroken := made(), 3)
    dcp.save(exported(unbroken), checkpoint_id=tmp_path)
    load_state(tmp_path, resumed := made())
    assert rates(resumed, 5) == rates(unbroken, 5)

    other = made()
    other["scheduler"] = lr_scheduler.StepLR(other["optimizer"], 3)
    with pytest.raises(PydistError, match="scheduler in .* lacks step_size, gamma") as caught:
        load_state(tmp_path, other)
    assert caught.value.destination == "untouched"


class Counting(nn.Linear):
    calls = 0

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


@pytest.mark.parametrize("form", [int, torch.tensor, lambda count: {"calls": count}])
def test_a_modules_extra_state_is_resumed(tmp_path, form):
    saved, model = nn.Sequential(Counting(2, 2)), nn.Sequential(Counting(2, 2))
    saved[0].calls, model[0].calls = form(7), form(0)
    dcp.save({"model": saved.state_dict()}, checkpoint_id=tmp_path)
    assert load_state(tmp_path, {"model": model}) == {}
    assert model[0].calls == form(7)
