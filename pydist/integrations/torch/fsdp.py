"""Finds the tensors of FSDP1 and FSDP2 that look like a model's weights, and are not.

FSDP1 concatenates parameters into a flat parameter, and shards that. Outside a gather, the module's
own parameters are 1-D views of the shard, and only `state_dict()` gives the real shapes.

FSDP2 shards each parameter as a DTensor, and gathers a whole copy of it for a forward pass. It may
keep that copy afterwards, and `named_parameters()` then shows the copy. An optimizer's step changes
only the shard, and a write to the copy is lost when FSDP2 next frees it.
"""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from pydist.integrations.torch.compat import FSDP1, FSDP2, FSDP2_STATE, FSDP2_STATES, TORCH
from pydist.integrations.torch.dtensor import local_tensor, window_of

_PACKAGE = "torch.distributed.fsdp"
"""The public home of both versions. A process that has not imported it uses neither."""
_FLATTENED = "_fsdp_flattened"
"""FSDP1 sets this attribute on every parameter that it manages."""


def _require_fsdp1_mark() -> None:
    """Make sure that a tensor without the mark is really not FSDP1's."""
    package = sys.modules.get(_PACKAGE)
    if package is None or "FullyShardedDataParallel" not in vars(package):
        return
    (mark_path,) = FSDP1
    if TORCH.get(mark_path) != _FLATTENED:
        raise TORCH.error_for(_FLATTENED)


def is_flattened(tensor: Tensor) -> bool:
    """Whether FSDP1 manages a parameter."""
    _require_fsdp1_mark()
    return _FLATTENED in vars(tensor)


def flat_shards(tensors: Mapping[str, Tensor]) -> list[str]:
    """The names of FSDP1's flat parameters, or else of the originals while those are its views."""
    flat_parameters = [name for name in tensors if name.endswith("_flat_param")]
    if flat_parameters:
        return flat_parameters
    _require_fsdp1_mark()
    originals = {name: tensor for name, tensor in tensors.items() if _FLATTENED in vars(tensor)}
    is_gathered = any(tensor.ndim > 1 for tensor in originals.values())
    return [] if is_gathered else list(originals)


class GatheredParameter(NamedTuple):
    """A parameter of which FSDP2 keeps a whole copy from a forward pass."""

    copy: Tensor
    shard: Tensor
    """The parameter itself, which the optimizer updates."""

    def is_current(self) -> bool:
        """Whether the whole copy still has the values of this rank's shard."""
        if isinstance(self.copy, DTensor):
            return False  # Tensor parallelism shards the copy too, and its rows are not compared.
        part = self.copy.detach()
        for dim, ranges in enumerate(window_of("a parameter", self.shard)):
            slices = [part.narrow(dim, low, high - low) for low, high in ranges]
            part = torch.cat(slices or [part.narrow(dim, 0, 0)], dim)
        shard = local_tensor(self.shard).detach()
        return torch.equal(part.flatten(), shard.to(part).flatten())


def gathered_parameters() -> list[GatheredParameter]:
    """Every parameter in this process of which FSDP2 now holds a whole copy."""
    gathered = []
    for group in _fsdp2_groups():
        for parameter in group.fsdp_params:
            # The attribute is known to be FSDP2's, but is only set by the first gather.
            copy = getattr(parameter, "_unsharded_param", None)
            # FSDP2 frees a copy by shrinking its storage to nothing.
            if isinstance(copy, nn.Parameter) and local_tensor(copy).untyped_storage().nbytes():
                gathered.append(GatheredParameter(copy, parameter.sharded_param))
    return gathered


def _fsdp2_groups() -> Iterator[Any]:
    """FSDP2's groups of parameters, for every sharded module in this process."""
    if _PACKAGE not in sys.modules:
        return
    states_by_module = TORCH.get(FSDP2_STATES)
    # A weak dictionary iterates in Python, and would raise if another thread sharded a module.
    # The plain dictionary within it is copied in one step.
    references = list(getattr(states_by_module, "data", states_by_module).values())
    if not references:
        return

    TORCH.require(*FSDP2)
    state_class = TORCH.get(FSDP2_STATE)
    for reference in references:
        state = reference()
        if not isinstance(state, state_class):
            continue  # It is gone, or belongs to another of torch's composable wrappers.
        if hasattr(state, "_fsdp_param_groups"):
            yield from state._fsdp_param_groups
        elif state._fsdp_param_group is not None:  # Older versions have at most one group.
            yield state._fsdp_param_group
