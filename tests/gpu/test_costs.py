"""What a repeated run asks of a card. The simulated one cannot time that, but it can count it."""

from collections import Counter

import pytest
import torch

import pydist
from tests import card
from tests.delta import stepped
from tests.fp8 import realistic
from tests.gpu.cards import on_gpus, simulated
from tests.models import assert_same

pytestmark = [pytest.mark.gpu, simulated]
COUNTERS = ("launches", "host_waits", "ipc_opens", "bytes_to_card", "bytes_to_host")


def counted(call, *arguments, **options):
    before = {name: getattr(card.state(), name) for name in COUNTERS}
    call(*arguments, **options)
    return Counter({name: getattr(card.state(), name) - before[name] for name in COUNTERS})


def costs(group, device, rows, *, fp8=False, verify=False, **options):
    """Of the fourth run from rank 0 to rank 1, after 1% of two matrices has changed."""
    model = pydist.ModelSpec.from_shapes({"a": (rows, 512), "b": (rows, 512)}, dtype="bfloat16")
    src = pydist.TorchLayout(model=model)
    dst = src.with_ranks([1])
    dst = dst.quantized(pydist.BlockFp8(only="*")) if fp8 else dst
    rank = group.rank()
    live = pydist.allocate(dst if rank else src, rank, device=device)
    full = realistic(model)
    with pydist.Resharder(pydist.plan_reshard(src, dst), group=group, **options) as sync:
        for seed in range(4):
            full = stepped(full, seed, 0.01)
            for name in () if rank else full:
                live[name].copy_(full[name])
            torch.cuda.synchronize(device)
            found = counted(sync.run, *((None, live) if rank else (live, None)), verify=verify)
    if rank:
        assert_same({x: live[x].cpu() for x in live}, pydist.shard_state_dict(full, dst, 1))
    return found


def assert_no_growth(group, device, rows, **options):
    small, large = (costs(group, device, size, **options) for size in (rows, 3 * rows))
    assert large["launches"] or large["host_waits"]
    for name in ("launches", "host_waits", "ipc_opens"):
        assert large[name] <= small[name], (options, small, large)
    return large


@on_gpus("aa", "AA")
def test_a_pull_asks_no_more_of_the_host_for_larger_weights(rank, group, device):
    for fp8 in (False, True):
        for verify in (False, True):
            found = assert_no_growth(
                group, device, 1024, fp8=fp8, verify=verify, staging_bytes=1 << 20
            )
            assert found["bytes_to_card"] + found["bytes_to_host"] < 1 << 16


@pytest.mark.parametrize("keep_mapped", [False, True])
@on_gpus("aa", "AA")
def test_many_small_allocations_are_not_mapped_in_every_run(rank, group, device, keep_mapped):
    """torch puts two of these tensors in an allocation."""
    shapes = {f"w{number}": (1 << 18,) for number in range(24)}
    src = pydist.TorchLayout(model=pydist.ModelSpec.from_shapes(shapes))
    full = {name: torch.arange(1 << 18) + float(name[1:]) for name in shapes}
    live = {name: (-tensor if rank else tensor).to(device) for name, tensor in full.items()}
    sides = (None, live) if rank else (live, None)
    plan = pydist.plan_reshard(src, src.with_ranks([1]))
    with pydist.Resharder(plan, group=group, keep_mapped=keep_mapped) as sync:
        route = sync.run(*sides).routes[1 - rank]
        assert counted(sync.run, *sides)["ipc_opens"] == 0
    assert route == ("direct pull" if keep_mapped else "CUDA IPC")
    assert_same({name: tensor.cpu() for name, tensor in live.items()}, full)


@on_gpus("ab", "AB")
def test_nccl_asks_no_more_in_as_many_rounds(rank, group, device):
    for fp8 in (False, True):
        for verify in (False, True):
            found = assert_no_growth(group, device, 256, fp8=fp8, verify=verify)
            assert found["bytes_to_card"] + found["bytes_to_host"] < 1 << 16


@pytest.mark.parametrize("verify", [False, True])
@on_gpus("ab", "AB")
def test_only_changes_and_digests_cross_to_a_deltas_receiver(rank, group, device, verify):
    """The smaller model has a page for each of a leg's turns, and the larger has three."""
    found = assert_no_growth(group, device, 1024, delta=True, verify=verify, staging_bytes=8 << 20)
    nbytes = 2 * 3072 * 512 * 2
    assert found["bytes_to_host"] < nbytes * (0.001 if rank else 0.1)
    if rank:
        assert found["bytes_to_card"] < nbytes * 0.07  # An address and a value for each change.


@on_gpus("ab", "AB")
def test_a_mirror_is_not_taken_on_trust(rank, group, device):
    model = pydist.ModelSpec.from_shapes({"a": (501, 77), "b": (3,)}, dtypes={"b": "float16"})
    one = pydist.TorchLayout(model=model)
    plan = pydist.plan_reshard(one, one.with_ranks([1]))
    full, live = realistic(model), pydist.allocate(one, 0, device=device)
    with pydist.Resharder(plan, group=group, staging_bytes=1 << 20, delta=True) as sync:
        for seed in range(6):
            full = stepped(full, seed, 0.01)
            if rank and seed > 3:
                live["a"][100 * seed, 5] = 7
            source = {name: tensor.to(device) for name, tensor in full.items()}
            sync.run(*((None, live) if rank else (source, None)))
            if rank:
                assert_same({name: tensor.cpu() for name, tensor in live.items()}, full)
