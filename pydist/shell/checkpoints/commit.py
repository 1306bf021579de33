"""Replaces a folder's checkpoint so that a reader sees all of the old one or all of the new.

New shards get names that no old file has, and one rename then switches to them. That rename is of
config.json, which for a moment names a private copy of the new index: the config, the index and a
leftover model.safetensors could not otherwise change together.
"""

import json
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pydist.core.errors import PydistError
from pydist.core.models.config import in_strict_json, with_dtype
from pydist.core.models.spec import ModelSpec
from pydist.shell.checkpoints.companions import Companions, claimed_dtype, restated
from pydist.shell.checkpoints.draft import PREFIX, flush
from pydist.shell.checkpoints.folder import (
    CONFIG,
    EXPLICIT_WEIGHTS,
    INDEX,
    SINGLE,
    file_names,
    read_json,
    read_tensors,
    shard_files,
    weights_file,
    writing,
)

_OURS = re.compile(r"model-\d+-of-\d+(-\w{8})?\.safetensors|model-\w{8}\.safetensors\.index\.json")


def shard_name(number: int, count: int) -> str:
    return f"model-{number + 1:05}-of-{count:05}.safetensors"


def _write(path: Path, data: bytes) -> Path:
    with writing(path), path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    return path


def _copy(source: Path, path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with writing(path), source.open("rb") as old, path.open("wb") as file:
        shutil.copyfileobj(old, file)
        file.flush()
        os.fsync(file.fileno())
    return path


def _write_json(path: Path, value: Mapping[str, object]) -> Path:
    text = json.dumps(in_strict_json(dict(value)), indent=2, sort_keys=True)
    return _write(path, f"{text}\n".encode())


def _index_of_lone_file(folder: Path) -> dict[str, object] | None:
    """With no index, vLLM reads every safetensors file, and would mix old ones with new."""
    with suppress(PydistError):
        if INDEX not in (names := file_names(folder)) and (
            file := weights_file(folder, names, None)
        ):
            homes = {name: Path(tensor.file).name for name, tensor in read_tensors(file).items()}
            return {"metadata": {}, "weight_map": homes}
    return None


def finish_in_place(
    folder: Path,
    files: Mapping[str, str],
    total_bytes: int,
    companions: Companions,
    carried: Mapping[str, Path],
    model: ModelSpec,
) -> None:
    """Readers take the folder for a checkpoint once it has an index, so that comes last."""
    for name, text in companions.files:
        _write(folder / name, text.encode("latin-1"))
    for name, source in carried.items():
        _copy(source, folder / name)
    if config := restated(json.loads(companions.config_json or "null"), model):
        _write_json(folder / CONFIG, config)
    _write_json(folder / INDEX, _index(files, total_bytes))


def _index(files: Mapping[str, str], total_bytes: int) -> dict[str, object]:
    return {"metadata": {"total_size": total_bytes}, "weight_map": dict(files)}


def commit(
    draft: Path,
    files: Mapping[str, str],
    total_bytes: int,
    companions: Companions,
    carried: Mapping[str, Path],
    model: ModelSpec,
) -> None:
    """Make the draft's shards the checkpoint. `files` gives each tensor's. Other files stay.

    With no new config the folder's own stays, and it takes the dtype of `model`.
    """
    folder, token = draft.parent, draft.name.removeprefix(PREFIX)
    old = {path for path in folder.iterdir() if _OURS.fullmatch(path.name)}
    with suppress(PydistError):
        listed = shard_files(folder / INDEX).values()
        old |= {path for path in listed if path.suffix == ".safetensors"}
    config = json.loads(companions.config_json or "null")
    if config is None and (folder / CONFIG).exists():
        config = read_json(folder / CONFIG)
        config = with_dtype(config, model.dtype) if claimed_dtype(config) else config
    config = restated(config, model)

    names = {name: name for name in files.values()}
    if any(os.path.lexists(folder / name) for name in names):
        names = {name: name.replace(".safetensors", f"-{token}.safetensors") for name in names}
    index = _index({tensor: names[name] for tensor, name in files.items()}, total_bytes)

    # Everything is written first, so that a full disk cannot stop the renames half-way.
    moves = []
    if guard := _index_of_lone_file(folder):
        moves.append((_write_json(draft / "guard", guard), INDEX))
    moves += [(draft / name, new) for name, new in names.items()]
    moves += [
        (_write(draft / name, text.encode("latin-1")), name) for name, text in companions.files
    ]
    for name, source in carried.items():
        moves.append((_copy(source, draft / "carried" / name), name))
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    last_moves = []
    if config is not None:
        config = {key: value for key, value in config.items() if key != EXPLICIT_WEIGHTS}
        private = f"model-{token}.safetensors.index.json"
        moves.append((_write_json(draft / private, index), private))
        moves.append((_write_json(draft / "switch", {**config, EXPLICIT_WEIGHTS: private}), CONFIG))
        last_moves.append((_write_json(draft / CONFIG, config), CONFIG))
        old.add(folder / private)
    moves.append((_write_json(draft / INDEX, index), INDEX))

    for path, name in moves:
        if name in (CONFIG, INDEX):
            flush(folder)
        path.replace(folder / name)
    flush(folder)
    (folder / SINGLE).unlink(missing_ok=True)
    for path, name in last_moves:
        path.replace(folder / name)
    flush(folder)
    for path in old - {folder / name for name in (*names.values(), *carried)}:
        path.unlink(missing_ok=True)
