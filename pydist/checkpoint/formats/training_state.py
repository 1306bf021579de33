"""The list of what a saved training state holds. docs/training-state.md defines the format."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, NamedTuple, Self, TypeAlias

from pydantic import Field, ValidationError, model_validator

from pydist.core.errors import PydistError, explain
from pydist.core.schema import json_object
from pydist.core.values import EMPTY, Count, Degree, Frozen, Map

FORMAT = 2
_FORMAT_WITHOUT_DIGESTS = 1
DIGEST_BLOCK_BYTES = 1 << 16
DIGEST_BYTES = 8
LISTING = "state.json"
MODEL = "model"
"""The entry that is stored as a Hugging Face folder."""
MASTERS = "master_weights"
"""An optimizer's float32 copies of the parameters, which are stored as one more moment."""
PREFIX = "training-state-"
INDEX_KEY = "training_state"
"""In the metadata of the model's index, it names the folder that has the rest."""
POINTER = "training_state.json"
"""Takes the place of that index where there is no model."""

Kind: TypeAlias = Literal["module", "optimizer", "generator", "object", "value"]
Name: TypeAlias = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
_Files: TypeAlias = Annotated[tuple[Name, ...], Field(min_length=1)]


class Settings(Frozen):
    """Of an optimizer. Each group and each set of scalars is the text of a packed value."""

    algorithms: tuple[str, ...]
    groups: tuple[str, ...]
    scalars: tuple[str, ...]
    parameters: Map[Map[tuple[Count, Count]]]
    """By module and logical name, the numbers of a group and of a set of scalars."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        numbers = (pair for its in self.parameters.values() for pair in its.values())
        if any(a >= len(self.groups) or b >= len(self.scalars) for a, b in numbers):
            raise PydistError("a parameter has a group or scalars that are not listed")
        return self


class Assignment(NamedTuple):
    module: str
    tensor: str
    group: str
    scalars: str


def assignments_in(settings: Settings) -> Iterator[Assignment]:
    for module, its in settings.parameters.items():
        for tensor, (group, scalars) in its.items():
            yield Assignment(module, tensor, settings.groups[group], settings.scalars[scalars])


def settings_of(algorithms: Iterable[str], assignments: Iterable[Assignment]) -> Settings:
    """A tensor may come several times, from its parts and from the ranks that hold them."""
    groups, scalars = dict[str, int](), dict[str, int]()
    parameters: dict[str, dict[str, tuple[int, int]]] = {}
    for module, tensor, group, its in assignments:
        numbers = groups.setdefault(group, len(groups)), scalars.setdefault(its, len(scalars))
        if parameters.setdefault(module, {}).setdefault(tensor, numbers) != numbers:
            raise PydistError(f"the parts of {tensor} differ in their optimizer's settings or step")
    return Settings(
        algorithms=tuple(sorted(set(algorithms))),
        groups=tuple(groups),
        scalars=tuple(scalars),
        parameters=parameters,
    )


class Entry(Frozen):
    kind: Kind
    values: _Files
    """Each rank's file, or the one that they share."""
    tensors: Name | None = None
    """The folder of its sharded tensors, unless those are the model at the top."""
    moments: Map[Map[Name]] = EMPTY
    """By module, the folder of each."""
    settings: Settings | None = None
    details: _Files | None = None
    """As `values`: a module's buffers that differ between replicas, an optimizer's groups and
    further keys, or a loader's share of the data."""
    arrangement: str | None = None
    """Of a module: a digest of what each rank had of it."""


class FileDigests(Frozen):
    """Where the digests of a tensor file's blocks are stored."""

    table: Name
    """The file of digests that its writer made."""
    first: Count
    """The place in that table of its first block's digest."""
    seed: Annotated[int, Field(ge=0, lt=1 << 64)]


class StateListing(Frozen):
    size: Degree
    arrangement: str
    """A digest of what each rank had of the modules."""
    entries: Map[Entry]
    padding: _Files
    """As an entry's `values`."""
    generators: _Files | None = None
    """The global random generators, as an entry's `values`."""
    digests: Map[tuple[FileDigests, ...]] | None = None
    """By folder of tensors, those of its files in order. The model at the top has the name ""."""


def roles_in(listing: StateListing) -> dict[str, str]:
    """What each folder of tensors holds, in words that are the same from one save to the next."""
    roles = {}
    for name, entry in listing.entries.items():
        if entry.tensors:
            roles[entry.tensors] = repr(name)
        for module, folders in entry.moments.items():
            for key, folder in folders.items():
                roles[folder] = f"the {key} that {name!r} keeps for {module!r}"
    return roles


def _closing(body: bytes) -> bytes:
    """A listing's last key, which has the digest of all the bytes before it."""
    return f', "sha256": "{hashlib.sha256(body).hexdigest()}"}}\n'.encode()


def listing_bytes(listing: StateListing) -> bytes:
    record = {"format": FORMAT, **listing.model_dump(mode="json", exclude_defaults=True)}
    body = json.dumps(record).encode().removesuffix(b"}")
    return body + _closing(body)


def listing_in(text: bytes, what: str) -> StateListing:
    record = json_object(text, what)
    found = record.pop("format", None)
    if found not in (FORMAT, _FORMAT_WITHOUT_DIGESTS):
        raise PydistError(
            f"{what} has format {found!r}, and this pydist reads up to {FORMAT}; "
            "update pydist, unless the file is damaged"
        )

    has_digest = record.pop("sha256", None) is not None
    if has_digest or found == FORMAT:
        body = text[: -len(_closing(b""))]
        if text != body + _closing(body):
            raise PydistError(
                f"{what} is damaged: it does not have the digest that it records; "
                "restore the folder from a copy, or resume from another save"
            )
    try:
        return StateListing.model_validate(record)
    except ValidationError as error:
        raise PydistError(f"{what} is damaged: {explain(error)}") from None
