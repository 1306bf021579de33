"""Quantising and dequantising on the way, against the same done to whole tensors."""

import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pydist
from pydist import (
    BlockFp8,
    MegatronLayout,
    PydistError,
    Resharder,
    TorchLayout,
    VllmLayout,
    plan_reshard,
)
from tests.fp8 import FP8, SMALL, dequantized, quantize, quantized, realistic
from tests.models import assert_same, expected, spec, spoiled
from tests.ranks import on_ranks
from tests.reshard.helpers import both_transports


def simulated(src, dst, full, **options):
    shards = {rank: expected(full, src, rank) for rank in src.ranks}
    return pydist.simulate(plan_reshard(src, dst), shards, **options)


SOURCES = [
    lambda model: TorchLayout(model=model),
    lambda model: TorchLayout(model=model, dp=7, fsdp=True),
    lambda model: TorchLayout(model=model, dp=2, tp=3, fsdp=True, ranks=range(2, 8)),
    lambda model: TorchLayout(model=model, dp=2, tp=3),
    lambda model: MegatronLayout(model=model, tp=2, dp=2),
    lambda model: VllmLayout(model=model, tp=2, dp=2),
]
TARGETS = [
    lambda model: TorchLayout(model=model, pp=2),
    lambda model: VllmLayout(model=model, tp=2, dtype="bfloat16"),
    lambda model: VllmLayout(model=model, tp=2, dp=2, expert_parallel=True, ranks=range(3, 7)),
    lambda model: VllmLayout(model=model, expert_multiple=16),
]


@pytest.mark.slow
@settings(max_examples=40)
@given(
    st.sampled_from(["llama", "qwen3_moe", "gpt2", "glm4_moe"]),
    st.sampled_from(SOURCES),
    st.sampled_from(TARGETS),
    st.sampled_from(["float32", "bfloat16", "float16", "float64"]),
    st.sampled_from([SMALL, BlockFp8(block=(2, 4), power_of_two=True), BlockFp8(block=(4, 3))]),
    st.sampled_from([6000, 1 << 20]),
)
def test_codes_and_scales_owe_nothing_to_the_layouts(kind, source, target, dtype, scheme, staging):
    model = spec(kind, dtype=dtype)
    src, full = source(model), realistic(model)
    try:
        dst = target(model).quantized(scheme)
    except PydistError:
        assert scheme.block == (4, 3)
        return
    coded = quantized(full, dst.model, scheme)
    for rank, got in simulated(src, dst, full, staging_bytes=staging).items():
        assert_same(got, expected(coded, dst, rank))
    coded = {n: x.to(getattr(torch, dst.model.dtype_of(n))) for n, x in coded.items()}
    for rank, got in simulated(dst, src, coded, staging_bytes=staging).items():
        assert_same(got, expected(dequantized(coded, scheme.block), src, rank))


def test_what_an_engine_holds():
    model = spec("qwen3_moe", hidden_size=22, dtype="bfloat16")
    layout = VllmLayout(model=model, tp=4, expert_parallel=True).quantized(SMALL)
    tensors, layer = pydist.allocate(layout, 3), "model.layers.0."
    coded = {
        name.removeprefix(layer) for name, x in tensors.items() if x.dtype == FP8 and layer in name
    }
    scales = {name: tuple(tensors[f"{layer}{name}_scale_inv"].shape) for name in coded}
    assert scales == {
        "self_attn.qkv_proj.weight": (4, 6),
        "self_attn.o_proj.weight": (6, 2),
        "mlp.experts.routed_experts.w13_weight": (1, 12, 6),
        "mlp.experts.routed_experts.w2_weight": (1, 6, 6),
    }
    full, src = realistic(model), TorchLayout(model=model, dp=3, fsdp=True)
    got = simulated(src, layout, full)[3]
    qkv = [quantize(full[f"{layer}self_attn.{x}_proj.weight"], SMALL)[1] for x in "qkv"]
    assert got[f"{layer}self_attn.qkv_proj.weight_scale_inv"].equal(
        torch.cat([qkv[0][6:], qkv[1][1:], qkv[2][1:]])
    )
    renamed = layout.with_ranks(range(4, 8)).renamed(str.upper)
    assert (
        pydist.Layout.from_json(renamed.to_json()) == pickle.loads(pickle.dumps(renamed)) == renamed
    )
    plain, half = (
        plan_reshard(src, x.with_ranks(range(4, 8))).summary() for x in (layout.base, layout)
    )
    codes, scales = ([x for x in tensors.values() if x.dtype == t] for t in (FP8, torch.float32))
    saved = sum(x.nbytes for x in codes) - sum(x.nbytes for x in scales)
    assert plain.moved_bytes - half.moved_bytes == 4 * saved


@pytest.mark.parametrize(
    ("layout", "scheme", "message"),
    [
        (VllmLayout(model=spec(), tp=8), SMALL, "would cut a 4 x 4 block of .*use tp=1, 2, 4, or"),
        (TorchLayout(model=spec(), dp=2, fsdp=True), SMALL, "would cut .*use dp=1"),
        (
            VllmLayout(model=spec()),
            BlockFp8(block=(5, 5)),
            "qkv_proj.weight would put a ragged edge",
        ),
        (VllmLayout(model=spec()), BlockFp8(block=(4, 4), skip="*k_proj*"), "both or neither"),
        (VllmLayout(model=spec()), BlockFp8(only="*norm*"), "matches no linear weight"),
        (VllmLayout(model=spec()), BlockFp8(skip="*.q.*"), "in skip matches no tensor"),
        (VllmLayout(model=spec()).quantized(SMALL), SMALL, "quantised already"),
        (TorchLayout(model=pydist.ModelSpec.from_shapes({"w": (4, 4)})), SMALL, "name them"),
    ],
)
def test_refusals(layout, scheme, message):
    with pytest.raises(PydistError, match=message):
        layout.quantized(scheme)


def test_between_quantised_layouts_bits_move_as_they_are():
    model = spec()
    src, dst = (
        x.quantized(SMALL) for x in (VllmLayout(model=model, tp=4), TorchLayout(model=model))
    )
    coded = quantized(realistic(model), src.model, SMALL)
    assert_same(simulated(src, dst, coded)[0], expected(coded, dst, 0))
    with pytest.raises(PydistError, match="go through a plain layout"):
        plan_reshard(src, TorchLayout(model=model).quantized(BlockFp8(block=(2, 2))))


def test_only_takes_the_scales_along_and_one_plan_feeds_both_kinds():
    model, name = spec(), "model.layers.1.mlp.down_proj.weight"
    src, full = TorchLayout(model=model, dp=3, fsdp=True), realistic(model)
    plain = TorchLayout(model=model, ranks=[3])
    plan = plan_reshard(src, [plain, plain.quantized(SMALL).with_ranks([4])], only=name)
    got = pydist.simulate(
        plan, {rank: {name: expected(full, src, rank)[name]} for rank in range(3)}
    )
    assert_same(got[3], {name: full[name]})
    assert_same(
        got[4], dict(zip((name, f"{name}_scale_inv"), quantize(full[name], SMALL), strict=True))
    )


def test_strided_tensors_and_a_stack_of_matrices():
    full = {"w": torch.randn(300, 3, 260).permute(1, 2, 0), "b": torch.randn(3)}
    src, scheme = pydist.layout_of(full), BlockFp8(only="*")
    dst = src.quantized(scheme)
    target = dict(pydist.allocate(dst, 0)) | {"w": torch.empty(3, 300, 260, dtype=FP8).mT}
    Resharder(plan_reshard(src, dst)).run(full, target, verify=True)
    assert_same(target, quantized(full, dst.model, scheme))


@both_transports
@on_ranks(3)
def test_between_processes(rank, transport):
    model = spec(hidden_size=200, intermediate_size=512, head_dim=128, dtype="bfloat16")
    src = TorchLayout(model=model, dp=3, fsdp=True)
    dst = VllmLayout(model=model, tp=2, ranks=[1, 2]).quantized(scheme := BlockFp8())
    sync = Resharder(plan_reshard(src, dst), transport=transport, staging_bytes=1 << 18)
    target = pydist.allocate(dst, rank) if rank else {}
    for seed in (1, 2):
        source = pydist.shard_state_dict(full := realistic(model, seed), src, rank)
        assert sync.run(source, spoiled(target), verify=seed == 2).staging_bytes <= 1 << 18
        wanted = expected(quantized(full, dst.model, scheme), dst, rank) if rank else {}
        assert_same(target, wanted)
    with pytest.raises(PydistError, match="blend cannot go with quantised"):
        sync.run(source, target, blend=0.5)
    source, name = (
        pydist.shard_state_dict(realistic(model, 3), src, rank),
        "model.layers.1.mlp.up_proj.weight",
    )
    for value in (torch.nan, -torch.inf):
        source[name][-1, -1] = value if rank == 0 else 1
        with pytest.raises(
            (PydistError, pydist.RankError), match=f"{name} has a NaN or an"
        ) as caught:
            sync.run(source, target)
        assert caught.value.destination == "untouched"
        assert_same(target, wanted)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("power_of_two", [False, True])
def test_every_16_bit_value(dtype, power_of_two):
    values = torch.arange(-(2**15), 2**15).short().view(dtype).nan_to_num(0, 0, 0)
    order = (values.float().abs().clamp_min(1e-30).log2() + 20 * torch.rand(4, 2**16)).argsort()
    full, scheme = (
        {"w": values[order].view(-1, 128)},
        BlockFp8(block=(2, 128), only="w", power_of_two=power_of_two),
    )
    dst = pydist.layout_of(full).quantized(scheme)
    assert_same(pydist.shard_state_dict(full, dst, 0), quantized(full, dst.model, scheme))
