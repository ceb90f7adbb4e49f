"""Runs the prompt: connects, waits for a stop, and runs commands until the user leaves."""

from __future__ import annotations

import asyncio
import contextlib
import os

from distdebug.dap.channel import Channel
from distdebug.dap.client import Client, CommandError
from distdebug.dap.framing import Json
from distdebug.display.screen import Screen
from distdebug.host.keyboard import Keyboard
from distdebug.model import commands
from distdebug.model.errors import UsageError
from distdebug.model.printable import printable
from distdebug.model.python_text import is_python
from distdebug.terminal.breakpoints import Breakpoints
from distdebug.terminal.inspect_commands import InspectCommands
from distdebug.terminal.plain_reader import EndlessInput, is_command, read_command
from distdebug.terminal.run_commands import RunCommands
from distdebug.terminal.view import View


class Prompt:
    """One session of the terminal debugger. It owns the DAP connection and the command loop."""

    def __init__(
        self, channel: Channel, screen: Screen, keyboard: Keyboard, owns_job: bool
    ) -> None:
        """`owns_job` is true under `run`, whose screen already shows the job's output."""
        self._screen = screen
        self._keyboard = keyboard
        self._owns_job = owns_job
        self._connection = Client(channel, self._handle_event)
        self._view = view = View(self._connection)
        self._breakpoints = Breakpoints(view, self._show)
        self._inspect = InspectCommands(view, self._breakpoints, screen, self._show)
        self._control = RunCommands(
            view, self._breakpoints, self._inspect, self._show, not keyboard.is_terminal
        )
        self._is_initialized = asyncio.Event()
        self._is_over = asyncio.Event()
        self._running: asyncio.Task[None] | None = None
        self._exit_message = "" if owns_job else "the job has closed the connection"
        self._is_leaving = False
        self.has_refused_input = False
        screen.answer_on_terminal(keyboard.is_terminal)

    async def run(self) -> None:
        """Run until the user leaves or the job ends. Raises UsageError if the launcher refuses."""
        command_loop = asyncio.create_task(self._command_loop())
        tasks = [command_loop, self._connection.reading, asyncio.create_task(self._is_over.wait())]
        telling = asyncio.create_task(self._control.tell_of_late_stops())
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (*tasks, telling):
                task.cancel()
            await asyncio.wait(tasks)  # the terminal is restored by then
            self._connection.close()
        if not command_loop.cancelled():
            command_loop.result()
        if self._exit_message:
            self._screen.say(self._exit_message)

    def interrupt(self) -> None:
        """Handle Ctrl-C outside the line editor: pause the job, or interrupt the command."""
        self._screen.note_echo()
        if self._control.is_waiting:
            self._control.pause()
        elif self._running is not None:
            self._connection.tell("distdebugInterrupt")
            self._running.cancel()

    async def _command_loop(self) -> None:
        try:
            await self._attach()
        except CommandError as error:
            raise UsageError(str(error)) from None
        read = self._read_plainly
        if self._keyboard.is_terminal and os.environ.get("TERM") != "dumb":
            from distdebug.terminal.line_editor import LineEditor

            read = LineEditor(self._view, self._screen, self._keyboard).read
        with contextlib.suppress(CommandError):
            await self._control.first_stop()
        last = ""
        while not self._is_leaving and (line := await read()) is not None:
            if not line.strip() and self._keyboard.is_terminal:
                line = last
            for text in filter(is_command, commands.split(line)) if is_command(line) else ():
                command, argument = commands.parse(text)
                # When Enter repeats `l`, the listing goes on from where it ended.
                last = "l" if command is commands.BY_NAME["l"] and text == line else line
                if not await self._run_command(command, argument, text.strip()) or self._is_leaving:
                    break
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
        # A rank that waits for a debugger says so in its detail, and now stops by itself. A paused
        # rank with no detail is about to leave the last session's stop, and must be paused again.
        will_stop = any(rank["state"] == "paused" and rank["detail"] for rank in ranks)
        if not (self._owns_job or will_stop):
            self._control.pause()

    async def _read_plainly(self) -> str | None:
        """Read a command without line editing. Returns None at the end of input."""
        if self._keyboard.is_terminal:
            self._screen.ask(self._view.prompt)
        await self._screen.wait_for_room()
        try:
            return await read_command(self._keyboard, self._show)
        except EndlessInput as error:
            self.has_refused_input = self._is_leaving = True
            self._screen.say(str(error))
            await self.quit("")
            return None

    async def _run_command(self, command: commands.Command, argument: str, text: str) -> bool:
        """Returns False if the user has interrupted the command."""
        running = self._running = asyncio.create_task(self._carry_out(command, argument, text))
        try:
            await asyncio.wait([running])
        finally:
            running.cancel()
        if running.cancelled():
            self._show("*** interrupted; a rank that is inside a native call finishes that first")
        elif isinstance(error := running.exception(), CommandError):
            self._show(f"*** {error}")
        else:
            running.result()
        return not running.cancelled()

    async def _carry_out(self, command: commands.Command, argument: str, text: str) -> None:
        part, _, method = command.action.partition(".")
        if argument and not command.arguments:
            raise CommandError(
                f"`{command.usage}` takes no argument; for Python, start the line with !"
            )
        if command.yields and not argument and await self._inspect.print_if_defined(text):
            return
        if method == "pass_on":
            await self._pass_on(command, argument)
        else:
            await getattr(self if part == "prompt" else getattr(self, f"_{part}"), method)(argument)

    async def _pass_on(self, command: commands.Command, argument: str) -> None:
        """Have the launcher run one of its console commands, and print the answer."""
        if not (argument or command.arguments.startswith("[")):
            raise CommandError(f"write `{command.usage.partition(' [')[0]}`")
        # Add parentheses, since the launcher takes `compare -x` for a subtraction.
        if (
            command.arguments.startswith("EXPR")
            and is_python(f"x {argument}")
            and argument[0] not in "(["
        ):
            argument = f"({argument})"
        self._show(await self._view.evaluate(f"{command.console} {argument}"))

    # Commands

    async def help(self, argument: str) -> None:
        self._show(commands.help_on(argument))

    async def libraries(self, argument: str) -> None:
        await self._pass_on(commands.BY_NAME["libraries"], argument)
        self._view.focus(self._view.thread)  # the stack may have other frames now

    async def quit(self, argument: str) -> None:
        await (self.kill if self._owns_job else self.detach)(argument)

    async def detach(self, argument: str) -> None:
        self._exit_message, self._is_leaving = "detached; the job runs on", True
        await self._connection.call("disconnect", terminateDebuggee=False)

    async def kill(self, argument: str) -> None:
        self._control.is_waiting = True  # do not report the focus moving on as the ranks end
        await self._connection.call("terminate")
        await self._is_over.wait()

    async def _prepare_for_run(self) -> None:
        with contextlib.suppress(CommandError):
            await self._breakpoints.follow_edits()
        await self._connection.call("configurationDone")

    def _handle_event(self, event: str, body: Json) -> None:
        if event == "initialized":
            self._is_initialized.set()
        elif event == "output":
            self._show(body["output"].removesuffix("\n"))
        elif event == "exited" and not self._owns_job:
            self._exit_message = f"the job has ended, with exit code {body['exitCode']}"
        elif event == "distdebugTakenOver":
            self._exit_message = "an editor has attached, and takes over from this prompt"
        elif event == "terminated":
            self._is_over.set()
        elif event == "distdebugNewRun":
            self._control.handle_event(event, body)
            self._preparing = asyncio.create_task(self._prepare_for_run())
        else:
            self._control.handle_event(event, body)

    def _show(self, text: str) -> None:
        self._screen.answer([printable(line.expandtabs()) for line in text.split("\n")])
