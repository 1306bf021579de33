"""How the ranks of a connection show that they have its key, without sending it.

Whoever reaches a connection's port can read and write its store, and can dial the addresses that
gloo leaves there. Two checks keep such a process out:

1. gloo's addresses are signed, so a rank dials only a rank that has the key. Nobody can put
   themselves between two ranks by writing to the store.
2. Once gloo has connected them, each pair of ranks answer each other's fresh challenge, so a rank
   is dialled only by a rank that has the key.
"""

import hashlib
import hmac
import os
import secrets
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from pydist.copy.memory import CPU, as_array
from pydist.core.errors import PydistError, RankError

KEY_VARIABLE = "PYDIST_API_KEY"
_SIGNATURE_BYTES = 32
_CHALLENGE_TAG = 2


class SharedKey:
    """Signs claims with a secret that is derived from the user's key."""

    def __init__(self, api_key: str) -> None:
        # Signatures can be read from the store, so a slow hash makes guessing the key costly.
        key_bytes = api_key.encode(errors="surrogateescape")
        self._secret = hashlib.scrypt(key_bytes, salt=b"pydist.connect", n=1 << 14, r=8, p=1)

    def sign(self, *claim: str | int | bytes) -> bytes:
        """A claim's signature. Its first part names its purpose, so that it serves no other."""
        return hmac.digest(self._secret, repr(claim).encode(), "sha256")

    @property
    def fingerprint(self) -> str:
        """A digest of the key. It lets a rank with the wrong key say so, and admits nobody."""
        return self.sign("fingerprint").hex()[:16]


def shared_key(api_key: str | None) -> SharedKey | None:
    """The key that the caller gave, or else the environment's, if there is one."""
    if api_key is None:
        api_key = os.environ.get(KEY_VARIABLE)
        return SharedKey(api_key) if api_key else None
    if not isinstance(api_key, str) or not api_key:
        raise PydistError(f"api_key must be a string that is not empty, or None for {KEY_VARIABLE}")
    return SharedKey(api_key)


class SignedStore(dist.Store):
    """The methods of a store that gloo calls. A value is read only if a key holder wrote it."""

    def __init__(self, store: dist.Store, key: SharedKey, meeting_token: str) -> None:
        super().__init__()
        self._store = store
        self._key = key
        self._meeting_token = meeting_token

    def _signature(self, name: str, value: bytes) -> bytes:
        return self._key.sign("store", self._meeting_token, name, value)

    def set(self, name: str, value: Any) -> None:
        signed_value: Any = self._signature(name, value) + value
        self._store.set(name, signed_value)

    def get(self, name: str) -> bytes:
        signed_value = self._store.get(name)
        signature = signed_value[:_SIGNATURE_BYTES]
        value = signed_value[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, self._signature(name, value)):
            raise RuntimeError("a process that lacks the key has posed as a rank")
        return value

    def wait(self, *keys_and_timeout: Any) -> None:
        self._store.wait(*keys_and_timeout)


def _swap(gloo: Any, outgoing: Mapping[int, bytes], timeout: timedelta) -> dict[int, bytes]:
    """Send each peer its bytes, and return the same number of bytes from each."""
    inboxes = {}
    works = []
    for peer, data in outgoing.items():
        inboxes[peer] = torch.zeros(len(data), dtype=torch.uint8, device=CPU)
        message = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        works.append(gloo.recv([inboxes[peer]], peer, _CHALLENGE_TAG))
        works.append(gloo.send([message], peer, _CHALLENGE_TAG))
    for work in works:
        work.wait(timeout)
    return {peer: as_array(inbox).tobytes() for peer, inbox in inboxes.items()}


def challenge_peers(gloo: Any, key: SharedKey, meeting_token: str, timeout: timedelta) -> None:
    """Collective. Raises unless the far end of each of this rank's connections has the key."""
    rank = gloo.rank()
    peers = [peer for peer in range(gloo.size()) if peer != rank]

    def proof(prover: int, verifier: int, challenge: bytes) -> bytes:
        return key.sign("proof", meeting_token, prover, verifier, challenge)

    own_challenge = secrets.token_bytes(16)
    their_challenges = _swap(gloo, dict.fromkeys(peers, own_challenge), timeout)
    own_proofs = {peer: proof(rank, peer, their_challenges[peer]) for peer in peers}
    their_proofs = _swap(gloo, own_proofs, timeout)
    for peer in peers:
        if not hmac.compare_digest(their_proofs[peer], proof(peer, rank, own_challenge)):
            raise RankError(f"the process that joined as rank {peer} lacks the key", ranks=[peer])
