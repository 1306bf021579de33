"""Whatever a state, a manifest or a pickle holds, it is read or refused, in bounded memory.

The tests of other libraries' folders fuzz those, where they have written them.
"""

import json
import os
import pickle
import shutil
import warnings
import zipfile
from collections import deque

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import pydist
from pydist import PydistError
from tests import ranks
from tests.checkpoint.fuzzing import capped, fuzz_folder, ran_out_of_memory, signed
from tests.checkpoint.helpers import load_whole
from tests.checkpoint.state.small_runs import trained

pytestmark = pytest.mark.slow


def small_state(steps=0):
    state = trained(steps)
    state["scheduler"] = torch.optim.lr_scheduler.StepLR(state["optimizer"], 3)
    return state | {"generator": torch.Generator()}


def resume(folder):
    pydist.load_state(folder, small_state())


def test_a_changed_state_is_read_or_refused(tmp_path):
    values = {
        "history": deque([1.5, (2, b"x")], 4),
        "counts": {"a": np.arange(40), 3: torch.eye(9)},
    }
    pydist.save_state(tmp_path / "state", small_state(2) | values)
    patterns = ["state.json", "state.json", "*.values", "*.values", "*.index.json", "*.safetensors"]
    fuzz_folder(tmp_path / "state", tmp_path, patterns, resume)


def test_a_changed_version_is_read_or_refused(tmp_path):
    weights = {"a.weight": torch.zeros(64, 64), "b.weight": torch.zeros(3, dtype=torch.bfloat16)}
    with pydist.Publisher(tmp_path / "place", weights) as publisher:
        for version in range(3):
            weights["a.weight"][version, 0] = 1
            publisher.publish(version)
    fuzz_folder(tmp_path / "place", tmp_path, ["0*.json"] * 3 + ["patch-*"], load_whole)


def doubled(times, make):
    """A value of 2^times leaves, which a pickle writes in a few bytes for each doubling."""
    value = make(0, 0)
    for _ in range(times):
        value = make(value, value)
    return value


HUGE_PICKLES = {
    "a list": pickle.dumps(doubled(60, lambda *halves: list(halves)), 2),
    "a mapping": pickle.dumps(doubled(30, lambda first, second: {0: first, 1: second}), 2),
    "a key": b"\x80\x02})q\x00"
    + b"".join(b"h%c\x86q%c" % (number, number + 1) for number in range(60))
    + b"Ns.",
    "a table of references": b"\x80\x02Nr\xff\xff\xff\x7f.",
    "a length": b"\x80\x04\x8e" + (1 << 40).to_bytes(8, "little") + b".",
    "a call": b"\x80\x02cbuiltins\nbytearray\n\x8a\x06\x00\x00\x00\x00\x00\x01\x85R.",
    "a depth": b"\x80\x02)" + b"\x85" * 300_000 + b".",
    "a circle": b"\x80\x02]q\x00h\x00a.",
    "a text": pickle.dumps(["x" * 1_000_000] * 100_000, 2),
}


def assert_is_refused(read, folder, message=""):
    with pytest.raises(PydistError, match=message or None) as refusal, capped():
        read(folder)
    assert not ran_out_of_memory(refusal.value)
    assert len(str(refusal.value)) < 2000


@ranks.on_ranks(1, group=None)
def test_a_pickle_that_builds_a_huge_value_is_refused(rank, tmp_path):
    for name, data in HUGE_PICKLES.items():
        as_metadata, in_archive = tmp_path / f"{name} alone", tmp_path / f"{name} zipped"
        as_metadata.mkdir()
        (as_metadata / ".metadata").write_bytes(data)
        assert_is_refused(pydist.read_model, as_metadata, ".metadata")
        in_archive.mkdir()
        with zipfile.ZipFile(in_archive / "model_world_size_1_rank_0.pt", "w") as archive:
            archive.writestr("archive/data.pkl", data)
        assert_is_refused(pydist.read_model, in_archive, "rank_0.pt")


@ranks.on_ranks(1, group=None)
def test_a_huge_file_or_size_is_refused_unread(rank, tmp_path):
    warnings.simplefilter("ignore")
    pydist.save_state(tmp_path / "state", small_state(1))
    dcp.save(small_state(1) | {"generator": 0}, checkpoint_id=tmp_path / "dcp")
    with pydist.Publisher(tmp_path / "place", {"w": torch.ones(2)}) as publisher:
        publisher.publish(1)

    for name, pattern, read in [
        ("state", "state.json", resume),
        ("state", "*.values", resume),
        ("state", "model.safetensors.index.json", resume),
        ("dcp", ".metadata", resume),
        ("place", "0*.json", load_whole),
    ]:
        folder = shutil.copytree(tmp_path / name, tmp_path / f"{name} {pattern.strip('*')}")
        for file in folder.rglob(pattern):
            os.truncate(file, 8 << 30)
        assert_is_refused(read, folder, "altered" if "values" in pattern else "over the limit of")

    (listing,) = (tmp_path / "state").rglob("state.json")
    listing.write_bytes(signed(json.loads(listing.read_bytes()) | {"size": 1 << 40}))
    assert_is_refused(resume, tmp_path / "state", "size")
    listing.write_bytes(signed(json.loads(listing.read_bytes()) | {"size": 1 << 20}))
    with capped():
        resume(tmp_path / "state")

    (tmp_path / "verl").mkdir()
    repeated = {"a.weight": torch.ones(1).expand(1 << 20, 1 << 20)}
    torch.save(repeated, tmp_path / "verl" / "model_world_size_1_rank_0.pt")
    assert_is_refused(load_whole, tmp_path / "verl", "only repeats 1 stored")
