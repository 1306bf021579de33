"""verl's own manager, worker and engines against the vLLM that it pins."""

import asyncio
import os
import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import fsdp

import pydist
from tests import ranks
from tests.architectures.megatron_rank import gpt_model, on_the_cpu
from tests.engines.servers import API_KEY, assert_serves, become, build, sharded
from tests.stacks import use_without_ray
from tests.stacks.engines import STACKS
from tests.stacks.verl_job import Job, engine_around, model_config

pytestmark = [
    pytest.mark.stacks,
    pytest.mark.skipif("verl" not in STACKS, reason="not asked for"),
    pytest.mark.parametrize("pair", ["vllm-0.24"], indirect=True),
]


def fsdp1(whole):
    """As verl sets it up."""
    kind, mesh = fsdp.FullyShardedDataParallel, dist.init_device_mesh("cpu", (2,))
    layers = fsdp.wrap.ModuleWrapPolicy([type(whole.model.layers[0])])
    module = kind(whole, auto_wrap_policy=layers, device_id=torch.device("cpu"), device_mesh=mesh)
    kind.set_state_dict_type(module, fsdp.StateDictType.SHARDED_STATE_DICT)

    def step(seed):
        new = build("llama", seed).state_dict()
        with kind.summon_full_params(module):
            for name, parameter in module.named_parameters():
                parameter.data.copy_(new[name])

    return module, step


def trainer_of(strategy):
    """verl's engine around a module, and a function that gives that module new weights."""
    whole = build("llama", 0)
    if strategy == "megatron":
        on_the_cpu()
        from verl.workers.engine.megatron.transformer_impl import MegatronEngine as kind

        module = [gpt_model(whole.config, 2)]
        layout = pydist.layout_of(module, model=pydist.ModelSpec.from_hf_config(whole.config))
        filling = pydist.Resharder(pydist.plan_reshard(pydist.layout_of(whole), layout))

        def step(seed):
            filling.run(become(whole, seed), module[0])
    else:
        from verl.workers.engine.fsdp.transformer_impl import FSDPEngine as kind

        module, step = (
            fsdp1(whole) if strategy == "fsdp" else (sharded(whole), partial(become, whole))
        )
    return engine_around(kind, module, model_config(whole.config)), step


def run(rank, url, strategy):
    use_without_ray("verl")
    del os.environ["PYDIST_API_KEY"]  # The workers must learn it from the server.
    trainer, step = trainer_of(strategy)
    from verl.utils.tracking import Tracking

    job = Job(url, trainer)
    tracking, logger, number = object.__new__(Tracking), mock.Mock(), 0
    tracking.logger = {"test": logger}
    for mode, backend in [("standalone", "pydist"), ("hybrid", "naive"), ("hybrid", "pydist")]:
        manager = job.manager(mode, backend)
        (replica,) = manager.replicas

        async def from_a_coroutine(number, manager=manager):
            return await manager.update_weights(number)

        for update in (manager.update_weights, lambda x: asyncio.run(from_a_coroutine(x))):
            step(number := number + 1)
            if mode == "hybrid":
                manager.sleep_replicas()
            metrics = update(number)
            assert_serves(url, build("llama", number))
            dist.barrier()
            replica.server_handle.set_global_steps.remote.assert_awaited_with(number)
            tracking.log({"loss": 1}, number)
            logger.log.assert_called_with(data=metrics | {"loss": 1}, step=number)
            assert metrics["pydist/sent_bytes"] > 0
    assert not sys.modules["ray"].is_initialized()

    # Only Megatron's offloaded weights must come back to the device to be sent.
    trainer._is_offload_param = True
    trainer.to = mock.Mock()
    step(number := number + 1)
    manager.sleep_replicas()
    with mock.patch("verl.utils.device.get_device_name", return_value="cuda"):
        manager.update_weights(number)
    assert_serves(url, build("llama", number))
    moves = [call.args[0] for call in trainer.to.call_args_list]
    assert ("cuda" in moves, moves[-1]) == (strategy == "megatron", "cpu"), moves


@pytest.mark.parametrize("strategy", ["fsdp", "fsdp2", "megatron"])
def test_disaggregated_and_colocated(pair, strategy):
    ranks.run(2, run, pair[0].url, strategy)


def arguments_of_vllm(rank):
    use_without_ray("verl")
    from verl.workers.config import CheckpointEngineConfig, RolloutConfig
    from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer

    def start(backend):
        server = object.__new__(vLLMHttpServer)
        server.config = RolloutConfig(checkpoint_engine=CheckpointEngineConfig(backend=backend))
        server.model_config = model_config()
        server._preprocess_engine_kwargs(arguments := {})
        return server, arguments

    server, arguments = start("pydist")
    assert arguments == {"weight_transfer_config": {"backend": "pydist"}}
    assert server.get_pydist_key() == os.environ.pop("PYDIST_API_KEY") == API_KEY

    assert start("naive")[1] == {}
    assert "PYDIST_API_KEY" not in os.environ

    server, _ = start("pydist")
    random_key = os.environ["PYDIST_API_KEY"]
    assert len(random_key) > 40
    assert server.get_pydist_key() == random_key
    assert "VLLM_SERVER_DEV_MODE" not in os.environ


def test_a_server_gets_a_key_and_no_development_mode(pair):
    ranks.run(1, arguments_of_vllm)


def test_replicas_come_and_go_with_their_keys(pair):
    from pydist.integrations.verl.backend import _Fleet

    url, model = pair[0].url, build("llama", 30)
    fleet = _Fleet(SimpleNamespace(module=model, model_config=model_config()), {url: API_KEY}, {})
    with fleet.engines:
        with pytest.raises(pydist.RankError, match="gave 401"):
            fleet.change_to({url: "that of another start"})
        assert fleet.engines.status() == {}
        fleet.change_to({url: API_KEY})
        fleet.engines.update()
    assert_serves(url, model)
