import errno
import fcntl
import math
import os
import time
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import pydist
from pydist import PydistError, RankError
from pydist.shell import devices
from tests import ranks
from tests.ranks import on_ranks


def test_everything_works_in_a_plain_process(tmp_path):
    def use_all():
        module, token = torch.nn.Linear(1, 1), object()
        pydist.barrier()
        with pydist.main_first("key"), pydist.main_first("key"):
            assert pydist.share(token) is token
        assert pydist.average({"loss": torch.tensor(2.0, requires_grad=True)}, 3) == {"loss": 2}
        with pydist.wrap_ddp(module).no_sync():
            assert pydist.wrap_ddp(module) is module
        assert pydist.is_shared_disk(tmp_path)
        assert (pydist.get_global_rank(), pydist.get_local_rank(), pydist.get_world_size()) == (
            0,
            0,
            1,
        )
        assert [batch.tolist() for batch in pydist.loader(range(3), batch_size=2)] == [[0, 1], [2]]

    use_all()
    environment = dict(os.environ)
    with pydist.process_group("gloo", cudnn_benchmark=True, tf32=True) as setting:
        assert (os.environ["WORLD_SIZE"], setting) == ("1", pydist.get_dist_setting())
        assert (torch.backends.cudnn.benchmark, torch.backends.cuda.matmul.allow_tf32) == (
            True,
            True,
        )
        with pydist.process_group():
            use_all()
        assert dist.is_initialized()
    assert (dist.is_initialized(), dict(os.environ)) == (False, environment)
    assert (torch.backends.cudnn.benchmark, torch.backends.cuda.matmul.allow_tf32) == (False, False)


def test_several_nodes_need_a_master(monkeypatch):
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(PydistError, match="set MASTER_ADDR"), pydist.process_group("gloo"):
        pass
    with pytest.raises(PydistError, match="init_process_group first"):
        pydist.wrap_ddp(torch.nn.Linear(1, 1))


@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is an accelerator")
def test_devices_on_a_cpu():
    cpu = torch.device("cpu")
    assert (pydist.get_device(3), pydist.set_device(), pydist.get_current_device()) == (cpu,) * 3
    assert (
        pydist.get_device_module(),
        pydist.get_device_count(),
        pydist.get_max_reserved_memory(),
    ) == (torch.cpu, 0, 0)
    for call in (pydist.synchronize, pydist.empty_cache, pydist.ipc_collect, pydist.gc_collect):
        call()
    assert time.perf_counter() <= pydist.time_synchronize()


@pytest.mark.parametrize(("visible", "index"), [(1, 0), (4, 3)])
def test_devices_on_a_mock_accelerator(monkeypatch, visible, index):
    accelerator = mock.Mock(
        **{
            "current_accelerator.return_value": torch.device("xpu"),
            "device_count.return_value": visible,
        }
    )
    monkeypatch.setattr(torch, "accelerator", accelerator)
    monkeypatch.setattr(
        torch, "xpu", types.SimpleNamespace(max_memory_reserved=lambda device: 2**29)
    )
    assert pydist.set_device(3) == torch.device("xpu", index)
    accelerator.set_device_index.assert_called_once_with(index)
    assert pydist.get_max_reserved_memory() == visible / 2


def test_physical_devices_come_from_the_driver(monkeypatch, tmp_path):
    for node, simds in enumerate([0, 440, 440]):
        (tmp_path / str(node)).mkdir()
        (tmp_path / str(node) / "properties").write_text(f"simd_count {simds}\n")
    monkeypatch.setattr(devices, "_ask_nvml", mock.Mock(side_effect=OSError))
    monkeypatch.setattr(devices, "_NVIDIA_GPUS", tmp_path)
    monkeypatch.setattr(devices, "_KFD_NODES", tmp_path)
    assert (pydist.is_rocm(), pydist.get_physical_device_count()) == (False, 3)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert (pydist.is_rocm(), pydist.get_physical_device_count()) == (True, 2)


@on_ranks(3)
def test_average_and_share(rank):
    value, count = [(1, 1), (4, 3), (math.nan, 0)][rank]
    assert pydist.average([value, 2**24 + 1], count) == [3.25, 2**24 + 1]
    assert pydist.average([{"a": 1, "b": 2}, {"b": 4, "a": 3, "c": 7}, {}][rank]) == {
        "a": 2,
        "b": 3,
        "c": 7,
    }
    assert pydist.average([5] if count else [], count) == [5]
    assert math.isnan(*pydist.average([1], 0))
    with pytest.raises(PydistError, match="disagree on the metrics"):
        pydist.average([1] * (rank + 1))
    with pytest.raises(RankError if rank else PydistError, match="must be one number"):
        pydist.average([1 if rank else "high"])
    for src in range(3):
        assert pydist.share({"t": torch.arange(9999) + rank}, src)["t"].equal(
            torch.arange(9999) + src
        )
    with pytest.raises(Exception, match="lambda"):
        pydist.share(lambda: 0)
    pair = dist.new_group([0, 2])
    if rank != 1:
        assert pydist.share(rank, 1, group=pair) == 2


def log(path, text):
    with path.open("a") as file:
        file.write(text)


@on_ranks(4, per_node=2)
def test_main_first_on_two_nodes(rank, tmp_path):
    assert (pydist.get_dist_setting().node_rank, pydist.get_local_rank()) == divmod(rank, 2)
    with pydist.main_first(), pydist.main_first("nested"):
        time.sleep([0.3, 0, 0.15, 0][rank])
        log(tmp_path / "order", str(rank))
    assert (tmp_path / "order").read_text() in ("0213", "0231")
    for culprit in (0, 2, 3):
        body = mock.Mock(side_effect=OSError("no disk") if rank == culprit else None)
        message = "no disk" if rank == culprit else f"rank {culprit} failed.*no disk"
        with (
            pytest.raises(OSError if rank == culprit else RankError, match=message),
            pydist.main_first(),
        ):
            body()


@pytest.mark.slow
@on_ranks(2, group={"timeout": 2})
def test_main_first_outlasts_the_groups_timeout(rank):
    with pydist.main_first():
        time.sleep(5 * (rank == 0))
    dist.all_reduce(total := torch.ones(1))
    assert total == 2


@on_ranks(3)
def test_without_barriers_a_lock_serialises(rank, tmp_path):
    with pydist.disable_barriers():
        with pydist.disable_barriers():
            pass
        for _ in range(rank + 1):
            with pydist.main_first(str(tmp_path)):
                log(tmp_path / "order", "(")
                time.sleep(0.05)
                log(tmp_path / "order", ")")
    pydist.barrier()
    assert (tmp_path / "order").read_text() == "()" * 6


@on_ranks(2)
def test_a_collective_inside_main_first_raises(rank):
    for call in (pydist.barrier, pydist.share):
        with (
            pytest.raises(RankError if rank else PydistError, match="the others are waiting"),
            pydist.main_first(),
        ):
            call()
    assert pydist.share(rank, 1) == 1


def test_a_lock_that_cannot_be_had_names_the_fix(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(errno.ENOLCK, "No locks")))
    with pytest.raises(PydistError, match="cannot lock /.*TMPDIR"), pydist.main_first("nfs"):
        pass


@pytest.mark.slow
@on_ranks(2)
def test_a_disk_that_shows_files_late_is_shared(rank, tmp_path):
    listdir, began = os.listdir, time.monotonic()
    if rank:
        os.listdir = lambda path: listdir(path) * (time.monotonic() > began + 1.5)
    assert pydist.is_shared_disk(tmp_path)


@on_ranks(4, per_node=2)
def test_is_shared_disk(rank, tmp_path):
    mock.patch("pydist.shell.helpers.collectives._NEW_FILE_SECONDS", 0.1).start()
    own = tmp_path / f"node{rank // 2}"
    own.mkdir(exist_ok=True)
    (own / ".pydist-probe-old").touch()
    assert not pydist.is_shared_disk(own)
    assert pydist.is_shared_disk(tmp_path / "not" / "yet")
    assert sorted(path.name for path in tmp_path.rglob("*")) == [".pydist-probe-old"] * 2 + [
        "node0",
        "node1",
    ]


def epochs(rank):
    def read(loader):
        return [sample for batch in loader for sample in batch.tolist()]

    workers = {"num_workers": 1, "multiprocessing_context": "fork"} if rank % 2 else {}
    training = pydist.loader(range(30), shuffle=True, seed=5, batch_size=3, **workers)
    first, second = read(training), read(training)
    assert read(pydist.loader(range(30), shuffle=True, seed=5, start_epoch=1)) == second != first
    assert len(training) == 3
    model = pydist.wrap_ddp(torch.nn.Linear(1, 1, bias=False))
    model(torch.tensor([float(rank)])).backward()
    assert model.module.weight.grad == 1.5
    return first, second, read(pydist.loader(range(7))), read(pydist.loader(range(2)))


def test_loaders_and_ddp():
    first, second, seven, two = (
        [s for part in parts for s in part] for parts in zip(*ranks.run(4, epochs), strict=True)
    )
    assert set(first) == set(second) == set(range(30))
    assert (len(first), sorted(seven), two) == (32, [*range(7)], [0, 1])


class OwnLoader(torch.utils.data.DataLoader):
    pass


def epochs_after_a_look(rank, options):
    loader = pydist.loader(range(20), shuffle=True, batch_size=2, **options)
    seen = []
    for _ in range(3):
        if rank == 0:
            next(iter(loader))
        seen.append([sample for batch in loader for sample in batch.tolist()])
    return seen


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1, "multiprocessing_context": "fork"}, {"klass": OwnLoader}]
)
def test_one_rank_may_look_at_the_first_batch(options):
    orders = [a + b for a, b in zip(*ranks.run(2, epochs_after_a_look, options), strict=True)]
    assert [sorted(order) for order in orders] == [[*range(20)]] * 3
    assert len(set(map(tuple, orders))) == 3


@pytest.mark.parametrize("options", [{"drop_last": True}, {"sampler": [0]}, {"seed": -1}])
def test_bad_loaders(options):
    with pytest.raises(PydistError, match=next(iter(options))):
        pydist.loader(range(3), **options)
