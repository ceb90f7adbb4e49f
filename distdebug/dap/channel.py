"""One DAP connection. Sending never waits, so messages leave in the order that they were sent."""

from __future__ import annotations

import asyncio
import itertools
import socket
from typing import Any

from distdebug.dap.framing import Decoder, Json, encode
from distdebug.model import debug_log

_CONGESTED_BYTES = 8 * 1024 * 1024


class Channel:
    """Owns one DAP connection: its framing and its sequence numbers."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.name = "a DAP peer"  # for the debug log
        self._reader = reader
        self._writer = writer
        self._decoder = Decoder()
        self._sequence = itertools.count(1)
        self.abilities: Json = {}  # the arguments of a client's `initialize` request

    @property
    def congested(self) -> bool:
        return self._writer.transport.get_write_buffer_size() > _CONGESTED_BYTES

    def allow_frames_up_to(self, size: int) -> None:
        self._decoder.max_bytes = size

    async def receive(self) -> Json | None:
        """The next message, or None at the connection's end. Raises FramingError if not DAP."""
        while (message := self._decoder.next_message()) is None:
            try:
                data = await self._reader.read(1 << 16)
            except OSError:
                return None
            if not data:
                return None
            self._decoder.feed(data)
        debug_log.message(f"from {self.name}", message)
        return message

    def request(self, command: str, arguments: Json) -> int:
        return self._send(type="request", command=command, arguments=arguments)

    def event(self, name: str, **body: Any) -> None:
        self._send(type="event", event=name, body=body)

    def respond(self, request: Json, body: Json | None = None) -> None:
        self._answer(request, success=True, body=body or {})

    def refuse(self, request: Json, reason: str, show_user: bool = False) -> None:
        # The text goes in a variable, since editors expand braces in `format`.
        error = {"id": 1, "format": "{reason}", "variables": {"reason": reason}, "showUser": True}
        self._answer(
            request, success=False, message=reason, body={"error": error} if show_user else {}
        )

    def close(self) -> None:
        self._writer.close()

    async def close_after_sending(self, deadline: float) -> None:
        self.close()
        try:
            await asyncio.wait_for(self._writer.wait_closed(), deadline)
        except (OSError, asyncio.TimeoutError):
            self._writer.transport.abort()

    def _answer(self, request: Json, **fields: Any) -> None:
        self._send(
            type="response", request_seq=request["seq"], command=request["command"], **fields
        )

    def _send(self, **fields: Any) -> int:
        number = next(self._sequence)
        if not self._writer.is_closing():
            debug_log.message(f"to {self.name}", {"seq": number, **fields})
            self._writer.write(encode({"seq": number, **fields}))
        return number


async def channel_pair() -> tuple[Channel, Channel]:
    """The two ends of a connection inside this process."""
    ours, theirs = socket.socketpair()
    return (
        Channel(*await asyncio.open_connection(sock=ours)),
        Channel(*await asyncio.open_connection(sock=theirs)),
    )


def is_request(message: Json) -> bool:
    return (
        message.get("type") == "request"
        and isinstance(message.get("seq"), int)
        and isinstance(message.get("command"), str)
    )
