import gc
import os
import pickle
import tracemalloc
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import pydist
from pydist import MegatronLayout, ModelSpec, Resharder, TorchLayout, VllmLayout, plan_reshard
from tests.models import assert_same, config, expected, spec, spoiled, transformers_model, weights
from tests.ranks import on_ranks
from tests.reshard.helpers import both_transports, one_way, sides, sync
from tests.strategies import zero_layout


@both_transports
@on_ranks(4)
def test_same_overlapping_and_disjoint_ranks(rank, transport):
    dense, sparse = spec("gpt2"), spec("qwen3_moe", tie_word_embeddings=True)
    for src, dst in [
        (TorchLayout(model=dense, dp=2, tp=2, fsdp=True), VllmLayout(model=dense, tp=2, pp=2)),
        (
            TorchLayout(model=dense, dp=3, fsdp=True),
            MegatronLayout(model=dense, tp=2, ranks=[3, 2]),
        ),
        (zero_layout(dense, [3, 0, 1]), VllmLayout(model=dense, ranks=[2], dtype="bfloat16")),
        (MegatronLayout(model=sparse, pp=2, dp=2, ep=2), VllmLayout(model=sparse, tp=4)),
    ]:
        for staging_bytes in (3000, 1 << 20):
            report = sync(
                rank, src, dst, transport=transport, staging_bytes=staging_bytes, verify=True
            )
            assert report.staging_bytes <= staging_bytes
            assert not (report.shared_peers if transport == "p2p" else report.messages)


@pytest.mark.slow
@both_transports
@on_ranks(4)
def test_a_swap_a_local_copy_and_an_idle_rank_on_first_use(rank, transport):
    model = ModelSpec.from_shapes({"w": (3 * 1024, 2048)}, split_dims={"w": 0})
    src = TorchLayout(model=model, tp=3)
    report = sync(rank, src, src.with_ranks([1, 0, 2]), transport=transport)
    assert (report.received_bytes >> 20, report.kept_bytes >> 20) == [
        (8, 0),
        (8, 0),
        (0, 8),
        (0, 0),
    ][rank]


@both_transports
@on_ranks(2)
def test_mixed_dtypes_arrive_bit_for_bit(rank, transport):
    dtypes = {"a": "bfloat16", "b": "float32", "c": "bool", "d": "int64", "e": "float8_e5m2"}
    src, dst = one_way({"a": [5], "b": [2], "c": [3], "d": [], "e": [7]}, dtypes=dtypes)
    source, target = spoiled(pydist.allocate(src, 0)), pydist.allocate(dst, 1)
    Resharder(plan_reshard(src, dst), transport=transport).run(
        *[(source, None), (None, target)][rank], verify=True
    )
    for name in dtypes if rank else ():
        assert (
            target[name].view(-1).view(torch.uint8).equal(source[name].view(-1).view(torch.uint8))
        )


@both_transports
@on_ranks(2)
def test_strides_that_change_between_runs(rank, transport):
    src, dst = one_way({"w": (400, 300), "v": (400,)})
    full, resharder = weights(src.model), Resharder(plan_reshard(src, dst), transport=transport)
    for strided in (False, True, False):
        block = torch.full((400, 302) if strided else (302, 400), -1.0)
        target = (
            {"w": block[:, 2:], "v": block[:, 0]}
            if strided
            else {"w": block[2:].view(400, 300), "v": block[0]}
        )
        source = {"w": full["w"].T.contiguous().T, "v": full["v"]} if strided else full
        resharder.run(*[(source, None), (None, target)][rank], verify=True)
        if rank:
            assert_same(target, full)
            assert (block == -1).sum() == 400


@pytest.mark.slow
@on_ranks(2)
def test_lengths_beyond_32_bits(rank):
    src, dst = one_way({"w": [2**31 + 64]}, dtype="uint8")
    data, marks = torch.empty(2**31 + 64, dtype=torch.uint8), [0, 2**31 - 1, 2**31, 2**31 + 63]
    for value, transport in enumerate(["p2p", "shared"], 1):
        markers = torch.arange(4, dtype=torch.uint8) + 10 * value
        data[marks] = markers * (rank == 0)
        Resharder(plan_reshard(src, dst), transport=transport).run(
            *[({"w": data}, None), (None, {"w": data})][rank]
        )
        assert data[marks].equal(markers)


@pytest.mark.slow
@on_ranks(2)
def test_modules_as_they_really_are(rank):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    class WithExtraState(nn.Module):
        def get_extra_state(self):
            return {"not": "a tensor"}

    values = config(hidden_size=16, tie_word_embeddings=True)
    module, layout = (
        transformers_model(values, seed=rank),
        TorchLayout(model=ModelSpec.from_hf_config(values)),
    )
    module.model.layers[0] = checkpoint_wrapper(module.model.layers[0])
    module.model.norm.register_buffer("_k_scale", torch.tensor(float(rank)))
    module.extra = WithExtraState()
    wrapped = torch.compile(module) if rank == 0 else nn.ModuleDict({"module": module})
    resharder = Resharder(plan_reshard(layout, layout.with_ranks([1])))
    address, version = module.lm_head.weight.data_ptr(), module.lm_head.weight._version
    report = resharder.run(*[(wrapped, None), (None, wrapped)][rank])
    assert sorted(name.rpartition(".")[2] for name in report.ignored) == [
        "_extra_state",
        "_k_scale",
    ]
    assert module(torch.arange(5)[None]).logits.equal(
        transformers_model(values)(torch.arange(5)[None]).logits
    )
    assert (module.model.norm._k_scale, module.lm_head.weight.data_ptr()) == (rank, address)
    assert module.lm_head.weight._version > version or rank == 0


@on_ranks(2)
def test_buffers_and_parameters_that_leave_the_flat_buffer(rank):
    module = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    pydist.flatten_module(module)
    src = pydist.layout_of(module if rank == 0 else None)
    resharder = Resharder(plan_reshard(src, src.with_ranks([1])))
    for step in (1, 2):
        module[0].weight.data = torch.full((2, 3), step * (1.0 - rank))
        if rank == 0:
            module(torch.randn(4, 3))
        resharder.run(*[(module, None), (None, module)][rank])
        assert (module[0].weight.eq(step).all(), module[1].num_batches_tracked) == (True, step)
        assert_same(module.state_dict(), pydist.share(module.state_dict()))
        # Offloading frees storage in place, which a copy through `Tensor.numpy()` would prevent.
        module[0].weight.untyped_storage().resize_(0)


def test_one_name_of_a_tie_is_enough_and_untied_twins_are_both_written():
    layout = TorchLayout(model=ModelSpec.from_shapes({"w": [3]}, tied={"head": "w"}))
    resharder, values = Resharder(plan_reshard(layout, layout)), torch.arange(3.0)
    target = {"w": torch.zeros(3), "head": torch.zeros(3)}
    resharder.run({"head": values}, target)
    assert_same(target, {"w": values, "head": values})
    with pytest.raises(pydist.PydistError, match="head differs from the tensor that it is tied to"):
        resharder.run({"w": values, "head": values + 1}, target)


@on_ranks(2)
def test_a_subset_leaves_the_rest_alone(rank):
    actor, critic = spec(), spec(architectures=["LlamaForSequenceClassification"], num_labels=1)
    src, dst = TorchLayout(model=actor, dp=2, fsdp=True), VllmLayout(model=critic, tp=2)
    for only in ("model.*", ["*.k_proj.weight"]):
        new, old = weights(actor), weights(critic, 50_000)
        target = {n: nn.Parameter(t) for n, t in pydist.shard_state_dict(old, dst, rank).items()}
        report = Resharder(plan_reshard(src, dst, only=only)).run(
            pydist.shard_state_dict(new, src, rank), target
        )
        chosen = {
            n: t for n, t in new.items() if (n in old if only == "model.*" else "k_proj" in n)
        }
        assert_same(target, expected(old | chosen, dst, rank))
        assert len(report.written) == (len(target) - 1 if only == "model.*" else 2)


@on_ranks(2)
def test_configs_may_differ_in_what_moves_no_byte(rank):
    layout = TorchLayout(model=spec(transformers_version=str(rank)), tp=2)
    assert sync(rank, layout, layout.with_ranks([1, 0])).received_bytes > 0


@pytest.mark.slow
@on_ranks(2)
def test_tiny_tensors_share_messages(rank):
    src, dst = one_way({f"t{i}": [3] for i in range(2000)})
    assert sync(rank, src, dst, transport="p2p").messages == [1, 0][rank]


@pytest.mark.slow
@both_transports
@on_ranks(2)
def test_nothing_leaks(rank, transport):
    def usage():
        gc.collect()
        return len(os.listdir("/proc/self/fd")), Path("/proc/self/maps").read_text().count(
            "/dev/shm/#"
        )

    src, dst = TorchLayout(model=spec(), dp=2, fsdp=True), VllmLayout(model=spec(), tp=2)
    source, target = sides(src, dst, rank, weights(spec()))
    pydist.barrier()  # The group's first call makes its connections.
    before, resharder = usage(), Resharder(plan_reshard(src, dst), transport=transport)
    tracemalloc.start()
    for run in range(200):
        resharder.run(source, target)
        if run == 1:
            second, memory = usage(), tracemalloc.get_traced_memory()[0]
    assert usage() == second
    assert tracemalloc.get_traced_memory()[0] - memory < 50_000
    if rank == 0:
        resharder.release()
        assert usage() == before
    resharder.run(source, spoiled(target))
    assert_same(target, expected(weights(spec()), dst, rank))
    resharder.close()
    assert usage() == before
    with pytest.raises(pydist.PydistError, match="closed"):
        resharder.run(source, target)


@on_ranks(3)
def test_a_subgroup_counts_its_own_ranks(rank):
    group = dist.new_group([1, 2])
    if rank:
        assert sync(rank - 1, *one_way({"w": (3, 2)}), group=group, transport="p2p").p2p_peers == (
            2 - rank,
        )


def test_a_copy_of_a_resharder_that_has_run_works():
    layout = TorchLayout(model=spec())
    source, target = sides(layout, layout, 0, full := weights(spec()))
    (resharder := Resharder(plan_reshard(layout, layout))).run(source, target)
    pickle.loads(pickle.dumps(resharder)).run(source, spoiled(target))
    assert_same(target, full)
