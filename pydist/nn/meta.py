"""Makes a module that was built on the meta device usable.

A checkpoint fills the parameters and the persistent buffers, which only need storage
(`materialize_meta`). The other tensors are in no checkpoint, and must be recomputed
(`materialize_buffers`).
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from pydist.copy import storage
from pydist.core.errors import PydistError, abbreviate
from pydist.integrations.torch.compat import RNN, TORCH
from pydist.integrations.torch.fsdp import is_flattened
from pydist.integrations.transformers.mapping import initial_values
from pydist.nn import rope
from pydist.weights.binding.modules import class_of, names_without_wrappers, pretrained_in

M = TypeVar("M", bound=nn.Module)
Initializers = Mapping[type[Any], Callable[[Any], object]]


def _saved_tensors(module: nn.Module) -> Iterator[Tensor]:
    """The module's own parameters and persistent buffers."""
    yield from module.parameters(recurse=False)
    for name, buffer in module.named_buffers(recurse=False):
        if name not in module._non_persistent_buffers_set:
            yield buffer


def materialize_meta(module: M, device: torch.device | str | int = "cpu") -> M:
    """Give meta parameters and persistent buffers real, uninitialised storage, in place.

    Ties, `requires_grad`, dtypes and DTensor placements are kept. What FSDP1 has flattened is
    skipped, so this serves as its `param_init_fn`.

    Args:
        module: Changed in place, and returned.
        device: Where the storage is.

    Example:
        >>> pydist.nn.materialize_meta(torch.nn.Linear(3, 2, device="meta")).weight.device
        device(type='cpu')
    """
    for child in module.modules():
        if isinstance(child, nn.RNNBase):
            TORCH.require(*RNN)
            child._flat_weight_refs = []  # A tensor with a weak reference cannot be given storage.
        for tensor in _saved_tensors(child):
            if tensor.is_meta and not is_flattened(tensor):
                storage.rehome(tensor, torch.empty_like(tensor.detach(), device=device))
        if isinstance(child, nn.RNNBase):
            child._init_flat_weights()
    return module


def _unsaved_on_meta(module: nn.Module) -> dict[str, Tensor]:
    """The module's own non-persistent buffers and plain tensor attributes that are on meta."""
    buffer_names = sorted(module._non_persistent_buffers_set)
    buffers = {name: module._buffers.get(name) for name in buffer_names}
    attributes = {**buffers, **vars(module)}
    return {
        name: value
        for name, value in attributes.items()
        if isinstance(value, Tensor) and value.is_meta
    }


def _lists_on_meta(module: nn.Module) -> list[str]:
    """The names of the module's own lists and tuples that hold a meta tensor."""
    return [
        name
        for name, value in vars(module).items()
        if isinstance(value, list | tuple)
        and any(isinstance(item, Tensor) and item.is_meta for item in value)
    ]


def materialize_buffers(
    module: M,
    initializers: Initializers | None = None,
    *,
    device: torch.device | str | int | None = None,
) -> M:
    """Recompute what no checkpoint holds: non-persistent buffers and tensor attributes on meta.

    A transformers model gets the values of `from_pretrained`, also after `to_empty`. In any other
    module, rotary `inv_freq` and 3-D rotary `freqs` are known.

    Args:
        module: Changed in place, and returned.
        initializers: For a class of module, a function that assigns or fills its tensors.
        device: Where the results go. By default where the module's parameters are.

    Raises:
        PydistError: Something is left on meta. The message names it.

    Example:
        >>> module = torch.nn.Identity()
        >>> module.register_buffer("scale", torch.empty(2, device="meta"), persistent=False)
        >>> fill = {torch.nn.Identity: lambda child: child.scale.fill_(3)}
        >>> pydist.nn.materialize_buffers(module, fill).scale
        tensor([3., 3.])
    """
    if device is None:
        device = next((param.device for param in module.parameters() if not param.is_meta), "cpu")
    by_class = initializers or {}

    def initializer_of(child: nn.Module) -> Callable[[Any], object] | None:
        return next((by_class[kind] for kind in type(child).__mro__ if kind in by_class), None)

    _fill_by_transformers(module, lambda child: not initializer_of(child), device)

    still_on_meta = []
    for path, child in module.named_modules():
        on_meta = _unsaved_on_meta(child)
        if not on_meta and not _lists_on_meta(child):
            continue
        initializer = initializer_of(child)
        with torch.device(device), torch.no_grad():
            if initializer:
                _run_initializer(child, initializer, on_meta, device)
            _fill_rotary_tables(child, device)

        # Some of transformers' classes have an attribute that from_pretrained leaves on meta too.
        is_from_transformers = class_of(child).__module__.startswith("transformers.")
        for name in (*_unsaved_on_meta(child), *_lists_on_meta(child)):
            if name in child._buffers or not is_from_transformers:
                still_on_meta.append(f"{path}.{name} ({type(child).__name__})".lstrip("."))

    if still_on_meta:
        raise PydistError(
            f"cannot recompute {abbreviate(still_on_meta)}, still on meta; "
            "pass initializers={module class: function that fills it}"
        )
    return module


def _fill_rotary_tables(module: nn.Module, device: torch.device | str | int) -> None:
    """Recompute those of the module's own meta tensors that are known rotary tables."""
    for name, meta in _unsaved_on_meta(module).items():
        value = rope.recompute(module, name, meta)
        if value is not None and value.shape == meta.shape:
            setattr(module, name, value.to(device, meta.dtype))


def _fill_by_transformers(
    module: nn.Module, is_chosen: Callable[[nn.Module], bool], device: torch.device | str | int
) -> None:
    """In each transformers model within `module`, set the unsaved tensors as it would itself.

    Only the submodules that `is_chosen` accepts are touched. Buffers that have storage are set too,
    because after `to_empty` nothing shows that their values are stale.
    """
    model = pretrained_in(module)
    if model is None or not hasattr(model, "initialize_weights"):
        for child in module.children():
            _fill_by_transformers(child, is_chosen, device)
        return

    # Each tensor's submodule and attribute, by its full name.
    owners = {}
    for path, child in model.named_modules():
        for attribute in {*child._non_persistent_buffers_set, *_unsaved_on_meta(child)}:
            if is_chosen(child) and getattr(child, attribute, None) is not None:
                owners[f"{path}.{attribute}".lstrip(".")] = (child, attribute)
    plain_names = names_without_wrappers(model, owners)
    owners = {plain_name: owners[name] for name, plain_name in plain_names.items()}
    if not owners:
        return

    for name, value in initial_values(model, owners).items():
        child, attribute = owners[name]
        buffer = getattr(child, attribute)
        if buffer.is_meta:
            setattr(child, attribute, value.to(device))
        elif buffer.shape == value.shape:
            with torch.inference_mode():
                buffer.copy_(value)


def _run_initializer(
    module: nn.Module,
    initializer: Callable[[Any], object],
    on_meta: Mapping[str, Tensor],
    device: torch.device | str | int,
) -> None:
    """Run a user's initializer, which may assign the module's meta tensors or write into them.

    So that it can write, each is first replaced by zeros. One that the initializer ignores goes
    back to meta, so that it is reported and not left as zeros.
    """
    with torch.inference_mode(False):  # An inference tensor has no version counter.
        blanks = {name: torch.zeros_like(meta, device=device) for name, meta in on_meta.items()}
    before = {name: (blank._version, blank.data_ptr()) for name, blank in blanks.items()}
    for name, blank in blanks.items():
        setattr(module, name, blank)
    try:
        initializer(module)
    finally:
        for name, blank in blanks.items():
            is_untouched = (blank._version, blank.data_ptr()) == before[name] and not blank.any()
            if getattr(module, name) is blank and is_untouched:
                setattr(module, name, on_meta[name])
