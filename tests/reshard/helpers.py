"""Checked runs of a `Resharder`, for the tests that need one."""

import pytest

import pydist
from pydist import ModelSpec, Resharder, TorchLayout, plan_reshard
from tests.models import assert_same, expected, spoiled, weights

both_transports = pytest.mark.parametrize("transport", ["p2p", "shared"])


def sides(src, dst, rank, full):
    source = pydist.shard_state_dict(full, src, rank) if rank in src.ranks else None
    return source, spoiled(pydist.allocate(dst, rank)) if rank in dst.ranks else None


def sync(rank, src, dst, *, nodes=None, verify=False, shared=False, **options):
    """Two runs with different values, each checked. Returns the second's report."""
    with Resharder(plan_reshard(src, dst, nodes=nodes), **options) as resharder:
        for first in (1, 6):
            full = weights(src.model, first)
            source, target = sides(src, dst, rank, full)
            for tensor in source.values() if shared and source else ():
                tensor.share_memory_()
            report = resharder.run(source, target, verify=verify)
            if target is not None:
                assert_same(target, expected(full, dst, rank))
                assert set(report.written) == set(target)
    return report


def one_way(shapes, **options):
    model = ModelSpec.from_shapes(shapes, **options)
    return TorchLayout(model=model), TorchLayout(model=model, ranks=[1])
