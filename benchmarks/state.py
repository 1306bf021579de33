"""Saving, loading and converting AdamW's whole state, beside torch.distributed.checkpoint."""

import ctypes
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import pydist
from benchmarks import ranks
from benchmarks.measure import check, in_ms, medians, report, reset_peak, status_bytes
from benchmarks.models import pretrained, trainer_of
from pydist.checkpoint.converting import convert
from pydist.checkpoint.storage.lookup import locate

_Save: TypeAlias = Callable[[], Callable[[], object] | None]
"""A save. One that goes on in the background returns what waits for its end."""


def for_dcp(state: dict[str, Any]) -> dict[str, Any]:
    model_state, optimizer_state = get_state_dict(state["model"], state["optimizer"])
    return {"model": model_state, "optimizer": optimizer_state}


def _write_plainly(path: Path, nbytes: int) -> None:
    """As fast as the disk goes: one buffer, again and again, past the page cache."""
    block = torch.ones(65 << 20, dtype=torch.uint8)
    aligned = block[-block.data_ptr() % 4096 :]  # O_DIRECT takes only whole pages.
    data = aligned[: 64 << 20].numpy().data
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    with open(descriptor, "wb", buffering=0) as file:
        for _ in range(round(nbytes / len(data))):
            file.write(data)
        os.fsync(file.fileno())


def _empty(folder: Path) -> None:
    for path in folder.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _time_saves(rank: int, folder: Path, saves: dict[str, _Save], repeats: int) -> dict[str, float]:
    """The median seconds of each save into `folder`, after one run that warms it up.

    Neither the wait that a save returns is timed, nor deleting its files.
    """
    times: dict[str, list[float]] = {name: [] for name in saves}
    for _ in range(repeats + 1):
        for name, save in saves.items():
            pydist.barrier()
            began = time.perf_counter()
            wait = save()
            pydist.barrier()
            times[name].append(time.perf_counter() - began)

            if wait:
                wait()
            pydist.barrier()
            if rank == 0:
                _empty(folder)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def _saving(rank: int, folder: Path, scratch: Path) -> None:
    """Time whole saves and background saves, and leave one of each library's for the loads."""
    state, tensors = trainer_of(pretrained(folder))
    nbytes = sum(tensor.nbytes for tensor in tensors)
    timed_folder = scratch / "timed"
    timed_folder.mkdir(exist_ok=True)
    numbers = count()

    def new_path() -> Path:
        return timed_folder / str(next(numbers))

    def save_with_dcp(path: Path) -> None:
        dcp.save(for_dcp(state), checkpoint_id=path)

    whole_saves: dict[str, _Save] = {
        "ours": lambda: pydist.save_state(new_path(), state),
        "dcp.save": lambda: save_with_dcp(new_path()),
        "a plain write": lambda: _write_plainly(new_path().with_suffix(f".{rank}"), nbytes),
    }
    whole = _time_saves(rank, timed_folder, whole_saves, repeats=2)

    destination = torch.ones(nbytes, dtype=torch.uint8)
    source = torch.ones(nbytes, dtype=torch.uint8)
    dcp_group: Any = dist.new_group()

    def memcpy() -> None:
        ctypes.memmove(destination.data_ptr(), source.data_ptr(), nbytes)

    def async_save() -> Callable[[], object]:
        future: Any = dcp.async_save(
            for_dcp(state), checkpoint_id=new_path(), process_group=dcp_group
        )
        return partial(future.result)

    background_saves: dict[str, _Save] = {
        "ours": lambda: pydist.save_state(new_path(), state, background=True).wait,
        "dcp.async_save": async_save,
        "memcpy": memcpy,
    }
    held = _time_saves(rank, timed_folder, background_saves, repeats=5)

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


def checksums(tensors: list[torch.Tensor]) -> list[float]:
    return [tensor.view(torch.int32).sum().item() for tensor in tensors]


def _loading(rank: int, folder: Path, scratch: Path) -> None:
    """Time loads of what `_saving` has left, on another number of ranks."""
    state, tensors = trainer_of(pretrained(folder))
    wanted = checksums(tensors)

    def with_dcp() -> None:
        loaded = for_dcp(state)
        dcp.load(loaded, checkpoint_id=scratch / "dcp")
        set_state_dict(
            state["model"],
            state["optimizer"],
            model_state_dict=loaded["model"],
            optim_state_dict=loaded["optimizer"],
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
        check(checksums(tensors) == wanted, label)
    times = medians(contenders, 3, pydist.barrier)
    if rank == 0:
        report("a load at another size: times dcp.load", times["dcp.load"] / times["ours"], least=2)
        print(f"    {in_ms(times)}", flush=True)


def _read_whole(folder: Path) -> Mapping[str, torch.Tensor]:
    layout = pydist.TorchLayout(model=pydist.read_model(folder))
    return pydist.load_checkpoint(folder, layout)


def _converting(rank: int, folder: Path, scratch: Path) -> None:
    """Time the conversion of DCP's files to a Hugging Face folder, and measure its memory."""
    numbers = count()
    peaks: dict[str, int] = {}

    def theirs(out: Path) -> None:
        file = out.with_suffix(".pt")
        dcp_to_torch_save(scratch / "dcp", file)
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

    contenders: dict[str, Callable[[], object]] = {
        "ours": partial(measured, "ours", ours),
        "theirs": partial(measured, "theirs", theirs),
    }
    times = medians(contenders, 2)
    our_weights = _read_whole(scratch / "out-0")
    their_weights = _read_whole(scratch / "out-1")
    check(all(our_weights[name].equal(their_weights[name]) for name in their_weights), "convert")
    report("DCP to Hugging Face: times torch's way", times["theirs"] / times["ours"], least=3)
    report("the same: memory, over torch's way", peaks["ours"] / peaks["theirs"], most=0.25)
    print(f"    {in_ms(times)}; {peaks['ours'] >> 20} and {peaks['theirs'] >> 20} MiB", flush=True)


def main() -> None:
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        for size, body in ((2, _saving), (3, _loading), (1, _converting)):
            ranks.run(size, body, locate(ranks.MODEL), Path(scratch))
