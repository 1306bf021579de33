"""A progress bar that costs nothing unless it is asked for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(label: str, total_bytes: int, *, shown: bool) -> Iterator[Callable[[int], object]]:
    """Show a bar while the block runs. Yields a function to call with the bytes just done."""
    if not shown:
        # Even a disabled tqdm starts a thread and makes a named semaphore, which a crash leaves.
        yield lambda _: None
        return
    from tqdm.auto import tqdm

    with tqdm(desc=label, total=total_bytes, unit="B", unit_scale=True) as bar:
        yield bar.update
