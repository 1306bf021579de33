"""Which key a trainer shows to which server. No message here ever holds a key."""

import os
from collections.abc import Mapping
from typing import TypeAlias

from pydist.core.errors import PydistError
from pydist.serving.http import url_of

ApiKey: TypeAlias = str | Mapping[str, str] | None
"""One key for all servers, or a mapping from URL to key. The default is PYDIST_API_KEY."""

KEY_VARIABLE = "PYDIST_API_KEY"


def key_for(url: str, api_key: ApiKey) -> str:
    """The key of the server at `url`, which is spelt as `url_of` gives it. Empty if it has none."""
    key = _keys_by_url(api_key).get(url) if isinstance(api_key, Mapping) else api_key
    if key is None:
        key = os.environ.get(KEY_VARIABLE, "")
    if not isinstance(key, str):
        raise PydistError(
            f"api_key must be a str, or a mapping from URL to str, not {type(key).__name__}"
        )
    # A key that was read from a file ends in a newline.
    return key.strip()


def _keys_by_url(keys: Mapping[str, str]) -> dict[str, str]:
    """The same mapping, with each URL in the one spelling that engines are known by."""
    keys_by_url: dict[str, str] = {}
    for given_url, key in keys.items():
        try:
            url = url_of(given_url)
        except (PydistError, TypeError, AttributeError):
            # The usual error quotes the text, which is a key if the mapping is the wrong way round.
            raise PydistError("api_key must map URLs like http://host:8000 to keys") from None
        if keys_by_url.setdefault(url, key) != key:
            raise PydistError(f"api_key gives two keys for {url}; give one")
    return keys_by_url
