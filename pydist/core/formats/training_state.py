"""The list of what a saved training state holds. docs/training-state.md defines the format."""

import json
from typing import Annotated, Literal, TypeAlias

from pydantic import Field, ValidationError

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


class Settings(Frozen):
    """Of an optimizer. Each group and each set of scalars is the text of a packed value."""

    algorithm: str
    groups: tuple[str, ...]
    scalars: tuple[str, ...]
    parameters: Map[Map[tuple[Count, Count]]]
    """By module and logical name, the numbers of a group and of a set of scalars."""


class Entry(Frozen):
    kind: Kind
    values: tuple[Name, ...]
    """Each rank's file, or the one that they share."""
    tensors: Name | None = None
    """The folder of its sharded tensors, unless those are the model at the top."""
    moments: Map[Map[Name]] = EMPTY
    """By module, the folder of each."""
    settings: Settings | None = None


class Listing(Frozen):
    size: Degree
    arrangement: str
    """A digest of what each rank had of the modules."""
    entries: Map[Entry]
    padding: tuple[Name, ...]
    """As an entry's `values`."""


def listing_bytes(listing: Listing) -> bytes:
    record = {"format": FORMAT, **listing.model_dump(mode="json", exclude_defaults=True)}
    return json.dumps(record).encode() + b"\n"


def listing_in(text: bytes, what: str) -> Listing:
    record = json_object(text, what)
    if (found := record.pop("format", None)) != FORMAT:
        raise PydistError(f"{what} has format {found!r}, and this pydist reads {FORMAT}; update it")
    try:
        return Listing.model_validate(record)
    except ValidationError as error:
        raise PydistError(f"{what} is damaged: {explain(error)}") from None
