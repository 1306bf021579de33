"""Move a model's weights between parallel layouts, shard to shard.

Importing pydist loads no torch. The names that need it load on first use.
"""

import importlib as _importlib
import typing as _typing

from pydist import _old_paths
from pydist.core.buffers.buckets import (
    Bucket,
    BufferSpec,
    ContiguousParamSpec,
    build_param_spec,
    param_intervals_from_keys,
    param_size_from_keys,
)
from pydist.core.buffers.intervals import are_intervals_contiguous, merge_intervals
from pydist.core.errors import PydistError, RankError
from pydist.core.geometry.partition import partition_balanced
from pydist.core.job.setting import DistSetting
from pydist.core.layouts.engines.megatron import MegatronLayout
from pydist.core.layouts.engines.vllm import VllmLayout
from pydist.core.layouts.kinds import explicit as _explicit  # noqa: F401 (registers its kind)
from pydist.core.layouts.kinds import live as _live  # noqa: F401 (registers its kind)
from pydist.core.layouts.kinds import quantized as _quantized  # noqa: F401 (registers its kind)
from pydist.core.layouts.kinds import traced as _traced  # noqa: F401 (registers its kind)
from pydist.core.layouts.kinds.pytorch import TorchLayout
from pydist.core.layouts.layout import Layout
from pydist.core.layouts.piece import Piece
from pydist.core.models.block_fp8 import BlockFp8
from pydist.core.models.family import Family
from pydist.core.models.spec import ModelSpec
from pydist.core.planning.plan import RankPlan, ReshardPlan, plan_reshard
from pydist.core.planning.report import ReshardReport
from pydist.core.planning.summary import PlanSummary

if _typing.TYPE_CHECKING:
    from pydist import nn
    from pydist.checkpoint.loading import load_checkpoint
    from pydist.checkpoint.publishing.publisher import Publisher
    from pydist.checkpoint.readers.reading import read_model
    from pydist.checkpoint.saving import save_checkpoint
    from pydist.checkpoint.state.loading import load_state
    from pydist.checkpoint.state.saving import save_state
    from pydist.copy.flat.intervals import IntervalTable, set_intervals, slice_intervals
    from pydist.copy.flat.params import FlatParams, allocate, flatten_module
    from pydist.integrations.trl.sync import use_in_trl
    from pydist.reshard.executor.simulate import simulate
    from pydist.reshard.executor.unsharded import shard_state_dict
    from pydist.reshard.resharder import Resharder
    from pydist.serving.trainer.connect import connect_engines
    from pydist.serving.trainer.engines import Engines
    from pydist.serving.trainer.reports import UpdateReport
    from pydist.shell.collectives import average, barrier, is_shared_disk, share
    from pydist.shell.connection import Connection, connect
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
    from pydist.shell.helpers.data_parallel import loader, wrap_ddp
    from pydist.shell.helpers.main_first import disable_barriers, main_first
    from pydist.shell.identity import (
        get_dist_setting,
        get_global_rank,
        get_local_rank,
        get_world_size,
    )
    from pydist.shell.pickling import object_to_tensor, tensor_to_object
    from pydist.shell.process import init_process_group, process_group
    from pydist.weights.discovery import layout_of, trace_layout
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


_old_paths.install()


def __dir__() -> list[str]:
    return list(__all__)


_LAZY = {
    "integrations.trl.sync": "use_in_trl",
    "serving.trainer.connect": "connect_engines",
    "serving.trainer.engines": "Engines",
    "serving.trainer.reports": "UpdateReport",
    "shell.collectives": "average barrier is_shared_disk share",
    "shell.devices": "empty_cache gc_collect get_current_device get_device get_device_count "
    "get_device_module get_max_reserved_memory get_physical_device_count "
    "ipc_collect is_rocm set_device synchronize time_synchronize",
    "weights.discovery": "layout_of trace_layout",
    "checkpoint.readers.reading": "read_model",
    "shell.connection": "Connection connect",
    "shell.identity": "get_dist_setting get_global_rank get_local_rank get_world_size",
    "checkpoint.loading": "load_checkpoint",
    "shell.process": "init_process_group process_group",
    "checkpoint.publishing.publisher": "Publisher",
    "checkpoint.state.loading": "load_state",
    "checkpoint.state.saving": "save_state",
    "reshard.resharder": "Resharder",
    "checkpoint.saving": "save_checkpoint",
    "shell.helpers.data_parallel": "loader wrap_ddp",
    "shell.helpers.main_first": "disable_barriers main_first",
    "reshard.executor.simulate": "simulate",
    "reshard.executor.unsharded": "shard_state_dict",
    "copy.flat.params": "FlatParams allocate flatten_module",
    "copy.flat.intervals": "IntervalTable set_intervals slice_intervals",
    "shell.pickling": "object_to_tensor tensor_to_object",
}

__all__ = [
    "BlockFp8",
    "Bucket",
    "BufferSpec",
    "Connection",
    "ContiguousParamSpec",
    "DistSetting",
    "Engines",
    "Family",
    "FlatParams",
    "IntervalTable",
    "Layout",
    "MegatronLayout",
    "ModelSpec",
    "Piece",
    "PlanSummary",
    "Publisher",
    "PydistError",
    "RankError",
    "RankPlan",
    "ReshardPlan",
    "ReshardReport",
    "Resharder",
    "TorchLayout",
    "UpdateReport",
    "VllmLayout",
    "allocate",
    "are_intervals_contiguous",
    "average",
    "barrier",
    "build_param_spec",
    "connect",
    "connect_engines",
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
    "load_state",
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
    "save_state",
    "set_device",
    "set_intervals",
    "shard_state_dict",
    "share",
    "simulate",
    "slice_intervals",
    "synchronize",
    "tensor_to_object",
    "time_synchronize",
    "trace_layout",
    "use_in_trl",
    "wrap_ddp",
]
