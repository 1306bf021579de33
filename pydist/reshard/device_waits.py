"""Waits for a device that end at a deadline. A kernel that has lost its peer never ends."""

import time
from collections.abc import Iterable
from datetime import timedelta
from functools import partial

import torch

from pydist.core.errors import RankError
from pydist.shell.background import run_in_thread

_PAUSE_SECONDS = 5e-5


def _stuck(device: torch.device, timeout: timedelta) -> RankError:
    return RankError(f"{device} did not finish its work within {timeout.total_seconds():g} s")


def _synchronize(device: torch.device) -> None:
    if device.index:  # Or torch 2.11 makes a context on device 0.
        torch.accelerator.set_device_index(device)
    torch.accelerator.synchronize(device)


def wait_for_streams(devices: Iterable[torch.device], timeout: timedelta) -> None:
    """For what this thread's current stream on each has queued."""
    deadline = time.monotonic() + timeout.total_seconds()
    for device in devices:
        if device.type != "cuda":
            wait_for_devices([device], timeout)
            continue
        event = torch.cuda.current_stream(device).record_event()
        while not event.query():
            if time.monotonic() > deadline:
                raise _stuck(device, timeout)
            time.sleep(_PAUSE_SECONDS)


def wait_for_devices(devices: Iterable[torch.device], timeout: timedelta) -> None:
    """For all their streams. Only a call that blocks its caller may do that."""
    for device in devices:
        try:
            run_in_thread(partial(_synchronize, device)).result(timeout.total_seconds())
        except TimeoutError:
            raise _stuck(device, timeout) from None
