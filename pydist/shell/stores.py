"""torch's key-value stores, through which ranks find one another, and their network addresses.

Every TCPStore that pydist makes comes from `serve_store` or `dial_store`.
"""

import ipaddress
import socket
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

_LOOPBACK_FOR_EVERY_INTERFACE = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def serve_store(
    address: str, port: int, timeout: timedelta, *, multi_tenant: bool = False
) -> dist.TCPStore:
    """Serve a store on one address, until the result is dropped.

    Left to itself, torch listens on every interface, so it is handed a socket that is bound.

    Args:
        address: Where to listen. "0.0.0.0" and "::" mean every interface.
        port: 0 takes a free one, which the result's `port` then gives.
        timeout: For the store's own waits.
        multi_tenant: A later store of this process that asks for the port shares this server.

    Raises:
        OSError: The address or the port cannot be had.
    """
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, port), family=family, dualstack_ipv6=address == "::")
    bound_port = listener.getsockname()[1]
    return dist.TCPStore(
        dialled_as(address),
        bound_port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        multi_tenant=multi_tenant,
        master_listen_fd=listener.detach(),
    )


def dial_store(host: str, port: int, timeout: timedelta) -> dist.TCPStore:
    """Connect to a store that another process serves. Raises RuntimeError if that fails.

    torch tries a closed port again and again, and may go on well past the timeout.
    """
    return dist.TCPStore(host, port, timeout=timeout, wait_for_workers=False)


def peek(store: dist.Store, key: str) -> str:
    """A key's value, or "" if the key is absent. Unlike `store.get`, it does not wait for it."""
    if not store.check([key]):
        return ""
    return store.get(key).decode(errors="replace")


def is_ip_address(host: str) -> bool:
    """Whether a host is given by its address, and not by a name."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_loopback(address: str) -> bool:
    """Whether an IP address is one that no other host reaches."""
    return ipaddress.ip_address(address).is_loopback


def dialled_as(host: str) -> str:
    """Where a process of this machine reaches a store that listens on `host`."""
    return _LOOPBACK_FOR_EVERY_INTERFACE.get(host, host)


def address_of(host: str) -> str:
    """The IP address that a name has on this machine, in IPv4 if it has one. Raises OSError."""
    entries = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    ipv4_entries = [entry for entry in entries if entry[0] == socket.AF_INET]
    *_, socket_address = (ipv4_entries or entries)[0]
    return str(socket_address[0])


class PathEnds(NamedTuple):
    """The IP addresses at the two ends of the network path to a host."""

    local: str
    remote: str


def ends_towards(host: str) -> PathEnds | None:
    """The ends of the path to a host, in IPv4 if it has that, or None if there is no path."""
    with suppress(OSError):
        entries = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
        ipv4_entries = [entry for entry in entries if entry[0] == socket.AF_INET]
        family, socket_type, _, _, socket_address = (ipv4_entries or entries)[0]
        # Connecting a datagram socket chooses an interface, and sends nothing.
        with socket.socket(family, socket_type) as probe:
            probe.connect(socket_address)
            return PathEnds(local=probe.getsockname()[0], remote=str(socket_address[0]))
    return None


def ends_towards_store(store: dist.Store) -> PathEnds | None:
    """The ends of the path to a store's server, or None if it is no TCPStore."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return ends_towards(store.host) if isinstance(store, dist.TCPStore) else None
