"""A format is one entry in READERS. This one keeps the two halves of each tensor apart."""

import json

import pytest
from safetensors.torch import load_file, save_file

import pydist
from pydist.checkpoint.converting import convert
from pydist.checkpoint.readers import dispatch as readers
from pydist.checkpoint.readers.base import CheckpointReader
from tests.models import assert_same, expected, spec, weights


class Halves(CheckpointReader):
    @classmethod
    def read(cls, path, request):
        if not (path / "halves.json").exists():
            return None
        config, shapes = json.loads((path / "halves.json").read_bytes())
        headers = {name: (tuple(shape), "float32") for name, shape in shapes.items()}
        return cls(config, headers, frozenset([path / "halves.json", path / "halves.data"]))

    def source(self, reading, ranks):
        tensors = load_file(next(file for file in self.files if file.suffix == ".data"))
        pieces = [
            pydist.Piece(name, (int(at), *[0] * (x.ndim - 1)), tuple(x.shape), key)
            for key, x in tensors.items()
            for name, at in [key.split("@")]
        ]
        return pydist.Layout.from_pieces(reading.model, dict.fromkeys(ranks, pieces)), tensors

    def whole(self):
        pytest.fail("no tensor is put together")


def test_it_is_read_loaded_and_converted(monkeypatch, tmp_path):
    full, folder = weights(spec()), tmp_path / "halves"
    folder.mkdir()
    halves = {
        f"{name}@{at}": half.clone()
        for name, x in full.items()
        for at, half in ((0, x[: len(x) // 2]), (len(x) // 2, x[len(x) // 2 :]))
    }
    save_file(halves, folder / "halves.data")
    shapes = {name: x.shape for name, x in full.items()}
    (folder / "halves.json").write_text(json.dumps([json.loads(spec().config_json), shapes]))
    monkeypatch.setattr(readers, "READERS", [Halves.read, *readers.READERS])

    layout = pydist.VllmLayout(model=pydist.read_model(folder), tp=2)
    assert_same(pydist.load_checkpoint(folder, layout, rank=1), expected(full, layout, 1))
    convert(folder, tmp_path / "plain", "bfloat16", None)
    found = load_file(next((tmp_path / "plain").glob("*.safetensors")))
    assert_same(found, {name: x.bfloat16() for name, x in full.items()})
