"""With `delta`, the destination always ends with the bits of a dense run."""

import warnings
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pydist
from pydist import ModelSpec, PydistError, Resharder, TorchLayout, VllmLayout, _native, plan_reshard
from pydist.core.dtypes import NAMES
from pydist.core.planning import planner
from pydist.core.planning.pages import PagePatch, form_of
from pydist.reshard.codecs import patches
from tests.delta import patched, stepped
from tests.fp8 import quantized, realistic
from tests.models import assert_same, bits, expected, spec
from tests.ranks import on_ranks

FORMS = sorted({form_of(code) for code in range(len(NAMES))})
MODEL = spec(hidden_size=256, intermediate_size=512, head_dim=128, num_hidden_layers=3)


def round_trip(form, count, share, largest, seed):
    """Returns the patch."""
    random, kind = np.random.default_rng(seed), f"u{form[0]}"
    old, steps = (np.frombuffer(random.bytes(form[0] * count), kind) for _ in "ab")
    steps = steps >> min(largest, 8 * form[0] - 1)
    new = old + np.where(random.random(count) < 0.5, steps, -steps) * (random.random(count) < share)
    base, spent = old.copy(), new.copy()
    patch, changed, _ = _native.make_patch(base.view("u1"), spent.view("u1"), form)
    assert (changed, base.tolist()) == ((old != new).sum(), new.tolist())
    if patch is not None:
        positions = _native.apply_patch((ours := old.copy()).view("u1"), patch, form)
        assert ours.tolist() == patched(old.tolist(), patch, *form) == new.tolist()
        assert positions.tolist() == np.flatnonzero(old != new).tolist()
    return patch


@given(
    st.sampled_from(FORMS), st.integers(0, 700), st.floats(0, 1), st.integers(0, 64), st.integers(0)
)
def test_the_slow_reader_agrees_with_the_codec(form, count, share, largest, seed):
    round_trip(form, count, share, largest, seed)


@pytest.mark.parametrize("form", FORMS)
def test_ordinals_go_on_from_one_tile_of_a_page_to_the_next(form):
    for count in (16383, 16384, 16385, 2 * 16384 + 64, 5 * 16384 + 1):
        for share in (0.0005, 0.03):
            assert round_trip(form, count, share, 8 * form[0] - 2, count)


def test_a_patch_for_a_longer_page_is_refused():
    old, new = np.zeros((2, 40000), np.uint8)
    new[[5, 39999]] = 1
    patch = _native.make_patch(old, new, form := (1, 0, 0))[0]
    for size in (0, 1, 16384, 39999):
        with pytest.raises(PydistError, match="past the end of its page"):
            _native.apply_patch(np.zeros(size, np.uint8), patch, form)


@settings(max_examples=1000)
@given(st.sampled_from(FORMS), st.binary(max_size=60), st.integers(0, 300), st.booleans())
def test_no_bytes_make_the_decoder_leave_its_page(form, noise, at, is_alone):
    memory = np.arange(4096, dtype=np.uint8)
    page, new = memory[1024:3072], memory[1024:3072].copy()
    new[::37] += 1
    real = _native.make_patch(page.copy(), new, form)[0]
    with suppress(PydistError):
        patch = noise if is_alone else real[:at] + noise + real[at + len(noise) :]
        assert _native.apply_patch(page, patch, form).max(initial=0) < 2048 // form[0]
    page[:] = np.arange(2048, dtype=np.uint8)
    assert (memory == np.arange(4096, dtype=np.uint8)).all()


def test_a_position_cannot_lead_outside_its_tensor():
    target, views = np.zeros(9, np.uint8), np.array([[0, 0, 5, 2]])
    for positions, message in (([5], "past the end"), ([1, 4], "outside buffer 0")):
        values, buffers = np.ones(2 * len(positions), np.uint8), _native.Buffers([target])
        with pytest.raises(PydistError, match=message):
            _native.scatter(views, np.array(positions, np.uint32), values, buffers)
    assert not target.any()


@given(st.lists(st.integers(1, 4), min_size=3, max_size=3), st.permutations(range(3)), st.data())
def test_positions_are_found_where_numpy_has_them(shape, order, data):
    offsets = 2 * np.arange(np.prod(shape)).reshape(shape).transpose(order)
    cuts = st.builds(slice, st.just(0), st.integers(1, 4), st.integers(1, 2))
    parts = [offsets[data.draw(st.tuples(cuts, cuts, cuts))] for _ in range(2)]
    views = np.array([[i, 0, *x.shape, *np.array(x.strides) // 4] for i, x in enumerate(parts)])
    places = np.array([(i, offset) for i, x in enumerate(parts) for offset in x.flat])
    positions = sorted(data.draw(st.sets(st.integers(0, len(places) - 1))))
    found = _native.locate(views, np.array(positions, np.uint32), 2, np.full(2, 128, np.uint64))
    assert found.tolist() == places[positions].tolist()


def follow(rank, src, dst, device="cpu", scheme=None, **options):
    """Returns what each step sent, over a dense run."""
    plan = plan_reshard(src, dst, nodes=options.pop("nodes", None))
    sync, shares = Resharder(plan, delta=True, **options), []
    full = realistic(src.model, 0)
    target = pydist.allocate(dst, rank, device=device) if rank in dst.ranks else {}
    for step, share in enumerate([0, 0, 0.01, 0.01, 0.01, 1]):
        full = stepped(full, step, share)
        if step == 4 and rank == dst.ranks[-1]:
            bits(target["model.layers.1.self_attn.o_proj.weight"]).view(-1)[77] += 1
        source = expected(full, src, rank) if rank in src.ranks else {}
        source = {name: x.to(device) for name, x in source.items()}
        call = sync.run if step % 2 else lambda *x, **y: sync.start(*x, **y).wait()
        report = call(source, target, verify=step == 3)
        if target:
            wanted = quantized(full, dst.model, scheme) if scheme else full
            assert_same({name: x.cpu() for name, x in target.items()}, expected(wanted, dst, rank))
        sums = pydist.average({"wire": report.wire_bytes, "dense": report.sent_bytes})
        shares.append(sums["wire"] / sums["dense"])
    return shares


@pytest.mark.parametrize("staging_bytes", [1 << 18, 1 << 22])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@on_ranks(3)
def test_a_step_costs_little_and_a_stray_write_its_page(rank, dtype, staging_bytes):
    torch.set_num_threads(1 + rank)
    src = TorchLayout(model=MODEL, dp=3, fsdp=True)
    dst = VllmLayout(model=MODEL, tp=2, ranks=[1, 2], dtype=dtype)
    first, same, step, verified, strayed, every = follow(
        rank, src, dst, staging_bytes=staging_bytes
    )
    assert (0.99 < first < 1.02, same < 0.005, step < 0.03, verified < 0.03) == (True,) * 4
    assert (strayed < 0.1, 0.99 < every < 1.02) == (True, True)


@on_ranks(4)
def test_relays_pass_block_fp8_patches_on(rank):
    mock.patch.object(planner, "WAVE_BYTES", 1 << 16).start()
    src, scheme = TorchLayout(model=MODEL), pydist.BlockFp8()
    dst = VllmLayout(model=MODEL, dp=3, ranks=[1, 2, 3]).quantized(scheme)
    shares = follow(rank, src, dst, scheme=scheme, nodes=range(4), staging_bytes=1 << 20)
    assert max(shares[1:5]) < 0.1


@on_ranks(2)
def test_every_dtype_and_every_odd_value(rank):
    dtypes = {name: getattr(torch, name) for name in NAMES}
    model = ModelSpec.from_shapes(dict.fromkeys(dtypes, (61, 33)), dtypes={x: x for x in dtypes})
    one = TorchLayout(model=model)
    sync = Resharder(plan_reshard(one, one.with_ranks([1])), delta=True)
    random = torch.Generator().manual_seed(0)
    raw = {
        x: torch.randint(2, (61, 33 * its.itemsize), generator=random) for x, its in dtypes.items()
    }
    target = {name: torch.zeros(33, 61).to(dtype).T for name, dtype in dtypes.items()}
    for step, byte in enumerate([0, 0x80, 0xFF, 0x7F, 0]):  # Signed zeros, NaNs and infinities.
        for name, values in raw.items():
            values[step : step + 2, : 16 + step] = byte if name != "bool" else byte % 2
        source = {name: x.to(torch.uint8).view(dtypes[name]) for name, x in raw.items()}
        report = sync.run(*((None, target) if rank else (source, None)))
        if rank:
            assert_same({name: x.contiguous() for name, x in target.items()}, source)
        else:
            assert (report.wire_bytes < report.sent_bytes / 10) == (step > 0)


@on_ranks(2)
def test_a_patch_that_is_lost_or_altered_or_late_changes_nothing(rank):
    one, full = TorchLayout(model=MODEL), realistic(MODEL, 0)
    plan, target = plan_reshard(one, one.with_ranks([1])), pydist.allocate(one, 0)
    sync = Resharder(plan, delta=True, staging_bytes=1 << 20)

    def run():
        report = sync.run(*((None, target) if rank else (full, None)))
        if rank:
            assert_same(target, full)
        return pydist.share(report.wire_bytes / (report.sent_bytes or 1), 0)

    run()
    for step, harm in enumerate([lambda x: b"", lambda x: x[:-1], lambda x: x[::-1]]):
        full = stepped(full, step)
        with mock.patch.object(
            patches, "PagePatch", lambda a, b, harm=harm: PagePatch(a, b and harm(b))
        ):
            assert run() > 0.5
    full = stepped(full, 7)
    breaking = mock.patch.object(patches.PatchApplier, "check", side_effect=OSError("it broke"))
    with breaking, pytest.raises((OSError, pydist.RankError), match="it broke") as caught:
        run()
    assert caught.value.destination == "untouched"
    full = stepped(full, 8)
    assert run() < 0.05
    sync = Resharder(plan, delta=True)  # A new sender finds that the receiver has it all.
    assert run() < 0.05


@on_ranks(2)
def test_it_is_refused_with_a_blend_or_on_one_rank_alone(rank):
    warnings.simplefilter("ignore")
    layout = TorchLayout(model=ModelSpec.from_shapes({"w": (4,)}), dp=2)
    sides = {"w": torch.ones(4)}, {"w": torch.ones(4)}
    with pytest.raises(PydistError, match="blend cannot go with delta"):
        Resharder(plan_reshard(layout, layout), delta=True).run(*sides, blend=0.5)
    with pytest.raises(PydistError, match="delta"):
        Resharder(plan_reshard(layout, layout), delta=bool(rank)).run(*sides)
