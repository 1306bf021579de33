"""`Frozen`, the base class of every description in core, and the types of its fields.

pydantic's `frozen=True` stops only the assignment of a field. The field types here also turn the
caller's dicts, lists and arrays into ones that cannot change. So a description is frozen all the
way down, and can be hashed, cached and shared.
"""

import math
import operator
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, Sequence, ValuesView
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeAlias, TypeVar, dataclass_transform

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    WrapSerializer,
)

from pydist.core.errors import PydistError
from pydist.core.limits import MAX_DIMS, MAX_NUMEL, MAX_RANKS

V = TypeVar("V")

if TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass

    @dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(Field,))
    class _Freezing(ModelMetaclass):
        """Tells type checkers that fields are frozen. They do not read `model_config`."""

else:
    _Freezing = type(BaseModel)


class Frozen(BaseModel, metaclass=_Freezing):
    """An immutable model. Only its fields count: cached properties are never copied or compared."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        hide_input_in_errors=True,
        serialize_by_alias=True,
        defer_build=True,  # Build a validator on first use, and not at import.
    )

    def _arguments(self) -> dict[str, Any]:
        """The keyword arguments with which the constructor makes an equal value."""
        fields = type(self).model_fields
        return {field.alias or name: getattr(self, name) for name, field in fields.items()}

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """A copy with some fields replaced, validated like a new object."""
        return self.model_validate({**self._arguments(), **(update or {})})

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return False
        return other is self or self._arguments() == other._arguments()

    def __hash__(self) -> int:
        return hash(tuple(self._arguments().values()))

    def __deepcopy__(self, memo: object = None) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the fields, and validate them again when the pickle is opened."""
        return type(self).model_validate, (self._arguments(),)


def arguments_of(value: Frozen) -> dict[str, Any]:
    """The keyword arguments with which the constructor makes a value equal to `value`."""
    return value._arguments()


class FrozenMap(Mapping[str, V]):
    """A mapping that cannot change, and unlike `MappingProxyType` can be hashed and pickled."""

    def __init__(self, items: Mapping[str, V]) -> None:
        self._items = dict(items.items())

    def __getitem__(self, key: str) -> V:
        return self._items[key]

    def __contains__(self, key: object) -> bool:
        return key in self._items

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    # The dict's own views are read-only too, and far faster than those that `Mapping` would make.

    def keys(self) -> KeysView[str]:
        return self._items.keys()

    def values(self) -> ValuesView[V]:
        return self._items.values()

    def items(self) -> ItemsView[str, V]:
        return self._items.items()

    def __eq__(self, other: object) -> bool:
        """Two FrozenMaps must also agree in order, as the order numbers a model's tensors."""
        if isinstance(other, FrozenMap):
            return self._items == other._items and list(self._items) == list(other._items)
        return self._items == other

    def __hash__(self) -> int:
        return hash(tuple(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


EMPTY: Mapping[str, Any] = FrozenMap({})


class FrozenMatrix:
    """A read-only table of integers, which is compared and hashed by its numbers.

    It holds data that is too large for an object per row, such as the pieces of a traced layout.
    """

    def __init__(self, rows: Any) -> None:
        array = np.array(rows.rows if isinstance(rows, FrozenMatrix) else rows)
        if not len(np.atleast_1d(array)):
            # numpy makes an empty list a vector of floats.
            array = np.empty((0, 0), np.int64)
        is_table = array.ndim == 2 and array.dtype == np.int64
        if not is_table or ((array < -1) | (array > MAX_NUMEL)).any():
            raise PydistError("must be rows of equal length, of whole numbers from -1 to 2^48")
        array.flags.writeable = False
        self.rows: NDArray[np.int64] = array

    def of_width(self, width: int) -> NDArray[np.int64]:
        """The rows, checked to have `width` columns. An empty table takes any width."""
        if len(self.rows) and self.rows.shape[1] != width:
            raise PydistError(f"each piece needs {width} numbers, not {self.rows.shape[1]}")
        return self.rows.reshape(-1, width)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FrozenMatrix) and np.array_equal(self.rows, other.rows)

    def __hash__(self) -> int:
        return hash(self.rows.tobytes())

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenMatrix, (self.rows,)

    def __repr__(self) -> str:
        return f"<{len(self.rows)} rows>"


def as_int(value: Any, what: str = "the value", *, least: int | None = None) -> int:
    """`value` as an int. numpy's integers pass; bools, floats and strings do not.

    `what` names the value in the error, and `least` is the smallest that is accepted.
    """
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or (least is not None and number < least):
        bound = "" if least is None else f" of at least {least}"
        raise PydistError(f"{what} must be a whole number{bound}, not {value!r}")
    return number


def at_most(values: Iterable[V], limit: int, what: str) -> tuple[V, ...]:
    """`values` as a tuple, unless there are over `limit` of them.

    It reads no further than the limit, since `values` may be a range that no memory could hold.
    """
    taken = tuple(islice(values, limit + 1))
    if len(taken) > limit:
        raise PydistError(f"there are over {limit} {what}, which is the limit")
    return taken


def _is_plainly_a_shape(sizes: Sequence[object]) -> bool:
    """A quick test that passes the usual shape. A model may have a million of them."""
    numel = 1
    for size in sizes[:MAX_DIMS]:
        if type(size) is not int or size < 1:
            return False
        numel *= size
    return len(sizes) <= MAX_DIMS and numel <= MAX_NUMEL


def as_shape(value: Any, what: str = "a shape") -> tuple[int, ...]:
    """`value` as a tuple of sizes within the limits. `what` names it in the error."""
    if type(value) in (tuple, list) and _is_plainly_a_shape(value):
        return tuple(value)
    if isinstance(value, str) or not isinstance(value, Sequence):
        raise PydistError(f"{what} must be a sequence of sizes, not {value!r}")
    sizes = islice(value, MAX_DIMS + 1)
    shape = tuple(as_int(size, f"each size in {what}", least=0) for size in sizes)
    # A zero counts as one: an empty tensor's strides must stay within the limit too.
    if len(shape) > MAX_DIMS or math.prod(size or 1 for size in shape) > MAX_NUMEL:
        raise PydistError(f"{what}, {shape}, is over the limit of {MAX_DIMS} dims or 2^48 elements")
    return shape


def _expand_range(items: object) -> object:
    return at_most(items, MAX_RANKS, "items") if isinstance(items, range) else items


def _check_rank_limit(ranks: object) -> object:
    """Stop at the first rank past the limit. pydantic would describe each of a million such."""
    if isinstance(ranks, list | tuple | range):
        for rank in ranks[:MAX_RANKS]:
            if isinstance(rank, int) and rank >= MAX_RANKS:
                raise PydistError(f"rank {rank} is past the limit of {MAX_RANKS} ranks")
    return ranks


# The field types. A lambda hides a function's further parameters, which pydantic would try to fill.
Whole: TypeAlias = Annotated[int, BeforeValidator(lambda value: as_int(value))]
"""An integer, and not a bool, a float or a string that pydantic would convert to one."""
Count: TypeAlias = Annotated[Whole, Field(ge=0, le=MAX_NUMEL)]
Size: TypeAlias = Annotated[Whole, Field(ge=1, le=MAX_NUMEL)]
Rank: TypeAlias = Annotated[Whole, Field(ge=0, lt=MAX_RANKS)]
Degree: TypeAlias = Annotated[Whole, Field(ge=1, le=MAX_RANKS)]
"""A number of ranks, such as the degree of tensor parallelism."""
Shape: TypeAlias = Annotated[tuple[int, ...], BeforeValidator(lambda value: as_shape(value))]

Map: TypeAlias = Annotated[
    Mapping[str, V],
    BeforeValidator(lambda value: {} if value is None else value),
    AfterValidator(lambda value: FrozenMap(value)),
    WrapSerializer(lambda value, serialize: serialize(dict(value))),
]
"""Accepts any mapping, or None for an empty one, and holds a `FrozenMap`."""

Row: TypeAlias = Annotated[
    Sequence[V],
    BeforeValidator(_expand_range),
    AfterValidator(lambda value: tuple(value)),
]
"""Accepts any sequence, and holds a tuple."""

Ranks: TypeAlias = Annotated[Row[Rank], BeforeValidator(_check_rank_limit)]

Matrix: TypeAlias = Annotated[
    FrozenMatrix, PlainValidator(FrozenMatrix), PlainSerializer(lambda value: value.rows.tolist())
]
"""Accepts rows of integers, and holds a `FrozenMatrix`."""
