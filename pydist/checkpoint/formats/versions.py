"""Published versions as data: manifests, the patches that they point to, and what may be pruned.

A version has two numbers. Its *version* is the caller's, and may leave gaps. Its *number* counts
the manifests in the place from 0, and names its files. The field names of `Manifest` and `Anchor`
are the stored keys. docs/publishing.md defines the format.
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
_FOLDER_PATTERN = r"(\d{8,})-v\d+-[0-9a-f]{8}"
"""A version's folder is named after its number, its version and a random token."""
_RECORD_HEADER = struct.Struct("<QII")
"""A page's first byte within its tensor, the page's size, and the length of the data after it."""

_VersionFolder: TypeAlias = Annotated[str, Field(pattern=f"^{_FOLDER_PATTERN}$")]


def manifest_key(number: int) -> str:
    """The path of a manifest within its place."""
    return f"{MANIFESTS}/{number:08}.json"


def number_of_manifest(name: str) -> int | None:
    """The number in a manifest's file name, or None if the file is no manifest."""
    if not re.fullmatch(r"\d{8}\.json", name):
        return None
    return int(name.removesuffix(".json"))


def folder_name(number: int, version: int, token: str) -> str:
    """The name of a version's folder. The token keeps apart two attempts at one number."""
    return f"{number:08}-v{version}-{token}"


def number_of_folder(name: str) -> int | None:
    """The number in the name of a version's folder, or None for any other folder."""
    match = re.fullmatch(_FOLDER_PATTERN, name)
    return int(match[1]) if match else None


class FilePart(NamedTuple):
    """The range of a published file that belongs to one tensor.

    If it is as long as the tensor, it has the tensor's bytes. A shorter one has patch records.
    """

    tensor: Count
    """The tensor's index among the sorted names."""
    offset_bytes: Count
    nbytes: Count
    digest: Annotated[str, Field(pattern="^[0-9a-f]{16}$")]
    """The digest of the whole tensor in this version."""


PartsByFile: TypeAlias = Map[tuple[FilePart, ...]]


class Anchor(Frozen):
    """The whole model in one version, from which a reader can start."""

    tensors: Map[tuple[Shape, Dtype]]
    companions: Map[str]
    """The SHA-256 of each file that has no tensors, such as config.json."""
    parts: PartsByFile

    @cached_property
    def headers(self) -> Headers:
        """Each tensor's shape and dtype, in the order that `FilePart.tensor` counts in."""
        return dict(sorted(self.tensors.items()))

    @cached_property
    def sizes_bytes(self) -> list[int]:
        """Each tensor's size, in the same order."""
        return [math.prod(shape) * itemsize(dtype) for shape, dtype in self.headers.values()]

    @model_validator(mode="after")
    def _check(self) -> Self:
        stored_sizes: list[tuple[int, int]] = []
        for file_parts in self.parts.values():
            stored_sizes += [(part.tensor, part.nbytes) for part in file_parts]
        if sorted(stored_sizes) != list(enumerate(self.sizes_bytes)):
            raise PydistError("an anchor must have each tensor whole, and once")
        return self


class Manifest(Frozen):
    """The description of one version. The version exists once this has been written.

    It may have both an anchor and a patch, so that a reader that keeps up never reads an anchor.
    """

    version: Annotated[Whole, Field(ge=0)]
    folder: _VersionFolder
    base: _VersionFolder | None
    """The folder of the version before."""
    time: float
    """When it was published, in seconds since 1970."""
    anchor: Anchor | None
    patch: PartsByFile | None
    """What leads from `base` to this version. A tensor that has no part here is unchanged."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.anchor is None and (self.patch is None or self.base is None):
            raise PydistError("a version needs an anchor, or a base and a patch")

        file_names: list[str] = []
        if self.anchor is not None:
            file_names += self.anchor.companions
            file_names += self.anchor.parts
        if self.patch is not None:
            file_names += self.patch
        for name in file_names:
            if not re.fullmatch(r"\w[\w.-]*", name):
                raise PydistError(f"it names the file {name!r}, which is outside its folder")
        return self

    @property
    def number(self) -> int:
        """Its position among the manifests of its place."""
        return int(self.folder.partition("-")[0])


def _checksum(record: object) -> str:
    text = json.dumps(record, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def manifest_bytes(manifest: Manifest) -> bytes:
    """The contents of a manifest's file."""
    record = {"format": FORMAT, **manifest.model_dump(mode="json")}
    record["checksum"] = _checksum(record)
    return json.dumps(record, separators=(",", ":")).encode()


def parse_manifest(text: bytes, what: str) -> Manifest:
    """Check and read the contents of a manifest's file. `what` is the file's name in errors."""
    record = json_object(text, what)
    stored_format = record.get("format")
    if stored_format != FORMAT:
        raise PydistError(
            f"{what} has format {stored_format!r}, and this pydist reads {FORMAT}; update it"
        )
    stored_checksum = record.pop("checksum", None)
    if stored_checksum != _checksum(record):
        raise PydistError(f"{what} has been altered: its checksum is wrong")

    del record["format"]
    try:
        return Manifest.model_validate(record)
    except ValidationError as error:
        raise PydistError(f"{what} is no manifest: {explain(error)}") from None


def parts_nbytes(parts: PartsByFile | None) -> int:
    """The size of all the parts of an anchor or a patch."""
    if parts is None:
        return 0
    return sum(part.nbytes for file_parts in parts.values() for part in file_parts)


def page_record(begin_bytes: int, page_bytes: int, data: bytes) -> bytes:
    """The record of one changed page. `data` is the new page if it is as long, or else a patch."""
    return _RECORD_HEADER.pack(begin_bytes, page_bytes, len(data)) + data


def parse_records(patch: memoryview, tensor_bytes: int) -> Iterator[tuple[slice, bytes]]:
    """For each record in a tensor's patch, the page's range of the tensor and the record's data.

    Every range lies within the tensor, whatever the patch says.
    """
    header_bytes = _RECORD_HEADER.size
    while patch:
        # A header that is cut short is filled up to a huge length, which fails the check below.
        header = bytes(patch[:header_bytes]).ljust(header_bytes, b"\xff")
        begin_bytes, page_bytes, data_bytes = _RECORD_HEADER.unpack(header)
        patch = patch[header_bytes:]

        data_fits = data_bytes <= min(page_bytes, len(patch))
        page_fits = page_bytes <= min(LARGEST_PAGE_BYTES, tensor_bytes - begin_bytes)
        if not (data_fits and page_fits):
            raise PydistError("a record goes past the end of its patch or of its tensor")
        yield slice(begin_bytes, begin_bytes + page_bytes), bytes(patch[:data_bytes])
        patch = patch[data_bytes:]


class VersionSummary(NamedTuple):
    """What pruning needs to know of a version."""

    number: int
    time: float
    is_anchor: bool


def first_needed(versions: Sequence[VersionSummary], keep: int, before: float) -> int:
    """The number of the oldest version that pruning must leave.

    A reader may still be on any of the `keep` versions that were the newest at the time `before`.
    The oldest of those needs the last anchor up to it, and every patch since.
    """
    published = [version for version in versions if version.time <= before]
    if not published:
        return 0
    oldest_kept = published[-keep:][0]
    anchor_numbers = (
        version.number
        for version in versions
        if version.is_anchor and version.number <= oldest_kept.number
    )
    return max(anchor_numbers, default=0)
