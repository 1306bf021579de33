"""Move a model's weights between parallel layouts, shard to shard.

Every public name is listed in `__init__.pyi`, which type checkers read in place of this file. To
add a public name, add a line there.

A name's module is imported when the name is first used. So importing pydist loads neither torch nor
numpy nor pydantic, and an engine that only runs pydist's plugin pays almost nothing for it.
"""

import lazy_loader as _lazy_loader

from pydist import _old_paths, _stable_names

_load_public, __dir__, __all__ = _lazy_loader.attach(
    __name__, submodules=["nn"], submod_attrs=_stable_names.PUBLIC
)


def __getattr__(name: str) -> object:
    if name in __all__:
        value = _load_public(name)
    elif name in _stable_names.INNER:
        value = _stable_names.load_inner(name)
    else:
        raise AttributeError(f"module 'pydist' has no attribute {name!r}")
    _stable_names.apply_to_loaded()
    return value


_old_paths.install()
