"""Folders that torchtitan's own manager has saved, against its own loader and its own export."""

import dataclasses
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard

import pydist
from tests import ranks, stacks
from tests.checkpoint.state.other_trainers import (
    assert_equal,
    converted,
    refusal_to_convert,
    whole,
)
from tests.models import config, expected, transformers_model
from tests.stacks.engines import STACKS

pytestmark = [
    pytest.mark.stacks,
    pytest.mark.skipif("torchtitan" not in STACKS, reason="not asked for"),
]

SIZES = {"hidden_size": 32, "num_attention_heads": 4, "head_dim": 8, "vocab_size": 50}
CONFIGS = {
    "llama": config("llama", **SIZES),
    "qwen3": config("qwen3", **SIZES, tie_word_embeddings=True),
    "qwen3_moe": config("qwen3_moe", **SIZES),
    "deepseek_v3": config("deepseek_v3", hidden_size=32),
}


def import_torchtitan():
    sys.path[:0] = stacks.site("torchtitan")
    warnings.simplefilter("ignore")


def titan_model(name):
    """One of torchtitan's models at the sizes of `CONFIGS`, and its adapter to Hugging Face."""
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.models.common.rope import ComplexRoPE, CosSinRoPE
    from torchtitan.models.deepseek_v3 import flavors as deepseek
    from torchtitan.models.deepseek_v3.state_dict_adapter import DeepSeekV3StateDictAdapter
    from torchtitan.models.llama3 import flavors as llama
    from torchtitan.models.llama3.state_dict_adapter import Llama3StateDictAdapter
    from torchtitan.models.qwen3 import flavors as qwen
    from torchtitan.models.qwen3.state_dict_adapter import Qwen3StateDictAdapter

    common = {"n_layers": 2, "dim": 32, "attn_backend": "flex", "enable_sp": False}
    heads = {"n_heads": 4, "n_kv_heads": 2}
    if name == "llama":
        flavors, adapter = llama, Llama3StateDictAdapter
        rope = ComplexRoPE.Config(dim=8, max_context_length=16)
        layers = llama._build_llama3_layers(**common, **heads, hidden_dim=48, rope=rope)
    elif name == "deepseek_v3":
        flavors, adapter = deepseek, DeepSeekV3StateDictAdapter
        layers = deepseek._build_dsv3_layers(
            **common,
            n_dense_layers=1,
            n_heads=8,
            q_lora_rank=8,
            kv_lora_rank=12,
            qk_nope_head_dim=6,
            qk_rope_head_dim=4,
            v_head_dim=5,
            mscale=1.0,
            dense_hidden_dim=48,
            moe_hidden_dim=24,
            num_experts=4,
            num_shared_experts=2,
            router_top_k=2,
            router_score_func=deepseek.Sigmoid.Config(),
            rope=ComplexRoPE.Config(dim=4, max_context_length=16),
            enable_ep=False,
        )
    else:
        flavors, adapter = qwen, Qwen3StateDictAdapter
        common |= heads | {"head_dim": 8, "rope": CosSinRoPE.Config(dim=8, max_context_length=16)}
        if name == "qwen3":
            layers = qwen._build_qwen3_layers(**common, hidden_dim=48)
        else:
            experts = {"moe_hidden_dim": 24, "num_experts": 4, "top_k": 2, "enable_ep": False}
            layers = qwen._build_qwen3_moe_layers(**common, **experts)

    flavor = "debugmodel_moe" if name == "qwen3_moe" else "debugmodel"
    large = flavors.build_model_config(
        flavor, parallelism=ParallelismConfig(), seq_len=16, attn_backend="flex"
    )
    small = dataclasses.replace(
        large,
        dim=32,
        vocab_size=50,
        layers=layers,
        norm=dataclasses.replace(large.norm, normalized_shape=32),
        tok_embeddings=dataclasses.replace(
            large.tok_embeddings, num_embeddings=50, embedding_dim=32
        ),
        lm_head=dataclasses.replace(large.lm_head, in_features=32, out_features=50),
    )
    return small.build(), adapter(small, None)


def titan_loader():
    from torchtitan.components import data

    class Numbers:
        def build(self):
            rows = [torch.full((4,), number).numpy() for number in range(64)]
            return [data.TextSequence(input_ids=row, labels=row) for row in rows]

    settings = data.GrainDataLoader.Config(dataset=data.SingleDatasetConfig(source=Numbers()))
    return settings.build(
        dp_world_size=dist.get_world_size(),
        dp_rank=dist.get_rank(),
        tokenizer=None,
        max_context_length=4,
        num_tokens_per_microbatch=4,
    )


class TrainState:
    """What torchtitan's engine saves of itself. The engine needs a GPU."""

    def __init__(self):
        self.values = {"step": 0, "ntokens_seen": 0}

    def state_dict(self):
        return dict(self.values)

    def load_state_dict(self, values):
        self.values = dict(values)


class Run:
    def __init__(self, name, folder, seed):
        from torchtitan.components import optim
        from torchtitan.components.checkpointer.dcp import CheckpointManager

        self.model, self.adapter = titan_model(name)
        torch.manual_seed(seed)
        for tensor in self.model.state_dict().values():
            tensor.normal_()
        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        for part in (*self.model.layers.values(), self.model):
            fully_shard(part, mesh=mesh)

        parts = [
            optim.AdamW.Config(pattern="norm", weight_decay=0.0, fused=False),
            optim.AdamW.Config(pattern=".*", fused=False),
        ]
        optimizers = optim.OptimizersContainer.Config(optimizers=parts).build(
            model_parts=[self.model]
        )
        schedulers = optim.LRSchedulersContainer.Config(warmup_steps=5).build(
            optimizers=optimizers, training_steps=10
        )
        extras = {"train_state": TrainState(), "dataloader": titan_loader()}
        self.state = {"model": self.model, "optimizer": optimizers, "lr_scheduler": schedulers}
        self.state |= extras
        self.manager = CheckpointManager.Config(folder=name, interval=1, keep_latest_k=0).build(
            model_parts=[self.model],
            optimizers=optimizers,
            lr_schedulers=schedulers,
            ema=None,
            extra_states=extras,
            sd_adapter=None,
            base_folder=str(folder),
        )

    def step(self):
        values = self.state["train_state"].values
        values["step"] += 1
        values["ntokens_seen"] += len(next(iter(self.state["dataloader"])).labels)
        for parameter in self.model.parameters():
            parameter.grad = (parameter.detach() * values["step"]).sin()
        self.state["optimizer"].step()
        self.state["lr_scheduler"].step()

    def snapshot(self, but=()):
        return whole({name: x.state_dict() for name, x in self.state.items() if name not in but})


def save_and_resume(rank, folder):
    import_torchtitan()
    for name in CONFIGS:
        run = Run(name, folder, seed=0)
        run.step()
        run.step()
        run.manager.save(2)
        saved = run.snapshot(but=["dataloader"])
        exported = {"model": run.adapter.to_hf(saved["model"])}
        for moment in ("exp_avg", "exp_avg_sq"):
            moments = {
                key.removeprefix("state.").removesuffix(f".{moment}"): tensor
                for key, tensor in saved["optimizer"].items()
                if key.endswith(f".{moment}")
            }
            exported[moment] = run.adapter.to_hf(moments)
        if rank == 0:
            torch.save({"saved": saved, "exported": exported}, folder / f"{name}.pt")

        theirs, ours = Run(name, folder, seed=1), Run(name, folder, seed=2)
        assert theirs.manager.load(2)
        assert pydist.load_state(folder / name / "step-2", ours.state) == {}
        for resumed in (theirs, ours, run):
            resumed.step()
        assert_equal(ours.snapshot(), theirs.snapshot())
        assert_equal(ours.snapshot()["model"], run.snapshot()["model"])
        batches = [next(iter(each.state["dataloader"])).labels for each in (ours, run)]
        assert_equal(*batches)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """It is also the test that they resume in their own layout."""
    ranks.run(2, save_and_resume, folder := tmp_path_factory.mktemp("torchtitan"), seconds=280)
    for name, values in CONFIGS.items():
        transformers_model(values).config.save_pretrained(folder / f"{name}-config")
    return folder


@pytest.mark.parametrize("name", CONFIGS)
def test_it_converts_as_torchtitan_exports_it(saved, name, tmp_path):
    exported = torch.load(saved / f"{name}.pt")["exported"]["model"]
    converted(saved / name / "step-2", tmp_path, "--model", saved / f"{name}-config")
    (file,) = tmp_path.glob("*.safetensors")
    written = load_file(file)
    if CONFIGS[name].get("tie_word_embeddings"):
        for tensors in (written, exported):
            head = tensors.pop("lm_head.weight", None)
            assert head is None or head.equal(exported["model.embed_tokens.weight"])
    assert_equal(written, exported)

    layout = pydist.VllmLayout(model=pydist.ModelSpec.from_hf_config(CONFIGS[name]), tp=2)
    got = pydist.load_checkpoint(saved / name / "step-2", layout, rank=1)
    assert_equal(dict(got), expected(exported, layout, 1))


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_a_transformers_model_takes_its_weights_and_its_moments(saved, name):
    exported = torch.load(saved / f"{name}.pt")["exported"]
    model = transformers_model(CONFIGS[name])
    named = dict(model.named_parameters())
    groups = [[x for key, x in named.items() if ("norm" in key) == is_norm] for is_norm in (1, 0)]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups])
    state = {"model": model, "optimizer": optimizer, "train_state": None}
    values = pydist.load_state(saved / name / "step-2", state, skip=["dataloader", "lr_scheduler"])
    assert values == {"train_state": {"step": 2, "ntokens_seen": 8}}
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0, 0.1]

    layout = pydist.layout_of(model)
    assert_equal(whole(named), expected(exported["model"], layout, 0))
    for moment in ("exp_avg", "exp_avg_sq"):
        got = {key: optimizer.state[parameter][moment] for key, parameter in named.items()}
        assert_equal(got, expected(exported[moment], layout, 0))


def test_refusals_name_the_way_out(saved, tmp_path, capsys):
    assert "step-2" in refusal_to_convert(saved / "llama", tmp_path / "out", capsys)
    transformers_model(config("gemma2", **SIZES)).config.save_pretrained(tmp_path / "gemma")
    options = "--model", tmp_path / "gemma"
    refusal = refusal_to_convert(saved / "llama" / "step-2", tmp_path / "out", capsys, *options)
    assert "last_save_in_hf" in refusal


@ranks.on_ranks(3, seconds=200)
def test_it_resumes_on_other_ranks_but_for_its_loader(rank, saved):
    import_torchtitan()
    run = Run("llama", saved, seed=3)
    with pytest.raises((pydist.PydistError, pydist.RankError), match='skip="dataloader"'):
        pydist.load_state(saved / "llama" / "step-2", run.state)
    pydist.load_state(saved / "llama" / "step-2", run.state, skip="dataloader")
    assert_equal(run.snapshot(but=["dataloader"]), torch.load(saved / "llama.pt")["saved"])
