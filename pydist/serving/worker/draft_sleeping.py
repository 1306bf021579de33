"""What is noted of a draft before its engine sleeps.

A sleep may discard a draft's weights, or keep them, by its level and by the engine's options. A few
bytes of each weight tell afterwards which it did. And engines save only the target's buffers, such
as rotary tables, which no checkpoint has. An engine may sleep before any trainer has connected, so
the note is kept on the draft itself.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pydist.copy.memory import CPU, as_bytes
from pydist.weights.tracing.ledger import key_of

_NOTE = "pydist_before_sleep"
_SAMPLE_BYTES = 256


class _Note(NamedTuple):
    samples: dict[str, Tensor]
    """The first bytes of each parameter that is not the target's."""
    buffers: dict[str, Tensor]


def _sample_of(weight: Tensor) -> Tensor:
    return as_bytes(weight.detach())[:_SAMPLE_BYTES].to(CPU, copy=True)


def note_sleep(draft: nn.Module, target: nn.Module) -> None:
    """Call this before a sleep. A second call changes nothing, since the weights may be gone."""
    if _NOTE in vars(draft):
        return
    shared = {key_of(tensor) for tensor in (*target.parameters(), *target.buffers())}

    def is_own(tensor: Tensor) -> bool:
        return tensor.numel() > 0 and not tensor.is_meta and key_of(tensor) not in shared

    samples = {
        name: _sample_of(weight) for name, weight in draft.named_parameters() if is_own(weight)
    }
    buffers = {
        name: buffer.to(CPU, copy=True) for name, buffer in draft.named_buffers() if is_own(buffer)
    }
    vars(draft)[_NOTE] = _Note(samples, buffers)


def recover_from_sleep(draft: nn.Module) -> bool:
    """Bring an awake draft's buffers back. Returns whether a sleep has lost its weights."""
    note: _Note | None = vars(draft).pop(_NOTE, None)
    if note is None:
        return False
    # Only in this mode may both kinds of tensor be written: ordinary ones, and its own.
    with torch.inference_mode():
        for name, values in note.buffers.items():
            draft.get_buffer(name).copy_(values)
    return any(
        not _sample_of(draft.get_parameter(name)).equal(sample)
        for name, sample in note.samples.items()
    )
