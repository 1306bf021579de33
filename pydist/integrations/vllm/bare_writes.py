"""Rescues what a loader writes straight into a parameter while vLLM reloads layer by layer.

In such a reload the parameters are meta tensors. vLLM notes the calls of their `weight_loader`, and
replays those once a layer is complete. A *bare* write, such as `parameter.copy_(tensor)` in the
loader of gpt-oss, is not noted. vLLM would put the layer's old weights back, and only log that.

So a bare write gives its layer memory at once, goes there, and counts towards the layer.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.model_loader.reload import layerwise

from pydist._patching import replaced_in_this_thread
from pydist.integrations.torch.compat import TorchDispatchMode
from pydist.weights.tracing.ledger import key_of

_META = torch.device("meta")


class BareWrites(TorchDispatchMode):
    """One reload's bare writes. Make it once the model's parameters are meta tensors."""

    def __init__(self, module: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.has_seen_any = False
        self._is_counting = False
        """Whether vLLM is running a `weight_loader` on meta, to count what it writes."""
        self._places: dict[int, tuple[Any, str, Tensor]] = {}
        """The layer and the name of each meta tensor, which is kept, by its storage."""
        for layer in module.modules():
            for name, tensor in (layer._parameters | layer._buffers).items():
                if tensor is not None and tensor.is_meta:
                    self._places[key_of(tensor)] = (layer, name, tensor)

    @contextmanager
    def rescued(self) -> Iterator[None]:
        """The block in which the loader runs."""
        count: Callable[..., Any] = layerwise.get_numel_loaded

        def count_unwatched(*arguments: Any) -> Any:
            self._is_counting = True
            try:
                return count(*arguments)
            finally:
                self._is_counting = False

        with replaced_in_this_thread(layerwise, "get_numel_loaded", count_unwatched), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_counting or not args or not isinstance(args[0], Tensor):
            return func(*args, **kwargs)

        first = args[0]
        if func is torch.ops.aten._to_copy.default and kwargs.get("device") == _META:
            # The loader moves a tensor to its parameter's device, which would lose the values.
            kwargs = kwargs | {"device": first.device}
        elif first.is_meta and _writes_values(func) and key_of(first) in self._places:
            self._write(func, first, args[1:], kwargs)
            return first
        return func(*args, **kwargs)

    def _write(self, operator: Any, target: Tensor, operands: Any, options: Any) -> None:
        """Run an operator on the memory that `target`, a view of a meta tensor, stands for."""
        self.has_seen_any = True
        layer, name, _ = self._places[key_of(target)]
        progress = layerwise.get_layerwise_info(layer)
        layerwise.materialize_layer(layer, progress)
        memory = getattr(layer, name).data.view(target.dtype)
        view = memory.as_strided(target.shape, target.stride(), target.storage_offset())
        operator(view, *operands, **options)
        if not progress.can_load():
            return

        # A layer that is complete is processed now, so that its second copy is freed. Only a copy
        # tells how much it fills. A layer that has any count at all is processed at the end.
        if operator is torch.ops.aten.copy_.default:
            progress.load_numel += target.numel()
        progress.load_numel = max(progress.load_numel, 1)
        if progress.load_numel >= progress.load_numel_total:
            layerwise._layerwise_process(layer, progress)


def _writes_values(operator: Any) -> bool:
    """Whether an operator changes the values of its first argument."""
    alias = operator._schema.arguments[0].alias_info
    return bool(alias and alias.is_write) and torch.Tag.inplace_view not in operator.tags
