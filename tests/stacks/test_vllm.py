"""What differs between vLLM's versions: repacked weights, and data parallelism."""

import os
from unittest import mock

import pytest

from pydist import PydistError
from tests import ranks
from tests.engines import in_flight
from tests.engines.servers import assert_serves, become, build, serving
from tests.engines.starts import try_every_start
from tests.ranks import free_port
from tests.stacks.engines import ENGINES, connect, train, train_for_fp8

VERSIONS = [stack for stack in ENGINES if stack != "sglang"]
pytestmark = [pytest.mark.stacks, pytest.mark.wide]


@pytest.mark.parametrize("stack", [x for x in VERSIONS if x < "vllm-0.35"])
def test_a_weight_that_a_kernel_has_renamed_is_staged_and_named(stack, tmp_path_factory):
    with mock.patch.dict(os.environ, ENGINE_RENAMES="1"):
        (server,) = next(servers := serving(tmp_path_factory, ("llama",), stack=stack))
    with pytest.warns(RuntimeWarning, match="cannot repack .*qkv_proj.weight.* in place"):
        engines = connect(server.url, model := build("llama", 0))
    with engines:
        for step in (1, 2):
            become(model, step)
            engines.update()
            assert_serves(server.url, model)
    servers.close()


@pytest.mark.parametrize("stack", VERSIONS)
def test_block_fp8_and_lora(stack, tmp_path_factory):
    specs = ("llama-fp8",), ("llama", "--enable-lora")
    for coded, adapted in serving(tmp_path_factory, *specs, stack=stack):
        ranks.run(2, train_for_fp8, coded.url)
        with pytest.warns(RuntimeWarning, match="because of --enable-lora"):
            engines = connect(adapted.url, model := build("llama", 1))
        with engines:
            engines.update()
        assert_serves(adapted.url, model)


@pytest.mark.parametrize("stack", VERSIONS)
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_data_parallelism_behind_one_url(stack, kind, tmp_path_factory):
    # By default each dp rank brings an API-server process, and any of them may get an order.
    flags = ["-dp=2"] if kind == "llama" else ["-dp=2", "--api-server-count=1"]
    for (server,) in serving(tmp_path_factory, (kind, *flags), stack=stack):
        ranks.run(2, train, kind, [server.url])
        in_flight.check_kept_kv(server)
        for options in in_flight.MODES.values():
            in_flight.check_arrivals_wait(server, options)
        in_flight.check_drain_timeout(server)
        in_flight.check_a_lease_that_runs_out(server)


@pytest.mark.parametrize("stack", VERSIONS)
def test_data_parallelism_with_a_url_for_each_rank(stack, tmp_path_factory):
    shared = "-dp=2", "--data-parallel-address=127.0.0.1", f"--data-parallel-rpc-port={free_port()}"
    specs = [("qwen3_moe", *shared, f"--data-parallel-rank={rank}") for rank in (0, 1)]
    for servers in serving(tmp_path_factory, *specs, stack=stack):
        with pytest.raises(PydistError, match="in lockstep .* 1 of their 2 workers"):
            connect(servers[1].url, build("qwen3_moe", 0))
        ranks.run(2, train, "qwen3_moe", [server.url for server in servers])


@pytest.mark.parametrize("stack", VERSIONS)
def test_who_may_use_the_route(stack, tmp_path):
    ranks.run(1, try_every_start, tmp_path, stack, group=None, seconds=500)
