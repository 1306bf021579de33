"""Gives an optimizer's moments a layout, so that they are saved and loaded as weights are.

A moment, such as Adam's `exp_avg`, is shaped like its parameter, and takes that parameter's logical
name. Usually it is also cut like the parameter, so its layout is the module's with other dtypes.
Under ZeRO and Megatron's distributed optimizer, replicas *divide* it further: each holds one flat
range of its local tensor. The layout is then made of those ranges.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from pydantic import ValidationError
from torch import Tensor

from pydist.checkpoint.state.entries.optimizers import SteppedParam
from pydist.checkpoint.state.modules import ModuleEntry
from pydist.copy.memory import identity
from pydist.core.dtypes import NAMES, dtype_name
from pydist.core.errors import PydistError, explain
from pydist.core.geometry.strided_copy import strided_copy
from pydist.core.layouts.kinds.traced import Held, ShardMetadata, SubTensor, recut, traced_layout
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.models.spec import stored_form
from pydist.integrations.torch.dtensor import local_tensor


class LocatedParam(NamedTuple):
    """An optimizer's parameter, and the local tensor of the state's modules that it is."""

    param: SteppedParam
    module: ModuleEntry
    local_index: int

    @property
    def name(self) -> str:
        """The name that the module has for it on this rank."""
        return self.module.shard.locals[self.local_index].name

    @property
    def logical_names(self) -> list[str]:
        """The logical tensors that it has a part of. A fused parameter has several."""
        return self.module.logical_names[self.local_index]


def locate_params(
    optimizer_name: str, params: Iterable[SteppedParam], modules: Iterable[ModuleEntry]
) -> list[LocatedParam]:
    """Find each parameter in the modules. One that several share belongs to the first of them."""
    locations: dict[object, tuple[ModuleEntry, int]] = {}
    for module in modules:
        for tensor_identity, local_index in module.local_indices.items():
            locations.setdefault(tensor_identity, (module, local_index))

    located = []
    for param in params:
        location = locations.get(identity(local_tensor(param.parameter)))
        if location is None:
            raise PydistError(
                f"{optimizer_name} steps a parameter of shape {tuple(param.parameter.shape)} that "
                "is in no module of the state; add its module or the parameter itself. FSDP1's "
                "flat parameters cannot be saved"
            )
        located.append(LocatedParam(param, *location))
    return located


def order_digest(params: Iterable[LocatedParam]) -> str:
    """A digest that is equal for optimizers with the same parameters, groups and order."""
    groups: dict[int, list[object]] = {}
    for located in params:
        members = groups.setdefault(id(located.param.group), [])
        members.append((located.module.name, located.logical_names))
    return hashlib.sha256(repr(list(groups.values())).encode()).hexdigest()[:16]


Moment: TypeAlias = Sequence[tuple[LocatedParam, Tensor]]
"""One kind of moment on this rank: its tensor for each of one module's parameters that has it."""


def moment_tensors(moment: Moment) -> dict[str, Tensor]:
    """A moment's local tensors, by the names that the module has for their parameters."""
    return {located.name: local_tensor(tensor) for located, tensor in moment}


def moment_dtypes(moment: Moment) -> dict[str, str]:
    """A moment's dtypes, by logical name."""
    dtypes = {}
    for located, tensor in moment:
        for name in located.logical_names:
            dtypes[name] = dtype_name(tensor.dtype)
    return dtypes


def flat_offsets(moment: Moment) -> dict[str, int]:
    """Where each tensor begins in its flat parameter. Empty unless replicas divide the moment."""
    return {
        located.name: located.param.flat_offset
        for located, _ in moment
        if located.param.flat_offset is not None
    }


def undivided_layout(layout: Layout, dtypes: Mapping[str, str]) -> Layout:
    """The layout of a moment that is cut like its parameters: the module's, with those dtypes."""
    index = index_of(layout)
    changed = {}
    for name, dtype in dtypes.items():
        if NAMES[index.dtypes[index.catalog.ids[name]]] != dtype:
            changed[name] = dtype
    if not changed:
        return layout
    try:
        return layout.model_copy(update={"dtypes": {**(layout.dtypes or {}), **changed}})
    except ValidationError as error:
        raise PydistError(
            f"an optimizer's state is unlike its parameter: {explain(error)}"
        ) from None


def divided_pieces(module: ModuleEntry, moment: Moment) -> ShardMetadata:
    """This rank's pieces of a moment that replicas divide among them."""
    cuttings = []
    for located, tensor in moment:
        local = local_tensor(tensor)
        runs = []
        if local.numel():
            # The tensor is one contiguous range of its flat parameter.
            flat_offset = located.param.flat_offset or 0
            runs.append(strided_copy(flat_offset, 0, [(local.numel(), 1, 1)]))
        held = Held(located.name, tuple(local.shape), dtype_name(local.dtype), ())
        cuttings.append(SubTensor(held, located.local_index, runs))
    return recut(module.layout, module.rank, cuttings)


def divided_layout(module: ModuleEntry, pieces_by_rank: Mapping[int, ShardMetadata]) -> Layout:
    """The layout of a divided moment, from the `divided_pieces` of the ranks that hold any."""
    indices = {rank: index for index, rank in enumerate(pieces_by_rank)}
    return traced_layout(stored_form(module.layout.model), list(pieces_by_rank.values()), indices)
