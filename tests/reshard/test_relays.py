"""Between real processes, all that holds for a direct link holds through a relay."""

import os

import pytest
import torch

import pydist
from pydist import PydistError, RankError, Resharder, TorchLayout, VllmLayout, plan_reshard
from pydist.reshard.transports.builtin import TRANSPORTS
from tests import ranks
from tests.core.planning.helpers import scale_down
from tests.fp8 import SMALL, quantized, realistic
from tests.models import assert_same, expected, spec
from tests.ranks import on_ranks
from tests.reshard.helpers import sides, sync
from tests.reshard.transports import faulty

MODEL = spec(hidden_size=64, intermediate_size=128, vocab_size=256)
SIZE = 4 * MODEL.numel
TRAINER, NODES = TorchLayout(model=MODEL), "abbcde"
REPLICAS = VllmLayout(model=MODEL, dp=5, ranks=range(1, 6))


def small_waves():
    scale_down(pytest.MonkeyPatch(), 4000)


@on_ranks(6)
def test_casts_verify_and_the_staging_cap(rank):
    small_waves()
    for dtype, size in (("float32", SIZE), ("bfloat16", SIZE // 2)):
        dst = VllmLayout(model=MODEL, dp=5, ranks=range(1, 6), dtype=dtype)
        report = sync(rank, TRAINER, dst, nodes=NODES, verify=True, staging_bytes=50_000)
        assert report.staging_bytes <= 50_000
        assert (report.received_bytes if rank else report.sent_bytes) == size
        assert report.routes.get(3 - rank) == "shared memory" or rank not in (1, 2)


@on_ranks(4)
def test_ranks_that_quantise_and_also_relay(rank):
    small_waves()
    src, full = TorchLayout(model=MODEL, dp=4, fsdp=True), realistic(MODEL)
    dst = VllmLayout(model=MODEL, dp=4).quantized(SMALL)
    target = pydist.allocate(dst, rank)
    with Resharder(plan_reshard(src, dst, nodes="aabc"), staging_bytes=50_000) as resharder:
        resharder.run(expected(full, src, rank), target, verify=True)
    assert_same(target, expected(quantized(full, dst.model, SMALL), dst, rank))


@on_ranks(6)
def test_a_blend_is_never_passed_on(rank):
    source, target = sides(TRAINER, REPLICAS, rank, full := realistic(MODEL))
    with Resharder(plan_reshard(TRAINER, REPLICAS, nodes=NODES)) as resharder:
        for tensor in (target or {}).values():
            tensor.fill_(rank)
        report = resharder.run(source, target, blend=0.5)
        assert report.sent_bytes == (0 if rank else 5 * SIZE)
        if target:
            wanted = expected(full, REPLICAS, rank)
            assert_same(
                target, {name: torch.full_like(x, rank).lerp(x, 0.5) for name, x in wanted.items()}
            )
        assert resharder.run(source, target).sent_bytes < 5 * SIZE


@on_ranks(6)
def test_verify_sees_what_a_relay_spoils(rank):
    small_waves()
    for route, kind in TRANSPORTS.items() if rank == 3 else ():

        def send(self, round_, sends, kind=kind):
            kind.send(self, round_, [(peer, torch.zeros_like(data)) for peer, data in sends])

        TRANSPORTS[route] = type("Spoiling", (kind,), {"send": send})
    with pytest.raises(PydistError, match="verify: .* differs from .* on rank 3"):
        sync(rank, TRAINER, REPLICAS, nodes=NODES, verify=True)


def lose_a_relay(rank):
    small_waves()
    faulty.before("send", 3, lambda _: rank == 3 and os._exit(1))
    with pytest.raises(RankError) as caught:
        sync(rank, TRAINER, REPLICAS, nodes=NODES, timeout=30)
    return caught.value.ranks, caught.value.destination


def test_a_relay_dies():
    results = ranks.run(6, lose_a_relay, may_die=True)
    assert results == [ranks.DIED if rank == 3 else ((3,), "partial") for rank in range(6)]
