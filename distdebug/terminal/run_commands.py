"""The commands that move the job, and wait for it to stop. The launcher picks the ranks."""

from __future__ import annotations

import asyncio
import contextlib
import re
import time
from collections.abc import Callable

from distdebug.dap.client import CommandError
from distdebug.dap.framing import Json
from distdebug.model.ranks import as_count, format_ranks
from distdebug.terminal import scopes
from distdebug.terminal.breakpoints import Breakpoints
from distdebug.terminal.inspect_commands import InspectCommands
from distdebug.terminal.view import View, function_of, path_of, with_title

_PAUSE_SECONDS = 2.5
_STRAGGLERS_SECONDS = 5.0
# These read the return values that debugpy has saved. A method's key starts with its class. The
# value of a module's forward may be saved under the name of torch's function that calls it.
_NAME = "k.split('.')[-1].replace('_wrapped_call_impl', 'forward')"
_RETURNED = f"[v for k, v in __pydevd_ret_val_dict.items() if {_NAME} == {{!r}}][-1]"
_HAVE_RETURNED = f"' '.join({_NAME} for k in __pydevd_ret_val_dict if not k.endswith('__'))"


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
        self._any_stop = asyncio.Event()
        self._returned_from = ""  # the function that the last command, `r`, has left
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
            self._any_stop.set()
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
        if argument not in ("", "origin"):
            raise CommandError(
                "the script's arguments cannot be changed here; quit, and run it again"
            )
        self.is_waiting = True
        try:
            self._new_run.clear()
            stops = not (self._stops_itself or self._breakpoints.any_enabled)
            await self._view.connection.call(
                "restart", distdebugStopOnEntry=stops, distdebugAtOrigin=bool(argument)
            )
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
        function = function_of(await self._view.frame())
        if await self._move(*["stepOut"] * (self._view.depth + 1)):
            self._returned_from = function
            # debugpy also notes None when the function has raised.
            answer = await self._returned(function)
            if answer and not re.search(r"^ranks? [\d,-]+: None$", answer, re.MULTILINE):
                self._show(with_title(f"{function} returned:", answer))

    async def show_returned(self, argument: str) -> None:
        """After `r`, show that function's value. Otherwise, those of the calls stepped over."""
        names = [self._returned_from]
        if not self._returned_from:
            with contextlib.suppress(CommandError):
                names = (
                    await self._view.evaluate(_HAVE_RETURNED, format={"rawString": True})
                ).split()
        answers = {
            name: answer for name in names if name and (answer := await self._returned(name))
        }
        if not answers:
            raise CommandError("no call has returned to this frame during a step; try `r`")
        for name, answer in answers.items():
            self._show(with_title(f"{name} returned:", answer))

    async def _returned(self, function: str) -> str:
        answer = await self._view.evaluate_addressed(_RETURNED.format(function))
        is_missing = re.search(r"^ranks? [\d,-]+: (NameError|IndexError)", answer, re.MULTILINE)
        return "" if is_missing else answer

    async def jump(self, argument: str) -> None:
        """Jump on the focused rank, and on the addressed ranks that are stopped on its line."""
        view = self._view
        frame, line = await view.frame(), as_count(argument)
        if line is None:
            raise CommandError("write `jump LINE`")
        if view.depth:
            raise CommandError("only the innermost frame can jump; `d` goes back to it")
        lines = scopes.statement_lines(
            scopes.read(path_of(frame)), function_of(frame), frame["line"]
        )
        if line not in lines:
            known = f"those are on lines {format_ranks(lines)}" if lines else "it has none"
            raise CommandError(
                f"no statement of {function_of(frame)} begins on line {line}; {known}"
            )
        threads = [view.thread]
        for thread in sorted({view.thread_of(rank) for rank in view.addressed} & view.stops.keys()):
            top = (await view.stack(thread))[:1]
            if thread != view.thread and [(path_of(f), f["line"]) for f in top] == [
                (path_of(frame), frame["line"])
            ]:
                threads.append(thread)
        self.is_waiting = True
        try:
            for thread in threads:
                await self._jump(thread, frame["source"], line)
        finally:
            view.focus(threads[0])
            self.is_waiting = False
        await self._tell(with_source=True)

    async def _jump(self, thread: int, source: Json, line: int) -> None:
        call, before = self._view.connection.call, self._view.stops.get(thread)
        (target,) = (await call("gotoTargets", source=source, line=line))["targets"]
        try:
            await call("goto", threadId=thread, targetId=target["id"])
        except CommandError:
            raise CommandError(
                f"rank {self._view.rank_of(thread)} cannot jump there. Python jumps only from the "
                "start of a line, which `n` reaches, and never into a loop or a `with` block"
            ) from None
        with contextlib.suppress(asyncio.TimeoutError):
            while self._view.stops.get(thread, before) is before:
                self._any_stop.clear()
                await asyncio.wait_for(self._any_stop.wait(), _STRAGGLERS_SECONDS)

    async def until(self, argument: str) -> None:
        frame = await self._view.frame()
        if argument and as_count(argument) is None:
            raise CommandError("write `until`, or `until LINE`")
        target = int(argument or frame["line"] + 1)
        if target <= frame["line"]:
            raise CommandError(
                f"line {target} is not after this one; use `tbreak {target}` and `c`"
            )
        lines = scopes.statement_lines(
            scopes.read(path_of(frame)), function_of(frame), frame["line"]
        )
        await self._breakpoints.before_moving(path_of(frame), (n for n in lines if n >= target))
        await self._move(*["stepOut"] * (self._view.depth + 1), is_prepared=True)

    async def _move(self, *commands: str, is_prepared: bool = False) -> bool:
        """Send each DAP request and wait for its stop. Return whether every step ran to its end."""
        view, self._returned_from = self._view, ""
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
