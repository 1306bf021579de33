"""What happens to values between source and destination.

A transform here is only a description. `pydist.copy` does the arithmetic: in its native copy
engines for casts and blends between the dtypes that those know, and otherwise in torch.
A sender only casts to the dtype that travels. The transform itself runs where values land.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from pydist.core.dtypes import CASTABLE, CODES
from pydist.core.geometry.views import Ints

_FLOATING = [CODES[name] for name in CASTABLE]


class Transform(ABC):
    """What is done to each value that lands in the destination.

    All that is planned or compiled depends on a transform's type, and never on its fields.
    """

    is_cast: ClassVar[bool] = False
    """Whether the destination ends with the source's values, in its own dtype.

    Only then may a message land straight in the destination, the destination relay its values, and
    the first runs on an accelerator check that the two ends are equal.
    """
    reads_destination: ClassVar[bool] = False
    """Whether the result depends on the destination's old values."""
    spare_values: ClassVar[int] = 0
    """How many temporary values the arithmetic needs for each element."""

    @abstractmethod
    def wire_dtypes(self, src: Ints, dst: Ints) -> Ints:
        """The dtype code in which each transfer travels, given those of its two ends."""

    @abstractmethod
    def changes(self, src: Ints, dst: Ints) -> NDArray[np.bool_]:
        """Which copies between these dtype codes are more than a move of bytes."""


@dataclass(frozen=True)
class Cast(Transform):
    """Values take the destination's dtype, and arrive bit for bit where it is the source's."""

    is_cast: ClassVar[bool] = True

    def wire_dtypes(self, src: Ints, dst: Ints) -> Ints:
        return dst

    def changes(self, src: Ints, dst: Ints) -> NDArray[np.bool_]:
        return np.asarray(src != dst)


@dataclass(frozen=True)
class Blend(Transform):
    """Floating tensors become `weight * source + (1 - weight) * destination`, rounded once."""

    weight: float

    reads_destination: ClassVar[bool] = True
    spare_values: ClassVar[int] = 3

    def wire_dtypes(self, src: Ints, dst: Ints) -> Ints:
        return src

    def changes(self, src: Ints, dst: Ints) -> NDArray[np.bool_]:
        return np.isin(dst, _FLOATING)


CAST = Cast()
