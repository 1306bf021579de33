"""Trainers that hold their model in some other way come in by every entry, and load again."""

import copy
import sys
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.optim.swa_utils import AveragedModel

import pydist
from pydist import PydistError, load_state, save_state
from pydist.weights.binding import modules
from tests import entries, stacks
from tests.checkpoint.state.trainers import sharded
from tests.flat_trainers import (
    DENSE,
    SPARSE,
    TOKENS,
    Fsdp1,
    Fsdp2,
    assert_resumes,
    no_gather,
    stored,
)
from tests.models import assert_same, fitting_config, transformers_model
from tests.ranks import on_ranks
from tests.stacks.engines import STACKS


def assert_opens_as(folder, wanted):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not report["unexpected_keys"]
    assert_same(model.state_dict(), wanted)


def assert_comes_in_as(folder, weights, plain):
    """By every entry, and by a plan to vLLM's layout, `weights` are the model `plain`."""
    wanted = plain.state_dict()
    for entry in entries.ENTRIES:
        entry(folder / entry.__name__, weights)()
    for name in ("checkpoint", "state"):
        assert_opens_as(folder / name, wanted)
    assert_same(stored(folder / "publisher"), stored(folder / "checkpoint"))
    assert "gate_up" not in (folder / "checkpoint" / "model.safetensors.index.json").read_text()

    spec = pydist.ModelSpec.from_hf_config(plain.config)
    target = pydist.VllmLayout(model=spec, dtype="float32")
    is_first = not dist.is_initialized() or dist.get_rank() == 0
    into = pydist.allocate(target, 0) if is_first else None
    with pydist.Resharder(
        pydist.plan_reshard(pydist.layout_of(weights, model=spec), target)
    ) as run:
        run.run(weights, into)
    if is_first:
        assert_same(into, pydist.shard_state_dict(wanted, target, 0))


def averaged(seed):
    average = AveragedModel(transformers_model(SPARSE, seed=seed))
    for step in range(seed):
        average.update_parameters(transformers_model(SPARSE, seed=10 + step))
    return average


def test_an_averaged_model(tmp_path):
    assert_comes_in_as(tmp_path, average := averaged(2), average.module)
    with mock.patch.object(modules, "_AVERAGES", ()):
        save_state(tmp_path / "older", {"model": copy.deepcopy(average)})
    assert "n_averaged" in (tmp_path / "older" / "model.safetensors.index.json").read_text()
    for name in ("state", "older"):
        load_state(tmp_path / name, {"model": (other := averaged(1))})
        assert_same(other.state_dict(), average.state_dict())


class Actor(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.policy = model
        self.v_head = nn.Linear(4, 1)


@on_ranks(2)
def test_a_model_beside_a_value_head(rank, tmp_path):
    plain = transformers_model(SPARSE)
    pydist.save_checkpoint(tmp_path / "plain", pydist.layout_of(plain), plain)
    for name, wrap in {"fsdp2": sharded, "fsdp1": lambda model: Fsdp1(model).model}.items():
        actor = wrap(Actor(copy.deepcopy(plain)))
        pydist.Publisher(tmp_path / name, actor, skip="v_head.*").publish(1)
        assert_same(stored(tmp_path / name), stored(tmp_path / "plain"))
        assert pydist.read_model(tmp_path / name).config_json
    pydist.Publisher(tmp_path / "all", actor).publish(1)
    assert {"v_head.bias", "policy.lm_head.weight"} < stored(tmp_path / "all").keys()


def stages_of(model, numbers):
    """As torchtitan cuts a model: each stage is a copy that has lost the others' layers."""
    count = len(model.model.layers)
    stages = []
    for number in numbers:
        stages.append(stage := copy.deepcopy(model))
        stage.model.layers = nn.ModuleDict({str(number): stage.model.layers[number]})
        if number > 0:
            stage.model.embed_tokens = None
        if number < count - 1:
            stage.model.norm = stage.lm_head = nn.Identity()
    return stages


def staged_run(stages):
    optimizers = [torch.optim.AdamW(stage.parameters()) for stage in stages]
    return {"model": stages, "optimizer": optimizers}


@on_ranks(2)
def test_a_list_of_pipeline_stages(rank, tmp_path):
    values = SPARSE | {"num_hidden_layers": 4}
    plain = transformers_model(values)
    assert_comes_in_as(tmp_path, stages := stages_of(plain, [rank, rank + 2]), plain)

    first = staged_run(stages)
    for stage, optimizer in zip(*first.values(), strict=True):
        sum(parameter.square().sum() for parameter in stage.parameters()).backward()
        optimizer.step()
    save_state(tmp_path / "run", first)
    whole = transformers_model(values, seed=1)
    load_state(
        tmp_path / "run", {"model": whole, "optimizer": torch.optim.AdamW(whole.parameters())}
    )
    assert not whole.lm_head.weight.equal(plain.lm_head.weight)

    second = staged_run(stages_of(transformers_model(values, seed=2), [rank * 2, rank * 2 + 1]))
    load_state(tmp_path / "run", second)
    for stage, optimizer in zip(*second.values(), strict=True):
        for name, parameter in stage.named_parameters():
            assert parameter.equal(whole.get_parameter(name))
            gradient = 2 * plain.get_parameter(name).detach()
            torch.testing.assert_close(optimizer.state[parameter]["exp_avg"], gradient / 10)

    layout = pydist.layout_of(second["model"])
    pydist.load_checkpoint(tmp_path / "checkpoint", layout, into=second["model"])
    for name, parameter in second["model"][1].named_parameters():
        assert parameter.equal(plain.get_parameter(name))


def test_modules_that_use_the_same_names_go_by_their_positions(tmp_path):
    first, second = ([nn.Linear(2, 2), nn.Linear(2, 2)] for _ in range(2))
    save_state(tmp_path, {"model": first})
    load_state(tmp_path, {"model": second})
    assert_same(nn.ModuleList(second).state_dict(), nn.ModuleList(first).state_dict())
    assert "1.weight" in stored(tmp_path)


class FusedMlp(nn.Module):
    """It interleaves the rows of two projections, and shows them apart in its state dict."""

    def __init__(self, mlp, scale=None):
        super().__init__()
        rows = torch.stack([mlp.gate_proj.weight, mlp.up_proj.weight], 1)
        self.gate_up = nn.Parameter(rows.detach().flatten(0, 1))
        self.down_proj = mlp.down_proj
        self.register_state_dict_post_hook(partial(self.split, scale=scale))

    @staticmethod
    def split(module, state, prefix, metadata, scale):
        fused = state.pop(f"{prefix}gate_up")
        fused = fused if scale is None else fused * scale
        state[f"{prefix}gate_proj.weight"] = fused[0::2].contiguous()
        state[f"{prefix}up_proj.weight"] = fused[1::2].contiguous()

    def forward(self, inputs):
        outputs = inputs @ self.gate_up.T
        return self.down_proj(nn.functional.silu(outputs[..., 0::2]) * outputs[..., 1::2])


def fused(model, **options):
    for layer in model.model.layers:
        layer.mlp = FusedMlp(layer.mlp, **options)
    return model


class Fsdp2WithShards(Fsdp2):
    def gathered(self):
        self.model.reshard()
        return {name: x.full_tensor() for name, x in self.model.named_parameters()}


class Fsdp1WithShards(Fsdp1):
    def gathered(self):
        """FSDP1's own state_dict fails on a hook that takes a parameter away."""
        with self.model.summon_full_params(self.model):
            return {name: x.detach().clone() for name, x in self.model.named_parameters()}


@on_ranks(3)
def test_a_fused_parameter_that_hooks_split(rank, tmp_path):
    plain = transformers_model(DENSE)
    for name, trainer in {"fsdp2": Fsdp2WithShards, "fsdp1": Fsdp1WithShards}.items():
        make = lambda model, trainer=trainer: trainer(fused(model))  # noqa: E731
        with no_gather():
            assert_comes_in_as(tmp_path / name, make(copy.deepcopy(plain)).model, plain)
        loaded = make(transformers_model(DENSE, seed=1))
        folder = tmp_path / name / "checkpoint"
        pydist.load_checkpoint(folder, pydist.layout_of(loaded.model), into=loaded.model)
        torch.testing.assert_close(loaded.logits(), plain(TOKENS).logits)
        assert_resumes(make, DENSE, tmp_path / name / "run")

    unfused = Fsdp1(transformers_model(DENSE))
    load_state(tmp_path / "fsdp2" / "run", unfused.state)
    load_state(tmp_path / "fsdp2" / "run", loaded.state)
    logits = [trainer.train([2]).logits() for trainer in (unfused, loaded)]
    torch.testing.assert_close(*logits, atol=1e-3, rtol=0)


def test_a_hook_that_computes_is_run_and_takes_no_load(tmp_path):
    model = fused(transformers_model(DENSE), scale=2)
    pydist.save_checkpoint(tmp_path, layout := pydist.layout_of(model), model)
    assert_opens_as(tmp_path, model.state_dict())
    with pytest.raises(PydistError, match="gate_proj.weight is a copy"):
        pydist.load_checkpoint(tmp_path, layout, into=model)


@pytest.mark.stacks
@pytest.mark.skipif("torchao" not in STACKS, reason="not asked for")
@on_ranks(2, seconds=280)
def test_torchaos_float8_all_gather(rank, tmp_path):
    sys.path[:0] = stacks.site("torchao")
    warnings.simplefilter("ignore")
    from torchao import float8

    values = fitting_config(hidden_size=32, intermediate_size=64, head_dim=16, vocab_size=64)

    class Float8(Fsdp2WithShards):
        def __init__(self, model):
            config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
            super().__init__(float8.convert_to_float8_training(model, config=config))

        def step(self, tokens):
            super().step(tokens)
            float8.precompute_float8_dynamic_scale_for_fsdp(self.model)

        def gathered(self):
            return {name: getattr(x, "_tensor", x) for name, x in super().gathered().items()}

    plain = transformers_model(values)
    fresh = Float8(copy.deepcopy(plain))
    assert "Float8Cast" in type(fresh.model.lm_head.weight._local_tensor).__name__
    assert_comes_in_as(tmp_path, fresh.model, plain)

    # The scales that it has worked out belong to its old weights.
    loaded = Float8(transformers_model(values, seed=1)).train([0])
    layout = pydist.layout_of(loaded.model)
    pydist.load_checkpoint(tmp_path / "checkpoint", layout, into=loaded.model)
    assert loaded.logits().equal(fresh.logits())
    assert_resumes(Float8, values, tmp_path / "run")
