"""Published versions as data: manifests, the patches that they point to, and what may be pruned.

docs/publishing.md defines the format.
"""

import hashlib
import json
import math
import re
import struct
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Annotated, NamedTuple, Self, TypeAlias

from pydantic import Field, ValidationError, model_validator

from pydist.core.dtypes import Dtype, itemsize
from pydist.core.errors import PydistError, explain
from pydist.core.layouts.kinds.unsharded import Headers
from pydist.core.planning.pages import LARGEST_PAGE_BYTES
from pydist.core.schema import json_object
from pydist.core.values import Count, Frozen, Map, Shape, Whole

FORMAT = 1
MANIFESTS = "manifests"
_FOLDER = r"(\d{8,})-v\d+-[0-9a-f]{8}"
_RECORD = struct.Struct("<QII")

_Folder: TypeAlias = Annotated[str, Field(pattern=f"^{_FOLDER}$")]


def manifest_key(number: int) -> str:
    return f"{MANIFESTS}/{number:08}.json"


def number_of_manifest(name: str) -> int | None:
    return int(name[:-5]) if re.fullmatch(r"\d{8}\.json", name) else None


def folder_name(number: int, version: int, token: str) -> str:
    return f"{number:08}-v{version}-{token}"


def number_of_folder(name: str) -> int | None:
    return int(match[1]) if (match := re.fullmatch(_FOLDER, name)) else None


class Part(NamedTuple):
    """A range of a file: a tensor's bytes if it is as long as they are, and else a patch."""

    tensor: Count
    """Its place among the sorted names."""
    offset_bytes: Count
    nbytes: Count
    digest: Annotated[str, Field(pattern="^[0-9a-f]{16}$")]
    """Of the whole tensor in this version."""


Parts: TypeAlias = Map[tuple[Part, ...]]
"""By file."""


class Anchor(Frozen):
    tensors: Map[tuple[Shape, Dtype]]
    companions: Map[str]
    """The SHA-256 of each small file."""
    parts: Parts

    @cached_property
    def headers(self) -> Headers:
        return dict(sorted(self.tensors.items()))

    @cached_property
    def sizes_bytes(self) -> list[int]:
        return [math.prod(shape) * itemsize(dtype) for shape, dtype in self.headers.values()]

    @model_validator(mode="after")
    def _check(self) -> Self:
        found = sorted((x.tensor, x.nbytes) for its in self.parts.values() for x in its)
        if found != list(enumerate(self.sizes_bytes)):
            raise PydistError("an anchor must have each tensor whole, and once")
        return self


class Manifest(Frozen):
    version: Annotated[Whole, Field(ge=0)]
    folder: _Folder
    base: _Folder | None
    """The folder of the version before."""
    time: float
    anchor: Anchor | None
    patch: Parts | None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.anchor is None and (self.patch is None or self.base is None):
            raise PydistError("a version needs an anchor, or a base and a patch")
        anchored = (*self.anchor.companions, *self.anchor.parts) if self.anchor else ()
        for name in (*anchored, *(self.patch or ())):
            if not re.fullmatch(r"\w[\w.-]*", name):
                raise PydistError(f"it names the file {name!r}, which is outside its folder")
        return self

    @property
    def number(self) -> int:
        return int(self.folder.partition("-")[0])


def _checksum(record: object) -> str:
    text = json.dumps(record, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def manifest_bytes(manifest: Manifest) -> bytes:
    record = {"format": FORMAT, **manifest.model_dump(mode="json")}
    return json.dumps(record | {"checksum": _checksum(record)}, separators=(",", ":")).encode()


def manifest_in(text: bytes, what: str) -> Manifest:
    record = json_object(text, what)
    if (found := record.get("format")) != FORMAT:
        raise PydistError(f"{what} has format {found!r}, and this pydist reads {FORMAT}; update it")
    if record.pop("checksum", None) != _checksum(record):
        raise PydistError(f"{what} has been altered: its checksum is wrong")
    try:
        return Manifest.model_validate({key: x for key, x in record.items() if key != "format"})
    except ValidationError as error:
        raise PydistError(f"{what} is no manifest: {explain(error)}") from None


def bytes_in(parts: Parts | None) -> int:
    return sum(part.nbytes for its in (parts or {}).values() for part in its)


def record_of(begin_bytes: int, page_bytes: int, data: bytes) -> bytes:
    """`data` is the page if it is as long, and else its patch."""
    return _RECORD.pack(begin_bytes, page_bytes, len(data)) + data


def records_in(patch: memoryview, tensor_bytes: int) -> Iterator[tuple[slice, bytes]]:
    """Each page's place, which lies within the tensor, and its data."""
    while patch:
        head = bytes(patch[: _RECORD.size]).ljust(_RECORD.size, b"\xff")
        (begin, size, length), patch = _RECORD.unpack(head), patch[_RECORD.size :]
        if length > min(size, len(patch)) or size > min(LARGEST_PAGE_BYTES, tensor_bytes - begin):
            raise PydistError("a record goes past the end of its patch or of its tensor")
        yield slice(begin, begin + size), bytes(patch[:length])
        patch = patch[length:]


class Stamp(NamedTuple):
    """What pruning needs to know of a version."""

    number: int
    time: float
    is_anchor: bool


def first_needed(stamps: Sequence[Stamp], keep: int, before: float) -> int:
    """The number of the anchor behind the oldest version that was kept at the time `before`."""
    kept = [stamp for stamp in stamps if stamp.time <= before][-keep:]
    anchors = (x.number for x in stamps if x.is_anchor and kept and x.number <= kept[0].number)
    return max(anchors, default=0)
