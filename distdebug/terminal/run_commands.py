"""The commands that move the job, and wait for it to stop. The launcher picks the ranks."""

from __future__ import annotations

import asyncio
import contextlib
import re
import time
from collections.abc import Callable

from distdebug.dap.client import CommandError
from distdebug.dap.framing import Json
from distdebug.model.ranks import as_count
from distdebug.terminal import scopes
from distdebug.terminal.breakpoints import Breakpoints
from distdebug.terminal.inspect_commands import InspectCommands
from distdebug.terminal.view import View, path_of

_PAUSE_SECONDS = 2.5
_STRAGGLERS_SECONDS = 5.0
# Reads the return value that debugpy saved. A method's key starts with the name of its class.
_RETURNED = "[v for k, v in __pydevd_ret_val_dict.items() if k.split('.')[-1] == {!r}][-1]"


class RunCommands:
    """Runs the commands that resume, step or restart the job, and tracks its stop events."""

    def __init__(
        self,
        view: View,
        breakpoints: Breakpoints,
        inspect: InspectCommands,
        show: Callable[[str], None],
        is_scripted: bool,
    ) -> None:
        self._view = view
        self._breakpoints = breakpoints
        self._inspect = inspect
        self._show = show
        self._is_scripted = is_scripted
        self._has_stopped = asyncio.Event()
        self._pause_wanted = asyncio.Event()
        self._unreported: list[int] = []  # threads whose stops have not been printed yet
        self._new_stop = asyncio.Event()
        self._new_run = asyncio.Event()
        self._is_idle = False  # the job is between runs, under --watch
        self._stops_itself = False  # the first stop came from breakpoint() or a crash
        self.is_waiting = True  # the prompt is waiting for the job to stop

    def handle_event(self, event: str, body: Json) -> None:
        view = self._view
        if event == "continued" or (event == "thread" and body["reason"] == "exited"):
            view.stops.pop(body["threadId"], None)
        elif event == "stopped":
            thread = body["threadId"]
            takes_focus = not body.get("preserveFocusHint")
            # While the user types, the focus moves only if the focused thread is not stopped.
            if thread == view.thread or (
                takes_focus and (self.is_waiting or view.thread not in view.stops)
            ):
                view.focus(thread)
            view.stops[thread], view.is_restarting = body, False
            self._unreported.append(thread)
            self._new_stop.set()
            if takes_focus:
                self._has_stopped.set()
        elif event == "distdebugHang" and (body["kind"] == "deadlock" or self._is_scripted):
            self.pause()
        elif event == "distdebugIdle":
            self._is_idle, view.is_restarting = True, False
            self._has_stopped.set()
        elif event == "distdebugNewRun":
            self._is_idle = False
            self._new_run.set()
            self._has_stopped.clear()
            view.forget_ranks()

    def pause(self) -> None:
        if self.is_waiting:
            self._pause_wanted.set()

    async def tell_of_late_stops(self) -> None:
        """Print the stops that arrive while the prompt is not waiting for one."""
        while True:
            await self._new_stop.wait()
            self._new_stop.clear()
            if not self.is_waiting:
                with contextlib.suppress(CommandError):
                    await self._tell(with_source=self._view.thread in self._unreported)

    async def first_stop(self) -> None:
        await self._finish_move(await self._until_stopped())
        reasons = {stop["reason"] for stop in self._view.stops.values()}
        self._stops_itself = not reasons <= {"entry", "pause"}

    async def resume(self, argument: str) -> None:
        await self._move("continue")

    async def restart(self, argument: str) -> None:
        """Run the script again. If nothing else would stop it, stop before its first line."""
        if argument:
            raise CommandError(
                "the script's arguments cannot be changed here; quit, and run it again"
            )
        self.is_waiting = True
        try:
            self._new_run.clear()
            stops = not (self._stops_itself or self._breakpoints.any_enabled)
            await self._view.connection.call("restart", distdebugStopOnEntry=stops)
            await self._new_run.wait()
            self._pause_wanted.clear()
            await self._finish_move(await self._until_stopped())
        finally:
            self.is_waiting = False

    async def step_in(self, argument: str) -> None:
        await self._move("stepIn")

    async def step_over(self, argument: str) -> None:
        """Run a line. If an outer frame is selected, the inner frames return first."""
        await self._move(*["stepOut"] * self._view.depth, "next")

    async def step_out(self, argument: str) -> None:
        function = (await self._view.frame())["name"]
        if await self._move(*["stepOut"] * (self._view.depth + 1)):
            answer = await self._view.evaluate_addressed(_RETURNED.format(function))
            # debugpy also notes None when the function has raised.
            if not re.search(
                r"^ranks? [\d,-]+: (None$|NameError|IndexError)", answer, re.MULTILINE
            ):
                separator = "\n  " if "\n" in answer else " "
                self._show(f"{function} returned:{separator}" + answer.replace("\n", separator))

    async def until(self, argument: str) -> None:
        frame = await self._view.frame()
        if argument and as_count(argument) is None:
            raise CommandError("write `until`, or `until LINE`")
        target = int(argument or frame["line"] + 1)
        if target <= frame["line"]:
            raise CommandError(
                f"line {target} is not after this one; use `tbreak {target}` and `c`"
            )
        lines = scopes.statement_lines(scopes.read(path_of(frame)), frame["name"], frame["line"])
        await self._breakpoints.before_moving(path_of(frame), (n for n in lines if n >= target))
        await self._move(*["stepOut"] * (self._view.depth + 1), is_prepared=True)

    async def _move(self, *commands: str, is_prepared: bool = False) -> bool:
        """Send each DAP request and wait for its stop. Return whether every step ran to its end."""
        view = self._view
        if self._is_idle:
            raise CommandError("the run has ended; save a source file, or type `restart`")
        if not is_prepared:
            await self._breakpoints.before_moving()
        self.is_waiting = True
        try:
            for command in commands:
                self._has_stopped.clear()
                self._pause_wanted.clear()
                self._unreported.clear()
                thread = view.thread
                stop = view.stops.get(thread)
                await view.connection.call(command, threadId=thread)
                # DAP sends no `continued` event for the thread that the request names.
                if view.stops.get(thread) is stop:
                    view.stops.pop(thread, None)
                has_stopped = await self._until_stopped()
                as_planned = has_stopped and view.stops.get(thread, {}).get("reason") == "step"
                if not as_planned:
                    break
            await self._finish_move(has_stopped)
        finally:
            self.is_waiting = False
        return as_planned

    async def _until_stopped(self) -> bool:
        """Wait for a stop, and return whether one came. A pause is awaited only briefly."""
        waits = [asyncio.create_task(e.wait()) for e in (self._has_stopped, self._pause_wanted)]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            if not self._has_stopped.is_set():
                await self._view.connection.call("pause", threadId=self._view.thread)
                await asyncio.wait(waits[:1], timeout=_PAUSE_SECONDS)
        finally:
            for wait in waits:
                wait.cancel()
        return self._has_stopped.is_set()

    async def _finish_move(self, has_stopped: bool) -> None:
        try:
            if self._is_scripted and not self._is_idle:
                await self._wait_for_stragglers()
            await self._view.read_threads()  # stops to show together arrive before this answer
            if not has_stopped and not self._unreported:
                self._show("no rank has paused yet; each will when its call returns. Try `status`")
        finally:
            self.is_waiting = False
        await self._tell(with_source=True)

    async def _tell(self, with_source: bool) -> None:
        threads, self._unreported = self._unreported, []
        if threads:
            await self._inspect.tell_of_stops(threads, with_source)

    async def _wait_for_stragglers(self) -> None:
        """Wait for ranks that are about to stop. A person would, but piped commands cannot."""
        view, deadline = self._view, time.monotonic() + _STRAGGLERS_SECONDS
        while time.monotonic() < deadline:
            await view.read_threads()
            stopped = {view.rank_of(thread) for thread in view.stops}
            stopped |= {r for r, t in view.main_threads.items() if "not debugged" in view.names[t]}
            if len(stopped) == view.world_size:
                return
            ranks = (await view.connection.call("distdebugStatus"))["ranks"]
            coming = ("starting", "running", "paused", "unresponsive")
            if not any(r["state"] in coming and r["rank"] not in stopped for r in ranks):
                return
