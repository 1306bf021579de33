"""Published versions as data: manifests, and the patches that they point to.

A version has two numbers. Its *version* is the caller's, and may leave gaps. Its *number* counts
the manifests in the place from 0, and names its files. The field names of `Manifest` and `Anchor`
are the stored keys. docs/publishing.md defines the format.

Manifests are only ever added. A resumed run takes back a dead run's versions by listing their
numbers as *dropped* in each of its own manifests. What a manifest has not dropped, up to and with
itself, is its *line*, along which the versions rise.
"""

import hashlib
import json
import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from operator import add, itemgetter
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import AfterValidator, Field, ValidationError, WrapSerializer, model_validator

from pydist.core.dtypes import Dtype, itemsize
from pydist.core.errors import PydistError, explain
from pydist.core.layouts.kinds.unsharded import Headers
from pydist.core.limits import MAX_JSON_BYTES, MAX_NUMEL
from pydist.core.schema import json_object
from pydist.core.values import Count, Frozen, FrozenMap, Map, Shape, Whole, arguments_of

FORMAT = 2
"""The newest format. A manifest that drops nothing is written in format 1, which all can read."""
MANIFESTS = "manifests"
MAX_MANIFEST_VALUES = 1 << 23
"""A tensor takes up to 16. A parsed value takes far more memory than its few bytes of JSON."""
MAX_VERSION = 10**200 - 1
"""A version is a part of its folder's name, which may have 255 bytes."""
_LAST_TIME = 250e9
"""Shortly before the year 10,000, where Python's dates end."""
_CHECKSUM_FIRST = re.compile(rb'\{"checksum":"([0-9a-f]{64})",')
_FOLDER_PATTERN = r"([0-9]{8,18})-v([0-9]{1,255})-[0-9a-f]{8}"
"""A version's folder is named after its number, its version and a random token."""

_VersionFolder: TypeAlias = Annotated[str, Field(pattern=f"^{_FOLDER_PATTERN}$")]
_PlainCount: TypeAlias = Annotated[int, Field(strict=True, ge=0, le=MAX_NUMEL)]
"""A `Count` that pydantic checks without a call into Python. A manifest has millions of them."""
NumberRanges: TypeAlias = tuple[tuple[Count, Count], ...]
"""Half-open ranges of manifests' numbers, in rising order."""


class NewerFormatError(PydistError):
    """A manifest is whole, and a later pydist has written it."""


def manifest_name(number: int) -> str:
    """The name of a manifest's file."""
    return f"{number:08}.json"


def manifest_key(number: int) -> str:
    """The path of a manifest within its place."""
    return f"{MANIFESTS}/{manifest_name(number)}"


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


def version_of_folder(name: str) -> int | None:
    """The version in the name of a version's folder, or None for any other folder."""
    match = re.fullmatch(_FOLDER_PATTERN, name)
    return int(match[2]) if match else None


FilePart: TypeAlias = tuple[
    _PlainCount, _PlainCount, _PlainCount, Annotated[str, Field(pattern="^[0-9a-f]{16}$")]
]
"""The range of a published file that belongs to one tensor.

It has the tensor's index among the sorted names, the range's offset and size in bytes, and the
digest of the whole tensor in this version. A range that is as long as the tensor has its bytes, and
a shorter one has patch records. As named tuples, parts would take most of a reader's time.
"""

PartsByFile: TypeAlias = Annotated[
    Mapping[str, tuple[FilePart, ...]],
    AfterValidator(lambda parts: FrozenMap(parts)),
    WrapSerializer(lambda parts, serialize: serialize(dict(parts))),
]
"""A `Map` that pydantic fills straight from JSON, without first making a list of each part."""

_OFFSET_BYTES = itemgetter(1)
_NBYTES = itemgetter(2)


class Anchor(Frozen):
    """The whole model in one version, from which a reader can start."""

    tensors: Map[tuple[Shape, Dtype]]
    companions: Map[str]
    """The SHA-256 of each file that has no tensors, such as config.json."""
    parts: PartsByFile

    @cached_property
    def headers(self) -> Headers:
        """Each tensor's shape and dtype, in the order that a `FilePart` counts in."""
        return dict(sorted(self.tensors.items()))

    @cached_property
    def sizes_bytes(self) -> list[int]:
        """Each tensor's size, in the same order."""
        return [math.prod(shape) * itemsize(dtype) for shape, dtype in self.headers.values()]

    @model_validator(mode="after")
    def _check(self) -> Self:
        stored_sizes: list[tuple[int, int]] = []
        for file_parts in self.parts.values():
            stored_sizes += [(tensor, nbytes) for tensor, _, nbytes, _ in file_parts]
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
    time: Annotated[float, Field(ge=0, le=_LAST_TIME)]
    """When it was published, in seconds since 1970."""
    anchor: Anchor | None
    patch: PartsByFile | None
    """What leads from `base` to this version. A tensor that has no part here is unchanged."""
    dropped: NumberRanges = ()
    """The earlier manifests that are not of this version's line."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.anchor is None and (self.patch is None or self.base is None):
            raise PydistError("a version needs an anchor, or a base and a patch")

        bounds = [bound for numbers in self.dropped for bound in numbers]
        if bounds != sorted(bounds) or (bounds and bounds[-1] > self.number):
            raise PydistError("a version can drop only earlier ones, in rising order")
        if bounds and bounds[-1] == self.number and self.patch is not None:
            raise PydistError("a version cannot be a patch of one that it drops")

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

    def line(self, numbers: list[int]) -> list[int]:
        """Those of a place's rising `numbers` that are this version's or lead up to it."""
        line = numbers[: bisect_right(numbers, self.number)]
        for begin, end in self.dropped:
            del line[bisect_left(line, begin) : bisect_left(line, end)]
        return line


class _StoredManifest(Manifest):
    """A manifest's file, less its checksum."""

    format: Literal[1, 2]


def merged(ranges: Iterable[tuple[int, int]]) -> NumberRanges:
    """Half-open ranges in rising order, with the empty ones left out and the touching joined."""
    joined: list[tuple[int, int]] = []
    for begin, end in sorted(ranges):
        if joined and begin <= joined[-1][1]:
            earlier_begin, earlier_end = joined[-1]
            joined[-1] = (earlier_begin, max(end, earlier_end))
        elif begin < end:
            joined.append((begin, end))
    return tuple(joined)


def _sorted_json(record: object) -> bytes:
    """The text that a checksum is of."""
    return json.dumps(record, sort_keys=True, separators=(",", ":")).encode()


def _checksum(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()


def _require_within_limits(text: bytes, what: str) -> None:
    """Refuse a manifest that would take too much memory to parse, without parsing it."""
    if len(text) > MAX_JSON_BYTES:
        raise PydistError(f"{what} is over the limit of {MAX_JSON_BYTES} bytes")
    # Every value but the first follows one of these marks.
    if sum(map(text.count, (b",", b"[", b"{"))) > MAX_MANIFEST_VALUES:
        raise PydistError(f"{what} is over the limit of {MAX_MANIFEST_VALUES} values")


def manifest_bytes(manifest: Manifest) -> bytes:
    """The contents of a manifest's file. One that readers would refuse is refused here."""
    record = {"format": FORMAT, **manifest.model_dump(mode="json", exclude={"patch"})}
    # pydantic would make a list of each part.
    record["patch"] = None if manifest.patch is None else dict(manifest.patch)
    if not manifest.dropped:
        record["format"] = 1
        del record["dropped"]
    body = _sorted_json(record)
    checksum = _checksum(body)
    if manifest.anchor is not None:  # Its tensors stay in the model's order.
        body = json.dumps(record, separators=(",", ":")).encode()
    text = f'{{"checksum":"{checksum}",'.encode() + body[1:]
    _require_within_limits(text, "the model has too many tensors to publish: its manifest")
    return text


def _checked_body(text: bytes, what: str) -> bytes:
    """A manifest's JSON less its checksum, which must be right."""
    # A patch's manifest is written as the very text that the checksum is of.
    if head := _CHECKSUM_FIRST.match(text):
        body = b"{" + text[head.end() :]
        if _checksum(body) == head[1].decode():
            return body

    record = json_object(text, what)
    checksum = record.pop("checksum", None)
    with suppress(RecursionError):
        if checksum == _checksum(_sorted_json(record)):
            return json.dumps(record).encode()
    raise PydistError(f"{what} has been altered: its checksum is wrong")


def parse_manifest(text: bytes, what: str) -> Manifest:
    """Check and read the contents of a manifest's file. `what` is the file's name in errors."""
    _require_within_limits(text, what)
    body = _checked_body(text, what)
    try:
        fields = arguments_of(_StoredManifest.model_validate_json(body))
    except ValidationError as error:
        stored_format = json_object(body, what).get("format")
        if stored_format in range(1, FORMAT + 1):
            raise PydistError(f"{what} is no manifest: {explain(error)}") from None
        raise NewerFormatError(
            f"{what} has format {stored_format!r:.20}, and this pydist reads up to {FORMAT}; "
            "update it"
        ) from None
    del fields["format"]
    return Manifest.model_construct(**fields)


def parts_nbytes(parts: PartsByFile | None) -> int:
    """The size of all the parts of an anchor or a patch."""
    return sum(sum(map(_NBYTES, file_parts)) for file_parts in (parts or {}).values())


def least_sizes_bytes(parts: PartsByFile | None) -> dict[str, int]:
    """The size that each file of an anchor or a patch needs in order to hold its parts."""
    sizes_bytes = {}
    for name, file_parts in (parts or {}).items():
        ends = map(add, map(_OFFSET_BYTES, file_parts), map(_NBYTES, file_parts))
        sizes_bytes[name] = max(ends, default=0)
    return sizes_bytes
