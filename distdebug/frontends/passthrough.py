"""Passes DAP between the session and debugpy's adapter, which had been talking to debugpy.

The editor has already initialized, launched and set its breakpoints, so this file repeats those
requests to the session, and keeps their answers from the editor.
"""

from __future__ import annotations

import ast
import asyncio
import contextlib
import json
from collections.abc import Callable
from typing import NamedTuple

from distdebug.aio import first_of
from distdebug.dap.channel import Channel, is_request
from distdebug.dap.framing import FramingError, Json, encode
from distdebug.frontends.connection import EditorConnection

# The adapter reports these of the launcher's process by itself, and has done its own start-up.
_HELD_BACK = ("exited", "initialized", "process", "terminated")
# Added to the session's breakpoint ids, so that they differ from those that debugpy has given out.
_FIRST_BREAKPOINT_ID = 1_000_000


class Earlier(NamedTuple):
    """A request that debugpy has handled, with the ids that it gave the breakpoints."""

    command: str
    arguments: Json
    breakpoint_ids: list[int]


class Editor(NamedTuple):
    """What is known of the editor behind the adapter."""

    client_id: str
    settings: Json
    earlier: list[Earlier]
    give_back: Callable[[bytes], None]  # returns the connection to debugpy, with a `disconnect`


class Translation:
    """Owns the numbers that differ between the editor and the session. No I/O."""

    def __init__(self) -> None:
        self.editors_requests: dict[int, int] = {}  # the editor's `seq`, by the one we sent
        self.repeated: dict[int, list[int]] = {}  # debugpy's breakpoint ids, by the `seq` we sent
        self._breakpoint_ids: dict[int, int] = {}

    def for_editor(self, message: Json) -> Json | None:
        """One of the session's messages as the editor gets it, or None if it is held back."""
        body = dict(message.get("body") or {})
        if message["type"] == "response":
            number = message["request_seq"]
            if number not in self.editors_requests:
                ours = [point["id"] for point in body.get("breakpoints", ())]
                self._breakpoint_ids.update(zip(ours, self.repeated.pop(number, ()), strict=False))
                return None
            message = {**message, "request_seq": self.editors_requests.pop(number)}
        elif message["event"] in _HELD_BACK:
            return None
        if "breakpoints" in body:
            body["breakpoints"] = [self._renumbered(point) for point in body["breakpoints"]]
        if "breakpoint" in body:
            body["breakpoint"] = self._renumbered(body["breakpoint"])
        if "hitBreakpointIds" in body:
            body["hitBreakpointIds"] = [self._id_of(number) for number in body["hitBreakpointIds"]]
        return {**message, "body": body}

    def _renumbered(self, point: Json) -> Json:
        return {**point, "id": self._id_of(point["id"])}

    def _id_of(self, number: int) -> int:
        return self._breakpoint_ids.get(number, _FIRST_BREAKPOINT_ID + number)


def log_message(expression: str) -> str:
    """Undo debugpy's turning of a log message such as `at {x}` into `'at %s' % (x,)`."""
    with contextlib.suppress(SyntaxError, ValueError):
        match ast.parse(expression, mode="eval").body:
            case ast.BinOp(ast.Constant(str(text)), ast.Mod(), ast.Tuple(values)):
                fields = [*(f"{{{ast.unparse(value)}}}" for value in values), ""]
                return "".join(a + b for a, b in zip(text.split("%s"), fields, strict=True))
    return f"{{{expression}}}"


async def run(
    connection: EditorConnection, editor: Editor, session: Channel, say: Callable[[str], None]
) -> None:
    adapter = Channel(*await asyncio.open_connection(sock=connection.incoming))
    adapter.name = "debugpy's adapter"
    translation = Translation()
    abilities = {"supportsInvalidatedEvent": editor.client_id == "vscode"}
    session.request("initialize", {"clientID": editor.client_id, **abilities})
    session.request("attach", editor.settings)
    for command, arguments, ids in editor.earlier:
        translation.repeated[session.request(command, arguments)] = ids

    async def to_editor() -> None:
        while (message := await session.receive()) and message.get("event") != "terminated":
            if message.get("event") == "initialized":
                session.request("configurationDone", {})
            if (translated := translation.for_editor(message)) is not None:
                connection.send(encode(translated))

    async def to_session() -> None:
        while (message := await adapter.receive()) is not None:
            if not is_request(message):
                continue
            number = session.request(message["command"], message.get("arguments") or {})
            if message["command"] == "disconnect":
                # The session ends the job if the editor has asked for that, so debugpy must not.
                editor.give_back(json.dumps({**message, "arguments": {}}).encode())
                return
            translation.editors_requests[number] = message["seq"]

    try:
        await first_of(to_session(), to_editor())
    except FramingError as error:
        say(f"closing the editor's connection: {error}")
        connection.hang_up()
    finally:
        adapter.close()
