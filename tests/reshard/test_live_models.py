import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import pydist
from pydist import (
    Layout,
    ModelSpec,
    PydistError,
    RankError,
    Resharder,
    TorchLayout,
    VllmLayout,
    layout_of,
    plan_reshard,
)
from tests import ranks
from tests.models import assert_same, config, expected, spec, spoiled, transformers_model, weights
from tests.ranks import on_ranks
from tests.reshard.helpers import sides


def network(seed, width):
    torch.manual_seed(seed)
    module = nn.Sequential(
        nn.Linear(3, width), nn.Linear(width, 5), nn.BatchNorm1d(5), nn.Linear(5, 1)
    )
    module[2].running_mean.normal_()
    return module


def parallel(module, scheme):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    if "tp" in scheme:
        parallelize_module(module, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    if scheme != "tp":
        over = {"hsdp": mesh, "fsdp over tp": mesh["dp"]}.get(scheme, init_device_mesh("cpu", (4,)))
        fully_shard(
            module,
            mesh=over,
            ignored_params=set(module[3].parameters()) if "head" in scheme else None,
        )
    return module


@pytest.mark.slow
@on_ranks(4)
def test_any_pytorch_model_syncs_both_ways(rank):
    for scheme in ("fsdp", "fsdp with a plain head", "hsdp", "tp", "fsdp over tp"):
        for width in (6, 9, 1):
            live, plain = parallel(network(0, width), scheme), network(1, width)
            layout = Layout.from_json(layout_of(live).to_json())
            whole = layout_of(plain if rank == 3 else None)
            own = plain if rank == 3 else None
            Resharder(plan_reshard(layout, whole)).run(live, own, verify=True)
            if own:
                assert_same(plain.state_dict(), network(0, width).state_dict())
            Resharder(plan_reshard(whole, layout)).run(own and network(2, width), live)
            gathered = {
                n: t.full_tensor() if isinstance(t, DTensor) and width == 6 else t
                for n, t in live.state_dict().items()
            }
            for name, tensor in gathered.items():
                wanted = network(2, width).state_dict()
                if isinstance(tensor, DTensor):
                    tensor, wanted = tensor.to_local(), expected(wanted, layout, rank)
                assert tensor.flatten().equal(wanted[name].flatten()), (scheme, width, name)


@on_ranks(4)
def test_torch_layout_is_what_fsdp2_over_tp_really_holds(rank):
    values = config(hidden_size=24, intermediate_size=50, vocab_size=51, attention_bias=True)
    module = transformers_model(values)
    full = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    styles = {
        f"model.layers.*.*.{n}_proj": ColwiseParallel() for n in ("q", "k", "v", "gate", "up")
    }
    styles |= {f"model.layers.*.*.{n}_proj": RowwiseParallel() for n in ("o", "down")}
    styles |= {"model.embed_tokens": RowwiseParallel(), "lm_head": ColwiseParallel()}
    with pytest.warns(UserWarning, match="plan"):
        parallelize_module(module, mesh["tp"], styles)
    fully_shard(module, mesh=mesh["dp"])
    layout = TorchLayout(model=ModelSpec.from_hf_config(values), dp=2, tp=2, fsdp=True)
    assert_same(
        {n: t.to_local() for n, t in module.state_dict().items()}, expected(full, layout, rank)
    )
    assert layout_of(module, model=layout.model).pieces(rank) == layout.pieces(rank)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
@on_ranks(3)
def test_fused_experts_under_fsdp2_after_a_forward_pass(rank, family, tmp_path):
    values, tokens = config(family, hidden_size=16, tie_word_embeddings=True), torch.arange(9)[None]
    module = transformers_model(values)
    if rank == 0:
        module.save_pretrained(tmp_path / "theirs")
    for part in (*module.model.layers, module):
        fully_shard(part)
    logits = module(tokens).logits
    model = pydist.read_model(tmp_path / "theirs")
    src, dst = layout_of(module, model=model), VllmLayout(model=model, tp=2, expert_parallel=True)
    assert set(src.pieces(rank)) == set(TorchLayout(model=model, dp=3, fsdp=True).pieces(rank))
    engine = spoiled(pydist.allocate(dst, rank)) if rank < 2 else None
    Resharder(plan_reshard(src, dst)).run(module, engine)
    if engine:
        assert_same(engine, pydist.load_checkpoint(tmp_path / "theirs", dst))
    for param in module.parameters():
        nn.init.zeros_(param)
    assert not module(tokens).logits.any()
    Resharder(plan_reshard(dst, src)).run(engine, module)
    assert module(tokens).logits.equal(logits)
    pydist.save_checkpoint(tmp_path / "ours", src, module)
    assert (
        type(transformers_model(values))
        .from_pretrained(tmp_path / "ours")(tokens)
        .logits.equal(logits)
    )


@on_ranks(4)
def test_placements_are_read_or_refused(rank):
    mesh, values = init_device_mesh("cpu", (2, 2)), torch.arange(72.0).view(8, 9)
    for placements in (
        [Shard(0), Shard(0)],
        [Shard(1), Shard(0)],
        [Replicate(), _StridedShard(0, split_factor=2)],
    ):
        tensor = distribute_tensor(values, mesh, placements, src_data_rank=None)
        assert expected({"w": values}, layout_of({"w": tensor}), rank)["w"].equal(tensor.to_local())

    def local(*placements, rows=2):
        return {
            "w": DTensor.from_local(
                values[:rows], mesh, placements, shape=values.shape, stride=(9, 1)
            )
        }

    for tensors, message in [
        (local(Partial(), Replicate(), rows=8), "w has the placement Partial"),
        (local(_StridedShard(0, split_factor=4), Shard(0)), "w: a strided shard"),
        (local(Shard(0), Shard(0), rows=3), r"local shape \(3, 9\)"),
        ({"w": values[: rank + 1]}, "plain tensor counts as replicated"),
    ]:
        with pytest.raises(PydistError, match=message):
            layout_of(tensors)
    layout = TorchLayout(
        model=ModelSpec.from_shapes({"w": (8, 9)}, split_dims={"w": 0}), dp=2, tp=2, fsdp=True
    )
    with pytest.raises((PydistError, RankError), match="placements .* but the layout says"):
        Resharder(plan_reshard(layout, layout)).run(
            local(Shard(0), Shard(0)), pydist.allocate(layout, rank)
        )
    with pytest.raises(PydistError, match="no place for the parameters v"):
        layout_of({"w": values, "v": nn.Parameter(values + 1)}, model=layout.model)


def separate_job(rank, ports):
    """Ranks 0 and 1 are a trainer and 2 and 3 an engine, each with a default group of its own."""
    job, own = divmod(rank, 2)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{ports[job]}", rank=own, world_size=2)
    mine = (
        VllmLayout(model=spec(), tp=2, ranks=[2, 3])
        if job
        else TorchLayout(model=spec(), dp=2, fsdp=True)
    )
    for transport in ("p2p", "auto"):
        with pydist.connect("127.0.0.1", ports[2], rank=rank, world_size=4, timeout=60) as group:
            src, dst = (
                Layout.from_json(pydist.share(mine.to_json(), r, group=group)) for r in (0, 2)
            )
            source, target = sides(src, dst, rank, weights(spec()))
            with Resharder(plan_reshard(src, dst), group=group, transport=transport) as resharder:
                resharder.run(source, target)
            assert pydist.average([rank], group=group) == [1.5]
            pydist.barrier(group=group)
        if job:
            assert_same(target, expected(weights(spec()), dst, rank))
        with pytest.raises(PydistError, match="closed"):
            pydist.share(group=group)
        ports[2] = ports[3]
    dist.all_reduce(total := torch.tensor(rank))
    return total.item(), pydist.get_global_rank(), pydist.get_world_size()


@pytest.mark.slow
def test_separate_jobs_swap_layouts_and_sync():
    results = ranks.run(4, separate_job, [ranks.free_port() for _ in range(4)], group=None)
    assert results == [(1, 0, 2), (1, 1, 2), (5, 0, 2), (5, 1, 2)]


def join_badly(rank, port):
    with pytest.raises((RankError, PydistError)) as caught:
        pydist.connect("127.0.0.1", port, rank=rank, world_size=2 + rank, timeout=2)
    return str(caught.value)


@pytest.mark.slow
def test_a_connection_that_cannot_form():
    first, second = ranks.run(2, join_badly, ranks.free_port(), group=None)
    assert "could not meet all 2 ranks" in first
    assert "3 here, but 2 on rank 0" in second
