"""Opens and reserves ports: for the editor, for ranks that join `serve`, and for torch's store."""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import re
import socket
import sys
from collections.abc import Iterator

from distdebug.model.addresses import LOOPBACK
from distdebug.model.errors import UsageError
from distdebug.model.ranks import as_count
from distdebug.model.spec import DEFAULT_PORT

_PORTS_TO_TRY = 200


def listen_for_editor(host: str, port: int | None) -> socket.socket:
    """Listen on `port`, or if it is None, on the first free port from the default upward."""
    candidates = range(DEFAULT_PORT, DEFAULT_PORT + _PORTS_TO_TRY) if port is None else [port]
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for candidate in candidates:
        try:
            return socket.create_server((host, candidate), family=family)
        except (OSError, UnicodeError, TypeError) as error:
            number = getattr(error, "errno", None)
            if number == errno.EACCES:
                raise UsageError(
                    f"port {candidate} needs root; choose a --port above 1023"
                ) from None
            if number != errno.EADDRINUSE:
                raise UsageError(
                    f"cannot listen on {host!r}; give --debug-host an address of this machine"
                ) from None
    if port is None:
        raise UsageError(f"ports {DEFAULT_PORT}-{candidates[-1]} are all in use; choose a --port")
    raise UsageError(f"port {port} is in use; choose another --port, or end what is using it")


def listen_for_ranks(address: str | None) -> socket.socket:
    """Listen for `distdebug join` on `address`, which is HOST, HOST:PORT or [IPV6]:PORT."""
    host, port = address or LOOPBACK, "0"
    if found := re.fullmatch(r"(\[.*\]|[^:]*):([^:]*)", host):
        host, port = found[1] or LOOPBACK, found[2]
    number = as_count(port)
    if number is None or number > 65535:
        raise UsageError(f"--address needs a port from 0 to 65535, not {port[:40]!r}")
    host = host.strip("[]")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, number), family=family, backlog=socket.SOMAXCONN)
    except (OSError, UnicodeError, TypeError) as error:
        if getattr(error, "errno", None) in (errno.EADDRINUSE, errno.EACCES):
            raise UsageError(f"port {number} cannot be had; give --address another") from None
        raise UsageError(
            f"cannot listen on {host[:80]!r}; give --address one of this machine's, or 0.0.0.0"
        ) from None


def ways_to_reach(bound: str) -> list[str]:
    """Return the addresses at which a listener on `bound` may be reached, the likeliest first."""
    if not ipaddress.ip_address(bound).is_unspecified:
        return [bound]
    import psutil

    family = socket.AF_INET6 if ":" in bound else socket.AF_INET
    own = [
        a.address for found in psutil.net_if_addrs().values() for a in found if a.family == family
    ]
    return [socket.gethostname(), *sorted((a for a in own if "%" not in a), key=is_loopback)]


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@contextlib.contextmanager
def reserve_store_port(wanted: int | None) -> Iterator[int]:
    """Keep a port from other launches for the whole job.

    On Linux a bound socket that does not listen keeps the kernel from handing the port out, yet
    lets rank 0 bind it too. Elsewhere it would shut rank 0 out, so it is closed at once.
    """
    with socket.socket() as holder, socket.socket(socket.AF_UNIX) as lock:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            holder.bind((LOOPBACK, wanted or 0))
            port: int = holder.getsockname()[1]
            if sys.platform == "linux":
                lock.bind(f"\0distdebug-store-{port}")  # two launches may name the same port
            else:
                holder.close()
        except OSError as error:
            raise UsageError(
                f"cannot use port {wanted} for the store ({error.strerror}); "
                "leave --master-port out, and distdebug picks a free one"
            ) from None
        yield port
