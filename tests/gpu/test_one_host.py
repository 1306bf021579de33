"""Ranks of one host: direct pull, CUDA IPC, and what they hold between runs."""

import warnings
from unittest import mock

import pytest
import torch

import pydist
from pydist import RankError, TorchLayout, VllmLayout
from pydist.reshard.transports.direct_read import DirectRead
from tests import card
from tests.gpu.cards import OneToOne, never_pull, on_gpus, simulated, sync
from tests.models import spec

pytestmark = pytest.mark.gpu
PULL, IPC = "direct pull", "CUDA IPC"
MODEL = spec("gpt2", n_embd=64, vocab_size=501)
SRC, DST = (
    TorchLayout(model=MODEL, dp=2, fsdp=True),
    VllmLayout(model=MODEL, tp=2, dtype="bfloat16"),
)


@on_gpus("aa", "AA")
def test_every_route_between_two_processes_on_a_card(rank, group, device):
    with torch.cuda.device(device):
        for places, transport, route in [
            ((device, device), "auto", PULL),
            (("cpu", device), "auto", IPC),
            ((device, "cpu"), "auto", PULL),
        ]:
            assert sync(group, SRC, DST, places, transport=transport).routes == {1 - rank: route}
    assert sync(group, SRC, DST, device, transport="p2p").routes == {1 - rank: "gloo"}


@on_gpus("ab", "AA")
def test_every_route_between_two_cards(rank, group, device):
    assert sync(group, SRC, DST, device).routes == {1 - rank: PULL}
    assert sync(group, SRC, DST, device, transport="p2p").routes == {1 - rank: "NCCL"}
    never_pull()
    assert sync(group, SRC, DST, device).routes == {1 - rank: IPC}


@on_gpus("aa", "AA")
def test_expandable_segments_go_through_buffers(rank, group, device):
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    with pytest.warns(RuntimeWarning, match="expandable segments"):
        assert sync(group, SRC, DST, device).routes == {1 - rank: IPC}


@on_gpus("aa", "AA")
def test_routes_follow_the_tensors_to_another_device(rank, group, device):
    pair, cpu = OneToOne(group), torch.device("cpu")
    with torch.cuda.device(device):
        routes = [pair.step(place, first) for first, place in enumerate([cpu, device, cpu])]
    assert routes == ["shared memory", PULL, "shared memory"]


@on_gpus("aa", "AA")
def test_a_source_that_another_stream_is_still_writing(rank, group, device):
    pair, tensor = OneToOne(group), torch.zeros(1 << 18, device=device)
    for value in (1.0, 2.0, 3.0):
        new = torch.full_like(tensor, -1 if rank else value)
        with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**7)
            tensor.copy_(new)
        pair.resharder.run(*pair.sides(tensor))
        assert tensor.eq(value).all()


def taken_bytes(group, device):
    """On the fullest card, once both ranks have emptied their caches."""
    torch.cuda.empty_cache()
    pydist.barrier(group=group)
    free, total = torch.cuda.mem_get_info(device)
    return max(pydist.share(total - free, source, group=group) for source in (0, 1))


@pytest.mark.parametrize("how", ["pulled", "kept", "staged"])
@on_gpus("aa", "AA")
def test_no_mapping_is_stale_and_the_memory_comes_back(rank, group, device, how):
    if how == "staged":
        never_pull()
    pair = OneToOne(group, 1 << 23, keep_mapped=how == "kept")
    pair.step(device, 0)
    pair.resharder.release()
    before = taken_bytes(group, device)
    for first in (1, 2, 3):
        assert pair.step(device, first) == (IPC if how == "staged" else PULL)
        is_held = taken_bytes(group, device) - before > 16 << 20
        assert (is_held, pair.report.staging_bytes > 0) == (how != "pulled", how == "staged")
    pair.resharder.release()
    assert taken_bytes(group, device) - before < 16 << 20


@on_gpus("aa", "AA")
def test_release_keeps_the_callers_cache_and_the_compiled_copies(rank, group, device):
    never_pull()
    pair = OneToOne(group, staging_bytes=1 << 18)
    pair.step(device, 0)
    torch.empty(64 << 20, dtype=torch.uint8, device=device)
    pair.resharder.release()
    assert torch.cuda.memory_reserved(device) >= 64 << 20
    with mock.patch("pydist.reshard.connections.Program", side_effect=AssertionError):
        assert pair.step(device, 1) == IPC


@simulated
@on_gpus("aa", "AA")
def test_a_pull_waits_for_the_device_once_however_many_allocations(rank, group, device):
    mine = {f"w{i}": torch.zeros(3 << 20, device=device) for i in range(4)}
    layout = pydist.TorchLayout(model=pydist.layout_of(mine, group=group).model)
    resharder = pydist.Resharder(pydist.plan_reshard(layout, layout.with_ranks([1])), group=group)
    resharder.run(*([None, mine] if rank else [mine, None]))
    state = card.state()
    state.device_waits = state.ipc_opens = 0
    resharder.run(*([None, mine] if rank else [mine, None]))
    assert (state.device_waits, state.ipc_opens, state.mappings) == (1, 4 * rank, 0)


@on_gpus("aa", "AA")
def test_a_run_that_fails_leaves_no_copy_behind_on_closed_mappings(rank, group, device):
    def copy_and_fail(self, run, copy=DirectRead.begin):
        copy(self, run)
        raise MemoryError

    mock.patch.object(DirectRead, "begin", copy_and_fail).start()
    with pytest.raises((MemoryError, RankError)):
        OneToOne(group).step(device, 0)
    torch.cuda.synchronize(device)


def routes_and_warnings(pair, device, steps):
    with warnings.catch_warnings(record=True, action="always") as caught:
        routes = [pair.step(device, first) for first in steps]
    return routes, [str(each.message) for each in caught]


@on_gpus("aa", "AA")
def test_a_pull_that_copies_nothing_does_not_pass_its_trial_on_zeros(rank, group, device):
    mock.patch("pydist.reshard.transports.direct_read.CopyTable").start()
    pair, tensor = OneToOne(group), torch.zeros(1 << 18, device=device)
    with warnings.catch_warnings(action="ignore"):
        assert pair.resharder.run(*pair.sides(tensor)).routes == {1 - rank: IPC}


@simulated
@pytest.mark.parametrize("right_runs", [0, 1])
@on_gpus("aa", "AA")
def test_wrong_values_are_sent_again_by_slower_routes(rank, group, device, right_runs):
    pair = OneToOne(group)
    assert routes_and_warnings(pair, device, range(right_runs)) == ([PULL] * right_runs, [])
    card.state().ipc_fault = True
    routes, told = routes_and_warnings(pair, device, (5, 6, 7))
    assert routes == ["shared memory"] * 3
    text = "w on rank 1 differs from w on rank 0, so it was sent again by a slower route"
    assert told == [f"by {PULL}, {text}", f"by {IPC}, {text}"]


@simulated
@on_gpus("aa", "AA")
def test_only_the_first_runs_and_the_first_after_release_are_proven(rank, group, device):
    pair, launches = OneToOne(group), []
    pair.step(device, 0)
    for step in range(1, 5):
        if step == 3 and rank:
            pair.resharder.release()
        card.state().launches = 0
        pair.step(device, step)
        launches.append(card.state().launches)
    assert launches[0] > launches[1] == launches[3] < launches[2], launches
