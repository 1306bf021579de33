"""The entry point that every verl process imports. It changes modules as verl imports them.

Importing them here would start vLLM and Ray's client in processes that need neither.
"""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_CHANGES = {
    "verl.checkpoint_engine.base": "change_manager",
    "verl.workers.engine_workers": "change_worker",
    "verl.workers.rollout.vllm_rollout.vllm_async_server": "change_server",
}
"""For each of verl's modules, the name of the function in `backend.py` that changes it."""


def _change(module: ModuleType) -> None:
    backend = importlib.import_module("pydist.integrations.verl.backend")
    change = getattr(backend, _CHANGES[module.__name__])
    change(module)


def _execute_and_change(execute: Callable[[ModuleType], None], module: ModuleType) -> None:
    execute(module)
    _change(module)


class _ChangingFinder:
    """An import hook that leaves finding to the others, and changes a module once it has run."""

    def __init__(self) -> None:
        self._finding: set[str] = set()
        """The modules that this is asking the other finders for, and so must pass on itself."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name not in _CHANGES or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec:
            loader: Any = spec.loader
            loader.exec_module = partial(_execute_and_change, loader.exec_module)
        return spec


sys.meta_path.insert(0, _ChangingFinder())
for _name in _CHANGES.keys() & sys.modules.keys():
    _change(sys.modules[_name])
