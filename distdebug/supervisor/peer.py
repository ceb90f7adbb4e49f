"""The launcher's end of a private channel: to the guardian, or to one rank."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import socket
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from distdebug.aio import reporting_bugs
from distdebug.model import debug_log, wire
from distdebug.model.decoding import Malformed
from distdebug.model.messages.from_rank import Notice
from distdebug.model.wire import Json, Message, Reply

T = TypeVar("T", bound=Message)


class Peer:
    """Owns one socket, and never blocks, so that a stopped process cannot stall the launcher."""

    def __init__(self, connection: socket.socket, name: str, kinds: Collection[type]) -> None:
        """`kinds` are the messages that the other end may send. Set `handle` to receive them."""
        self.name = name
        self.handle: Callable[[Any, Reply], None] = lambda message, reply: reply()
        self.on_close: Callable[[], None] = lambda: None
        self.closed = asyncio.Event()
        self.was_cut = False  # whether a network fault, not the other end, ended the connection
        self._connection = connection
        self._kinds = kinds
        self._decoder = wire.Decoder()
        self._unsent = b""
        self._ids = itertools.count()
        self._questions: dict[int, tuple[type, asyncio.Future[Any]]] = {}
        self._loop = asyncio.get_running_loop()
        connection.setblocking(False)
        self._loop.add_reader(connection, self.read_available)

    def send(self, message: Message | None, **numbers: Any) -> None:
        if not self.closed.is_set():
            debug_log.message(f"to {self.name}", message)
            self._unsent += wire.pack(message, **numbers)
            self._write()

    def ask(self, question: Message, kind: type[T]) -> asyncio.Future[T | None]:
        """Send a question. An empty answer or a closed socket gives None. There is no deadline."""
        answer: asyncio.Future[T | None] = self._loop.create_future()
        if self.closed.is_set():
            answer.set_result(None)
        else:
            number = next(self._ids)
            self._questions[number] = (kind, answer)
            self.send(question, id=number)
        return answer

    def read_available(self) -> None:
        while not self.closed.is_set():
            try:
                data = self._connection.recv(1 << 18)
                lines = self._decoder.feed(data)
            except BlockingIOError:
                return
            except (OSError, wire.WireError) as error:
                self._note(error)
                data, lines = b"", []
            for line in lines:
                self._receive(line)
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
            self._questions.popitem()[1][1].set_result(None)
        self.on_close()

    def _receive(self, line: Json) -> None:
        def reply(answer: Message | None = None, /) -> None:
            if "id" in line:
                self.send(answer, reply_to=line["id"])

        number = line.get("reply_to")
        question = self._questions.pop(number, None) if type(number) is int else None
        message = None
        try:
            if question is None or line.get("fields") is not None:
                message = wire.unpack(line, question[:1] if question else self._kinds)
        except Malformed as error:
            text = f"warning: a rank's {line['kind'][:40]} message is ignored: {error}"
            self.handle(Notice(text, topic="malformed"), reply)
            reply()
        debug_log.message(f"from {self.name}", message)
        if question is not None:
            question[1].set_result(message)
        elif message is not None:
            # An empty answer keeps a bug in the handler from leaving the rank to wait for ever.
            with reporting_bugs(f"handling {line['kind']} from {self.name}", then=reply):
                self.handle(message, reply)

    def _note(self, error: Exception) -> None:
        self.was_cut |= not isinstance(error, (ConnectionResetError, BrokenPipeError))

    def _write(self) -> None:
        try:
            with contextlib.suppress(BlockingIOError):
                self._unsent = self._unsent[self._connection.send(self._unsent) :]
        except OSError as error:
            self._note(error)
            self._unsent = b""  # the reader still gets the last messages, and then sees the end
        if self._unsent:
            self._loop.add_writer(self._connection, self._write)
        else:
            self._loop.remove_writer(self._connection)
