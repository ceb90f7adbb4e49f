"""The control socket in a job's private folder, through which other commands reach the job."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable
from typing import Any

from distdebug.dap.channel import Channel
from distdebug.host import jobs
from distdebug.model import wire
from distdebug.model.errors import UsageError
from distdebug.model.paths import CONTROL_SOCKET, socket_address

SESSION = "session"
_DEADLINE_SECONDS = 10.0


async def serve(
    folder: str,
    answer: Callable[[wire.Json], Awaitable[wire.Json]],
    serve_prompt: Callable[[Channel], Awaitable[None]],
) -> asyncio.Server:
    async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        faults = (OSError, ValueError, wire.WireError, asyncio.TimeoutError, asyncio.CancelledError)
        with contextlib.suppress(*faults), contextlib.closing(writer):
            line = await asyncio.wait_for(reader.readline(), _DEADLINE_SECONDS)
            for message in wire.Decoder().feed(line):
                try:
                    writer.write(wire.encode("reply", **await answer(message)))
                except UsageError as error:
                    writer.write(wire.encode("reply", error=str(error)))
                    continue
                if message["kind"] == SESSION:
                    await serve_prompt(Channel(reader, writer))
            await asyncio.wait_for(writer.drain(), _DEADLINE_SECONDS)

    listening = socket.socket(socket.AF_UNIX)
    with socket_address(folder, CONTROL_SOCKET) as address:
        listening.bind(address)
    return await asyncio.start_unix_server(handle_connection, sock=listening)


def ask(job: jobs.RunningJob, kind: str, **fields: Any) -> wire.Json:
    with socket.socket(socket.AF_UNIX) as connection:
        return _exchange(connection, job, kind, fields)


def open_session(job: jobs.RunningJob) -> socket.socket:
    """Return a connection to the job on which the launcher speaks DAP."""
    connection = socket.socket(socket.AF_UNIX)
    _exchange(connection, job, SESSION, {})
    return connection


def _exchange(
    connection: socket.socket, job: jobs.RunningJob, kind: str, fields: wire.Json
) -> wire.Json:
    try:
        with socket_address(job.folder, CONTROL_SOCKET) as address:
            connection.settimeout(_DEADLINE_SECONDS)
            connection.connect(address)
        connection.sendall(wire.encode(kind, **fields))
        with connection.makefile("rb") as lines:
            (reply,) = wire.Decoder().feed(lines.readline())
    except (OSError, ValueError, wire.WireError):
        raise UsageError(f"job {job.pid} does not answer; it may be suspended, or ending") from None
    if "error" in reply:
        raise UsageError(reply["error"])
    return reply
