"""One rank's vLLM model on the CPU, with no engine. It can load weights, and cannot run.

Constructors and loaders ask their process groups only for a rank and a size, so one process can be
each rank in turn. Importing this module changes vLLM and torch: do it in a process of its own.
"""

import os
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from tests.engines.cpu_platform import hide_amx

os.environ |= {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "CRITICAL",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_PLUGINS": "",
    "VLLM_TARGET_DEVICE": "cpu",
}


def _do_without_kernels():
    """vLLM's ordinary wheel has none for the CPU, and no loader calls one."""
    hide_amx()
    from vllm import platforms

    architecture = classmethod(lambda _: platforms.CpuArchEnum.OTHER)
    type(platforms.current_platform).get_cpu_architecture = architecture
    for activation in ("fast", "new", "quick"):
        setattr(torch.ops._C, f"gelu_{activation}", None)

    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()


_do_without_kernels()


class Group(SimpleNamespace):
    def __init__(self, index=0, count=1):
        self.rank = self.rank_in_group = index
        self.world_size, self.ranks, self.local_rank = count, list(range(count)), 0
        self.is_first_rank, self.is_last_rank = index == 0, index == count - 1
        self.device, self.device_communicator = torch.device("cpu"), None
        self.device_group = SimpleNamespace(rank=lambda: index, size=lambda: count)
        self.cpu_group = self.device_group


def become_rank(folder, rank, *, tp=1, pp=1, expert_parallel=False, **settings):
    """Make this process one rank of an engine. Returns its `VllmConfig`."""
    from vllm import config
    from vllm.distributed import parallel_state
    from vllm.model_executor.models.utils import _model_to_pp_missing_layer_names

    # Its keys are ids, and this rank's model may get the id of an earlier rank's.
    _model_to_pp_missing_layer_names.clear()
    groups = dict.fromkeys(["_DP", "_DCP", "_PCP", "_PP_SINGLE_STAGE"], Group())
    groups |= dict.fromkeys(["_TP", "_ETP", "_EP"], Group(rank % tp, tp))
    vars(parallel_state).update(groups, _PP=Group(rank // tp, pp), _WORLD=Group(rank, tp * pp))
    model = {"dtype": "bfloat16", "max_model_len": 64, "enforce_eager": True}
    return config.VllmConfig(
        model_config=config.ModelConfig(str(folder), skip_tokenizer_init=True, **model),
        parallel_config=config.ParallelConfig(
            tensor_parallel_size=tp,
            pipeline_parallel_size=pp,
            enable_expert_parallel=expert_parallel,
            distributed_executor_backend="mp",
        ),
        **settings,
    )


@contextmanager
def vllm_model(folder, rank, *, device="cpu", **grid):
    from vllm import config
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    settings = become_rank(folder, rank, **grid)
    with config.set_current_vllm_config(settings):
        with set_default_torch_dtype(torch.bfloat16), torch.device(device):
            module = initialize_model(settings)
        yield module
