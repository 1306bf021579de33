"""Runs in an engine's workers: shows a test what a draft holds, and makes a sleep lose it."""

import os
from pathlib import Path

import torch


def _save(draft, rank, moment):
    tensors = {
        f"{path}.{name}": tensor.detach().clone().as_subclass(torch.Tensor)
        for path, layer in draft.named_modules(remove_duplicate=False)
        for name, tensor in (vars(layer) | layer._parameters | layer._buffers).items()
        if torch.is_tensor(tensor) and name != "kv_cache"
    }
    folder = Path(os.environ["ENGINE_FAULT_FILE"]).parent
    torch.save(tensors, folder / f"draft-{moment}-{rank}.pt")


def watch(draft, rank):
    """Save the draft's tensors now, as the engine has loaded them, and after every write."""
    from pydist.serving.worker.worker import Worker

    handle = Worker.handle

    def handle_and_save(worker, command, **options):
        report = handle(worker, command, **options)
        if command.name == "write":
            _save(draft, rank, "now")
        return report

    Worker.handle = handle_and_save
    _save(draft, rank, "start")


def discard(draft, target):
    """On a GPU, a sleep loses all of a draft that is not the target's, its buffers too."""
    kept = {buffer.data_ptr() for buffer in target.buffers()}
    with torch.inference_mode():
        for tensor in (*draft.parameters(), *draft.buffers()):
            if tensor.data_ptr() not in kept:
                tensor.fill_(torch.nan if tensor.is_floating_point() else 1)
