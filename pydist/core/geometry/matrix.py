"""A table of integers as a field of a frozen value, for data too large for an object a row."""

from typing import Annotated, Any, TypeAlias

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from pydist.core.errors import PydistError
from pydist.core.geometry.views import Ints
from pydist.core.limits import MAX_NUMEL


class FrozenMatrix:
    """Compared and hashed by its numbers."""

    def __init__(self, rows: Any) -> None:
        array = np.array(rows.rows if isinstance(rows, FrozenMatrix) else rows)
        if not len(np.atleast_1d(array)):
            array = np.empty((0, 0), np.int64)
        is_table = array.ndim == 2 and array.dtype == np.int64
        if not is_table or ((array < -1) | (array > MAX_NUMEL)).any():
            raise PydistError("must be rows of equal length, of whole numbers from -1 to 2^48")
        array.flags.writeable = False
        self.rows: Ints = array

    def of_width(self, width: int) -> Ints:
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


Matrix: TypeAlias = Annotated[
    FrozenMatrix, PlainValidator(FrozenMatrix), PlainSerializer(lambda value: value.rows.tolist())
]
