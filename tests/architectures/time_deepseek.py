"""Traces one rank of the full DeepSeek-V3, with no weight allocated.

python -m tests.architectures.time_deepseek
"""

import resource
import tempfile
import time

import torch
import transformers

import pydist
from tests.architectures.vllm_rank import vllm_model


def trace(folder):
    """Rank 3 of 8. Returns the seconds, the pieces, and the bytes that the table's rank lacks."""
    config = transformers.DeepseekV3Config(
        architectures=["DeepseekV3ForCausalLM"], topk_method="noaux_tc", dtype="bfloat16"
    )
    config.save_pretrained(folder)
    model = pydist.read_model(folder)
    with vllm_model(folder, 3, tp=8, device="meta") as engine:
        began = time.perf_counter()
        layout = pydist.trace_layout(engine, engine.load_weights, model=model)
        seconds = time.perf_counter() - began
    plan = pydist.plan_reshard(pydist.VllmLayout(model=model, tp=8), layout.with_ranks([3]))
    return seconds, len(layout.pieces(0)), plan.for_rank(3).received_bytes


def untraced(folder):
    """The seconds of the loader alone, on the same tensors."""
    model = pydist.read_model(folder)
    tensors = [(name, torch.empty(shape, device="meta")) for name, shape in model.shapes.items()]
    with vllm_model(folder, 3, tp=8, device="meta") as engine, torch.no_grad():
        began = time.perf_counter()
        engine.load_weights(tensors)
        return time.perf_counter() - began


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        seconds, pieces, _ = trace(folder)
        peak, alone = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10, untraced(folder)
    print(f"the loader alone takes {alone:.1f} s")
    print(f"{pieces:,} pieces in {seconds:.1f} s; the process's peak memory is {peak} MiB")
