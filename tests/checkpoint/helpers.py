"""What the tests of checkpoints share: ways to save a folder, and to look into one."""

import functools
import itertools
import json
import os
import signal
import warnings

from safetensors.torch import load_file

from pydist import (
    ModelSpec,
    TorchLayout,
    layout_of,
    load_checkpoint,
    read_model,
    save_checkpoint,
)
from tests.models import (
    config,
    spoiled,
    transformers_model,
    weights,
)

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
INDEX = "model.safetensors.index.json"


SHARD = "model-00002-of-00002.safetensors"


def load_whole(folder, **options):
    return load_checkpoint(folder, TorchLayout(model=read_model(folder)), **options)


def stored(folder):
    """The tensors as stock safetensors reads them, with the index checked against the files."""
    files = {path.name: load_file(path) for path in folder.glob("*.safetensors")}
    homes = {name: file for file, tensors in files.items() for name in tensors}
    assert json.loads((folder / INDEX).read_text())["weight_map"] == homes
    return {name: files[file][name] for name, file in homes.items()}


def from_pretrained(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder).state_dict()


OLD, NEW = config(hidden_size=16), config(hidden_size=8, num_hidden_layers=1)


def save_new(folder):
    model = ModelSpec.from_hf_config(NEW)
    layout, new = TorchLayout(model=model), weights(model, 9)
    save_checkpoint(folder, layout, new, max_file_bytes=5000, overwrite=True)


def die_while_saving(rank, folder, survive):
    """Die at a given call among those that change the disk."""
    calls = itertools.count()
    warnings.filterwarnings("ignore", "this save deletes")

    def counted(real, *arguments, **options):
        if next(calls) == survive:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments, **options)

    for name in ("fsync", "replace", "unlink"):
        setattr(os, name, functools.partial(counted, getattr(os, name)))
    save_new(folder)


def all_tensors_in(folder):
    """The tensors in every safetensors file, whatever the index says."""
    return {n: x for path in folder.glob("*.safetensors") for n, x in load_file(path).items()}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def save(folder, weights, **options):
    save_checkpoint(folder, layout_of(weights), weights, **options)


def blank(values, kind="AutoModelForCausalLM"):
    spoiled((module := transformers_model(values, kind)).state_dict())
    return module
