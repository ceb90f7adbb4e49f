"""The launcher's end of a socket: to the guardian, or to one rank's probe."""

from __future__ import annotations

import asyncio
import itertools
import socket
from collections.abc import Callable
from typing import Any

from distdebug.model import wire


class Peer:
    """Never blocks, so a stopped process on the other end holds up no one."""

    def __init__(
        self,
        connection: socket.socket,
        handle: Callable[[wire.Message], None],
        on_close: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_close = on_close
        self._connection = connection
        self._handle = handle
        self._decoder = wire.Decoder()
        self._unsent = b""
        self._ids = itertools.count()
        self._questions: dict[int, asyncio.Future[wire.Message]] = {}
        self._loop = asyncio.get_running_loop()
        self.closed = asyncio.Event()
        self.was_cut = False  # by the network, and not by the other side
        connection.setblocking(False)
        self._loop.add_reader(connection, self.read_available)

    def send(self, kind: str, **fields: Any) -> None:
        if not self.closed.is_set():
            self._unsent += wire.encode(kind, **fields)
            self._write()

    def reply(self, question: wire.Message, **fields: Any) -> None:
        self.send("reply", id=question["id"], **fields)

    def ask(self, kind: str, **fields: Any) -> asyncio.Future[wire.Message]:
        """The reply is empty if the socket closes first. The caller sets the deadline."""
        reply: asyncio.Future[wire.Message] = self._loop.create_future()
        if self.closed.is_set():
            reply.set_result({})
        else:
            number = next(self._ids)
            self._questions[number] = reply
            self.send(kind, id=number, **fields)
        return reply

    def read_available(self) -> None:
        while not self.closed.is_set():
            try:
                data = self._connection.recv(1 << 18)
                messages = self._decoder.feed(data)
            except BlockingIOError:
                return
            except (OSError, wire.WireError) as error:
                self._note(error)
                data, messages = b"", []
            for message in messages:
                self._dispatch(message)
            if not data:
                self.close()

    def close(self) -> None:
        if self.closed.is_set():
            return
        self.closed.set()
        self._loop.remove_reader(self._connection)
        self._loop.remove_writer(self._connection)
        self._connection.close()
        while self._questions:
            self._questions.popitem()[1].set_result({})
        self._on_close()

    def _dispatch(self, message: wire.Message) -> None:
        try:
            wire.check_fields(message)
            if message["kind"] != "reply":
                self._handle(message)
            elif reply := self._questions.pop(message["id"], None):
                reply.set_result(message)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            text = f"warning: a rank's {message['kind'][:40]} message is ignored: {error!r}"
            self._handle({"kind": "notice", "text": text, "topic": "malformed"})

    def _note(self, error: Exception) -> None:
        self.was_cut |= not isinstance(error, (ConnectionResetError, BrokenPipeError))

    def _write(self) -> None:
        try:
            self._unsent = self._unsent[self._connection.send(self._unsent) :]
        except BlockingIOError:
            pass
        except OSError as error:
            self._note(error)
            self._unsent = b""  # the reader will see the end, after the last words
        if self._unsent:
            self._loop.add_writer(self._connection, self._write)
        else:
            self._loop.remove_writer(self._connection)
