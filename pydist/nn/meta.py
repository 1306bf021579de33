"""Brings a module that was built on the meta device to life."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from pydist.copy import storage
from pydist.core.errors import PydistError, some
from pydist.integrations.transformers.mapping import initial_values
from pydist.nn import rope
from pydist.weights.binding.modules import class_of, names_without_wrappers, pretrained_in

M = TypeVar("M", bound=nn.Module)
Initializers = Mapping[type[Any], Callable[[Any], object]]


def _saved(module: nn.Module) -> Iterator[Tensor]:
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
            child._flat_weight_refs = []  # A tensor with a weak reference cannot be given storage.
        for tensor in _saved(child):
            if tensor.is_meta and not getattr(tensor, "_fsdp_flattened", False):
                storage.rehome(tensor, torch.empty_like(tensor.detach(), device=device))
        if isinstance(child, nn.RNNBase):
            child._init_flat_weights()
    return module


def _unsaved_on_meta(module: nn.Module) -> dict[str, Tensor]:
    """The module's own non-persistent buffers and plain tensor attributes that are on meta."""
    buffers = {
        name: module._buffers.get(name) for name in sorted(module._non_persistent_buffers_set)
    }
    held = {**buffers, **vars(module)}
    return {name: t for name, t in held.items() if isinstance(t, Tensor) and t.is_meta}


def _lists_on_meta(module: nn.Module) -> list[str]:
    lists = {name: held for name, held in vars(module).items() if isinstance(held, list | tuple)}
    return [
        n for n, held in lists.items() if any(isinstance(t, Tensor) and t.is_meta for t in held)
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
        device = next((p.device for p in module.parameters() if not p.is_meta), "cpu")
    given, left = initializers or {}, list[str]()

    def initializer(child: nn.Module) -> Callable[[Any], object] | None:
        return next((given[kind] for kind in type(child).__mro__ if kind in given), None)

    _ask_transformers(module, lambda child: not initializer(child), device)
    for path, child in module.named_modules():
        if not (wanted := _unsaved_on_meta(child)) and not _lists_on_meta(child):
            continue
        fill = initializer(child)
        with torch.device(device), torch.no_grad():
            if fill:
                _run_initializer(child, fill, wanted, device)
            for name, meta in _unsaved_on_meta(child).items():
                value = rope.recompute(child, name, meta)
                if value is not None and value.shape == meta.shape:
                    setattr(child, name, value.to(device, meta.dtype))
        # Some of transformers' classes have an attribute that from_pretrained leaves on meta too.
        is_theirs = class_of(child).__module__.startswith("transformers.")
        for name in (*_unsaved_on_meta(child), *_lists_on_meta(child)):
            if name in child._buffers or not is_theirs:
                left.append(f"{path}.{name} ({type(child).__name__})".lstrip("."))
    if left:
        raise PydistError(
            f"cannot recompute {some(left)}, still on meta; "
            "pass initializers={module class: function that fills it}"
        )
    return module


def _ask_transformers(
    module: nn.Module, chosen: Callable[[nn.Module], bool], device: torch.device | str | int
) -> None:
    """Buffers with storage are set too: after `to_empty`, nothing shows that they are stale."""
    if (model := pretrained_in(module)) is None or not hasattr(model, "initialize_weights"):
        for child in module.children():
            _ask_transformers(child, chosen, device)
        return
    places = {
        f"{path}.{leaf}".lstrip("."): (child, leaf)
        for path, child in model.named_modules()
        for leaf in {*child._non_persistent_buffers_set, *_unsaved_on_meta(child)}
        if chosen(child) and getattr(child, leaf, None) is not None
    }
    places = {name: places[key] for key, name in names_without_wrappers(model, places).items()}
    for name, value in initial_values(model, places).items() if places else ():
        child, leaf = places[name]
        if (buffer := getattr(child, leaf)).is_meta:
            setattr(child, leaf, value.to(device))
        elif buffer.shape == value.shape:
            with torch.inference_mode():
                buffer.copy_(value)


def _run_initializer(
    module: nn.Module,
    fill: Callable[[Any], object],
    wanted: Mapping[str, Tensor],
    device: torch.device | str | int,
) -> None:
    """`fill` may assign tensors or write into them. One that it ignores goes back to meta."""
    with torch.inference_mode(False):
        blanks = {name: torch.zeros_like(meta, device=device) for name, meta in wanted.items()}
    versions = {name: (blank._version, blank.data_ptr()) for name, blank in blanks.items()}
    for name, blank in blanks.items():
        setattr(module, name, blank)
    try:
        fill(module)
    finally:
        for name, blank in blanks.items():
            untouched = (blank._version, blank.data_ptr()) == versions[name] and not blank.any()
            if getattr(module, name) is blank and untouched:
                setattr(module, name, wanted[name])
