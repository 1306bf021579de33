"""Where Megatron's optimizers keep each parameter's state.

Each wraps a torch optimizer, and gives it float32 masters to step. With `optimizer_cpu_offload`
that one is a *hybrid*: it makes its own copies of those, on the host or in float32, and hands each
to one of several optimizers of its own. The state that counts is theirs.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from pydist.checkpoint.state.entries.stepped import SteppedParam
from pydist.core.errors import PydistError
from pydist.integrations.megatron.compat import MEGATRON
from pydist.weights.binding.modules import is_a

HYBRID_KEYS = {
    "cpu_optimizer_cls",
    "gpu_optimizer_cls",
    "offload_fraction",
    "overlap_cpu_optimizer_d2h_h2d",
    "param_update_in_fp32",
    "pin_cpu_grads",
    "pin_cpu_params",
}
"""The keys of a hybrid's groups that say where it runs, and not what it computes."""


def _hybrid_in(optimizer: Any) -> Any:
    inner = optimizer.optimizer
    return inner if is_a(inner, ["HybridDeviceOptimizer"]) else None


def has_scaled_state(optimizer: Any) -> bool:
    """Whether Transformer Engine keeps the state in a form that only its `state_dict` can read."""
    is_precision_aware = getattr(optimizer.config, "use_precision_aware_optimizer", False)
    return bool(is_precision_aware) and _hybrid_in(optimizer) is None


def megatron_params(optimizer: Any) -> Iterator[SteppedParam]:
    """The parameters that one of Megatron's optimizers steps on this rank, group by group."""
    hybrid = _hybrid_in(optimizer)
    if is_a(optimizer, ["DistributedOptimizer"]):
        params = _distributed_params(optimizer)
    elif is_a(optimizer, ["Float16OptimizerWithFloat16Params", "FP32Optimizer"]):
        params = _replicated_params(optimizer)
    else:
        raise PydistError(f"pydist does not know Megatron's {type(optimizer).__name__}")
    return params if hybrid is None else _within_hybrid(hybrid, params)


def _distributed_params(optimizer: Any) -> Iterator[SteppedParam]:
    """Each replica steps a flat range of the parameters."""
    inner = optimizer.optimizer
    ranges_of = MEGATRON.read(optimizer, "_get_model_param_range_map")
    groups = zip(
        inner.param_groups, optimizer.model_fp32_groups, optimizer.model_float16_groups, strict=True
    )
    for group, float32_parameters, float16_parameters in groups:
        # In each group, float32 parameters come before the others.
        parameters = [*float32_parameters, *float16_parameters]
        for parameter, stepped in zip(parameters, group["params"], strict=True):
            flat_offset = ranges_of(parameter)["param"].start
            yield SteppedParam(parameter, stepped, flat_offset, group, inner)


def _replicated_params(optimizer: Any) -> Iterator[SteppedParam]:
    """Each replica steps every parameter, or its float32 master."""
    inner = optimizer.optimizer
    parameters_by_master = {}
    if is_a(optimizer, ["Float16OptimizerWithFloat16Params"]):
        for parameters in MEGATRON.read(optimizer, "float16_groups"):
            for parameter in parameters:
                parameters_by_master[id(parameter.main_param)] = parameter

    for group in inner.param_groups:
        for stepped in group["params"]:
            parameter = parameters_by_master.get(id(stepped), stepped)
            yield SteppedParam(parameter, stepped, None, group, inner)


def _within_hybrid(hybrid: Any, params: Iterator[SteppedParam]) -> Iterator[SteppedParam]:
    """The same parameters, each with the tensor and the optimizer that really step it."""
    owners: dict[int, tuple[Any, dict[str, Any]]] = {}
    for owner in hybrid.sub_optimizers:
        for group in owner.param_groups:
            owners |= {id(stepped): (owner, group) for stepped in group["params"]}

    copies = MEGATRON.read(hybrid, "param_to_inner_param")
    for param in params:
        stepped = copies[param.stepped]
        owner, group = owners[id(stepped)]
        is_copy = stepped is not param.stepped
        yield param._replace(stepped=stepped, owner=owner, is_copy=is_copy, inner_group=group)


def finish_restoring(optimizer: Any) -> None:
    """Make a hybrid show the masters and the state that its own optimizers have been given."""
    hybrid = _hybrid_in(optimizer)
    if hybrid is None:
        return
    copies: dict[Tensor, Tensor] = MEGATRON.read(hybrid, "param_to_inner_param")
    for original, stepped in copies.items():
        # An original of another dtype is a part of the model, which has its own saved values.
        if stepped is not original and stepped.dtype == original.dtype:
            original.data.copy_(stepped)
    MEGATRON.read(hybrid, "_sync_sub_optimizers_state_to_hdo")()
