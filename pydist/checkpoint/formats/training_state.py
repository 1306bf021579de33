"""The listing of a saved training state, which is its `state.json`.

The listing names each entry of the state, and the files and folders that hold it. Its field names
are the stored keys. docs/training-state.md defines the format.
"""

import hashlib
import json
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import Field, ValidationError, model_validator

from pydist.core.errors import PydistError, explain
from pydist.core.limits import MAX_RANKS
from pydist.core.schema import json_object
from pydist.core.values import EMPTY, Count, Degree, Frozen, Map

FORMAT = 2
_FORMAT_WITHOUT_DIGESTS = 1
DIGEST_BLOCK_BYTES = 1 << 16
"""A tensor file has one digest for each block of this size."""
DIGEST_BYTES = 8
LISTING = "state.json"
MODEL = "model"
"""The name of the entry that is stored as a Hugging Face folder."""
TOP_FOLDER = ""
"""The name that stands for that Hugging Face folder among the state's folders of tensors."""
MASTERS = "master_weights"
"""The key of an optimizer's float32 copies of the parameters, which are stored as a moment."""
PREFIX = "training-state-"
"""The start of the name of a state's own folder. The save's random token follows it."""
INDEX_KEY = "training_state"
"""The key, in the metadata of the model's index, that names the state's own folder."""
POINTER = "training_state.json"
"""The file that has that metadata if the state has no model, and so no index."""

EntryKind: TypeAlias = Literal["module", "optimizer", "generator", "object", "value"]
_ChildName: TypeAlias = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
"""The name of a file or a folder within the state's folder. It cannot lead outside."""
_ValueFiles: TypeAlias = Annotated[tuple[_ChildName, ...], Field(min_length=1)]
"""Files of packed values: one for each rank, or a single one if all ranks had the same value."""
_Index: TypeAlias = Annotated[int, Field(ge=0, strict=True)]


class OptimizerSettings(Frozen):
    """An optimizer's hyperparameters and step counts, by parameter.

    Many parameters share a group and have equal scalars, so each distinct value is listed once.
    """

    algorithms: tuple[str, ...]
    groups: tuple[str, ...]
    """The settings of each distinct parameter group, as the text of a packed value."""
    scalars: tuple[str, ...]
    """Each distinct set of a parameter's scalars, such as its step, in the same form."""
    parameters: Map[Map[tuple[_Index, _Index]]]
    """By module and logical name, an index into `groups` and an index into `scalars`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for module_parameters in self.parameters.values():
            for group_index, scalars_index in set(module_parameters.values()):
                if group_index >= len(self.groups) or scalars_index >= len(self.scalars):
                    raise PydistError("a parameter has a group or scalars that are not listed")
        return self


class ListedEntry(Frozen):
    """Where one entry of a training state is stored."""

    kind: EntryKind
    values: _ValueFiles
    """All of the entry that is not sharded."""
    tensors: _ChildName | None = None
    """The folder of its sharded tensors, unless those are the model in the top folder."""
    moments: Map[Map[_ChildName]] = EMPTY
    """For an optimizer, the folder of each moment, by module and then by key."""
    settings: OptimizerSettings | None = None
    details: _ValueFiles | None = None
    """A module's buffers that differ between replicas, an optimizer's groups and further keys, or
    a loader's share of the data."""
    arrangement: str | None = None
    """For a module, a digest of which part of it each rank had."""


class FileDigests(Frozen):
    """Where the digests of a tensor file's blocks are stored."""

    table: _ChildName
    """The file of digests that the tensor file's writer made."""
    first: Count
    """The index in that table of the first block's digest."""
    seed: Annotated[int, Field(ge=0, lt=1 << 64)]


class StateListing(Frozen):
    """All that a saved training state holds."""

    size: Annotated[Degree, Field(le=MAX_RANKS)]
    """The number of ranks that saved it."""
    arrangement: str
    """A digest of which part of all the modules each rank had."""
    entries: Map[ListedEntry]
    padding: _ValueFiles
    """The padding of the tensors, where it was not zero."""
    generators: _ValueFiles | None = None
    """The states of the global random generators."""
    digests: Map[tuple[FileDigests, ...]] | None = None
    """By folder of tensors, the digests of its files in order. Format 1 has none."""


def folder_roles(listing: StateListing) -> dict[str, str]:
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
    """The end of a listing's JSON: a last key, with the digest of all the bytes before it."""
    return f', "sha256": "{hashlib.sha256(body).hexdigest()}"}}\n'.encode()


def listing_bytes(listing: StateListing) -> bytes:
    """The contents of `state.json`."""
    record = {"format": FORMAT, **listing.model_dump(mode="json", exclude_defaults=True)}
    body = json.dumps(record).encode().removesuffix(b"}")
    return body + _closing(body)


def parse_listing(text: bytes, what: str) -> StateListing:
    """Check and read the contents of `state.json`. `what` is the file's name in errors."""
    record = json_object(text, what)
    stored_format = record.pop("format", None)
    if stored_format not in (FORMAT, _FORMAT_WITHOUT_DIGESTS):
        raise PydistError(
            f"{what} has format {stored_format!r}, and this pydist reads up to {FORMAT}; "
            "update pydist, unless the file is damaged"
        )

    # Either sign calls for the check, so that damage to one of them cannot turn it off.
    has_digest = record.pop("sha256", None) is not None
    if has_digest or stored_format == FORMAT:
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
