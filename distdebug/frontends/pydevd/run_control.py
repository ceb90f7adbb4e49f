"""Moves the job for PyCharm, and shows PyCharm the session's stops, in order."""

from __future__ import annotations

import ast
import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable

from distdebug.aio import Tasks, reporting_bugs
from distdebug.dap.client import Client, CommandError
from distdebug.dap.framing import Json
from distdebug.frontends.pydevd import commands, replies
from distdebug.frontends.pydevd.breakpoints import NO_SUSPEND, Breakpoints
from distdebug.frontends.pydevd.replies import Event
from distdebug.frontends.pydevd.threads import Threads

_CURRENT = " (Current frame)"  # debugpy's mark, in a stack that goes on to where the error arose
_AUTOMATIC_RESUME_SECONDS = 0.5  # by then PyCharm has resumed from a stop that does not suspend
_STEPS = {
    commands.STEP_INTO: "stepIn",
    commands.STEP_INTO_MY_CODE: "stepIn",
    commands.STEP_OVER: "next",
    commands.STEP_OUT: "stepOut",
}


class RunControl:
    """Owns the queue of changes to show. A stop needs its stack, and later changes wait for it."""

    def __init__(
        self,
        session: Client,
        breakpoints: Breakpoints,
        send: Callable[[list[Event]], None],
        on_running: Callable[[str], None],
        tasks: Tasks,
    ) -> None:
        self.threads = Threads()
        self._session = session
        self._breakpoints = breakpoints
        self._send = send
        self._on_running = on_running
        self._tasks = tasks
        self._changes: asyncio.Queue[Callable[[], Awaitable[None]]] = asyncio.Queue()
        self._stacks: dict[str, list[Json]] = {}
        self._continues = 0  # how many have been sent; a stop from before the latest is over
        self._unanswered_continues = 0
        self._moves = 0  # how many steps and continues have been sent
        self._in_stop: set[str] = set()  # the threads whose latest event is a stop
        self._is_listing_queued = False
        self._is_just_my_code = False
        tasks.start(self._show_changes())

    # What the session reports

    def handle_event(self, name: str, body: Json) -> None:
        thread = str(body["threadId"])
        if name == "stopped" and not self._unanswered_continues:
            self._in_stop.add(thread)
            self._queue_stop(thread, body)
        elif name == "continued":
            self._in_stop.discard(thread)
            self._queue_running(thread)
        elif name == "thread" and not self._is_listing_queued:
            self._is_listing_queued = True
            self._changes.put_nowait(self._list_threads)

    async def _show_changes(self) -> None:
        while True:
            change = await self._changes.get()
            with reporting_bugs("showing PyCharm a change of the threads"):
                await change()

    async def _list_threads(self) -> None:
        self._is_listing_queued = False
        listed = (await self._session.call("threads"))["threads"]
        self._send(self.threads.listed({str(each["id"]): each["name"] for each in listed}))

    def _queue_running(self, thread: str | None) -> None:
        """With no thread, all threads run."""

        async def show() -> None:
            for each in [thread] if thread else list(self._stacks):
                self._stacks.pop(each, None)
                self._on_running(each)
            self._send(self.threads.running(thread) if thread else self.threads.all_running())

        self._changes.put_nowait(show)

    def _queue_stop(self, thread: str, stop: Json) -> None:
        continues, has_focus = self._continues, not stop.get("preserveFocusHint")
        described = asyncio.ensure_future(self._describe(thread, stop))  # all ranks' at once

        async def show() -> None:
            if self.threads.needs_listing(thread):
                await self._list_threads()
            frames, message = await described
            if continues != self._continues:
                return
            self._stacks[thread] = frames
            self._on_running(thread)  # the variables of an earlier stop are gone
            point = self._breakpoint_of(stop, frames)
            may_resume = has_focus and point is not None and point.policy == NO_SUSPEND
            self._send(
                self.threads.stopped(thread, stop["reason"], has_focus, frames, message, may_resume)
            )
            if may_resume:
                self._tasks.start(self._show_rest_unless_moved())
            if stop["reason"] == "exception":
                self._say(f"{self.threads.name_of(thread)} stopped on {stop.get('text')}")
            elif message is not None and not has_focus:
                self._send([replies.console(f"[{self.threads.name_of(thread)}] {message}\n")])

        self._changes.put_nowait(show)

    async def _show_held_back(self) -> None:
        self._send(self.threads.show_held_back())

    async def _show_rest_unless_moved(self) -> None:
        moves = self._moves
        await asyncio.sleep(_AUTOMATIC_RESUME_SECONDS)
        if moves == self._moves:
            await self._show_held_back()

    async def _describe(self, thread: str, stop: Json) -> tuple[list[Json], str | None]:
        """A stop's stack, and the message that PyCharm expects with it."""
        frames: list[Json] = stop.get("distdebugStack", [])
        if not frames:  # as for a rank that waits in a collective
            with contextlib.suppress(CommandError):  # the thread has moved on, which is shown next
                found = await self._session.call("stackTrace", threadId=int(thread))
                frames = found["stackFrames"]
        if stop["reason"] == "exception":
            return from_current(frames), self._breakpoints.id_for_exception(
                stop.get("description", "")
            )
        if (point := self._breakpoint_of(stop, frames)) is None or point.logged is None:
            return frames, None
        try:
            answer = await self._session.call(
                "evaluate",
                expression=point.logged,
                frameId=frames[0]["id"],
                context="watch",
                format={"rawString": True},
            )
        except CommandError as error:
            return frames, str(error)
        return frames, answer["result"]

    def _breakpoint_of(self, stop: Json, frames: list[Json]) -> commands.SetBreakpoint | None:
        if stop["reason"] != "breakpoint" or not frames:
            return None
        return self._breakpoints.at(
            os.path.realpath(frames[0]["source"]["path"]), frames[0]["line"]
        )

    def _say(self, text: str) -> None:
        self._send([replies.console(f"distdebug: {text}\n", is_error=True)])

    # What PyCharm sends

    async def resume(self, command: commands.Resume) -> None:
        if self.threads.resume(command.thread):
            self._continues += 1
            self._moves += 1
            self._unanswered_continues += 1
            self._queue_running(None)
            self._use_just_my_code(False)
            try:
                await self._session.call("continue")
            finally:
                self._unanswered_continues -= 1

    async def pause(self, command: commands.Pause) -> None:
        if self.threads.pause(command.thread):
            self._changes.put_nowait(self._show_held_back)
            await self._session.call("pause")

    async def step(self, command: commands.Step) -> None:
        self._use_just_my_code(command.kind == commands.STEP_INTO_MY_CODE)
        await self._step(command.thread, _STEPS[command.kind])

    async def list_calls(self, command: commands.ListCalls) -> str:
        calls = await self._calls(command.frame)
        return replies.document(
            replies.element("variant", name=name, isVisited="false") for name, _ in calls
        )

    async def step_into_call(self, command: commands.StepIntoCall) -> None:
        same = [
            number for name, number in await self._calls(command.frame) if name == command.function
        ]
        self._use_just_my_code(False)
        target = same[min(max(command.order, 0), len(same) - 1)] if same else None
        await self._step(command.thread, "stepIn", targetId=target)

    async def jump(self, command: commands.Jump) -> str:
        if not (frames := self._stacks.get(command.thread)):
            return "False\tthat thread is not stopped"
        try:
            found = await self._session.call(
                "gotoTargets", source=frames[0]["source"], line=command.line
            )
            target = found["targets"][0]["id"]
            await self._session.call("goto", threadId=int(command.thread), targetId=target)
        except CommandError as error:
            return f"False\t{error}"
        return "True\tjumped"

    async def _calls(self, frame: int) -> list[tuple[str, int]]:
        """The calls that are still to come on a frame's line: each function's name, and an id."""
        try:
            targets = (await self._session.call("stepInTargets", frameId=frame))["targets"]
        except CommandError:  # PyCharm then makes an ordinary Step Into
            return []
        return [(function_name(target["label"]), target["id"]) for target in targets]

    async def _step(self, thread: str, request: str, **arguments: int | None) -> None:
        if not self.threads.is_stopped(thread):
            raise CommandError("that thread is not stopped")
        self.threads.note_move()
        self._moves += 1
        self._queue_running(thread)
        try:
            await self._session.call(request, threadId=int(thread), **arguments)
        except CommandError as error:
            # PyCharm shows no answer to a step, and would wait for a stop for ever.
            self._say(str(error))
            if thread in self._in_stop:  # else an earlier step is still moving it
                self._queue_stop(thread, {"reason": "step"})

    def _use_just_my_code(self, is_on: bool) -> None:
        """Only Step Into My Code skips libraries.

        The setting lasts until the next move, since a rank that lags makes the same step later.
        """
        if is_on != self._is_just_my_code:
            self._is_just_my_code = is_on
            self._session.tell("distdebugSettings", justMyCode=is_on)


def from_current(frames: list[Json]) -> list[Json]:
    """Begin an exception's stack at the frame that has stopped, since PyCharm selects the first."""
    for depth, frame in enumerate(frames):
        if frame["name"].endswith(_CURRENT):
            return [{**frame, "name": frame["name"].removesuffix(_CURRENT)}, *frames[depth + 1 :]]
    return frames


def function_name(label: str) -> str:
    """`fc` for a step-in target of debugpy's such as `self.fc(x) (call 2)`."""
    text = label.rpartition(" (call ")[0] or label
    try:
        called = ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError):
        return text
    called = called.func if isinstance(called, ast.Call) else called
    return str(getattr(called, "attr", None) or getattr(called, "id", text))
