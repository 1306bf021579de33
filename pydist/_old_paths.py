"""Opens the pickles of releases 0.1.0 to 0.3.0, which name the files that classes were in.

Where such a module no longer exists, the import hook here makes a stand-in for it, which hands out
today's classes. Later releases pickle only stable names (`_stable_names.py`), so this table is
complete, and a file that moves needs no new row.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Self

PICKLED = {
    # Release 0.1.0.
    "core.buckets": ["Bucket", "BufferSpec", "ContiguousParamSpec"],
    "core.decoder": ["Decoder"],
    "core.errors": ["PydistError", "RankError"],
    "core.family": ["Family"],
    "core.frozen": ["FrozenMap"],
    "core.layouts.explicit": ["ExplicitLayout"],
    "core.layouts.live": ["LiveLayout"],
    "core.layouts.megatron": ["MegatronLayout"],
    "core.layouts.part": ["Local", "Pieces", "Shard"],
    "core.layouts.piece": ["Piece"],
    "core.layouts.placement": ["Cut"],
    "core.layouts.pytorch": ["TorchLayout"],
    "core.layouts.vllm": ["VllmLayout"],
    "core.model": ["Listing", "ModelSpec"],
    "core.plan": ["RankPlan", "ReshardPlan", "_Side"],
    "core.report": ["ReshardReport"],
    "core.setting": ["DistSetting"],
    "core.summary": ["Link", "PlanSummary", "RankSummary"],
    "core.views": ["Views"],
    "core.work": ["End", "Flow", "Work"],
    "shell.collectives": ["share"],
    "shell.loading": ["load_checkpoint"],
    "shell.training": ["_Epochs"],
    "tensors.flat": ["allocate"],
    # Releases 0.2.0 and 0.3.0.
    "core.buffers.buckets": ["Bucket", "BufferSpec", "ContiguousParamSpec"],
    "core.geometry.matrix": ["FrozenMatrix"],
    "core.geometry.placement": ["Cut"],
    "core.job.setting": ["DistSetting"],
    "core.layouts.engines.megatron": ["MegatronLayout"],
    "core.layouts.engines.vllm": ["VllmLayout"],
    "core.layouts.kinds.explicit": ["ExplicitLayout"],
    "core.layouts.kinds.live": ["LiveLayout"],
    "core.layouts.kinds.pytorch": ["TorchLayout"],
    "core.layouts.kinds.quantized": ["QuantizedLayout"],
    "core.layouts.kinds.traced": ["Held", "Holding", "TracedLayout"],
    "core.models.block_fp8": ["BlockFp8"],
    "core.models.converted": ["Converted"],
    "core.models.decoder": ["Decoder"],
    "core.models.family": ["Family"],
    "core.models.listing": ["Listing"],
    "core.models.spec": ["ModelSpec"],
    "core.planning.plan": ["RankPlan", "ReshardPlan"],
    "core.planning.report": ["ReshardReport"],
    "core.planning.summary": ["Link", "NodeSummary", "PlanSummary", "RankSummary"],
    "core.values": ["FrozenMap"],
    "engines.engines": ["UpdateReport"],
    "engines.trainer.reports": ["EngineStatus", "UpdateReport"],
    "shell.checkpoints.loading": ["load_checkpoint"],
    "shell.group.collectives": ["share"],
    "shell.helpers.epochs": ["EpochLoader", "Epochs", "Position"],
    "shell.publishing.publisher": ["PublishReport"],
    "shell.sync.resharder": ["Resharder"],
    "tensors.buffers.intervals": ["IntervalTable"],
    "tensors.buffers.params": ["_restored", "allocate"],
}
"""The names that those pickles look up in each module, relative to `pydist`.

A module that still exists is imported as usual, and so must keep these names or be deleted whole.
"""

_STABLE_NAMES = {
    "Converted": "_Converted",
    "Cut": "_ShardPlacement",
    "Decoder": "_Decoder",
    "Epochs": "_EpochSampler",
    "_Epochs": "_EpochSampler",
    "ExplicitLayout": "_ExplicitLayout",
    "FrozenMap": "_FrozenMap",
    "FrozenMatrix": "_FrozenMatrix",
    "Held": "_TracedTensor",
    "Holding": "_ShardMetadata",
    "Listing": "_Listing",
    "LiveLayout": "_LiveLayout",
    "Position": "_EpochPosition",
    "QuantizedLayout": "_QuantizedLayout",
    "TracedLayout": "_TracedLayout",
    "_restored": "_restore_flat_params",
}
"""What `pydist` calls each of the old names that are not public."""

_PLAN_INTERNALS = {"_Side", "End", "Flow", "Local", "Pieces", "Shard", "Views", "Work"}
"""Classes within a plan of 0.1.0. They open as plain tuples, and the plan is then made anew."""


class _PlanInternal(tuple[object, ...]):
    def __new__(cls, *fields: object) -> Self:
        return super().__new__(cls, fields)


class _OldModules:
    """An import hook and loader. It is asked last, and so only about modules that do not exist."""

    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, old_path = fullname.partition(".")
        if package != "pydist":
            return None
        is_package = any(module.startswith(f"{old_path}.") for module in PICKLED)
        if not is_package and old_path not in PICKLED:
            return None
        # To inherit from importlib.abc.Loader would slow `import pydist` down.
        return ModuleSpec(fullname, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave it to Python to make an empty module."""

    def exec_module(self, module: ModuleType) -> None:
        old_names = PICKLED.get(module.__name__.removeprefix("pydist."), [])

        # Each name is loaded only when it is asked for, since some of them need torch.
        def find(name: str) -> object:
            if name not in old_names:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            if name in _PLAN_INTERNALS:
                return _PlanInternal
            return getattr(sys.modules["pydist"], _STABLE_NAMES.get(name, name))

        vars(module)["__getattr__"] = find


def install() -> None:
    """Add the import hook."""
    sys.meta_path.append(_OldModules())
