"""`pydist demo`: FSDP2's layout to vLLM's between local processes, checked element by element."""

import tempfile
from dataclasses import asdict
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.spawn import spawn

from pydist.checkpoint.loading import load_checkpoint
from pydist.checkpoint.readers.huggingface import read_folder
from pydist.checkpoint.readers.mapping import map_tensors
from pydist.checkpoint.readers.reading import read_model
from pydist.checkpoint.saving import save_checkpoint
from pydist.checkpoint.storage.lookup import locate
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
from pydist.shell.collective import collective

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
    """Save a small model with random weights, for when the hub is out of reach."""
    layout = TorchLayout(model=ModelSpec.from_hf_config(_SMALL_CONFIG))
    weights = allocate(layout, 0)
    for buffer in weights.buffers.values():
        buffer.normal_()
    save_checkpoint(folder, layout, weights)
    return folder


def _widest_engine(model: ModelSpec) -> VllmLayout:
    """vLLM's layout on as many of the ranks as the model allows."""
    for tp in range(_RANKS, 1, -1):
        try:
            return VllmLayout(model=model, tp=tp)
        except ValueError:
            print(f"vLLM cannot run this model at tp={tp}; trying tp={tp - 1}")
    return VllmLayout(model=model)


def _check(folder: Path, layout: Layout, rank: int, weights: FlatParams) -> int:
    """Compare a rank's weights with plain slices of the checkpoint. Returns the element count."""
    stored = map_tensors(read_folder(folder)[1] or {})
    whole_tensors = {}
    for name, stored_name in recognise(layout.model, stored).items():
        whole_tensors[layout.model.tied.get(name, name)] = stored[stored_name]

    count = 0
    for piece in layout.pieces(rank):
        flat = weights[piece.local].view(-1)
        actual: Tensor = flat[piece.offset :].as_strided(piece.shape, piece.strides or ())
        if piece.tensor:
            bounds = zip(piece.start, piece.shape, strict=True)
            box = tuple(slice(start, start + size) for start, size in bounds)
            expected = whole_tensors[piece.tensor][box]
        else:
            expected = torch.zeros_like(actual)  # The piece is padding.
        if not torch.equal(actual, expected):
            raise AssertionError(f"{piece.local} on rank {rank} differs from the checkpoint")
        count += actual.numel()
    return count


def _worker(rank: int, store_file: str, folder: Path, src: Layout, dst: Layout) -> None:
    """One rank of the demo: load its shard, sync twice, and check the second result."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store_file}", rank=rank, world_size=_RANKS)
    trained = load_checkpoint(folder, src)
    served = allocate(dst, rank) if rank in dst.ranks else None
    with Resharder(plan_reshard(src, dst)) as resharder:
        first_report = resharder.run(trained, served)
        if served:
            # Wipe the first result, so that the check is of the second run.
            for buffer in served.buffers.values():
                buffer.view(torch.uint8).fill_(0xFF)
        report = resharder.run(trained, served)

    count = _check(folder, dst, rank, served) if served else 0
    with collective(None, "demo") as call:
        results = call.gather((asdict(report), count), tuple[ReshardReport, int])
    if rank == 0:
        reports = [rank_report for rank_report, _ in results]
        total_count = sum(rank_count for _, rank_count in results)
        _print_results(reports, first_report.seconds, total_count)
    dist.destroy_process_group()


def _print_results(reports: list[ReshardReport], first_seconds: float, checked: int) -> None:
    moved_bytes = sum(report.received_bytes for report in reports)
    kept_bytes = sum(report.kept_bytes for report in reports)
    staging_bytes = max(report.staging_bytes for report in reports)
    seconds = reports[0].seconds
    print(f"moved    {in_units(moved_bytes)} between ranks, {in_units(kept_bytes)} kept in place")
    print(f"time     {seconds * 1e3:.0f} ms a sync, the first {first_seconds * 1e3:.0f} ms")
    print(f"staging  {in_units(staging_bytes)} per rank at most")
    print(f"checked  all {checked:,} elements match the checkpoint")


def run(name: str | None) -> None:
    """Run the demo on a folder or a hub name, or with None, on the default model."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            folder = locate(name or DEFAULT_MODEL)
        except PydistError as error:
            if name:
                raise
            print(f"{error}\nUsing a small generated model instead.")
            name = "generated"
            folder = _generate(Path(scratch, "model"))
        model = read_model(folder)
        src = TorchLayout(model=model, dp=_RANKS, fsdp=True)
        dst = _widest_engine(model)
        print(f"model    {name or DEFAULT_MODEL}, {model.numel:,} parameters, {model.dtype}")
        print(f"reshard  FSDP2 on {_RANKS} ranks -> vLLM tp={dst.tp}", flush=True)
        spawn(_worker, (f"{scratch}/meeting", folder, src, dst), nprocs=_RANKS)
