"""`layout_of` a Megatron model, against Megatron-Bridge's own conversion in both directions.

python -m tests.architectures.against_bridge [CLASS ...]
"""

import os
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import pydist
from pydist.integrations.megatron.module import as_one_module, tensors_of
from tests import ranks
from tests.architectures import tiny
from tests.architectures.sweep import NotBuilt, by_the_library
from tests.models import assert_same, spoiled
from tests.stacks import bridge_cpu

GRIDS = [{"tp": 2}, {"pp": 2}, {"ep": 2}]
CHANGES = {"vocab_size": 256, "num_nextn_predict_layers": 0, "mtp_num_hidden_layers": 0}


def built(auto, *, tp=1, pp=1, ep=1, **changes):
    """This rank's chunk, as Bridge makes it."""
    from megatron.core import parallel_state
    from megatron.core.process_groups_config import ProcessGroupCollection

    for name in [name for name in os.environ if name.startswith("NVTE_")]:
        del os.environ[name]  # The last model's.
    parallel_state.destroy_model_parallel()
    etp = 1 if "oss" in auto.hf_pretrained.config.model_type else tp  # Its experts have biases.
    parallel_state.initialize_model_parallel(
        tp,
        pp,
        expert_model_parallel_size=ep,
        expert_tensor_parallel_size=etp,
        distributed_timeout_minutes=0.5,
    )
    groups = ProcessGroupCollection.use_mpu_process_groups()
    has_builder = auto._model_bridge.MODEL_CONFIG_CLASS is not None
    config = auto.get_model_config() if has_builder else auto.to_megatron_provider(False)
    settings = {"tensor_model_parallel_size": tp, "expert_tensor_parallel_size": etp}
    settings |= {"pipeline_model_parallel_size": pp, "expert_model_parallel_size": ep}
    settings |= {"use_cpu_initialization": True, "perform_initialization": False}
    settings |= {"gradient_accumulation_fusion": False, "pipeline_dtype": torch.bfloat16}
    for name, value in (settings | {"moe_permute_fusion": False} | changes).items():
        setattr(config, name, value)
    config.finalize()
    ends = {"pre_process": groups.pp.rank() == 0, "post_process": groups.pp.rank() == pp - 1}
    if has_builder:
        return config.get_builder_cls()(config).build_model(groups, **ends)
    config._pg_collection = groups
    return config.provide(**ends)


def checkpoint(name, folder):
    if dist.get_rank() == 0:
        known = tiny.config(name).get_text_config().to_dict()
        changes = {key: value for key, value in CHANGES.items() if key in known}
        tiny.write_checkpoint(name, folder, **changes)


def check_grid(name, folder, auto, grid):
    from safetensors.torch import load_file

    module = by_the_library(built, auto, **grid)
    by_the_library(auto.load_hf_weights, [module])
    wanted = {name: x.detach().clone() for name, x in tensors_of(module).items()}
    model = pydist.read_model(folder)
    layout = pydist.layout_of(as_one_module([module]), model=model)

    whole = pydist.TorchLayout(model=pydist.ModelSpec.from_shapes(layout.model.shapes), dp=2)
    got = pydist.allocate(whole, dist.get_rank())
    pydist.Resharder(pydist.plan_reshard(layout, whole)).run(module, got, verify=True)
    exported = dict(by_the_library(lambda: [*auto.export_hf_weights([module], True, False)]))
    stored = load_file(folder / "model.safetensors")
    same = {n: x.float() for n, x in exported.items() if n in got and x.shape == got[n].shape}
    assert_same(got, {name: stored[name].float() for name in got} | same)

    spoiled({name: x for name, x in module.named_parameters() if "mtp" not in name})
    pydist.load_checkpoint(folder, layout, into=module)
    assert_same(tensors_of(module), wanted)
    return type(layout).__name__


def check(name, folder):
    from megatron.bridge import AutoBridge

    failure = None
    try:
        by_the_library(checkpoint, name, folder)
    except NotBuilt as error:
        failure = str(error)
    if failure := pydist.share(failure, 0):
        raise NotBuilt(failure)
    auto = by_the_library(AutoBridge.from_hf_pretrained, str(folder))
    has_experts, done = "expert" in "".join(pydist.read_model(folder).shapes), []
    for grid in GRIDS[: 2 + has_experts]:
        try:
            kind = check_grid(name, folder, auto, grid)
        except NotBuilt:
            if not done:
                raise
        else:
            done += grid
    return f"{kind} with {', '.join(done)}"


def on_a_rank(rank, names, root):
    """Each name's outcome, and a note."""
    bridge_cpu.install()
    tiny.quiet()
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    found = {}
    for name in names:
        try:
            found[name] = "equal", check(name, root / name)
        except NotBuilt as error:
            found[name] = "not built", str(error)
        except pydist.PydistError as error:
            found[name] = "refused", str(error)[:300]
        except Exception:
            found[name] = "FAILED", traceback.format_exc(limit=-3)
    return found


def known_to_bridge(rank):
    bridge_cpu.install()
    from megatron.bridge import AutoBridge

    return sorted(set(AutoBridge.list_supported_models()) & set(dir(transformers)))


def main():
    counts = Counter()
    names = sys.argv[1:] or ranks.run(1, known_to_bridge)[0]
    for at in range(0, len(names), 4):  # A rank that fails alone spoils its group for the rest.
        with tempfile.TemporaryDirectory() as root:
            found = ranks.run(2, on_a_rank, names[at : at + 4], Path(root), seconds=600)[0]
        for name, (outcome, note) in found.items():
            counts[outcome] += 1
            print(f"{outcome:<10}{name} {note}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return int(counts["FAILED"] > 0)


if __name__ == "__main__":
    sys.exit(main())
