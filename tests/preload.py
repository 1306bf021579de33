"""What the fork server imports, so that no test process has to."""

import importlib

import torch

import pydist
from tests import card

modules = ["pytest", "torch.distributed.fsdp", "torch.distributed.tensor.parallel", "tests.models"]
# Without NVML, as on the simulated card, even counting the devices starts CUDA.
if not card.IS_SIMULATED and not torch.cuda.device_count():
    # On a GPU they would start CUDA, which a fork cannot inherit.
    modules += ["torch._dynamo", "transformers.models.auto.modeling_auto"]
    modules += ["transformers.models.llama.modeling_llama"]
for module in modules:
    importlib.import_module(module)
for name in pydist.__all__:
    getattr(pydist, name)
