"""One cell of the matrix: a call of pydist's, timed beside its peers and a memcpy."""

import ctypes
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

import pydist
from benchmarks.measure import report

Call: TypeAlias = Callable[[], object]
"""If it returns a `Later`, that is run outside the timing."""

_MEMCPY = "memcpy"


class Later(NamedTuple):
    """What a call leaves to be done, such as the wait for a background save."""

    finish: Callable[[], object]


class Cell(NamedTuple):
    """The seconds that a call took the first time, and the medians of all from then on."""

    first: float
    ours: float
    memcpy: float
    peers: Mapping[str, float]

    @property
    def memcpys(self) -> float:
        return self.ours / self.memcpy

    @property
    def speedup(self) -> float:
        """Over the fastest peer."""
        return min(self.peers.values()) / self.ours

    def __str__(self) -> str:
        text = f"{self.first * 1e3:9.1f}{self.ours * 1e3:9.1f}{self.memcpys:9.1f}"
        if self.peers:
            fastest = min(self.peers, key=self.peers.__getitem__)
            text += f"{self.speedup:9.1f}  {fastest}, {self.peers[fastest] * 1e3:.1f} ms"
        return text


class Row:
    """The cells of one model on one rank. Every method is collective.

    Args:
        kind: The model's name in the matrix.
        rank: Only rank 0 prints.
    """

    def __init__(self, kind: str, rank: int) -> None:
        self.kind = kind
        self.rank = rank
        self._goals: list[Call] = []
        if rank == 0:
            print(f"{kind:<26} first ms       ms  memcpys  times the fastest peer", flush=True)

    def time(
        self,
        label: str,
        ours: Call,
        moved: Iterable[Tensor],
        peers: Mapping[str, Call] | None = None,
        *,
        before: Call = lambda: None,
        repeats: int = 5,
    ) -> Cell:
        """Time and print a cell. The contenders take turns, and `before` precedes each turn.

        Each rank's memcpy is of as many bytes as the tensors in `moved` have.
        """
        nbytes = sum(tensor.nbytes for tensor in moved)
        source, destination = torch.ones(2, nbytes, dtype=torch.uint8)

        def memcpy() -> None:
            ctypes.memmove(destination.data_ptr(), source.data_ptr(), nbytes)

        contenders = {label: ours, _MEMCPY: memcpy, **(peers or {})}
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(repeats + 1):
            before()
            for name, contender in contenders.items():
                times[name].append(_seconds_of(contender))

        repeated = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
        cell = Cell(times[label][0], repeated.pop(label), repeated.pop(_MEMCPY), repeated)
        if self.rank == 0:
            print(f"  {label:<24}{cell}", flush=True)
        return cell

    def goal(
        self,
        kind: str,
        label: str,
        value: float,
        *,
        least: float | None = None,
        most: float | None = None,
    ) -> None:
        """Note a figure that has a goal on one kind of model."""
        if kind == self.kind:
            self._goals.append(lambda: report(f"{kind}: {label}", value, least=least, most=most))

    def report_goals(self) -> None:
        for goal in self._goals if self.rank == 0 else ():
            goal()


def _seconds_of(call: Call) -> float:
    pydist.barrier()
    began = time.perf_counter()
    result = call()
    pydist.barrier()
    seconds = time.perf_counter() - began
    if isinstance(result, Later):
        result.finish()
    return seconds
