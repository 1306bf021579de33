"""An RL loop's weight sync on CPU: an FSDP2 trainer updates a tensor-parallel copy after each step.

    torchrun --nproc-per-node 5 examples/rl_weight_sync.py

The last three ranks hold the copy, and the others train.
"""

import argparse
import tempfile
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoConfig, AutoModelForCausalLM

import pydist
from pydist.nn import materialize_buffers, materialize_meta

TP = 3
PROMPT = torch.tensor([list(b"Weights move shard to shard.")])


def build(name: str, mesh: DeviceMesh, *, for_training: bool) -> nn.Module:
    """Build a model on meta and shard it there, so that no rank ever holds all of it."""
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(name)
        module: Any = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    if for_training:
        for part in (*module.model.layers, module):
            fully_shard(part, mesh=mesh)
    else:
        columns = ("self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj")
        styles = {
            **{f"model.layers.*.{name}": ColwiseParallel() for name in columns},
            "model.layers.*.self_attn.o_proj": RowwiseParallel(),
            "model.layers.*.mlp.down_proj": RowwiseParallel(),
            "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
            "lm_head": ColwiseParallel(output_layouts=Replicate()),
        }
        parallelize_module(module, mesh, styles)
        if config.tie_word_embeddings:
            module.lm_head.weight = module.model.embed_tokens.weight
    materialize_meta(module)
    materialize_buffers(module)
    built: nn.Module = module
    return built


@torch.no_grad()
def logits_of(module: nn.Module) -> Tensor:
    logits: Tensor = module(PROMPT).logits
    return logits.clone()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--out", help="keep the checkpoint in this folder")
    arguments = parser.parse_args()

    with pydist.process_group("gloo") as setting, ExitStack() as cleanup:
        first_engine_rank = setting.world_size - TP
        if first_engine_rank < 1:
            parser.error(f"start this with torchrun and at least {TP + 1} processes")
        is_trainer = setting.rank < first_engine_rank
        # Every rank takes part in making both meshes.
        trainer_mesh = DeviceMesh("cpu", list(range(first_engine_rank)))
        engine_mesh = DeviceMesh("cpu", list(range(first_engine_rank, setting.world_size)))
        mesh = trainer_mesh if is_trainer else engine_mesh
        with pydist.main_first():
            model = pydist.read_model(arguments.model)
        module = build(arguments.model, mesh, for_training=is_trainer)
        trainer = module if is_trainer else None
        engine = None if is_trainer else module

        src = pydist.layout_of(trainer, model=model)
        dst = pydist.layout_of(engine, model=model)
        resharder = cleanup.enter_context(pydist.Resharder(pydist.plan_reshard(src, dst)))
        if is_trainer:
            pydist.load_checkpoint(arguments.model, src, into=module)
        optimizer = torch.optim.SGD(module.parameters(), lr=arguments.lr)

        for step in range(arguments.steps):
            if is_trainer:
                loss = module(PROMPT, labels=PROMPT).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            report = resharder.run(trainer, engine)
            logits = logits_of(module)
            trainer_logits = pydist.share(logits)
            own_gap = float((logits - trainer_logits).abs().max())
            gap = pydist.share(own_gap, src=first_engine_rank)
            if not gap < 1e-3:  # A NaN fails too.
                raise SystemExit(f"step {step}: the copy's logits are off by {gap}")
            if setting.is_master:
                print(
                    f"step {step}: loss {loss.item():.4f}, synced in {report.seconds:.2f} s, "
                    f"the copy's logits match within {gap:.0e}"
                )

        folder = arguments.out
        if folder is None and setting.is_master:
            folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        pydist.save_checkpoint(pydist.share(folder), src, trainer)
        logits = logits_of(module)
        if setting.is_master:
            torch.testing.assert_close(
                logits_of(AutoModelForCausalLM.from_pretrained(folder)), logits
            )
            print("transformers loads the checkpoint and gives the same logits")


if __name__ == "__main__":
    main()
