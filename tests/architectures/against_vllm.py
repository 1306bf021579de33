"""Traced layouts and the built-in tables, against vLLM's own `load_weights`, on every rank.

python -m tests.architectures.against_vllm [CLASS ...]
"""

import sys
import warnings
from contextlib import ExitStack
from fnmatch import fnmatchcase

import torch
import transformers
from safetensors.torch import load_file

import pydist
from pydist.checkpoint.formats.checkpoint import has_table
from pydist.checkpoint.readers.huggingface import read_json
from tests.architectures.sweep import NotBuilt, by_the_library, sweep
from tests.architectures.tiny import write_checkpoint
from tests.architectures.vllm_rank import vllm_model
from tests.engines.cpu_platform import quantized
from tests.models import assert_same

TRANSFORMED = ["*.A_log"]
"""State-space layers keep -exp(A_log)."""


def tensors_of(module):
    tensors = {**dict(module.named_buffers(remove_duplicate=False)), **module.state_dict()}
    return {name: t for name, t in tensors.items() if torch.is_tensor(t) and not t.is_meta}


def snapshot(module):
    return {name: t.clone() for name, t in tensors_of(module).items()}


def check_rank(folder, full, model, rank, grid):
    """Returns whether anything had to be skipped."""
    with ExitStack() as stack, torch.no_grad():
        engine = by_the_library(stack.enter_context, vllm_model(folder, rank, **grid))
        pydist.nn.materialize_meta(engine)  # With no processor, vLLM leaves vision parts on meta.
        # An engine has loaded once by the time it is traced, and some add a parameter then.
        by_the_library(engine.load_weights, ((n, t.clone()) for n, t in full.items()))
        for parameter in engine.parameters():
            parameter.data.fill_(3)
        blank, skip = snapshot(engine), []
        try:
            with torch.inference_mode(rank % 2 == 1):
                layout = pydist.trace_layout(engine, engine.load_weights, model=model)
        except pydist.PydistError as error:
            if "A_log (by exp)" not in str(error):
                raise
            skip = [name for name in full if any(fnmatchcase(name, p) for p in TRANSFORMED)]
            layout = pydist.trace_layout(engine, engine.load_weights, model=model, skip=TRANSFORMED)
        assert_same(snapshot(engine), blank)

        source = pydist.TorchLayout(model=layout.model)
        shard = pydist.shard_state_dict(full, source, 0)
        pydist.Resharder(pydist.plan_reshard(source, layout)).run(shard, engine)
        if skip:
            engine.load_weights((name, full[name].clone()) for name in skip)
        ours = snapshot(engine)
        for name, tensor in tensors_of(engine).items():
            tensor.copy_(blank[name])
        engine.load_weights((name, tensor.clone()) for name, tensor in full.items())
        assert_same(ours, snapshot(engine))

        if has_table(read_json(folder / "config.json")):
            table = pydist.VllmLayout(model=model, **grid)
            owners = layout.aliases(0)
            assert {owners.get(name, name) for name in table.shapes(rank)} == (
                layout.shapes(0).keys() - owners
            )
            loaded = pydist.load_checkpoint(folder, table, rank=rank)
            assert_same(loaded, {name: ours[name] for name in loaded})
    return bool(skip)


def check(name, folder, **changes):
    """tp=4 replicates the two KV heads. vLLM itself may refuse a grid other than the first."""
    full = by_the_library(write_checkpoint, name, folder, **changes)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="pydist|tests|__main__")
        model = pydist.read_model(folder)
    grids = {"tp=2": {"tp": 2}, "tp=4": {"tp": 4}, "tp=2,pp=2": {"tp": 2, "pp": 2}}
    if any("expert" in key for key in full):
        grids["tp=2,ep"] = {"tp": 2, "expert_parallel": True}
    done = []
    for label, grid in grids.items():
        ranks = range(grid["tp"] * grid.get("pp", 1))
        try:
            skipped = [check_rank(folder, full, model, rank, grid) for rank in ranks]
        except NotBuilt as error:
            if not done:
                raise
            print(f"vLLM refuses {name} at {label}: {error}", file=sys.stderr)
        else:
            done.append(label)
    return " ".join(done) + " (without A_log)" * any(skipped)


def check_fp8(name, folder, grid, **changes):
    """From a plain trainer, against vLLM loading a checkpoint in block FP8."""
    quantized.install()
    full = write_checkpoint(name, folder / "plain", **changes)
    model = pydist.read_model(folder / "plain")
    whole = pydist.TorchLayout(model=model).quantized(pydist.BlockFp8())
    pydist.save_checkpoint(folder / "fp8", whole, pydist.load_checkpoint(folder / "plain", whole))
    coded = {
        n: x for path in (folder / "fp8").glob("*.safetensors") for n, x in load_file(path).items()
    }
    source = pydist.TorchLayout(model=model, dp=3, fsdp=True)
    shards = {rank: pydist.shard_state_dict(full, source, rank) for rank in source.ranks}
    for rank in range(grid["tp"]):
        with vllm_model(folder / "fp8", rank, **grid) as engine, torch.no_grad():
            engine.load_weights((name, tensor.clone()) for name, tensor in coded.items())
            layout = pydist.trace_layout(engine, engine.load_weights, model=model)
            got, theirs = (
                pydist.simulate(pydist.plan_reshard(source, layout), shards)[0],
                snapshot(engine),
            )
        assert_same(got, {name: theirs[name] for name in got})
        assert {n for n, x in theirs.items() if x.itemsize == 1 or "scale_inv" in n} <= got.keys()
        try:
            table = pydist.VllmLayout(model=model, **grid).quantized(pydist.BlockFp8())
        except pydist.PydistError:
            return "traced only"
        loaded = pydist.load_checkpoint(folder / "fp8", table, rank=rank)
        assert_same(loaded, {name: theirs[name] for name in loaded})
    return "traced and table"


def check_module_as_source(name, folder, **changes):
    """From the live transformers model to rank 1 of 2. Returns the bytes that were written."""
    full = write_checkpoint(name, folder, **changes)
    model, trainer = pydist.read_model(folder), getattr(transformers, name).from_pretrained(folder)
    with vllm_model(folder, 1, tp=2) as engine, torch.no_grad():
        for parameter in engine.parameters():
            parameter.zero_()
        dst = pydist.trace_layout(engine, engine.load_weights, model=model)
        plan = pydist.plan_reshard(pydist.layout_of(trainer, model=model), dst)
        report, ours = pydist.Resharder(plan).run(trainer, engine, verify=True), snapshot(engine)
        engine.load_weights(full.items())
        assert_same(ours, snapshot(engine))
    return report.kept_bytes


def architectures():
    from vllm import ModelRegistry

    return sorted(set(ModelRegistry.get_supported_archs()) & set(dir(transformers)))


if __name__ == "__main__":
    sys.exit(sweep(check, architectures()))
