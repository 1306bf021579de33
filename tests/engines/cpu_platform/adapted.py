"""A worker whose sleep treats the weights and the buffers for LoRA as that on a GPU does."""

import torch

from tests.engines.cpu_platform import worker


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
