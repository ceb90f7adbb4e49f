"""Serves PyCharm: reads its commands, gives each its handler, and answers each at most once."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
from collections.abc import Awaitable, Callable
from typing import Any

from distdebug.aio import INTERNAL_ERROR, Tasks, first_of, reporting_bugs
from distdebug.dap.channel import Channel
from distdebug.dap.client import Client, CommandError
from distdebug.dap.framing import FramingError, Json
from distdebug.frontends.connection import EditorConnection
from distdebug.frontends.pydevd import commands, replies
from distdebug.frontends.pydevd.breakpoints import LOGGED, NO_SUSPEND, Breakpoints
from distdebug.frontends.pydevd.inspection import Inspection
from distdebug.frontends.pydevd.replies import Event
from distdebug.frontends.pydevd.run_control import RunControl
from distdebug.model import debug_log
from distdebug.model.decoding import Malformed

# At Stop, PyCharm closes the connection, then signals the job, and kills it after this long.
_STOP_SECONDS = 1.0


async def run(
    connection: EditorConnection,
    earlier: list[commands.Command],
    launchers_threads: list[str],
    session: Channel,
    say: Callable[[str], None],
) -> None:
    """`earlier` are the commands that pydevd has handled before the launcher took over."""
    reader, writer = await asyncio.open_connection(sock=connection.incoming)
    front_end = FrontEnd(session, connection.send)
    front_end.send([Event(replies.THREAD_ENDED, thread) for thread in launchers_threads])

    async def read() -> None:
        decoder = commands.Decoder()
        try:
            while data := await reader.read(1 << 16):
                decoder.feed(data)
                while (line := decoder.next_line()) is not None:
                    front_end.handle(line)
        except FramingError as error:
            say(f"closing PyCharm's connection: {error}")
            connection.hang_up()
        else:  # keep stopped ranks from running on in the moment before Stop's signal
            await asyncio.sleep(_STOP_SECONDS)

    try:
        await front_end.begin(earlier)
        await first_of(read(), front_end.until_job_ends())
    finally:
        front_end.close()
        writer.close()


class FrontEnd:
    """Owns PyCharm's end of the session, and the table of handlers."""

    def __init__(self, session: Channel, write: Callable[[bytes], None]) -> None:
        self._write = write
        self._unsent = bytearray()
        self._numbers = itertools.count(2, 2)  # PyCharm's own are odd
        self._tasks = Tasks()
        self._has_ended = asyncio.Event()
        self._session = Client(session, self._handle_event)
        self._breakpoints = Breakpoints()
        inspection = self._inspection = Inspection(self._session, self.send)
        control = self._control = RunControl(
            self._session, self._breakpoints, self.send, inspection.forget, self._tasks
        )
        # A handler returns the answer's payload, or None for a command that has no answer.
        self.handlers: dict[type, Callable[[Any], Awaitable[str | None]]] = {
            commands.Ignored: self._ignore,
            commands.Version: self._version,
            commands.SetBreakpoint: self._change_line,
            commands.RemoveBreakpoint: self._change_line,
            commands.SetExceptionBreakpoint: self._change_exception,
            commands.RemoveExceptionBreakpoint: self._change_exception,
            commands.ShowReturnValues: self._show_return_values,
            commands.InterruptConsole: self._interrupt_console,
            commands.Resume: control.resume,
            commands.Pause: control.pause,
            commands.Step: control.step,
            commands.ListCalls: control.list_calls,
            commands.StepIntoCall: control.step_into_call,
            commands.Jump: control.jump,
            commands.GetVariables: inspection.variables,
            commands.Evaluate: inspection.evaluate,
            commands.SetValue: inspection.set_value,
            commands.ConsoleInput: inspection.console,
            commands.Complete: inspection.complete,
            commands.Describe: inspection.describe,
            commands.GetArray: inspection.get_array,
            commands.GetTable: inspection.get_table,
        }

    async def begin(self, earlier: list[commands.Command]) -> None:
        self._session.tell("initialize", distdebugWantsStacks=True)
        # As in PyCharm's own debugger, stacks, steps and breakpoints reach into libraries.
        # PyCharm's breakpoint on any exception leaves out sys.exit, whatever its code.
        self._session.tell("attach", justMyCode=False, breakOnSystemExit=[])
        for command in earlier:
            with contextlib.suppress(CommandError):
                await self.handlers[type(command)](command)

    async def until_job_ends(self) -> None:
        await first_of(self._has_ended.wait(), asyncio.shield(self._session.reading))

    def close(self) -> None:
        self._tasks.cancel()
        self._session.close()

    def handle(self, line: commands.Line) -> None:
        debug_log.message("from PyCharm", line)
        self._tasks.start(self._answer(line))

    def send(self, events: list[Event]) -> None:
        for event in events:
            self._send(commands.Line(event.id, next(self._numbers), event.payload))

    def _send(self, line: commands.Line) -> None:
        debug_log.message("to PyCharm", line)
        # One write for all the ranks' stops: each write wakes another thread.
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent += replies.encode(*line)

    def _flush(self) -> None:
        self._write(bytes(self._unsent))
        self._unsent.clear()

    async def _answer(self, line: commands.Line) -> None:
        def refuse(reason: str) -> None:
            self._send(commands.Line(replies.ERROR, line.seq, reason))

        with reporting_bugs(f"answering command {line.id}", then=lambda: refuse(INTERNAL_ERROR)):
            try:
                command = commands.parse(line)
                if (payload := await self.handlers[type(command)](command)) is not None:
                    self._send(line._replace(payload=payload))
            except (commands.Unsupported, Malformed, CommandError) as error:
                refuse(str(error))

    def _handle_event(self, name: str, body: Json) -> None:
        if name in ("stopped", "continued", "thread"):
            self._control.handle_event(name, body)
        elif name == "output":
            # What a statement prints is in the console already, as the launcher's own output.
            is_print = self._inspection.running and body.get("category") in ("stdout", "stderr")
            if not is_print or LOGGED.match(body["output"]):
                self.send([replies.console(body["output"])])
        elif name == "initialized":
            self._session.tell("configurationDone")
        elif name == "terminated":
            self._has_ended.set()

    async def _ignore(self, command: commands.Ignored) -> None:
        return

    async def _version(self, command: commands.Version) -> str:
        return replies.ANY_BUILD

    async def _change_line(
        self, command: commands.SetBreakpoint | commands.RemoveBreakpoint
    ) -> None:
        point = command if isinstance(command, commands.SetBreakpoint) else None
        if point is not None and point.policy == NO_SUSPEND and point.logged is None:
            self._control.threads.note_cursor_breakpoint()
        # pydevd has resolved the links in the paths of the earlier breakpoints.
        arguments = self._breakpoints.change_line(
            os.path.realpath(command.path), command.line, point
        )
        await self._session.call("setBreakpoints", **arguments)

    async def _change_exception(
        self, command: commands.SetExceptionBreakpoint | commands.RemoveExceptionBreakpoint
    ) -> None:
        point = command if isinstance(command, commands.SetExceptionBreakpoint) else None
        arguments = self._breakpoints.change_exception(command.name, point)
        await self._session.call("setExceptionBreakpoints", **arguments)

    async def _show_return_values(self, command: commands.ShowReturnValues) -> None:
        await self._session.call("distdebugSettings", showReturnValue=command.is_on)

    async def _interrupt_console(self, command: commands.InterruptConsole) -> None:
        self._session.tell("distdebugInterrupt")
