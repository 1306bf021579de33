"""Where tensors lie in safetensors files.

A mixture of experts stores tens of thousands. An object for each would take longer to make, and to
collect, than the tensor takes to load. So they are kept in columns.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pydist.core.dtypes import CODES, itemsize
from pydist.core.geometry.views import Ints, indices_by_key
from pydist.core.layouts.kinds.unsharded import Headers


class StoredTensor(NamedTuple):
    """A tensor in a safetensors file."""

    file: Any
    """A `StoredPath`, which this pure package only passes on."""
    offset_bytes: int
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * itemsize(self.dtype)


class Places(NamedTuple):
    """Where some tensors lie. Each column has an item for a tensor."""

    file: Ints
    """An index into `StoredTensors.files`."""
    offset_bytes: Ints
    nbytes: Ints
    dtype: Ints

    @staticmethod
    def in_one_file(headers: Headers, offsets_bytes: Sequence[int] | Ints) -> "Places":
        """The places of tensors that begin at those bytes of the first file."""
        sizes_bytes = [math.prod(shape) * itemsize(dtype) for shape, dtype in headers.values()]
        codes = [CODES[dtype] for _, dtype in headers.values()]
        columns = np.array([[0] * len(codes), offsets_bytes, sizes_bytes, codes], np.int64)
        return Places(*columns)

    def at(self, rows: Ints) -> "Places":
        return Places(*(column[rows] for column in self))


class StoredTensors(Mapping[str, StoredTensor]):
    """The tensors in some files, by name. Nobody may change its attributes, which are shared.

    Attributes:
        headers: Each tensor's shape and dtype.
        places: Theirs, in the same order.
    """

    def __init__(self, files: Sequence[Any], headers: Headers, places: Places) -> None:
        self.files = files
        self.headers = headers
        self.places = places

    @cached_property
    def _rows(self) -> dict[str, int]:
        return dict(zip(self.headers, range(len(self.headers)), strict=True))

    def __getitem__(self, name: str) -> StoredTensor:
        row = self._rows[name]
        file = self.files[self.places.file[row]]
        return StoredTensor(file, int(self.places.offset_bytes[row]), *self.headers[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.headers)

    def __len__(self) -> int:
        return len(self.headers)

    def __contains__(self, name: object) -> bool:
        return name in self.headers

    def places_of(self, names: Iterable[str]) -> Places:
        return self.places.at(np.fromiter(map(self._rows.__getitem__, names), np.int64))


def no_tensors() -> StoredTensors:
    return StoredTensors((), {}, Places.in_one_file({}, ()))


def join_files(files: Sequence[StoredTensors], chosen: Mapping[str, int]) -> StoredTensors:
    """The `chosen` tensors in that order, each out of the file with the number that it has there.

    Each of `files` has the tensors of one file. Raises KeyError for one that its file lacks.
    """
    names = np.array(list(chosen), object)
    numbers = np.fromiter(chosen.values(), np.int64)
    headers: dict[str, Any] = dict.fromkeys(chosen)
    columns = np.empty((len(Places._fields), len(chosen)), np.int64)
    for number, rows in indices_by_key(numbers):
        file = files[number]
        own_names = names[rows].tolist()
        columns[:, rows] = file.places_of(own_names)._replace(file=numbers[rows])
        headers.update(zip(own_names, map(file.headers.__getitem__, own_names), strict=True))
    return StoredTensors([file.files[0] for file in files], headers, Places(*columns))
