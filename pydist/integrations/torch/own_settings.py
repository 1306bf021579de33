"""torch's default dtype and random generator, for one thread.

torch keeps both for the whole process. To set one and put it back would give the user's other
threads, meanwhile, tensors of another dtype or numbers that they have drawn before. torch's modes
belong to a thread, so these stand in for the settings while pydist runs another library's code.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pydist._patching import replaced_in_this_thread
from pydist.integrations.torch.compat import TorchDispatchMode, tree_leaves

_CASTS_BY_NAME = (Tensor.float, Tensor.double, Tensor.half, Tensor.bfloat16, Tensor.type)
"""Methods whose result has the dtype that the caller asked for, with no dtype as an argument."""


def _takes_generator(packet: Any) -> bool:
    """Whether any overload of an operation has an argument called `generator`."""
    for overload in packet.overloads():
        arguments = getattr(packet, overload)._schema.arguments
        if any(argument.name == "generator" for argument in arguments):
            return True
    return False


class OwnGenerator(TorchDispatchMode):
    """A mode in which random operations on the CPU draw from a generator of their own.

    They draw what they would after `torch.manual_seed(seed)`, and torch's generator does not move.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._generator = torch.Generator("cpu").manual_seed(seed)

    def __torch_dispatch__(
        self,
        func: Any,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if not is_random or kwargs.get("generator"):
            return func(*args, **kwargs)
        devices = [argument.device for argument in args if isinstance(argument, Tensor)]
        device = kwargs.get("device") or next(iter(devices), torch.device("cpu"))
        if device.type != "cpu" or not _takes_generator(func.overloadpacket):
            return func(*args, **kwargs)
        # Some operations take a generator only in another overload, which the packet finds.
        return func.overloadpacket(*args, **{**kwargs, "generator": self._generator})


def _decides_dtype(argument: object) -> bool:
    """Whether an argument gives the result its dtype, so that the default does not matter."""
    if isinstance(argument, Tensor):
        return argument.is_floating_point() or argument.is_complex()
    return isinstance(argument, torch.dtype | np.ndarray | np.generic)


class _OwnDefaultDtype(TorchFunctionMode):
    """Casts each result whose dtype came from the process's default, and from no argument."""

    def __init__(self) -> None:
        super().__init__()
        self._process_dtype: Callable[[], torch.dtype] = torch._C.get_default_dtype
        self._dtype = self._process_dtype()

    def get(self) -> torch.dtype:
        return self._dtype

    def set(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def __torch_function__(
        self,
        func: Any,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **kwargs or {})
        if not isinstance(result, Tensor) or result.dtype != self._process_dtype():
            return result
        if func in _CASTS_BY_NAME or any(map(_decides_dtype, tree_leaves((args, kwargs)))):
            return result
        return result.to(self._dtype)


@contextmanager
def own_default_dtype() -> Iterator[None]:
    """Make `torch.set_default_dtype` hold for this thread only.

    The setting does not reach the old constructor `torch.Tensor(size)`, which no mode sees.
    """
    mode = _OwnDefaultDtype()
    with (
        replaced_in_this_thread(torch, "set_default_dtype", mode.set),
        replaced_in_this_thread(torch, "get_default_dtype", mode.get),
        mode,
    ):
        yield
