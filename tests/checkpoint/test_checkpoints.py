import errno
import itertools
import json
import os
import resource
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

import pydist
from pydist import (
    MegatronLayout,
    ModelSpec,
    PydistError,
    RankError,
    TorchLayout,
    VllmLayout,
    load_checkpoint,
    read_model,
    save_checkpoint,
)
from tests import ranks
from tests.checkpoint.helpers import (
    EMBEDDING,
    HEAD,
    INDEX,
    NEW,
    OLD,
    SHARD,
    die_while_saving,
    from_pretrained,
    load_whole,
    save_new,
    stored,
)
from tests.models import (
    assert_same,
    cast,
    config,
    expected,
    spec,
    spoiled,
    transformers_model,
    weights,
    write_folder,
)
from tests.ranks import on_ranks


def test_files_that_spell_a_name_differently(tmp_path):
    module, gamma = torch.nn.LayerNorm(3, bias=False), torch.tensor([2.0, 3.0, 5.0])
    write_folder(tmp_path, None, {"gamma": gamma})
    with pytest.raises(PydistError, match="lacks weight; it has gamma"):
        load_checkpoint(tmp_path, pydist.layout_of(module), into=module)
    named = {"gamma": module.weight}
    load_checkpoint(tmp_path, pydist.layout_of(named), into=named)
    assert module.weight.equal(gamma)


@pytest.mark.parametrize("files", [1, 3])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_ordinary_folders(tmp_path, files, encoding):
    full, layout = weights(spec()), VllmLayout(model=spec(), tp=2, pp=2)
    write_folder(tmp_path, None, full, files)
    (tmp_path / "config.json").write_text(json.dumps(config()), encoding)
    assert read_model(tmp_path) == spec()
    into = spoiled(pydist.allocate(layout, 3))
    assert load_checkpoint(tmp_path, layout, rank=3, into=into) is into
    assert_same(into, expected(full, layout, 3))


def test_gpt2_as_it_is_on_the_hub(tmp_path):
    full = weights(spec("gpt2"))
    bare = {name.removeprefix("transformer."): tensor for name, tensor in full.items()}
    write_folder(tmp_path, config("gpt2"), bare | {"h.0.attn.bias": torch.ones(1, 1, 10, 10)})
    assert_same(load_whole(tmp_path), full | {HEAD: full["transformer.wte.weight"]})


def test_experts_that_are_stored_fused(tmp_path):
    state = transformers_model(config("mixtral")).state_dict()
    assert_same(load_whole(write_folder(tmp_path, config("mixtral"), state)), state)


def test_headers_decide_dtypes_and_describe_unknown_models(tmp_path):
    router = "model.layers.0.block_sparse_moe.gate.weight"
    full = {n: t if n == router else t.bfloat16() for n, t in weights(spec("mixtral")).items()}
    for values in (config("mixtral", dtype="float16"), {"model_type": "unheard-of"}, None):
        folder = write_folder(tmp_path / str(len(values or "")), values, full)
        model = read_model(folder)
        assert (model.dtype, dict(model.dtypes)) == ("bfloat16", {router: "float32"})
        save_checkpoint(folder / "again", TorchLayout(model=model), load_whole(folder))
        assert_same(stored(folder / "again"), full)
        assert (folder / "again" / "config.json").exists() == bool(values)


def test_tied_files(tmp_path):
    values = config(tie_word_embeddings=True)
    full = weights(ModelSpec.from_hf_config(values))
    only_head = {HEAD if name == EMBEDDING else name: tensor for name, tensor in full.items()}
    for tensors in (full, only_head, full | {HEAD: full[EMBEDDING].clone()}):
        loaded = load_whole(write_folder(tmp_path, values, tensors))
        assert loaded[HEAD] is loaded[EMBEDDING]
        last_stage = load_checkpoint(
            tmp_path, TorchLayout(model=read_model(tmp_path), pp=2), rank=1
        )
        assert last_stage[HEAD].equal(full[EMBEDDING])
    with pytest.raises(PydistError, match="differs from the tensor that it is tied to"):
        load_whole(write_folder(tmp_path, values, full | {HEAD: -full[EMBEDDING]}))


def test_an_actors_trunk_into_a_critic(tmp_path, capsys):
    full = weights(spec())
    write_folder(tmp_path, config(), full | {"v_head.weight": torch.ones(2)})
    assert read_model(tmp_path).shapes == spec().shapes
    layout = TorchLayout(model=spec(architectures=["LlamaForSequenceClassification"]))
    with pytest.raises(PydistError, match="lacks score.weight"):
        load_checkpoint(tmp_path, layout)
    del full[HEAD]
    assert_same(load_checkpoint(tmp_path, layout, only="model.*", progress=True), full)
    assert "load: 100%" in capsys.readouterr().err


def edit_index(folder, **changes):
    index = json.loads((folder / INDEX).read_text())
    (folder / INDEX).write_text(json.dumps({"weight_map": index["weight_map"] | changes}))


def only_pickles(folder):
    for path in folder.glob("model*"):
        path.unlink()
    torch.save({}, folder / "pytorch_model.bin")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: os.truncate(f / SHARD, 5000), f"{SHARD} is truncated"),
        (lambda f: (f / SHARD).write_bytes(b""), f"{SHARD} is truncated"),
        (
            lambda f: (f / SHARD).write_bytes((2**40).to_bytes(8, "little") + b"{}"),
            f"{SHARD}.*too large",
        ),
        (
            lambda f: (f / SHARD).write_text("version https://git-lfs.github.com/spec/v1\n"),
            f"{SHARD} is a Git LFS pointer",
        ),
        (lambda f: (f / SHARD).unlink(), f"{SHARD} is missing"),
        (
            lambda f: edit_index(f, x="../other.safetensors"),
            "'../other.safetensors', which is outside",
        ),
        (lambda f: edit_index(f, x=str(f / SHARD)), "outside its folder"),
        (lambda f: edit_index(f, x=SHARD), f"puts x in {SHARD}, which does not hold it"),
        (lambda f: (f / INDEX).write_text("{"), f"{INDEX} is not valid JSON"),
        (lambda f: (f / INDEX).unlink(), f"but no {INDEX}"),
        (lambda f: [(f / n).unlink() for n in (INDEX, SHARD)], f"but no {INDEX}"),
        (only_pickles, "pytorch_model.bin but no safetensors file"),
        (
            lambda f: (f / "config.json").write_text(json.dumps(config(num_hidden_layers=3))),
            "lack.* model.layers.2",
        ),
        (
            lambda f: (f / "config.json").write_text(json.dumps(config(vocab_size=9))),
            r"has shape \(50, 20\)",
        ),
        (
            lambda f: (f / "config.json").write_text('{"quantization_config": {"bits": 4}}'),
            "quantised",
        ),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_broken_folders(tmp_path, damage, message):
    damage(write_folder(tmp_path, config(), weights(spec()), files=2))
    with pytest.raises(PydistError, match=message):
        load_whole(tmp_path)


def test_a_hub_name_needs_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(PydistError, match="`hub` extra"):
        read_model("someone/model")


@pytest.mark.slow
@on_ranks(4)
def test_saving_from_any_layout(rank, tmp_path):
    model = ModelSpec.from_hf_config(
        config(hidden_size=16, vocab_size=10, tie_word_embeddings=True)
    )
    for first, layout in enumerate(
        [
            TorchLayout(model=model, pp=2, ranks=[2, 1]),
            MegatronLayout(model=model, tp=2, pp=2, padded_vocab=12),
            VllmLayout(model=model, tp=4, dtype="float64"),
        ]
    ):
        full = weights(model, first + 1)
        shard = pydist.shard_state_dict(full, layout, rank) if rank in layout.ranks else None
        for tensor in (shard or {}).values():
            tensor[tensor == 0] = -7  # Junk in the padding.
        save_checkpoint(tmp_path, layout, shard, max_file_bytes=3000)
        wanted = cast(full, getattr(torch, layout.dtype or "float32"))
        assert_same(stored(tmp_path), wanted)
        assert_same(from_pretrained(tmp_path), wanted | {HEAD: wanted[EMBEDDING]})
        assert json.loads((tmp_path / "config.json").read_text())["dtype"] == (
            layout.dtype or "float32"
        )
        for path in tmp_path.glob("*.safetensors"):
            sizes = [tensor.nbytes for tensor in load_file(path).values()]
            assert len(sizes) == 1 or sum(sizes) <= 3000
        padded = load_checkpoint(tmp_path, MegatronLayout(model=model, padded_vocab=16))
        assert padded["embedding.word_embeddings.weight"].equal(
            torch.cat([full[EMBEDDING], torch.zeros(6, 16)])
        )
        pydist.barrier()


def test_saving_over_the_source(tmp_path, capsys):
    full = weights(spec())
    write_folder(tmp_path, config(), full)
    (tmp_path / "tokenizer.json").write_text("{}")
    for step in range(1, 4):
        loaded = load_whole(tmp_path)
        loaded[HEAD].copy_(loaded[HEAD].roll(1))
        save_checkpoint(tmp_path, TorchLayout(model=spec()), loaded, progress=True)
        for tensors in (loaded, stored(tmp_path)):
            assert_same(tensors, full | {HEAD: full[HEAD].roll(step)})
        assert len(os.listdir(tmp_path)) == 4
    assert (tmp_path / "tokenizer.json").exists()
    assert "save: 100%" in capsys.readouterr().err


def test_a_transformers_module_of_no_known_family_saves_with_its_config(tmp_path):
    module = transformers_model(config("gemma", tie_word_embeddings=True))
    save_checkpoint(tmp_path, pydist.layout_of(module), module)
    assert_same(from_pretrained(tmp_path), module.state_dict())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:this save deletes")
@pytest.mark.parametrize("old_files", [1, 3])
def test_a_save_killed_at_any_point_leaves_one_whole_checkpoint(tmp_path, old_files):
    old, new = weights(ModelSpec.from_hf_config(OLD)), weights(ModelSpec.from_hf_config(NEW), 9)
    is_new = []
    for survive in itertools.count():
        folder = write_folder(tmp_path / str(survive), OLD, old, old_files)
        (outcome,) = ranks.run(1, die_while_saving, folder, survive, group=None, may_die=True)
        is_new.append(len(read_model(folder).shapes) == len(new))
        for tensors in (load_whole(folder), from_pretrained(folder)):
            assert_same(tensors, new if is_new[-1] else old)
        save_new(folder)
        assert_same(stored(folder), new)
        assert len(os.listdir(folder)) == 5
        if outcome != ranks.DIED:
            break
    assert is_new == sorted(is_new)
    assert min(is_new.count(False), is_new.count(True)) > 3


@pytest.mark.slow
@on_ranks(2)
def test_a_failed_save_raises_everywhere_and_changes_nothing(rank, tmp_path):
    layout = TorchLayout(model=spec(), tp=2)
    shard = pydist.shard_state_dict(weights(spec()), layout, rank)
    save_checkpoint(tmp_path, layout, shard)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def fails(message, folder, tensors):
        with pytest.raises((PydistError, RankError, OSError), match=message):
            save_checkpoint(folder, layout, tensors, max_file_bytes=9000)
        pydist.barrier()
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
        pydist.barrier()

    fails(f"lacks {HEAD}", tmp_path, {n: t + 1 for n, t in shard.items() if n != HEAD or rank == 0})
    fails(
        "value_head, which would be lost",
        tmp_path,
        shard | {"value_head": torch.nn.Parameter(torch.ones(1))},
    )
    fails("is a file", tmp_path / INDEX, shard)
    fails("shared folder", tmp_path / f"node{rank}", shard)
    if rank == 1:  # As on a full disk, a write stops part-way.
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))
    with pytest.warns(RuntimeWarning, match="slower route"):
        fails(os.strerror(errno.EFBIG), tmp_path, shard)
