"""Where an optimizer keeps each parameter's state: torch's own, its wrappers, and Megatron's."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from pydist.core.errors import PydistError, some
from pydist.core.formats.training_state import MASTERS
from pydist.tensors.weights.expected import local_tensor
from pydist.tensors.weights.modules import is_a

_NOT_SAVED = {"params", "param_names", "step", "is_expert_parallel"}
_NOT_SAVED |= {"foreach", "fused", "capturable", "differentiable"}
"""Keys of a group that say how and where it runs, and not what it computes."""


def is_optimizer(value: object) -> bool:
    return isinstance(value, Optimizer) or is_a(value, ["MegatronOptimizer"])


def hyperparameters(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: group[key] for key in sorted(group.keys() - _NOT_SAVED)}


class Slot(NamedTuple):
    """This rank's part of a parameter's state."""

    parameter: Tensor
    """The module's."""
    stepped: Tensor
    """What the optimizer steps: the parameter, a flat range of it, or a float32 copy of either."""
    first: int | None
    """Where that begins in the flat parameter, if replicas divide the state among them."""
    group: dict[str, Any]
    owner: Any
    """The torch optimizer."""

    @property
    def has_master(self) -> bool:
        return self.stepped.dtype != self.parameter.dtype

    @property
    def state(self) -> Mapping[str, Any]:
        state: Mapping[str, Any] = self.owner.state.get(self.stepped, {})
        return state

    @property
    def _counts_in_group(self) -> bool:
        """As those of Transformer Engine and apex do."""
        return type(self.owner).__name__ == "FusedAdam"

    def split(self, label: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Its moments, which are cut like the parameter, and its scalars."""
        moments = {MASTERS: self.stepped} if self.has_master else {}
        scalars: dict[str, Any] = {}
        if self._counts_in_group and "step" in self.group:
            scalars["step"] = torch.tensor(float(self.group["step"]), device="cpu")
        for key, value in self.state.items():
            if isinstance(value, Tensor) and key != "step" and value.shape == self.stepped.shape:
                moments[key] = value
            elif value is None or isinstance(value, int | float) or getattr(value, "ndim", 1) == 0:
                scalars[key] = local_tensor(value)
            else:
                raise PydistError(
                    f"{type(self.owner).__name__}'s {key} for {label} is neither a number nor "
                    "shaped like the parameter, so it cannot be cut for another layout"
                )
        return moments, scalars

    def room_for(self, key: str, saved: torch.dtype) -> Tensor:
        """The moment itself, or a new one with the dtype that a step would give it."""
        if key == MASTERS:
            return self.stepped
        if isinstance(old := self.state.get(key), Tensor) and old.shape == self.stepped.shape:
            return old
        is_torchs = type(self.owner).__module__.startswith("torch.optim.")
        dtype = self.stepped.dtype if is_torchs and saved.is_floating_point else saved
        return torch.empty_like(self.stepped, dtype=dtype, requires_grad=False)

    def set(self, moments: Mapping[str, Tensor], scalars: Mapping[str, Any]) -> None:
        """Tensors go to the devices that torch's own `load_state_dict` gives them."""
        state = {key: x for key, x in moments.items() if key != MASTERS}
        counts_on_host = not (self.group.get("fused") or self.group.get("capturable"))
        for key, value in scalars.items():
            device = "cpu" if key == "step" and counts_on_host else self.stepped.device
            state[key] = value.to(device, copy=True) if isinstance(value, Tensor) else value
        if self._counts_in_group:
            self.group["step"] = int(state.pop("step", 0))
        self.owner.state.pop(self.stepped, None)
        if state:
            self.owner.state[self.stepped] = state


def _parts(optimizer: Any) -> list[Any]:
    if is_a(optimizer, ["AcceleratedOptimizer"]):
        return _parts(optimizer.optimizer)
    if is_a(optimizer, ["ChainedOptimizer"]):
        return [part for each in optimizer.chained_optimizers for part in _parts(each)]
    return [] if getattr(optimizer, "is_stub_optimizer", False) else [optimizer]


def _megatron_slots(optimizer: Any) -> Iterator[Slot]:
    inner, groups = optimizer.optimizer, optimizer.optimizer.param_groups
    for option in ("use_precision_aware_optimizer", "optimizer_cpu_offload"):
        if getattr(optimizer.config, option, False):
            raise PydistError(f"pydist cannot read the state of Megatron's optimizer with {option}")
    if is_a(optimizer, ["DistributedOptimizer"]):
        # In each group, float32 parameters come before the others.
        pairs = zip(optimizer.model_fp32_groups, optimizer.model_float16_groups, strict=True)
        for group, (wide, narrow) in zip(groups, pairs, strict=True):
            for parameter, stepped in zip([*wide, *narrow], group["params"], strict=True):
                first = optimizer._get_model_param_range_map(parameter)["param"].start
                yield Slot(parameter, stepped, first, group, inner)
    elif is_a(optimizer, ["Float16OptimizerWithFloat16Params", "FP32Optimizer"]):
        owners = {
            id(x.main_param): x for its in getattr(optimizer, "float16_groups", ()) for x in its
        }
        for group in groups:
            yield from (Slot(owners.get(id(x), x), x, None, group, inner) for x in group["params"])
    else:
        raise PydistError(f"pydist does not know Megatron's {type(optimizer).__name__}")


def _torch_slots(optimizer: Any) -> Iterator[Slot]:
    first, inner = None, optimizer
    if is_a(optimizer, ["ZeroRedundancyOptimizer"]):
        first, inner = 0, optimizer.optim
    if more := inner.state_dict().keys() - {"state", "param_groups"}:
        raise PydistError(
            f"{type(inner).__name__} has {some(sorted(more))}, which no parameter owns"
        )
    own = {id(x) for group in inner.param_groups for x in group["params"]}
    for group in optimizer.param_groups:
        yield from (Slot(x, x, first, group, inner) for x in group["params"] if id(x) in own)


def slots_of(optimizer: object) -> list[Slot]:
    found = (
        _torch_slots(x) if isinstance(x, Optimizer) else _megatron_slots(x)
        for x in _parts(optimizer)
    )
    return [slot for its in found for slot in its]


def algorithm_of(slot: Slot) -> str:
    """Optimizers with the same one can take each other's state."""
    name = type(slot.owner).__name__.removeprefix("Fused")
    return "Adam" if name == "AdamW" else name


def scalers_of(optimizer: object) -> list[Any]:
    """Megatron keeps its gradient scalers inside."""
    return [part.grad_scaler for part in _parts(optimizer) if getattr(part, "grad_scaler", None)]


def gather_parameters(entries: Iterable[object]) -> None:
    """Megatron may leave that for the next forward pass, and its weights are stale until then."""
    parts = (part for optimizer in filter(is_optimizer, entries) for part in _parts(optimizer))
    for chunk in dict.fromkeys(x for part in parts for x in getattr(part, "model_chunks", ())):
        if chunk.ddp_config.overlap_param_gather:
            chunk.start_param_sync(force_sync=True)
