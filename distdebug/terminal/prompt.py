"""One visit to the prompt: connect, wait for a stop, and run commands until the user leaves."""

from __future__ import annotations

import asyncio
import contextlib
import os

from distdebug.dap.channel import Channel
from distdebug.dap.client import Client, CommandError
from distdebug.dap.framing import Json
from distdebug.display.screen import Screen
from distdebug.host.keyboard import MAX_LINE_BYTES, Keyboard
from distdebug.model.errors import UsageError
from distdebug.model.printable import printable
from distdebug.terminal import commands
from distdebug.terminal.breakpoints import Breakpoints
from distdebug.terminal.inspect_commands import Looking
from distdebug.terminal.run_commands import Moving
from distdebug.terminal.view import View


class Prompt:
    def __init__(
        self, channel: Channel, screen: Screen, keyboard: Keyboard, owns_job: bool
    ) -> None:
        """`owns_job` is for `run`, whose screen already shows the job's output."""
        self._screen = screen
        self._keyboard = keyboard
        self._owns_job = owns_job
        self._connection = Client(channel, self._hear)
        self._view = view = View(self._connection)
        self._breakpoints = Breakpoints(view, self._show)
        self._looking = Looking(view, self._breakpoints, screen, self._show)
        self._moving = Moving(
            view, self._breakpoints, self._looking, self._show, not keyboard.is_terminal
        )
        self._is_initialized = asyncio.Event()
        self._is_over = asyncio.Event()
        self._running: asyncio.Task[None] | None = None
        self._farewell = "" if owns_job else "the job has closed the connection"
        self._is_leaving = False
        screen.answer_on_terminal(keyboard.is_terminal)

    async def run(self) -> None:
        """Raises UsageError if the launcher refuses the connection."""
        conversation = asyncio.create_task(self._converse())
        tasks = [conversation, self._connection.reading, asyncio.create_task(self._is_over.wait())]
        telling = asyncio.create_task(self._moving.tell_of_late_stops())
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (*tasks, telling):
                task.cancel()
            await asyncio.wait(tasks)  # the terminal is restored by then
            self._connection.close()
        if not conversation.cancelled():
            conversation.result()
        if self._farewell:
            self._screen.say(self._farewell)

    def interrupt(self) -> None:
        """Ctrl-C, outside the line that is being typed."""
        self._screen.note_echo()
        if self._moving.is_waiting:
            self._moving.pause()
        elif self._running is not None:
            self._running.cancel()

    async def _converse(self) -> None:
        try:
            await self._attach()
        except CommandError as error:
            raise UsageError(str(error)) from None
        read = self._read_plainly
        if self._keyboard.is_terminal and os.environ.get("TERM") != "dumb":
            from distdebug.terminal.line_editor import LineEditor

            read = LineEditor(self._view, self._screen, self._keyboard).read
        with contextlib.suppress(CommandError):
            await self._moving.first_stop()
        last = ""
        while not self._is_leaving and (line := await read()) is not None:
            if not line.strip() and self._keyboard.is_terminal:
                line = last
            if line.strip() and not line.lstrip().startswith("#"):
                command, argument = commands.parse(line)
                # Again, `l` goes on from where it ended.
                last = "l" if command is commands.BY_NAME["l"] else line
                await self._run_command(command, argument)
        if not self._is_leaving:
            await self.detach("")

    async def _attach(self) -> None:
        call = self._connection.call
        await call("initialize", adapterID="distdebug", clientID="distdebug")
        ranks = (await call("distdebugStatus"))["ranks"]
        await call(
            "attach",
            redirectOutput=not self._owns_job,
            showReturnValue=True,
            distdebugPreparesRuns=True,
        )
        await self._is_initialized.wait()
        await self._view.read_threads()
        await call("setExceptionBreakpoints", filters=["uncaught"])
        await call("configurationDone")
        if not self._owns_job and not any(rank["state"] == "paused" for rank in ranks):
            self._moving.pause()

    async def _read_plainly(self) -> str | None:
        if self._keyboard.is_terminal:
            self._screen.ask(self._view.prompt)
        data = await self._keyboard.read()
        if len(data) >= MAX_LINE_BYTES:
            while data and not data.endswith(b"\n"):
                data = await self._keyboard.read()
            self._show(f"*** a command is over {MAX_LINE_BYTES >> 20} MiB, and is skipped")
            return "#"
        return data.decode(errors="replace") if data else None

    async def _run_command(self, command: commands.Command, argument: str) -> None:
        part, _, method = command.action.partition(".")
        if argument and not command.arguments and method != "restart":
            self._show(
                f"*** `{command.usage}` takes no argument; for Python, start the line with !"
            )
            return
        if part == "launcher":
            work = self._pass_on(command, method, argument)
        else:
            work = getattr(self if part == "prompt" else getattr(self, f"_{part}"), method)(
                argument
            )
        running = self._running = asyncio.create_task(work)
        try:
            await asyncio.wait([running])
        finally:
            running.cancel()
        if running.cancelled():
            self._show("*** not waiting for that answer; a rank may still be working on it")
        elif isinstance(error := running.exception(), CommandError):
            self._show(f"*** {error}")
        else:
            running.result()

    async def _pass_on(self, command: commands.Command, name: str, argument: str) -> None:
        if not argument:
            raise CommandError(f"write `{command.usage}`")
        # In brackets, since the launcher takes `compare -x` for a subtraction.
        is_expression = command.arguments == "EXPR" and argument[0] in "+-*"
        self._show(
            await self._view.evaluate(f"{name} " + (f"({argument})" if is_expression else argument))
        )

    # Commands

    async def help(self, argument: str) -> None:
        self._show(commands.help_on(argument))

    async def libraries(self, argument: str) -> None:
        if argument not in ("on", "off"):
            raise CommandError("write `libraries on` or `libraries off`")
        await self._connection.call("distdebugSettings", justMyCode=argument == "off")
        await self._breakpoints.place_all()
        self._view.focus(self._view.thread)
        self._show(
            f"steps and breakpoints {'reach' if argument == 'on' else 'skip'} installed code"
        )

    async def quit(self, argument: str) -> None:
        await (self.kill if self._owns_job else self.detach)(argument)

    async def detach(self, argument: str) -> None:
        self._farewell, self._is_leaving = "detached; the job runs on", True
        await self._connection.call("disconnect", terminateDebuggee=False)

    async def kill(self, argument: str) -> None:
        self._moving.is_waiting = True  # as ranks end, the focus passes on, which is no news
        await self._connection.call("terminate")
        await self._is_over.wait()

    async def _prepare_for_run(self) -> None:
        with contextlib.suppress(CommandError):
            await self._breakpoints.follow_edits()
        await self._connection.call("configurationDone")

    def _hear(self, event: str, body: Json) -> None:
        if event == "initialized":
            self._is_initialized.set()
        elif event == "output":
            self._show(body["output"].removesuffix("\n"))
        elif event == "exited" and not self._owns_job:
            self._farewell = f"the job has ended, with exit code {body['exitCode']}"
        elif event == "distdebugTakenOver":
            self._farewell = "an editor has attached, and takes over from this prompt"
        elif event == "terminated":
            self._is_over.set()
        elif event == "distdebugNewRun":
            self._moving.hear(event, body)
            self._following = asyncio.create_task(self._prepare_for_run())
        else:
            self._moving.hear(event, body)

    def _show(self, text: str) -> None:
        self._screen.answer([printable(line.expandtabs()) for line in text.split("\n")])
