"""The port that ranks connect to under `serve`. This module reads only the handshake."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import socket
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from distdebug.aio import Tasks
from distdebug.model import handshake, wire
from distdebug.model.decoding import Malformed, decode
from distdebug.model.errors import UsageError
from distdebug.model.handshake import RankInfo

_HANDSHAKE_SECONDS = 10.0
_MAX_UNAUTHENTICATED = 512  # connections at a time


class TooLate(UsageError):
    """A refusal that is not the rank's fault. The rank then runs without distdebug."""


class JoinRequest(NamedTuple):
    """An authenticated connection's request: which rank it is from, and what it is for."""

    purpose: str
    ticket: str  # the same on all of a rank's connections
    info: RankInfo


# Raises UsageError to refuse a request. Otherwise returns a function that is given the connection
# once `welcome` is sent.
Admit = Callable[[JoinRequest], Awaitable[Callable[[socket.socket], None]]]


class JoinServer:
    """Owns the listening socket, and each connection until its handshake is over."""

    def __init__(
        self,
        listening: socket.socket,
        secret: str,
        version: str,
        admit: Admit,
        say_once: Callable[[str, str | None], None],
    ) -> None:
        self._listening = listening
        self._secret = secret
        self._version = version
        self._admit = admit
        self._say_once = say_once
        self._unauthenticated: dict[socket.socket, asyncio.Task[None]] = {}
        self._loop = asyncio.get_running_loop()
        self._tasks = Tasks()
        listening.setblocking(False)
        self._tasks.start(self._accept())

    def close(self) -> None:
        self._tasks.cancel()
        self._loop.remove_reader(self._listening)
        self._listening.close()

    async def _accept(self) -> None:
        while True:
            try:
                connection, address = await self._loop.sock_accept(self._listening)
            except OSError:  # for example, too many open files
                await asyncio.sleep(0.1)
                continue
            # Drop the oldest, so that idle connections cannot keep ranks out.
            if len(self._unauthenticated) >= _MAX_UNAUTHENTICATED:
                self._unauthenticated.pop(next(iter(self._unauthenticated))).cancel()
            self._unauthenticated[connection] = self._tasks.start(
                self._receive(connection, address[0])
            )

    async def _receive(self, connection: socket.socket, address: str) -> None:
        with contextlib.ExitStack() as unless_admitted:
            unless_admitted.callback(connection.close)
            with contextlib.suppress(OSError, wire.WireError, asyncio.TimeoutError):
                try:
                    proved = await asyncio.wait_for(self._challenge(connection), _HANDSHAKE_SECONDS)
                finally:
                    self._unauthenticated.pop(connection, None)
                if take := await self._decide(connection, address, proved):
                    unless_admitted.pop_all()
                    take(connection)

    async def _decide(
        self, connection: socket.socket, address: str, proved: wire.Json | None
    ) -> Callable[[socket.socket], None] | None:
        try:
            take = await self._admit(self._request_in(proved))
        except UsageError as error:
            topic = None if proved else "wrong secret"  # printed once, whoever connects
            self._say_once(f"refused a rank from {address}: {error}", topic)
            refusal = wire.encode("refused", reason=str(error), is_late=isinstance(error, TooLate))
            await self._loop.sock_sendall(connection, refusal)
            return None
        connection.send(wire.encode("welcome"))  # not awaited: no other request may come between
        return take

    async def _challenge(self, connection: socket.socket) -> wire.Json | None:
        """Return the other side's `claim` line, or None if its proof of the secret is wrong."""
        handshake.notice_loss(connection)
        nonces = ((await self._read(connection, "hello")).get("nonce"), secrets.token_hex(16))
        ours = handshake.proof(self._secret, handshake.SERVE, *nonces)
        await self._loop.sock_sendall(
            connection, wire.encode("challenge", nonce=nonces[1], proof=ours)
        )
        claim = await self._read(connection, "claim")
        theirs = handshake.proof(self._secret, handshake.RANK, *nonces)
        return claim if handshake.is_same(claim.get("proof"), theirs) else None

    def _request_in(self, proved: wire.Json | None) -> JoinRequest:
        if proved is None:
            raise UsageError("it does not hold this job's secret; give it this job's --job-file")
        info = None
        with contextlib.suppress(Malformed):
            info = decode(RankInfo, proved.get("guest"))
        theirs = (proved.get("version"), proved.get("protocol"))
        if info is None or theirs != (self._version, handshake.PROTOCOL):
            raise UsageError(
                f"it has distdebug {str(theirs[0])[:40]}, and `serve` has {self._version}; "
                "install the same build on both"
            )
        return JoinRequest(str(proved.get("purpose")), str(proved.get("ticket")), info)

    async def _read(self, connection: socket.socket, kind: str) -> wire.Json:
        line = b""
        while b"\n" not in line:
            data = await self._loop.sock_recv(connection, handshake.MAX_LINE_BYTES)
            line += data
            if not data or len(line) > handshake.MAX_LINE_BYTES:
                raise wire.WireError("no handshake")
        message = wire.Decoder().feed(line)[0]
        if message["kind"] != kind:
            raise wire.WireError("no handshake")
        return message
