"""Tensors as views of flat buffers, one buffer for each dtype."""

from collections.abc import ItemsView, Iterable, Iterator, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from pydist.copy import storage
from pydist.copy.memory import DTYPES, check_plain, has_storage, identity
from pydist.core.buffers.buckets import BufferSpec, build_param_spec
from pydist.core.errors import PydistError, abbreviate
from pydist.core.layouts.groups import Shard
from pydist.core.layouts.layout import Layout, index_of

_ALIGN = 16
"""In elements, so that vectorised kernels can read every tensor that `allocate` makes."""


class FlatParams(Mapping[str, Tensor]):
    """Tensors by name, all views of `buffers`. Tied names give the same tensor."""

    def __init__(
        self,
        specs: Mapping[torch.dtype, BufferSpec],
        buffers: Mapping[torch.dtype, Tensor],
        tensors: Mapping[str, Tensor],
    ) -> None:
        self.specs: Mapping[torch.dtype, BufferSpec] = MappingProxyType(dict(specs))
        self.buffers: Mapping[torch.dtype, Tensor] = MappingProxyType(dict(buffers))
        self._tensors = dict(tensors)

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def items(self) -> ItemsView[str, Tensor]:
        return self._tensors.items()

    def __len__(self) -> int:
        return len(self._tensors)

    def __reduce__(self) -> tuple[Any, ...]:
        """Each buffer is stored once, with plain data beside it, which `torch.load` accepts."""
        specs = [self.specs[dtype].model_dump() for dtype in self.buffers]
        return _restored, (specs, list(self.buffers.values()), list(self))

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(buffer)} x {dtype}" for dtype, buffer in self.buffers.items())
        return f"<FlatParams of {len(self)} tensors in {sizes or 'no buffer'}>"


def _views(spec: BufferSpec, buffer: Tensor) -> dict[str, Tensor]:
    """The tensors in one buffer, by name. A tied name gets the same object as its target."""
    views = {
        name: buffer[param.start_idx : param.end_idx].view(param.shape)
        for name, param in spec.params.items()
        if name not in spec.tied
    }
    return views | {alias: views[target] for alias, target in spec.tied.items()}


def _restored(records: list[Any], buffers: list[Tensor], order: list[str]) -> FlatParams:
    """Rebuild a pickled `FlatParams`. Saved files name this function."""
    specs = {}
    views: dict[str, Tensor] = {}
    for record, buffer in zip(records, buffers, strict=True):
        specs[buffer.dtype] = BufferSpec.model_validate(record)
        views |= _views(specs[buffer.dtype], buffer)
    by_dtype = {buffer.dtype: buffer for buffer in buffers}
    return FlatParams(specs, by_dtype, {name: views[name] for name in order})


# torch.load knows a function only by its name in the file. 0.2.0 and 0.3.0 wrote the second.
torch.serialization.add_safe_globals(
    [
        (_restored, "pydist._restore_flat_params"),
        (_restored, "pydist.tensors.buffers.params._restored"),
    ]
)


def place_of(tensor: Tensor) -> tuple[int, int]:
    """A number for a tensor's storage, and the tensor's offset in it."""
    return tensor.untyped_storage()._cdata, int(tensor.storage_offset())


_flattened: WeakKeyDictionary[nn.Module, tuple[object, dict[str, tuple[int, int]]]]
_flattened = WeakKeyDictionary()
"""Where `flatten_module` put each parameter. Weak references keep those storages' numbers taken."""


def left_behind() -> set[tuple[int, int]]:
    """The places in flat buffers whose parameters have been given other storage, or replaced."""
    found = set()
    # Other threads flatten and drop modules, and `keyrefs` copies the table in one step.
    for reference in _flattened.keyrefs():
        module = reference()
        if module is None:
            continue
        _, places = _flattened[module]
        params = dict(module.named_parameters(remove_duplicate=False))
        for name, place in places.items():
            if name not in params:
                continue
            is_plain = type(params[name].data) is Tensor
            if not is_plain or place_of(params[name]) != place:
                found.add(place)
    return found


def _clear(buffer: Tensor, spec: BufferSpec, *, only_gaps: bool) -> None:
    """Zero a buffer, or only the padding between its tensors."""
    # A spec lists its tensors from the end of the buffer to its start.
    end = spec.numel
    for name, param in spec.params.items():
        if name in spec.tied:
            continue
        begin = param.end_idx if only_gaps else param.start_idx
        if begin < end:
            buffer[begin:end].view(torch.uint8).zero_()
        end = param.start_idx


def _lay_flat(
    specs: Mapping[torch.dtype, BufferSpec],
    order: Iterable[str],
    device: torch.device | str | int,
    *,
    zeros: bool,
    shared: bool = False,
) -> FlatParams:
    """Allocate a buffer for each spec. Without `zeros`, only the gaps in it are cleared."""
    buffers = {}
    views: dict[str, Tensor] = {}
    make = storage.shared if shared else partial(storage.empty, device=device)
    for dtype, spec in specs.items():
        buffer = make(spec.numel, dtype)
        _clear(buffer, spec, only_gaps=not zeros)
        buffers[dtype] = buffer
        views |= _views(spec, buffer)
    return FlatParams(specs, buffers, {name: views[name] for name in order})


def allocate_shard(
    shard: Shard,
    device: torch.device | str | int,
    *,
    chosen: NDArray[np.bool_] | None = None,
    zeros: bool = True,
    shared: bool = False,
) -> FlatParams:
    """A shard's local tensors in flat buffers, or only those that the mask `chosen` marks."""
    held = [
        (local, DTYPES[code])
        for index, (local, code) in enumerate(zip(shard.locals, shard.dtypes, strict=True))
        if chosen is None or chosen[index]
    ]
    specs = {}
    for dtype in dict.fromkeys(dtype for _, dtype in held):
        alike = [local for local, local_dtype in held if local_dtype == dtype]
        specs[dtype] = build_param_spec(
            {local.name: local.shape for local in alike},
            tied={alias: local.name for local in alike for alias in local.aliases},
            param_align=_ALIGN,
        )
    order = (name for local, _ in held for name in (local.name, *local.aliases))
    return _lay_flat(specs, order, device, zeros=zeros, shared=shared)


def allocate(
    layout: Layout, rank: int, *, device: torch.device | str | int = "cpu", shared: bool = False
) -> FlatParams:
    """A rank's local tensors, as zeros in one flat buffer for each dtype.

    Args:
        layout: Gives the names, shapes and dtypes.
        rank: One of its ranks.
        device: Where the buffers are.
        shared: Put CPU buffers in shared memory, so that peers on the host read them directly.
            A GPU's need no such option.

    Raises:
        PydistError: The layout has no such rank, or there is too little shared memory.

    Example:
        >>> model = pydist.ModelSpec.from_shapes({"w": (4,)})
        >>> pydist.allocate(pydist.TorchLayout(model=model, dp=2, fsdp=True), 0)["w"]
        tensor([0., 0.])
    """
    shared = shared and not isinstance(device, int) and torch.device(device).type == "cpu"
    return allocate_shard(index_of(layout).shard(rank), device, shared=shared)


def _only_device(params: Iterable[Tensor]) -> torch.device:
    devices = {param.device for param in params if not param.is_meta}
    if len(devices) > 1:
        raise PydistError(f"the parameters are on {abbreviate(devices)}; choose one with device=")
    return devices.pop() if devices else torch.device("cpu")


def _check_params(params: Mapping[str, Tensor], *, allocate_only: bool) -> None:
    """Refuse parameters that are not plain, and those with no values unless none are needed."""
    for name, param in params.items():
        if type(param).__torch_dispatch__ is not Tensor.__torch_dispatch__ or has_storage(param):
            check_plain(param, name)
        elif not allocate_only:
            raise PydistError(f"{name} is on meta or emptied, and needs allocate_only=True")


def _move_into(
    flat: FlatParams, params: Mapping[str, Tensor], owners: Mapping[str, str], *, keep_values: bool
) -> None:
    """Make each parameter a view of the flat buffers. A gradient follows, if it still fits."""
    with torch.no_grad():
        for name, param in params.items():
            view = flat[name]
            if keep_values and owners[name] == name:
                view.copy_(param)
            storage.rehome(param, view)
            if param.grad is not None:
                param.grad = param.grad.to(view.device) if param.grad.shape == view.shape else None


def flatten_module(
    module: nn.Module,
    *,
    allocate_only: bool = False,
    device: torch.device | str | int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dp_size: int = 1,
    bucket_size: int | None = 40_000_000,
    own_bucket: Iterable[str] = (),
    param_align: int = 1,
    bucket_align: int = 1,
) -> FlatParams:
    """Turn a module's parameters into views of flat buffers, one for each dtype.

    The parameters stay the same objects, so ties, gradients and optimizers keep working.

    Args:
        module: Changed in place.
        allocate_only: Give zeros in place of the values, which may be on meta or freed.
        device: Where the buffers are. By default where the parameters are.
        shapes: With `allocate_only`, those of parameters whose `.data` was emptied.
        dp_size, bucket_size, own_bucket, param_align, bucket_align: As for `build_param_spec`.

    Raises:
        PydistError: A parameter is a DTensor or has no values, or they are on several devices.

    Example:
        >>> pydist.flatten_module(torch.nn.Linear(3, 2)).buffers[torch.float32].shape
        torch.Size([8])
    """
    params = dict(module.named_parameters(remove_duplicate=False))
    own_bucket = list(own_bucket)
    shapes = shapes or {}
    unknown = [name for name in (*own_bucket, *shapes) if name not in params]
    if unknown:
        raise PydistError(f"the module has no parameter {abbreviate(unknown)}")
    if shapes and not allocate_only:
        raise PydistError("shapes= discards the parameters' values, so it needs allocate_only=True")
    _check_params(params, allocate_only=allocate_only)

    # Tied parameters are stored once, under the first of their names, which is their owner.
    firsts: dict[object, str] = {}
    owners = {name: firsts.setdefault(identity(param), name) for name, param in params.items()}
    specs = {}
    for dtype in dict.fromkeys(param.dtype for param in params.values()):
        alike = {name: owners[name] for name, param in params.items() if param.dtype == dtype}
        specs[dtype] = build_param_spec(
            {name: shapes.get(owner, params[owner].shape) for name, owner in alike.items()},
            tied={name: owner for name, owner in alike.items() if name != owner},
            own_bucket=[name for name in own_bucket if name in alike],
            dp_size=dp_size,
            bucket_size=bucket_size,
            param_align=param_align,
            bucket_align=bucket_align,
        )
    if device is None:
        device = _only_device(params.values())
    flat = _lay_flat(specs, params, device, zeros=allocate_only)
    _move_into(flat, params, owners, keep_values=not allocate_only)

    storage_refs = [StorageWeakRef(buffer.untyped_storage()) for buffer in flat.buffers.values()]
    places = {name: place_of(view) for name, view in flat.items() if view.numel()}
    _flattened[module] = storage_refs, places
    # A detached parameter shares its version counter, so autograd notices writes through it.
    detached = {name: params[name].detach() for name in firsts.values()}
    return FlatParams(specs, flat.buffers, {name: detached[owners[name]] for name in params})
