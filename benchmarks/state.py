"""Saving, loading and converting AdamW's whole state, beside torch.distributed.checkpoint."""

import ctypes
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import pydist
from benchmarks import ranks
from benchmarks.measure import check, in_ms, medians, report, reset_peak, status_bytes
from pydist.checkpoint.converting import convert
from pydist.checkpoint.readers.hub import locate


def _trainer(folder: Path) -> tuple[dict[str, Any], list[torch.Tensor]]:
    """A float32 model after one step, and this rank's tensors."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = parameter.detach()
    optimizer.step()
    optimizer.zero_grad()
    moments = [x for its in optimizer.state.values() for x in its.values() if x.ndim]
    tensors = [x.detach().to_local() for x in (*model.parameters(), *moments)]
    return {"model": model, "optimizer": optimizer}, tensors


def _for_dcp(state: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(state, get_state_dict(state["model"], state["optimizer"]), strict=True))


def _write_plainly(path: Path, nbytes: int) -> None:
    """As fast as the disk goes: one buffer, again and again, past the page cache."""
    block = torch.ones(65 << 20, dtype=torch.uint8)
    data = block[-block.data_ptr() % 4096 :][: 64 << 20].numpy().data
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT), "wb", buffering=0) as file:
        for _ in range(round(nbytes / len(data))):
            file.write(data)
        os.fsync(file.fileno())


def _saving(rank: int, folder: Path, scratch: Path) -> None:
    state, tensors = _trainer(folder)
    nbytes, numbers = sum(tensor.nbytes for tensor in tensors), count()
    (scratch / "each").mkdir(exist_ok=True)

    def new() -> Path:
        return scratch / "each" / str(next(numbers))

    def timed(
        contenders: dict[str, Callable[[], Callable[[], object] | None]], repeats: int = 2
    ) -> dict[str, float]:
        """Each may return what waits for its end, which is not timed. Nor is deleting its files."""
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for name, contender in [*contenders.items()] * (repeats + 1):
            pydist.barrier()
            began, wait = time.perf_counter(), contender()
            pydist.barrier()
            times[name].append(time.perf_counter() - began)
            if wait:
                wait()
            pydist.barrier()
            for path in (scratch / "each").iterdir() if rank == 0 else ():
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}

    def save_with_dcp(path: Path) -> None:
        dcp.save(_for_dcp(state), checkpoint_id=path)

    whole = timed(
        {
            "ours": lambda: pydist.save_state(new(), state),
            "dcp.save": lambda: save_with_dcp(new()),
            "a plain write": lambda: _write_plainly(new().with_suffix(f".{rank}"), nbytes),
        }
    )
    first, second = (torch.ones(nbytes, dtype=torch.uint8) for _ in range(2))

    def memcpy() -> None:
        ctypes.memmove(first.data_ptr(), second.data_ptr(), nbytes)

    aside: Any = dist.new_group()

    def async_save() -> Callable[[], object]:
        started: Any = dcp.async_save(_for_dcp(state), checkpoint_id=new(), process_group=aside)
        return partial(started.result)

    held = timed(
        {
            "ours": lambda: pydist.save_state(new(), state, background=True).wait,
            "dcp.async_save": async_save,
            "memcpy": memcpy,
        },
        repeats=5,
    )
    pydist.save_state(scratch / "ours", state)
    save_with_dcp(scratch / "dcp")
    if rank == 0:
        report("a whole save, over a plain write", whole["ours"] / whole["a plain write"], most=1.1)
        report("a whole save: times dcp.save", whole["dcp.save"] / whole["ours"])
        print(f"    {in_ms(whole)}; {2 * nbytes / 1e9:.1f} GB", flush=True)
        report(
            "a background save holds training, in memcpys", held["ours"] / held["memcpy"], most=1.5
        )
        report("the same, over dcp.async_save", held["ours"] / held["dcp.async_save"], most=1)
        print(f"    {in_ms(held)}", flush=True)


def _loading(rank: int, folder: Path, scratch: Path) -> None:
    state, tensors = _trainer(folder)
    wanted = [tensor.view(torch.int32).sum().item() for tensor in tensors]

    def with_dcp() -> None:
        dcp.load(found := _for_dcp(state), checkpoint_id=scratch / "dcp")
        model, optimizer = state.values()
        set_state_dict(
            model, optimizer, model_state_dict=found["model"], optim_state_dict=found["optimizer"]
        )

    contenders: dict[str, Callable[[], object]] = {
        "ours": lambda: pydist.load_state(scratch / "ours", state),
        "ours, from DCP's files": lambda: pydist.load_state(scratch / "dcp", state),
        "dcp.load": with_dcp,
    }
    for label, contender in contenders.items():
        for tensor in tensors:
            tensor.zero_()
        contender()
        check([tensor.view(torch.int32).sum().item() for tensor in tensors] == wanted, label)
    times = medians(contenders, 3, pydist.barrier)
    if rank == 0:
        report("a load at another size: times dcp.load", times["dcp.load"] / times["ours"], least=2)
        print(f"    {in_ms(times)}", flush=True)


def _converting(rank: int, folder: Path, scratch: Path) -> None:
    numbers, peaks = count(), dict[str, int]()

    def theirs(out: Path) -> None:
        dcp_to_torch_save(scratch / "dcp", file := out.with_suffix(".pt"))
        with torch.device("meta"):
            model: Any = transformers.LlamaForCausalLM(
                transformers.LlamaConfig.from_pretrained(folder)
            )
        model.load_state_dict(torch.load(file, mmap=True)["model"], assign=True)
        model.tie_weights()
        model.save_pretrained(out)
        file.unlink()

    def measured(name: str, call: Callable[[Path], object]) -> None:
        before = reset_peak()
        call(scratch / f"out-{next(numbers)}")
        peaks[name] = max(peaks.get(name, 0), status_bytes("VmHWM") - before)

    def ours(out: Path) -> None:
        convert(scratch / "dcp", out, None, None, model_name=str(folder))

    times = medians(
        {name: partial(measured, name, x) for name, x in (("ours", ours), ("theirs", theirs))}, 2
    )
    found = [pydist.TorchLayout(model=pydist.read_model(scratch / f"out-{at}")) for at in (0, 1)]
    a, b = (pydist.load_checkpoint(scratch / f"out-{at}", its) for at, its in enumerate(found))
    check(all(a[name].equal(b[name]) for name in b), "convert")
    report("DCP to Hugging Face: times torch's way", times["theirs"] / times["ours"], least=3)
    report("the same: memory, over torch's way", peaks["ours"] / peaks["theirs"], most=0.25)
    print(f"    {in_ms(times)}; {peaks['ours'] >> 20} and {peaks['theirs'] >> 20} MiB", flush=True)


def main() -> None:
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        for size, body in ((2, _saving), (3, _loading), (1, _converting)):
            ranks.run(size, body, locate(ranks.MODEL), Path(scratch))
