"""Megatron's offloaded and precision-aware optimizers, on a CPU that stands in for the card too."""

from functools import partial
from unittest import mock

import pytest
import torch

from pydist import PydistError, load_state, save_state
from tests.checkpoint.state.trainers import DENSE, Fsdp, Megatron, pretend_cuda
from tests.models import assert_same
from tests.ranks import on_ranks


def offloaded(values, seed=0, **options):
    """Half of the parameters are stepped as copies, as if the others were on a card."""
    from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer

    divide = HybridDeviceOptimizer._get_sub_optimizer_param_groups

    def as_if_on_a_card(hybrid, fraction):
        on_card = {id(x) for group in hybrid.param_groups for x in group["params"]}
        pinned = []

        def is_cuda(tensor):
            """A copy is asked about once, right after it is made."""
            return id(tensor) in on_card or not (pinned and pinned.pop())

        with (
            mock.patch("torch.Tensor.is_cuda", property(is_cuda)),
            mock.patch("torch.Tensor.pin_memory", lambda tensor: pinned.append(True) or tensor),
        ):
            return divide(hybrid, fraction)

    options |= {"optimizer_cpu_offload": True, "optimizer_offload_fraction": 0.5}
    options |= {"pin_cpu_grads": False, "overlap_cpu_optimizer_d2h_h2d": True}
    with mock.patch.object(
        HybridDeviceOptimizer, "_get_sub_optimizer_param_groups", as_if_on_a_card
    ):
        return Megatron(values, seed, **options)


def go_on(trainer, steps):
    for step in steps:
        trainer.step(step)
    return {name: x.detach().clone() for name, x in trainer.named.items()}


def assert_resumes(make, folder):
    go_on(first := make(DENSE), range(2))
    save_state(folder, first.state, layout=first.layout)
    wanted = go_on(first, range(2, 4))
    for trainer in (make(DENSE, 1), first):
        load_state(folder, trainer.state)
        assert_same(go_on(trainer, range(2, 4)), wanted)


@on_ranks(2, seconds=280)
def test_offloaded_state_resumes_in_any_layout(rank, tmp_path):
    pretend_cuda()
    for name in ("current_stream", "Stream", "stream"):
        mock.patch(f"torch.cuda.{name}").start()
    mock.patch("megatron.core.optimizer.optimizer_config.is_te_min_version").start()
    precise = partial(offloaded, use_precision_aware_optimizer=True)
    for name, make, other in [("plain", offloaded, precise), ("precise", precise, Megatron)]:
        assert_resumes(make, tmp_path / name)
        for trainer in (other(DENSE, 1, tp=2), Fsdp(DENSE, 1)):
            load_state(tmp_path / name, trainer.state)
            go_on(trainer, range(2, 4))
            trainer.assert_is_unbroken(4)


class ScaledAdam(torch.optim.Optimizer):
    """A stand-in for Transformer Engine's: it has the masters, and scales beside its `state`."""

    def __init__(self, params, lr, **_):
        super().__init__(params, {"lr": lr})
        self.scales = {}

    @torch.no_grad()
    def step(self):
        for parameter in (x for group in self.param_groups for x in group["params"]):
            state = self.state[parameter]
            master = state.setdefault("master_param", parameter.float())
            moment = state.get("exp_avg", master * 0).float() * self.scales.get(parameter, 0)
            moment += parameter.decoupled_grad
            self.scales[parameter] = float(moment.abs().max())
            state["exp_avg"] = (moment / self.scales[parameter]).half()
            parameter.copy_(master.sub_(moment, alpha=0.01))

    def state_dict(self):
        parameters = [x for group in self.param_groups for x in group["params"]]
        return super().state_dict() | {"scales": [self.scales.get(x, 0) for x in parameters]}

    def load_state_dict(self, saved):
        parameters = [x for group in self.param_groups for x in group["params"]]
        self.scales = dict(zip(parameters, saved["scales"], strict=True))
        self.state.update({parameters[key]: state for key, state in saved["state"].items()})


@on_ranks(2, seconds=280)
def test_scaled_state_resumes_in_its_own_layout(rank, tmp_path):
    pretend_cuda()
    from megatron.core import optimizer

    make_optimizer = optimizer.get_megatron_optimizer

    def precision_aware(config, model):
        config.use_precision_aware_optimizer = True
        config.use_precision_aware_optimizer_no_fp8_or_ds_fp8 = True
        with (
            mock.patch("torch.optim.AdamW", ScaledAdam),
            mock.patch.object(optimizer, "is_te_min_version", return_value=False),
        ):
            return make_optimizer(config, model)

    go_on(plain := Megatron(DENSE), range(2))
    save_state(tmp_path / "plain", plain.state, layout=plain.layout)
    mock.patch.object(optimizer, "get_megatron_optimizer", precision_aware).start()
    assert_resumes(Megatron, tmp_path / "scaled")
    with pytest.raises(PydistError, match="fits only the layout.*use_precision_aware_optimizer"):
        load_state(tmp_path / "scaled", Megatron(DENSE, tp=2).state)
    with pytest.raises(PydistError, match="takes only a state that it has saved itself"):
        load_state(tmp_path / "plain", Megatron(DENSE).state)
