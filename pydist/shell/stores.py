"""A store that listens on one address. Left to itself, torch's listens on every interface."""

import ipaddress
import socket
from datetime import timedelta

import torch.distributed as dist

_LOOPBACK_FOR_EVERY_INTERFACE = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def dialled_as(host: str) -> str:
    """Where a process of this machine reaches a store that listens on `host`."""
    return _LOOPBACK_FOR_EVERY_INTERFACE.get(host, host)


def address_of(host: str) -> str:
    """The IP address that a name has on this machine, in IPv4 if it has one. Raises OSError."""
    entries = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    ipv4_entries = [entry for entry in entries if entry[0] == socket.AF_INET]
    *_, socket_address = (ipv4_entries or entries)[0]
    return str(socket_address[0])


def serve_store(
    address: str, port: int, timeout: timedelta, *, multi_tenant: bool = False
) -> dist.TCPStore:
    """Listens until the result is dropped. Raises OSError if the port cannot be had.

    With `multi_tenant`, a later store of this process that asks for the port shares this server.
    """
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, port), family=family, dualstack_ipv6=address == "::")
    return dist.TCPStore(
        dialled_as(address),
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        multi_tenant=multi_tenant,
        master_listen_fd=listener.detach(),
    )
