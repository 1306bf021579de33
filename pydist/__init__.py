"""Move a model's weights between parallel layouts, shard to shard.

Importing pydist loads no torch. The names that need it load on first use.
"""

import importlib as _importlib
import typing as _typing

from pydist.core.buckets import (
    Bucket,
    BufferSpec,
    ContiguousParamSpec,
    build_param_spec,
    param_intervals_from_keys,
    param_size_from_keys,
)
from pydist.core.errors import PydistError, RankError
from pydist.core.family import Family
from pydist.core.intervals import are_intervals_contiguous, merge_intervals
from pydist.core.layouts.base import Layout
from pydist.core.layouts.megatron import MegatronLayout
from pydist.core.layouts.piece import Piece
from pydist.core.layouts.pytorch import TorchLayout
from pydist.core.layouts.vllm import VllmLayout
from pydist.core.model import ModelSpec
from pydist.core.partition import partition_balanced
from pydist.core.plan import RankPlan, ReshardPlan, plan_reshard
from pydist.core.report import ReshardReport
from pydist.core.setting import DistSetting
from pydist.core.summary import PlanSummary

if _typing.TYPE_CHECKING:
    from pydist import nn
    from pydist.shell.collectives import average, barrier, is_shared_disk, share
    from pydist.shell.devices import (
        empty_cache,
        gc_collect,
        get_current_device,
        get_device,
        get_device_count,
        get_device_module,
        get_max_reserved_memory,
        get_physical_device_count,
        ipc_collect,
        is_rocm,
        set_device,
        synchronize,
        time_synchronize,
    )
    from pydist.shell.discovery import layout_of
    from pydist.shell.folder import read_model
    from pydist.shell.groups import Connection, connect
    from pydist.shell.identity import (
        get_dist_setting,
        get_global_rank,
        get_local_rank,
        get_world_size,
    )
    from pydist.shell.loading import load_checkpoint
    from pydist.shell.process import init_process_group, process_group
    from pydist.shell.resharder import Resharder
    from pydist.shell.saving import save_checkpoint
    from pydist.shell.training import loader, wrap_ddp
    from pydist.shell.turns import disable_barriers, main_first
    from pydist.tensors.alone import shard_state_dict, simulate
    from pydist.tensors.flat import FlatParams, allocate, flatten_module
    from pydist.tensors.intervals import IntervalTable, set_intervals, slice_intervals
    from pydist.tensors.pickling import object_to_tensor, tensor_to_object
else:
    # Hidden from type checkers, which would otherwise accept any misspelt name.
    def __getattr__(name: str) -> object:
        if name == "nn":
            return _importlib.import_module("pydist.nn")
        for module, names in _LAZY.items():
            if name in names.split():
                value = globals()[name] = getattr(
                    _importlib.import_module(f"pydist.{module}"), name
                )
                return value
        raise AttributeError(f"module 'pydist' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)


_LAZY = {
    "shell.collectives": "average barrier is_shared_disk share",
    "shell.devices": "empty_cache gc_collect get_current_device get_device get_device_count "
    "get_device_module get_max_reserved_memory get_physical_device_count "
    "ipc_collect is_rocm set_device synchronize time_synchronize",
    "shell.discovery": "layout_of",
    "shell.folder": "read_model",
    "shell.groups": "Connection connect",
    "shell.identity": "get_dist_setting get_global_rank get_local_rank get_world_size",
    "shell.loading": "load_checkpoint",
    "shell.process": "init_process_group process_group",
    "shell.resharder": "Resharder",
    "shell.saving": "save_checkpoint",
    "shell.training": "loader wrap_ddp",
    "shell.turns": "disable_barriers main_first",
    "tensors.alone": "shard_state_dict simulate",
    "tensors.flat": "FlatParams allocate flatten_module",
    "tensors.intervals": "IntervalTable set_intervals slice_intervals",
    "tensors.pickling": "object_to_tensor tensor_to_object",
}

__all__ = [
    "Bucket",
    "BufferSpec",
    "Connection",
    "ContiguousParamSpec",
    "DistSetting",
    "Family",
    "FlatParams",
    "IntervalTable",
    "Layout",
    "MegatronLayout",
    "ModelSpec",
    "Piece",
    "PlanSummary",
    "PydistError",
    "RankError",
    "RankPlan",
    "ReshardPlan",
    "ReshardReport",
    "Resharder",
    "TorchLayout",
    "VllmLayout",
    "allocate",
    "are_intervals_contiguous",
    "average",
    "barrier",
    "build_param_spec",
    "connect",
    "disable_barriers",
    "empty_cache",
    "flatten_module",
    "gc_collect",
    "get_current_device",
    "get_device",
    "get_device_count",
    "get_device_module",
    "get_dist_setting",
    "get_global_rank",
    "get_local_rank",
    "get_max_reserved_memory",
    "get_physical_device_count",
    "get_world_size",
    "init_process_group",
    "ipc_collect",
    "is_rocm",
    "is_shared_disk",
    "layout_of",
    "load_checkpoint",
    "loader",
    "main_first",
    "merge_intervals",
    "nn",
    "object_to_tensor",
    "param_intervals_from_keys",
    "param_size_from_keys",
    "partition_balanced",
    "plan_reshard",
    "process_group",
    "read_model",
    "save_checkpoint",
    "set_device",
    "set_intervals",
    "shard_state_dict",
    "share",
    "simulate",
    "slice_intervals",
    "synchronize",
    "tensor_to_object",
    "time_synchronize",
    "wrap_ddp",
]
