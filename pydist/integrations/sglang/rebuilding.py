"""SGLang cannot load into most quantised layers twice, so each is made anew, one at a time.

A layer gets the parameters that it was built with, is loaded and processed as at the start, and the
results are copied to the addresses that CUDA graphs have kept.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pydist.core.errors import PydistError, some
from pydist.serving.worker.module import restored
from pydist.serving.worker.quantized.checkpoint import OF_INPUTS

_RECORD = "pydist_as_built"
_MOST_KEPT = 1 << 12
"""Scales this few may begin with values that their loaders look for."""


def _like(tensor: Tensor, values: Tensor) -> Tensor:
    values.__class__, values.__dict__ = type(tensor), dict(vars(tensor))
    return values


def record(model: Any) -> None:
    """Call it before the model is first loaded."""
    for layer in model.modules():
        method, own = getattr(layer, "quant_method", None), layer._parameters
        is_plain = method is None or "Unquantized" in type(method).__name__
        if not is_plain and any(x is not None and x.ndim > 1 for x in own.values()):
            blanks = {
                name: None
                if x is None
                else _like(x, x.data.clone() if x.numel() <= _MOST_KEPT else x.data.to("meta"))
                for name, x in own.items()
            }
            vars(layer)[_RECORD] = dict(vars(layer)), blanks


def _states(layer: Any) -> list[dict[str, Any]]:
    helpers = filter(None, (layer.quant_method, getattr(layer, "scheme", None)))
    return [vars(layer), layer._parameters, layer._buffers, *(vars(each) for each in helpers)]


@contextmanager
def _as_built(layer: Any, device: torch.device | str) -> Iterator[None]:
    attributes, blanks = vars(layer)[_RECORD]
    with restored(_states(layer)):
        vars(layer).clear()
        vars(layer).update(attributes)
        layer._parameters.clear()
        for name, x in blanks.items():
            if x is not None:
                data = x.data
                new = (
                    torch.zeros_like(data, device=device)
                    if x.is_meta
                    else data.to(device, copy=True)
                )
                x = _like(x, new)
            layer._parameters[name] = x
        yield


def _copy_back(states: Iterable[dict[str, Any]], results: Iterable[dict[str, Any]]) -> None:
    for state, result in zip(states, results, strict=True):
        for name, old in state.items():
            if isinstance(old, Tensor) and (new := result.get(name, old)) is not old:
                old.data.copy_(new)
            elif isinstance(old, float):
                state[name] = result.get(name, old)


class Rebuilding:
    def __init__(self, model: Any, device: torch.device) -> None:
        self._layers = {path: x for path, x in model.named_modules() if _RECORD in vars(x)}
        self._device = device
        if not self._layers:
            raise PydistError("it is quantised, and pydist's plugin did not see its model built")
        self._sources: dict[str, set[str]] = {}
        self._scales: dict[str, dict[str, Tensor]] = {}
        """Of inputs, by their stored modules' names."""
        self._waiting: dict[str, Tensor] = {}
        self._due: dict[str, set[str]] = {}

    @contextmanager
    def on_meta(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in self._layers.values():
                stack.enter_context(_as_built(layer, "meta"))
            yield

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """From SGLang's own steps before and after an update."""
        with restored(map(vars, self._layers.values())):
            for layer in self._layers.values():
                layer.quant_method = None
            yield

    def learn(self, loads: Iterable[tuple[str, str]]) -> None:
        """From pairs of a stored tensor and a weight that it goes into."""
        self._sources = {path: set() for path in self._layers}
        for tensor, weight in loads:
            self._sources.get(weight.rpartition(".")[0], set()).add(tensor)
        if unfed := [path for path, names in self._sources.items() if not names]:
            raise PydistError(f"the trainer has nothing that loads into {some(unfed)}")

    def begin(self) -> None:
        self._waiting, self._due = {}, dict(self._sources)

    @property
    def unfinished(self) -> list[str]:
        return list(self._due)

    def load(self, tensors: Mapping[str, Tensor], load: Callable[[Any], None]) -> None:
        """A layer's tensors wait until they have all come."""
        ours, others = set[str]().union(*self._due.values()), dict[str, Tensor]()
        for name, tensor in tensors.items():
            if OF_INPUTS.search(name):
                self._scales.setdefault(name.rpartition(".")[0], {})[name] = tensor
            else:
                (self._waiting if name in ours else others)[name] = tensor
        load(others.items())
        for path in [path for path, names in self._due.items() if self._waiting.keys() >= names]:
            given = {name: self._waiting[name] for name in sorted(self._due.pop(path))}
            for name in list(given):
                given |= self._scales.get(name.rpartition(".")[0], {})
            self._rebuild(self._layers[path], partial(load, given.items()))
        ours = set[str]().union(*self._due.values())
        self._waiting = {name: x for name, x in self._waiting.items() if name in ours}

    def _rebuild(self, layer: Any, load: Callable[[], None]) -> None:
        with _as_built(layer, self._device):
            load()
            layer.quant_method.process_weights_after_loading(layer)
            results = [dict(state) for state in _states(layer)]
        _copy_back(_states(layer), results)
