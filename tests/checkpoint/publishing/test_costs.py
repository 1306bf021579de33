"""A load fetches its own rows, and a publish or a poll costs the same in a place of any length."""

import os
from collections import Counter
from itertools import pairwise

import pytest
import torch

import pydist
from pydist import ModelSpec, Publisher, PydistError, TorchLayout
from pydist.checkpoint.formats.blocks import block_bounds
from pydist.checkpoint.storage.history import VersionHistory
from pydist.checkpoint.storage.local import LocalStorage
from pydist.checkpoint.storage.lookup import open_storage
from tests.checkpoint.publishing import seaweed
from tests.checkpoint.publishing.versions import WHOLE, lengthen, publish, read, steps
from tests.delta import stepped
from tests.models import assert_same, expected, spoiled

SHAPES = {"a": (4096, 1024), "b": (2048, 2048), "odd": (4099, 1031), "small": (64,)}
MODEL = ModelSpec.from_shapes(SHAPES, dtypes=dict.fromkeys(SHAPES, "bfloat16"))


@pytest.fixture(scope="module")
def versions():
    torch.manual_seed(0)
    first = {name: (0.02 * torch.randn(shape)).bfloat16() for name, shape in SHAPES.items()}
    second = stepped(first, 0)
    return [first, second, stepped(second, 1) | {"b": -first["b"]}]


def counting_reads(monkeypatch, place):
    kind, total = type(open_storage(place)), Counter()

    def counted(store, key, offset_bytes, nbytes, real=kind.read):
        total["bytes"] += nbytes
        return real(store, key, offset_bytes, nbytes)

    def counted_fill(store, reads, real=kind.fill):
        reads, before = list(reads), total["bytes"]
        real(store, reads)
        total["bytes"] = before + sum(len(read.into) for read in reads)

    monkeypatch.setattr(kind, "read", counted)
    monkeypatch.setattr(kind, "fill", counted_fill)
    return total


def test_a_rank_fetches_little_more_than_its_own_rows(place, versions, monkeypatch):
    # The waves of this staging cut the tensors where no block ends.
    publish(place, versions, layout=TorchLayout(model=MODEL), staging_bytes=11_000_000)
    total = counting_reads(monkeypatch, place)
    cases = [(1, 4, 1.1), (0, 3, 1.1), (0, 4, 1.1), (1, 3, 1.2), (2, 4, 1.45)]
    for revision, dp, most in cases[:1] if "://" in place else cases:
        layout = TorchLayout(model=MODEL, dp=dp, fsdp=True)
        for rank in layout.ranks:
            total.clear()
            got = pydist.load_checkpoint(place, layout, rank=rank, revision=revision)
            assert_same(got, expected(versions[revision], layout, rank))
            assert 1 <= total["bytes"] / sum(x.nbytes for x in got.values()) <= most


def test_rows_are_checked_and_a_table_is_only_a_help(tmp_path, versions, monkeypatch):
    layout = TorchLayout(model=MODEL, dp=2, fsdp=True)
    with Publisher(
        tmp_path, live := dict(versions[0]), layout=TorchLayout(model=MODEL)
    ) as publisher:
        publisher.publish(0)
        # After a failure, a block has the records of two steps.
        live |= versions[1]
        with monkeypatch.context() as patch:
            patch.setattr(LocalStorage, "write", lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                publisher.publish(1)
        live |= stepped(versions[1], 5)
        publisher.publish(2)
    wanted = expected(live, layout, 1)

    def load(into=None):
        return pydist.load_checkpoint(tmp_path, layout, rank=1, revision=2, into=into)

    total = counting_reads(monkeypatch, tmp_path)
    assert_same(load(), wanted)
    assert total["bytes"] < 1.1 * sum(x.nbytes for x in wanted.values())

    files = [*tmp_path.glob("*/*.safetensors"), *tmp_path.glob("*/patch-*")]
    tables = list(tmp_path.glob("*/blocks-*"))
    assert len(files) == len(tables) == 2
    for path in files + tables:
        data = path.read_bytes()
        for at in (len(data) // 4 // 16 * 16, len(data) // 4 // 16 * 16 + 8):
            path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
            if path in tables:
                assert_same(load(), wanted)
                continue
            into = spoiled(pydist.allocate(layout, 1))
            with pytest.raises(PydistError, match=f"{path.name} has been altered"):
                load(into)
            assert all(tensor.isnan().all() for tensor in into.values())
        if path in tables:
            path.unlink()
            assert_same(load(), wanted)
        path.write_bytes(data)


@pytest.mark.parametrize("nbytes", [0, 1, 131_071, 131_073, 999_999, (64 << 20) + 1, (1 << 30) - 2])
def test_a_patchs_blocks_are_pages_and_are_made_of_an_anchors(nbytes):
    coarse, fine = (block_bounds(nbytes, of_patch=of_patch) for of_patch in (True, False))
    assert set(coarse) <= set(fine)
    assert (coarse[0], coarse[-1], list(fine)) == (0, nbytes, sorted(fine))
    assert all(end - begin <= 1 << 20 for begin, end in pairwise(coarse))


def publishing_in(place, count, keep):
    """A publisher and a poll in a place of that many versions, both past their first calls."""
    versions = steps(2)
    publish(place, versions[:1])
    lengthen(place, count - 1)
    history = VersionHistory(open_storage(place))
    publisher = Publisher(place, live := dict(versions[0]), layout=WHOLE, keep=keep, grace=0)

    def publish_and_poll():
        live.update(versions[publisher.version % 2])
        publisher.publish(publisher.version + 1)
        history.refresh()
        assert history.find(None).version == publisher.version
        history.refresh()

    for _ in range(3):
        publish_and_poll()
    return publish_and_poll


@pytest.mark.parametrize("keep", [None, 10_000])
def test_a_folder_of_5000_versions_takes_the_calls_that_one_of_10_does(tmp_path, monkeypatch, keep):
    def calls_in(count):
        publish_and_poll, calls = publishing_in(tmp_path / str(count), count, keep), []

        def scandir(path, real=os.scandir):
            with real(path) as entries:
                calls.extend(["an entry" for _ in entries])
            return real(path)

        def noting(real):
            def call(*arguments, **options):
                calls.append(real.__name__)
                return real(*arguments, **options)

            return call

        with monkeypatch.context() as patch:
            for name in ("stat", "pread", "listdir"):
                patch.setattr(os, name, noting(getattr(os, name)))
            patch.setattr(os, "scandir", scandir)
            publish_and_poll()
        return Counter(calls)

    assert calls_in(5000) == calls_in(10)
    assert_same(read(tmp_path / "5000", 1), steps(1)[0])


@pytest.mark.wide
def test_a_bucket_of_many_versions_takes_the_requests_that_one_of_10_does(s3, bucket, monkeypatch):
    """A listing has up to 1,000 names, so with more versions a whole one takes two requests."""

    def requests_in(count):
        with seaweed.proxy(s3) as proxy:
            monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.server_port}")
            publish_and_poll = publishing_in(f"{bucket}/{count}", count, None)
            proxy.requests.clear()
            publish_and_poll()
        return Counter(method for method, _, _ in proxy.requests)

    assert requests_in(1100) == requests_in(10)
