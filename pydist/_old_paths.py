"""The module paths that pickles of earlier releases name, and where their contents are now."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Self

_MOVED = {
    "core.buckets": "core.buffers.buckets",
    "core.decoder": "core.models.decoder",
    "core.family": "core.models.family",
    "core.frozen": "core.values",
    "core.intervals": "core.buffers.intervals",
    "core.layouts.base": "core.layouts.layout",
    "core.layouts.explicit": "core.layouts.kinds.explicit",
    "core.layouts.live": "core.layouts.kinds.live",
    "core.layouts.megatron": "core.layouts.engines.megatron",
    "core.layouts.part": "core.layouts.groups",
    "core.layouts.placement": "core.geometry.placement",
    "core.layouts.pytorch": "core.layouts.kinds.pytorch",
    "core.layouts.vllm": "core.layouts.engines.vllm",
    "core.model": "core.models.spec",
    "core.partition": "core.geometry.partition",
    "core.plan": "core.planning.plan",
    "core.report": "core.planning.report",
    "core.setting": "core.job.setting",
    "core.summary": "core.planning.summary",
    "core.views": "core.geometry.views",
    "core.work": "core.planning.rank_work",
    "engines.engines": "serving.trainer.engines",
    "engines.trl": "integrations.trl.sync",
    "shell.collectives": "shell.collectives",
    "shell.devices": "shell.devices",
    "shell.discovery": "weights.discovery",
    "shell.folder": "checkpoint.readers.reading",
    "shell.groups": "shell.connection",
    "shell.identity": "shell.identity",
    "shell.loading": "checkpoint.loading",
    "shell.process": "shell.process",
    "shell.resharder": "reshard.resharder",
    "shell.saving": "checkpoint.saving",
    "shell.training": "shell.helpers.epochs",
    "shell.turns": "shell.helpers.main_first",
    "tensors.alone": "reshard.executor.simulate",
    "tensors.flat": "copy.flat.params",
    "tensors.functional": "nn.functional",
    "tensors.intervals": "copy.flat.intervals",
    "tensors.meta": "nn.meta",
    "tensors.nested": "nn.nested",
    "tensors.pickling": "shell.pickling",
    "tensors.rope": "nn.rope",
}
_RENAMED = {"_Epochs": "Epochs"}
_RETIRED = {"_Side", "End", "Flow", "Local", "Pieces", "Shard", "Views", "Work"}
"""The insides of a pickled plan. They open as bare tuples, and the plan is made anew."""


class _Retired(tuple[object, ...]):
    def __new__(cls, *fields: object) -> Self:
        return super().__new__(cls, fields)


class _OldPaths(MetaPathFinder, Loader):
    """Makes an old module only when it is asked for, so that none of this loads torch."""

    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, rest = fullname.partition(".")
        return ModuleSpec(fullname, self) if package == "pydist" and rest in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        new = import_module(f"pydist.{_MOVED[module.__name__.removeprefix('pydist.')]}")

        def find(name: str) -> object:
            if name in _RETIRED:
                return _Retired
            face = sys.modules["pydist"]
            return getattr(face if name in face.__all__ else new, _RENAMED.get(name, name))

        vars(module)["__getattr__"] = find


def install() -> None:
    sys.meta_path.append(_OldPaths())
