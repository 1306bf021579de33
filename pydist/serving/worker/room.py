"""How much staging a GPU has room for, beside a trainer or an engine."""

import torch

from pydist._warnings import warn
from pydist.core.errors import PydistError
from pydist.core.planning.summary import in_units
from pydist.serving.worker.receiver import Receiver
from pydist.shell.background import is_in_background

_LEAST_STAGING_BYTES = 16 << 20
_MOST_STAGING_BYTES = 4 << 30
_SHARES_OF_FREE = 8
"""Staging grows to one of so many shares of the free memory. Other ranks may use the same GPU."""


def free_bytes(device: torch.device, wanted: int) -> int:
    """A GPU's free memory. If that is under `wanted`, torch's cache is given back first.

    Staging and NCCL cannot use what torch has cached.
    """
    free, _ = torch.cuda.mem_get_info(device)
    if free < wanted:
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(device)
    return free


def staging_that_fits(receiver: Receiver, wanted: int, other_bytes: int) -> int:
    """How much staging a worker's GPU has room for. Warns of less, and refuses too little."""
    free = free_bytes(receiver.device, wanted + other_bytes)
    left = free - other_bytes
    if left >= wanted:
        return wanted
    fact = (
        f"its GPU has {in_units(free)} free, and an update wants {in_units(wanted + other_bytes)}; "
        f"lower {receiver.memory_option}"
    )
    if left < _LEAST_STAGING_BYTES:
        raise PydistError(fact)
    warn(f"{fact}. It makes do with less staging, which is slower", RuntimeWarning)
    return left * 3 // 4


def spare_staging_bytes(device: torch.device) -> int:
    """The most staging that this rank could take now, and leave plenty free.

    It is a power of two, so that update after update has the same rounds, and compiles nothing.
    """
    if device.type != "cuda" or is_in_background():  # A trainer that computes on needs its memory.
        return 0
    share = torch.cuda.mem_get_info(device)[0] // _SHARES_OF_FREE
    power_of_two = 2 ** (share.bit_length() - 1) if share else 0
    return min(power_of_two, _MOST_STAGING_BYTES)
