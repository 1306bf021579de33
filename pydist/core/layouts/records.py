"""Layout JSON. Each kind of layout registers its name and its own keys with `stored_as`.

In each `RecordCodec`, the key on the left of a colon is the stored one, which never changes. The
name on the right is that of the field in the code.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pydist.core.errors import PydistError
from pydist.core.models.converted import Converted
from pydist.core.models.decoder import Decoder
from pydist.core.models.family import Family
from pydist.core.models.listing import Listing
from pydist.core.models.spec import ModelSpec
from pydist.core.schema import (
    JsonCodec,
    Key,
    MatrixCodec,
    OneOfCodec,
    ReadPosition,
    RecordCodec,
    json_object,
    pairs,
)
from pydist.core.values import Frozen

Kind = TypeVar("Kind", bound=type[Frozen])

VERSION = 2

_FAMILY = RecordCodec(
    Family,
    {
        "name": Key("name"),
        "modules": pairs("modules"),
        "optional": pairs("optional"),
        "biases": pairs("biases"),
        "config_keys": pairs("config_keys"),
        "config_defaults": pairs("config_defaults"),
        "transposed": Key("transposed"),
        "zero_centered_norms": Key("zero_centered_norms"),
        "live_names": pairs("live_names"),
        "vllm_ends_everywhere": Key("vllm_ends_everywhere"),
        "vllm_router_alias": Key("vllm_router_alias"),
        "vllm_float32_router": Key("vllm_float32_router"),
        "vllm_gathers_gate_up": Key("vllm_gathers_gate_up"),
    },
)
_DECODER = RecordCodec(
    Decoder,
    {
        "family": Key("family", _FAMILY),
        "layers": Key("layers"),
        "hidden": Key("hidden"),
        "heads": Key("heads"),
        "kv_heads": Key("kv_heads"),
        "head_dim": Key("head_dim"),
        "intermediate": Key("intermediate"),
        "vocab": Key("vocab"),
        "positions": Key("positions"),
        "experts": Key("experts"),
        "expert_intermediate": Key("expert_intermediate"),
        "dense_layers": Key("dense_layers"),
        "biases": Key("biases"),
        "tied": Key("tied"),
        "labels": Key("labels"),
        "shared_intermediate": Key("shared_intermediate"),
        "q_rank": Key("q_rank"),
        "kv_rank": Key("kv_rank"),
        "rope_dim": Key("rope_dim"),
        "value_dim": Key("value_dim"),
        "absent": Key("absent"),
    },
)
_LISTING = RecordCodec(
    Listing,
    {
        "shapes": pairs("shapes"),
        "tied": pairs("tied"),
        "split_dims": pairs("split_dims"),
        "layer_of": pairs("layer_of"),
    },
)
_CONVERTED = RecordCodec(
    Converted,
    {
        **_LISTING.keys,
        "live": Key("live", _LISTING),
        "runs": Key("runs", MatrixCodec()),
        "unsure": Key("unsure"),
    },
)
_MODEL = RecordCodec(
    ModelSpec,
    {
        "structure": Key("structure", OneOfCodec(_LISTING, _CONVERTED, _DECODER)),
        "dtype": Key("dtype"),
        "dtypes": pairs("dtypes"),
        "config_json": Key("config_json"),
    },
)
_LAYOUT_KEYS = {
    "ranks": Key("ranks"),
    "model": Key("model", _MODEL),
    "dtype": Key("dtype"),
    "dtypes": pairs("dtypes"),
    "renames": pairs("renames"),
}

KINDS: dict[str, RecordCodec] = {}
"""Each kind of layout, by its stored name. It is filled as the kinds are imported."""


def stored_as(name: str, keys: Mapping[str, Key]) -> Callable[[Kind], Kind]:
    """Register a kind of layout, with the keys that it has beyond those of every layout."""

    def register(kind: Kind) -> Kind:
        KINDS[name] = RecordCodec(kind, {**_LAYOUT_KEYS, **keys})
        return kind

    return register


def kind_named(name: str) -> Any:
    """The class of layout that is registered under a name."""
    return KINDS[name].kind


def to_record(layout: Frozen) -> dict[str, Any]:
    """A layout as plain data, ready for `json.dumps`."""
    name = next(name for name, record in KINDS.items() if isinstance(layout, record.kind))
    return {"version": VERSION, "kind": name, **KINDS[name].write(layout)}


class NestedLayout(JsonCodec):
    """Stores a layout that is a field of another. It may not have such a field itself."""

    def write(self, value: Frozen) -> Any:
        return to_record(value)

    def read(self, stored: Any, place: ReadPosition) -> Any:
        if not isinstance(stored, dict) or "base" in stored:
            raise place.fault("must be a plain layout")
        return from_json(json.dumps(stored))


def to_json(layout: Frozen) -> str:
    return json.dumps(to_record(layout))


def from_json(text: str | bytes) -> Any:
    """The layout that `to_json` wrote, in any version of the format."""
    stored = json_object(text, "the layout")
    first_key = next(iter(stored), None)
    version = stored.pop("version", None)
    name = stored.pop("kind", None)
    if version not in range(1, VERSION + 1):
        raise PydistError(
            f"the layout's format version is {version!r}, and this pydist reads 1 to {VERSION}"
        )
    if version == 1 and first_key != "version":
        raise PydistError(
            "the keys of this version 1 layout have been reordered, and their order decided its "
            "dtypes and stages; open the original text and write it again with to_json, "
            "whose keys may be in any order"
        )
    if not isinstance(name, str) or name not in KINDS:
        raise PydistError(f"unknown kind of layout {name!r}; there are {', '.join(KINDS)}")
    try:
        return KINDS[name].read(stored, ReadPosition(version))
    except PydistError as error:
        raise PydistError(f"{name} layout: {error}") from None
