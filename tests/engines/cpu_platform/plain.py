"""vLLM's CPU platform, with an architecture that no kernel is written for."""

import os

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class PlainCpu(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # Not x86, so vLLM picks its model runner that needs no Triton.

    def is_sleep_mode_available(self):
        return True

    @classmethod
    def verify_quantization(cls, quant):
        from tests.engines.cpu_platform import quantized

        quantized.install()

    @classmethod
    def pre_register_and_update(cls, parser=None):
        from vllm.model_executor.models import registry
        from vllm.utils import system_utils

        system_utils.cuda_is_in_bad_fork = lambda: False  # There is no CUDA, so workers may fork.
        registry._run_in_subprocess = lambda function: function()  # It would import vLLM again.

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def check_and_update_config(cls, vllm_config):
        from vllm.config import CompilationMode

        parallel, cache = vllm_config.parallel_config, vllm_config.cache_config
        executor = parallel.distributed_executor_backend
        method = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "tests.engines.cpu_platform.worker.Worker"
        if cache.kv_cache_memory_bytes is None:
            cache.kv_cache_memory_bytes = 128 << 20
        if vllm_config.speculative_config:  # drafts.py gives that runner a draft.
            type(vllm_config)._get_standalone_cpu_model_runner_unsupported_features = lambda _: []
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        super().check_and_update_config(vllm_config)
        parallel.distributed_executor_backend = executor  # At tp=1, no extra process, as on a GPU.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = method  # "fork" saves a round of imports.
