"""The ways to write a vLLM model whose kernels may have reordered, reshaped or renamed its weights.

Each shows the weights as the loader knew them, and afterwards runs the kernels' steps again, so
that the results lie at the addresses that CUDA graphs have kept.

- `DirectReloading` is vLLM's own way in place, since 0.35.
- `InPlaceReloading` does the same for older versions.
- `LayerwiseReloading` is slow, and works for any model, with LoRA, offloading or any quantisation.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload import layerwise

from pydist._patching import replaced_in_this_thread
from pydist.integrations.torch.compat import TorchDispatchMode
from pydist.integrations.vllm import compat
from pydist.integrations.vllm.bare_writes import BareWrites
from pydist.integrations.vllm.compat import VLLM
from pydist.serving.worker.module import dressed_as, restored, views_restored, weight_at
from pydist.weights.tracing.ledger import key_of


class Reloading(ABC):
    """One way to write a worker's model. An update calls `begin`, writes, and calls `finish`."""

    def __init__(self, module: Any, config: Any, device: torch.device) -> None:
        self._module = module
        self._config = config
        self._device = device

    @abstractmethod
    def require_private_names(self) -> None:
        """Refuse a vLLM that lacks a private name on which this way relies."""

    @abstractmethod
    def as_loaded(self) -> AbstractContextManager[None]:
        """In this block, the weights have the form that the loader knew. No value changes."""

    @abstractmethod
    def writable(self, *, is_calibrated: bool) -> AbstractContextManager[None]:
        """The block in which the loader runs, after `begin`.

        `is_calibrated` says that the checkpoint's static scales are loaded again too.
        """

    @abstractmethod
    def begin(self) -> None:
        """Prepare the model for the first write."""

    @abstractmethod
    def finish(self, written: Sequence[str]) -> None:
        """Run the kernels' steps. `written` names the weights that bypassed the loader."""


class DirectReloading(Reloading):
    """vLLM shows each weight's own memory in the form in which it was loaded."""

    def require_private_names(self) -> None:
        VLLM.require(*compat.DIRECT)
        compat.require_flags(
            compat.DIRECT_MODULE,
            compat.FILL_ON_RELOAD,
            compat.REQUIRED_PARAMETERS,
            compat.CHECKPOINT_PARAMETERS,
        )

    @contextmanager
    def as_loaded(self) -> Iterator[None]:
        tensors = [tensor for _, tensor in reload.direct.loadable_tensors(self._module)]
        with restored([vars(self._module)]), views_restored(tensors):
            # With this flag, vLLM would zero a weight from which the engine is still serving.
            for tensor in tensors:
                vars(tensor).pop(compat.FILL_ON_RELOAD, None)
            reload.direct.begin_direct_reload(self._module)
            yield

    def writable(self, *, is_calibrated: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def begin(self) -> None:
        reload.lifecycle.start_reload(self._module)
        # In a KV cache's scale, -1 means "not loaded yet". A sleep may have lost that mark.
        for name in self._cache_scales:
            weight_at(self._module, name).data.fill_(-1)

    @cached_property
    def _cache_scales(self) -> list[str]:
        """The names of the KV cache's scales. Every reload begins with the same parameters."""
        scale_class = VLLM.get(compat.KV_CACHE_SCALE)
        parameters = self._module.named_parameters()
        return [name for name, parameter in parameters if type(parameter) is scale_class]

    @cached_property
    def _foreign(self) -> list[str]:
        """What vLLM wants because its first load reported it, and is no weight of this worker.

        With expert parallelism, DeepSeek's loader reports the tensors of other ranks' experts.
        """
        weights = dict(self._module.named_parameters(remove_duplicate=False))
        reported = vars(self._module).get(compat.REQUIRED_PARAMETERS) or ()
        return [name for name in reported if name not in weights]

    def finish(self, written: Sequence[str]) -> None:
        for name in (*written, *self._foreign):
            reload.direct.mark_loaded(self._module, name)
        reload.lifecycle.finish_reload(self._module, self._config.model_config, self._device)


@contextmanager
def _on_meta(layer: Any) -> Iterator[None]:
    """Give a layer the meta tensors that vLLM has kept of it, with loaders that write at once."""
    with restored([layer._parameters, layer._buffers]):
        non_persistent = set(layer._non_persistent_buffers_set)
        layerwise.restore_layer_on_meta(layer, layerwise.get_layerwise_info(layer))
        tensors = (*layer._parameters.values(), *layer._buffers.values())
        loaded = [tensor for tensor in tensors if hasattr(tensor, "weight_loader")]
        try:
            with restored(map(vars, loaded)):
                for tensor in loaded:
                    # vLLM asks each loader for its name, and MiniMax-M2 has some without one.
                    if isinstance(tensor.weight_loader, partial):
                        vars(tensor.weight_loader).setdefault("__name__", "partial")
                    tensor.weight_loader = layerwise._get_original_loader(tensor)
                yield
        finally:
            layer._non_persistent_buffers_set = non_persistent


class _FalseOnMeta(TorchDispatchMode):
    """Answers False where code asks for the value of a meta tensor, which would raise."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reads = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.is_nonzero.default)
        if func in reads and args[0].is_meta:
            return False
        return func(*args, **kwargs or {})


@contextmanager
def _fresh_input_scales() -> Iterator[None]:
    """Let the experts' loader take input scales.

    It refuses one unless it finds that same value or a one in its place. Layer by layer, vLLM would
    first run it on meta tensors, to count the load, and then on zeros.
    """
    materialize_layer = layerwise.materialize_layer

    def materialize_with_ones(layer: Any, info: Any) -> None:
        materialize_layer(layer, info)
        for name in compat.EXPERT_INPUT_SCALES:
            scale = layer._parameters.get(name)
            if scale is not None:
                scale.data.fill_(1)

    false_on_meta = _FalseOnMeta()  # type: ignore[no-untyped-call]
    with (
        replaced_in_this_thread(layerwise, "materialize_layer", materialize_with_ones),
        false_on_meta,
    ):
        yield


class LayerwiseReloading(Reloading):
    """vLLM loads each layer into new memory, and copies it over. Only its loader can write."""

    _bare_writes: BareWrites | None = None
    """It is set during an update, unless an earlier one has shown that there are none."""
    _may_write_bare = True

    def require_private_names(self) -> None:
        VLLM.require(*compat.BY_LAYERS)

    @contextmanager
    def as_loaded(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in list(self._module.modules()):
                stack.enter_context(_on_meta(layer))
            yield

    @contextmanager
    def writable(self, *, is_calibrated: bool) -> Iterator[None]:
        with (
            _fresh_input_scales() if is_calibrated else nullcontext(),
            self._bare_writes.rescued() if self._bare_writes else nullcontext(),
        ):
            yield

    def begin(self) -> None:
        with self._device:
            layerwise.initialize_layerwise_reload(self._module)
        self._bare_writes = BareWrites(self._module) if self._may_write_bare else None

    def finish(self, written: Sequence[str]) -> None:
        with self._device:
            layerwise.finalize_layerwise_reload(self._module, self._config.model_config)
        # Watching costs time in each of the loader's operators.
        self._may_write_bare = bool(self._bare_writes and self._bare_writes.has_seen_any)
        self._bare_writes = None


def _viewed_like(live: Tensor | None, like: Tensor) -> Tensor | None:
    """The memory of `live` with the shape and dtype of `like`, or None if that does not fit."""
    if live is None or not like.is_contiguous():
        return None
    in_memory_order = live.detach().permute(live.dim_order())
    if live.nbytes < like.nbytes or not in_memory_order.is_contiguous():
        return None
    live_bytes = in_memory_order.view(-1).view(torch.uint8)
    return live_bytes[: like.nbytes].view(like.dtype).view(like.shape)


def _address_and_form(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class InPlaceReloading(Reloading):
    """pydist shows each weight's own memory in the form in which it was loaded.

    A weight whose memory a kernel has given up is *staged*: it gets new memory during an update.
    """

    def __init__(self, module: Any, config: Any, device: torch.device) -> None:
        super().__init__(module, config, device)
        self._layers = []
        """The layers whose weights a kernel may repack."""
        for layer in module.modules():
            has_kernel = isinstance(getattr(layer, "quant_method", None), QuantizeMethodBase)
            # An attention layer holds only a KV cache's scales.
            if has_kernel and not isinstance(layer, AttentionLayerBase):
                self._layers.append(layer)
        self._staged: dict[tuple[Any, str], Tensor] = {}
        """By the layer and the weight's name."""

    def require_private_names(self) -> None:
        VLLM.require(*compat.LAYERWISE)
        compat.require_flags(compat.LAYERWISE_MODULE, compat.ALREADY_PROCESSED)

    @contextmanager
    def _unpacked(self, layer: Any, *, stages: bool) -> Iterator[dict[str, Tensor]]:
        """Give a layer its weights as they were loaded. Yields the tensors that its kernel uses."""
        tensors = layer._parameters | layer._buffers
        live = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        with _on_meta(layer):
            layer._buffers.update({name: live[name] for name in layer._buffers if name in live})
            for name, meta in layer._parameters.items():
                if meta is None or not meta.is_meta:
                    continue
                memory = _viewed_like(live.get(name), meta)
                if memory is None and stages:
                    memory = self._staging_for(layer, name, meta)
                if memory is not None:
                    layer._parameters[name] = dressed_as(memory, meta)
            yield live

    def _staging_for(self, layer: Any, name: str, meta: Tensor) -> Tensor:
        if (layer, name) not in self._staged:
            self._staged[layer, name] = torch.zeros_like(meta.data, device=self._device)
        return self._staged[layer, name].detach()

    @contextmanager
    def as_loaded(self, *, stages: bool = False) -> Iterator[None]:
        """Unless it `stages`, the weights that would be staged are meta tensors."""
        with ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(self._unpacked(layer, stages=stages))
            yield

    def writable(self, *, is_calibrated: bool) -> AbstractContextManager[None]:
        return self.as_loaded(stages=True)

    def begin(self) -> None:
        pass

    def _repack(self, layer: Any) -> None:
        """Run a layer's kernel's step, and copy its results into the tensors that it had."""
        with self._unpacked(layer, stages=True) as live:
            vars(layer).pop(compat.ALREADY_PROCESSED, None)
            layer.quant_method.process_weights_after_loading(layer)
            results = {name: getattr(layer, name) for name in live if hasattr(layer, name)}

        # A result may be a view of a live tensor, so it is cloned before any of those is written.
        live_storages = {key_of(tensor) for tensor in live.values()}
        moved = {}
        for name, result in results.items():
            if _address_and_form(result) != _address_and_form(live[name]):
                moved[name] = result.clone() if key_of(result) in live_storages else result
        for name, result in moved.items():
            live[name].data.copy_(result)

    @torch.no_grad()
    def finish(self, written: Sequence[str]) -> None:
        for layer in self._layers:
            self._repack(layer)
        self._staged.clear()

        # As in vLLM's own first load, attention and the model derive their weights last.
        for layer in self._module.modules():
            is_attention = isinstance(layer, AttentionLayerBase | MMEncoderAttention)
            if is_attention and hasattr(layer, "process_weights_after_loading"):
                layer.process_weights_after_loading(self._config.model_config.dtype)
        if hasattr(self._module, "process_weights_after_loading"):
            self._module.process_weights_after_loading()
