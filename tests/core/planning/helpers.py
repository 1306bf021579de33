"""What the tests of plans share with those of the code that runs them."""

import pydist
from pydist import plan_reshard
from pydist.core.planning import planner, schedule, streams, tables
from tests.models import assert_same, expected, weights


def scale_down(patch, nbytes):
    """Make messages, parts and waves so small that a tiny model has many."""
    for module in (tables, streams, schedule):
        patch.setattr(module, "OWN_MESSAGE_BYTES", nbytes)
    patch.setattr(schedule, "MEAN_MESSAGE_BYTES", 4 * nbytes)
    patch.setattr(planner, "WAVE_BYTES", 5 * nbytes)
    patch.setattr(schedule, "PART_BYTES", 8 * nbytes)


def check(src, dst, staging_bytes=1 << 20, **options):
    """Simulate a plan, and compare what every destination rank gets with the reference."""
    full = weights(src.model)
    shards = {rank: pydist.shard_state_dict(full, src, rank) for rank in src.ranks}
    got = pydist.simulate(plan_reshard(src, dst, **options), shards, staging_bytes=staging_bytes)
    engines = dst if isinstance(dst, list) else [dst]
    assert set(got) == {rank for layout in engines for rank in layout.ranks}
    for layout in engines:
        for rank in layout.ranks:
            assert_same(got[rank], expected(full, layout, rank))
    return got
