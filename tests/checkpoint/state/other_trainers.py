"""What the tests of other libraries' folders share."""

import functools
import json

import torch
import transformers

from pydist import cli
from tests.checkpoint.publishing import seaweed
from tests.checkpoint.state.trainers import in_groups
from tests.models import transformers_model


@functools.cache
def _model_of(config_json):
    return transformers_model(json.loads(config_json))


def fresh_state(values):
    """A new optimizer, for a model that is made only once."""
    model = _model_of(json.dumps(values))
    return {"model": model, "optimizer": torch.optim.AdamW(in_groups(model.parameters()))}


def whole(value):
    """A copy of a value in which every DTensor is whole. Collective."""
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [whole(item) for item in value]
    if hasattr(value, "full_tensor"):
        return value.full_tensor()
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def assert_equal(got, wanted, path="the value"):
    """Bit for bit, in nested values that may have text too."""
    if isinstance(wanted, dict):
        assert got.keys() == wanted.keys(), path
        for key, item in wanted.items():
            assert_equal(got[key], item, f"{path}.{key}")
    elif isinstance(wanted, list | tuple):
        assert len(got) == len(wanted), path
        for index, item in enumerate(wanted):
            assert_equal(got[index], item, f"{path}.{index}")
    elif isinstance(wanted, torch.Tensor):
        assert got.dtype == wanted.dtype, path
        assert got.equal(wanted), path
    else:
        assert got == wanted, path


def converted(source, out, *options):
    """The model that transformers opens in what `pydist convert` makes of a folder."""
    assert cli.main(["convert", str(source), str(out), *map(str, options)]) == 0
    model, report = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values()), report
    return model


def refusal_to_convert(source, out, capsys, *options):
    assert cli.main(["convert", str(source), str(out), *map(str, options)]) == 2
    return capsys.readouterr().err


def uploaded(port, folder):
    """Copy a folder into the bucket of the store at that port, and return its URL."""
    store = seaweed.client(port)
    for file in folder.rglob("*"):
        if file.is_file():
            store.put(str(file.relative_to(folder.parent)), file.read_bytes())
    return f"s3://bucket/{folder.name}"
