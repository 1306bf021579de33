"""The ways to write a vLLM model whose kernels may have reordered, reshaped or renamed its weights.

Each shows the weights as the loader knew them, and afterwards runs the kernels' steps again, so
that the results lie at the addresses that CUDA graphs have kept.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload import layerwise

from pydist._patching import replaced_in_this_thread
from pydist.serving.worker.module import restored, views_restored
from pydist.weights.tracing.ledger import key_of

_STEP = "process_weights_after_loading"


class Reloading(Protocol):
    def as_loaded(self) -> AbstractContextManager[None]:
        """For a trace. It changes no value."""

    def writable(self, *, is_calibrated: bool) -> AbstractContextManager[None]:
        """For the loader, after `begin`."""

    def begin(self) -> None: ...

    def finish(self, written: Sequence[str]) -> None: ...


class Directly:
    """vLLM's own way in place, since 0.35."""

    def __init__(self, module: Any, config: Any, device: torch.device) -> None:
        self._module, self._config, self._device = module, config, device

    @contextmanager
    def as_loaded(self) -> Iterator[None]:
        tensors = [tensor for _, tensor in reload.direct.loadable_tensors(self._module)]
        with restored([vars(self._module)]), views_restored(tensors):
            for tensor in tensors:
                vars(tensor).pop("fill_on_reload", None)
            reload.direct.begin_direct_reload(self._module)
            yield

    def writable(self, *, is_calibrated: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def begin(self) -> None:
        reload.lifecycle.start_reload(self._module)
        for scale in self._module.parameters():
            if type(scale).__name__ == "KVCacheScaleParameter":
                scale.data.fill_(-1)  # That means not loaded yet, which a sleep has lost.

    def finish(self, written: Sequence[str]) -> None:
        for name in written:
            reload.direct.mark_loaded(self._module, name)
        reload.lifecycle.finish_reload(self._module, self._config.model_config, self._device)


@contextmanager
def _on_meta(layer: Any) -> Iterator[None]:
    """The meta tensors that vLLM has kept of it, with loaders that write at once."""
    with restored([layer._parameters, layer._buffers]):
        before = set(layer._non_persistent_buffers_set)
        layerwise.restore_layer_on_meta(layer, layerwise.get_layerwise_info(layer))
        tensors = (*layer._parameters.values(), *layer._buffers.values())
        loaded = [tensor for tensor in tensors if hasattr(tensor, "weight_loader")]
        try:
            with restored(map(vars, loaded)):
                for tensor in loaded:
                    tensor.weight_loader = layerwise._get_original_loader(tensor)
                yield
        finally:
            layer._non_persistent_buffers_set = before


class _FalseOnMeta(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        asks = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.is_nonzero.default)
        return False if func in asks and args[0].is_meta else func(*args, **kwargs or {})


@contextmanager
def _fresh_input_scales() -> Iterator[None]:
    """The experts' loader refuses an input scale unless it finds that or a one in its place.

    Layer by layer, vLLM first counts the load on meta, and then gives it zeros.
    """

    def with_ones(layer: Any, info: Any) -> None:
        materialize(layer, info)
        for name in layer._parameters.keys() & {"w13_input_scale", "w2_input_scale"}:
            if (scale := layer._parameters[name]) is not None:
                scale.data.fill_(1)

    materialize, mode = layerwise.materialize_layer, _FalseOnMeta()  # type: ignore[no-untyped-call]
    with replaced_in_this_thread(layerwise, "materialize_layer", with_ones), mode:
        yield


class ByLayers:
    """vLLM loads each layer into new memory, and copies it over. Only its loader can write."""

    def __init__(self, module: Any, config: Any, device: torch.device) -> None:
        self._module, self._config, self._device = module, config, device

    @contextmanager
    def as_loaded(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in list(self._module.modules()):
                stack.enter_context(_on_meta(layer))
            yield

    def writable(self, *, is_calibrated: bool) -> AbstractContextManager[None]:
        return _fresh_input_scales() if is_calibrated else nullcontext()

    def begin(self) -> None:
        with self._device:
            layerwise.initialize_layerwise_reload(self._module)

    def finish(self, written: Sequence[str]) -> None:
        with self._device:
            layerwise.finalize_layerwise_reload(self._module, self._config.model_config)


def _view(live: Tensor | None, like: Tensor) -> Tensor | None:
    """Its memory in another's form, if that fits."""
    if live is None or not like.is_contiguous():
        return None
    in_order = live.detach().permute(live.dim_order())
    if live.nbytes < like.nbytes or not in_order.is_contiguous():
        return None
    return in_order.view(-1).view(torch.uint8)[: like.nbytes].view(like.dtype).view(like.shape)


def _where(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class InPlace:
    """For where vLLM has no way in place. A weight whose memory a kernel has given up is staged."""

    def __init__(self, module: Any, config: Any, device: torch.device) -> None:
        self._module, self._config, self._device = module, config, device
        self._layers = [
            layer
            for layer in module.modules()
            if isinstance(getattr(layer, "quant_method", None), QuantizeMethodBase)
            if not isinstance(layer, AttentionLayerBase)  # Those hold only a KV cache's scales.
        ]
        self._staged: dict[tuple[Any, str], Tensor] = {}

    @contextmanager
    def _unpacked(self, layer: Any, *, stages: bool) -> Iterator[dict[str, Tensor]]:
        """Yields the kernel's tensors."""
        live = {n: x for n, x in (layer._parameters | layer._buffers).items() if x is not None}
        with _on_meta(layer):
            layer._buffers.update({name: live[name] for name in layer._buffers if name in live})
            for name, meta in layer._parameters.items():
                if meta is None or not meta.is_meta:
                    continue
                if (memory := _view(live.get(name), meta)) is None:
                    if not stages:
                        continue
                    if (layer, name) not in self._staged:
                        self._staged[layer, name] = torch.zeros_like(meta.data, device=self._device)
                    memory = self._staged[layer, name].detach()
                memory.__class__, memory.__dict__ = type(meta), dict(vars(meta))
                layer._parameters[name] = memory
            yield live

    @contextmanager
    def as_loaded(self, *, stages: bool = False) -> Iterator[None]:
        """Weights that would be staged are on meta, unless it `stages`."""
        with ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(self._unpacked(layer, stages=stages))
            yield

    def writable(self, *, is_calibrated: bool) -> AbstractContextManager[None]:
        return self.as_loaded(stages=True)

    def begin(self) -> None:
        pass

    def _repack(self, layer: Any) -> None:
        with self._unpacked(layer, stages=True) as live:
            vars(layer).pop("_already_called_process_weights_after_loading", None)
            layer.quant_method.process_weights_after_loading(layer)
            results = {name: getattr(layer, name) for name in live if hasattr(layer, name)}
        ours = {key_of(tensor) for tensor in live.values()}
        moved = {
            name: result.clone() if key_of(result) in ours else result
            for name, result in results.items()
            if _where(result) != _where(live[name])
        }
        for name, result in moved.items():
            live[name].data.copy_(result)

    @torch.no_grad()
    def finish(self, written: Sequence[str]) -> None:
        for layer in self._layers:
            self._repack(layer)
        self._staged.clear()
        for layer in self._module.modules():
            if isinstance(layer, AttentionLayerBase | MMEncoderAttention) and hasattr(layer, _STEP):
                layer.process_weights_after_loading(self._config.model_config.dtype)
        if hasattr(self._module, _STEP):
            self._module.process_weights_after_loading()
