"""Changes an attribute of a framework's object for a while, where the framework has no hook."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replacing(owner: object, name: str, replacement: object) -> Iterator[None]:
    """`owner` is a module, a class or an instance, and may only inherit the attribute."""
    is_inherited = name not in vars(owner)
    original = vars(owner).get(name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if is_inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
