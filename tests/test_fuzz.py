"""No input reaches a panic, a crash or an error other than the documented ones.

HYPOTHESIS_PROFILE=long runs these with many more, and fresh, examples.
"""

import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pydist
from pydist import PydistError, _native
from pydist.cli.layout_string import layout_from_string
from tests.core.job.launchers import MPI, STEP
from tests.models import REFERENCE, config, spec
from tests.strategies import EDGES, FAMILIES, JSON

pytestmark = pytest.mark.slow

often = settings(max_examples=4 * settings.default.max_examples)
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


def accepted(call, error=PydistError):
    """The result, or None where the input is refused. Nothing after this call may be."""
    try:
        return call()
    except error:
        return None


def fuzz(*strategies):
    """Run a body that returns whether its input was accepted. Both outcomes must occur."""

    def decorate(body):
        def test():
            outcomes = set()

            @often
            @given(st.tuples(*strategies))
            def run(arguments):
                outcomes.add(body(*arguments))

            run()
            assert outcomes == {True, False}

        return test

    return decorate


def guarded(size, fill):
    """A buffer, and the memory around it."""
    memory = np.full(size + 2 * GUARD, 7, np.uint8)
    memory[GUARD:-GUARD] = fill
    return memory[GUARD:-GUARD], memory


def assert_only_sources_arrived(memory, refused):
    assert set(memory[:GUARD]) == set(memory[-GUARD:]) == {7}
    assert set(memory[GUARD:-GUARD]) <= ({0} if refused else {0, 1})


@fuzz(tables(6), tables(6), st.integers(0, 60), st.integers(0, 60), st.booleans())
def test_copy_tables(src, dst, src_size, dst_size, writable):
    if src.shape[1] == 6:
        src[:, 0] %= 2
        dst = np.where([1, 0, 1, 1, 0, 0], src, np.resize(dst, src.shape))
    (source, _), (target, memory) = guarded(src_size, 1), guarded(dst_size, 0)
    target.flags.writeable, refused = writable, True
    with suppress(PydistError):
        sides = _native.Buffers([source]), _native.Buffers([target])
        _native.Table(src, dst, (1, 1)).copy(sides, (src_size % 3, 1 << 62), (3, True))
        refused = False
    assert_only_sources_arrived(memory, refused or not writable)
    return not refused


@fuzz(
    tables(2),
    st.integers(0, 30),
    st.integers(-1, 1),
    st.sampled_from([0, 1, 2, 3, 2**63]),
    st.booleans(),
)
def test_intervals(pairs, size, error, itemsize, scatter):
    count = accepted(lambda: _native.merge(pairs, np.empty((size % 6, 2), np.int64)))
    assert (count or 0) <= len(pairs)
    if (intervals := accepted(lambda: _native.Intervals(np.sort(pairs, axis=1)))) is None:
        return False
    packed_size = min(max(intervals.numel * itemsize + error, 0), 99)
    flat, packed = guarded(size, not scatter), guarded(packed_size, scatter)
    refused = True
    with suppress(PydistError):
        intervals.copy(flat[0], packed[0], itemsize, scatter, (0, True))
        refused = False
    assert_only_sources_arrived((flat if scatter else packed)[1], refused)
    return not refused


@fuzz(tables(4))
def test_ranges(ranges):
    if (boxes := accepted(lambda: _native.cut_ranges(ranges))) is None:
        return False
    sizes = boxes[:, (1 + boxes.shape[1]) // 2 :].prod(axis=1)
    assert sizes.sum() == (ranges[:, 1] - ranges[:, 0]).sum()
    return True


@fuzz(tables(6), st.none() | st.lists(st.integers(0, 40) | EDGES, max_size=7))
def test_proofs(writes, sizes):
    if (result := accepted(lambda: [_native.first_fault(writes, sizes)])) is None:
        return False
    (fault,) = result
    assert fault is None or sizes is not None or fault[2]
    return True


GROUPS = st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=3), min_size=2, max_size=2)
BOX_TABLES = st.tuples(GROUPS, tables(4))


@fuzz(BOX_TABLES, BOX_TABLES, tables(5), st.integers(3, 4), st.integers(0, 2), st.integers(-1, 5))
def test_the_planner(src, dst, wants, ranks, wave_bytes, rank):
    src[1][:, :2] %= 2
    dst[1][:, :2] %= 2
    wants[:, :3] %= 2
    job = src, dst, wants, ["w"], np.arange(ranks)[None] // 2, wave_bytes
    found = accepted(lambda: _native.traffic(job, 9) if rank < 0 else _native.legs(job, rank))
    assert found is None or (found[1][:, -1] > 0).all()
    return found is not None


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


@fuzz(
    st.sampled_from([{}, STEP, MPI, {"RANK": "3", "WORLD_SIZE": "8"}]),
    st.dictionaries(st.sampled_from(VARIABLES), VALUES, max_size=3),
)
def test_launcher_variables(base, changes):
    setting = accepted(lambda: pydist.DistSetting.from_env(base | changes))
    assert setting is None or pydist.DistSetting.from_env(setting.to_env()) == setting
    return setting is not None


WORDS = ["tp", "pp", "dp", "vpp", "ep", "etp", "cp", "stages", "fsdp", "dtype", "padded_vocab", ""]
OPTIONS = st.tuples(st.sampled_from(WORDS), st.text("0124/=,:t ", max_size=3)).map("=".join)


@fuzz(st.sampled_from(["torch:", "vllm:", "megatron:", ""]), st.lists(OPTIONS, max_size=3))
def test_layout_strings(kind, options):
    layout = accepted(lambda: layout_from_string(kind + ",".join(options), spec("mixtral")))
    assert layout is None or any(map(layout.shapes, layout.ranks))
    return layout is not None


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


@fuzz(st.sampled_from(FAMILIES), st.dictionaries(st.sampled_from(KEYS), JSON, max_size=2))
def test_configs(family, changes):
    model = accepted(lambda: pydist.ModelSpec.from_hf_config(config(family) | changes), ValueError)
    assert model is None or pydist.TorchLayout(model=model).shapes(0)
    return model is not None


@fuzz(st.sampled_from(sorted((REFERENCE / "layouts").glob("*/*.json"))), st.data())
def test_layout_json(path, data):
    node = root = (stored := json.loads(path.read_text())).get("layout", stored)
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 7))):
            break
        node = node[key]
    node[key] = data.draw(JSON)
    if (layout := accepted(lambda: pydist.Layout.from_json(json.dumps(root)))) is None:
        return False
    assert pydist.Layout.from_json(layout.to_json()) == layout
    # Gaps, overlaps and clashing names are found only when a rank is planned.
    own = accepted(lambda: pydist.plan_reshard(layout, layout).for_rank(layout.ranks[0]))
    assert own is None or own.received_bytes == 0
    return own is not None
