"""What `torch.save` has written, in a file or in a part of one. Tensors stay where they lie."""

import io
import math
import os
import pickle
import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pydist.checkpoint.formats.pickles import Inert, plain, unpickle
from pydist.checkpoint.storage.local import reading
from pydist.core.dtypes import dtype_name, itemsize
from pydist.core.errors import PydistError
from pydist.core.values import as_int, as_shape

_STORAGES = {"Byte": "uint8", "Char": "int8", "Short": "int16", "Int": "int32"}
_STORAGES |= {"ComplexFloat": "complex64", "ComplexDouble": "complex128"}
_FAULTS = (
    *(ArithmeticError, AttributeError, EOFError, LookupError, MemoryError, RuntimeError),
    *(TypeError, ValueError, pickle.UnpicklingError, struct.error, zipfile.BadZipFile),
)


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """A pickle may hold anything in any place."""
    with reading(path):
        try:
            yield
        except PydistError as error:
            raise PydistError(f"cannot read {path}: {error}") from None
        except _FAULTS as error:
            raise PydistError(f"{path} is damaged or in an unknown form: {error!r}") from error


class View(NamedTuple):
    """A tensor in a file."""

    file: Path
    offset_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str

    @property
    def span(self) -> int:
        """From its first element to just past its last."""
        reach = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return 1 + reach if math.prod(self.shape) else 0

    def row(self, index: int) -> "View":
        offset = self.offset_bytes + index * self.strides[0] * itemsize(self.dtype)
        return View(self.file, offset, self.shape[1:], self.strides[1:], self.dtype)


class _Range(io.RawIOBase):
    """A part of a file as a file, for zipfile."""

    def __init__(self, descriptor: int, begin: int, size: int) -> None:
        self._descriptor, self._begin, self._size, self._at = descriptor, begin, size, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(offset + (0, self._at, self._size)[whence], 0)
        return self._at

    def read(self, size: int = -1) -> bytes:
        left = max(self._size - self._at, 0)
        data = os.pread(
            self._descriptor, left if size < 0 else min(size, left), self._begin + self._at
        )
        self._at += len(data)
        return data


def load(
    path: Path,
    span: tuple[int, int] | None = None,
    tensor: Callable[[View, Inert | None], Any] = lambda view, spec: view,
) -> Any:
    """`span` is an offset and a length. `tensor` gets each one, with a DTensor's spec."""
    with parsing(path), path.open("rb", buffering=0) as file:
        file_bytes = os.fstat(file.fileno()).st_size
        begin, size = span or (0, file_bytes)
        if begin < 0 or begin + size > file_bytes:
            raise PydistError("it is cut short")
        archive = zipfile.ZipFile(_Range(file.fileno(), begin, size))
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if any(entry.compress_type for entry in entries.values()):
            raise PydistError("it is compressed, and torch.save's own files are not")
        if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
            raise PydistError("it is big-endian")

        def view_of(made: Inert) -> View:
            (_, storage, key, *_), first, shape, strides, _, _, *rest = made.arguments
            kind = (
                rest.pop(0).kind
                if made.kind.endswith("v3")
                else storage.kind.removesuffix("Storage")
            )
            if any(rest):
                raise PydistError("it has a lazily negated or conjugated tensor")
            entry, dtype = entries[f"data/{key}"], dtype_name(_STORAGES.get(kind, kind))
            at = begin + entry.header_offset + 26
            at += 4 + sum(struct.unpack("<HH", os.pread(file.fileno(), 4, at)))
            skipped = as_int(first, "an offset", least=0) * itemsize(dtype)
            steps = tuple(as_int(step, "a stride", least=0) for step in strides)
            view = View(path, at + skipped, as_shape(shape), steps, dtype)
            room = min(entry.file_size, begin + size - at)
            if view.span and skipped + view.span * itemsize(dtype) > room:
                raise PydistError("a tensor goes past the end of its data")
            return view

        def found(made: Inert) -> Any:
            if made.kind != "_rebuild_from_type_v2":
                return tensor(view_of(made), None)
            rebuild, _, arguments, state = made.arguments
            (holder := Inert()).state = state
            if holder["_spec"] is None:  # A plain tensor that has attributes.
                return tensor(view_of(rebuild(*arguments)), None)
            return tensor(view_of(holder["_local_tensor"]), holder["_spec"])

        return plain(unpickle(archive.read(entries["data.pkl"])), found)
