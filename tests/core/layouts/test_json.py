import json

import pytest

from pydist import Layout, ModelSpec, PydistError, TorchLayout, VllmLayout
from pydist.core.layouts.records import KINDS, VERSION
from pydist.core.schema import OneOfCodec, RecordCodec
from tests.compatibility import samples
from tests.models import REFERENCE, spec

STORED = REFERENCE / "layouts"


@pytest.mark.parametrize("path", sorted(STORED.glob("1/*.json")), ids=lambda path: path.stem)
def test_version_1_still_opens(path):
    stored = json.loads(path.read_text())
    layout = Layout.from_json(json.dumps(stored["layout"]))
    assert json.loads(json.dumps(layout.pieces(layout.ranks[-1]))) == stored["last_rank_pieces"]
    with pytest.raises(PydistError, match="keys of this version 1 layout have been reordered"):
        Layout.from_json(json.dumps(stored["layout"], sort_keys=True))


@pytest.mark.parametrize("path", sorted(STORED.glob(f"{VERSION}/*.json")), ids=lambda p: p.stem)
def test_what_is_written_has_not_changed(path):
    assert Layout.from_json(path.read_text()).to_json() == path.read_text().strip()


def test_every_kind_has_a_stored_sample():
    kinds = {json.loads(path.read_text())["kind"] for path in STORED.glob(f"{VERSION}/*.json")}
    assert kinds == set(KINDS)


def backwards(value):
    if isinstance(value, dict):
        return {key: backwards(value[key]) for key in reversed(value)}
    return value


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda value: json.dumps(value, sort_keys=True, indent=2),
        lambda value: json.dumps(backwards(value)),
        lambda value: json.dumps(value).encode("utf-8-sig"),
        lambda value: json.dumps(value).encode("utf-16"),
    ],
)
def test_tools_may_rewrite_the_text(rewrite):
    for layout in samples.layouts().values():
        copy = Layout.from_json(rewrite(json.loads(layout.to_json())))
        assert copy == layout
        assert samples.contents(copy) == samples.contents(layout)


def records(codec):
    if isinstance(codec, RecordCodec):
        yield codec
    inner = [key.codec for key in codec.keys.values()] if isinstance(codec, RecordCodec) else []
    for each in codec.records if isinstance(codec, OneOfCodec) else inner:
        yield from records(each)


def test_no_field_is_left_out_of_the_format():
    for record in (record for kind in KINDS.values() for record in records(kind)):
        fields = {field.alias or name for name, field in record.kind.model_fields.items()}
        if "base" in fields:  # These follow from the layout that it is made of.
            fields -= {"model", "dtype", "dtypes"}
        assert {key.argument for key in record.keys.values()} == fields, record.kind


LISTED = TorchLayout(model=ModelSpec.from_shapes({"w": (2, 3)}))


@pytest.mark.parametrize(
    ("layout", "old", "new", "message"),
    [
        (LISTED, "[2, 3]", "[2, -3]", r"torch layout: model.structure.shapes.w: each size"),
        (LISTED, '"shapes"', '"shape"', "model.structure.shape: is not one of shapes, "),
        (LISTED, '[["w", [2, 3]]]', '{"w": [2, 3]}', r"shapes: must be a list of \[name, value"),
        (LISTED, '["w", [2, 3]]', '["w", [2]], ["w", [3]]', "shapes: lists w more than once"),
        (LISTED, '"float32"', '"float33"', "model.dtype: unknown dtype"),
        (LISTED, '"ranks": null', '"ranks": [-1]', "layout: ranks.0: "),
        (LISTED, '"version": 2', '"version": 3', "version is 3, and this pydist reads 1 to 2"),
        (LISTED, '"kind": "torch"', '"kind": "x"', "unknown kind of layout 'x'"),
        (VllmLayout(model=spec()), '"hidden": 20', '"hidden": 0', "model.structure.hidden: "),
        (VllmLayout(model=spec()), '"heads": 8, ', "", "model.structure.heads: Field required"),
        (VllmLayout(model=spec()), '"q"]', '"Q"]', "structure.family.modules.*q_proj: "),
        (VllmLayout(model=spec()), '"tp": 1', '"tp": 3', "use tp="),
        (VllmLayout(model=spec()), '"tp": 1', '"tensor": 1', "tensor: is not one of"),
    ],
)
def test_an_error_names_the_field(layout, old, new, message):
    assert old in layout.to_json()
    with pytest.raises(PydistError, match=message):
        Layout.from_json(layout.to_json().replace(old, new, 1))


def test_an_error_in_version_1_names_the_field():
    text = json.dumps(json.loads((STORED / "1" / "live.json").read_text())["layout"])
    with pytest.raises(PydistError, match="model.structure.shapes.w: each size"):
        Layout.from_json(text.replace("[5, 3]", '[5, "3"]'))
