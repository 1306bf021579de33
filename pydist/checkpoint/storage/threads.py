"""Spreads work on many tensors over torch's number of threads, in tasks of a useful size."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_TASK_BYTES = 1 << 20
"""To hand a thread a task costs more than to digest a small tensor."""


def in_runs(
    items: Iterable[_Item], size_of: Callable[[_Item], int], most_bytes: int
) -> Iterator[list[_Item]]:
    """Divide items into consecutive runs of a bounded size. A larger item is a run by itself."""
    run: list[_Item] = []
    run_bytes = 0
    for item in items:
        nbytes = size_of(item)
        if run and run_bytes + nbytes > most_bytes:
            yield run
            run = []
            run_bytes = 0
        run.append(item)
        run_bytes += nbytes
    if run:
        yield run


def map_in_threads(
    function: Callable[[_Item], _Result], items: Sequence[_Item], size_of: Callable[[_Item], int]
) -> list[_Result]:
    """The function's result for each item, in order. `size_of` gives the bytes that it works on."""

    def work_on(run: list[_Item]) -> list[_Result]:
        return [function(item) for item in run]

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        results_by_run = pool.map(work_on, in_runs(items, size_of, _TASK_BYTES))
        return [result for results in results_by_run for result in results]
