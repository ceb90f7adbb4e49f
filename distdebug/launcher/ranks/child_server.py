"""The socket in the job's private folder at which a script's children ask to be ranks."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import Callable, Iterator
from typing import NamedTuple

from distdebug.model.paths import CHILDREN_SOCKET, socket_address

_PIPES = 3


class Child(NamedTuple):
    """A child process that has called init_process_group, and asks to be a rank."""

    rank: int
    world_size: int
    pid: int
    parent: int  # the rank of the process that has started this child
    connection: socket.socket
    descriptors: list[int]  # the pipes of the child's stdout, stderr and faulthandler

    def refuse(self) -> None:
        self.connection.close()
        for descriptor in self.descriptors:
            os.close(descriptor)


@contextlib.contextmanager
def listening(folder: str, admit: Callable[[Child], None]) -> Iterator[None]:
    loop = asyncio.get_running_loop()

    def accept() -> None:
        with contextlib.suppress(OSError):
            connection = server.accept()[0]
            loop.add_reader(connection, read, connection)

    def read(connection: socket.socket) -> None:
        loop.remove_reader(connection)
        try:
            request, descriptors, _, _ = socket.recv_fds(connection, 4096, _PIPES)
            child = Child(**json.loads(request), connection=connection, descriptors=descriptors)
        except (OSError, ValueError, TypeError):
            connection.close()
            return
        if len(descriptors) == _PIPES:
            admit(child)
        else:
            child.refuse()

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
