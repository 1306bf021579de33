"""Megatron-Bridge and megatron-core build and load models on a CPU, and run only the plain layers.

Call `install` in a process of its own.
"""

import importlib.abc
import importlib.machinery
import sys
import types
import typing
import warnings
from unittest import mock

import torch
import typing_extensions

from tests.stacks import site

_ABSENT = """apex diffusers fla mlflow modelopt open_clip qwen_vl_utils timm transformer_engine
    transformer_engine_torch wandb"""
_IMPORTERS = [
    "/megatron/bridge/",
    "/moe/shared_experts.py",
    "/moe/experts.py",
    "/multi_latent_attention.py",
    "/gated_delta_net/",
]


class _Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """GPU libraries that Bridge imports become empty modules. For others they stay absent."""

    def find_spec(self, name, path, target=None):
        frame = sys._getframe(1)
        while "importlib" in frame.f_code.co_filename:
            frame = frame.f_back
        is_ours = any(part in frame.f_code.co_filename for part in _IMPORTERS)
        if is_ours and name.partition(".")[0] in _ABSENT.split():
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        module.__getattr__ = anything


def anything(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return type(name, (torch.nn.Module,), {}) if name[0].isupper() else mock.MagicMock()


def install():
    sys.path[:0] = site("bridge")
    warnings.warn = lambda *_, **__: None  # Bridge gives it arguments of Python 3.12.
    vars(typing).setdefault("override", typing_extensions.override)
    torch.compile = torch.jit.script = lambda function=None, **_: function or (lambda f: f)
    torch.cuda.current_device = lambda: "cpu"
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_, **__: self
    for name in ("Stream", "current_stream", "stream"):
        setattr(torch.cuda, name, mock.MagicMock())
    from tests.stacks.bridge_cpu import layers

    sys.meta_path.append(_Absent())
    layers.install()
    sys.modules["megatron.bridge.diffusion.models"] = types.ModuleType("models")
    import megatron.bridge  # noqa: F401
