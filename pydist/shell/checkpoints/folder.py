"""Reads a Hugging Face folder's config and headers. Loads no torch, and unpickles nothing."""

import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import TypeAlias

from safetensors import SafetensorError, safe_open

from pydist.core import dtypes
from pydist.core.errors import PydistError, some
from pydist.core.formats.checkpoint import Stored, stored_model
from pydist.core.limits import MAX_JSON_BYTES
from pydist.core.models.config import plain_config
from pydist.core.models.family import Family
from pydist.core.models.spec import ModelSpec
from pydist.core.schema import json_object
from pydist.core.values import as_shape

PathLike: TypeAlias = str | os.PathLike[str]

CONFIG = "config.json"
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
EXPLICIT_WEIGHTS = "transformers_weights"
"""The config key that names a weights file, which then wins over the usual names."""

_DTYPES = {stored: name for name, stored in dtypes.IN_SAFETENSORS.items()}
_PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt")


def locate(path: PathLike, *, weights: bool = True) -> Path:
    """A local path as it is, or the folder to which a hub name has been downloaded."""
    local = Path(path).expanduser()
    if local.exists():
        return local
    if not isinstance(path, str) or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", path):
        raise PydistError(f"{path} does not exist")
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise PydistError(
            f"{path} is no folder; for a hub name, install pydist's `hub` extra"
        ) from None
    patterns = [CONFIG, *([INDEX, "model*.safetensors"] if weights else [])]
    try:
        return Path(snapshot_download(path, allow_patterns=patterns))
    except Exception as error:  # The hub's errors vary with its version and its HTTP client.
        reason = str(error).strip().partition("\n")[0]
        raise PydistError(f"{path} is no folder, and the hub did not serve it: {reason}") from error


def _check_file(path: Path) -> None:
    if not path.is_file():
        raise PydistError(f"{path} is missing")
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise PydistError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`")


def read_json(path: Path) -> dict[str, object]:
    _check_file(path)
    if path.stat().st_size > MAX_JSON_BYTES:
        raise PydistError(f"{path} is over the limit of {MAX_JSON_BYTES} bytes")
    return json_object(path.read_bytes(), str(path))


def _read_header(path: Path) -> dict[str, Stored]:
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
        if dtype not in _DTYPES:
            raise PydistError(f"{path} holds {name} as {dtype}, a quantised dtype")
        tensor = Stored(str(path), 0, as_shape(shape, f"the shape of {name}"), _DTYPES[dtype])
        end -= tensor.nbytes
        tensors[name] = tensor._replace(offset_bytes=end)
    return dict(reversed(tensors.items()))


def _inside(folder: Path, name: object, source: Path) -> Path:
    """By its spelling alone: the hub's cache is made of links that leave the folder."""
    if not isinstance(name, str) or name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise PydistError(f"{source} names the file {name!r}, which is outside its folder")
    return folder / name


def shard_files(index: Path) -> dict[str, Path]:
    """The file of each tensor that an index lists."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise PydistError(f"{index} has no weight_map")
    return {name: _inside(index.parent, file, index) for name, file in weight_map.items()}


def _weights_file(folder: Path, config: Mapping[str, object] | None) -> Path | None:
    """The file that transformers would open, or else the folder's only candidate."""
    if config and config.get(EXPLICIT_WEIGHTS):
        return _inside(folder, config[EXPLICIT_WEIGHTS], folder / CONFIG)
    for name in (SINGLE, INDEX):
        if os.path.lexists(folder / name):
            return folder / name
    found = sorted(folder.glob("*.safetensors.index.json")) or sorted(folder.glob("*.safetensors"))
    if len(found) > 1 or any(re.search(r"-\d+-of-\d+", path.name) for path in found):
        raise PydistError(f"{folder} has {some(p.name for p in found)} but no {INDEX}")
    if not found and (pickles := [p.name for glob in _PICKLES for p in folder.glob(glob)]):
        raise PydistError(
            f"{folder} has {some(sorted(pickles))} but no safetensors file. pydist never "
            "unpickles; convert the model with from_pretrained and save_pretrained"
        )
    return found[0] if found else None


def read_folder(path: Path) -> tuple[dict[str, object] | None, dict[str, Stored] | None]:
    """The config and the stored tensors, each if present. `path` may also be one weights file."""
    folder = path if path.is_dir() else path.parent
    config = read_json(folder / CONFIG) if os.path.lexists(folder / CONFIG) else None
    file = _weights_file(folder, config) if path.is_dir() or path.name == CONFIG else path
    if config is not None:
        config = plain_config({key: v for key, v in config.items() if key != EXPLICIT_WEIGHTS})
    if file is None or file.suffix != ".json":
        return config, _read_header(file) if file else None
    files = shard_files(file)
    headers = {shard: _read_header(shard) for shard in dict.fromkeys(files.values())}
    for name, shard in files.items():
        if name not in headers[shard]:
            raise PydistError(f"{file} puts {name} in {shard.name}, which does not hold it")
    return config, {name: headers[shard][name] for name, shard in files.items()}


def read_model(path: PathLike, *, family: Family | None = None) -> ModelSpec:
    """The model in a folder or on the hub, from its config.json and its files' headers.

    Args:
        path: A folder, one safetensors file or a hub name.
        family: The architecture's table. With none, built in or given, the headers alone count.

    Raises:
        PydistError: A file is missing, broken or quantised, or lacks what the config calls for.

    Example:
        >>> module = torch.nn.Linear(3, 2, bias=False)
        >>> pydist.save_checkpoint("linear", pydist.layout_of(module), module)
        >>> pydist.read_model("linear").shapes
        {'weight': (2, 3)}
    """
    config, stored = read_folder(locate(path))
    if stored is None:
        if config is None:
            raise PydistError(f"{path} has neither {CONFIG} nor a safetensors file")
        return ModelSpec.from_hf_config(config, family=family)
    try:
        model, strays = stored_model(config, stored, family)
    except PydistError as error:
        raise PydistError(f"{path}: {error}") from None
    if strays:
        warnings.warn(
            f"{path} holds {some(strays)}, which its config does not call for", stacklevel=2
        )
    return model
