"""Turns a name that a user has given into a storage. It may be a path, a URL or a hub name."""

import os
import re
from collections.abc import Sequence
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path

from pydist.checkpoint.formats.file_names import (
    ADAPTER_CONFIG,
    CONFIG,
    EXPLICIT_WEIGHTS,
    INDEX,
    is_inside,
)
from pydist.checkpoint.formats.urls import StoreUrl, without_secrets
from pydist.checkpoint.storage.base import PathLike, Storage, ignoring_damage
from pydist.checkpoint.storage.hub import HubStorage
from pydist.checkpoint.storage.local import LocalStorage
from pydist.checkpoint.storage.paths import StoredPath
from pydist.core.errors import PydistError
from pydist.core.schema import json_object

_DEFAULT_TIMEOUT = timedelta(minutes=30)
_URL_START = re.compile(r"\s*[A-Za-z][A-Za-z0-9+]+:/")
"""One slash is enough, because `Path` makes one slash of a URL's two."""
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def is_url(place: PathLike) -> bool:
    if isinstance(place, StoredPath):
        return place.storage.is_remote
    return bool(_URL_START.match(os.fspath(place)))


def open_storage(place: PathLike, timeout: timedelta = _DEFAULT_TIMEOUT) -> Storage:
    """The storage at a path or a URL. It need not exist yet."""
    if isinstance(place, StoredPath):
        return place.as_storage()
    text = os.fspath(place)
    if not text.strip():
        raise PydistError("the place is empty; give a folder or an object store's URL")
    if not is_url(text):
        return LocalStorage(Path(text).expanduser())

    scheme, _, rest = text.strip().partition(":")
    if scheme.lower() == "file":
        return LocalStorage(Path("/", rest.lstrip("/")))
    if scheme.lower() == "memory":
        raise PydistError(f"no reader could see {place}; give a folder or an object store's URL")

    url = StoreUrl.parse(text)
    if not find_spec("obstore"):
        raise PydistError(f"{url} is a URL; for an object store, install pydist's `store` extra")
    from pydist.checkpoint.storage.bucket import BucketStorage

    return BucketStorage(url, timeout)


def stored_path(place: PathLike, timeout: timedelta = _DEFAULT_TIMEOUT) -> StoredPath:
    """The file or folder at a path or a URL. It need not exist yet."""
    if isinstance(place, StoredPath):
        return place
    storage = open_storage(place, timeout)
    # The path is given the whole of its storage, so that it has a name and a parent.
    if isinstance(storage, LocalStorage):
        return StoredPath(LocalStorage(Path()), str(storage.root))
    from pydist.checkpoint.storage.bucket import BucketStorage

    assert isinstance(storage, BucketStorage)
    return StoredPath(storage.whole_bucket(), storage.prefix)


def absolute_path(place: PathLike, timeout: timedelta = _DEFAULT_TIMEOUT) -> StoredPath:
    """As `stored_path`, but it stays the same place if the working directory changes."""
    path = stored_path(place, timeout)
    return path if path.on_disk is None else stored_path(path.on_disk.absolute())


def find_path(
    name: PathLike,
    *,
    weights: bool = True,
    revision: int | str | None = None,
    also: Sequence[str] = (),
    but: Sequence[str] = (),
) -> StoredPath:
    """The file or folder that a name stands for, which must exist. A hub model is downloaded.

    Args:
        name: A path, a URL or a hub name.
        weights: Whether to download a hub model's shards, besides its config and its index.
        revision: A hub model's branch, tag or commit.
        also: Patterns of further files to download.
        but: Patterns of files not to download.
    """
    path = stored_path(name)
    if path.exists():
        return path
    if path.storage.is_remote:
        raise PydistError(
            f"{path} does not exist: nothing has been saved there, and no version has been "
            "published in it"
        )
    if not isinstance(name, str) or not _HUB_NAME.fullmatch(name):
        raise PydistError(f"{without_secrets(name)} does not exist")

    patterns = [CONFIG, INDEX, ADAPTER_CONFIG, *also]
    if weights:
        patterns += ["model*.safetensors", "shard-*-model-*.safetensors"]
    hub = HubStorage.download(name, revision, patterns, but)

    # The config may name another file or index than the usual, and an index may name any shards.
    folder = StoredPath(hub)
    explicit = _json_in(folder / CONFIG).get(EXPLICIT_WEIGHTS)
    index = explicit if isinstance(explicit, str) and is_inside(explicit) else INDEX
    if index != INDEX and (weights or index.endswith(".json")):
        hub.download_missing([index])
    if weights and index.endswith(".json"):
        shards = _json_in(folder / index).get("weight_map")
        if isinstance(shards, dict):
            hub.download_missing(shard for shard in shards.values() if is_inside(shard))
    return folder


def _json_in(file: StoredPath) -> dict[str, object]:
    """The object in a file. It is for the reader to say why there is none."""
    with ignoring_damage():
        return json_object(file.read_bytes(), str(file))
    return {}


def locate(
    name: PathLike,
    *,
    weights: bool = True,
    revision: int | str | None = None,
    also: Sequence[str] = (),
) -> Path:
    """As `find_path`, for a caller that needs the files on this machine."""
    return Path(find_path(name, weights=weights, revision=revision, also=also))
