"""What the fork server imports, so that no test process has to."""

import importlib

import pydist

for module in (
    "pytest",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "torch._dynamo",
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",
    "tests.models",
):
    importlib.import_module(module)
for name in pydist.__all__:
    getattr(pydist, name)
