"""A load gives one whole, undamaged save, or writes nothing."""

import itertools
import json
import math
import os
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import pydist
from pydist import PydistError, RankError, load_state, save_state
from pydist.checkpoint.converting import convert
from pydist.checkpoint.formats.training_state import DIGEST_BLOCK_BYTES
from pydist.checkpoint.readers import digests, mapping
from pydist.checkpoint.readers.dispatch import read_checkpoint
from pydist.checkpoint.state import saved
from tests import ranks
from tests.checkpoint.state.small_runs import assert_is, trained


def wide(seed, *, is_sharded=False):
    """Its weight fills several loads, which end in the middle of blocks."""
    torch.manual_seed(seed)
    model = nn.Linear(1100, 1000, bias=False)
    if is_sharded:
        fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters())
    model.weight.grad = model.weight.detach().clone()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def moment_file(folder, key="exp_avg"):
    (file,) = folder.glob(f"training-state-*/*.{key}/*.safetensors")
    return file


def flipped(data, at, bit=0):
    at %= len(data)
    return data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]


def swapped(data, size):
    return data[:size] + data[2 * size : 3 * size] + data[size : 2 * size] + data[3 * size :]


def test_damage_to_tensors_is_refused_before_any_write(tmp_path):
    save_state(tmp_path / "run", wide(0))
    save_state(tmp_path / "other", wide(1))
    live, untouched = wide(2), wide(2)
    moment = moment_file(tmp_path / "run")
    for file in (moment, *(tmp_path / "run").glob("*.safetensors")):
        whole = file.read_bytes()
        for damaged in (
            whole[: 2 << 20] + bytes(4096) + whole[(2 << 20) + 4096 :],
            flipped(whole, -1),
            whole.replace(b"F32", b"I32", 1),
            swapped(whole, 4096),
            swapped(whole, DIGEST_BLOCK_BYTES),
            moment_file(tmp_path / "run", "exp_avg_sq").read_bytes(),
            moment_file(tmp_path / "other").read_bytes(),
        ):
            file.write_bytes(damaged)
            with pytest.raises(PydistError, match=f"{file} is damaged"):
                load_state(tmp_path / "run", live)
            assert_is(live, untouched)
        file.write_bytes(whole)
    load_state(tmp_path / "run", live)
    assert_is(live, wide(0))


def test_a_check_is_spared_only_for_a_while_and_only_if_the_file_is_untouched(
    tmp_path, monkeypatch
):
    def blocks_digested_by_a_load():
        with mock.patch.object(digests, "_digest_blocks", wraps=digests._digest_blocks) as spy:
            load_state(tmp_path, trained(0))
        return sum(len(call.args[1]) for call in spy.call_args_list)

    save_state(tmp_path, trained(1))
    monkeypatch.setattr(digests, "_CLOCK_TICK_SECONDS", math.inf)
    assert [blocks_digested_by_a_load() for _ in range(2)] == [3, 3]
    monkeypatch.setattr(digests, "_CLOCK_TICK_SECONDS", -math.inf)
    assert [blocks_digested_by_a_load() for _ in range(2)] == [3, 0]
    with mock.patch.object(digests, "_TRUSTED_SECONDS", -1):
        assert blocks_digested_by_a_load() == 3

    file = moment_file(tmp_path)
    load_state(tmp_path, trained(0))
    before = file.stat()
    while file.stat().st_ctime_ns == before.st_ctime_ns:
        os.utime(file)
    file.write_bytes(flipped(file.read_bytes(), -1))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(PydistError, match="is damaged"):
        load_state(tmp_path, trained(0))


def test_no_flipped_bit_of_the_listing_passes(tmp_path):
    save_state(tmp_path, trained(1))
    (listing,) = tmp_path.glob("training-state-*/state.json")
    whole = listing.read_bytes()
    for at in range(len(whole)):
        listing.write_bytes(flipped(whole, at, at % 8))
        with pytest.raises(PydistError, match="state.json"):
            saved.state_in(read_checkpoint(tmp_path, wants_state=True))


def test_a_flipped_bit_in_any_file_is_refused_or_changes_nothing(tmp_path):
    save_state(tmp_path, state := trained(2))
    files = [path for path in sorted(tmp_path.rglob("*")) if path.is_file()]
    for file, place in itertools.product(files, (0.2, 0.6, 0.9)):
        whole = file.read_bytes()
        file.write_bytes(flipped(whole, int(place * len(whole))))
        live = trained(1, 5)
        try:
            load_state(tmp_path, live)
        except PydistError:
            assert_is(live, trained(1, 5))
        else:
            assert file.name == "model.safetensors.index.json"
            assert_is(live, state)
        file.write_bytes(whole)


def test_a_file_may_come_to_its_digester_in_any_pieces():
    random = np.random.default_rng(0)
    data = random.integers(256, size=5 * DIGEST_BLOCK_BYTES + 7, dtype=np.uint8)
    for count in (0, 1, 3, 40):
        whole, in_pieces = digests.FileDigester(), digests.FileDigester()
        in_pieces.seed = whole.seed
        whole.add(data, is_last=True)
        pieces = np.split(data, np.sort(random.choice(len(data), count, replace=False)))
        for piece in pieces:
            in_pieces.add(piece, is_last=piece is pieces[-1])
        assert (len(whole.table), in_pieces.table) == (6 * 8, whole.table)


def load_shards(rank, folder):
    live = wide(1, is_sharded=True)
    before = live["model"].weight.to_local().clone()
    with pytest.raises(PydistError if rank == 1 else RankError, match="is damaged"):
        load_state(folder, live)
    assert live["model"].weight.to_local().equal(before)


def test_each_rank_checks_its_own_part_for_all(tmp_path):
    save_state(tmp_path, wide(0))
    file = moment_file(tmp_path)
    file.write_bytes(flipped(file.read_bytes(), -5000))
    ranks.run(2, load_shards, tmp_path)


def as_format_1(folder):
    """Where no digest tells one save's files from another's."""
    (listing,) = folder.glob("training-state-*/state.json")
    record = json.loads(listing.read_text())
    del record["digests"], record["sha256"]
    listing.write_text(json.dumps(record | {"format": 1}))


@pytest.mark.parametrize("has_digests", [True, False])
def test_a_save_that_lands_during_a_load_mixes_nothing(tmp_path, has_digests):
    """The save commits before each of the load's reads in turn. Its cleaning up may come later."""
    save_state(tmp_path / "new", trained(2))
    outcomes = []
    for number, cleans_up in itertools.product(range(8), (True, False)):
        folder = tmp_path / f"{number}-{cleans_up}"
        save_state(folder, trained(1))
        if not has_digests:
            as_format_1(folder)
        calls = itertools.count()

        def landing(read, folder=folder, calls=calls, number=number, cleans_up=cleans_up):
            def after_the_save(*arguments):
                if next(calls) == number:
                    for path in folder.glob("*.safetensors"):
                        path.unlink()
                    for path in folder.glob("training-state-*") if cleans_up else ():
                        shutil.rmtree(path)
                    shutil.copytree(tmp_path / "new", folder, dirs_exist_ok=True)
                return read(*arguments)

            return after_the_save

        live = trained(0, 9)
        with (
            mock.patch.object(saved, "read_listing", landing(saved.read_listing)),
            mock.patch.object(digests, "read_folder", landing(digests.read_folder)),
            mock.patch.object(mapping, "mapped_file", landing(mapping.mapped_file)),
        ):
            try:
                outcomes.append(load_state(folder, live)["step"])
            except PydistError as error:
                outcomes.append("refused" if "another save replaced" in str(error) else error)
        assert_is(live, trained(1) if outcomes[-1] == 1 else trained(0, 9))
    assert set(outcomes) == {1, "refused"}


def test_the_model_alone_is_read_from_a_state_whose_moments_are_damaged(tmp_path):
    save_state(tmp_path, state := trained(1))
    file = moment_file(tmp_path)
    file.write_bytes(flipped(file.read_bytes(), -1))
    found = pydist.load_checkpoint(tmp_path, pydist.layout_of(state["model"]))
    assert found["0.weight"].equal(state["model"][0].weight)


@pytest.mark.filterwarnings("ignore:.*will not be carried")
def test_other_readers_of_a_states_model_see_damage_too(tmp_path):
    folder = tmp_path / "run"
    save_state(folder, state := trained(1))
    layout = pydist.layout_of(state["model"])
    convert(folder, tmp_path / "whole", None, None)
    (file,) = folder.glob("*.safetensors")
    file.write_bytes(flipped(file.read_bytes(), -1))
    with pytest.raises(PydistError, match="is damaged.*If the change is meant"):
        pydist.load_checkpoint(folder, layout)
    with pytest.raises(PydistError, match="is damaged"):
        convert(folder, tmp_path / "damaged", None, None)
    assert pydist.load_checkpoint(folder / "model.safetensors.index.json", layout)
