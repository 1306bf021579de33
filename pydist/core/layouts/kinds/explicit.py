"""A layout written out piece by piece, for engines and schemes that pydist has never heard of."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property, partial

import numpy as np
from pydantic import Field

from pydist.core.errors import PydistError, abbreviate
from pydist.core.geometry.pieces import PADDING, Pieces
from pydist.core.geometry.views import row_major, widen
from pydist.core.geometry.windows import merge_ranges
from pydist.core.layouts.groups import LocalTensor, RankGroup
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
    dims = zip(piece.shape, _strides(piece), strict=True)
    return piece.offset + 1 + sum((size - 1) * stride for size, stride in dims)


@stored_as("pieces", {"holdings": Key("holdings"), "alias_of": pairs("alias_of")})
class ExplicitLayout(Layout):
    """What `Layout.from_pieces` returns."""

    holdings: tuple[tuple[Piece, ...], ...] = Field(repr=False)
    """Each rank's pieces."""
    alias_of: Map[str] = EMPTY
    """Second names for local tensors, each with the name that it stands for."""

    @property
    def _size(self) -> int:
        return len(self.holdings)

    @cached_property
    def _aliases(self) -> dict[str, list[str]]:
        """The second names of each local tensor that has any."""
        aliases: dict[str, list[str]] = {}
        for alias, name in self.alias_of.items():
            aliases.setdefault(name, []).append(alias)
        return aliases

    def _validate(self) -> None:
        for rank, pieces in zip(self.ranks, self.holdings, strict=True):
            for piece in pieces:
                fault = self._fault(piece)
                if fault:
                    summary = piece.tensor, piece.start, piece.shape, piece.local
                    raise PydistError(f"rank {rank}'s piece {summary} {fault}")
        names = {local.name for group in self._index.groups for local in group.locals()}
        unknown = set(self.alias_of.values()) - names
        if unknown:
            raise PydistError(f"aliases point to {abbreviate(sorted(unknown))}, which no rank has")

    def _fault(self, piece: Piece) -> str | None:
        """Why a piece is no box of the model, as the end of a sentence, or None if it is one."""
        if not len(piece.start) == len(piece.shape) == len(_strides(piece)):
            return "needs a start, a size and a stride for each dim"
        if piece.tensor is None:
            ndim = catalog_of(self.model).ndim
            return f"is padding with over {ndim} dims" if len(piece.shape) > ndim else None
        if piece.tensor not in catalog_of(self.model).ids:
            return "names no tensor of the model"
        whole = self.model.shapes[self.model.tied.get(piece.tensor, piece.tensor)]
        dims = zip(piece.start, piece.shape, whole, strict=True)
        if len(whole) != len(piece.shape) or any(low + size > end for low, size, end in dims):
            return f"lies outside the tensor's shape {whole}"
        return None

    def _make_groups(self) -> Iterable[RankGroup]:
        members_by_pieces: dict[tuple[Piece, ...], list[int]] = {}
        for position, pieces in enumerate(self.holdings):
            members_by_pieces.setdefault(pieces, []).append(position)
        for pieces, members in members_by_pieces.items():
            by_name: dict[str, list[Piece]] = {}
            for piece in pieces:
                by_name.setdefault(piece.local, []).append(piece)
            by_local = list(by_name.values())
            make_pieces = partial(self._pieces, by_local)
            yield RankGroup(members, make_pieces, partial(self._locals, by_local))

    def _tensor_number(self, piece: Piece) -> int:
        return PADDING if piece.tensor is None else catalog_of(self.model).ids[piece.tensor]

    def _pieces(self, by_local: Sequence[Sequence[Piece]]) -> Pieces:
        """The pieces of each local tensor in turn, as one array. Empty ones are left out."""
        ndim = catalog_of(self.model).ndim
        rows = []
        for local, pieces in enumerate(by_local):
            for piece in pieces:
                if 0 in piece.shape:
                    continue
                tensor = self._tensor_number(piece)
                start = widen(piece.start, ndim, 0)
                shape = widen(piece.shape, ndim, 1)
                strides = widen(_strides(piece), ndim, 0)
                rows.append((tensor, local, piece.offset, *start, *shape, *strides))
        return Pieces(np.array(rows, np.int64).reshape(-1, 3 + 3 * ndim))

    def _locals(self, by_local: Sequence[Sequence[Piece]]) -> list[LocalTensor]:
        return [self._local(pieces) for pieces in by_local]

    def _local(self, pieces: Sequence[Piece]) -> LocalTensor:
        """The local tensor that some pieces lie in. `Piece.local_shape` has the rule for shapes."""
        first = pieces[0]
        name = first.local
        is_lone = len(pieces) == 1 and first.offset == 0
        end = max(map(_end, pieces))
        stated_shapes = {piece.local_shape for piece in pieces if piece.local_shape is not None}
        if len(stated_shapes) > 1:
            raise PydistError(
                f"pieces give {name} several shapes: {abbreviate(sorted(stated_shapes))}"
            )
        if stated_shapes:
            shape = stated_shapes.pop()
        elif is_lone and first.strides is None:
            shape = first.shape
        else:
            shape = (end,)
        if end > min(math.prod(shape), MAX_NUMEL):
            raise PydistError(f"a piece reaches element {end - 1} of {name}, past its end")

        # A local tensor that is just one box is a window, against which a DTensor can be checked.
        window = None
        if is_lone and shape == first.shape and _strides(first) == row_major(shape):
            dims = zip(first.start, shape, strict=True)
            window = tuple(merge_ranges([(low, low + size)]) for low, size in dims)
        tensor = max(map(self._tensor_number, pieces))
        return LocalTensor(name, shape, tensor, window, tuple(self._aliases.get(name, ())))
