"""Mirrors: host copies of the weights that an engine's kernels repack, as its loader left them.

A patch applies to a weight as it was loaded. So it goes into the mirror, which is then written over
the weight. Which weights need a mirror is learnt by watching what the engine's own code writes
before and after an update.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pydist.copy.memory import CPU
from pydist.integrations.torch.compat import TorchDispatchMode, tree_leaves
from pydist.weights.tracing.ledger import key_of


class _BeforeWrites(TorchDispatchMode):
    """Calls a function with each tensor that an operator is about to write."""

    def __init__(self, on_write: Callable[[Tensor], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_write = on_write

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        written = []
        for position, argument in enumerate(func._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                is_positional = position < len(args)
                written.append(args[position] if is_positional else kwargs.get(argument.name))
        for tensor in tree_leaves(written):
            if isinstance(tensor, Tensor):
                self._on_write(tensor)
        return func(*args, **kwargs)


class Mirrors:
    """One worker's mirrors. An update calls `in_place_of`, `begin`, `write_back` and `finish`."""

    def __init__(self) -> None:
        self._mirrors: dict[str, Tensor] = {}
        self._weights: Mapping[str, Tensor] = {}
        self._disturbed: list[str] = []
        """The weights with no mirror that the engine wrote as this update began."""

    def in_place_of(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Where an update is to write: each weight's mirror if it has one, and else the weight."""
        self._weights = weights
        return {**weights, **self._mirrors}

    @contextmanager
    def _watching(self, on_write: Callable[[str], None]) -> Iterator[None]:
        """`on_write` gets the name of each weight with no mirror, before it is first written."""
        names_by_storage: dict[int, list[str]] = {}
        for name in self._weights.keys() - self._mirrors.keys():
            names_by_storage.setdefault(key_of(self._weights[name]), []).append(name)

        def before_write(tensor: Tensor) -> None:
            for name in names_by_storage.pop(key_of(tensor), ()):
                on_write(name)

        with _BeforeWrites(before_write):
            yield

    def _make_mirror(self, name: str) -> None:
        self._mirrors[name] = self._weights[name].to(CPU, copy=True)

    def begin(self, unpack: Callable[[], None]) -> bool:
        """Run the engine's `unpack`. Returns whether it wrote a weight that a patch is for."""
        self._disturbed = []
        with self._watching(self._disturbed.append):
            unpack()
        return bool(self._disturbed)

    @torch.no_grad()
    def write_back(self) -> None:
        """After the transfer, write each mirror over its weight, and mirror the disturbed ones."""
        for name, mirror in self._mirrors.items():
            self._weights[name].copy_(mirror)
        for name in self._disturbed:
            self._make_mirror(name)

    def finish(self, repack: Callable[[], None]) -> None:
        """Run the engine's `repack`, and mirror each weight before that first writes it."""
        with self._watching(self._make_mirror):
            repack()
        self._weights = {}
