"""The names of the files in a Hugging Face folder."""

import re
from collections.abc import Collection, Iterable, Sequence

CONFIG = "config.json"
SINGLE = "model.safetensors"
"""The weights, where they are all in one file."""
INDEX = "model.safetensors.index.json"
"""Says which shard holds each tensor, where the weights are in several files."""
EXPLICIT_WEIGHTS = "transformers_weights"
"""The config key that names a weights file, which then wins over the usual names."""

SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py")
"""The patterns of a model's tokenizer, its settings and its code."""

ADAPTER_CONFIG = "adapter_config.json"
QUANTISERS_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
"""In these files, some quantisers say what others say in config.json."""


def shard_name(number: int, count: int, suffix: str = "") -> str:
    """The name of one of `count` shards. `number` counts from 0, and the name from 1."""
    return f"model-{number + 1:05}-of-{count:05}{suffix}.safetensors"


def weight_map_of(files: Sequence[Collection[str]], suffix: str = "") -> dict[str, str]:
    """The name of each tensor's shard, given the tensors in each shard."""
    weight_map = {}
    for number, tensor_names in enumerate(files):
        weight_map.update(dict.fromkeys(tensor_names, shard_name(number, len(files), suffix)))
    return weight_map


def is_inside(name: object) -> bool:
    """Whether a name that a file gives is text, and is spelt as a path within the file's folder."""
    if not isinstance(name, str) or "\0" in name:
        return False
    return not name.startswith("/") and ".." not in name.split("/")


def pickled_models(names: Iterable[str]) -> list[str]:
    """The files that `from_pretrained` takes for the model where it finds no safetensors."""
    return [name for name in names if re.fullmatch(r"pytorch_model(-\d+-of-\d+)?\.bin", name)]


def distributed_shards(names: Iterable[str]) -> list[str]:
    """The files of `save_pretrained(distributed_checkpoint=True)`, each with one rank's shards.

    `from_pretrained` takes them for the model, whatever else the folder has.
    """
    pattern = re.compile(r"shard-[0-9]{5}-model-[0-9]{5}-of-[0-9]{5}\.safetensors")
    return list(filter(pattern.fullmatch, names))
