"""The socket in the job's private folder at which followed processes ask to join the job.

Only the job's user can enter that folder, so no other user's process can join.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import Callable, Iterator
from typing import NamedTuple

from distdebug.model.decoding import decode
from distdebug.model.following import Arrival
from distdebug.model.handshake import RankInfo
from distdebug.model.paths import CHILDREN_SOCKET, HOOK_FILE, HOOK_FOLDER, socket_address

_MAX_PIPES = 3
_MAX_ARRIVAL_BYTES = 8192


class Child(NamedTuple):
    """A process that asks to join, as a rank or as a rank's worker."""

    arrival: Arrival
    connection: socket.socket
    pipes: list[int]  # the child's faulthandler, and under `run` its stdout and stderr

    @property
    def info(self) -> RankInfo:
        own = self.arrival
        # A rank that works on a thread of its own is a framework's worker, such as Ray's.
        return RankInfo(
            own.rank, own.local_rank, own.world_size, "", own.pid, own.thread, 0, bool(own.thread)
        )

    def refuse(self) -> None:
        self.connection.close()
        for descriptor in self.pipes:
            os.close(descriptor)


@contextlib.contextmanager
def listening(folder: str, admit: Callable[[Child], None]) -> Iterator[None]:
    """Put the socket in the job's folder, with the hook that leads processes to it."""
    loop = asyncio.get_running_loop()

    def accept() -> None:
        with contextlib.suppress(OSError):
            connection = server.accept()[0]
            loop.add_reader(connection, read, connection)

    def read(connection: socket.socket) -> None:
        loop.remove_reader(connection)
        try:
            # The arrival is one line. A worker's first message may follow it at once.
            line = connection.recv(_MAX_ARRIVAL_BYTES, socket.MSG_PEEK).partition(b"\n")[0]
            arrival = decode(Arrival, json.loads(line))
            pipes = socket.recv_fds(connection, len(line) + 1, _MAX_PIPES)[1]
        except (OSError, ValueError):
            connection.close()
            return
        admit(Child(arrival, connection, pipes))

    os.mkdir(hook := os.path.join(folder, HOOK_FOLDER))
    os.symlink(HOOK_FILE, os.path.join(hook, os.path.basename(HOOK_FILE)))
    with socket.socket(socket.AF_UNIX) as server:
        with socket_address(folder, CHILDREN_SOCKET) as address:
            server.bind(address)
        server.listen(socket.SOMAXCONN)
        server.setblocking(False)
        loop.add_reader(server, accept)
        try:
            yield
        finally:
            loop.remove_reader(server)
