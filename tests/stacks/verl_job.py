"""verl's own manager and worker around a trainer. Ray is never started.

What Ray would do is done by hand: each rank calls its worker itself, and rank 0 the server.
"""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch.distributed as dist

from tests.engines.servers import API_KEY, call


def model_config(hf_config=None, lora_rank=0, **lora):
    return SimpleNamespace(hf_config=hf_config, lora_rank=lora_rank, lora=lora)


def engine_around(kind, module, config):
    """What verl calls an engine: an instance of `kind` that trains `module`."""
    trainer = object.__new__(kind)
    trainer.module, trainer.model_config = module, config
    trainer._is_offload_param = False
    trainer.get_per_tensor_param = mock.Mock(side_effect=AssertionError("it gathers"))
    return trainer


class Job:
    """One rank of a job whose only replica is the server at `url`."""

    def __init__(self, url, trainer):
        from verl.checkpoint_engine import CheckpointEngineRegistry
        from verl.workers import engine_workers
        from verl.workers.config import CheckpointEngineConfig, RolloutConfig

        self._url = url
        backend = CheckpointEngineConfig(backend="pydist")
        self.config = RolloutConfig(name="vllm", checkpoint_engine=backend)
        worker = self._worker = object.__new__(engine_workers.ActorRolloutRefWorker)
        worker.actor = SimpleNamespace(engine=trainer)
        worker.config = SimpleNamespace(rollout=self.config)
        worker.rollout = SimpleNamespace(
            resume=lambda tags: self._post(f"wake_up?tags={tags[0]}"), update_weights=None
        )
        worker.checkpoint_engine = CheckpointEngineRegistry.new("pydist", bucket_size=1, timeout=60)
        worker.layered_summon = worker.peft_merge = False
        for name in ("get_torch_device", "log_gpu_memory_usage", "set_expandable_segments"):
            setattr(engine_workers, name, mock.Mock())

    async def _post(self, route):
        if dist.get_rank() == 0:
            call(self._url, route, {})
        dist.barrier()

    def manager(self, mode, backend, sleep_level=2):
        from verl.checkpoint_engine import CheckpointEngineManager
        from verl.workers.config import CheckpointEngineConfig
        from verl.workers.rollout.replica import RolloutMode

        replica = mock.Mock(
            config=self.config,
            rollout_mode=RolloutMode(mode),
            server_address=self._url.removeprefix("http://"),
            abort_all_requests=lambda **_: self._post("pause?mode=abort"),
            resume_generation=partial(self._post, "resume"),
            sleep=partial(self._post, f"sleep?level={sleep_level}"),
        )
        replica.server_handle.set_global_steps.remote = mock.AsyncMock()
        replica.server_handle.get_pydist_key.remote = mock.AsyncMock(return_value=API_KEY)
        update = self._worker.update_weights
        group = SimpleNamespace(update_weights=lambda **options: [update(**options)])
        return CheckpointEngineManager(CheckpointEngineConfig(backend=backend), group, [replica])
