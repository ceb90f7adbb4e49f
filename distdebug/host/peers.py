"""Finds which local user is on the other end of a TCP connection."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import struct
import sys

Endpoint = tuple[str, int]
_ESTABLISHED = "01"


def is_trusted(user: int) -> bool:
    return user in (0, os.geteuid())


def owner(local: Endpoint, remote: Endpoint) -> int | None:
    """Return the peer's user id, or None if it has closed already or cannot be identified."""
    wanted = (_normal(*remote), _normal(*local))
    return _from_kernel_tables(wanted) if sys.platform == "linux" else _from_processes(wanted)


def _from_kernel_tables(wanted: tuple[Endpoint, Endpoint]) -> int | None:
    port = f":{wanted[0][1]:04X}"
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError), open(table) as rows:
            for row in rows:
                fields = row.split()
                # The kernel shows a socket that its owner has closed as root's.
                is_candidate = fields[1].endswith(port) and fields[3] == _ESTABLISHED
                if is_candidate and (_parse(fields[1]), _parse(fields[2])) == wanted:
                    return int(fields[7])
    return None


def _parse(field: str) -> Endpoint:
    address, port = field.split(":")
    words = [int(address[i : i + 8], 16) for i in range(0, len(address), 8)]
    return _normal(struct.pack(f"={len(words)}I", *words), int(port, 16))


def _normal(address: str | bytes, port: int) -> Endpoint:
    parsed = ipaddress.ip_address(address)
    return str(getattr(parsed, "ipv4_mapped", None) or parsed), port


def _from_processes(wanted: tuple[Endpoint, Endpoint]) -> int | None:
    """Find the owner with psutil. Without root, that sees only this user's own processes."""
    import psutil

    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            for link in process.net_connections("tcp"):
                if (
                    link.laddr
                    and link.raddr
                    and (_normal(*link.laddr), _normal(*link.raddr)) == wanted
                ):
                    return process.uids().effective
    return None
