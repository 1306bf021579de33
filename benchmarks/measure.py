"""Timing and reporting, the same for every suite."""

import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

Contenders = Mapping[str, Callable[[], object]]
"""The calls that are to be compared, by name."""


def medians(
    contenders: Contenders, repeats: int, fence: Callable[[], object] = lambda: None
) -> dict[str, float]:
    """Each contender's median seconds, after one warm-up.

    Contenders take turns, so drift hits them alike. `fence` runs before and after each call, to
    wait for other ranks or for a device.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats + 1):
        for name, contender in contenders.items():
            fence()
            began = time.perf_counter()
            contender()
            fence()
            times[name].append(time.perf_counter() - began)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def in_ms(times: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {seconds * 1e3:.1f} ms" for name, seconds in times.items())


def report(
    label: str, value: float, *, least: float | None = None, most: float | None = None
) -> None:
    """Print a figure, with its goal if it has one, and whether it has missed that."""
    goal = ""
    is_met = True
    if least is not None:
        goal = f"goal >= {least:g}"
        is_met = value >= least
    if most is not None:
        goal = f"goal <= {most:g}"
        is_met = value <= most
    if not is_met:
        goal += "  MISSED"
    print(f"{label:<66}{value:>8.2f}  {goal}", flush=True)


def check(condition: object, what: str) -> None:
    """Like `assert`, but `python -O` does not remove it."""
    if not condition:
        raise AssertionError(f"wrong result: {what}")


def status_bytes(field: str) -> int:
    """A size from /proc/self/status, such as VmRSS or its peak, VmHWM."""
    _, _, rest = Path("/proc/self/status").read_text().partition(f"{field}:")
    kibibytes = int(rest.split()[0])
    return kibibytes << 10


def reset_peak() -> int:
    """Makes VmHWM begin again from the bytes that are resident now, and returns those."""
    Path("/proc/self/clear_refs").write_text("5")
    return status_bytes("VmRSS")
