"""Every published version reads back with the bits that it had, in any layout."""

import json
import os

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard

import pydist
from pydist import MegatronLayout, Publisher, PydistError, TorchLayout, VllmLayout, cli
from pydist.checkpoint.storage import local_copy
from pydist.checkpoint.storage.history import VersionHistory
from pydist.checkpoint.storage.lookup import open_storage
from pydist.core.dtypes import IN_SAFETENSORS
from tests import ranks
from tests.checkpoint.publishing.versions import MODEL, WHOLE, keys_in, publish, read, steps
from tests.delta import stepped
from tests.fp8 import quantized, realistic
from tests.models import (
    REFERENCE,
    assert_same,
    cast,
    expected,
    fitting_config,
    spec,
    transformers_model,
    weights,
)


def test_every_version_loads_in_any_layout(place):
    versions = steps(6)
    reports = publish(place, versions, first=10, anchor_every=4)
    assert [x.is_anchor for x in reports] == [True, False, False, False, True, False]
    assert [x.nbytes < MODEL.numel / 10 for x in reports] == [not x.is_anchor for x in reports]
    for number, values in enumerate(versions, 10):
        assert_same(read(place, number), values)
    for layout in (VllmLayout(model=MODEL, tp=4), MegatronLayout(model=MODEL, tp=2, pp=2)):
        for rank in layout.ranks:
            got = pydist.load_checkpoint(place, layout, rank=rank)
            assert_same(got, expected(versions[-1], layout, rank))
    assert_same(read(place, " 12"), versions[2])
    with pytest.raises(PydistError, match="no version 9; its oldest is 10, and its newest 15"):
        read(place, 9)
    with pytest.raises(PydistError, match="revision must be a whole number"):
        read(place, "main")


def publish_shards(rank, place, environment, layout, versions, first):
    os.environ.update(environment)
    live = expected(versions[0], layout, rank) if rank in layout.ranks else None
    reports = []
    with Publisher(place, live, layout=layout, dtype="bf16", staging_bytes=1 << 20) as publisher:
        assert publisher.version == (first - 1 if first else None)
        for number, values in enumerate(versions, first):
            if live:
                live |= expected(values, layout, rank)
            reports.append(publisher.publish(number))
        with pytest.raises(PydistError, match="disagree on the version"):
            publisher.publish(100 + rank)
    return [(x.is_anchor, x.nbytes) for x in reports]


def test_a_new_publisher_goes_on_in_another_layout(place):
    """The embedding is larger than a load and than a page."""
    model = spec("qwen3_moe", hidden_size=64, vocab_size=20_001)
    versions, keys = steps(4, model), {k: x for k, x in os.environ.items() if k[:4] == "AWS_"}
    before = TorchLayout(model=model, dp=2, fsdp=True, ranks=[1, 2])
    first = ranks.run(3, publish_shards, place, keys, before, versions[:2], 0)
    after = MegatronLayout(model=model, tp=2)
    second = ranks.run(2, publish_shards, place, keys, after, versions[2:], 2)
    assert (first, second) == ([first[0]] * 3, [second[0]] * 2)
    assert [is_anchor for is_anchor, _ in first[0] + second[0]] == [True, False, False, False]
    assert max(nbytes for _, nbytes in second[0]) < model.numel / 20
    for number, values in enumerate(versions):
        layout = TorchLayout(model=model, dp=3, fsdp=True, dtype="bfloat16")
        got = pydist.load_checkpoint(place, layout, rank=1, revision=number)
        assert_same(got, expected(cast(values, torch.bfloat16), layout, 1))


def finite(values):
    """A copy, with zero bytes in the place of each NaN and infinity."""
    wide = values.float() if values.itemsize == 1 else values
    rows = values.view(torch.uint8).view(len(values), -1)
    return (rows * wide.isfinite()[:, None]).flatten().view(values.dtype)


def test_every_dtype_and_every_finite_bit_pattern(tmp_path):
    random = torch.Generator().manual_seed(0)
    noise = torch.randint(256, (4096,), dtype=torch.uint8, generator=random)
    versions = []
    for _ in range(3):
        noise = noise ^ (torch.rand(4096, generator=random) < 0.01) * torch.tensor(128).byte()
        values = {x: finite(noise.view(getattr(torch, x))) for x in IN_SAFETENSORS if x != "bool"}
        versions.append(values | {"flags": noise > 99, "one": noise[7], "none": torch.ones(0, 3)})
    reports = publish(tmp_path, versions, layout=None)
    assert [x.is_anchor for x in reports] == [True, False, False]
    for number, values in enumerate(versions):
        assert_same(read(tmp_path, number), values)


def test_what_it_costs_when_nothing_or_everything_changes(tmp_path):
    old, new = weights(MODEL), weights(MODEL, 2)
    one = old | {"lm_head.weight": new["lm_head.weight"]}
    first, same, some, changed = publish(tmp_path, [old, old, one, new])
    assert (same.nbytes < 300, some.is_anchor, changed.is_anchor) == (True, False, True)
    assert changed.nbytes < 1.001 * first.nbytes
    assert first.nbytes + same.nbytes + some.nbytes + changed.nbytes == sum(
        path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()
    )
    assert_same(read(tmp_path, 2), one)


def publish_module(rank, place):
    import peft

    options = peft.LoraConfig(target_modules=["q_proj"], r=2, init_lora_weights=False)
    model = transformers_model(fitting_config("mixtral", tie_word_embeddings=True))
    model = fully_shard(
        peft.get_peft_model(model, options), mesh=torch.distributed.init_device_mesh("cpu", (2,))
    )
    with Publisher(place, model) as publisher:
        publisher.publish(0)
        for name, parameter in model.named_parameters():
            parameter.data.mul_(1 + ("lora_B" in name))
        assert not publisher.publish(1).is_anchor


def test_an_anchor_opens_in_transformers_and_any_version_converts(tmp_path):
    ranks.run(2, publish_module, tmp_path / "run")
    (anchor,) = (tmp_path / "run").glob("*-v0-*")
    old = transformers.AutoModelForCausalLM.from_pretrained(anchor).state_dict()
    base = transformers_model(fitting_config("mixtral", tie_word_embeddings=True)).state_dict()
    for revision in (0, 1):
        out = tmp_path / str(revision)
        assert cli.main(["convert", str(tmp_path / "run"), str(out), f"--revision={revision}"]) == 0
        assert (out / "generation_config.json").exists()
        new = transformers.AutoModelForCausalLM.from_pretrained(out).state_dict()
        for name, tensor in new.items():
            assert old[name].equal(base[name]) == ("q_proj" not in name)
            torch.testing.assert_close(tensor, old[name] + revision * (old[name] - base[name]))


def test_converting_streams_and_quantises(place, tmp_path):
    model = spec(hidden_size=256, intermediate_size=2560, head_dim=64, dtype="bfloat16")
    versions = [old := realistic(model), stepped(old, 0)]
    publish(place, versions, layout=TorchLayout(model=model))
    assert cli.main(["convert", place, str(tmp_path / "fp8"), "--fp8"]) == 0
    found = {
        n: x for f in (tmp_path / "fp8").glob("*.safetensors") for n, x in load_file(f).items()
    }
    coded = TorchLayout(model=model).quantized(scheme := pydist.BlockFp8())
    assert_same(found, wanted := quantized(versions[1], coded.model, scheme))
    assert_same(pydist.load_checkpoint(place, coded), wanted)
    publish(tmp_path / "codes", [wanted], layout=coded)
    assert_same(pydist.load_checkpoint(tmp_path / "codes", coded), wanted)


def test_a_reader_that_keeps_up_never_reads_an_anchor(tmp_path, monkeypatch):
    versions, keys = steps(5), []
    publish(tmp_path, versions, anchor_every=2)
    history = VersionHistory(store := open_storage(tmp_path))

    def fill(reads, real=store.fill):
        keys.extend(read.key for read in reads)
        real(reads)

    monkeypatch.setattr(store, "fill", fill)
    held = local_copy.HostModel(history, history[0].anchor.headers)
    for number in (0, 3, 4, 1):
        keys.clear()
        held.bring(held.headers, history[number])
        assert_same({name: held.tensor(name) for name in held.headers}, versions[number])
        assert any("safetensors" in key for key in keys) == (number < 2)


def test_pruning_spares_kept_versions_and_their_readers(place):
    versions = steps(8)
    publish(place, versions[:7], anchor_every=3, keep=2)
    assert_same(read(place, 0), versions[0])
    publish(place, versions[7:], first=7, anchor_every=3, keep=3, grace=0)
    folders = {key.partition("/")[0] for key in keys_in(open_storage(place))} - {"manifests"}
    assert [name.split("-")[1] for name in sorted(folders)] == [f"v{x}" for x in range(3, 8)]
    for number in range(3, 8):
        assert_same(read(place, number), versions[number])
    with pytest.raises(PydistError, match="no version 2; its oldest is 3"):
        read(place, 2)


def test_a_new_config_makes_an_anchor(tmp_path):
    publish(tmp_path, steps(1))
    other = MODEL.model_copy(update={"config_json": MODEL.config_json.replace("{", '{"a": 1,', 1)})
    assert publish(tmp_path, steps(1), 1, TorchLayout(model=other))[0].is_anchor
    assert json.loads(pydist.read_model(tmp_path).config_json)["a"] == 1


def test_bad_uses_are_refused(tmp_path):
    place, live = tmp_path / "run", weights(MODEL)
    for options in ({"anchor_every": 0}, {"keep": 0}, {"dtype": "int8"}, {"staging_bytes": 0}):
        with pytest.raises(PydistError, match=f"{next(iter(options))} must be"):
            Publisher(place, live, **options)
    with Publisher(place, live, layout=WHOLE) as publisher:
        publisher.publish(5)
        for version, message in [(5, "has version 5 already"), ("6", "whole"), (-1, "at least 0")]:
            with pytest.raises(PydistError, match=message):
                publisher.publish(version)
    with pytest.raises(PydistError, match="is closed"):
        publisher.publish(6)
    with pytest.raises(PydistError, match="differs in lm_head.*'bfloat16'.* there, .*'float16'"):
        Publisher(place, live, layout=WHOLE, dtype="float16")
    with pytest.raises(PydistError, match="has published versions; save to another"):
        pydist.save_checkpoint(place, WHOLE, live)
    pydist.save_checkpoint(tmp_path / "plain", WHOLE, live)
    for bad, message in [
        (tmp_path / "plain", "holds a checkpoint"),
        ("", "place is empty"),
        ("memory:///", "no reader could see"),
    ]:
        with pytest.raises(PydistError, match=message):
            Publisher(bad, live)
    assert_same(read(f"FILE://{place}/"), live)


def test_format_1_opens_whole():
    place = REFERENCE / "published" / "1"
    for number, values in enumerate(steps(4, spec(num_hidden_layers=1, dtype="bfloat16"))):
        assert_same(read(place, number), values)
