"""The header of a safetensors file: its length in 8 bytes, and JSON that places each tensor."""

from collections.abc import Sequence

from pydist.checkpoint.formats.checkpoint import StoredTensor
from pydist.core import dtypes
from pydist.core.errors import PydistError
from pydist.core.limits import MAX_JSON_BYTES
from pydist.core.schema import json_object
from pydist.core.values import as_shape

LENGTH_BYTES = 8
_METADATA = "__metadata__"
_DTYPES = {stored: name for name, stored in dtypes.IN_SAFETENSORS.items()}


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


def stored_tensor(
    file: object, name: str, shape: Sequence[int], dtype: str, offset_bytes: int = 0
) -> StoredTensor:
    """A header's entry. `dtype` is spelt as safetensors spells it."""
    if dtype not in _DTYPES:
        raise PydistError(f"{file} holds {name} as {dtype}, a quantised dtype")
    shape = as_shape(shape, f"the shape of {name}")
    return StoredTensor(file, offset_bytes, shape, _DTYPES[dtype])


def parse_header(file: object, text: bytes, file_bytes: int) -> dict[str, StoredTensor]:
    """A file's tensors, in the order in which they lie. They must fill the file, with no gaps."""
    try:
        header = json_object(text, "its header")
    except PydistError as error:
        raise _damaged(file, error) from None
    header.pop(_METADATA, None)

    entries = []
    for name, entry in header.items():
        match entry:
            case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(begin), int(end)]}:
                entries.append((begin, end, name, shape, dtype))
            case _:
                raise _damaged(file, f"its header does not say where {name} is")
    entries.sort(key=lambda entry: entry[:2])

    data_begin = LENGTH_BYTES + len(text)
    tensors = {}
    filled_bytes = 0
    for begin, end, name, shape, dtype in entries:
        tensors[name] = stored_tensor(file, name, shape, dtype, data_begin + filled_bytes)
        if begin != filled_bytes or end - begin != tensors[name].nbytes:
            raise _damaged(file, f"the offsets of {name} do not fit")
        filled_bytes = end
    if data_begin + filled_bytes != file_bytes:
        raise _damaged(
            file, f"it has {file_bytes} bytes, and should have {data_begin + filled_bytes}"
        )
    return tensors
