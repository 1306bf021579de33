"""No input reaches a panic, a crash or an error other than the documented ones.

HYPOTHESIS_PROFILE=long runs these with many more, and fresh, examples.
"""

import json
from contextlib import suppress

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import pydist
from pydist import PydistError, _native
from pydist.core.layouts.parsing import layout_from_string
from tests.core.test_setting import MPI, STEP
from tests.models import REFERENCE, config, spec
from tests.strategies import FAMILIES

often = settings(max_examples=4 * settings.default.max_examples)
EDGES = st.sampled_from([-(2**63), -1, 2**31, 2**59, 2**60, 2**62, 2**63 - 1])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | EDGES | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)
GUARD = 64


@st.composite
def tables(draw, width):
    """Mostly plausible rows, so that the checks after the first are reached too."""
    width = width if draw(st.integers(0, 19)) else draw(st.integers(0, 40))
    rows = draw(st.lists(st.lists(st.integers(0, 5), min_size=width, max_size=width), max_size=4))
    table = np.array(rows, np.int64).reshape(len(rows), width)
    for _ in range(draw(st.integers(0, 2)) if table.size else 0):
        table.flat[draw(st.integers(0, table.size - 1))] = draw(EDGES)
    return table if draw(st.integers(0, 19)) else np.asfortranarray(table)


def guarded(size, fill):
    """A buffer, and the memory around it."""
    memory = np.full(size + 2 * GUARD, 7, np.uint8)
    memory[GUARD:-GUARD] = fill
    return memory[GUARD:-GUARD], memory


def assert_only_sources_arrived(memory, refused):
    assert set(memory[:GUARD]) == set(memory[-GUARD:]) == {7}
    assert set(memory[GUARD:-GUARD]) <= ({0} if refused else {0, 1})


@often
@given(tables(6), tables(6), st.integers(0, 60), st.integers(0, 60), st.booleans())
def test_copy_tables(src, dst, src_size, dst_size, writable):
    if src.shape[1] == 6:
        src[:, 0] %= 2
        dst = np.where([1, 0, 1, 1, 0, 0], src, np.resize(dst, src.shape))
    (source, _), (target, memory) = guarded(src_size, 1), guarded(dst_size, 0)
    target.flags.writeable, refused = writable, True
    with suppress(PydistError):
        _native.Table(src, dst).copy(
            _native.Buffers([source]), _native.Buffers([target]), (3, True)
        )
        refused = False
    assert_only_sources_arrived(memory, refused or not writable)


@often
@given(
    tables(2),
    st.integers(0, 30),
    st.integers(-1, 1),
    st.sampled_from([0, 1, 2, 3, 2**63]),
    st.booleans(),
)
def test_intervals(pairs, size, error, itemsize, scatter):
    with suppress(PydistError):
        assert _native.merge(pairs, np.empty((size % 6, 2), np.int64)) <= len(pairs)
    with suppress(PydistError):
        intervals = _native.Intervals(np.sort(pairs, axis=1))
        packed_size = min(max(intervals.numel * itemsize + error, 0), 99)
        flat, packed = guarded(size, not scatter), guarded(packed_size, scatter)
        refused = True
        with suppress(PydistError):
            intervals.copy(flat[0], packed[0], itemsize, scatter, (0, True))
            refused = False
        assert_only_sources_arrived((flat if scatter else packed)[1], refused)


@often
@given(tables(4), tables(6), st.none() | st.lists(st.integers(0, 40) | EDGES, max_size=7))
def test_ranges_and_proofs(ranges, writes, sizes):
    with suppress(PydistError):
        boxes = _native.cut_ranges(ranges)
        assert (
            boxes[:, (1 + boxes.shape[1]) // 2 :].prod(axis=1).sum()
            == (ranges[:, 1] - ranges[:, 0]).sum()
        )
    with suppress(PydistError):
        fault = _native.first_fault(writes, sizes)
        assert fault is None or sizes is not None or fault[2]


PARTS = st.lists(st.tuples(st.lists(st.integers(0, 3), max_size=3), tables(5)), max_size=3)


@often
@given(PARTS, PARTS, st.integers(3, 4), st.none() | st.integers(0, 5))
def test_the_planner(src, dst, ranks, rank):
    for _, table in src + dst:
        table[:, :1] %= 2
    with suppress(PydistError):
        rows = _native.plan(src, dst, np.arange(ranks) // 2, ["w"], rank)
        assert (rows[:, -1] > 0).all()


@given(st.integers(0, 8), st.integers(0, 12))
def test_counters(offset, size):
    counter = np.zeros(4, np.int64).view(np.uint8)[offset : offset + size]
    worked = False
    with suppress(PydistError):
        _native.publish(counter, 5)
        worked = _native.reaches(counter, 5, 0) and not _native.reaches(counter, 6, 1)
    assert worked == (size == 8 and offset % 8 == 0)


VARIABLES = sorted({*STEP, *MPI, *pydist.DistSetting().to_env(), "NODE_RANK", "SLURM_NNODES"})
VALUES = st.integers(0, 11).map(str) | EDGES.map(str) | st.text("019x(),[]-g ²", max_size=9)


@often
@given(
    st.sampled_from([{}, STEP, MPI, {"RANK": "3", "WORLD_SIZE": "8"}]),
    st.dictionaries(st.sampled_from(VARIABLES), VALUES, max_size=3),
)
def test_launcher_variables(base, changes):
    with suppress(PydistError):
        setting = pydist.DistSetting.from_env(base | changes)
        assert pydist.DistSetting.from_env(setting.to_env()) == setting


WORDS = ["tp", "pp", "dp", "vpp", "ep", "etp", "cp", "stages", "fsdp", "dtype", "padded_vocab", ""]
OPTIONS = st.tuples(st.sampled_from(WORDS), st.text("0124/=,:t ", max_size=3)).map("=".join)


@often
@given(st.sampled_from(["torch:", "vllm:", "megatron:", ""]), st.lists(OPTIONS, max_size=3))
def test_layout_strings(kind, options):
    with suppress(PydistError):
        layout = layout_from_string(kind + ",".join(options), spec("mixtral"))
        assert isinstance(layout.shapes(0), dict)


KEYS = sorted(
    {
        *config("qwen3_moe"),
        *config("gpt2"),
        "architectures",
        "id2label",
        "dtype",
        "mlp_only_layers",
        "attention_bias",
        "quantization_config",
    }
)


@often
@given(st.sampled_from(FAMILIES), st.dictionaries(st.sampled_from(KEYS), JSON, max_size=2))
def test_configs(family, changes):
    with suppress(ValueError):
        model = pydist.ModelSpec.from_hf_config(config(family) | changes)
        assert pydist.TorchLayout(model=model).shapes(0)


@often
@given(st.sampled_from(sorted((REFERENCE / "layouts").glob("*/*.json"))), st.data())
def test_layout_json(path, data):
    node = root = json.loads(path.read_text())["layout"]
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 7))):
            break
        node = node[key]
    node[key] = data.draw(JSON)
    with suppress(PydistError):
        layout = pydist.Layout.from_json(json.dumps(root))
        assert pydist.plan_reshard(layout, layout).for_rank(layout.ranks[0]).received_bytes == 0
