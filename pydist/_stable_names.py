"""Makes public classes and functions say that they are from `pydist`, wherever they are defined.

A pickle stores a class as its `__module__` and `__qualname__`. If those were the file's, then every
move of a file would break the pickles that users have stored. So they are set to `pydist` and a
name that never changes. Tracebacks and `help` then show the name that a user imports, too.

A public value may hold instances of classes that are not public. Those are listed in `INNER`.
"""

import ast
import os
import sys
from importlib import import_module


def _read_stub() -> dict[str, list[str]]:
    """The names that `__init__.pyi` imports from each module."""
    with open(os.path.join(os.path.dirname(__file__), "__init__.pyi"), encoding="utf-8") as stub:
        statements = ast.parse(stub.read()).body
    names_by_module: dict[str, list[str]] = {}
    for statement in statements:
        if isinstance(statement, ast.ImportFrom) and statement.module:
            names = names_by_module.setdefault(statement.module, [])
            names += [alias.name for alias in statement.names]
    return names_by_module


PUBLIC = _read_stub()
"""The public names that each module defines. Modules are given relative to `pydist`."""

INNER = {
    # The name in pickles: (the module, the name in that module)
    "_Converted": ("core.models.converted", "Converted"),
    "_Decoder": ("core.models.decoder", "Decoder"),
    "_EpochSampler": ("shell.helpers.epochs", "Epochs"),
    "_EpochPosition": ("shell.helpers.epochs", "Position"),
    "_ExplicitLayout": ("core.layouts.kinds.explicit", "ExplicitLayout"),
    "_FlatCut": ("core.geometry.flat_cuts", "FlatCut"),
    "_FrozenMap": ("core.values", "FrozenMap"),
    "_FrozenMatrix": ("core.values", "FrozenMatrix"),
    "_Listing": ("core.models.listing", "Listing"),
    "_LiveLayout": ("core.layouts.kinds.live", "LiveLayout"),
    "_QuantizedLayout": ("core.layouts.kinds.quantized", "QuantizedLayout"),
    "_ShardMetadata": ("core.layouts.kinds.traced", "ShardMetadata"),
    "_ShardPlacement": ("core.geometry.windows", "ShardPlacement"),
    "_TracedLayout": ("core.layouts.kinds.traced", "TracedLayout"),
    "_TracedTensor": ("core.layouts.kinds.traced", "Held"),
    "_restore_flat_params": ("copy.flat.params", "_restored"),
}
"""What the pickles of public values name, other than public names.

The keys are part of a stored format, and are never changed or removed. When a class is moved or
renamed, change only its value here.
"""


def load_inner(stable_name: str) -> object:
    """Import what a key of `INNER` stands for."""
    module, name = INNER[stable_name]
    return getattr(import_module(f"pydist.{module}"), name)


def apply_to_loaded() -> None:
    """Give their stable names to all the classes and functions that have been imported so far.

    It runs after the first use of each public name. That covers whatever a call can return, as the
    call's module has imported those classes.
    """
    for module, names in PUBLIC.items():
        for name in names:
            _apply(module, name, name)
    for stable_name, (module, name) in INNER.items():
        _apply(module, name, stable_name)


def _apply(module: str, name: str, stable_name: str) -> None:
    # The module may not be loaded, or another thread may be half way through loading it.
    value = getattr(sys.modules.get(f"pydist.{module}"), name, None)
    if value is not None and value.__module__ != "pydist":
        value.__qualname__ = stable_name
        value.__module__ = "pydist"
