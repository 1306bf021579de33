"""What a release promises, and the command that records it.

    python -m tests.compatibility.samples FOLDER

Run it with the release itself. A recorded folder never changes afterwards.
"""

import argparse
import dataclasses
import inspect
import json
import pickle
import sys
from pathlib import Path

import torch

import pydist
from pydist import Layout, MegatronLayout, ModelSpec, Piece, TorchLayout, VllmLayout
from pydist.cli.command import build_parser
from tests.compatibility import runs

LLAMA = {
    "model_type": "llama",
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 10,
    "tie_word_embeddings": True,
}
FP8 = {"block": (4, 4), "power_of_two": True}
MOE = LLAMA | {"model_type": "qwen3_moe", "num_experts": 2, "moe_intermediate_size": 4}
SHARDED = Path(__file__).parents[1] / "reference" / "layouts" / "1" / "live.json"


def parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def _members(kind):
    own = (base for base in kind.__mro__ if base.__module__.startswith("pydist"))
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    special = {"__enter__", "__exit__", "__getitem__", "__iter__", "__len__", "__array__"}
    return sorted(n for n in names if n in special or not n.startswith(("_", "model_config")))


def signatures():
    """The parameters of each public callable, and None for each other public member."""
    found = {}
    for module in (pydist, pydist.nn):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            is_class = inspect.isclass(value)
            if hasattr(value, "model_rebuild"):
                value.model_rebuild()  # Until it is built, a model's signature is `**data`.
            is_error = is_class and issubclass(value, Exception)
            found[path] = parameters(value) if callable(value) and not is_error else None
            for member in _members(value) if is_class else ():
                method = getattr(value, member, None)
                found[f"{path}.{member}"] = parameters(method) if callable(method) else None
    return found


def flags():
    """Each command's arguments: spellings, whether it is required, and default."""
    actions = build_parser()._actions
    (commands,) = (a for a in actions if isinstance(a, argparse._SubParsersAction))
    return {
        name: {a.dest: [a.option_strings, a.required, a.default] for a in parser._actions}
        for name, parser in commands.choices.items()
    }


def layouts():
    """One of each kind, with maps whose order is not alphabetical and matters."""
    llama, moe = ModelSpec.from_hf_config(LLAMA), ModelSpec.from_hf_config(MOE | {"head_dim": 2})
    listed = ModelSpec.from_shapes(
        {"z": (4, 3), "m": (3,), "b": (2, 6), "a": ()},
        dtypes={"a": "int64"},
        tied={"y": "z"},
        split_dims={"z": 0, "b": -1},
        layers={"z": 0, "b": 1},
    )
    changes = {"name": "mine", "biases": {"up": True, "gate": True}}
    own = pydist.Family.builtin("llama").model_copy(update=changes)
    network = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    pieces = {
        3: [*Piece.flat("z", (4, 3), 1, 11, local="w"), Piece.padding("w", 10, 2)],
        1: [Piece("b", (0, 2), (2, 3), "t", 0, (1, 2), (3, 2))],
    }
    fused = {"qk": torch.ones(5, 3)}  # The trace takes unwritten zeros for padding.

    def load(tensors):
        for name, tensor in tensors:
            fused["qk"][:4].chunk(2)[name == "k"].copy_(tensor[2:])

    apart = ModelSpec.from_shapes({"q": (4, 3), "k": (4, 3)})
    return {
        "torch": TorchLayout(model=llama, dp=3, tp=2, fsdp=True, ranks=[5, 4, 3, 2, 1, 0]),
        "torch-staged": TorchLayout(model=listed, tp=2, pp=2),
        "torch-own-family": TorchLayout(model=ModelSpec.from_hf_config(LLAMA, family=own), tp=2),
        "megatron": MegatronLayout(model=moe, tp=2, dp=2, ep=2, etp=1, layer_spec="local"),
        "megatron-staged": MegatronLayout(model=llama, pp=2, stages=[2, 0], padded_vocab=16),
        "vllm": VllmLayout(model=moe, tp=2, pp=2, expert_parallel=True).renamed(str.upper),
        "vllm-dtypes": VllmLayout(
            model=llama, dtypes={"model.layers.*": "float16", "*norm*": "float64"}
        ),
        "pieces": Layout.from_pieces(listed, pieces, aliases={"v": "w"}, dtype="bfloat16"),
        "live": pydist.layout_of(network),
        "live-sharded": Layout.from_json(json.dumps(json.loads(SHARDED.read_text())["layout"])),
        "traced": pydist.trace_layout(fused, load, model=apart),
        "quantized": TorchLayout(model=llama, dp=2).quantized(pydist.BlockFp8(**FP8)),
    }


def contents(layout):
    """All that a layout says, as JSON values."""
    ranks = {}
    for rank in layout.ranks:
        dtypes = {name: str(t.dtype) for name, t in pydist.allocate(layout, rank).items()}
        ranks[rank] = [layout.shapes(rank), layout.aliases(rank), dtypes, layout.pieces(rank)]
    return json.loads(json.dumps(ranks))


def values():
    """One of each public class that can be pickled."""
    every = layouts()
    model = every["torch"].model
    buffer = pydist.build_param_spec({"b": (2, 3), "a": (5,)}, dp_size=2, tied={"c": "b"})
    engines = [VllmLayout(model=model, tp=2, ranks=[6, 7]), VllmLayout(model=model, ranks=[0])]
    plan = pydist.plan_reshard(every["torch"], engines, nodes="aaaabbbb", only="*.layers.*")
    counts = ("kept_bytes", "sent_bytes", "received_bytes", "staging_bytes", "messages")
    report = pydist.ReshardReport(
        written=("w",),
        ignored=(),
        shared_peers=(1,),
        p2p_peers=(2,),
        seconds=0.5,
        **{name: number for number, name in enumerate(counts)},
    )
    routed = dataclasses.replace(report, routes={1: "direct pull", 2: "NCCL"})
    return {f"layout {name}": layout for name, layout in every.items()} | {
        "BlockFp8": pydist.BlockFp8(**FP8, only="*.mlp.*", skip=["*.0.*"]),
        "Bucket": buffer.buckets[0],
        "BufferSpec": buffer,
        "ContiguousParamSpec": buffer.params["a"],
        "DistSetting": pydist.DistSetting(rank=1, world_size=2, master_port=5),
        "Family": every["torch-own-family"].model.structure.family,
        "ModelSpec": model,
        "Piece": Piece("w", (1,), (2,), "flat", 3),
        "PlanSummary": plan.summary(),
        "PydistError": pydist.PydistError("bad input"),
        "RankError": pydist.RankError("rank 1 died"),
        "RankPlan": plan.for_rank(0),
        "ReshardPlan": plan,
        "ReshardReport": report,
        "UpdateReport": pydist.UpdateReport(7, 0.25, routed),
        "loader": pydist.loader(range(7), shuffle=True, seed=3, start_epoch=2),
        "functions": [getattr(pydist, name) for name in ("load_checkpoint", "allocate", "share")],
    }


def checkpoint_tensors(model):
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randint(-99, 99, shape, generator=generator).float()
        for name, shape in model.shapes.items()
    }


def record(folder):
    folder.mkdir(parents=True)
    stored = {n: {"json": x.to_json(), "contents": contents(x)} for n, x in layouts().items()}
    for name, table in {"signatures": signatures(), "flags": flags(), "layouts": stored}.items():
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (folder / "values.pickle").write_bytes(pickle.dumps(values()))
    whole = TorchLayout(model=ModelSpec.from_hf_config(LLAMA))
    tensors = checkpoint_tensors(whole.model)
    pydist.save_checkpoint(folder / "checkpoint", whole, tensors, max_file_bytes=3000)
    coded = whole.quantized(pydist.BlockFp8(**FP8))
    codes = pydist.load_checkpoint(folder / "checkpoint", coded)
    pydist.save_checkpoint(folder / "fp8-checkpoint", coded, codes)

    import transformers

    # Mixtral's live tensors are fused and renamed, and a release may have saved them that way.
    settings = transformers.MixtralConfig(**LLAMA | {"model_type": "mixtral"}, num_local_experts=2)
    module = transformers.MixtralForCausalLM(settings)
    layout = pydist.layout_of(module)
    pydist.save_checkpoint(folder / "module-checkpoint", layout, module)
    (folder / "module-layout.json").write_text(layout.to_json())

    runs.save(folder)
    published = runs.publish(folder / "published")
    (folder / "reports.pickle").write_bytes(pickle.dumps(published))


if __name__ == "__main__":
    record(Path(sys.argv[1]))
