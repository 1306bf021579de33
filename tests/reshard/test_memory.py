"""A tensor's memory is checked on every run, and is left as its owner has left it."""

import time

import pytest
import torch
from torch import Tensor, UntypedStorage
from torch.distributed.fsdp._fully_shard._fsdp_param import alloc_storage, free_storage
from torch.distributed.utils import _alloc_storage, _free_storage

import pydist
from pydist import PydistError, Resharder, plan_reshard


def resharder_of(weights, **options):
    layout = pydist.layout_of(weights)
    return Resharder(plan_reshard(layout, layout), **options)


def shrink_in_place(tensor, nbytes):
    """What freeing it and allocating less does, whenever the allocator gives the address again."""
    memory = tensor.untyped_storage()
    smaller = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), tensor.device, nbytes
    )
    shaped_like = torch.empty_like(tensor)
    shaped_like.untyped_storage().resize_(0)
    shaped_like.untyped_storage()._swap_data_ptr_(smaller)
    tensor.data = shaped_like
    assert tensor.data_ptr() == memory.data_ptr()
    return memory


@pytest.mark.parametrize("options", [{}, {"delta": True}])
@pytest.mark.parametrize("side", ["source", "destination"])
def test_a_smaller_storage_at_the_same_address_is_refused(side, options):
    source = {f"w{number}": torch.ones(64) for number in range(300)}
    destination = {name: torch.zeros(64) for name in source}
    sync = resharder_of(source, **options)
    sync.run(source, destination)
    for tensor in destination.values():
        tensor.fill_(7)
    memory = shrink_in_place((source if side == "source" else destination)["w299"], 16)
    before = memory.tolist()
    for call in (sync.run, lambda *sides: sync.start(*sides).wait()):
        with pytest.raises(PydistError, match=f"storage of the {side}'s w299 .* too small"):
            call(source, destination)
    assert (memory.tolist(), destination["w0"][0]) == (before, 7)


def test_a_storage_that_is_made_again_as_large_or_larger_is_used():
    source, destination = {"w": torch.ones(64)}, {"w": torch.zeros(64)}
    sync = resharder_of(source)
    for number, nbytes in enumerate((256, 256, 300, 256)):
        destination["w"].untyped_storage().resize_(0).resize_(nbytes)
        source["w"].fill_(number)
        sync.run(source, destination)
        assert destination["w"].equal(source["w"])


def by_length(tensor):
    storage = tensor.untyped_storage()
    storage.resize_(0)
    if not len(storage) and not storage.nbytes():
        storage.resize_(tensor.nbytes)


OFFLOADS = {
    "FSDP2's": lambda tensor: (free_storage(tensor), alloc_storage(tensor)),
    "FSDP1's": lambda tensor: (_free_storage(tensor), _alloc_storage(tensor, tensor.size())),
    "by length": by_length,
    "by the tensor": lambda tensor: (free_storage(tensor), tensor.resize_(64)),
}


@pytest.mark.parametrize("offload", OFFLOADS)
@pytest.mark.parametrize("side", [0, 1])
def test_a_storage_that_is_freed_and_allocated_before_wait_stays_allocated(side, offload):
    sides = {"w": torch.ones(64)}, {"w": torch.zeros(64)}
    tensor, sync = sides[side]["w"], resharder_of(sides[0])
    started = sync.start(*sides)
    while not started.done():
        time.sleep(0.001)
    OFFLOADS[offload](tensor)
    tensor.fill_(5)
    with pytest.raises(PydistError, match="w was given other storage between start"):
        started.wait()
    assert type(tensor.untyped_storage()) is UntypedStorage
    assert (tensor.untyped_storage().nbytes(), tensor.tolist()) == (256, [5] * 64)


def test_a_freed_storage_is_no_source_for_another_sync():
    source = {"w": torch.ones(64)}
    other = resharder_of(source, name="other")
    other.run(source, copy := {"w": torch.zeros(64)})
    started = resharder_of(source).start(source, {"w": torch.zeros(64)})
    free_storage(source["w"])
    with pytest.raises(PydistError, match="has been freed"):
        other.run(source, copy)
    with pytest.raises(PydistError, match="given other storage"):
        started.wait()
    assert source["w"].untyped_storage().data_ptr() == 0


def test_only_the_tensors_of_a_started_sync_cannot_grow():
    source, destination = {"w": torch.ones(64)}, {"w": torch.zeros(64)}
    methods = dict(vars(Tensor)), dict(vars(UntypedStorage))
    started = resharder_of(source).start(source, destination)
    with pytest.raises(PydistError, match="call wait"):
        destination["w"].resize_(8, 9)
    with pytest.raises(PydistError, match="call wait"):
        source["w"].resize_as_(torch.empty(65))
    source["w"].untyped_storage().resize_(256)
    bystander = torch.ones(2).resize_(size=(3, 4)).resize_as_(torch.empty(99))
    assert bystander.untyped_storage().resize_(0).data_ptr() == 0
    started.wait()
    assert destination["w"].equal(source["w"])
    assert (dict(vars(Tensor)), dict(vars(UntypedStorage))) == methods


def test_a_write_to_a_transposed_source_is_seen():
    source, destination = {"w": torch.ones(64, 32).T}, {"w": torch.zeros(32, 64)}
    started = resharder_of(source).start(source, destination)
    source["w"].data.mul_(2)
    with pytest.raises(PydistError, match="w was written between start"):
        started.wait()
