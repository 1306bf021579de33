"""A model on the Hugging Face hub as a `Storage`. No more of it is downloaded than is needed."""

import glob
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from pydist.checkpoint.formats.urls import without_secrets
from pydist.checkpoint.storage.local import LocalStorage
from pydist.core.errors import PydistError


class HubStorage(LocalStorage):
    """One commit of a hub model, as a folder in the hub client's cache. It is only ever read.

    The folder has the files that were downloaded. The others can be asked about over the network.
    """

    def __init__(self, repository: str, snapshot: Path) -> None:
        super().__init__(snapshot)
        self.repository = repository
        # A snapshot is named after its commit. Asking for that commit, and not for the branch,
        # keeps a branch that moves meanwhile from mixing two versions.
        self.commit = snapshot.name

    @classmethod
    def download(
        cls,
        repository: str,
        revision: int | str | None,
        patterns: Sequence[str],
        exceptions: Sequence[str],
    ) -> Self:
        """Fetch the files that match one of `patterns` and none of `exceptions`."""
        with _hub_client(repository) as hub:
            snapshot = hub.snapshot_download(
                repository,
                revision=None if revision is None else str(revision),
                allow_patterns=list(patterns),
                ignore_patterns=list(exceptions),
                token=_token(hub),
            )
            return cls(repository, Path(snapshot))

    def download_missing(self, keys: Iterable[str]) -> None:
        """Fetch those of this commit's files that are not here yet. The keys are no patterns."""
        missing = [glob.escape(key) for key in dict.fromkeys(keys) if not self.exists(key)]
        if missing:
            self.download(self.repository, self.commit, missing, ())

    def has_remote_file(self, key: str) -> bool:
        """Whether the commit has a file, downloaded or not."""
        with _hub_client(self.repository) as hub:
            return bool(
                hub.file_exists(self.repository, key, revision=self.commit, token=_token(hub))
            )

    def remote_header(self, key: str) -> dict[str, tuple[Sequence[int], str]]:
        """The shape and the safetensors dtype of each tensor in a file, in the file's order.

        Only the first bytes of the file are fetched.
        """
        with _hub_client(self.repository) as hub:
            metadata = hub.parse_safetensors_file_metadata(
                self.repository, key, revision=self.commit, token=_token(hub)
            )
            tensors = sorted(metadata.tensors.items(), key=lambda item: item[1].data_offsets)
            return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors}


def _token(hub: Any) -> Literal[False] | None:
    """The client's `token` argument: False withholds the user's token, and None sends it.

    It is withheld from a mirror that is reached by plain HTTP through a proxy, which would read it.
    """
    endpoint = urlsplit(hub.constants.ENDPOINT)
    host = endpoint.netloc.rpartition("@")[2]
    has_proxy = bool(getproxies().keys() & {"http", "all"})
    is_proxied = has_proxy and not proxy_bypass(host)
    return False if endpoint.scheme == "http" and is_proxied else None


@contextmanager
def _hub_client(repository: str) -> Iterator[Any]:
    """Yield the module `huggingface_hub`, and raise its errors as a `PydistError`."""
    try:
        import huggingface_hub
    except ImportError:
        raise PydistError(
            f"{repository} is no folder; for a hub name, install pydist's `hub` extra"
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
        raise PydistError(
            f"{repository} is no folder, and the hub did not serve it: {reason}"
        ) from None
