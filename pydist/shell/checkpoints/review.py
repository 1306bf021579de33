"""Other copies of a model that lie in a folder."""

from collections.abc import Iterator
from pathlib import Path


def old_weights_in(folder: Path) -> Iterator[str]:
    yield from ()
