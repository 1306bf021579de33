"""The header of a safetensors file: its length in 8 bytes, and JSON that places each tensor."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from operator import itemgetter

from pydist.checkpoint.formats.stored import Places, StoredTensors
from pydist.core import dtypes
from pydist.core.errors import PydistError
from pydist.core.layouts.kinds.unsharded import Headers
from pydist.core.limits import MAX_JSON_BYTES
from pydist.core.schema import json_object
from pydist.core.values import as_shape

LENGTH_BYTES = 8
_METADATA = "__metadata__"
_DTYPES = {stored: name for name, stored in dtypes.IN_SAFETENSORS.items()}
_MOST_KEPT_BYTES = 2 << 20
_MOST_FILE_BYTES = 1 << 62


class _QuantisedError(PydistError):
    """A header is whole, and has a dtype that pydist does not move."""


def _damaged(file: object, reason: object) -> PydistError:
    return PydistError(f"{file} is truncated or is no safetensors file: {reason}")


def header_length(file: object, start: bytes, file_bytes: int) -> int:
    """The number of bytes of JSON, given the first bytes of a file and its size."""
    length = int.from_bytes(start[:LENGTH_BYTES], "little")
    if length > MAX_JSON_BYTES:
        raise _damaged(file, f"its header is too large, with over {MAX_JSON_BYTES} bytes")
    if LENGTH_BYTES + length > file_bytes:
        raise _damaged(file, "it ends within its header")
    return length


def _checked_form(name: str, shape: Sequence[int], dtype: str) -> tuple[tuple[int, ...], str]:
    if dtype not in _DTYPES:
        raise _QuantisedError(f"holds {name} as {dtype}, a quantised dtype")
    return as_shape(shape, f"the shape of {name}"), _DTYPES[dtype]


def unplaced_tensors(
    file: object, header: Mapping[str, tuple[Sequence[int], str]]
) -> StoredTensors:
    """The tensors of a header that someone else has parsed, with dtypes as safetensors has them."""
    try:
        headers = {name: _checked_form(name, *form) for name, form in header.items()}
    except _QuantisedError as error:
        raise PydistError(f"{file} {error}") from None
    return StoredTensors([file], headers, Places.in_one_file(headers, [0] * len(headers)))


def _entries_in(text: bytes) -> tuple[Headers, Places, int]:
    """A header's tensors in the order in which they lie, and the size of a file that they fill."""
    header = json_object(text, "its header")
    header.pop(_METADATA, None)
    listed = []
    for name, entry in header.items():
        match entry:
            case {"dtype": str(dtype), "shape": [*sizes], "data_offsets": [int(begin), int(end)]}:
                listed.append((begin, end, name, *_checked_form(name, sizes, dtype)))
            case _:
                raise PydistError(f"its header does not say where {name} is")
    listed.sort(key=itemgetter(0, 1))

    data_begin = LENGTH_BYTES + len(text)
    headers = {}
    offsets_bytes = []
    filled_bytes = 0
    for begin, end, name, shape, dtype in listed:
        if begin != filled_bytes or end - begin != math.prod(shape) * dtypes.itemsize(dtype):
            raise PydistError(f"the offsets of {name} do not fit")
        headers[name] = shape, dtype
        offsets_bytes.append(data_begin + begin)
        filled_bytes = end
    if filled_bytes > _MOST_FILE_BYTES:
        raise PydistError(f"its tensors take over {_MOST_FILE_BYTES} bytes")
    return headers, Places.in_one_file(headers, offsets_bytes), data_begin + filled_bytes


_recent_entries = lru_cache(maxsize=16)(_entries_in)
"""The files of a model and those of its moments have the same headers."""


def parse_header(file: object, text: bytes, file_bytes: int) -> StoredTensors:
    """A file's tensors, in the order in which they lie. They must fill the file, with no gaps."""
    parse = _recent_entries if len(text) <= _MOST_KEPT_BYTES else _entries_in
    try:
        headers, places, filled_bytes = parse(text)
    except _QuantisedError as error:
        raise PydistError(f"{file} {error}") from None
    except PydistError as error:
        raise _damaged(file, error) from None
    if filled_bytes != file_bytes:
        raise _damaged(file, f"it has {file_bytes} bytes, and should have {filled_bytes}")
    return StoredTensors([file], headers, places)
