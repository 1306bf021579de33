"""Reads a Hugging Face folder's config and headers. Loads no torch, and unpickles nothing."""

import os
import re
import stat
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import TypeAlias

from safetensors import SafetensorError, safe_open

from pydist.checkpoint.formats.checkpoint import Stored
from pydist.checkpoint.formats.training_state import POINTER
from pydist.checkpoint.storage.local import reading
from pydist.core import dtypes
from pydist.core.errors import PydistError, some
from pydist.core.limits import MAX_JSON_BYTES
from pydist.core.models.config import plain_config
from pydist.core.schema import json_object
from pydist.core.values import as_shape

PathLike: TypeAlias = str | os.PathLike[str]

CONFIG = "config.json"
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
EXPLICIT_WEIGHTS = "transformers_weights"
"""The config key that names a weights file, which then wins over the usual names."""

SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py")

ADAPTER_CONFIG = "adapter_config.json"
QUANTISERS_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
"""In these, some quantisers say what others say in config.json."""

_COMPARED_BYTES = 16 << 20
_DTYPES = {stored: name for name, stored in dtypes.IN_SAFETENSORS.items()}
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_NEVER_UNPICKLES = "pydist never unpickles; convert it with from_pretrained and save_pretrained"


def _check_file(path: Path) -> None:
    with reading(path):
        if not stat.S_ISREG(path.stat().st_mode):
            raise PydistError(f"{path} is missing: something other than a file has its name")
        with path.open("rb") as file:
            start = file.read(23)
    if start == b"version https://git-lfs":
        raise PydistError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`")
    if path.suffix in _PICKLES and start.startswith((b"PK", b"\x80")):
        raise PydistError(f"{path} is a pickle, not a safetensors file. {_NEVER_UNPICKLES}")


def read_json(path: Path) -> dict[str, object]:
    _check_file(path)
    if path.stat().st_size > MAX_JSON_BYTES:
        raise PydistError(f"{path} is over the limit of {MAX_JSON_BYTES} bytes")
    return json_object(path.read_bytes(), str(path))


def stored_tensor(path: Path, name: str, shape: Sequence[int], dtype: str) -> Stored:
    """`dtype` is spelt as in a header."""
    if dtype not in _DTYPES:
        raise PydistError(f"{path} holds {name} as {dtype}, a quantised dtype")
    return Stored(str(path), 0, as_shape(shape, f"the shape of {name}"), _DTYPES[dtype])


def read_header(path: Path) -> dict[str, Stored]:
    _check_file(path)
    try:
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            kinds = {name: (each.get_shape(), each.get_dtype()) for name, each in slices.items()}
    except (SafetensorError, OSError) as error:
        raise PydistError(f"{path} is truncated or is no safetensors file: {error}") from error
    # The library has checked that the tensors fill the end of the file with no gaps.
    tensors, end = {}, path.stat().st_size
    for name, (shape, dtype) in reversed(kinds.items()):
        tensor = stored_tensor(path, name, shape, dtype)
        end -= tensor.nbytes
        tensors[name] = tensor._replace(offset_bytes=end)
    return dict(reversed(tensors.items()))


def inside(folder: Path, name: object, source: Path) -> Path:
    """By its spelling alone: the hub's cache is made of links that leave the folder."""
    if not isinstance(name, str) or name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise PydistError(f"{source} names the file {name!r}, which is outside its folder")
    return folder / name


def shard_files(index: Path) -> dict[str, Path]:
    """The file of each tensor that an index lists."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise PydistError(f"{index} has no weight_map")
    return {name: inside(index.parent, file, index) for name, file in weight_map.items()}


def file_names(folder: Path) -> list[str]:
    """Without hidden ones, such as the `._x` that macOS puts beside each `x`."""
    with reading(folder):
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))


def small_files_in(folder: Path) -> dict[str, bytes]:
    """A model's tokenizer, its generation config and its code, but not its config."""
    # These describe the folder's own weights, and would be untrue beside any others.
    of_the_weights = (CONFIG, "metadata.json", ADAPTER_CONFIG, POINTER, *QUANTISERS_FILES)
    files = {}
    for name in file_names(folder):
        is_small = any(fnmatchcase(name, pattern) for pattern in SMALL_FILES)
        if is_small and name not in of_the_weights and ".index." not in name:
            with reading(folder / name):
                files[name] = (folder / name).read_bytes()
    return files


def pickled_models(names: Iterable[str]) -> list[str]:
    """The files that `from_pretrained` takes for the model where it finds no safetensors."""
    return [name for name in names if re.fullmatch(r"pytorch_model(-\d+-of-\d+)?\.bin", name)]


def weights_file(
    folder: Path, names: Collection[str], config: Mapping[str, object] | None
) -> Path | None:
    """The file that transformers would open, or else the folder's only candidate."""
    if config and config.get(EXPLICIT_WEIGHTS):
        return inside(folder, config[EXPLICIT_WEIGHTS], folder / CONFIG)
    for name in (SINGLE, INDEX):
        if name in names:
            return folder / name
    indexes = [name for name in names if name.endswith(".safetensors.index.json")]
    found = indexes or [name for name in names if name.endswith(".safetensors")]
    if found and (pickles := pickled_models(names)):
        raise PydistError(
            f"the model in {folder} is {some(pickles)}. {_NEVER_UNPICKLES}, "
            f"or give the path of {some(found)} if that is meant"
        )
    if len(found) > 1 or any(re.search(r"-\d+-of-\d+", name) for name in found):
        raise PydistError(f"{folder} has {some(found)} but no {INDEX}")
    if not found and (pickles := [name for name in names if name.endswith(_PICKLES)]):
        raise PydistError(
            f"{folder} has {some(pickles)} but no safetensors file. {_NEVER_UNPICKLES}"
        )
    return folder / found[0] if found else None


def read_config(folder: Path, names: Collection[str]) -> dict[str, object] | None:
    return read_json(folder / CONFIG) if CONFIG in names else None


def without_file_name(config: Mapping[str, object] | None) -> dict[str, object] | None:
    if config is None:
        return None
    return plain_config({key: value for key, value in config.items() if key != EXPLICIT_WEIGHTS})


def _differ(first: Stored, second: Stored) -> bool:
    """Whether two stored tensors differ, as far as this machine has their files."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return True
    if not (os.path.exists(first.file) and os.path.exists(second.file)):
        return False
    with (
        reading(Path(second.file)),
        open(first.file, "rb") as ours,
        open(second.file, "rb") as theirs,
    ):
        ours.seek(first.offset_bytes)
        theirs.seek(second.offset_bytes)
        for begin in range(0, first.nbytes, _COMPARED_BYTES):
            nbytes = min(_COMPARED_BYTES, first.nbytes - begin)
            if ours.read(nbytes) != theirs.read(nbytes):
                return True
    return False


def read_tensors(
    file: Path, headers: Callable[[list[Path]], Iterable[dict[str, Stored]]] | None = None
) -> dict[str, Stored]:
    """Those of one file, or of all that an index names. As in transformers, each counts whole."""
    homes = shard_files(file) if file.suffix == ".json" else {}
    shards = list(dict.fromkeys(homes.values())) or [file]
    held = dict(zip(shards, headers(shards) if headers else map(read_header, shards), strict=True))
    for name, shard in homes.items():
        if name not in held[shard]:
            raise PydistError(f"{file} puts {name} in {shard.name}, which does not hold it")
    tensors = {name: held[shard][name] for name, shard in homes.items()}
    for shard, header in held.items():
        for name, tensor in header.items():
            if (first := tensors.setdefault(name, tensor)) is tensor:
                continue
            message = f"{name} is in both {first.file} and {shard}"
            if name not in homes:
                raise PydistError(f"{message}, and {file} does not say which counts")
            # Whatever the index says, transformers and vLLM take the file that they read last.
            if _differ(first, tensor):
                raise PydistError(f"{message}, with different values; remove the stale one")
    return tensors


def read_folder(path: Path) -> tuple[dict[str, object] | None, dict[str, Stored] | None]:
    """The config and the stored tensors, each if present. `path` may also be one weights file."""
    folder = path if path.is_dir() else path.parent
    names = file_names(folder)
    config = read_config(folder, names)
    file = weights_file(folder, names, config) if path.is_dir() or path.name == CONFIG else path
    return without_file_name(config), read_tensors(file) if file else None
