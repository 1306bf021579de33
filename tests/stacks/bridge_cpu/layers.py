"""Transformer Engine's layers by their names, with its parameters' names and shapes."""

import contextlib
import sys
import types

import torch
from torch import nn

from tests.stacks.bridge_cpu import anything


def _parameter(config, *shape, split=None):
    parameter = nn.Parameter(torch.zeros(shape, dtype=config.params_dtype))
    parameter.tensor_model_parallel, parameter.partition_dim = split is not None, split
    parameter.partition_stride, parameter.allreduce = 1, True
    return parameter


class TELinear(nn.Module):
    split = None

    def __init__(self, input_size, output_size, *, config, bias, suffixes=("",), **options):
        super().__init__()
        self.config, self.parallel_mode = config, options.get("parallel_mode")
        self.use_bias, shape = bias, [output_size, input_size]
        if self.split is not None:
            expert = options.get("is_expert") and config.expert_tensor_parallel_size
            shape[self.split] //= expert or config.tensor_model_parallel_size
        self.out_features, self.in_features = shape
        for end in suffixes:
            setattr(self, f"weight{end}", _parameter(config, *shape, split=self.split))
            cut = 0 if self.split == 0 else None
            setattr(self, f"bias{end}", _parameter(config, shape[0], split=cut) if bias else None)


class TEColumnParallelLinear(TELinear):
    split = 0


class TERowParallelLinear(TELinear):
    split = 1


class TELayerNormColumnParallelLinear(TEColumnParallelLinear):
    def __init__(self, input_size, output_size, *, config, **options):
        super().__init__(input_size, output_size, config=config, **options)
        self.layer_norm_weight = _parameter(config, input_size)
        if config.normalization == "LayerNorm":
            self.layer_norm_bias = _parameter(config, input_size)


class TEGroupedLinear(TELinear):
    def __init__(self, num_gemms, input_size, output_size, **options):
        super().__init__(input_size, output_size, suffixes=range(num_gemms), **options)
        self.num_gemms = num_gemms


class TEColumnParallelGroupedLinear(TEGroupedLinear):
    split = 0


class TERowParallelGroupedLinear(TEGroupedLinear):
    split = 1


class TENorm(nn.Module):
    def __init__(self, config, hidden_size, eps=1e-5, **_):
        super().__init__()
        self.weight = _parameter(config, hidden_size)
        if config.normalization == "LayerNorm":
            self.bias = _parameter(config, hidden_size)


class TEDotProductAttention(nn.Module):
    def __init__(self, config, *_, **__):
        super().__init__()
        self.config = config
        if config.softmax_type == "learnable":
            heads = config.num_attention_heads // config.tensor_model_parallel_size
            self.softmax_offset = _parameter(config, heads, split=0)


def install():
    module = types.ModuleType("megatron.core.extensions.transformer_engine")
    vars(module).update({n: x for n, x in globals().items() if n.startswith("TE")}, HAVE_TE=True)
    module.FP8GlobalStateManager = types.SimpleNamespace(is_fp8_enabled=lambda: False)
    module.get_cpu_offload_context = module.SplitAlongDim = module.te_general_gemm = None
    module.__getattr__, sys.modules[module.__name__] = anything, module

    from megatron.core import utils
    from megatron.core.models.common.embeddings import RotaryEmbedding, YarnRotaryEmbedding
    from megatron.core.tensor_parallel import random
    from packaging.version import Version

    # Its cache is on a GPU.
    RotaryEmbedding._get_cached_emb = lambda self, size, offset, *_: (self.get_emb(size, offset), 1)
    YarnRotaryEmbedding._set_cos_sin_cache = lambda *_, **__: None
    utils.get_te_version = lambda: Version("2.12")
    random.CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()
