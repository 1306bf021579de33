"""Rebuilds quantised layers one at a time, since SGLang cannot load into most of them twice.

A layer gets the parameters that it was built with, is loaded and processed as at the start, and the
results are copied to the addresses that CUDA graphs have kept.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pydist.core.errors import PydistError, abbreviate
from pydist.serving.worker.module import dressed_as, restored
from pydist.serving.worker.quantized.checkpoint import OF_INPUTS

_RECORD = "pydist_as_built"
"""The attribute in which a layer keeps its attributes and parameters as they were built."""
_MOST_KEPT_ELEMENTS = 1 << 12
"""A parameter this small is recorded with its values, which a scale's loader may look at."""


def _blank(parameter: Tensor | None) -> Tensor | None:
    """A copy of a parameter that has not been loaded yet. A large one gets no memory."""
    if parameter is None:
        return None
    is_small = parameter.numel() <= _MOST_KEPT_ELEMENTS
    values = parameter.data.clone() if is_small else parameter.data.to("meta")
    return dressed_as(values, parameter)


def _from_blank(blank: Tensor | None, device: torch.device | str) -> Tensor | None:
    """A new parameter, as it was before the first load."""
    if blank is None:
        return None
    if blank.is_meta:
        return dressed_as(torch.zeros_like(blank.data, device=device), blank)
    return dressed_as(blank.data.to(device, copy=True), blank)


def record_layers(model: Any) -> None:
    """Record each quantised layer as it was built. Call this before the model is first loaded."""
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        if method is None or "Unquantized" in type(method).__name__:
            continue
        parameters = layer._parameters
        if any(weight is not None and weight.ndim > 1 for weight in parameters.values()):
            blanks = {name: _blank(weight) for name, weight in parameters.items()}
            vars(layer)[_RECORD] = dict(vars(layer)), blanks


def _states(layer: Any) -> list[dict[str, Any]]:
    """Every dict in which the steps after loading may leave something for a layer."""
    helpers = filter(None, (layer.quant_method, getattr(layer, "scheme", None)))
    return [vars(layer), layer._parameters, layer._buffers, *(vars(helper) for helper in helpers)]


@contextmanager
def _as_built(layer: Any, device: torch.device | str) -> Iterator[None]:
    """In this block, a layer is as it was built, with new parameters on the device."""
    attributes, blanks = vars(layer)[_RECORD]
    with restored(_states(layer)):
        vars(layer).clear()
        vars(layer).update(attributes)
        layer._parameters.clear()
        for name, blank in blanks.items():
            layer._parameters[name] = _from_blank(blank, device)
        yield


def _copy_back(states: Iterable[dict[str, Any]], results: Iterable[dict[str, Any]]) -> None:
    """Copy a rebuilt layer's tensors and numbers into those of the layer that serves."""
    for state, result in zip(states, results, strict=True):
        for name, old in state.items():
            new = result.get(name, old)
            if isinstance(old, Tensor) and new is not old:
                old.data.copy_(new)
            elif isinstance(old, float):
                state[name] = new


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


class Rebuilding:
    """Rebuilds one model's recorded layers, each as soon as all its tensors have come.

    Connecting calls `learn`. Each update calls `begin`, and then `load` for each batch.
    """

    def __init__(self, model: Any, device: torch.device) -> None:
        self._layers = {
            path: layer for path, layer in model.named_modules() if _RECORD in vars(layer)
        }
        self._device = device
        if not self._layers:
            raise PydistError("it is quantised, and pydist's plugin did not see its model built")
        self._sources: dict[str, set[str]] = {}
        """The names of the stored tensors that go into each layer, by the layer's path."""
        self._due: dict[str, set[str]] = {}
        """The same, for the layers that this update has not rebuilt yet."""
        self._waiting: dict[str, Tensor] = {}
        """The tensors that have come for those layers."""
        self._input_scales: dict[str, dict[str, Tensor]] = {}
        """The static scales of inputs, by the name of their module in the checkpoint."""

    @contextmanager
    def on_meta(self) -> Iterator[None]:
        """In this block, the layers are as they were built, with meta tensors, for a trace."""
        with ExitStack() as stack:
            for layer in self._layers.values():
                stack.enter_context(_as_built(layer, "meta"))
            yield

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """In this block, SGLang's own steps before and after an update pass the layers by."""
        with restored(map(vars, self._layers.values())):
            for layer in self._layers.values():
                layer.quant_method = None
            yield

    def learn(self, loads: Iterable[tuple[str, str]]) -> None:
        """Learn each layer's tensors, from pairs of a stored tensor and a weight that it fills."""
        self._sources = {path: set() for path in self._layers}
        for tensor, weight in loads:
            if _module_of(weight) in self._sources:
                self._sources[_module_of(weight)].add(tensor)
        unfed = [path for path, names in self._sources.items() if not names]
        if unfed:
            raise PydistError(f"the trainer has nothing that loads into {abbreviate(unfed)}")

    def begin(self) -> None:
        self._waiting = {}
        self._due = dict(self._sources)

    @property
    def unfinished(self) -> list[str]:
        return list(self._due)

    def load(self, tensors: Mapping[str, Tensor], load: Callable[[Any], None]) -> None:
        """Take a batch. A layer's tensors wait for one another, and others go to `load` at once."""
        awaited = self._awaited_names()
        others = {}
        for name, tensor in tensors.items():
            if OF_INPUTS.search(name):
                self._input_scales.setdefault(_module_of(name), {})[name] = tensor
            elif name in awaited:
                self._waiting[name] = tensor
            else:
                others[name] = tensor
        load(others.items())

        complete = [path for path, names in self._due.items() if self._waiting.keys() >= names]
        for path in complete:
            names = sorted(self._due.pop(path))
            layer_tensors = {name: self._waiting[name] for name in names}
            for name in names:
                layer_tensors |= self._input_scales.get(_module_of(name), {})
            self._rebuild(self._layers[path], partial(load, layer_tensors.items()))

        # A tensor may go into several layers, so it is kept until the last of them is rebuilt.
        awaited = self._awaited_names()
        self._waiting = {name: tensor for name, tensor in self._waiting.items() if name in awaited}

    def _awaited_names(self) -> set[str]:
        return set[str]().union(*self._due.values())

    def _rebuild(self, layer: Any, load: Callable[[], None]) -> None:
        with _as_built(layer, self._device):
            load()
            layer.quant_method.process_weights_after_loading(layer)
            results = [dict(state) for state in _states(layer)]
        _copy_back(_states(layer), results)
