"""A layout written out piece by piece, for engines and schemes that pydist has never heard of."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property, partial

import numpy as np
from pydantic import Field

from pydist.core.errors import PydistError, some
from pydist.core.geometry.pieces import PADDING, Pieces
from pydist.core.geometry.views import row_major, widen
from pydist.core.geometry.windows import tidy
from pydist.core.layouts.groups import Local, RankGroup
from pydist.core.layouts.layout import Layout
from pydist.core.layouts.piece import Piece
from pydist.core.layouts.records import stored_as
from pydist.core.limits import MAX_NUMEL
from pydist.core.models.spec import catalog_of
from pydist.core.schema import Key, pairs
from pydist.core.values import EMPTY, Map


def _strides(piece: Piece) -> tuple[int, ...]:
    return row_major(piece.shape) if piece.strides is None else piece.strides


def _end(piece: Piece) -> int:
    """One past the last element of the local tensor that the piece touches."""
    if 0 in piece.shape:
        return 0
    reach = zip(piece.shape, _strides(piece), strict=True)
    return piece.offset + 1 + sum((size - 1) * stride for size, stride in reach)


@stored_as("pieces", {"holdings": Key("holdings"), "alias_of": pairs("alias_of")})
class ExplicitLayout(Layout):
    holdings: tuple[tuple[Piece, ...], ...] = Field(repr=False)
    alias_of: Map[str] = EMPTY

    @property
    def _size(self) -> int:
        return len(self.holdings)

    @cached_property
    def _aliases(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for alias, name in self.alias_of.items():
            found.setdefault(name, []).append(alias)
        return found

    def _validate(self) -> None:
        for rank, held in zip(self.ranks, self.holdings, strict=True):
            for piece in held:
                if fault := self._fault(piece):
                    raise PydistError(f"rank {rank}'s piece {tuple(piece[:4])} {fault}")
        names = {local.name for group in self._index.groups for local in group.locals()}
        if unknown := set(self.alias_of.values()) - names:
            raise PydistError(f"aliases point to {some(sorted(unknown))}, which no rank has")

    def _fault(self, piece: Piece) -> str | None:
        if not len(piece.start) == len(piece.shape) == len(_strides(piece)):
            return "needs a start, a size and a stride for each dim"
        if piece.tensor is None:
            ndim = catalog_of(self.model).ndim
            return f"is padding with over {ndim} dims" if len(piece.shape) > ndim else None
        if piece.tensor not in catalog_of(self.model).ids:
            return "names no tensor of the model"
        whole = self.model.shapes[self.model.tied.get(piece.tensor, piece.tensor)]
        box = zip(piece.start, piece.shape, whole, strict=True)
        if len(whole) != len(piece.shape) or any(at + size > limit for at, size, limit in box):
            return f"lies outside the tensor's shape {whole}"
        return None

    def _make_groups(self) -> Iterable[RankGroup]:
        alike: dict[tuple[Piece, ...], list[int]] = {}
        for position, held in enumerate(self.holdings):
            alike.setdefault(held, []).append(position)
        for held, members in alike.items():
            by_local: dict[str, list[Piece]] = {}
            for piece in held:
                by_local.setdefault(piece.local, []).append(piece)
            lists = list(by_local.values())
            yield RankGroup(members, partial(self._pieces, lists), partial(self._locals, lists))

    def _id(self, piece: Piece) -> int:
        return PADDING if piece.tensor is None else catalog_of(self.model).ids[piece.tensor]

    def _pieces(self, by_local: Sequence[Sequence[Piece]]) -> Pieces:
        ndim = catalog_of(self.model).ndim
        rows = [
            (
                self._id(piece),
                local,
                piece.offset,
                *widen(piece.start, ndim, 0),
                *widen(piece.shape, ndim, 1),
                *widen(_strides(piece), ndim, 0),
            )
            for local, pieces in enumerate(by_local)
            for piece in pieces
            if 0 not in piece.shape
        ]
        return Pieces(np.array(rows, np.int64).reshape(-1, 3 + 3 * ndim))

    def _locals(self, by_local: Sequence[Sequence[Piece]]) -> list[Local]:
        return [self._local(pieces) for pieces in by_local]

    def _local(self, pieces: Sequence[Piece]) -> Local:
        first, end = pieces[0], max(map(_end, pieces))
        stated = {piece.local_shape for piece in pieces if piece.local_shape is not None}
        if len(stated) > 1:
            raise PydistError(f"pieces give {first.local} several shapes: {some(sorted(stated))}")
        lone = len(pieces) == 1 and first.offset == 0
        shape = (
            stated.pop() if stated else first.shape if lone and first.strides is None else (end,)
        )
        if end > min(math.prod(shape), MAX_NUMEL):
            raise PydistError(f"a piece reaches element {end - 1} of {first.local}, past its end")
        window = None
        if lone and (shape, _strides(first)) == (first.shape, row_major(shape)):
            window = tuple(tidy([(at, at + n)]) for at, n in zip(first.start, shape, strict=True))
        aliases = tuple(self._aliases.get(first.local, ()))
        return Local(first.local, shape, max(map(self._id, pieces)), window, aliases)
