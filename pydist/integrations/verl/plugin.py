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


def _change(module: ModuleType) -> None:
    getattr(importlib.import_module("pydist.integrations.verl.backend"), _CHANGES[module.__name__])(
        module
    )


def _execute_and_change(execute: Callable[[ModuleType], None], module: ModuleType) -> None:
    execute(module)
    _change(module)


class _Finder:
    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name not in _CHANGES or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec:
            spec.loader.exec_module = partial(_execute_and_change, spec.loader.exec_module)
        return spec or None


sys.meta_path.insert(0, _Finder())
for _name in _CHANGES.keys() & sys.modules.keys():
    _change(sys.modules[_name])
