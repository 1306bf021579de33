"""The private names that pydist uses of torch, torchdata and torchao, and the versions tested.

Importing this module checks the names that nearly every call needs, so those may be read directly.
Each other group is checked by the feature that needs it, with `TORCH.require(*GROUP)`.
"""

from typing import TYPE_CHECKING, Any

from pydist.integrations.compat import Library

__all__ = [
    "CHECKPOINT_STORE",
    "COALESCING",
    "DTENSOR",
    "FSDP1",
    "FSDP1_SHARDS",
    "FSDP2",
    "FSDP2_STATE",
    "FSDP2_STATES",
    "OPTIMIZER_HOOKS",
    "PRECOMPUTED_SCALE",
    "PROCESS_GROUPS",
    "RNN",
    "SHARED_MEMORY",
    "STATEFUL_LOADER",
    "STORAGE_AT_ADDRESS",
    "STRIDED_SHARD",
    "TORCH",
    "TORCHAO",
    "TORCHDATA",
    "WEIGHT_WRAPPERS",
    "TensorGuards",
    "TorchDispatchMode",
    "foreach_norm",
    "tree_leaves",
    "tree_map_only",
]

_DISPATCH_MODE = "torch.utils._python_dispatch:TorchDispatchMode"
_TREE_LEAVES = "torch.utils._pytree:tree_leaves"
_TREE_MAP_ONLY = "torch.utils._pytree:tree_map_only"
_BASICS = (
    _DISPATCH_MODE,
    _TREE_LEAVES,
    _TREE_MAP_ONLY,
    "torch:Tensor._make_subclass",
    "torch:Tensor._version",
    "torch:UntypedStorage._cdata",
    "torch:ops.aten._to_copy",
    "torch:ops.aten._unsafe_view",
    "torch:ops.aten.view.default._can_decompose",
    "torch:ops.aten.view.default._schema",
    "torch._C:get_default_dtype",
    "torch.nn:Module._buffers",
    "torch.nn:Module._forward_pre_hooks",
    "torch.nn:Module._modules",
    "torch.nn:Module._non_persistent_buffers_set",
    "torch.nn:Module._parameters",
    "torch.nn:Module._save_to_state_dict",
    "torch.nn:Module._state_dict_hooks",
    "torch.nn:Module._state_dict_pre_hooks",
    "torch.nn:Module._version",
)

STRIDED_SHARD = "torch.distributed.tensor.placement_types:_StridedShard"
DTENSOR = (
    STRIDED_SHARD,
    f"{STRIDED_SHARD}.split_factor",
    "torch.distributed.tensor:DTensor._local_tensor",
    "torch.distributed.tensor:DTensor._spec",
    "torch.distributed.tensor._dtensor_spec:DTensorSpec.shard_order",
)

_FSDP2 = "torch.distributed.fsdp._fully_shard"
FSDP2_STATES = "torch.distributed._composable_state:_module_state_mapping"
FSDP2_STATE = f"{_FSDP2}._fsdp_state:FSDPState"
FSDP2 = (
    FSDP2_STATES,
    f"{FSDP2_STATE}._fsdp_param_groups | {FSDP2_STATE}._fsdp_param_group",
    f"{_FSDP2}._fsdp_param_group:FSDPParamGroup.fsdp_params",
    f"{_FSDP2}._fsdp_param:FSDPParam._unsharded_param",
    f"{_FSDP2}._fsdp_param:FSDPParam.sharded_param",
)
FSDP1 = ("torch.distributed.fsdp._common_utils:FSDP_FLATTENED",)
_FLAT_PARAMETER = "torch.distributed.fsdp._flat_param:FlatParameter"
_FLAT_HANDLE = "torch.distributed.fsdp._flat_param:FlatParamHandle"
FSDP1_SHARDS = (
    "torch.distributed.fsdp._common_utils:_FSDPState._handle",
    "torch.distributed.fsdp._init_utils:_init_buffer_state._buffer_name_to_orig_dtype",
    "torch.distributed.fsdp._state_dict_utils:_post_state_dict_hook",
    "torch.distributed.fsdp._state_dict_utils:_pre_state_dict_hook",
    f"{_FLAT_HANDLE}._prefetched",
    f"{_FLAT_HANDLE}._skipped_use_sharded_views",
    f"{_FLAT_PARAMETER}._contiguities",
    f"{_FLAT_PARAMETER}._full_param_padded",
    f"{_FLAT_PARAMETER}._full_prec_full_param_padded",
    f"{_FLAT_PARAMETER}._is_padding_mask",
    f"{_FLAT_PARAMETER}._local_shard",
    f"{_FLAT_PARAMETER}._modules",
    f"{_FLAT_PARAMETER}._numels_with_padding",
    f"{_FLAT_PARAMETER}._param_extensions",
    f"{_FLAT_PARAMETER}._param_infos",
    f"{_FLAT_PARAMETER}._params",
    f"{_FLAT_PARAMETER}._shapes",
    f"{_FLAT_PARAMETER}._shard_param_infos",
    f"{_FLAT_PARAMETER}._sharded_size",
    f"{_FLAT_PARAMETER}._shared_param_infos",
)

SHARED_MEMORY = ("torch:UntypedStorage._get_shared_fd", "torch:UntypedStorage._new_using_fd_cpu")
STORAGE_AT_ADDRESS = ("torch._C:_construct_storage_from_data_pointer",)
PROCESS_GROUPS = (
    "torch.distributed:ProcessGroup._device_types",
    "torch.distributed:ProcessGroup._get_backend",
    "torch.distributed:ProcessGroupGloo._Options._devices",
    "torch.distributed:ProcessGroupGloo._Options._timeout",
)
COALESCING = (
    "torch.distributed:ProcessGroup._end_coalescing",
    "torch.distributed:ProcessGroup._get_backend",
    "torch.distributed:ProcessGroup._start_coalescing",
)
CHECKPOINT_STORE = ("torch.distributed.distributed_c10d:_get_default_store",)
OPTIMIZER_HOOKS = (
    "torch.optim:Optimizer._optimizer_load_state_dict_post_hooks",
    "torch.optim:Optimizer._optimizer_load_state_dict_pre_hooks",
    "torch.optim:Optimizer._optimizer_state_dict_post_hooks",
    "torch.optim:Optimizer._optimizer_state_dict_pre_hooks",
)
RNN = ("torch.nn:RNNBase._flat_weight_refs", "torch.nn:RNNBase._init_flat_weights")
_STATE_DICT_KEYS = (
    "torch.optim.lr_scheduler:LRScheduler._get_lr_called_within_step",
    "torch.optim.lr_scheduler:LRScheduler._is_initial",
    "torch.optim.lr_scheduler:LRScheduler._last_lr",
    "torch.optim.lr_scheduler:OneCycleLR._schedule_phases",
    "torch.optim.lr_scheduler:SequentialLR._milestones",
    "torch.optim.lr_scheduler:SequentialLR._schedulers",
    "torch.amp:GradScaler._growth_tracker",
)
"""Attributes that training state meets as the keys of a state dict."""

_TENSOR_GUARDS = "torch._C._dynamo.guards:TensorGuards"
_FOREACH_NORM = "torch:_foreach_norm"

TORCH = Library(
    "torch",
    tested=("2.11", "2.16"),
    names=(
        *_BASICS,
        *DTENSOR,
        *FSDP2,
        *FSDP1,
        *FSDP1_SHARDS,
        *SHARED_MEMORY,
        *STORAGE_AT_ADDRESS,
        *PROCESS_GROUPS,
        *COALESCING,
        *CHECKPOINT_STORE,
        *OPTIMIZER_HOOKS,
        *RNN,
        *_STATE_DICT_KEYS,
    ),
    for_speed=(_TENSOR_GUARDS, _FOREACH_NORM),
)

STATEFUL_LOADER = ("torchdata.stateful_dataloader:StatefulDataLoader._get_iterator",)
TORCHDATA = Library("torchdata", tested=("0.11", "0.11"), names=STATEFUL_LOADER)

_FLOAT8_WRAPPER = "torchao.float8.fsdp_utils:WeightWithDynamicFloat8CastTensor"
_QUANTIZED_TRAINING = "torchao.prototype.quantized_training"
WEIGHT_WRAPPERS = {
    _FLOAT8_WRAPPER: "_tensor",
    "torchao.prototype.moe_training.tensor:TrainingWeightWrapperBaseTensor": "_data",
    f"{_QUANTIZED_TRAINING}.int8_mixed_precision:Int8MixedPrecisionTrainingLinearWeight": "_data",
}
"""The classes that wrap a weight which is being trained, each with the attribute that has it."""
PRECOMPUTED_SCALE = f"{_FLOAT8_WRAPPER}._precomputed_scale"
# A prototype's names are not listed: an installation need not be able to import it.
TORCHAO = Library(
    "torchao", tested=("0.18", "0.18"), names=(f"{_FLOAT8_WRAPPER}._tensor", PRECOMPUTED_SCALE)
)

TORCH.require(*_BASICS)

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves, tree_map_only
else:
    TorchDispatchMode = TORCH.get(_DISPATCH_MODE)
    tree_leaves = TORCH.get(_TREE_LEAVES)
    tree_map_only = TORCH.get(_TREE_MAP_ONLY)

TensorGuards: Any = TORCH.find(_TENSOR_GUARDS)
"""torch.compile's check that tensors are like those seen before, or None."""
foreach_norm: Any = TORCH.find(_FOREACH_NORM)
"""The norms of many tensors in one launch, or None."""
