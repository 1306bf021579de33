"""Waits for accelerators, with a deadline, since a kernel that has lost its peer never ends."""

import time
from collections.abc import Iterable
from datetime import timedelta
from functools import partial

import torch

from pydist.core.errors import RankError
from pydist.shell.background import run_in_thread
from pydist.shell.timeouts import wait_until

_PAUSE_SECONDS = 5e-5


def _stuck(device: torch.device, timeout: timedelta) -> RankError:
    return RankError.timeout(
        f"{device} did not finish its work within {timeout.total_seconds():g} s"
    )


def _synchronize(device: torch.device) -> None:
    # This runs in a new thread, where torch 2.11 would otherwise make a context on device 0.
    if device.index:
        torch.accelerator.set_device_index(device)
    torch.accelerator.synchronize(device)


def wait_for_streams(devices: Iterable[torch.device], timeout: timedelta) -> None:
    """Wait for the work that is queued on this thread's current stream of each device."""
    deadline = time.monotonic() + timeout.total_seconds()
    for device in devices:
        if device.type != "cuda":
            wait_for_devices([device], timeout)
            continue
        event = torch.cuda.current_stream(device).record_event()
        if not wait_until(event.query, deadline, pause_seconds=_PAUSE_SECONDS):
            raise _stuck(device, timeout)


def wait_for_devices(devices: Iterable[torch.device], timeout: timedelta) -> None:
    """Wait for all the streams of each device.

    Only a blocking run may do this. During a started one, the caller goes on queueing work.
    """
    for device in devices:
        try:
            run_in_thread(partial(_synchronize, device)).result(timeout.total_seconds())
        except TimeoutError:
            raise _stuck(device, timeout) from None
