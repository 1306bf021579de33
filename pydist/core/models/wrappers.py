"""Tensor names as they really are, with the components that wrappers add."""

from collections.abc import Iterable

_WRAPPERS = frozenset({"_orig_mod", "module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


def unwrapped(name: str) -> str:
    *path, leaf = name.split(".")
    return ".".join([*(step for step in path if step not in _WRAPPERS), leaf])


def plain_names(names: Iterable[str]) -> dict[str, str]:
    """Map each name to itself without wrappers. Names that would then collide stay as they are."""
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(unwrapped(name), []).append(name)
    return {
        name: plain if len(same) == 1 else name for plain, same in alike.items() for name in same
    }
