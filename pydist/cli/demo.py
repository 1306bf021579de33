"""`pydist demo`: FSDP2's layout to vLLM's between local processes, checked element by element."""

import tempfile
from dataclasses import asdict
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.spawn import spawn

from pydist.checkpoint.loading import load_checkpoint
from pydist.checkpoint.readers.folder import read_folder
from pydist.checkpoint.readers.hub import locate
from pydist.checkpoint.readers.mapping import mapped
from pydist.checkpoint.readers.reading import read_model
from pydist.checkpoint.saving import save_checkpoint
from pydist.copy.flat.params import FlatParams, allocate
from pydist.core.errors import PydistError
from pydist.core.layouts.engines.vllm import VllmLayout
from pydist.core.layouts.kinds.pytorch import TorchLayout
from pydist.core.layouts.layout import Layout
from pydist.core.layouts.naming import recognise
from pydist.core.models.spec import ModelSpec
from pydist.core.planning.plan import plan_reshard
from pydist.core.planning.report import ReshardReport
from pydist.core.planning.summary import in_units
from pydist.reshard.resharder import Resharder
from pydist.shell.channel import collective

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_RANKS = 3
_SMALL_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 192,
    "intermediate_size": 576,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "num_hidden_layers": 4,
    "vocab_size": 3050,
    "tie_word_embeddings": True,
}


def _generate(folder: Path) -> Path:
    layout = TorchLayout(model=ModelSpec.from_hf_config(_SMALL_CONFIG))
    weights = allocate(layout, 0)
    for buffer in weights.buffers.values():
        buffer.normal_()
    save_checkpoint(folder, layout, weights)
    return folder


def _widest_engine(model: ModelSpec) -> VllmLayout:
    for tp in range(_RANKS, 1, -1):
        try:
            return VllmLayout(model=model, tp=tp)
        except ValueError:
            print(f"vLLM cannot run this model at tp={tp}; trying tp={tp - 1}")
    return VllmLayout(model=model)


def _check(folder: Path, layout: Layout, rank: int, weights: FlatParams) -> int:
    """Compare with plain slices of the checkpoint, and count the elements."""
    stored = mapped(read_folder(folder)[1] or {})
    full = {
        layout.model.tied.get(n, n): stored[key]
        for n, key in recognise(layout.model, stored).items()
    }
    count = 0
    for piece in layout.pieces(rank):
        flat = weights[piece.local].view(-1)
        got: Tensor = flat[piece.offset :].as_strided(piece.shape, piece.strides or ())
        box = tuple(slice(at, at + size) for at, size in zip(piece.start, piece.shape, strict=True))
        if not torch.equal(got, full[piece.tensor][box] if piece.tensor else torch.zeros_like(got)):
            raise AssertionError(f"{piece.local} on rank {rank} differs from the checkpoint")
        count += got.numel()
    return count


def _worker(rank: int, meeting: str, folder: Path, src: Layout, dst: Layout) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=_RANKS)
    trained = load_checkpoint(folder, src)
    served = allocate(dst, rank) if rank in dst.ranks else None
    with Resharder(plan_reshard(src, dst)) as resharder:
        first = resharder.run(trained, served)
        for buffer in served.buffers.values() if served else ():
            buffer.view(torch.uint8).fill_(0xFF)
        report = resharder.run(trained, served)
    count = _check(folder, dst, rank, served) if served else 0
    with collective(None, "demo") as channel:
        results = channel.gather((asdict(report), count), tuple[ReshardReport, int])
    if rank == 0:
        reports = [report for report, _ in results]
        moved, kept = sum(r.received_bytes for r in reports), sum(r.kept_bytes for r in reports)
        print(f"moved    {in_units(moved)} between ranks, {in_units(kept)} kept in place")
        print(
            f"time     {report.seconds * 1e3:.0f} ms a sync, the first {first.seconds * 1e3:.0f} ms"
        )
        print(f"staging  {in_units(max(r.staging_bytes for r in reports))} per rank at most")
        print(f"checked  all {sum(n for _, n in results):,} elements match the checkpoint")
    dist.destroy_process_group()


def run(name: str | None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            folder = locate(name or DEFAULT_MODEL)
        except PydistError as error:
            if name:
                raise
            print(f"{error}\nUsing a small generated model instead.")
            name, folder = "generated", _generate(Path(scratch, "model"))
        model = read_model(folder)
        src, dst = TorchLayout(model=model, dp=_RANKS, fsdp=True), _widest_engine(model)
        print(f"model    {name or DEFAULT_MODEL}, {model.numel:,} parameters, {model.dtype}")
        print(f"reshard  FSDP2 on {_RANKS} ranks -> vLLM tp={dst.tp}", flush=True)
        spawn(_worker, (f"{scratch}/meeting", folder, src, dst), nprocs=_RANKS)
