"""Megatron-Bridge's own LoRA, merged and as an adapter.

megatron-core's plain layers run on a CPU, so their logits are the oracle. Transformer Engine's
grouped experts do not, and are held against Bridge's own export and its adapters' own outputs.
"""

import json
import zlib

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import pydist
from pydist.checkpoint.formats.adapters import adapter_in
from pydist.integrations.megatron import lora as bridge_lora
from pydist.weights.base_sums import sums_in
from tests import ranks
from tests.architectures import against_bridge, tiny
from tests.architectures.megatron_rank import gpt_model, on_the_cpu
from tests.models import config, transformers_model
from tests.stacks import bridge_cpu
from tests.stacks.engines import STACKS

pytestmark = [
    pytest.mark.stacks,
    pytest.mark.skipif("bridge" not in STACKS, reason="not asked for"),
]
TOKENS = torch.arange(3, 11)[None]


def adapted(module, lora):
    """The module with the LoRA, whose factors are random and equal among replicas."""
    from megatron.core import parallel_state

    lora([module])
    for name, parameter in module.named_parameters():
        if ".adapter." not in name:
            continue
        part = [parallel_state.get_tensor_model_parallel_rank()]
        if parameter.ndim == 3:
            part.append(parallel_state.get_expert_model_parallel_rank())
        generator = torch.Generator().manual_seed(zlib.crc32(f"{name} {part}".encode()))
        parameter.data.copy_(torch.randn(parameter.shape, generator=generator) / 8)
    return module.eval()


def published(place, module, model, lora):
    """The tensors of a version of the module, and the folder that has them."""
    with pydist.Publisher(place / lora, [module], model=model, lora=lora) as publisher:
        publisher.publish(1)
    (folder,) = {path.parent for path in (place / lora).rglob("*.safetensors")}
    tensors = {}
    for path in folder.glob("*.safetensors"):
        tensors |= load_file(path)
    return tensors, folder


def both_ways(place, module, checkpoint):
    """The merged model's tensors and folder, and the adapter's, once the two are found to agree."""
    model = pydist.read_model(checkpoint)
    merged, merged_folder = published(place, module, model, "merge")
    factors, adapter_folder = published(place, module, model, "adapter")
    files = {path.name: path.read_bytes() for path in adapter_folder.glob("*.json")}
    spec = adapter_in(files)
    wanted = load_file(checkpoint / "model.safetensors")
    assert sums_in(files)
    for sums in sums_in(files):
        matrix = wanted[sums.name].bfloat16().double().reshape(len(sums.rows), -1)
        assert sums.rows == pytest.approx(matrix.sum(1).tolist())
        assert sums.columns == pytest.approx(matrix.sum(0).tolist())
    for weight in spec.weights:
        change = weight.scale * factors[weight.b].float() @ factors[weight.a].float()
        wanted[weight.weight] = (wanted[weight.weight] + change).to(merged[weight.weight].dtype)
    torch.testing.assert_close(merged, wanted)
    return merged, merged_folder, factors, spec


def plain_model(checkpoint, **grid):
    module = gpt_model(transformers.AutoConfig.from_pretrained(checkpoint), **grid)
    layout = pydist.layout_of(module, model=pydist.read_model(checkpoint))
    pydist.load_checkpoint(checkpoint, layout, into=module)
    return module


def check_logits(place, checkpoint, lora, **grid):
    import peft

    module = adapted(plain_model(checkpoint, **grid), lora)
    _, folder, factors, spec = both_ways(place, module, checkpoint)
    mask = torch.ones(1, 1, 8, 8, dtype=torch.bool).triu(1)
    wanted = module(TOKENS, torch.arange(8)[None], mask).detach()

    def assert_same_logits(model):
        logits = model(TOKENS).logits
        torch.testing.assert_close(logits, wanted[..., : logits.shape[-1]], atol=1e-4, rtol=1e-4)

    base = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    with pytest.raises(AssertionError):
        assert_same_logits(base)
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(folder))
    if "moe" not in base.config.model_type:
        with_peft = peft.get_peft_model(base, peft.LoraConfig(**json.loads(spec.config_json)))
        assert peft.get_peft_model_state_dict(with_peft).keys() == factors.keys()
        peft.set_peft_model_state_dict(with_peft, factors)
        assert_same_logits(with_peft)


def check_grouped_experts(place, checkpoint, lora, **grid):
    from megatron.bridge import AutoBridge

    auto = AutoBridge.from_hf_pretrained(str(checkpoint))
    module = against_bridge.built(auto, **grid)
    auto.load_hf_weights([module])
    merged, *_ = both_ways(place, adapted(module, lora), checkpoint)
    # Under expert tensor parallelism, Bridge's export mixes up the rows of the gate and of up.
    if "tp" not in grid:
        exported = dict(auto.export_hf_weights([module], True, False))
        torch.testing.assert_close(merged, exported, atol=0.01, rtol=0.02)

    path = "decoder.layers.0.mlp.experts.linear_fc1"
    wrapper = module.get_submodule(path)
    plain = bridge_lora.merged(module, 1 << 20).get_submodule(path)
    width = plain.weight0.shape[1]
    inputs = torch.eye(width, dtype=plain.weight0.dtype).repeat(plain.num_gemms, 1)
    changes = wrapper.adapter(inputs, [width] * plain.num_gemms).split(width)
    for expert, change in enumerate(changes):
        old, new = (getattr(layer, f"weight{expert}") for layer in (wrapper.to_wrap, plain))
        torch.testing.assert_close(new.data, old + change.T, atol=0.01, rtol=0.02)


def check_refusals(place, checkpoint):
    from megatron.bridge.peft.dora import DoRA
    from megatron.bridge.peft.lora import LoRA

    model = pydist.read_model(checkpoint)
    module = plain_model(checkpoint, tp=2)
    with pytest.raises(pydist.PydistError, match="this Megatron model has none"):
        published(place, module, model, "adapter")

    lora = LoRA(dim=4)
    adapted(module, lora)
    with pydist.Publisher(place / "run", module, model=model, lora="adapter") as publisher:
        with lora.disable_adapter([module]), pytest.raises(pydist.PydistError, match="disabled"):
            publisher.publish(1)
        module.decoder.final_layernorm.weight.requires_grad_()
        with pytest.raises(pydist.PydistError, match="final_layernorm.weight is trained"):
            publisher.publish(1)

    with pytest.raises(pydist.PydistError, match="save this run with Bridge's own"):
        pydist.save_state(place / "state", {"model": module}, model=model)

    module = plain_model(checkpoint, tp=1)
    DoRA(dim=4)([module])
    with pytest.raises(pydist.PydistError, match="DoRALinear, and of Megatron-Bridge's adapters"):
        published(place, module, model, "merge")


def check(rank, root):
    bridge_cpu.install()
    on_the_cpu()
    tiny.quiet()
    from megatron.bridge.peft.canonical_lora import CanonicalLoRA
    from megatron.bridge.peft.lora import LoRA

    dense, moe, grouped = root / "dense", root / "moe", root / "grouped"
    if rank == 0:
        options = {"dtype": torch.float32, "vocab_size": 256}
        tiny.write_checkpoint("Qwen3ForCausalLM", dense, **options)
        tiny.write_checkpoint("Qwen3MoeForCausalLM", grouped, **options)
        sizes = {"num_key_value_heads": 2, "num_attention_heads": 4, "vocab_size": 52}
        transformers_model(config("qwen2_moe", **sizes)).save_pretrained(moe)
    dist.barrier()
    places = (root / str(number) for number in range(99))

    some = ["linear_q", "linear_v", "linear_fc1_up", "*.layers.1.*.linear_fc2"]
    check_logits(next(places), dense, LoRA(dim=4, alpha=6), tp=2)
    check_logits(next(places), dense, CanonicalLoRA(some, dim=6, alpha=4), tp=2)
    everything = ["linear_qkv", "linear_proj", "linear_fc1", "*shared*fc2", "router"]
    check_logits(next(places), moe, LoRA(everything, dim=4, normalize_moe_lora=True), tp=2)
    check_logits(next(places), moe, LoRA(["linear_fc2"], dim=4), tp=1)
    with pytest.raises(pydist.PydistError, match="set expert_tensor_parallel_size=1"):
        check_logits(next(places), moe, LoRA(["linear_fc2"], dim=4), tp=2)

    # The first stage has no adapter.
    module = adapted(
        plain_model(dense, tp=1, pp=2), LoRA(["linear_qkv" if rank else "absent"], dim=4)
    )
    assert len(both_ways(next(places), module, dense)[-1].weights) == 2 * 3

    for is_shared in (True, False):
        lora = LoRA(dim=4, alpha=8, share_expert_adapters=is_shared)
        check_grouped_experts(next(places), grouped, lora, ep=2)
    lora = LoRA(["linear_qkv", "linear_fc1"], dim=4, share_expert_adapters=False)
    check_grouped_experts(next(places), grouped, lora, tp=2)
    check_refusals(next(places), dense)


def test_lora_is_merged_or_sent_as_peft_would_have_it(tmp_path):
    ranks.run(2, check, tmp_path, seconds=500)
