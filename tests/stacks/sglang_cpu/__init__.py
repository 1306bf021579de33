"""Lets SGLang's ordinary wheel run on a CPU, with no compiled kernel. Import it before SGLang."""

import importlib.machinery
import os
import sys
from functools import partial

import torch

from tests.engines.cpu_platform import hide_amx

ENVIRONMENT = {
    "SGLANG_CPU_OMP_THREADS_BIND": "|".join(
        [str(min(os.sched_getaffinity(0))) + "-" + str(max(os.sched_getaffinity(0)))] * 2
    ),
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_NCCL_SO_PATH": "/none",  # torch's CUDA build has NCCL, which it would try.
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
}


def _absent(name, *_, **__):
    raise NotImplementedError(f"the kernel {name} has no stand-in")


def _kernel(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return partial(_absent, name)


class _Kernels:
    """Finds sgl_kernel and its submodules. For scalar_type, SGLang has a stand-in of its own."""

    def find_spec(self, name, *_):
        is_ours = name.partition(".")[0] == "sgl_kernel" and not name.endswith(".scalar_type")
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = _kernel


os.environ.update(ENVIRONMENT | os.environ)
hide_amx()
sys.meta_path.append(_Kernels())
for _name in (
    "gemma_qkv_rmsnorm_cpu",
    "gemma_rmsnorm_residual_scalar_cpu",
    "fused_gdn_gating_cpu",
    "fused_moe_router_cpu",
    "fused_sigmoid_gating_delta_rule_update_cpu",
    "fused_sigmoid_mul_cpu",
):
    setattr(torch.ops.sgl_kernel, _name, _kernel(_name))
vars(torch.jit).setdefault("script", lambda function: function)  # SGLang pins an older torch.
torch.get_device_module = lambda device=None: torch.cpu
