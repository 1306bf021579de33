"""Tells a hub name from a path, and fetches no more of a hub model than is needed."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from pydist.checkpoint.formats.checkpoint import Stored
from pydist.checkpoint.formats.urls import without_secrets
from pydist.checkpoint.readers import folder
from pydist.checkpoint.readers.folder import CONFIG, INDEX, PathLike
from pydist.checkpoint.storage.local import reading
from pydist.core.errors import PydistError

_HEADERS_AT_ONCE = 16


def local_path(path: PathLike, revision: int | str | None = None) -> Path | None:
    """None for a hub name."""
    local = Path(path).expanduser()
    with reading(local):
        exists = local.exists()
    if exists and revision is not None:
        raise PydistError(
            f"{path} is on this machine, and revision= is for hub names and published versions"
        )
    if not exists and not (isinstance(path, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", path)):
        raise PydistError(f"{without_secrets(path)} does not exist")
    return local if exists else None


def _token(hub: Any) -> Literal[False] | None:
    """The client's `token` argument: False withholds the user's token, and None sends it.

    It is withheld from a mirror that is reached by plain HTTP through a proxy, which would read it.
    """
    endpoint = urlsplit(hub.constants.ENDPOINT)
    has_proxy = bool(getproxies().keys() & {"http", "all"})
    is_proxied = has_proxy and not proxy_bypass(endpoint.netloc.rpartition("@")[2])
    return False if endpoint.scheme == "http" and is_proxied else None


@contextmanager
def _asking(name: object) -> Iterator[Any]:
    try:
        import huggingface_hub
    except ImportError:
        raise PydistError(
            f"{name} is no folder; for a hub name, install pydist's `hub` extra"
        ) from None
    try:
        yield huggingface_hub
    except PydistError:
        raise
    except Exception as error:  # The hub's errors vary with its version and its HTTP client.
        reason = without_secrets(error).strip().partition("\n")[0]
        if _token(huggingface_hub) is False:
            reason += (
                " (no token was sent, since HF_ENDPOINT is plain HTTP and a proxy would read it; "
                "add its host to no_proxy, or use https)"
            )
        # The client's error is not chained, as it quotes the endpoint with any password in it.
        raise PydistError(f"{name} is no folder, and the hub did not serve it: {reason}") from None


def locate(
    path: PathLike,
    *,
    weights: bool = True,
    revision: int | str | None = None,
    also: Sequence[str] = (),
    but: Sequence[str] = (),
) -> Path:
    """A local path as it is, or the folder to which a hub name has been downloaded.

    `also` has the patterns of further files to fetch, and `but` of exceptions.
    """
    if local := local_path(path, revision):
        return local
    patterns = [CONFIG, INDEX, folder.ADAPTER_CONFIG, *["model*.safetensors"] * weights, *also]
    with _asking(path) as hub:
        return Path(
            hub.snapshot_download(
                path,
                revision=None if revision is None else str(revision),
                allow_patterns=patterns,
                ignore_patterns=list(but),
                token=_token(hub),
            )
        )


def read_headers(
    name: str, revision: int | str | None
) -> tuple[dict[str, object] | None, dict[str, Stored] | None]:
    """As `read_folder`, by asking for the first bytes of each file that is not in the cache."""
    snapshot = locate(name, weights=False, revision=revision)
    names = folder.file_names(snapshot)
    config = folder.read_config(snapshot, names)
    # A snapshot is named after its commit, so a branch that moves meanwhile mixes nothing.
    commit = snapshot.name

    def header(file: Path) -> dict[str, Stored]:
        if file.exists():
            return folder.read_header(file)
        inside = file.relative_to(snapshot).as_posix()
        metadata = hub.parse_safetensors_file_metadata(
            name, inside, revision=commit, token=_token(hub)
        )
        found = metadata.tensors
        ordered = sorted(found.items(), key=lambda item: item[1].data_offsets)
        return {key: folder.stored_tensor(file, key, t.shape, t.dtype) for key, t in ordered}

    with _asking(name) as hub, ThreadPoolExecutor(_HEADERS_AT_ONCE) as pool:
        if (file := folder.weights_file(snapshot, names, config)) is None:
            if not hub.file_exists(name, folder.SINGLE, revision=commit, token=_token(hub)):
                return folder.without_file_name(config), None
            file = snapshot / folder.SINGLE
        stored = folder.read_tensors(file, lambda files: pool.map(header, files))
    return folder.without_file_name(config), stored
