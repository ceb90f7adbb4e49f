"""TCP listeners that speak DAP. On loopback, they admit only this user and root."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable

from distdebug.dap.channel import Channel
from distdebug.host import peers, ports

_MAX_CONNECTIONS = 300


class Listener:
    """Owns one listening socket, and hands each admitted connection to `serve`."""

    def __init__(
        self,
        listening: socket.socket,
        serve: Callable[[Channel], Awaitable[None]],
        say: Callable[[str], None],
    ) -> None:
        self.host, self.port = listening.getsockname()[:2]
        self.is_private = ports.is_loopback(self.host)
        self._serve = serve
        self._say = say
        self._connections = 0
        self._starting = asyncio.create_task(asyncio.start_server(self._accept, sock=listening))

    @property
    def address(self) -> str:
        return ports.format_address(self.host, self.port)

    def close(self) -> None:
        if not self._starting.done():
            self._starting.add_done_callback(lambda _: self.close())
        elif not self._starting.cancelled():
            self._starting.result().close()

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections += 1
        try:
            if self._connections <= _MAX_CONNECTIONS and self._admits(writer):
                connection = writer.get_extra_info("socket")
                with contextlib.suppress(OSError):
                    _configure(connection)
                # asyncio logs a traceback for a connection's task that ends by being cancelled.
                with contextlib.suppress(asyncio.CancelledError):
                    await self._serve(Channel(reader, writer))
        finally:
            self._connections -= 1
            writer.close()

    def _admits(self, writer: asyncio.StreamWriter) -> bool:
        if not self.is_private:
            return True
        local, remote = writer.get_extra_info("sockname"), writer.get_extra_info("peername")
        owner = peers.owner(local[:2], remote[:2]) if local and remote else None
        if owner is not None and not peers.is_trusted(owner):
            self._say(f"refused a connection to port {self.port} from another user (uid {owner})")
        return owner is not None and peers.is_trusted(owner)


def _configure(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # If an editor's machine goes down, nothing closes the connection. Keepalive notices within a
    # minute.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 20), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
