"""Tells whether an address is this machine's, without sending anything to the address."""

from __future__ import annotations

import socket
import sys

LOOPBACK = "127.0.0.1"
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
LOOPBACK_VARIABLES = {
    f"{name}_SOCKET_IFNAME": LOOPBACK_INTERFACE for name in ("GLOO", "NCCL", "TP")
}


def is_this_machine(host: str) -> bool:
    if host in (LOOPBACK, "localhost", "::1", socket.gethostname()):
        return True
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as probe:
            probe.bind(address)
    except (OSError, UnicodeError):
        return False
    return True
