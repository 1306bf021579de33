"""A LoRA by itself has the tensors that peft stores, and a description that gives peft's model."""

import json
import re
import warnings

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import pydist
from pydist.checkpoint.formats.adapters import adapter_files, adapter_in
from pydist.core.models.names import SkipPatterns
from pydist.integrations.peft.adapter import PeftAdapterReader
from pydist.integrations.peft.merging import with_adapters_merged
from pydist.shell.collective import collective
from pydist.weights.base_sums import sums_of_base
from pydist.weights.sharded_model import ShardedModel
from tests import ranks

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
SERVABLE = ["rslora", "patterns", "ends", "tied-ends", "conv1d", "experts", "transposed-experts"]
BEYOND = {
    "dora": "variant of LoRA",
    "saved-head": "also trains .*norm",
    "biases": "also trains",
    "tokens": "also trains",
    "pissa": "pissa.* has changed its base",
}


def adapted(case):
    from tests.architectures import against_peft

    return against_peft.adapted(f"LORA/{case}")


def read(model, skip=()):
    return PeftAdapterReader(model, SkipPatterns(skip)).read()


def folded(model):
    with collective(None, "test") as channel:
        return ShardedModel(channel, model, lora="adapter", folds_scales=True)


@pytest.mark.parametrize("case", [*SERVABLE, "dora", "saved-head", "tokens", "pissa"])
def test_it_is_what_peft_stores(case, tmp_path):
    model = adapted(case)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    adapter = read(model)
    stored = load_file(tmp_path / "adapter_model.safetensors")
    torch.testing.assert_close(dict(adapter), stored, rtol=0, atol=0)

    config = json.loads((tmp_path / "adapter_config.json").read_text())
    ours = json.loads(adapter.spec.config_json)
    assert ours.keys() == config.keys()
    assert all(ours[key] == config[key] for key in ("r", "lora_alpha", "inference_mode"))
    assert adapter_in(adapter_files(adapter.spec)) == adapter.spec


@pytest.mark.parametrize("case", SERVABLE)
def test_the_description_and_the_folded_factors_give_the_merged_model(case):
    model = adapted(case)
    sharded = folded(model)
    merged = with_adapters_merged(model).state_dict()
    with model.disable_adapter():
        base = with_adapters_merged(model).state_dict()
        assert not any(sharded.bind().found[weight.b].any() for weight in sharded.adapter.weights)
    tensors = sharded.bind().found

    assert sharded.adapter.beyond_lora is None
    changed = {name for name in base if not torch.equal(base[name], merged[name])}
    assert changed == {weight.weight for weight in sharded.adapter.weights}
    for weight in sharded.adapter.weights:
        a = tensors[weight.a].unflatten(0, (weight.experts, weight.rank))
        b = tensors[weight.b].unflatten(1, (weight.rank, weight.experts))
        change = torch.einsum("ore,eri->eio" if weight.is_transposed else "ore,eri->eoi", b, a)
        wanted = merged[weight.weight]
        torch.testing.assert_close(base[weight.weight] + change.reshape(wanted.shape), wanted)


@pytest.mark.parametrize(("case", "reason"), BEYOND.items())
def test_what_is_more_than_lora_is_named(case, reason):
    assert re.search(reason, read(adapted(case)).spec.beyond_lora)


def test_wrappers_and_transformers_own_way_change_no_name():
    import peft

    wanted = read(adapted("rslora"))
    model = adapted("rslora")
    layers = model.base_model.model.model.layers
    layers[0] = checkpoint_wrapper(layers[0])
    layers[1] = torch.compile(layers[1])
    wrapped = read(torch.compile(model))
    assert list(wrapped) == list(wanted)
    assert wrapped.spec.weights == wanted.spec.weights

    plain = adapted("rslora").unload()
    vars(plain).pop("peft_config", None)
    plain.add_adapter(peft.LoraConfig(target_modules=["q_proj"]), "policy")
    added = read(plain)
    assert set(added) == {name for name in wanted if "q_proj" in name}
    assert set(added) == {name for weight in added.spec.weights for name in (weight.a, weight.b)}


def test_a_model_that_is_not_its_base_plus_the_adapter_is_refused():
    import peft

    with pytest.raises(pydist.PydistError, match="Linear has none"):
        read(torch.nn.Linear(2, 2))

    model = adapted("patterns")
    reader = PeftAdapterReader(model, SkipPatterns())
    model.get_output_embeddings().weight.requires_grad_()
    with pytest.raises(pydist.PydistError, match="lm_head.weight is trained.*lora='merge'"):
        reader.read()
    assert list(read(model, skip="*.lm_head.*")) == list(reader.keys)
    model.get_output_embeddings().weight.requires_grad_(False)

    model.add_adapter("other", peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(pydist.PydistError, match="gained or lost adapters"):
        reader.read()
    reader = PeftAdapterReader(model, SkipPatterns("*.other.*"))
    model.base_model.set_adapter(["default", "other"])
    with pytest.raises(pydist.PydistError, match="was 'default'.* is now default, other"):
        reader.read()
    with pytest.raises(pydist.PydistError, match="one active adapter, and the model has 2"):
        read(model)


@ranks.on_ranks(2)
def test_an_adapter_is_published_from_its_shards(rank, tmp_path):
    warnings.simplefilter("ignore")
    whole = adapted("patterns")
    model = adapted("patterns")
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    with pydist.Publisher(tmp_path / "run", model, lora="adapter") as publisher:
        publisher.publish(1)
        for each in (model, whole):
            with torch.no_grad():
                next(x for x in each.parameters() if x.requires_grad).add_(1)
        model(torch.arange(4)[None])  # FSDP2's root now shows gathered copies.
        assert not publisher.publish(2).is_anchor
        with model.disable_adapter(), pytest.raises(pydist.PydistError, match="been disabled"):
            publisher.publish(3)

    wanted = {name: tensor.detach() for name, tensor in read(whole).items()}
    loaded = {name: torch.zeros_like(tensor) for name, tensor in wanted.items()}
    pydist.load_checkpoint(tmp_path / "run", pydist.layout_of(loaded), into=loaded)
    torch.testing.assert_close(loaded, wanted, rtol=0, atol=0)


@ranks.on_ranks(3)
def test_shards_are_merged_and_folded_as_the_whole_is(rank):
    warnings.simplefilter("ignore")
    whole = adapted("patterns")
    model = adapted("patterns")
    fully_shard(model, mesh=init_device_mesh("cpu", (3,)))
    for lora in ("merge", "adapter"):
        with collective(None, "test") as channel:
            sharded = ShardedModel(channel, model, lora=lora, folds_scales=True)
            unsharded = ShardedModel(channel, whole, lora=lora, folds_scales=True)
        for _ in range(2):
            with torch.no_grad():
                for parameter in (*model.parameters(), *whole.parameters()):
                    parameter.mul_(2)
            wanted = unsharded.bind().found
            for name, shard in sharded.bind().found.items():
                assert shard.equal(wanted[name].chunk(3)[rank]), name


@ranks.on_ranks(3)
def test_the_sums_of_a_base_are_the_same_in_every_layout(rank):
    warnings.simplefilter("ignore")
    cpu = torch.device("cpu")
    models = [
        adapted("patterns"),
        fully_shard(adapted("patterns"), mesh=init_device_mesh("cpu", (3,))),
        FullyShardedDataParallel(adapted("patterns"), device_id=cpu, use_orig_params=True),
    ]
    found = []
    for model in models:
        with collective(None, "test") as channel:
            sharded = ShardedModel(channel, model, lora="adapter")
            sums = sums_of_base(channel, sharded, sharded.adapter.weights)
        found.append({each.name: torch.tensor(each.rows + each.columns) for each in sums})
    assert found[0]
    torch.testing.assert_close(found[1:], found[:1] * 2)
