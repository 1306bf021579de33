"""Timing and reporting, the same for every suite."""

import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

Contenders = Mapping[str, Callable[[], object]]


def medians(
    contenders: Contenders, repeats: int, fence: Callable[[], object] = lambda: None
) -> dict[str, float]:
    """Median seconds after one warm-up. Contenders take turns, so drift hits them alike."""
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
    goal = ""
    if least is not None:
        goal = f"goal >= {least:g}{'' if value >= least else '  MISSED'}"
    if most is not None:
        goal = f"goal <= {most:g}{'' if value <= most else '  MISSED'}"
    print(f"{label:<66}{value:>8.2f}  {goal}", flush=True)


def check(condition: object, what: str) -> None:
    if not condition:
        raise AssertionError(f"wrong result: {what}")


def status_bytes(field: str) -> int:
    """A size from /proc/self/status, such as VmRSS or its peak, VmHWM."""
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) << 10


def reset_peak() -> int:
    """Makes VmHWM begin again from the bytes that are resident now, and returns those."""
    Path("/proc/self/clear_refs").write_text("5")
    return status_bytes("VmRSS")
