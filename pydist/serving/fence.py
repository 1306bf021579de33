"""A fence in an engine's prefix cache, which keeps later requests from what older weights cached.

Emptying a cache takes the KV of running requests with it. A *fence* leaves the cache as it is, and
changes the keys instead. An engine finds a prefix by its tokens and by a salt, which clients use to
keep their prefixes apart. Behind a fence, a request's salt also names the weights:

- A request that holds KV keeps its salt. So whatever it caches later, over its old KV, is filed
  with the old entries.
- A request that holds none gets the newest salt before it looks anything up. It may be new, or have
  waited since before the fence, or have been preempted at any time.

Nothing hits the old entries again, and the engine evicts them as it needs the room. A hybrid
model's recurrent state is filed under the same keys, and so is behind the fence too.

A fence is for the base model, and then holds for all requests, or for one LoRA adapter's requests.
"""

import secrets


class CacheFence:
    """The salts of an engine's weights. Each kind of engine has a subclass that applies them."""

    def __init__(self) -> None:
        self._salts: dict[str, str] = {}
        """By adapter. "" is the base model."""

    def put_up(self, adapter: str = "", salt: str | None = None) -> None:
        """Keep requests that hold no KV from all that these weights have cached so far.

        Call it once the old weights have run for the last time, and before the new ones run.

        Args:
            adapter: The adapter whose weights change, or "" for the base model.
            salt: A text that no earlier fence has had, for processes that must agree on it. By
                default it is random, so that no client's own salt can be mistaken for it.
        """
        self._salts[adapter] = salt or new_salt()

    def salted(self, own_salt: str | None, adapter: str) -> str | None:
        """The salt of a request that begins now, from its client's salt and its adapter, or ""."""
        base_salt = self._salts.get("", "")
        adapter_salt = self._salts.get(adapter, "") if adapter else ""
        if not base_salt and not adapter_salt:
            return own_salt
        # The engines read the beginning of some salts, so the fence's part comes last.
        return f"{own_salt or ''}|pydist:{base_salt}:{adapter_salt}"


def new_salt() -> str:
    """A salt that no fence has had before."""
    return secrets.token_hex(8)


def keep_kv_refusal(why_no_fence: str | None) -> str | None:
    """An engine's `Profile.cannot_keep_kv`, from why a fence would not hold in it."""
    if why_no_fence is None:
        return None
    return (
        f"with keep_kv_cache=True, later requests could hit what older weights have cached, since "
        f"{why_no_fence}; update without keep_kv_cache"
    )
