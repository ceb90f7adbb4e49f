"""Keeps torch's store on loopback, and reports each rendezvous to the launcher."""

from __future__ import annotations

import contextlib
import itertools
import os
import socket
import sys
import time
from collections.abc import Iterator
from typing import Any

from distdebug.model.addresses import LOOPBACK, is_this_machine
from distdebug.model.messages.from_rank import KeepingStore, RendezvousBegun, RendezvousEnded
from distdebug.model.rank_setup import LAUNCHED
from distdebug.model.snapshot import RendezvousArgs
from distdebug.rank.core import channel
from distdebug.rank.core.patching import Around, PatchedCall, c10d, hidden_from_compiler, observe

_STORE_PARAMETERS = (
    "self",
    "host_name",
    "port",
    "world_size",
    "is_master",
    "timeout",
    "wait_for_workers",
    "multi_tenant",
    "master_listen_fd",
    "use_libuv",
)
_LISTENER_SECONDS = 1.5
_attempts = itertools.count()
# This rank's store: a slower rank may need it after this rank has destroyed its group.
_hosted: list[Any] = []


def keep_store_on_loopback(torch: Any) -> None:
    """Give TCPStore a socket on loopback, since by default it listens on every interface."""

    def create(call: PatchedCall) -> None:
        host, port = call["host_name"], call["port"]
        if isinstance(host, str) and isinstance(port, int) and is_this_machine(host):
            call["host_name"] = LOOPBACK
            if not call["is_master"] and sys.platform == "linux":
                wait_for_listener(port, _LISTENER_SECONDS)
            needs_socket = call["is_master"] and call["master_listen_fd"] is None
            if needs_socket and _hosted and _hosted[0].port == port:
                drop_store()
            if needs_socket and (listener := _bind(port)):
                call["port"] = listener.getsockname()[1]
                call["master_listen_fd"] = listener.detach()
                if torch.__version__ < (2, 8):  # before 2.8, libuv cannot take a socket
                    call["use_libuv"] = False

    observe(c10d(torch).TCPStore, "__init__", create, _STORE_PARAMETERS)


def wait_for_listener(port: int, seconds: float) -> None:
    """Wait for the store's host. If torch finds none, it sleeps for about half a second.

    On Linux, a port that is only bound can be bound again, but not one that has a listener.
    """
    deadline = time.monotonic() + seconds
    with contextlib.suppress(OSError, OverflowError):
        while time.monotonic() < deadline:
            with socket.socket() as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind((LOOPBACK, port))
            time.sleep(0.01)


def _bind(port: int) -> socket.socket | None:
    try:
        return socket.create_server((LOOPBACK, port), backlog=socket.SOMAXCONN)
    except (OSError, OverflowError):
        return None  # torch shares a store that this process already hosts, or reports the error


def report_arguments(torch: Any) -> None:
    """Send each rendezvous's arguments to the launcher, which checks that the ranks agree."""

    def rendezvous(call: PatchedCall) -> Around:
        yield  # torch returns a generator, which has not yet tried to connect
        is_ours = channel.setup is not None and channel.setup.origin == LAUNCHED
        if is_ours and (arguments := _describe(call.arguments)):
            call.result = _following(call.result)
            channel.ask(RendezvousBegun(arguments))

    def new_group(_: PatchedCall) -> Around:
        try:
            yield
        finally:
            channel.send(RendezvousEnded())

    observe(torch.distributed.distributed_c10d, "rendezvous", rendezvous)
    observe(torch.distributed.distributed_c10d, "_new_process_group_helper", new_group)


@hidden_from_compiler
def _following(results: Iterator[tuple[Any, int, int]]) -> Iterator[tuple[Any, int, int]]:
    """Keep the store that this rank hosts, and tell the launcher if the rendezvous fails."""
    try:
        for store, rank, world_size in results:
            if rank == 0 and world_size > 1:
                _hosted[:] = [store]
            yield store, rank, world_size
    except Exception:
        channel.send(RendezvousEnded())
        raise


def drop_store() -> None:
    _hosted.clear()


def keep_store_for_others() -> None:
    if _hosted:
        with contextlib.suppress(KeyboardInterrupt):
            channel.ask(KeepingStore())


def place_in(call: dict[str, Any]) -> tuple[int, int] | None:
    """The rank and the world size in a rendezvous's arguments, URL or environment."""
    from urllib.parse import parse_qsl, urlparse

    try:
        query = dict(parse_qsl(urlparse(call["url"]).query))
        rank, world_size = (
            int(call[name])
            if call.get(name, -1) != -1
            else int(query.get(name) or os.environ[name.upper()])
            for name in ("rank", "world_size")
        )
    except (KeyError, ValueError, TypeError, AttributeError):
        return None  # torch reports these errors itself
    return rank, world_size


def _describe(call: dict[str, Any]) -> RendezvousArgs | None:
    from urllib.parse import urlparse

    if (place := place_in(call)) is None:
        return None
    try:
        url = urlparse(call["url"])
        if url.scheme == "env":
            host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        elif url.scheme == "tcp" and url.hostname and url.port:
            host, port = url.hostname, url.port
        else:
            return None
    except (KeyError, ValueError):
        return None
    multiprocessing = sys.modules.get("multiprocessing")
    has_children = bool(multiprocessing and multiprocessing.active_children())
    return RendezvousArgs(next(_attempts), *place, host, port, is_this_machine(host), has_children)
