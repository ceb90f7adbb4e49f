"""The client's end of a DAP connection to the session, for the prompt and for PyCharm."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from distdebug.dap.channel import Channel
from distdebug.dap.framing import FramingError, Json


class CommandError(Exception):
    """A command or request has failed. The message is for the user."""


class Client:
    """Owns the client's end of one DAP connection: matches responses, and passes on events."""

    def __init__(self, channel: Channel, on_event: Callable[[str, Json], None]) -> None:
        self._channel = channel
        self._on_event = on_event
        self._replies: dict[int, asyncio.Future[Json]] = {}
        self.reading = asyncio.create_task(self._read())

    async def call(self, command: str, /, **arguments: Any) -> Json:
        """Send a request, and return its body. No deadline: the launcher answers every request."""
        number = self._channel.request(command, arguments)
        reply = self._replies[number] = asyncio.get_running_loop().create_future()
        try:
            response = await reply
        finally:
            del self._replies[number]
        if not response.get("success"):
            raise CommandError(str(response.get("message")).rstrip())
        return dict(response.get("body") or {})

    def tell(self, command: str, **arguments: Any) -> None:
        """Send a request whose answer is of no use. The session handles requests in order."""
        self._channel.request(command, arguments)

    def close(self) -> None:
        self._channel.close()
        self.reading.cancel()

    async def _read(self) -> None:
        with contextlib.suppress(FramingError):
            while (message := await self._channel.receive()) is not None:
                if message.get("type") == "event":
                    self._on_event(message["event"], message.get("body") or {})
                    continue
                reply = self._replies.get(message.get("request_seq", 0))
                if reply and not reply.done():
                    reply.set_result(message)
                    await asyncio.sleep(0)  # the caller sees the answer before any later event
