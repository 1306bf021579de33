"""A dispatch mode that follows a checkpoint's elements through a loader, and moves none.

The loader is given meta tensors. An operation that only places elements is entered in the ledger
of the storage that it writes, and is not run. Any other marks its result with a fault.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from pydist.core.errors import PydistError, abbreviate
from pydist.core.geometry.strided_copy import StridedCopy
from pydist.integrations.torch.compat import TorchDispatchMode, tree_leaves, tree_map_only
from pydist.weights.tracing.arrangements import ARRANGEMENTS
from pydist.weights.tracing.ledger import (
    CONSTANT,
    ZERO,
    Ledger,
    LedgerEntry,
    ValueOrigin,
    computed_from,
    copy_between,
    footprint,
    key_of,
)

aten = torch.ops.aten
META = torch.device("meta")

_ZEROS = {aten.zeros, aten.zeros_like, aten.new_zeros}
_EMPTY = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_FULL = {aten.full, aten.full_like, aten.new_full, aten.ones, aten.ones_like, aten.new_ones}
_FACTORIES = _ZEROS | _EMPTY | _FULL
"""The operations whose result owes nothing to the values of any tensor."""
_OVERWRITES = (aten.copy_, aten.fill_, aten.zero_)


class NeedsValues(PydistError):
    """The loader cannot go on without the values of some of the checkpoint's tensors.

    Attributes:
        names: Those tensors, as far as they are known.
    """

    def __init__(self, message: str, names: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.names = set(names)


class _OpCall(NamedTuple):
    """One call of an operation, as the dispatcher gave it and as its schema describes it."""

    func: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    arguments: dict[str, Any]
    """Both `args` and `kwargs`, by name."""
    inputs: list[Tensor]
    """Every tensor among the arguments but `out`."""
    written: list[Tensor]
    """The arguments that the operation writes in place."""


def _describe_call(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> _OpCall:
    parameters = func._schema.arguments
    positional = zip(parameters, args, strict=False)
    arguments = {parameter.name: value for parameter, value in positional} | kwargs
    inputs = [value for name, value in arguments.items() if name != "out"]
    written = [
        arguments.get(parameter.name)
        for parameter in parameters
        if parameter.alias_info and parameter.alias_info.is_write
    ]
    return _OpCall(func, args, kwargs, arguments, _tensors_in(inputs), _tensors_in(written))


def _tensors_in(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


@cache
def _kind_of(func: Any) -> Literal["composite", "view", "plain"]:
    """Whether torch defines an operation by others, or it only makes a view, or neither."""
    if func._can_decompose():
        return "composite"
    is_view = func.is_view or func is aten._unsafe_view.default
    return "view" if is_view or torch.Tag.inplace_view in func.tags else "plain"


def _origin_of_new(call: _OpCall) -> ValueOrigin | None:
    """The contents of a factory's result, or None if the operation is no factory."""
    operation = call.func.overloadpacket
    if operation in _FULL:
        return CONSTANT if call.arguments.get("fill_value", 1) else ZERO
    return ZERO if operation in _FACTORIES else None


class Tracer(TorchDispatchMode):
    """Keeps a ledger for each storage that a loader writes, in place of writing it.

    Args:
        weights: The real tensors that the loader is meant to fill. They are never written.

    Attributes:
        ledgers: By the `key_of` a storage.
        made: The real tensors that the loader has made itself, by their keys.
        strangers: The ledgers of real tensors that it wrote, and that are neither weights nor made.
    """

    def __init__(self, weights: Iterable[Tensor] = ()) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ledgers = {key_of(weight): Ledger(weight.detach()) for weight in weights}
        self.made: dict[int, Tensor] = {}
        self.strangers: list[Ledger] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Spares a wrapper around every operation, and the seconds that importing dynamo takes."""
        return False

    def source(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A meta tensor that stands for one of the checkpoint's, to be given to the loader."""
        tensor = torch.empty(shape, dtype=dtype, device=META)
        ledger = Ledger(tensor)
        self.ledgers[key_of(tensor)] = ledger
        numel = tensor.numel()
        if numel:
            dims = ((numel, 1, 1),) if numel > 1 else ()
            ledger.add([LedgerEntry(ValueOrigin((name,)), StridedCopy(0, 0, dims))])
        return tensor

    def read(self, src: Tensor, dst: Tensor | None = None) -> list[LedgerEntry]:
        """What `dst.copy_(src)` would put in `dst`, which by default is a new row-major tensor."""
        if dst is None:
            dst = torch.empty(src.shape, dtype=src.dtype, device=META)
        view = copy_between(src if src.shape == dst.shape else src.expand(dst.shape), dst)
        if not dst.numel():
            return []

        ledger = self.ledgers.get(key_of(src)) or Ledger(src)
        if src.dtype != ledger.owner.dtype:
            return [LedgerEntry(computed_from(ledger.entries, "a view as another dtype"), view)]
        entries = ledger.read(view)
        if src.is_neg() or src.is_conj():
            return [LedgerEntry(computed_from(entries, "a negating view"), view)]
        if src.dtype == dst.dtype:
            return entries
        return [
            LedgerEntry(origin._replace(casts=origin.casts | {dst.dtype}), copy)
            for origin, copy in entries
        ]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        kind = _kind_of(func)
        if kind == "view":
            return func(*args, **kwargs)
        if kind == "composite":  # These arrive whole in inference mode.
            with self:
                return func.decompose(*args, **kwargs)
        # Most of what a loader does is this, so it is spared the reading of a schema.
        if func is aten.copy_.default and key_of(args[0]) in self.ledgers:
            self._write(args[0], self.read(args[1], args[0]))
            return args[0]

        call = _describe_call(func, args, kwargs)
        if any(map(self._is_unreal, call.inputs)):
            return self._follow(call)
        if any(key_of(tensor) in self.ledgers for tensor in call.written):
            return self._follow(call)
        return self._run(call)

    def _is_unreal(self, tensor: Tensor) -> bool:
        """Whether a tensor's values are absent, or not those that a real load would see by now."""
        ledger = self.ledgers.get(key_of(tensor))
        return tensor.is_meta or bool(ledger and ledger.entries)

    def _run(self, call: _OpCall) -> Any:
        """Really run the loader's own arithmetic, such as a look into its map of experts."""
        kwargs = call.kwargs
        if kwargs.get("device") == META and call.func.overloadpacket not in _FACTORIES:
            # An index that follows a checkpoint's tensor to its device must keep its values.
            kwargs = kwargs | {"device": torch.device("cpu")}
        out = call.func(*call.args, **kwargs)
        for tensor in _tensors_in(out):
            if tensor.is_meta:
                self._fill(tensor, _origin_of_new(call) or CONSTANT)
            elif not call.func._schema.is_mutable:
                self.made[key_of(tensor)] = tensor
        return out

    def _follow(self, call: _OpCall) -> Any:
        """Enter an operation that touches traced tensors in the ledgers, and do not run it."""
        operation = call.func.overloadpacket
        if operation in _OVERWRITES:
            return self._follow_overwrite(call)

        out = self._result_on_meta(call)
        arrange = None if call.written else ARRANGEMENTS.get(operation)
        if origin := _origin_of_new(call):
            self._fill(out, origin)
        elif arrange and (moves := arrange(out, call.arguments, self._is_unreal)) is not None:
            for dst, src in moves:
                self._write(dst, self.read(src, dst), is_new=True)
        else:
            origin = self._origin_of_computed(call)
            for tensor in call.written or _tensors_in(out):
                self._fill(tensor, origin)
        # An operation in place must return its own argument, and not the stand-in on meta.
        return call.written[0] if call.written and isinstance(out, Tensor) else out

    def _follow_overwrite(self, call: _OpCall) -> Tensor:
        """Follow `copy_`, `fill_` or `zero_`."""
        dst: Tensor = call.args[0]
        value = call.arguments.get("src", call.arguments.get("value", 0))
        if isinstance(value, Tensor):
            self._write(dst, self.read(value, dst))
        else:
            self._fill(dst, CONSTANT if value else ZERO)
        return dst

    def _result_on_meta(self, call: _OpCall) -> Any:
        """Run an operation on meta stand-ins for its arguments, to learn its result's shape."""
        try:
            args, kwargs = tree_map_only(Tensor, _on_meta, (call.args, call.kwargs))
            if "device" in kwargs:
                kwargs = kwargs | {"device": META, "pin_memory": False}
            return call.func(*args, **kwargs)
        except RuntimeError as error:
            names = self._origin_of_computed(call).names
            reason = str(error).partition("\n")[0]
            # Only an error with no cause tells `trace` that values would surely mend it.
            surely_needs_values = torch.Tag.data_dependent_output in call.func.tags
            raise NeedsValues(
                f"the loader applies {call.func.overloadpacket.__name__} to "
                f"{abbreviate(names) or 'a tensor on meta'}, "
                f"which cannot be done without its values ({reason})",
                names,
            ) from (None if surely_needs_values else error)

    def _origin_of_computed(self, call: _OpCall) -> ValueOrigin:
        """The origin of the result of an operation that does more than place elements."""
        entries = [entry for tensor in call.inputs for entry in self.read(tensor)]
        return computed_from(entries, call.func.overloadpacket.__name__)

    def _fill(self, dst: Tensor, origin: ValueOrigin) -> None:
        self._write(dst, [LedgerEntry(origin, footprint(dst))])

    def _write(self, dst: Tensor, entries: list[LedgerEntry], *, is_new: bool = False) -> None:
        """Record that `entries` cover `dst`. `is_new` promises that nothing has written there."""
        key = key_of(dst)
        ledger = self.ledgers.get(key)
        if ledger is None:
            ledger = Ledger(dst.detach())
            self.ledgers[key] = ledger
            if not dst.is_meta and key not in self.made:
                self.strangers.append(ledger)
        if not dst.numel():
            return

        elements = footprint(dst)
        if dst.dtype != ledger.owner.dtype or not elements.reads_once:
            names = ledger.names.union(*(entry.origin.names for entry in entries))
            how = "a view as another dtype" if elements.reads_once else "an overlapping view"
            raise NeedsValues(f"the loader writes {abbreviate(sorted(names))} through {how}", names)
        if not is_new:
            ledger.clear(elements)
        ledger.add(entries)
