"""Whatever befalls a publisher or its files, a reader gets a whole version or an error."""

import functools
import itertools
import json
import os
import re
import signal
import struct
from datetime import timedelta

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pydist
from pydist import Publisher, PydistError, RankError, _native
from pydist.checkpoint.storage import bucket as buckets
from pydist.checkpoint.storage.local import LocalStorage
from pydist.checkpoint.storage.lookup import open_storage
from pydist.core.dtypes import CODES
from pydist.core.planning.pages import form_of
from tests import ranks
from tests.checkpoint.publishing.versions import MODEL, WHOLE, keys_in, publish, read, signed, steps
from tests.models import assert_same, expected, spoiled
from tests.strategies import JSON

VERSIONS = steps(4)


@pytest.mark.parametrize("damage", ["missing", "cut", "altered"])
def test_a_damaged_file_is_named_and_nothing_is_written(place, damage):
    publish(place, VERSIONS[:3])
    store, into = open_storage(place), spoiled(pydist.allocate(WHOLE, 0))
    keys = [
        key for key in keys_in(store) if (key, damage) != ("manifests/00000002.json", "missing")
    ]
    assert len(keys) >= 7
    for key in keys:
        data = bytes(store.read(key, 0, 1 << 22))
        at = len(data) // 2
        if damage == "missing":
            store.remove(key)
        else:
            rest = b"" if damage == "cut" else bytes([data[at] ^ 1]) + data[at + 1 :]
            store.write(key, [memoryview(data[:at] + rest)])
        with pytest.raises(PydistError, match=key):
            pydist.load_checkpoint(place, WHOLE, into=into)
        assert all(tensor.isnan().all() for tensor in into.values())
        store.write(key, [memoryview(data)])
    assert_same(pydist.load_checkpoint(place, WHOLE, into=into), VERSIONS[2])


def test_a_new_publisher_heals_a_broken_chain(tmp_path):
    publish(tmp_path, VERSIONS[:2])
    next(tmp_path.glob("*/patch-*")).unlink()
    with pytest.warns(UserWarning, match="will be an anchor.*patch-00000.bin is missing"):
        assert publish(tmp_path, VERSIONS[2:], 2)[0].is_anchor
    assert_same(read(tmp_path), VERSIONS[3])


def test_a_manifest_may_be_saved_again_as_tools_do(tmp_path):
    publish(tmp_path, VERSIONS[:2])
    for path in tmp_path.glob("manifests/*"):
        text = json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True)
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_same(read(tmp_path), VERSIONS[1])
    path.write_text(signed(json.loads(text) | {"format": 3}))
    with pytest.raises(PydistError, match="has format 3, and this pydist reads up to 2"):
        read(tmp_path)


@pytest.mark.parametrize("is_race", [False, True])
def test_a_second_publisher_is_refused(place, is_race, monkeypatch):
    publish(place, VERSIONS[:1])
    first, second = (Publisher(place, VERSIONS[at], layout=WHOLE) for at in (1, 2))
    if is_race:
        create = second._store.create
        monkeypatch.setattr(second._store, "create", lambda *x: (first.publish(1), create(*x))[1])
    else:
        first.publish(1)
    for _ in range(2):
        with pytest.raises(PydistError, match="another publisher has published version 1"):
            second.publish(2)
    assert_same(read(place), VERSIONS[1])
    assert not [key for key in keys_in(open_storage(place)) if "-v2-" in key]


def die_while_publishing(rank, place, survive):
    calls = itertools.count()

    def counted(real, *arguments, **options):
        if next(calls) == survive:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments, **options)

    for name in ("fsync", "link", "unlink", "rmdir"):
        setattr(os, name, functools.partial(counted, getattr(os, name)))
    publish(place, VERSIONS[2:3], 2, anchor_every=2, keep=1, grace=0)


def test_a_publisher_killed_at_any_point_leaves_whole_versions(tmp_path):
    newest = []
    for survive in itertools.count():
        publish(place := tmp_path / str(survive), VERSIONS[:2])
        (outcome,) = ranks.run(1, die_while_publishing, place, survive, group=None, may_die=True)
        listed = sorted(int(path.stem) for path in place.glob("manifests/0*.json"))
        for number in listed:
            assert_same(read(place, number), VERSIONS[number])
        newest.append(listed[-1])
        publish(place, VERSIONS[3:], 3, anchor_every=1, keep=1, grace=0)
        assert_same(read(place), VERSIONS[3])
        assert len(os.listdir(place)) == 2
        if outcome != ranks.DIED:
            break
    assert newest == sorted(newest)
    assert min(newest.count(1), newest.count(2)) > 3


@ranks.on_ranks(2)
def test_after_a_failure_the_next_patch_has_both_steps(rank, tmp_path):
    layout = pydist.TorchLayout(model=MODEL, dp=2, fsdp=True)
    live = expected(VERSIONS[0], layout, rank)
    publisher = Publisher(tmp_path, live, layout=layout)
    publisher.publish(0)

    def fail(real, *arguments):
        if real:
            real(*arguments)
        raise PydistError("the disk is full")

    for number, (culprit, name, real) in enumerate(
        [(1, "write", None), (0, "create", LocalStorage.create)]
    ):
        live |= expected(VERSIONS[number + 1], layout, rank)
        with pytest.MonkeyPatch.context() as patch:
            if rank == culprit:
                patch.setattr(LocalStorage, name, lambda *x, real=real: fail(real, *x))
            with pytest.raises((PydistError, RankError), match="the disk is full"):
                publisher.publish(number + 1)
    live |= expected(VERSIONS[3], layout, rank)
    assert not publisher.publish(3).is_anchor
    for number in (0, 2, 3):
        assert_same(read(tmp_path, number), VERSIONS[number])


@ranks.on_ranks(2)
def test_ranks_that_do_not_share_the_folder_make_no_version(rank, tmp_path):
    (tmp_path / str(rank)).mkdir()
    os.chdir(tmp_path / str(rank))
    with pytest.raises((PydistError, RankError), match="publish to a place that all ranks share"):
        Publisher("run", VERSIONS[0]).publish(0)
    assert not list(tmp_path.glob("*/run/manifests/*"))


@pytest.mark.store
@pytest.mark.parametrize("fault", ["refuse", "lose the reply"])
def test_a_store_that_fails_each_request_once_is_tried_again(bucket, proxy, fault):
    seen = set()

    def once(method, path):
        # An upload that has been completed is gone, so that request cannot be repeated.
        is_new = (method, path) not in seen and (method != "POST" or fault == "refuse")
        seen.add((method, path))
        return fault if is_new else None

    proxy.fault = once
    assert [x.is_anchor for x in publish(bucket, VERSIONS[:2])] == [True, False]
    assert_same(read(bucket), VERSIONS[1])


@pytest.mark.store
@pytest.mark.parametrize("fault", ["refuse", "stall"])
def test_a_store_that_stays_down_is_an_error_and_then_heals(bucket, proxy, fault, monkeypatch):
    monkeypatch.setattr(buckets, "_PATIENCE", timedelta(seconds=0.7))
    publisher = Publisher(bucket, live := dict(VERSIONS[0]), layout=WHOLE)
    publisher.publish(0)
    live |= VERSIONS[1]
    proxy.fault = lambda _, path: fault if re.search(r"\.bin|\d\.safetensors", path) else None
    with pytest.raises(PydistError, match="cannot write s3://.*patch-00000.bin: .*(503|timed out)"):
        publisher.publish(1)
    with pytest.raises(PydistError, match="cannot read s3://.*safetensors: .*(503|timed out)"):
        read(bucket)
    proxy.fault = lambda *_: None
    live |= VERSIONS[2]
    assert not publisher.publish(2).is_anchor
    assert_same(read(bucket.replace("s3", "S3", 1) + "/"), VERSIONS[2])


@pytest.mark.store
def test_a_wrong_key_and_an_empty_place_are_named(bucket, monkeypatch):
    with pytest.raises(PydistError, match="s3://.*no version has been published"):
        pydist.read_model(bucket)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(PydistError, match="cannot list s3://.*403"):
        Publisher(bucket, VERSIONS[0])


def page_record(begin_bytes, page_bytes, data):
    return struct.pack("<QII", begin_bytes, page_bytes, len(data)) + data


SIZES = st.integers(0, 80) | st.sampled_from([1 << 20, (1 << 32) - 1])
RECORDS = st.builds(page_record, SIZES | st.just((1 << 64) - 1), SIZES, st.binary(max_size=20))


@settings(max_examples=500)
@given(st.lists(RECORDS | st.binary(max_size=20), max_size=3), st.sampled_from(["int8", "float32"]))
def test_no_patch_leaves_its_tensor(records, dtype):
    memory = np.full(3 * 64, 7, np.uint8)
    patch = np.frombuffer(b"".join(records), np.uint8)
    _native.apply_records(
        memory, patch, np.array([[64, 64, 0, len(patch)]]), form_of(CODES[dtype]), 1
    )
    assert (memory[:64] == 7).all()
    assert (memory[128:] == 7).all()


def leaves(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from leaves(value[key])


@pytest.mark.slow
def test_a_forged_manifest_gives_an_error_or_tensors_that_were_published(tmp_path):
    versions = steps(2, pydist.ModelSpec.from_shapes({"a": (900,), "b": (30, 20)}))
    publish(tmp_path, versions, layout=None)
    texts, outcomes = {path: path.read_text() for path in tmp_path.glob("manifests/*")}, set()

    @settings(max_examples=3 * settings.default.max_examples)
    @given(st.sampled_from(sorted(texts)), st.data())
    def check(path, data):
        record = json.loads(texts[path])
        del record["checksum"]
        holder, key = (found := list(leaves(record)))[data.draw(st.integers(0, len(found) - 1))]
        holder[key] = data.draw(JSON)
        path.write_text(signed(record))
        try:
            got = read(tmp_path)
        except PydistError:
            got = {}
        path.write_text(texts[path])
        outcomes.add(bool(got))
        assert all(any(x.equal(each[name]) for each in versions) for name, x in got.items())

    check()
    assert outcomes == {False, True}
