"""A load gets one whole version on all ranks, or is refused, whatever lands meanwhile."""

import os
import shutil

import pytest
import torch

import pydist
from pydist import PydistError, TorchLayout, load_checkpoint
from pydist.checkpoint import agreement, converting, loading
from pydist.checkpoint.readers import dispatch as readers
from pydist.checkpoint.readers import huggingface, mapping
from tests import ranks
from tests.checkpoint.helpers import all_tensors_in
from tests.checkpoint.publishing.versions import MODEL, WHOLE, publish, steps
from tests.models import assert_same, expected, spoiled, write_folder

HALVES = TorchLayout(model=MODEL, dp=2, fsdp=True)
VERSIONS = steps(4)


def publisher_of(place):
    """Returns a function by which one rank alone publishes a version."""
    live = dict(VERSIONS[0])
    publisher = pydist.Publisher(place, live, layout=WHOLE, group=own_group())

    def publish_version(number):
        live.update(VERSIONS[number])
        publisher.publish(number)

    return publish_version


def own_group():
    return torch.distributed.new_group([0], use_local_synchronization=True)


@ranks.on_ranks(2)
def test_what_lands_between_two_ranks_loads(rank, tmp_path):
    publish_version = publisher_of(tmp_path / "run") if rank == 0 else None

    def save_version(number):
        write_folder(tmp_path / "folder", None, VERSIONS[number], files=2)

    def on_rank_0(action, *arguments):
        pydist.barrier()
        if rank == 0:
            action(*arguments)
        pydist.barrier()

    def assert_loads(path, number, **options):
        assert_same(
            load_checkpoint(path, HALVES, **options), expected(VERSIONS[number], HALVES, rank)
        )

    for path, write, message in [
        (tmp_path / "run", publish_version, "has loaded version 1 of .* revision='2'"),
        (tmp_path / "folder", save_version, "has been saved to since another rank"),
    ]:
        on_rank_0(write, 0)
        assert_loads(path, 0)
        # A load of rank 0's own does not hold against the others later.
        on_rank_0(assert_loads, path, 0)
        on_rank_0(write, 1)
        on_rank_0(assert_loads, path, 1)
        if rank == 1:
            assert_loads(path, 1)

        on_rank_0(assert_loads, path, 1)
        on_rank_0(write, 2)
        if rank == 1:
            into = spoiled(pydist.allocate(HALVES, 1))
            with pytest.raises(PydistError, match=message):
                load_checkpoint(path, HALVES, into=into)
            assert all(tensor.isnan().all() for tensor in into.values())
        pydist.barrier()
        assert_loads(path, 2)
        on_rank_0(write, 3)
        assert_loads(path, 3)

    assert_loads(tmp_path / "run", rank, revision=rank)

    # Each host has a copy of its own, under one name.
    if rank == 0:
        load_checkpoint(tmp_path / "folder", HALVES)
        shutil.move(tmp_path / "folder", tmp_path / "first")
        shutil.copytree(tmp_path / "first", tmp_path / "folder", copy_function=shutil.copy)
    pydist.barrier()
    if rank == 1:
        agreement.host_identity = lambda: "another host"
        assert_loads(tmp_path / "folder", 3)

    # Rank 1 begins to convert only after another version has come.
    real = converting.open_checkpoint

    def open_and_publish(*arguments, **options):
        opened = real(*arguments, **options)
        if rank == 0:
            publish_late(1)
        return opened

    if rank == 0:
        (publish_late := publisher_of(tmp_path / "late"))(0)
    converting.open_checkpoint = open_and_publish
    converting.convert(tmp_path / "late", tmp_path / "out", None, None)
    assert_same(all_tensors_in(tmp_path / "out"), VERSIONS[0])


def test_one_process_that_loads_each_rank_in_turn(tmp_path):
    publish(tmp_path, VERSIONS[:1])
    load_checkpoint(tmp_path, HALVES, rank=0)
    publish(tmp_path, VERSIONS[1:2], 1)
    with pytest.raises(PydistError, match="has loaded version 0 of"):
        load_checkpoint(tmp_path, HALVES, rank=1)
    for number in (2, 3):
        for rank in HALVES.ranks:
            got = load_checkpoint(tmp_path, HALVES, rank=rank)
            assert_same(got, expected(VERSIONS[number - 1], HALVES, rank))
        publish(tmp_path, VERSIONS[number : number + 1], number)


def test_ranks_with_no_group_must_name_a_version_of_a_place_in_use(tmp_path, monkeypatch):
    publish(tmp_path / "one", VERSIONS[:1])
    publish(tmp_path / "two", VERSIONS[:2])
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(PydistError, match="give them all revision=1"):
        load_checkpoint(tmp_path / "two", HALVES)
    wanted = expected(VERSIONS[0], HALVES, 1)
    assert_same(load_checkpoint(tmp_path / "two", HALVES, revision=0), wanted)
    assert_same(load_checkpoint(tmp_path / "one", HALVES), wanted)


def replace_files(path, number):
    """A save that renames its files over the old ones, as `save_pretrained` does."""
    write_folder(path.with_name("next"), None, VERSIONS[number], files=2)
    for file in path.with_name("next").iterdir():
        file.replace(path / file.name)


@pytest.mark.parametrize(
    ("module", "step"), [(huggingface, "read_header"), (mapping, "mapped_file")]
)
@pytest.mark.parametrize("is_endless", [False, True])
def test_a_save_that_lands_between_two_files(tmp_path, monkeypatch, module, step, is_endless):
    write_folder(path := tmp_path / "folder", None, VERSIONS[0], files=2)
    real, saves = getattr(module, step), []

    def then_save(file):
        result = real(file)
        if is_endless or not saves:
            saves.append(file)
            replace_files(path, 1 + len(saves) % 2)
        return result

    monkeypatch.setattr(module, step, then_save)
    if is_endless:
        with pytest.raises(PydistError, match="while it (is|was) read, as another process"):
            load_checkpoint(path, WHOLE)
        assert len(saves) == 2 * readers.ATTEMPTS
    else:
        assert_same(load_checkpoint(path, WHOLE), VERSIONS[2])


def test_a_save_that_lands_once_the_files_are_mapped(tmp_path):
    write_folder(path := tmp_path / "folder", None, VERSIONS[0], files=2)
    fill = loading.prepare_load(readers.read_checkpoint(path), path, WHOLE, 0, None, None)
    replace_files(path, 1)
    assert_same(fill(), VERSIONS[0])

    fill = loading.prepare_load(readers.read_checkpoint(path), path, WHOLE, 0, None, None)
    with min(path.glob("*.safetensors")).open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\0\0\0\0")
    with pytest.raises(PydistError, match="wrote into .* while it was read") as caught:
        fill()
    assert caught.value.destination == "partial"
