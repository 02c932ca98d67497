"""Loopback ports for the sandbox's servers."""

import random
import socket
from collections.abc import Iterator

from backstop_core.errors import BackstopError

BLOCK = 250
BLOCKS = range(10_250, 32_500, BLOCK)
"""Below the ephemeral range, so that no outgoing connection takes a port before its server starts."""
_claims: list[socket.socket] = []


def _can_bind(probe: socket.socket, address: str | tuple[str, int]) -> bool:
    try:
        probe.bind(address)
    except OSError:
        return False
    return True


def _unused() -> Iterator[int]:
    """A port may wait minutes for its server, so each process claims whole blocks, by names that die with it."""
    for first in random.sample(BLOCKS, len(BLOCKS)):
        _claims.append(claim := socket.socket(socket.AF_UNIX))
        if _can_bind(claim, f"\0gpu-backstop-ports-{first}"):
            yield from range(first, first + BLOCK)


_ports = _unused()


def free_port() -> int:
    for port in _ports:
        with socket.socket() as probe:
            if _can_bind(probe, ("127.0.0.1", port)):
                return port
    raise BackstopError("no loopback port is left for the sandbox")


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
