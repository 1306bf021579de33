"""The manual's recipe on AReaL's own `FSDPEngine`, put together by hand. Ray is never started."""

import os
from types import SimpleNamespace

import pytest

from tests import ranks
from tests.engines.servers import API_KEY, assert_serves, become, build, sharded
from tests.stacks import use_without_ray
from tests.stacks.engines import STACKS

pytestmark = [pytest.mark.stacks, pytest.mark.skipif("areal" not in STACKS, reason="not asked for")]


def run(rank, url):
    use_without_ray("areal")
    from areal.api import WeightUpdateMeta

    from examples.areal_engine import PydistEngine

    os.environ.update(
        AREAL_LLM_SERVER_ADDRS=url.removeprefix("http://"), SGLANG_ADMIN_API_KEY=API_KEY
    )
    engine, meta = object.__new__(PydistEngine), WeightUpdateMeta(type="xccl")
    vars(engine).update(model=sharded(build("llama", 0)), rollout_engine=None, is_offload=False)
    vars(engine).update(weight_update_group_initialized=False, _initialized=True, _cpu_group=None)
    engine.connect_engine(SimpleNamespace(), meta)
    for step in (1, 2):
        whole = become(engine.model, step)
        engine.update_weights(meta.with_version(step))
        assert engine.engines.status() == {url: ("current", step)}
        assert_serves(url, whole)


@pytest.mark.parametrize("pair", ["sglang"], indirect=True)
def test_the_recipe(pair):
    ranks.run(2, run, pair[0].url)
