"""Whole updates of live vLLM servers by each slow route, beside one by the fast route."""

import copy
import importlib
import logging
import tempfile
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import pydist
from benchmarks.measure import in_ms, medians, report

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAST = "shard to shard"


def _trainers(plain: Any) -> dict[str, Any]:
    """The plain model, and one for each slow route that lies on the trainer's side."""

    def adapted(model: Any, **options: Any) -> Any:
        return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **options))

    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True)
    return {
        FAST: plain,
        "LoRA, merged by pydist": adapted(copy.deepcopy(plain)),
        "DoRA, merged by peft": adapted(copy.deepcopy(plain), use_dora=True),
        "LoRA on a 4-bit base": adapted(
            plain.from_pretrained(MODEL, quantization_config=four_bits)
        ),
    }


def main() -> None:
    print(f"{MODEL}, from one process into servers with one worker each", flush=True)
    warnings.simplefilter("ignore")
    logging.getLogger("pydist").setLevel(logging.ERROR)
    # The tests are not typed, so mypy is kept from following these.
    servers = importlib.import_module("tests.engines.servers")
    compressed = importlib.import_module("tests.engines.compressed")
    plain: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        plain.save_pretrained(root / "plain")
        compressed.save_compressed(plain, root / "int8", ["W8A8"] * plain.config.num_hidden_layers)
        engines: dict[str, list[Any]] = {
            FAST: [root / "plain"],
            "--enable-lora": [root / "plain", "--enable-lora"],
            "FP8 as it loads": [root / "plain", "--quantization=fp8_per_tensor"],
            "INT8 by compressed-tensors": [root / "int8"],
        }
        started = {}
        for name, (model, *flags) in engines.items():
            (root / name).mkdir()
            flags += ["--skip-tokenizer-init", "--max-model-len=256"]
            started[name] = servers.Server(root / name, model, *flags).start()
            stack.callback(started[name].end)
        urls = {name: server.wait().url for name, server in started.items()}

        # Each slow trainer meets the fast engine, and each slow engine the plain trainer.
        pairs = {name: (urls[FAST], trainer) for name, trainer in _trainers(plain).items()}
        pairs |= {name: (url, plain) for name, url in urls.items()}
        times: dict[str, float] = {}
        for name, (url, trainer) in pairs.items():
            with pydist.connect_engines(url, trainer, api_key=servers.API_KEY) as connected:
                times |= medians({name: connected.update}, repeats=5)
    for name in list(times)[1:]:
        report(f"{name}: time over {FAST}", times[name] / times[FAST])
    print(f"    {in_ms(times)}", flush=True)
