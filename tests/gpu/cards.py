"""Ranks on GPUs. Where there is a choice none is on GPU 0, which stays the current device."""

import functools
import inspect
import os
import sys
from unittest import mock

import pytest
import torch

import pydist
from pydist.nn import to_device
from pydist.reshard.transports import topology
from pydist.reshard.transports.direct_read import HandleExporter
from tests import card, ranks
from tests.models import assert_same, expected, weights

simulated = pytest.mark.skipif(not card.IS_SIMULATED, reason="it sets faults of the simulated card")
real = pytest.mark.skipif(card.IS_SIMULATED, reason="the simulated card cannot show this")


def gpu(number=0):
    count = torch.cuda.device_count()
    if card.IS_SIMULATED or count > 2:
        return torch.device("cuda", 1 + number % (count - 1))
    return torch.device("cuda", (1 + number) % count)


def assert_contexts_only_on(device):
    made = filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))
    assert set(made) <= {device.index}


def pose(host, number):
    """Real NCCL then takes processes on one card for GPUs of their own, and uses loopback."""
    os.environ.update(NCCL_HOSTID=f"{host}{number}", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(NCCL_IB_DISABLE="1", NCCL_NET="Socket", PYDIST_REQUIRE_KERNELS="1")
    mock.patch.object(topology, "host_identity", return_value=host).start()
    mock.patch.object(topology, "device_identity", return_value=f"GPU {number}").start()


def never_pull():
    """In this process, no sender lets its tensors be read directly."""
    HandleExporter.handle_for = lambda *_: None


def _main(rank, module, name, gpus, hosts, arguments):
    __import__(module)
    body = getattr(sys.modules[module], name)
    pose(hosts[rank], number := sorted(set(gpus)).index(gpus[rank]))
    port = int(os.environ["MASTER_PORT"])
    group = pydist.connect("127.0.0.1", port, rank=rank, world_size=len(gpus), timeout=100)
    result = getattr(body, "body", body)(rank, group, gpu(number), **arguments)
    assert_contexts_only_on(gpu(number))
    return result


def run_on_gpus(gpus, hosts, body, may_die=False, **arguments):
    """The results of `body(rank, group, device, ...)`. A rank has a letter in each string."""
    where = body.__module__, body.__name__, gpus, hosts
    return ranks.run(len(gpus), _main, *where, arguments, group=None, may_die=may_die, seconds=300)


def on_gpus(gpus, hosts):
    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            run_on_gpus(gpus, hosts, body, **arguments)

        signature = inspect.signature(body)
        test.__signature__ = signature.replace(parameters=list(signature.parameters.values())[3:])
        test.body = body
        return test

    return decorate


def sync(group, src, dst, devices, *, nodes=None, runs=3, **options):
    """Runs with new values that are still queued, each checked. Returns the last one's report."""
    rank, devices = group.rank(), devices if isinstance(devices, tuple) else (devices, devices)
    source = pydist.allocate(src, rank, device=devices[0]) if rank in src.ranks else None
    target = pydist.allocate(dst, rank, device=devices[1]) if rank in dst.ranks else None
    options = {"group": group, "staging_bytes": 1 << 16} | options
    with pydist.Resharder(pydist.plan_reshard(src, dst, nodes=nodes), **options) as resharder:
        for seed in range(1, 1 + runs):
            full = weights(src.model, seed)
            if source:
                new = to_device(pydist.shard_state_dict(full, src, rank), devices[0])
                for name, tensor in source.items():
                    tensor.copy_(new[name].contiguous())
            report = resharder.run(source, target)
            if target:
                assert_same(to_device(dict(target), "cpu"), expected(full, dst, rank))
    return report


class OneToOne:
    """Rank 0 sends one tensor to rank 1."""

    def __init__(self, group, numel=1 << 18, **options):
        layout = pydist.TorchLayout(model=pydist.ModelSpec.from_shapes({"w": (numel,)}))
        plan, self.rank = pydist.plan_reshard(layout, layout.with_ranks([1])), group.rank()
        self.resharder, self.numel = pydist.Resharder(plan, group=group, **options), numel

    def sides(self, tensor):
        return (None, {"w": tensor}) if self.rank else ({"w": tensor}, None)

    def step(self, tensor, first, *, started=False):
        """`tensor` is this rank's, or a device for a new one. Returns the route."""
        if isinstance(tensor, torch.device):
            tensor = torch.empty(self.numel, device=tensor)
        wanted = torch.arange(self.numel, dtype=torch.float32).add_(first)
        tensor.copy_(wanted * (-1 if self.rank else 1))
        call = self.resharder.start if started else self.resharder.run
        self.report = call(*self.sides(tensor))
        self.report = self.report.wait() if started else self.report
        assert tensor.cpu().equal(wanted)
        return self.report.routes[1 - self.rank]
