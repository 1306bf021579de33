"""Whatever has gone wrong in a place, the next publish leaves it with a whole newest version."""

import json
import os
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

from pydist import Publisher, PydistError
from pydist.checkpoint.formats import versions
from pydist.checkpoint.storage.local import LocalStorage
from pydist.checkpoint.storage.lookup import open_storage
from tests.checkpoint.publishing.versions import WHOLE, keys_in, publish, read, signed, steps
from tests.models import assert_same

VERSIONS = steps(6)


@pytest.mark.filterwarnings("ignore:the next version will be an anchor")
@pytest.mark.parametrize("is_restarted", [False, True])
@pytest.mark.parametrize("damage", ["missing", "cut"])
def test_after_damage_to_any_file_the_next_version_is_whole(place, damage, is_restarted):
    patterns = ["manifests/00000000", "manifests/00000001", "manifests/00000002"]
    patterns += [".safetensors", "-v1-", "-v2-"] + ["config.json"] * (damage == "missing")
    for case, pattern in enumerate(patterns):
        here, live = f"{place}/{case}", dict(VERSIONS[0])
        publisher = Publisher(here, live, layout=WHOLE, keep=9, grace=0)
        for number in range(3):
            live |= VERSIONS[number]
            publisher.publish(number)
        store = open_storage(here)
        key = next(key for key in keys_in(store) if pattern in key and "index" not in key)
        if damage == "missing":
            store.remove(key)
        else:
            store.write(key, [store.read(key, 0, 99)])

        if is_restarted:
            publisher = Publisher(here, live, layout=WHOLE, keep=9, grace=0)
        for number in (3, 4):
            live |= VERSIONS[number]
            report = publisher.publish(number)
            assert_same(read(here), VERSIONS[number])
        assert not report.is_anchor
        assert_same(read(here, 3), VERSIONS[3])
        if pattern in ("manifests/00000001", "manifests/00000002", "-v1-", "-v2-"):
            assert_same(read(here, 0), VERSIONS[0])


def test_a_cut_manifest_hides_no_other_version(tmp_path):
    publish(tmp_path, VERSIONS, anchor_every=1)
    for number in (2, 5):
        (tmp_path / f"manifests/{number:08}.json").write_text('{"format": 1, "ver')
    for number, values in enumerate(VERSIONS):
        with (
            pytest.raises(PydistError, match=f"{number}.json") if number % 3 == 2 else nullcontext()
        ):
            assert_same(read(tmp_path, number), values)


def test_an_emptied_place_begins_again(tmp_path):
    with Publisher(tmp_path / "run", VERSIONS[0], layout=WHOLE, keep=1, grace=0) as publisher:
        publisher.publish(0)
        publisher.publish(1)
        shutil.rmtree(tmp_path / "run")
        assert [publisher.publish(version).is_anchor for version in (2, 3)] == [True, False]
    assert_same(read(tmp_path / "run", 3), VERSIONS[0])


def test_failed_publishes_do_not_keep_a_disk_full(tmp_path, monkeypatch):
    """The disk is simulated: a write stops where the place reaches its room."""
    size = publish(tmp_path / "probe", VERSIONS[:1])[0].nbytes
    place, room, real = tmp_path / "run", [3 * size], LocalStorage.write

    def used():
        return sum(path.stat().st_size for path in place.rglob("*") if path.is_file())

    def write(store, key, chunks):
        data, left = b"".join(chunks), max(room[0] - used(), 0)
        real(store, key, [memoryview(data[:left])])
        if len(data) > left:
            raise PydistError("No space left on device")

    monkeypatch.setattr(LocalStorage, "write", write)
    live = dict(VERSIONS[0])
    publisher = Publisher(place, live, layout=WHOLE, anchor_every=1, keep=1, grace=0)
    size = publisher.publish(0).nbytes  # Its manifest has a time, whose digits vary.
    for number, share in enumerate([1.2, 1.9, 1.5], 1):
        room[0] = int(share * size)
        live |= VERSIONS[number]
        with pytest.raises(PydistError, match="No space"):
            publisher.publish(number)
        assert used() == size

    # What a killed publisher has left is removed too, once it is in the way.
    room[0] = int(2.2 * size)
    (place / "00000001-v9-0123abcd").mkdir()
    (place / "00000001-v9-0123abcd/model.safetensors").write_bytes(bytes(size))
    publisher.publish(3)
    assert_same(read(place), VERSIONS[3])
    assert len(os.listdir(place)) == 2


@pytest.mark.parametrize("next_version", [1, 2])
@pytest.mark.parametrize(
    "moment", ["at once", "as the next is committed", "after a failure", "never"]
)
def test_a_manifest_may_land_at_any_time_after_its_upload_timed_out(place, moment, next_version):
    publisher = Publisher(place, live := dict(VERSIONS[0]), layout=WHOLE)
    publisher.publish(0)
    store, held_back = publisher._store, []
    create = store.create

    def time_out(*arguments):
        held_back.append(arguments)
        raise PydistError("timed out")

    live |= VERSIONS[1]
    store.create = time_out
    with pytest.raises(PydistError, match="timed out"):
        publisher.publish(1)
    if moment == "after a failure":
        live |= VERSIONS[2]
        with pytest.raises(PydistError, match="timed out"):
            publisher.publish(next_version)

    def land_and_create(*arguments):
        create(*held_back[0])
        return create(*arguments)

    store.create = land_and_create if moment == "as the next is committed" else create
    if moment in ("at once", "after a failure"):
        create(*held_back[0])
        assert_same(read(place), VERSIONS[1])
    for values, version in [(VERSIONS[3], next_version), (VERSIONS[4], 4)]:
        live |= values
        report = publisher.publish(version)
        assert_same(read(place, version), values)
    assert not report.is_anchor
    if next_version == 2 and moment != "never":
        assert_same(read(place, 1), VERSIONS[1])
    # SeaweedFS goes on listing a folder that has been emptied.
    folders = {key.split("/")[0] for key in keys_in(store)} - {"manifests"}
    assert len(folders) == len(store.files("manifests"))


@pytest.mark.parametrize("resume_from", [None, 1])
def test_a_dead_publishers_manifest_may_land_after_its_successor_has_begun(tmp_path, resume_from):
    publish(tmp_path, VERSIONS[:2])
    late = Path(shutil.move(tmp_path / "manifests/00000001.json", tmp_path / "late"))
    with Publisher(tmp_path, VERSIONS[2], layout=WHOLE, resume_from=resume_from) as publisher:
        late.rename(tmp_path / "manifests/00000001.json")
        publisher.publish(resume_from or 2)
    assert_same(read(tmp_path), VERSIONS[2])
    assert_same(read(tmp_path, 1), VERSIONS[2 if resume_from else 1])


def test_a_store_that_is_away_is_not_taken_for_damage(tmp_path, monkeypatch):
    publish(tmp_path, VERSIONS[:2])

    def refuse(*_):
        raise PydistError("503")

    monkeypatch.setattr(LocalStorage, "read", refuse)
    with pytest.raises(PydistError, match="503"):
        Publisher(tmp_path, VERSIONS[2], layout=WHOLE)


def test_a_manifest_past_a_limit_is_refused_unparsed(tmp_path, monkeypatch):
    publish(tmp_path, VERSIONS[:1])
    path = tmp_path / "manifests/00000000.json"
    record = json.loads(path.read_text())
    os.truncate(path, 8 << 30)
    with pytest.raises(PydistError, match="00000000.json is over the limit of 100000000 bytes"):
        read(tmp_path)
    path.write_text("[" + "[]," * (5 << 20) + "0]")
    with pytest.raises(PydistError, match="over the limit of 8388608 values"):
        read(tmp_path)
    for fields in ({"time": 1e300}, {"dropped": [[0, 1]]}, {"folder": "1" * 5000 + "-v0-0123abcd"}):
        path.write_text(signed(record | fields))
        with pytest.raises(PydistError, match="is no manifest"):
            read(tmp_path)

    monkeypatch.setattr(versions, "MAX_MANIFEST_VALUES", 50)
    with pytest.raises(PydistError, match="too many tensors to publish"):
        publish(tmp_path / "other", VERSIONS[:1])
    assert not [path for path in (tmp_path / "other").rglob("*") if path.is_file()]


@pytest.mark.parametrize("number", [0, 1])
def test_a_manifest_has_the_checksum_that_the_manual_defines_in_any_spelling(tmp_path, number):
    """An anchor's is checked by its values, and a patch's by its text."""
    publish(tmp_path, VERSIONS[:2])
    text = (tmp_path / f"manifests/{number:08}.json").read_bytes()
    record = json.loads(text)
    manifest = versions.parse_manifest(text, "it")
    assert (manifest.anchor is None) == bool(number)
    assert json.loads(signed(record)) == record
    assert (
        versions.parse_manifest(json.dumps(record, indent=2).encode("utf-8-sig"), "it") == manifest
    )
    with pytest.raises(PydistError, match="its checksum is wrong"):
        versions.parse_manifest(text.replace(b'"time":1', b'"time":2'), "it")
