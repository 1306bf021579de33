"""The list of what a saved training state holds. docs/training-state.md defines the format."""

import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, NamedTuple, Self, TypeAlias

from pydantic import Field, ValidationError, model_validator

from pydist.core.errors import PydistError, explain
from pydist.core.schema import json_object
from pydist.core.values import EMPTY, Count, Degree, Frozen, Map

FORMAT = 1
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


class StateListing(Frozen):
    size: Degree
    arrangement: str
    """A digest of what each rank had of the modules."""
    entries: Map[Entry]
    padding: _Files
    """As an entry's `values`."""


def listing_bytes(listing: StateListing) -> bytes:
    record = {"format": FORMAT, **listing.model_dump(mode="json", exclude_defaults=True)}
    return json.dumps(record).encode() + b"\n"


def listing_in(text: bytes, what: str) -> StateListing:
    record = json_object(text, what)
    if (found := record.pop("format", None)) != FORMAT:
        raise PydistError(f"{what} has format {found!r}, and this pydist reads {FORMAT}; update it")
    try:
        return StateListing.model_validate(record)
    except ValidationError as error:
        raise PydistError(f"{what} is damaged: {explain(error)}") from None
