"""Replaces a folder's checkpoint so that a reader sees all of the old one or all of the new.

New shards get names that no old file has, and one rename then switches to them. That rename is of
config.json, which for a moment names a private copy of the new index: the config, the index and a
leftover model.safetensors could not otherwise change together.
"""

import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from pydist.checkpoint.companions import AuxFiles, restated
from pydist.checkpoint.formats.training_state import INDEX_KEY, POINTER
from pydist.checkpoint.readers.folder import (
    CONFIG,
    EXPLICIT_WEIGHTS,
    INDEX,
    SINGLE,
    file_names,
    read_json,
    read_tensors,
    shard_files,
    weights_file,
)
from pydist.checkpoint.storage.draft import Draft
from pydist.checkpoint.storage.local import flush, write_file
from pydist.core.errors import PydistError
from pydist.core.models.config import in_strict_json, stated_dtype, with_dtype
from pydist.core.models.spec import ModelSpec

_OURS = re.compile(r"model-\d+-of-\d+(-\w{8})?\.safetensors|model-\w{8}\.safetensors\.index\.json")


def shard_name(number: int, count: int) -> str:
    return f"model-{number + 1:05}-of-{count:05}.safetensors"


def homes_of(files: Sequence[Collection[str]]) -> dict[str, str]:
    """Each tensor's file."""
    return {name: shard_name(at, len(files)) for at, file in enumerate(files) for name in file}


def _copy(source: Path, path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as file:
        return write_file(path, iter(partial(file.read, 1 << 20), b""))


def _json(value: Mapping[str, object]) -> bytes:
    return json.dumps(in_strict_json(dict(value)), indent=2, sort_keys=True).encode() + b"\n"


def _write_json(path: Path, value: Mapping[str, object]) -> Path:
    return write_file(path, [_json(value)])


def small_files(
    files: Mapping[str, str],
    total_bytes: int,
    companions: AuxFiles,
    model: ModelSpec,
    state: str | None = None,
) -> dict[str, bytes]:
    """What a new folder has beside its shards. The index comes last."""
    found = {name: text.encode("latin-1") for name, text in companions.files}
    if config := restated(json.loads(companions.config_json or "null"), model):
        found[CONFIG] = _json(config)
    return found | {INDEX: _json(_index(files, total_bytes, state))}


def _index_of_lone_file(folder: Path) -> dict[str, object] | None:
    """With no index, vLLM reads every safetensors file, and would mix old ones with new."""
    with suppress(PydistError):
        if INDEX not in (names := file_names(folder)) and (
            file := weights_file(folder, names, None)
        ):
            homes = {name: Path(tensor.file).name for name, tensor in read_tensors(file).items()}
            return {"metadata": {}, "weight_map": homes}
    return None


def _index(files: Mapping[str, str], total_bytes: int, state: str | None) -> dict[str, object]:
    metadata = {"total_size": total_bytes, **({INDEX_KEY: state} if state else {})}
    return {"metadata": metadata, "weight_map": dict(files)}


def _old_shards(folder: Path) -> set[Path]:
    """The files that the folder's index lists, and any that killed saves have left."""
    old = {path for path in folder.iterdir() if _OURS.fullmatch(path.name)}
    with suppress(PydistError):
        listed = shard_files(folder / INDEX).values()
        old |= {path for path in listed if path.suffix == ".safetensors"}
    return old


def commit_state_alone(draft: Draft, state: str) -> None:
    """Make a state that has no model the folder's. Any model that was there goes."""
    folder = draft.path.parent
    pointer = _write_json(draft.shards / POINTER, {"metadata": {INDEX_KEY: state}})
    if draft.in_place:
        return
    for path in (draft.path / state, pointer):
        path.replace(folder / path.name)
        flush(folder)
    for path in (folder / INDEX, folder / SINGLE, *_old_shards(folder)):
        path.unlink(missing_ok=True)


def commit(
    drafted: Draft,
    files: Mapping[str, str],
    total_bytes: int,
    companions: AuxFiles,
    carried: Mapping[str, Path],
    model: ModelSpec,
    state: str | None = None,
) -> None:
    """Make the draft's shards the checkpoint. `files` gives each tensor's. Other files stay.

    With no new config the folder's own stays, and it takes the dtype of `model`. `state` is a
    folder in the draft that becomes the checkpoint's training state.
    """
    draft, folder, token = drafted.path, drafted.path.parent, drafted.token
    if drafted.in_place:  # Readers take it for a checkpoint once it has an index.
        for name, source in carried.items():
            _copy(source, folder / name)
        for name, data in small_files(files, total_bytes, companions, model, state).items():
            write_file(folder / name, [data])
        return
    old = _old_shards(folder)
    config = json.loads(companions.config_json or "null")
    if config is None and (folder / CONFIG).exists():
        config = read_json(folder / CONFIG)
        config = with_dtype(config, model.dtype) if stated_dtype(config) else config
    config = restated(config, model)

    names = {name: name for name in files.values()}
    if any(os.path.lexists(folder / name) for name in names):
        names = {name: name.replace(".safetensors", f"-{token}.safetensors") for name in names}
    index = _index({tensor: names[name] for tensor, name in files.items()}, total_bytes, state)

    # Everything is written first, so that a full disk cannot stop the renames half-way.
    moves = [(draft / state, state)] if state else []
    if guard := _index_of_lone_file(folder):
        moves.append((_write_json(draft / "guard", guard), INDEX))
    moves += [(draft / name, new) for name, new in names.items()]
    moves += [
        (write_file(draft / name, [text.encode("latin-1")]), name)
        for name, text in companions.files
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
