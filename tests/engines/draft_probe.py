"""Shows a test what a model holds that the engine never runs, such as a draft.

`watch` and `discard` run in the engine's workers.
"""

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
    addresses = [weight.data_ptr() for weight in draft.parameters()]

    def handle_and_save(worker, command, **options):
        report = handle(worker, command, **options)
        if command.name == "write":
            assert [weight.data_ptr() for weight in draft.parameters()] == addresses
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


def held_in(server, moment="now"):
    """For the test: the watched model's tensors on every rank, at its "start", or "now"."""
    tensors = {}
    for path in sorted(server.folder.glob(f"draft-{moment}-*.pt")):
        rank = path.stem.rpartition("-")[2]
        tensors |= {f"{rank}:{name}": tensor for name, tensor in torch.load(path).items()}
    assert tensors
    return tensors


def differing(one, other):
    assert one.keys() == other.keys()
    return {name for name in one if not one[name].equal(other[name])}
