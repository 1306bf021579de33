"""What a repeated run costs beyond its copies, with the tensors of a large mixture of experts."""

import torch
from torch import nn

import pydist
from benchmarks import ranks
from benchmarks.measure import check, in_ms, medians, report

TENSORS = 45_000


def _module(value: float) -> nn.Module:
    def expert() -> nn.Module:
        return nn.ModuleList(nn.Linear(4, 2, bias=False) for _ in range(3))

    module = nn.ModuleList(
        nn.ModuleList(expert() for _ in range(250)) for _ in range(TENSORS // 750)
    )
    for parameter in module.parameters():
        nn.init.constant_(parameter, value)
    return module


def _checks() -> None:
    modules = _module(1), _module(0)
    src, dst = (module.state_dict(keep_vars=True) for module in modules)
    tensors = [*src.values(), *dst.values()]
    layout = pydist.layout_of(modules[0])
    by_mapping = pydist.Resharder(pydist.plan_reshard(layout, layout))
    by_module = pydist.Resharder(pydist.plan_reshard(layout, layout))
    coded = layout.quantized(pydist.BlockFp8(only="*.weight"))
    into_fp8 = pydist.Resharder(pydist.plan_reshard(layout, coded))
    codes = pydist.allocate(coded, 0)
    times = medians(
        {
            "data_ptr": lambda: [tensor.data_ptr() for tensor in tensors],
            "state_dict": lambda: [module.state_dict(keep_vars=True) for module in modules],
            "mappings": lambda: by_mapping.run(src, dst),
            "modules": lambda: by_module.run(*modules),
            "into FP8": lambda: into_fp8.run(src, codes),
            "started": lambda: by_mapping.start(src, dst).wait(),
        },
        repeats=9,
    )
    check(all(tensor.eq(1).all() for tensor in dst.values()), "the destination")
    times["modules less state_dict"] = times["modules"] - times["state_dict"]
    for name, goal in {
        "mappings": 6,
        "modules less state_dict": 6,
        "into FP8": 8,
        "started": 15,
    }.items():
        report(f"{name}: time over a loop of data_ptr", times[name] / times["data_ptr"], most=goal)
    print(f"    {in_ms(times)}", flush=True)


def _votes(rank: int) -> None:
    tensors = {"w": torch.ones(4)}
    model = pydist.ModelSpec.from_shapes({"w": (4,)})
    src = pydist.TorchLayout(model=model, ranks=[0])
    sync = pydist.Resharder(pydist.plan_reshard(src, src.with_ranks([1])))
    sides = (None, tensors) if rank else (tensors, None)
    times = medians(
        {
            "100 runs": lambda: [sync.run(*sides) for _ in range(100)],
            "100 gloo barriers": lambda: [torch.distributed.barrier() for _ in range(100)],
        },
        repeats=5,
    )
    if rank == 0:
        report("a run of one small tensor on 2 ranks, ms", times["100 runs"] * 10)
        print(f"    {in_ms(times)}", flush=True)


def main() -> None:
    _checks()
    ranks.run(2, _votes)
