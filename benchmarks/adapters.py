"""A live engine's adapter: an update, beside saving it and calling the engine's load route."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import peft
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import pydist
from benchmarks.engines import poster
from benchmarks.measure import check, in_ms, medians, report

_RANK = 32
_WORKERS = 2
_SIZES: dict[str, Any] = {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 1024,
    "max_position_embeddings": 256,
}
"""Qwen3-0.6B's layers. The base never moves, so its values and its vocabulary do not matter."""
_FLAGS = {
    "vLLM": "-tp=2 --max-loras=2 --max-num-batched-tokens=16 --max-num-seqs=1",
    "SGLang": "sglang --tp-size=2 --lora-backend=torch_native --max-device-loras=4 "
    "--lora-target-modules qkv_proj o_proj gate_up_proj down_proj",
}
_CUT_BY_INPUTS = ("o_proj", "down_proj")


def _save_base(folder: Path) -> None:
    config = transformers.Qwen3Config(**_SIZES, dtype="bfloat16")
    with torch.device("meta"):
        model: Any = transformers.AutoModelForCausalLM.from_config(config)
    model.to_empty(device="cpu")
    values = 0.02 * torch.randn(_SIZES["hidden_size"] * _SIZES["intermediate_size"])
    for weight in model.parameters():
        weight.data.copy_(values[: weight.numel()].view_as(weight) + (weight.ndim == 1))
    model.save_pretrained(folder)


def _sharded_lora(base: str) -> Any:
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=_RANK, lora_alpha=2 * _RANK, target_modules="all-linear", init_lora_weights=False
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    adapted = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    return fully_shard(adapted, mesh=init_device_mesh("cpu", (2,)))


def _share_bytes(factors: dict[str, Any]) -> int:
    """What one worker holds of the adapter. Tensor parallelism cuts one factor of each pair."""
    total = 0
    for name, factor in factors.items():
        is_a_cut = any(layer in name for layer in _CUT_BY_INPUTS)
        is_cut = is_a_cut == ("lora_A" in name)
        total += factor.numel() * factor.itemsize // (_WORKERS if is_cut else 1)
    return total


def _logprobs(post: Callable[..., Any], engine: str, name: str | None) -> Any:
    """Of two greedy tokens, from the adapter with this name or from the base."""
    if engine == "vLLM":
        reply = post(
            "v1/completions",
            model=name,
            prompt=[1, 2, 3],
            max_tokens=2,
            temperature=0,
            logprobs=0,
            return_tokens_as_token_ids=True,
        )
        return reply["choices"][0]["logprobs"]["token_logprobs"]
    reply = post(
        "generate",
        lora_path=name,
        input_ids=[1, 2, 3],
        sampling_params={"max_new_tokens": 2, "temperature": 0},
        return_logprob=True,
    )
    return reply["meta_info"]["output_token_logprobs"]


def _compare(engine: str, folder: Path, url: str, rank: int) -> None:
    model = _sharded_lora(str(folder / "base"))
    factors = {name: factor for name, factor in model.named_parameters() if "lora_" in name}
    post = poster(url, rank, os.environ["PYDIST_API_KEY"])
    routes = "v1/" if engine == "vLLM" else ""
    numbers = itertools.count()
    names: list[str] = []
    phases: list[dict[str, float]] = []

    def manage(action: str, **body: str) -> None:
        # vLLM reports its success in plain text.
        with suppress(json.JSONDecodeError):
            post(f"{routes}{action}_lora_adapter", **body)

    def save_and_load() -> None:
        """As TRL's asynchronous trainer does it. Each version needs a name of its own."""
        names.append(f"saved-{next(numbers)}")
        whole = {name: factor.full_tensor() for name, factor in factors.items()}
        if rank == 0:
            model.save_pretrained(folder / "adapter", state_dict=whole, save_embedding_layers=False)
        manage("load", lora_name=names[-1], lora_path=str(folder / "adapter"))
        if len(names) > 1:
            manage("unload", lora_name=names[-2])

    with pydist.connect_engines(url, model, lora="adapter") as engines:
        contenders: dict[str, Callable[[], object]] = {
            "update": lambda: phases.append(engines.update().metrics()),
            "save and load": save_and_load,
        }
        times = medians(contenders, repeats=7, fence=pydist.barrier)
    if rank != 0:
        return

    ours, theirs, base = (_logprobs(post, engine, name) for name in ("policy", names[-1], None))
    check(ours == theirs != base, "the adapter's log-probabilities")
    ratio = times["save and load"] / times["update"]
    report(f"{engine}: times saving it and calling the load route", ratio, least=3)
    worker_bytes = phases[-1]["pydist/wire_bytes"] / _WORKERS
    report(
        f"{engine}: bytes to a worker, over its share",
        worker_bytes / _share_bytes(factors),
        most=1.1,
    )
    parts = {
        key.removeprefix("pydist/").removesuffix("_seconds"): median(each[key] for each in phases)
        for key in phases[0]
        if key.endswith("_seconds")
    }
    print(f"    {in_ms(times)}\n    {in_ms(parts)}", flush=True)


def main() -> None:
    print(f"a LoRA of rank {_RANK} on Qwen3-0.6B's layers, FSDP2 on 2 ranks into tp=2", flush=True)
    variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "ENGINE_PINS_NOTHING": "1"}
    with tempfile.TemporaryDirectory() as folder:
        base = Path(folder, "base")
        _save_base(base)
        for engine, own_flags in _FLAGS.items():
            flags = f"{own_flags} --dtype=bfloat16 --enable-lora --max-lora-rank={_RANK}"
            command = [sys.executable, "-m", "tests.engines.beside", str(base), flags]
            command += ["-m", __name__, engine, folder]
            subprocess.run(command, check=True, env=os.environ | variables)


if __name__ == "__main__":
    with pydist.process_group("gloo") as here, torch.no_grad():
        _compare(sys.argv[1], Path(sys.argv[2]), sys.argv[3], here.rank)
