"""Several hosts on one machine, as network namespaces. It needs root and iproute2."""

import ctypes
import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from benchmarks.measure import check


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


@contextmanager
def on_a_switch(count: int, megabits: int | None = None) -> Iterator[list[str]]:
    """Make `count` hosts that one switch joins, and yield the names of their namespaces.

    Their addresses begin at 192.0.2.1, and each has a link called `wire`. `megabits` limits both
    directions of each link.
    """
    switch, *hosts = (f"pydist-{os.getpid()}-{number}" for number in range(count + 1))
    with ExitStack() as cleanup:
        for name in (switch, *hosts):
            _run(f"ip netns add {name}")
            cleanup.callback(_run, f"ip netns delete {name}")
        _run(f"ip -n {switch} link add switch up type bridge")
        for number, host in enumerate(hosts, 1):
            _run(f"ip -n {host} link add wire type veth peer name port{number} netns {switch}")
            _run(f"ip -n {switch} link set port{number} master switch up")
            _run(f"ip -n {host} address add 192.0.2.{number}/24 dev wire")
            _run(f"ip -n {host} link set wire up")
            _run(f"ip -n {host} link set lo up")
            if megabits:
                limit = f"root tbf rate {megabits}mbit burst 256kb latency 20ms"
                _run(f"tc -n {host} qdisc add dev wire {limit}")
                _run(f"tc -n {switch} qdisc add dev port{number} {limit}")
        yield hosts


def enter(host: str) -> None:
    """Move this thread into a host's namespace."""
    with open(f"/run/netns/{host}") as namespace:
        check(ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0, "entering a namespace")
