"""`trace_layout` on loaders that are written here, against the same loaders run for real."""

import math
import pickle
import random
import threading
import tracemalloc

import pytest
import torch
from torch import nn
from torch.nn.functional import pad

import pydist
from pydist import Layout, ModelSpec, PydistError, RankError, Resharder, TorchLayout, plan_reshard
from tests.models import assert_same, distinct, weights
from tests.ranks import on_ranks

MODEL = ModelSpec.from_shapes({"a": (4, 6, 3), "b": (), "c": (6, 4)})


def check(local, load, model=MODEL, **options):
    """Trace, and compare a sync with the real load. Both start from the same weights."""
    before = {name: tensor.detach().clone() for name, tensor in local.items()}
    layout = pydist.trace_layout(local, load, model=model, **options)
    assert_same(local, before)
    assert Layout.from_json(layout.to_json()) == pickle.loads(pickle.dumps(layout)) == layout
    full = weights(model)
    Resharder(plan_reshard(TorchLayout(model=layout.model), layout)).run(full, before)
    with torch.no_grad():
        load(iter(full.items()))
    assert_same(before, local)
    return layout


def rearranged(x, rng):
    dim, other = rng.randrange(x.ndim), rng.randrange(x.ndim)
    size, lead = x.shape[dim], (slice(None),) * dim
    at, index = rng.randrange(size), [rng.randrange(size) for _ in range(4)]
    rows = rng.choice([n for n in range(1, x.numel() + 1) if x.numel() % n == 0])

    def patched():
        room = torch.zeros(x.shape, device=rng.choice(["cpu", x.device]))
        room[(*lead, slice(at, None, 2))] = x[(*lead, slice(at, None, 2))]
        return room

    choices = [
        lambda: x.narrow(dim, at, rng.randint(1, size - at)),
        lambda: x[(*lead, slice(at // 2, None, 2))],
        lambda: x.transpose(dim, other),
        lambda: x.reshape(rows, -1),
        lambda: x.double().to("cpu").float(),
        lambda: x.clone(),
        lambda: x.unsqueeze(dim).expand(*x.shape[:dim], 2, *x.shape[dim:]),
        lambda: x.repeat(*[1] * (x.ndim - 1), 2),
        lambda: x.repeat_interleave(2, dim),
        lambda: torch.cat([x.narrow(dim, at, 1), x], dim),
        lambda: torch.stack([torch.zeros_like(x), x], dim),
        lambda: x.index_select(dim, torch.tensor(index).to(x.device)),
        lambda: x[(*lead, torch.arange(size - 1, -2, -2, device=x.device))],
        lambda: pad(x, (1, 2)),
        lambda: pad(x, (-1, 1)),
        patched,
    ]
    return rng.choice(choices)()


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 400, 100))
def test_chains_of_views_copies_and_overwrites(first):
    for seed in range(first, first + 100):

        def chained(x, seed=seed):
            rng = random.Random(seed)
            for _ in range(rng.randint(1, 5)):
                x = rearranged(x, rng)
            return x

        shape = chained(torch.empty(4, 6, 3)).shape
        weight = distinct(math.prod(shape), torch.float32, 9).view(shape[::-1])
        weight = weight.permute(*reversed(range(len(shape))))

        def load(tensors, seed=seed, weight=weight, chained=chained):
            tensors = dict(tensors)
            weight.fill_(0)
            weight.copy_(chained(tensors["a"]))
            weight[seed % 2 :: 2].narrow(-1, 0, int(weight.ndim > 1)).copy_(tensors["b"])
            weight[(0,) * weight.ndim] = tensors["c"][1, 2]

        with torch.inference_mode(seed % 2 == 1):
            check({"w": weight}, load)


def copying(local, change):
    def load(tensors):
        for name, tensor in tensors:
            if name == "c":
                change(local["w"], tensor)
            elif name == "b":
                local["s"].copy_(tensor)

    return local, load


def sevens(dtype=torch.float32):
    return {"w": torch.full((6, 4), 7, dtype=dtype), "s": torch.zeros(())}


def test_padding_is_zeros_or_keeps_its_value():
    def load(w, c):
        w[0].fill_(0)
        w[1].fill_(-math.inf)
        w[3:5] = c[:2]

    local = sevens()
    local["w"][5] = 0
    layout = pydist.trace_layout(*copying(local, load), model=MODEL)
    target, full = {"w": torch.full((6, 4), 3.0), "s": torch.zeros(())}, weights(MODEL)
    Resharder(plan_reshard(TorchLayout(model=MODEL), layout)).run(full, target, verify=True)
    assert target["w"][:, 0].tolist() == [0, 3, 3, *full["c"][:2, 0].tolist(), 0]
    assert pydist.shard_state_dict(full, layout, 0)["w"][[1, 2]].eq(0).all()


def test_dtypes_are_those_of_the_weights():
    layout = check(*copying(sevens(torch.bfloat16), lambda w, c: w.copy_(c)))
    assert [t.dtype for t in pydist.allocate(layout, 0).values()] == [torch.bfloat16, torch.float32]


CHANGES = {
    "c \\(by mul\\)": lambda w, c: w.copy_(c * 2),
    "c \\(by exp\\)": lambda w, c: w.copy_(c).copy_(-w.exp()),
    "c \\(by add_\\)": lambda w, c: w.copy_(c)[2].add_(1),
    "c \\(by index": lambda w, c: w.copy_(c[[5, 4, 3, 2, 1, 0]]),
    "c \\(by flip\\)": lambda w, c: w.copy_(c.flip(0)),
    "c \\(by a cast through torch.float16": lambda w, c: w.copy_(c.half()),
    "c \\(by a view as another dtype": lambda w, c: w.copy_(c.view(torch.int32)),
    "c \\(by an overlapping view": lambda w, c: w.copy_(c.flatten()[:9].unfold(0, 4, 1)),
    "writes c through a view as another": lambda w, c: w.view(torch.int32).copy_(c),
    "applies _local_scalar_dense to c": lambda w, c: w.fill_(c[0, 0].item()),
    "applies equal to c": lambda w, c: torch.equal(c, c),
    "failed at c.*TypeError": lambda w, c: c.numpy(),
    "failed at c.*size": lambda w, c: w.copy_(c.T),
    "keeps c in a tensor, which is not among": lambda w, c: ELSEWHERE.copy_(c),
}
ELSEWHERE = torch.zeros(6, 4)


@pytest.mark.parametrize("message", CHANGES)
def test_what_is_not_understood_is_refused_by_name_or_skipped(message):
    local, load = copying(sevens(), CHANGES[message])
    with pytest.raises(PydistError, match=message):
        pydist.trace_layout(local, load, model=MODEL)
    layout = pydist.trace_layout(local, load, model=MODEL, skip=["[cd]", "*.A_log"])
    assert (list(layout.model.shapes), layout.shapes(0)) == (["a", "b"], {"s": ()})
    assert_same(local, sevens())
    assert not ELSEWHERE.any()
    with pytest.raises(PydistError, match="destination's model lacks c"):
        plan_reshard(TorchLayout(model=MODEL), layout)


def test_a_change_that_is_overwritten_does_not_count():
    check(*copying(sevens(), lambda w, c: (w.copy_(c + 1), w.copy_(c))))


def test_a_plain_cast_to_fp8_is_refused():
    with pytest.raises(PydistError, match="cannot cast c .*needs scales"):
        pydist.trace_layout(*copying(sevens(torch.float8_e4m3fn), torch.Tensor.copy_), model=MODEL)


class Engine(nn.Module):
    def __init__(self):
        super().__init__()
        self.fused = nn.Parameter(torch.ones(2, 6, 4))
        self.alias, self.half_of_it = self.fused, nn.Parameter(self.fused.data[1])
        self.k_scale = nn.Parameter(torch.ones(()))
        self.register_buffer("sink", torch.ones(()), persistent=False)
        self.register_buffer("expert_map", torch.tensor([-1, 1]))
        self.loaded, self.extra = {"earlier"}, lambda self, tensors: None

    def load_weights(self, tensors):
        tensors = dict(tensors)
        self.fused[self.expert_map[1].item()].copy_(tensors["c"])
        self.sink.copy_(tensors["b"])
        self.loaded.update(tensors)
        self.calls = 1
        self.extra(self, tensors)


def test_a_module_is_left_as_it_was_and_can_be_synced():
    engine, full = Engine(), weights(MODEL)
    layout = pydist.trace_layout(engine, engine.load_weights, model=MODEL)
    assert (engine.loaded, hasattr(engine, "calls")) == ({"earlier"}, False)
    assert layout.aliases(0) == {"alias": "fused"}
    trainer = TorchLayout(model=ModelSpec.from_shapes({"b": (), "c": (6, 4)}))
    report = Resharder(plan_reshard(trainer, layout)).run(full, engine)
    assert_same({"b": engine.sink, "c": engine.half_of_it}, {"b": full["b"], "c": full["c"]})
    assert engine.fused[0].eq(1).all()
    assert "k_scale" in report.ignored


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (lambda m, t: setattr(m.k_scale, "data", torch.zeros(())), "replaces or reshapes k_scale"),
        (lambda m, t: m.fused.transpose_(1, 2), "replaces or reshapes fused"),
        (lambda m, t: setattr(m, "k_scale", nn.Parameter(t["b"])), "keeps b in Engine.k_scale"),
        (lambda m, t: setattr(m, "cache", m.fused.clone()), "keeps c in Engine.cache"),
    ],
)
def test_a_loader_that_replaces_or_hides_tensors(extra, message):
    engine = Engine()
    engine.extra, before = extra, dict(engine.named_parameters())
    with pytest.raises(PydistError, match=message):
        pydist.trace_layout(engine, engine.load_weights, model=MODEL)
    assert all(parameter is before[name] for name, parameter in engine.named_parameters())
    assert_same(engine.state_dict(), Engine().state_dict())


def test_a_loader_that_writes_nothing_here():
    def elsewhere(tensors):
        (thread := threading.Thread(target=lambda: list(tensors))).start()
        thread.join()

    with pytest.raises(PydistError, match="wrote none of the model's tensors"):
        pydist.trace_layout(sevens(), elsewhere, model=MODEL)


def test_a_tie_that_the_loader_keeps_apart():
    model = ModelSpec.from_shapes({"embed": (3, 2)}, tied={"head": "embed"})
    local = {name: torch.empty(3, 2, device="meta") for name in ("embed", "head")}
    layout = pydist.trace_layout(local, lambda ts: [local[n].copy_(t) for n, t in ts], model=model)
    full = weights(model)
    assert_same(pydist.shard_state_dict(full, layout, 0), dict.fromkeys(local, full["embed"]))


@on_ranks(4)
def test_ranks_trace_together(rank):
    local, load = copying(
        {"w": torch.zeros(6, 2), "s": torch.zeros(())},
        lambda w, c: w.copy_(c.chunk(2, 1)[rank % 2]),
    )
    layout = pydist.trace_layout(local if rank else None, load, model=MODEL)
    assert layout.ranks == (1, 2, 3)
    full, src = weights(MODEL), TorchLayout(model=MODEL, dp=4, fsdp=True)
    shard = pydist.shard_state_dict(full, src, rank)
    Resharder(plan_reshard(src, layout)).run(shard, local if rank else None, verify=True)
    assert rank == 0 or local["w"].equal(full["c"].chunk(2, 1)[rank % 2])
    with pytest.raises(PydistError, match="disagree on the model and skip"):
        pydist.trace_layout(local, load, model=MODEL, skip="a" if rank else ())
    local, load = copying(sevens(), lambda w, c: w.copy_(c.sin() if rank == 2 else c))
    with pytest.raises(PydistError if rank == 2 else RankError, match="by sin"):
        pydist.trace_layout(local, load, model=MODEL)


def test_a_parameter_that_the_loader_makes_afresh():
    def renew(module, tensors):
        module.k_scale = nn.Parameter(torch.empty(()))
        module.k_scale.copy_(tensors["b"])

    engine = Engine()
    engine.extra, before = renew, engine.k_scale
    layout = pydist.trace_layout(engine, engine.load_weights, model=MODEL)
    assert engine.k_scale is before
    assert [piece.tensor for piece in layout.pieces(0) if piece.local == "k_scale"] == ["b"]


@pytest.mark.parametrize("columns", [3, 5, (1 << 23) - 1])
def test_a_scattering_loader_is_refused_before_its_pieces_are_listed(columns):
    shape = (1 << 23, columns)
    weights = {"w": torch.empty(shape[::-1], device="meta")}

    def load(tensors):
        for _, tensor in tensors:
            weights["w"].copy_(tensor.t().reshape(shape).t())

    tracemalloc.start()
    with pytest.raises(PydistError, match="scattered into over 4194304 pieces"):
        pydist.trace_layout(weights, load, model=ModelSpec.from_shapes({"w": shape}))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 100 << 20
