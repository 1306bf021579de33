"""Reads what `torch.save` has written, in a file or in a part of one, without loading any tensor.

Such an archive is an uncompressed zip file. Its `data.pkl` is a pickle of the saved value, and each
`data/<key>` holds the bytes of one storage. So a tensor can be mapped where it lies.
"""

import io
import math
import os
import pickle
import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from pydist.checkpoint.formats.pickles import Makers, plain_value, unknown_record_error
from pydist.checkpoint.formats.unpickling import PickledObject
from pydist.checkpoint.storage.base import OpenFile, StoreError
from pydist.checkpoint.storage.local import translating_os_errors
from pydist.checkpoint.storage.paths import StoredPath
from pydist.core.dtypes import dtype_name, itemsize
from pydist.core.errors import PydistError
from pydist.core.limits import MAX_PICKLE_BYTES
from pydist.core.values import as_int, as_shape

_STORAGE_DTYPES = {
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
"""The dtypes of those storage classes, such as `ByteStorage`, whose names are no dtype's."""
_PARSING_ERRORS = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    MemoryError,
    RuntimeError,
    TypeError,
    ValueError,
    pickle.UnpicklingError,
    struct.error,
    zipfile.BadZipFile,
)
_MOST_REPEATED_NUMEL = 1 << 24
"""An expanded tensor, such as a buffer of positions, has more elements than its file holds."""
_ZIP_START = b"PK"
_ZIP_HEADER_BYTES = 30
"""The fixed part of a zip entry's header. A name and an extra field follow, and then the data."""
_ZIP_LENGTHS = struct.Struct("<HH")
"""The end of that fixed part: the lengths of the name and of the extra field."""


class UnreadableValueError(PydistError):
    """An archive is as it was written, and holds a value that pydist does not build."""


@contextmanager
def parsing(path: StoredPath) -> Iterator[None]:
    """Blame the file for nearly any error, since a pickle may hold anything in any place."""
    with translating_os_errors(path):
        try:
            yield
        except StoreError:
            raise
        except PydistError as error:
            raise PydistError(f"cannot read {path}: {error}") from None
        except _PARSING_ERRORS as error:
            raise PydistError(f"{path} is damaged or in an unknown form: {error!r}") from error


class ArchivedTensor(NamedTuple):
    """Where a tensor lies in a file of any format.

    `strides` count elements, and `dtype` is torch's name without its prefix, such as "bfloat16".
    """

    file: StoredPath
    offset_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str

    @property
    def span(self) -> int:
        """The number of elements from the tensor's first to just past its last."""
        if not math.prod(self.shape):
            return 0
        dims = zip(self.shape, self.strides, strict=True)
        return 1 + sum((size - 1) * stride for size, stride in dims)

    def row(self, index: int) -> "ArchivedTensor":
        """The tensor's slice at one index of its first dim."""
        offset = self.offset_bytes + index * self.strides[0] * itemsize(self.dtype)
        return ArchivedTensor(self.file, offset, self.shape[1:], self.strides[1:], self.dtype)


TensorMaker: TypeAlias = Callable[[ArchivedTensor, PickledObject | None], Any]
"""Makes the value that stands for a tensor. It gets a DTensor's local shard and its spec."""


def load_archive(
    path: StoredPath,
    span: tuple[int, int] | None = None,
    make_tensor: TensorMaker = lambda tensor, spec: tensor,
) -> Any:
    """The value that an archive holds, with `make_tensor`'s result in the place of each tensor.

    `span` is the archive's offset and length, where it is only a part of the file.
    """
    with path.open() as file:
        with parsing(path):
            begin, size = span or (0, file.nbytes)
            if begin < 0 or begin + size > file.nbytes:
                raise PydistError("it is cut short")
            archive = _Archive(path, file, begin, size, make_tensor)
            data = archive.read_pickle()
        try:
            with parsing(path):
                return plain_value(data, Makers(archive.rebuild, Path))
        except StoreError:
            raise
        except PydistError as error:
            raise UnreadableValueError(str(error)) from error.__cause__


class _FileRange(io.RawIOBase):
    """A part of a file that looks like a whole file, for zipfile."""

    def __init__(self, file: OpenFile, begin: int, size: int) -> None:
        self._file = file
        self._begin = begin
        self._size = size
        self._position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = max(origins[whence] + offset, 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        remaining = max(self._size - self._position, 0)
        nbytes = remaining if size < 0 else min(size, remaining)
        if nbytes > MAX_PICKLE_BYTES:
            raise PydistError(f"it has a part that is over the limit of {MAX_PICKLE_BYTES} bytes")
        data = self._file.read(self._begin + self._position, nbytes)
        self._position += len(data)
        return data


class _Archive:
    """One archive in an open file."""

    def __init__(
        self, path: StoredPath, file: OpenFile, begin: int, size: int, make_tensor: TensorMaker
    ) -> None:
        self._path = path
        self._file = file
        self._begin = begin
        self._end = begin + size
        self._make_tensor = make_tensor
        if file.read(begin, len(_ZIP_START)) != _ZIP_START:
            raise PydistError("it is no archive of torch.save's, or is older than torch 1.6")
        self._zip = zipfile.ZipFile(_FileRange(file, begin, size))
        # All entries are in one folder, whose name varies.
        self._entries = {entry.filename.partition("/")[2]: entry for entry in self._zip.infolist()}

    def read_pickle(self) -> bytes:
        """The pickle, once it has been checked against its CRC."""
        entries = self._entries
        if any(entry.compress_type for entry in entries.values()):
            raise PydistError("it is compressed, and torch.save's own files are not")
        if "byteorder" in entries and self._zip.read(entries["byteorder"]) != b"little":
            raise PydistError("it is big-endian")
        return self._zip.read(entries["data.pkl"])

    def rebuild(self, call: PickledObject) -> Any:
        """The value for a pickled call of one of torch's functions that rebuild a tensor."""
        if call.kind != "_rebuild_from_type_v2":
            return self._make_tensor(self._locate(call), None)

        rebuild, tensor_class, arguments, state = call.arguments
        attributes = PickledObject(tensor_class.kind, state=state)
        if tensor_class.kind in ("Tensor", "Parameter"):  # A plain tensor that has attributes.
            return self._make_tensor(self._locate(PickledObject(rebuild.kind, arguments)), None)
        if tensor_class.kind != "DTensor":
            return attributes  # Only its class knows what its data mean.
        if attributes["_local_tensor"].kind == "_rebuild_from_type_v2":
            return PickledObject(attributes["_local_tensor"].arguments[1].kind)
        return self._make_tensor(self._locate(attributes["_local_tensor"]), attributes["_spec"])

    def _locate(self, call: PickledObject) -> ArchivedTensor:
        """Find the tensor that a call of `_rebuild_tensor_v2` or `_rebuild_tensor_v3` describes."""
        if call.kind not in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            raise unknown_record_error(call, "a tensor")
        storage, storage_offset, shape, strides, _requires_grad, _hooks, *extras = call.arguments
        _, storage_class, key, *_ = storage
        if call.kind.endswith("v3"):  # It names a dtype that has no storage class.
            kind = extras.pop(0).kind
        else:
            kind = storage_class.kind.removesuffix("Storage")
        if any(extras):
            raise PydistError("it has a lazily negated or conjugated tensor")

        entry = self._entries[f"data/{key}"]
        dtype = dtype_name(_STORAGE_DTYPES.get(kind, kind))
        data_begin = self._data_offset(entry)
        skipped_bytes = as_int(storage_offset, "an offset", least=0) * itemsize(dtype)
        strides = tuple(as_int(stride, "a stride", least=0) for stride in strides)
        offset_bytes = data_begin + skipped_bytes
        tensor = ArchivedTensor(self._path, offset_bytes, as_shape(shape), strides, dtype)

        available_bytes = min(entry.file_size, self._end - data_begin)
        if math.prod(tensor.shape) > max(tensor.span, _MOST_REPEATED_NUMEL):
            raise PydistError(
                f"a tensor of shape {tensor.shape} only repeats {tensor.span} stored elements, and "
                f"is over the limit of {_MOST_REPEATED_NUMEL} for that"
            )
        if tensor.span and skipped_bytes + tensor.span * itemsize(dtype) > available_bytes:
            raise PydistError("a tensor goes past the end of its data")
        return tensor

    def _data_offset(self, entry: zipfile.ZipInfo) -> int:
        """Where in the file a zip entry's data begins."""
        header_end = self._begin + entry.header_offset + _ZIP_HEADER_BYTES
        lengths = self._file.read(header_end - _ZIP_LENGTHS.size, _ZIP_LENGTHS.size)
        name_bytes, extra_bytes = _ZIP_LENGTHS.unpack(lengths)
        return int(header_end + name_bytes + extra_bytes)
