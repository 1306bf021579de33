"""Replaces a folder's checkpoint so that a reader sees all of the old one or all of the new.

New shards get names that no old file has, and one rename then switches to them. That rename is of
config.json, which for a moment names a private copy of the new index: the config, the index and a
leftover model.safetensors could not otherwise change together.
"""

import fcntl
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from pydist.core.errors import PydistError
from pydist.core.models.config import in_strict_json, with_dtype
from pydist.shell.checkpoints.companions import Companions, claimed_dtype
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

_DRAFT = ".pydist-draft-"
_OURS = re.compile(r"model-\d+-of-\d+(-\w{8})?\.safetensors|model-\w{8}\.safetensors\.index\.json")


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _flush(folder: Path) -> None:
    with _opened(folder) as descriptor:
        os.fsync(descriptor)


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """A hidden folder for the new files, removed at the end, as are those of killed saves."""
    is_new = not folder.exists()
    if not is_new and not folder.is_dir():
        raise PydistError(f"{folder} is a file, and a checkpoint is a folder")
    folder.mkdir(parents=True, exist_ok=True)
    with _opened(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise PydistError(f"another process is saving to {folder}") from None
        except OSError:
            pass  # Some network file systems cannot lock a folder.
        for stale in folder.glob(f"{_DRAFT}*"):
            shutil.rmtree(stale, ignore_errors=True)
        draft = folder / f"{_DRAFT}{uuid.uuid4().hex[:8]}"
        draft.mkdir()
        try:
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            if is_new and not any(folder.iterdir()):
                folder.rmdir()


def shard_name(number: int, count: int) -> str:
    return f"model-{number + 1:05}-of-{count:05}.safetensors"


def _write(path: Path, data: bytes) -> Path:
    with writing(path), path.open("wb") as file:
        file.write(data)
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


def commit(
    draft: Path, files: Mapping[str, str], total_bytes: int, companions: Companions, dtype: str
) -> None:
    """Make the draft's shards the checkpoint. `files` gives each tensor's. Other files stay.

    With no new config the folder's own stays, and its dtype becomes `dtype`.
    """
    folder, token = draft.parent, draft.name.removeprefix(_DRAFT)
    old = {path for path in folder.iterdir() if _OURS.fullmatch(path.name)}
    with suppress(PydistError):
        listed = shard_files(folder / INDEX).values()
        old |= {path for path in listed if path.suffix == ".safetensors"}
    config = json.loads(companions.config_json or "null")
    if config is None and (folder / CONFIG).exists():
        config = read_json(folder / CONFIG)
        config = with_dtype(config, dtype) if claimed_dtype(config) else config

    names = {name: name for name in files.values()}
    if any(os.path.lexists(folder / name) for name in names):
        names = {name: name.replace(".safetensors", f"-{token}.safetensors") for name in names}
    weight_map = {tensor: names[name] for tensor, name in files.items()}
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}

    # Everything is written first, so that a full disk cannot stop the renames half-way.
    moves = []
    if guard := _index_of_lone_file(folder):
        moves.append((_write_json(draft / "guard", guard), INDEX))
    moves += [(draft / name, new) for name, new in names.items()]
    moves += [(_write(draft / name, data), name) for name, data in companions.files]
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
            _flush(folder)
        path.replace(folder / name)
    _flush(folder)
    (folder / SINGLE).unlink(missing_ok=True)
    for path, name in last_moves:
        path.replace(folder / name)
    _flush(folder)
    for path in old - {folder / name for name in names.values()}:
        path.unlink(missing_ok=True)
