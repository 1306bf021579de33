"""A worker that treats the buffers for LoRA as that on a GPU does."""

from functools import partial

import torch

from tests.engines.cpu_platform import worker

# isort: split
from vllm.lora.ops.torch_ops import lora_ops
from vllm.lora.punica_wrapper import punica_cpu


def _as_in_triton(kernel, inputs, slots, *more, **options):
    """Triton skips the base's slot, -1, and reads only the inputs that a slot has columns for.

    vLLM 0.24 relies on both, and its CPU kernels do neither.
    """
    with_an_empty_one = torch.cat([slots, torch.zeros_like(slots[:1])])
    return kernel(inputs[..., : slots.shape[-1]], with_an_empty_one, *more, **options)


for _name in ("bgmv_expand", "bgmv_expand_slice", "bgmv_shrink"):
    _kernel = partial(_as_in_triton, getattr(lora_ops, _name))
    setattr(lora_ops, _name, _kernel)
    setattr(punica_cpu, _name, _kernel)


class Worker(worker.Worker):
    """Level 1 keeps the weights and the slots, and level 2 discards both."""

    _level = 1

    def sleep(self, level=1, *arguments, **options):
        self._level = level
        return super().sleep(level, *arguments, **options)

    def wake_up(self, tags=None):
        if self._level == 1 or (tags is not None and "weights" not in tags):
            return
        self._level = 1
        super().wake_up(tags)
        with torch.inference_mode():
            for layer in self.model_runner.lora_manager._adapter_manager.modules.values():
                for buffer in [*layer.lora_a_stacked, *layer.lora_b_stacked]:
                    buffer.zero_()
