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
from distdebug.terminal.inspect_commands import Looking
from distdebug.terminal.view import View, path_of

_PAUSE_SECONDS = 2.5
_STRAGGLERS_SECONDS = 5.0
# What debugpy noted as the function returned. Its key has the class's name in front, if any.
_RETURNED = "[v for k, v in __pydevd_ret_val_dict.items() if k.split('.')[-1] == {!r}][-1]"


class Moving:
    def __init__(
        self,
        view: View,
        breakpoints: Breakpoints,
        looking: Looking,
        show: Callable[[str], None],
        is_scripted: bool,
    ) -> None:
        self._view = view
        self._breakpoints = breakpoints
        self._looking = looking
        self._show = show
        self._is_scripted = is_scripted
        self._has_stopped = asyncio.Event()
        self._pause_wanted = asyncio.Event()
        self._untold: list[int] = []
        self._news = asyncio.Event()
        self._new_run = asyncio.Event()
        self._is_idle = False  # under --watch, between runs
        self._stops_itself = False  # by breakpoint(), or a crash
        self.is_waiting = True  # for the job to stop, as at the start

    def hear(self, event: str, body: Json) -> None:
        view = self._view
        if event == "continued" or (event == "thread" and body["reason"] == "exited"):
            view.stops.pop(body["threadId"], None)
        elif event == "stopped":
            thread = body["threadId"]
            takes_focus = not body.get("preserveFocusHint")
            # While the user types, the focus moves only if there was nothing to look at.
            if thread == view.thread or (
                takes_focus and (self.is_waiting or view.thread not in view.stops)
            ):
                view.focus(thread)
            view.stops[thread], view.is_restarting = body, False
            self._untold.append(thread)
            self._news.set()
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
        while True:
            await self._news.wait()
            self._news.clear()
            if not self.is_waiting:
                with contextlib.suppress(CommandError):
                    await self._tell(with_source=self._view.thread in self._untold)

    async def first_stop(self) -> None:
        await self._arrive(await self._until_stopped())
        reasons = {stop["reason"] for stop in self._view.stops.values()}
        self._stops_itself = not reasons <= {"entry", "pause"}

    async def resume(self, argument: str) -> None:
        await self._move("continue")

    async def restart(self, argument: str) -> None:
        """With nothing to run to, it stops before the first line."""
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
            await self._arrive(await self._until_stopped())
        finally:
            self.is_waiting = False

    async def step_in(self, argument: str) -> None:
        await self._move("stepIn")

    async def step_over(self, argument: str) -> None:
        """From an outer frame, the inner ones return first."""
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
        """Returns whether the last step has ended as planned."""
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
                self._untold.clear()
                thread = view.thread
                stop = view.stops.get(thread)
                await view.connection.call(command, threadId=thread)
                if (
                    view.stops.get(thread) is stop
                ):  # DAP sends no `continued` for the one that is asked
                    view.stops.pop(thread, None)
                has_stopped = await self._until_stopped()
                as_planned = has_stopped and view.stops.get(thread, {}).get("reason") == "step"
                if not as_planned:
                    break
            await self._arrive(has_stopped)
        finally:
            self.is_waiting = False
        return as_planned

    async def _until_stopped(self) -> bool:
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

    async def _arrive(self, has_stopped: bool) -> None:
        try:
            if self._is_scripted and not self._is_idle:
                await self._wait_for_stragglers()
            await self._view.read_threads()  # the stops that are shown together are in by then
            if not has_stopped and not self._untold:
                self._show("no rank has paused yet; each will when its call returns. Try `status`")
        finally:
            self.is_waiting = False
        await self._tell(with_source=True)

    async def _tell(self, with_source: bool) -> None:
        untold, self._untold = self._untold, []
        if untold:
            await self._looking.tell_of_stops(untold, with_source)

    async def _wait_for_stragglers(self) -> None:
        """A script cannot see that a rank is about to stop, and wait for it as a person would."""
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
