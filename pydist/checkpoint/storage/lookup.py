"""Turns a name that a user has given into a storage. It may be a path, a URL or a hub name."""

import os
import re
from collections.abc import Sequence
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path

from pydist.checkpoint.formats.file_names import ADAPTER_CONFIG, CONFIG, INDEX
from pydist.checkpoint.formats.urls import StoreUrl, without_secrets
from pydist.checkpoint.storage.base import PathLike, Storage
from pydist.checkpoint.storage.hub import HubStorage
from pydist.checkpoint.storage.local import LocalStorage, translating_os_errors
from pydist.core.errors import PydistError

_DEFAULT_TIMEOUT = timedelta(minutes=30)
_URL_START = re.compile(r"\s*[A-Za-z][A-Za-z0-9+]+:/")
"""One slash is enough, because `Path` makes one slash of a URL's two."""
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def is_url(place: PathLike) -> bool:
    return bool(_URL_START.match(os.fspath(place)))


def open_storage(place: PathLike, timeout: timedelta = _DEFAULT_TIMEOUT) -> Storage:
    """The storage at a path or a URL. It need not exist yet."""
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


def local_path(path: PathLike, revision: int | str | None = None) -> Path | None:
    """The file or folder that a name stands for, or None if it can only be a hub name."""
    local = Path(path).expanduser()
    with translating_os_errors(local):
        exists = local.exists()
    if exists:
        if revision is not None:
            raise PydistError(
                f"{path} is on this machine, and revision= is for hub names and published versions"
            )
        return local
    if isinstance(path, str) and _HUB_NAME.fullmatch(path):
        return None
    raise PydistError(f"{without_secrets(path)} does not exist")


def open_hub_model(
    name: str,
    *,
    weights: bool = True,
    revision: int | str | None = None,
    also: Sequence[str] = (),
    but: Sequence[str] = (),
) -> HubStorage:
    """Download a hub model's config and index, and with `weights` its shards.

    `also` has the patterns of further files to fetch, and `but` the patterns of exceptions.
    """
    patterns = [CONFIG, INDEX, ADAPTER_CONFIG]
    if weights:
        patterns.append("model*.safetensors")
    return HubStorage.download(name, revision, [*patterns, *also], but)


def locate(
    path: PathLike,
    *,
    weights: bool = True,
    revision: int | str | None = None,
    also: Sequence[str] = (),
) -> Path:
    """A local path as it is, or the folder to which `open_hub_model` has downloaded a hub name."""
    local = local_path(path, revision)
    if local is not None:
        return local
    return open_hub_model(str(path), weights=weights, revision=revision, also=also).root
