"""Reads and writes the weights of FSDP1 in its flat shards, with no gather.

Each `FullyShardedDataParallel` module is a *unit*. It lays the parameters below it end to end in
one *flat parameter*, and keeps this rank's shard of that. The modules are left with no parameters,
or with `use_orig_params` with 1-D views of the shard. FSDP1's own `state_dict` gathers.

A unit may keep a gathered copy from one forward pass to the next, which would hide a write to its
shard. `finish_write` frees it.
"""

import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, TypeAlias

from torch import Tensor, nn

from pydist.core.errors import PydistError
from pydist.integrations.torch.compat import FSDP1_SHARDS, TORCH
from pydist.integrations.torch.shard_views import (
    FlatPlace,
    ViewOrigin,
    mark_origin,
    shard_view,
    view_origin,
)

FLAT_PARAMETER = "_flat_param"
"""The name of the flat parameter in the module that a unit wraps."""
ViewsByModule: TypeAlias = dict[nn.Module, dict[str, nn.Parameter]]
"""The shard views that stand for each module's own parameters, by their names in that module."""

_PACKAGE = "torch.distributed.fsdp"
_units_by_module: weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]]
_units_by_module = weakref.WeakKeyDictionary()
"""The unit that has a module's parameters, once that unit has been seen. A module does not lead to
the unit above it, and pydist often goes on with the model that is inside the outermost one."""


def is_in_use() -> bool:
    """Whether this process has a unit that pydist has seen."""
    return bool(_units_by_module)


def units_among(modules: Sequence[nn.Module]) -> list[Any]:
    """The units that are among some modules, or that have the parameters of one of them."""
    package = sys.modules.get(_PACKAGE)
    unit_class = None if package is None else vars(package).get("FullyShardedDataParallel")
    units: dict[Any, None] = {}
    if unit_class and any(issubclass(kind, unit_class) for kind in set(map(type, modules))):
        TORCH.require(*FSDP1_SHARDS)
        units = dict.fromkeys(module for module in modules if isinstance(module, unit_class))
        for unit in units:
            owners = unit._handle.flat_param._modules if unit._handle else ()
            _units_by_module.update(dict.fromkeys(owners, weakref.ref(unit)))
    if _units_by_module:
        references = filter(None, map(_units_by_module.get, modules))
        units |= dict.fromkeys(filter(None, (reference() for reference in references)))
    return list(units)


def why_unreadable(units: Iterable[Any]) -> str | None:
    """What keeps the shards of some units from being ranges of their parameters, if anything."""
    for unit in units:
        if unit._handle is None:
            continue
        flat = unit._handle.flat_param
        if any(extension is not None for extension in flat._param_extensions):
            return "tensor parallelism"
        if not all(flat._contiguities):
            return "parameters that are not contiguous"
    return None


def views_by_module(units: Iterable[Any]) -> ViewsByModule:
    """A shard view for each parameter of some units. Tied parameters share one."""
    views: ViewsByModule = {}
    for unit in units:
        if unit._handle is None:
            continue  # All its parameters are in the units below it.
        flat = unit._handle.flat_param
        for info, view in zip(flat._param_infos, _views_of(unit), strict=True):
            views.setdefault(info.module, {})[info.param_name] = view
        for info in flat._shared_param_infos:
            view = views[info.prim_module][info.prim_param_name]
            views.setdefault(info.module, {})[info.param_name] = view
    return views


def is_flat_parameter(tensor: Tensor) -> bool:
    """Whether a tensor is a unit's flat parameter."""
    return "_param_infos" in vars(tensor)


def is_viewed(flat: Any, views: ViewsByModule) -> bool:
    """Whether `views` stand for the parameters in a flat parameter."""
    return flat._param_infos[0].module in views


def _views_of(unit: Any) -> Iterator[nn.Parameter]:
    """A shard view for each of a unit's distinct parameters, in the flat parameter's order."""
    handle = unit._handle
    flat = handle.flat_param
    shard = flat.data
    is_sharded = handle.uses_sharded_strategy
    if shard.shape != flat._sharded_size or unit.training_state.name == "SUMMON_FULL_PARAMS":
        raise PydistError(
            "FSDP1 has gathered the model's parameters, and its shards may be out of date; make "
            "this call outside summon_full_params, and not during a forward or backward pass"
        )

    rows = zip(flat._param_infos, flat._shapes, _starts(flat), flat._shard_param_infos, strict=True)
    for number, (info, shape, start, in_shard) in enumerate(rows):
        offset = in_shard.offset_in_shard or 0
        values = shard[offset : offset + (in_shard.numel_in_shard or 0)]
        if flat._params is None:
            origin = ViewOrigin(flat, number, offset, unit)
        else:
            origin = ViewOrigin(flat._params[number], unit=unit)
            if not handle._skipped_use_sharded_views:
                values = _newest_values(values, getattr(info.module, info.param_name))

        if not is_sharded:
            yield shard_view(values.view(shape), None, origin)
            continue
        place = FlatPlace(
            shape=tuple(shape),
            start=start,
            shard_numel=len(shard),
            position=handle.rank,
            parts=handle.world_size,
            group=handle.process_group,
            device=handle.device,
        )
        yield shard_view(values, place, origin)


def _starts(flat: Any) -> list[int]:
    """Where each parameter begins in the whole flat parameter. That may have gaps to align them."""
    starts = []
    start = 0
    for numel, is_padding in zip(flat._numels_with_padding, flat._is_padding_mask, strict=True):
        if not is_padding:
            starts.append(start)
        start += numel
    return starts


def _newest_values(in_shard: Tensor, original: Tensor) -> Tensor:
    """A parameter's part of the shard, unless the user has given the original other storage.

    FSDP1 copies that storage into the shard only at its next forward pass.
    """
    has_left = original.data_ptr() != in_shard.data_ptr() and original.numel() == len(in_shard)
    return original.data.view(-1) if has_left else in_shard


def uncast_buffers(units: Iterable[Any]) -> dict[int, Tensor]:
    """A copy of each buffer that mixed precision has cast, by the buffer's id.

    The copy has the buffer's own dtype, so the layout is the same before and after the first pass.
    """
    copies = {}
    for unit in units:
        cast_dtype = unit.mixed_precision.buffer_dtype
        for name, dtype in unit._buffer_name_to_orig_dtype.items():
            if cast_dtype in (None, dtype):
                continue
            buffer = attrgetter(name)(unit)
            if buffer is not None and buffer.dtype == cast_dtype and id(buffer) not in copies:
                copies[id(buffer)] = mark_origin(buffer.to(dtype), ViewOrigin(buffer, unit=unit))
    return copies


def finish_write(tensors: Iterable[object]) -> None:
    """Make the units behind some shard views compute with what has been written to those."""
    units: dict[Any, None] = {}
    for tensor in tensors:
        origin = view_origin(tensor)
        if origin is None or origin.unit is None:
            continue
        if isinstance(tensor, nn.Parameter):
            units[origin.unit] = None
        elif isinstance(tensor, Tensor):
            origin.owner.copy_(tensor)  # It is one of `uncast_buffers`.
    for unit in units:
        _forget_copies(unit._handle)


def _forget_copies(handle: Any) -> None:
    flat = handle.flat_param
    if "_local_shard" not in vars(flat):
        return  # No forward pass has run yet.
    # With CPU offload this is a pinned copy, until the unit has been resharded once.
    if flat._local_shard.data_ptr() != flat.data_ptr():
        flat._local_shard.copy_(flat.data)
    if not handle.uses_sharded_strategy:
        return

    if handle._skipped_use_sharded_views:
        handle.reshard(free_unsharded_flat_param=False)
    # FSDP1 gathers again only if it finds no storage here.
    for name in ("_full_param_padded", "_full_prec_full_param_padded"):
        gathered = vars(flat).get(name)
        if gathered is not None:
            gathered.untyped_storage().resize_(0)
    handle._prefetched = False
