"""A user's program. It is type-checked and never run. A line marked `wrong` must be flagged."""

from typing import assert_type

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import pydist
from pydist.nn import nanstd, to_device


def sync(module: nn.Module, batch: dict[str, list[Tensor]]) -> None:
    model = pydist.read_model("folder")
    engine = pydist.VllmLayout(model=model, tp=2, ranks=range(2, 4), dtypes={"*.gate.*": "float32"})
    assert_type(engine.with_ranks([0, 1]).renamed(str.upper), pydist.VllmLayout)
    assert_type(engine.ranks, tuple[int, ...])
    assert_type(engine.shapes(2), dict[str, tuple[int, ...]])
    assert_type(engine.pieces(2)[0].start, tuple[int, ...])
    assert_type(model.shapes["w"], tuple[int, ...])
    with pydist.process_group() as here, pydist.connect("host", 1, rank=0, world_size=4) as group:
        assert_type(here.rank, int)
        plan = pydist.plan_reshard(pydist.layout_of(module, model=model), [engine], only="*")
        assert_type(plan.summary().links[0].nbytes, int)
        weights = pydist.allocate(engine, 2)
        with pydist.Resharder(plan, group=group, transport="p2p", timeout=30) as resharder:
            assert_type(resharder.run(module, weights).written, tuple[str, ...])
            resharder.run(module, weights, blend="half")  # wrong
        assert_type(pydist.share(engine.to_json()), str)
        assert_type(pydist.average({"loss": torch.ones(1)}, 3), dict[str, float])
        assert_type(pydist.load_checkpoint("folder", engine)["w"], Tensor)
    spec = pydist.build_param_spec({"w": [2, 3]})
    assert_type(spec.params["w"].start_idx, int)
    merged = assert_type(pydist.merge_intervals([(0, 2)]), NDArray[np.int64])
    assert_type(pydist.slice_intervals(weights["w"], pydist.IntervalTable(merged)), Tensor)
    assert_type(to_device(batch, pydist.get_device()), dict[str, list[Tensor]])
    assert_type(nanstd(weights["w"]), Tensor)

    pydist.Resharder(plan, transport="carrier pigeon")  # wrong
    pydist.VllmLayout(model=model, tensor_parallel=2)  # wrong
    pydist.TorchLayout(model=model, tp="2")  # wrong
    pydist.reshard(plan)  # wrong
    pydist.TorchLayout(model=model, dtype=2)  # wrong
    pydist.connect("host", 1, rank=0, world_size=4, backend="mpi")  # wrong
    engine.tp = 4  # wrong
    engine.dtype = "float16"  # wrong
    here.rank = 1  # wrong


def train(module: nn.Module, samples: Dataset[int]) -> None:
    model = pydist.ModelSpec.from_shapes({"w": (2,)}, dtype=torch.bfloat16)
    layout = pydist.TorchLayout(model=model, dtype=torch.bfloat16, dtypes={"w": torch.float32})
    assert_type(layout.dtype, str | None)
    assert_type(pydist.average(torch.ones(2), group=dist.new_group([0])), list[float])
    batches: DataLoader[int] = (resumable := pydist.loader(samples, batch_size=2))
    assert_type(resumable.state_dict(), dict[str, int])
    pydist.save_state("run", {"model": module, "data": batches}, background=True).wait()
    assert_type(pydist.Publisher("place", module).publish(1).nbytes, int)
    with pydist.wrap_ddp(module).no_sync():
        pydist.barrier(group=dist.group.WORLD)


class Trainer:
    """Whatever a call returns can be kept in a typed field."""

    def __init__(self, module: nn.Module, samples: Dataset[int], plan: pydist.ReshardPlan) -> None:
        engines = pydist.connect_engines("http://localhost:8000", module)
        self.model: pydist.DataParallelModule = pydist.wrap_ddp(module)
        self.batches: pydist.EpochLoader[int] = pydist.loader(samples)
        self.sync: pydist.Work[pydist.ReshardReport] = pydist.Resharder(plan).start(module, module)
        self.update: pydist.Work[pydist.UpdateReport] = engines.start()
        self.save: pydist.Work[None] = pydist.save_state("run", {"model": module}, background=True)
        self.published: pydist.PublishReport = pydist.Publisher("place", module).publish(1)
        self.statuses: dict[str, pydist.EngineStatus] = engines.status()
        self.link: pydist.Link = plan.summary().links[0]
        self.rank: pydist.RankSummary = plan.summary().ranks[0]
        self.node: pydist.NodeSummary = plan.summary().nodes[0]

        self.update = self.sync  # wrong
        self.report: pydist.PublishedReport  # wrong
