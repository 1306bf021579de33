"""A dispatch mode that follows a checkpoint's elements through a loader, and moves none.

The loader is given meta tensors. An operation that only places elements is entered in the ledger
of the storage that it writes, and is not run. Any other marks its result as changed.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from pydist.core.errors import PydistError, some
from pydist.core.geometry.runs import Run
from pydist.weights.tracing.arrangements import ARRANGEMENTS
from pydist.weights.tracing.ledger import (
    CONSTANT,
    ZERO,
    Ledger,
    Origin,
    Write,
    between,
    changed,
    key_of,
)

aten = torch.ops.aten
META = torch.device("meta")
_ZEROS = {aten.zeros, aten.zeros_like, aten.new_zeros}
_EMPTY = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_FULL = {aten.full, aten.full_like, aten.new_full, aten.ones, aten.ones_like, aten.new_ones}


class NeedsValues(PydistError):
    """The loader cannot go on without the values of these tensors."""

    def __init__(self, message: str, names: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.names = set(names)


def on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


@cache
def _nature(func: Any) -> str:
    if func._can_decompose():
        return "composite"
    is_view = func.is_view or func is aten._unsafe_view.default
    return "view" if is_view or torch.Tag.inplace_view in func.tags else "plain"


class Tracer(TorchDispatchMode):
    def __init__(self, weights: Iterable[Tensor] = ()) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ledgers = {key_of(weight): Ledger(weight.detach()) for weight in weights}
        self.strangers: list[Ledger] = []
        """Real tensors that the loader wrote, which are neither weights nor of its own making."""
        self.made: dict[int, Tensor] = {}
        """The real tensors of its own making."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Spares a wrapper around every operation, and the seconds that importing dynamo takes."""
        return False

    def source(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=META)
        ledger = self.ledgers[key_of(tensor)] = Ledger(tensor)
        if numel := tensor.numel():
            ledger.add([Write(Origin((name,)), Run(0, 0, ((numel, 1, 1),) * (numel > 1)))])
        return tensor

    def read(self, src: Tensor, dst: Tensor | None = None) -> list[Write]:
        """What `dst.copy_(src)` would put in `dst`, which by default is row-major."""
        dst = torch.empty(src.shape, dtype=src.dtype, device=META) if dst is None else dst
        view = between(src if src.shape == dst.shape else src.expand(dst.shape), dst)
        if not dst.numel():
            return []
        ledger = self.ledgers.get(key_of(src)) or Ledger(src)
        if src.dtype != ledger.owner.dtype:
            return [Write(changed(ledger.entries, "a view as another dtype"), view)]
        if src.is_neg() or src.is_conj():
            return [Write(changed(ledger.read(view), "a negating view"), view)]
        if src.dtype == dst.dtype:
            return ledger.read(view)
        return [
            Write(origin._replace(casts=origin.casts | {dst.dtype}), run)
            for origin, run in ledger.read(view)
        ]

    def _write(self, dst: Tensor, entries: list[Write], *, is_new: bool = False) -> None:
        if (ledger := self.ledgers.get(key := key_of(dst))) is None:
            ledger = self.ledgers[key] = Ledger(dst.detach())
            if not dst.is_meta and key not in self.made:
                self.strangers.append(ledger)
        if not dst.numel():
            return
        place = between(dst, dst)
        if dst.dtype != ledger.owner.dtype or not place.reads_once:
            names = {*ledger.names, *(name for entry in entries for name in entry.origin.names)}
            how = "a view as another dtype" if place.reads_once else "an overlapping view"
            raise NeedsValues(f"the loader writes {some(sorted(names))} through {how}", names)
        if not is_new:
            ledger.clear(place)
        ledger.add(entries)

    def _fill(self, dst: Tensor, origin: Origin) -> None:
        self._write(dst, [Write(origin, between(dst, dst))])

    def _place(self, dst: Tensor, src: Tensor) -> None:
        """Into a part of a new tensor that nothing has written."""
        self._write(dst, self.read(src, dst), is_new=True)

    def _is_unreal(self, tensor: Tensor) -> bool:
        """Whether its values are absent, or are not those that a real load would see by now."""
        ledger = self.ledgers.get(key_of(tensor))
        return tensor.is_meta or bool(ledger and ledger.entries)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, nature = kwargs or {}, _nature(func)
        if nature == "view":
            return func(*args, **kwargs)
        if nature == "composite":  # These arrive whole in inference mode.
            with self:
                return func.decompose(*args, **kwargs)
        if func is aten.copy_.default and key_of(args[0]) in self.ledgers:
            self._write(args[0], self.read(args[1], args[0]))
            return args[0]
        arguments = func._schema.arguments
        given = {argument.name: v for argument, v in zip(arguments, args, strict=False)} | kwargs
        written = _tensors(
            [given.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write]
        )
        inputs = _tensors([value for name, value in given.items() if name != "out"])
        if any(map(self._is_unreal, inputs)) or any(key_of(t) in self.ledgers for t in written):
            return self._follow(func, args, kwargs, given, inputs, written)
        return self._run(func, args, kwargs, given)

    def _run(self, func: Any, args: Sequence[Any], kwargs: Any, given: dict[str, Any]) -> Any:
        """The loader's own arithmetic, such as a look into its map of experts, runs for real."""
        op = func.overloadpacket
        if kwargs.get("device") == META and op not in (*_ZEROS, *_EMPTY, *_FULL):
            # An index that follows a checkpoint's tensor to its device must keep its values.
            kwargs = kwargs | {"device": torch.device("cpu")}
        out = func(*args, **kwargs)
        for tensor in _tensors(out):
            if tensor.is_meta:
                self._fill(tensor, _made_by(op, given) or CONSTANT)
            elif not func._schema.is_mutable:
                self.made[key_of(tensor)] = tensor
        return out

    def _follow(
        self,
        func: Any,
        args: Sequence[Any],
        kwargs: Any,
        given: dict[str, Any],
        inputs: list[Tensor],
        written: list[Tensor],
    ) -> Any:
        op = func.overloadpacket
        if op in (aten.copy_, aten.fill_, aten.zero_):
            value = given.get("src", given.get("value", 0))
            if isinstance(value, Tensor):
                self._write(args[0], self.read(value, args[0]))
            else:
                self._fill(args[0], CONSTANT if value else ZERO)
            return args[0]

        def origin() -> Origin:
            return changed([entry for t in inputs for entry in self.read(t)], op.__name__)

        try:
            args, kwargs = tree_map_only(Tensor, on_meta, (args, kwargs))
            moved = {"device": META, "pin_memory": False} if "device" in kwargs else {}
            out = func(*args, **kwargs | moved)
        except RuntimeError as error:
            names, reason = origin().names, str(error).partition("\n")[0]
            raise NeedsValues(
                f"the loader applies {op.__name__} to {some(names) or 'a tensor on meta'}, "
                f"which cannot be done without its values ({reason})",
                names,
            ) from (None if torch.Tag.data_dependent_output in func.tags else error)
        arrange = None if written else ARRANGEMENTS.get(op)
        if made := _made_by(op, given):
            self._fill(out, made)
        elif arrange and (moves := arrange(out, given, self._is_unreal)) is not None:
            for dst, src in moves:
                self._place(dst, src)
        else:
            result = origin()
            for tensor in written or _tensors(out):
                self._fill(tensor, result)
        return written[0] if written and isinstance(out, Tensor) else out


def _made_by(op: Any, given: dict[str, Any]) -> Origin | None:
    """The contents of a new tensor that owes nothing to the values of another."""
    if op in _FULL:
        return CONSTANT if given.get("fill_value", 1) else ZERO
    return ZERO if op in _ZEROS or op in _EMPTY else None
