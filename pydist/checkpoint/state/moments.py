"""Gives an optimizer's moments a layout, so that they are saved and loaded as weights are.

A moment, such as Adam's `exp_avg`, is shaped like its parameter, and takes that parameter's logical
name. Usually it is also cut like the parameter, so its layout is the module's with other dtypes.
Under ZeRO-2 and Megatron's distributed optimizer, replicas *divide* it further: each holds one flat
range of its local tensor. The layout is then made of those ranges.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from pydantic import ValidationError
from torch import Tensor
from torch.optim import Optimizer

from pydist.checkpoint.state.entries.optimizers import stepped_params
from pydist.checkpoint.state.entries.stepped import SteppedParam
from pydist.checkpoint.state.entries.wrappers import unwrap
from pydist.checkpoint.state.modules import ModuleEntry
from pydist.checkpoint.state.tensor_sets import TensorSet, numbers_in, tensor_set
from pydist.copy.memory import identity
from pydist.core.dtypes import NAMES, dtype_name
from pydist.core.errors import PydistError, explain
from pydist.core.geometry.strided_copy import strided_copy
from pydist.core.geometry.views import Ints
from pydist.core.layouts.kinds.traced import Held, ShardMetadata, SubTensor, recut, traced_layout
from pydist.core.layouts.kinds.unsharded import Headers
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.layouts.piece import Piece
from pydist.core.memo import remembered
from pydist.core.models.spec import ModelSpec, listed_model, stored_form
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

    @property
    def logical_numbers(self) -> Ints:
        """The same by number."""
        return self.module.logical_numbers[self.local_index]


class OptimizerEntry:
    """An optimizer of a training state, as this rank holds it.

    Attributes:
        name: The entry's name in the state.
        unwrapped: Its parts and its wrappers.
        params: All that the parts step.
        located: Those of `params` that are in a module. The first module that has one counts.
        strays: The others. Only a wrapper may have any, such as its own copies of the weights.
    """

    def __init__(self, name: str, optimizer: object, modules: Iterable[ModuleEntry]) -> None:
        locations: dict[object, tuple[ModuleEntry, int]] = {}
        views: dict[int, list[Tensor]] = {}
        for module in modules:
            for tensor_identity, local_index in module.local_indices.items():
                locations.setdefault(tensor_identity, (module, local_index))
            views = module.shard_views() | views

        self.name = name
        self.unwrapped = unwrap(optimizer)
        self.params = stepped_params(self.unwrapped.parts, views)
        self.located: list[LocatedParam] = []
        self.strays: list[SteppedParam] = []
        for param in self.params:
            location = locations.get(identity(local_tensor(param.parameter)))
            if location is None:
                self.strays.append(param)
            else:
                self.located.append(LocatedParam(param, *location))
        if self.strays and not self.unwrapped.wrappers:
            raise PydistError(
                f"{name} steps a parameter of shape {tuple(self.strays[0].parameter.shape)} that "
                "is in no module of the state; add its module or the parameter itself. Under "
                "DeepSpeed, list the optimizer that deepspeed.initialize returns"
            )

    @property
    def torch_optimizer(self) -> Any:
        """Its only part, if that is a torch optimizer. Otherwise None."""
        parts = self.unwrapped.parts
        return parts[0] if len(parts) == 1 and isinstance(parts[0], Optimizer) else None

    @property
    def algorithms(self) -> set[str]:
        """The algorithms that step its parameters."""
        by_owner = {id(param.owner): param for param in self.params}
        return {param.algorithm for param in by_owner.values()}

    @property
    def class_names(self) -> str:
        """What errors call its kind."""
        names = {type(param.owner).__name__ for param in self.params}
        return " and ".join(sorted(names)) or self.name

    @property
    def masters(self) -> list[SteppedParam]:
        """One parameter for each tensor that is stepped, and whose values no module has."""
        with_masters = [param for param in self.params if param.has_master] + self.strays
        return list({id(param.key): param for param in with_masters}.values())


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


MomentDtypes: TypeAlias = tuple[tuple[str, TensorSet], ...]
"""Each dtype that a moment has, with the logical tensors for which it has that."""


def moment_dtypes(moment: Moment) -> MomentDtypes:
    """The dtypes of this rank's part of a moment."""
    numbers: dict[str, list[Ints]] = {}
    for located, tensor in moment:
        numbers.setdefault(dtype_name(tensor.dtype), []).append(located.logical_numbers)
    return tuple((dtype, tensor_set(numbers[dtype])) for dtype in numbers)


@remembered
def moment_model(layout: Layout, dtypes: MomentDtypes) -> ModelSpec:
    """The tensors of a module's moment. Where `dtypes` has a tensor twice, the first counts."""
    dtype_by_number: dict[int, str] = {}
    for dtype, tensors in reversed(dtypes):
        dtype_by_number |= dict.fromkeys(numbers_in(tensors).tolist(), dtype)
    headers = {
        name: (shape, dtype_by_number[number])
        for number, (name, shape) in enumerate(layout.model.shapes.items())
        if number in dtype_by_number
    }
    return listed_model(headers)


def flat_offsets(moment: Moment) -> dict[str, int]:
    """Where each tensor begins in its flat parameter. Empty unless replicas divide the moment."""
    return {
        located.name: located.param.flat_offset
        for located, _ in moment
        if located.param.flat_offset is not None
    }


@remembered
def undivided_layout(layout: Layout, moment: ModelSpec) -> Layout:
    """The layout of a moment that is cut like its parameters: the module's, with its dtypes."""
    index = index_of(layout)
    codes = index.dtypes.tolist()
    changed = {}
    for name in moment.shapes:
        dtype = moment.dtype_of(name)
        if NAMES[codes[index.catalog.ids[name]]] != dtype:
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


def layout_of_wholes(headers_by_rank: Mapping[int, Headers]) -> Layout:
    """The layout in which each rank has some whole tensors, which belong to no module."""
    headers: dict[str, tuple[tuple[int, ...], str]] = {}
    pieces = {}
    for rank, own_headers in headers_by_rank.items():
        headers |= own_headers
        shapes = ((name, shape) for name, (shape, _) in own_headers.items())
        pieces[rank] = [Piece(name, (0,) * len(shape), shape, name) for name, shape in shapes]
    return Layout.from_pieces(listed_model(headers), pieces)
