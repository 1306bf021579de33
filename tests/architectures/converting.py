"""What `pydist convert` writes of each architecture, as transformers and vLLM read it.

python -m tests.architectures.converting [CLASS ...]
"""

import os
import sys
import warnings
from contextlib import ExitStack, suppress
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file

import pydist
from pydist.checkpoint.converting import convert
from pydist.checkpoint.formats import fp8_readers
from pydist.checkpoint.formats.checkpoint import has_table
from pydist.checkpoint.readers.huggingface import read_json
from tests.architectures.against_vllm import architectures
from tests.architectures.sweep import NotBuilt, by_the_library, sweep
from tests.architectures.tiny import write_checkpoint
from tests.architectures.vllm_rank import vllm_model
from tests.engines.cpu_platform import quantized
from tests.fp8 import spread
from tests.models import assert_same

BLOCK = (32, 32)


def stored(folder):
    return {n: x for path in folder.glob("*.safetensors") for n, x in load_file(path).items()}


def in_transformers(name, folder, dtype):
    module, report = getattr(transformers, name).from_pretrained(
        folder, dtype=dtype, output_loading_info=True
    )
    return {n: x for n, x in module.state_dict().items() if n not in report["missing_keys"]}


def in_vllm(folder):
    """With codes as their values."""
    with ExitStack() as stack, torch.no_grad():
        engine = stack.enter_context(vllm_model(folder, 0))
        pydist.nn.materialize_meta(engine)
        for parameter in engine.parameters():
            parameter.zero_()
        engine.load_weights(stored(folder).items())
        found = dict(engine.named_parameters())
    for name, codes in list(found.items()):
        if codes.dtype == torch.float8_e4m3fn:
            scales = spread(found.pop(f"{name}_scale_inv"), BLOCK, codes.shape)
            found[name] = (codes.float() * scales).bfloat16()
    return found


def check(name, folder, **changes):
    plain, half, coded = (folder / each for each in ("plain", "half", "coded"))
    full = by_the_library(write_checkpoint, name, plain, **changes)
    wanted = by_the_library(in_transformers, name, plain, torch.float16)
    convert(plain, half, "float16", None)
    assert stored(half).keys() == full.keys()
    assert_same(in_transformers(name, half, "auto"), wanted)

    quantized.install()
    by_the_library(in_vllm, plain)
    only = None if has_table(read_json(plain / "config.json")) else "*proj.weight"
    try:
        round_trip(name, folder, only)
    except pydist.PydistError as error:
        assert not coded.exists()
        if "misreads" in str(error):
            with mock.patch.object(fp8_readers, "_MISREAD", ()), suppress(NotBuilt):
                by_the_library(round_trip, name, folder, only)
                raise AssertionError("it is refused, and both read it rightly now") from error
        return f"(--fp8 is refused: {str(error)[:60]})"
    return None


def round_trip(name, folder, only):
    plain, coded, back = (folder / each for each in ("plain", "coded", "back"))
    convert(plain, coded, None, pydist.BlockFp8(block=BLOCK, only=only))
    convert(coded, back, "bfloat16", None)
    assert stored(back).keys() == stored(plain).keys()
    assert_same(*(in_transformers(name, each, torch.bfloat16) for each in (coded, back)))
    got, wanted = in_vllm(coded), in_vllm(back)
    assert_same({name: got[name] for name in wanted}, wanted)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    os.environ["TQDM_DISABLE"] = "1"
    sys.exit(sweep(check, architectures()))
