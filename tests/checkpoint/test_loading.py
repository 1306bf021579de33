"""Files that are not in a model's own form, and folders as they really are."""

import json
import math
import os
import resource
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import pydist
from pydist import ModelSpec, PydistError, TorchLayout, layout_of, load_checkpoint, read_model
from pydist.checkpoint.formats.checkpoint import file_header
from pydist.checkpoint.formats.stored import StoredTensor
from pydist.nn import materialize_buffers, materialize_meta
from tests import ranks
from tests.checkpoint.helpers import HEAD, INDEX, SHARD, blank, load_whole
from tests.models import (
    assert_same,
    fitting_config,
    spoiled,
    transformers_model,
    weights,
    write_folder,
)
from tests.models import fitting_config as config
from tests.models import fitting_spec as spec
from tests.ranks import on_ranks


def test_a_language_models_files_into_its_backbone(tmp_path):
    transformers_model(config("qwen3_moe")).save_pretrained(tmp_path)
    module = blank(config("qwen3_moe"), "AutoModel")
    layout, wanted = (
        layout_of(module),
        transformers.AutoModel.from_pretrained(tmp_path).state_dict(),
    )
    load_checkpoint(tmp_path, layout, into=module)
    assert_same(module.state_dict(), wanted)
    assert_same(load_checkpoint(tmp_path, layout), wanted)
    experts = load_checkpoint(tmp_path, layout, only="layers.1.mlp.experts.down_proj")
    assert_same(experts, {name: wanted[name] for name in ["layers.1.mlp.experts.down_proj"]})
    with pytest.raises(PydistError, match="selects a part of layers.0.mlp.experts.gate_up_proj"):
        load_checkpoint(tmp_path, layout, only="layers.0.mlp.experts.1.up_proj.weight")


@on_ranks(3)
def test_renamed_files_into_shards(rank, tmp_path):
    values = config("bert", hidden_size=16, max_position_embeddings=5)
    wanted = transformers_model(values, "AutoModelForMaskedLM").state_dict()
    if rank == 0:
        old = {n.replace("Norm.weight", "Norm.gamma"): t.clone() for n, t in wanted.items()}
        write_folder(tmp_path, values, old)
    pydist.barrier()
    fully_shard(module := blank(values, "AutoModelForMaskedLM"))
    layout = layout_of(module)
    with pytest.raises(PydistError, match="is a DTensor whose placements"):
        load_checkpoint(tmp_path, layout, into=module, rank=(rank + 1) % 3)
    load_checkpoint(tmp_path, layout, into=module)
    assert_same({name: t.full_tensor() for name, t in module.state_dict().items()}, wanted)


def test_what_from_pretrained_would_make_up_or_refuse_is_refused(tmp_path):
    transformers_model(config("mixtral")).save_pretrained(tmp_path)
    for changes, kind, message in [
        ({}, "AutoModelForSequenceClassification", "lacks score.weight"),
        ({"intermediate_size": 40}, "AutoModelForCausalLM", r"has shape \(4, 16, 48\)"),
        ({"tie_word_embeddings": True}, "AutoModelForCausalLM", "differs from the tensor that"),
    ]:
        module = blank(config("mixtral", **changes), kind)
        with pytest.raises(PydistError, match=message):
            load_checkpoint(tmp_path, layout_of(module), into=module)
        assert all(tensor.isnan().all() for tensor in module.parameters())


def test_layers_that_the_model_lacks_are_refused(tmp_path):
    write_folder(tmp_path, config(num_hidden_layers=3), weights(spec(num_hidden_layers=3)))
    module = blank(config())
    for layout, into in ((layout_of(module), module), (pydist.VllmLayout(model=spec()), None)):
        with pytest.raises(PydistError, match="holds model.layers.2.input_layernorm.weight, "):
            load_checkpoint(tmp_path, layout, into=into)
        load_checkpoint(tmp_path, layout, into=into, skip="model.layers.2.*")
    assert not any(tensor.isnan().any() for tensor in module.parameters())


@pytest.mark.parametrize("family", ["gemma2", "olmo2"])
@pytest.mark.parametrize("has_transformers", [True, False])
def test_the_tie_of_a_model_with_no_table(tmp_path, monkeypatch, family, has_transformers):
    transformers_model(config(family, tie_word_embeddings=True)).save_pretrained(tmp_path)
    if not has_transformers:
        monkeypatch.setitem(sys.modules, "transformers", None)
    assert read_model(tmp_path).tied == {HEAD: "model.embed_tokens.weight"}


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma3_text"])
@pytest.mark.parametrize("emptied", [False, True])
def test_buffers_after_meta_init(family, emptied):
    values = config(family, num_hidden_layers=6)
    with torch.device("meta"):
        module = transformers_model(values)
    if emptied:
        spoiled(dict(module.to_empty(device="cpu").named_buffers()))
    wrapper, state = nn.ModuleList([materialize_meta(module)]), torch.get_rng_state()
    assert materialize_buffers(wrapper) is wrapper
    assert torch.get_rng_state().equal(state)
    assert_same(dict(module.named_buffers()), dict(transformers_model(values).named_buffers()))


def test_a_side_file_is_not_taken_for_the_model(tmp_path):
    save_file(weights(spec()), tmp_path / "ema.safetensors")
    torch.save({}, tmp_path / "pytorch_model.bin")
    with pytest.raises(PydistError, match="is pytorch_model.bin.* the path of ema.safetensors"):
        load_whole(tmp_path)
    assert_same(load_whole(tmp_path / "ema.safetensors"), weights(spec()))


def test_a_listed_shard_counts_whole(tmp_path):
    full = weights(spec())
    write_folder(tmp_path, None, full, files=2)
    homes = json.loads((tmp_path / INDEX).read_text())["weight_map"]
    del homes[HEAD]
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": homes}))
    assert_same(load_whole(tmp_path), full)
    save_file({n: t for n, t in full.items() if homes.get(n, SHARD) == SHARD}, tmp_path / SHARD)
    with pytest.raises(PydistError, match=f"{HEAD} is in both .*00001-of.* and .*{SHARD}"):
        load_whole(tmp_path)


@pytest.mark.parametrize(("spelt", "dtype"), [("half", "float16"), ("float", "float32")])
def test_a_configs_other_words_for_a_dtype(tmp_path, spelt, dtype):
    (tmp_path / "config.json").write_text(json.dumps(config(torch_dtype=spelt)))
    assert read_model(tmp_path).dtype == dtype


def test_a_lone_file_beside_macos_litter_and_another_models_config(tmp_path):
    tensors = {"adapter": torch.ones(2)}
    save_file(tensors, tmp_path / "x.safetensors")
    (tmp_path / "._x.safetensors").write_bytes(b"\0\5\26\7")
    assert_same(load_whole(tmp_path), tensors)
    (tmp_path / "config.json").write_text(json.dumps(config()))
    assert_same(load_whole(tmp_path / "x.safetensors"), tensors)


def test_a_share_of_a_file_that_is_larger_than_memory(tmp_path):
    rows = 2 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 22
    header = file_header({"w": StoredTensor("", 0, (rows, 1 << 22), "uint8")})
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(header)
        file.seek((rows << 22) - 1, os.SEEK_CUR)
        file.write(b"\7")
    layout = TorchLayout(model=read_model(tmp_path), dp=rows, fsdp=True)
    share = load_checkpoint(tmp_path, layout, rank=rows - 1)["w"]
    assert (share.shape, share.sum(), share[0, -1]) == ((1, 1 << 22), 7, 7)


@on_ranks(1, group=None)
def test_more_shards_than_open_files(rank, tmp_path):
    full = {f"t{index}": torch.tensor([index]) for index in range(300)}
    write_folder(tmp_path, None, full, files=300)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    assert_same(load_whole(tmp_path), full)


@on_ranks(1, group=None)
def test_file_errors_name_the_path_and_the_cause(rank, tmp_path):
    torch.save({}, tmp_path / "weights.bin")
    with pytest.raises(PydistError, match="weights.bin is a pickle"):
        read_model(tmp_path / "weights.bin")
    write_folder(tmp_path / "closed", config(), weights(spec())).chmod(0)
    if os.getuid() == 0:
        os.setuid(65534)
    with pytest.raises(PydistError, match="cannot read .*closed: Permission denied"):
        read_model(tmp_path / "closed")


HALVES = TorchLayout(
    model=ModelSpec.from_shapes({"weight": (2, 1)}, split_dims={"weight": 0}), tp=2
)


@on_ranks(3)
def test_the_rank_of_a_layout_from_a_subgroup(rank, tmp_path):
    if rank == 0:
        write_folder(tmp_path, None, {"weight": torch.tensor([[5.0], [6.0]])})
    group = dist.new_group([1, 2])
    pydist.barrier()
    if rank:
        fully_shard(module := nn.Linear(1, 2, False), mesh=DeviceMesh.from_group(group, "cpu"))
        assert load_checkpoint(tmp_path, layout_of(module, group=group))["weight"] == 4 + rank
        assert load_checkpoint(tmp_path, HALVES.with_ranks([1, 2]))["weight"] == 4 + rank
    with pytest.raises(PydistError, match="say which shard it holds with rank="):
        load_checkpoint(tmp_path, HALVES.with_ranks([2, 3]))


def load_while_connected(rank, folder, port, alone):
    if alone:
        for name in pydist.DistSetting().to_env():
            del os.environ[name]
    with pydist.connect("127.0.0.1", port, rank=1 - rank, world_size=2, timeout=60) as group:
        with pytest.raises(PydistError, match="with rank="):
            load_checkpoint(folder, HALVES)
        return load_checkpoint(folder, HALVES, rank=group.rank())["weight"].item()


@pytest.mark.parametrize("alone", [True, False])
def test_connected_processes_are_asked_for_their_rank(tmp_path, alone):
    write_folder(tmp_path, None, {"weight": torch.tensor([[5.0], [6.0]])})
    assert ranks.run(2, load_while_connected, tmp_path, ranks.free_port(), alone, group=None) == [
        6,
        5,
    ]


@pytest.mark.slow
def test_a_hub_name_is_read_from_its_headers(hub, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    wanted, commit = read_model(folder := hub(name)), folder.name
    script = f"import pydist; print(pydist.read_model({name!r}, revision={commit!r}).numel)"
    env = os.environ | {"HF_HUB_CACHE": str(tmp_path)}
    assert int(subprocess.check_output([sys.executable, "-c", script], env=env)) == wanted.numel
    assert math.fsum(path.stat().st_size for path in tmp_path.rglob("*")) < 1 << 20
    with pytest.raises(PydistError, match="the hub did not serve it"):
        read_model(name, revision="no-such-branch")
    with pytest.raises(PydistError, match="revision= is for hub names"):
        read_model(folder, revision="main")


@pytest.mark.slow
def test_a_tie_that_to_empty_has_lost_is_named_with_its_mend(tmp_path):
    (whole := transformers_model(fitting_config(tie_word_embeddings=True))).save_pretrained(
        tmp_path
    )
    with torch.device("meta"):
        module = type(whole)(whole.config)
    module.to_empty(device="cpu")
    with pytest.raises(pydist.PydistError, match="lacks lm_head.weight.*call its tie_weights"):
        pydist.load_checkpoint(tmp_path, pydist.layout_of(module), into=module)
    module.tie_weights()
    pydist.load_checkpoint(tmp_path, pydist.layout_of(module), into=module)
    assert_same(module.state_dict(), whole.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
def test_a_reward_model_whose_config_names_no_class(tmp_path, tied):
    values = fitting_config(tie_word_embeddings=tied)
    module = transformers_model(values | {"num_labels": 1}, "AutoModelForSequenceClassification")
    write_folder(tmp_path, values, dict(module.state_dict()))
    layout = pydist.TorchLayout(model=pydist.read_model(tmp_path))
    assert_same(pydist.load_checkpoint(tmp_path, layout), module.state_dict())
    with pytest.raises(pydist.PydistError, match="reward model.*architectures"):
        pydist.layout_of(module, model=pydist.ModelSpec.from_hf_config(values))
