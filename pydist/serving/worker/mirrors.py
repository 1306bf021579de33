"""Host copies of the weights that an engine's kernels repack, as its loader left them.

A patch applies to that form. So it goes into the copy, which is then written over the weight.
Which weights need one is learnt by watching the engine's own steps before and after an update.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pydist.copy.memory import CPU
from pydist.weights.tracing.ledger import key_of


class _BeforeWrites(TorchDispatchMode):
    def __init__(self, call: Callable[[Tensor], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._call = call

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        arguments = func._schema.arguments
        given = {x.name: value for x, value in zip(arguments, args, strict=False)} | (kwargs or {})
        written = [given.get(x.name) for x in arguments if x.alias_info and x.alias_info.is_write]
        for tensor in tree_leaves(written):
            if isinstance(tensor, Tensor):
                self._call(tensor)
        return func(*args, **kwargs or {})


class Mirrors:
    def __init__(self) -> None:
        self._copies: dict[str, Tensor] = {}
        self._live: Mapping[str, Tensor] = {}
        self._disturbed: list[str] = []

    def in_place_of(self, live: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        self._live = live
        return {**live, **self._copies}

    @contextmanager
    def _watching(self, call: Callable[[str], None]) -> Iterator[None]:
        """`call` gets each weight that has no copy, just before it is first written."""
        names: dict[int, list[str]] = {}
        for name in self._live.keys() - self._copies.keys():
            names.setdefault(key_of(self._live[name]), []).append(name)

        def written(tensor: Tensor) -> None:
            for name in names.pop(key_of(tensor), ()):
                call(name)

        with _BeforeWrites(written):
            yield

    def _copy(self, name: str) -> None:
        self._copies[name] = self._live[name].to(CPU, copy=True)

    def begin(self, step: Callable[[], None]) -> bool:
        """Returns whether the engine's step has written a weight that a patch is meant for."""
        self._disturbed = []
        with self._watching(self._disturbed.append):
            step()
        return bool(self._disturbed)

    @torch.no_grad()
    def write(self) -> None:
        """After the run."""
        for name, copy in self._copies.items():
            self._live[name].copy_(copy)
        for name in self._disturbed:
            self._copy(name)

    def finish(self, step: Callable[[], None]) -> None:
        with self._watching(self._copy):
            step()
        self._live = {}
