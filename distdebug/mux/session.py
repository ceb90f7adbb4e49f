"""One editor's session over the debugged ranks.

Each request is answered exactly once, by a task of its own, so a silent rank holds up no other.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Set
from typing import Protocol

from distdebug.dap.channel import Channel, is_request
from distdebug.dap.framing import FramingError, Json
from distdebug.model.streams import STDOUT
from distdebug.mux import breakpoints, control, inspection
from distdebug.mux.across import Across
from distdebug.mux.ballots import Answer
from distdebug.mux.comparing import Comparing
from distdebug.mux.console import Console
from distdebug.mux.effects import ThreadKey
from distdebug.mux.errands import Errands
from distdebug.mux.ids import StaleId
from distdebug.mux.link import DEADLINE_SECONDS, RankLink, Refusal
from distdebug.mux.stepping import Stepping
from distdebug.mux.tasks import Tasks
from distdebug.mux.threads import Threads

# The rest of an attach or launch request, which can hold the whole environment, stays here.
_RANK_SETTINGS = (
    "autoReload",
    "breakOnSystemExit",
    "breakOnSystemExitZero",
    "clientOS",
    "debugStdLib",
    "django",
    "flask",
    "jinja",
    "justMyCode",
    "maxExceptionStackFrames",
    "pathMappings",
    "resolveSymlinks",
    "rules",
    "showReturnValue",
    "variablePresentation",
)
_FAREWELL_SECONDS = 1.0


class DebuggedJob(control.Watched, Protocol):
    async def editor_attached(self, session: Session) -> None:
        """Hand the session its ranks. Returns when they are there, or too late to wait for."""

    def editor_configured(self) -> None: ...

    def debug(self, ranks: Set[int]) -> None: ...

    def terminate(self) -> None: ...

    async def status(self) -> Json: ...


class Session:
    def __init__(
        self, editor: Channel, job: DebuggedJob, world_size: int, inherited: ThreadKey | None = None
    ) -> None:
        """`inherited` is the focus of a session that this one takes over from."""
        self._inherited = inherited
        self.is_handed_over = False
        self.shares_screen = False  # with the launcher, which shows what the ranks print
        self._editor = editor
        self._job = job
        self._links: dict[int, RankLink] = {}
        self._tasks = Tasks()
        self._stepping = Stepping(world_size)
        self._threads = Threads(self._links, world_size)
        self._inspection = inspection.Inspection(
            self._links, self._threads, self._stepping, world_size
        )
        self._breakpoints = breakpoints.Breakpoints(
            self._links,
            world_size,
            lambda point: editor.event("breakpoint", reason="changed", breakpoint=point),
        )
        self._errands = Errands(self._links, self._stepping)
        comparing = Comparing(self._errands, self._inspection, world_size)
        across = Across(
            self._inspection,
            comparing,
            self._stepping,
            world_size,
            lambda: editor.event("invalidated", areas=["variables"]),
        )
        self._control = control.Control(
            editor,
            job,
            self._links,
            self._stepping,
            self._threads,
            self._inspection,
            self._breakpoints,
            self._tasks,
            self.say,
            across.rank_stopped,
        )
        console = Console(
            self._links,
            self._inspection,
            self._errands,
            comparing,
            self._threads,
            self._stepping,
            world_size,
            job.debug,
            job.status,
            self.say,
        )
        self._handlers: dict[str, Callable[[Json], Awaitable[Json]]] = {
            "configurationDone": self._configuration_done,
            "threads": lambda _: self._threads.listing(),
            "stackTrace": self._inspection.stack_trace,
            "exceptionInfo": self._inspection.exception_info,
            "source": self._inspection.source,
            "modules": self._inspection.modules,
            "gotoTargets": self._inspection.goto_targets,
            "goto": self._inspection.goto,
            "evaluate": console.evaluate,
            "distdebugStatus": lambda _: job.status(),
            "distdebugSettings": self._change_settings,
            "scopes": across.scopes,
            "variables": across.variables,
            **{c: functools.partial(self._breakpoints.replace, c) for c in breakpoints.COMMANDS},
            **{
                c: functools.partial(self._inspection.by_reference, c)
                for c in inspection.BY_REFERENCE
            },
        }
        self._closed = asyncio.Event()
        self.ends_job = False
        self._dropped_output = False
        self.attached = False
        self.configured = False
        self.wants_rank_output = False
        self.prepared: set[int] = set()  # ranks that hold the editor's breakpoints

    @property
    def stopped_ranks(self) -> set[int]:
        return {key.rank for key in self._stepping.stops}

    async def serve(self, first: Json | None = None, ends_job: bool = False) -> None:
        """Serve an editor whose `initialize` has been answered, until it leaves."""
        self.ends_job = ends_job
        try:
            message = first or await self._editor.receive()
            while message is not None and self._dispatch(message):
                message = await self._editor.receive()
        except FramingError as error:
            self.say(f"closing this connection: {error}")
        finally:
            self._closed.set()
            self._tasks.cancel()
            self._errands.close()
            if self.ends_job:
                self._job.terminate()
            else:
                self._control.close()
                for link in () if self.is_handed_over else self._links.values():
                    link.end()

    def hand_over(self) -> ThreadKey:
        """End this session, and leave the ranks stopped. Returns the focus."""
        self.is_handed_over = True
        self._closed.set()
        self._breakpoints.withdraw()
        for link in self._links.values():
            link.hand_over()
        self._editor.event("distdebugTakenOver")
        self._editor.close()
        return self._stepping.focus

    def tell_of_hang(self, kind: str) -> None:
        self._editor.event("distdebugHang", kind=kind)

    async def finish(self, exit_code: int) -> None:
        self._editor.event("exited", exitCode=exit_code)
        self._editor.event("terminated")
        with contextlib.suppress(asyncio.TimeoutError):  # editors answer with `disconnect`
            await asyncio.wait_for(self._closed.wait(), _FAREWELL_SECONDS)
        await self._editor.close_after_sending(_FAREWELL_SECONDS)

    async def add(self, link: RankLink) -> None:
        """Bring a rank into the session. Returns once it holds every breakpoint."""
        if link.rank in self._links or self._closed.is_set():
            return
        self._links[link.rank] = link
        replies = [
            link.begin(self._inspection.settings, self._hear),
            *self._breakpoints.place_all(link),
        ]
        self._control.rank_joined(link.rank)
        await asyncio.wait(replies, timeout=DEADLINE_SECONDS)
        self.prepared.add(link.rank)

    def remove(self, rank: int, how: str) -> None:
        self._links.pop(rank, None)
        self._threads.rank_ended(rank, how)
        if self.attached:
            self._control.rank_left(rank)

    def answer_rank(self, rank: int, question: Json, reply: Answer) -> None:
        self._errands.answer_rank(rank, question, reply)

    def write(self, stream: int, text: str) -> None:
        category = "stdout" if stream == STDOUT else "stderr"
        self._output("console" if text.startswith("distdebug: ") else category, text)

    def say(self, text: str) -> None:
        self._output("console", f"distdebug: {text}\n")

    def _output(self, category: str, text: str) -> None:
        was_dropping, self._dropped_output = self._dropped_output, self._editor.congested
        if not self._dropped_output:
            readable = text.encode(errors="backslashreplace").decode()
            self._editor.event("output", category=category, output=readable)
        elif not was_dropping:
            self._editor.event(
                "output", output="distdebug: output is skipped until the editor catches up\n"
            )

    def _hear(self, link: RankLink, event: str, body: Json) -> None:
        if event in ("stopped", "continued", "thread"):
            self._control.hear(link, event, body)
        elif event == "breakpoint":
            self._breakpoints.changed(link.rank, body["breakpoint"])
        elif event == "output" and body.get("category") != "telemetry":
            if self.shares_screen and body.get("category") in ("stdout", "stderr"):
                return
            self._rank_output(link.rank, body.get("category", "console"), body["output"])

    def _rank_output(self, rank: int, category: str, text: str) -> None:
        """Logpoints, and what an expression prints. print() sends its newline on its own."""
        lines = "".join(f"[rank {rank}] {line}\n" for line in text.splitlines() if line.strip())
        if lines:
            self._output("console" if category == "important" else category, lines)

    def _dispatch(self, request: Json) -> bool:
        """Returns whether the session goes on."""
        if not is_request(request) or self.is_handed_over:
            return True
        command, arguments = request["command"], request.get("arguments")
        arguments = arguments if isinstance(arguments, dict) else {}
        if command == "disconnect":
            self.ends_job |= arguments.get("terminateDebuggee") is True
            self._editor.respond(request)
            return False
        self._tasks.start(self._answer(request, arguments))
        return True

    async def _answer(self, request: Json, arguments: Json) -> None:
        command = request["command"]
        try:
            if command in control.COMMANDS:
                self._control.handle(request, arguments)
            elif command == "terminate":
                self._editor.respond(request)
                self.ends_job = True
                self._job.terminate()
            elif command in ("attach", "launch"):
                self._attach(request, arguments)
            elif command in self._handlers:
                self._editor.respond(request, await self._handlers[command](arguments))
            else:
                raise Refusal(f"distdebug does not support the request {command!r}")
        except Refusal as error:
            self._editor.refuse(request, str(error))
        except StaleId:
            self._editor.refuse(request, "that rank has moved on since")
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            self._editor.refuse(request, f"the {command} request is malformed: {error!r}")

    def _attach(self, request: Json, arguments: Json) -> None:
        if self.attached:
            raise Refusal("this session has already started")
        options = arguments.get("debugOptions") or []
        settings = {name: arguments[name] for name in _RANK_SETTINGS if name in arguments}
        # debugpy keeps what the last editor chose, so its defaults are spelled out.
        settings.setdefault(
            "justMyCode", not ("DebugStdLib" in options or settings.get("debugStdLib"))
        )
        settings.setdefault("showReturnValue", "ShowReturnValue" in options)
        if "WindowsClient" in options:
            settings.setdefault("clientOS", "windows")
        self._inspection.settings = settings
        self.wants_rank_output = self.ends_job or arguments.get("redirectOutput") is True
        self.attached = True
        self._editor.respond(request)
        self._tasks.start(self._begin())

    async def _begin(self) -> None:
        await self._job.editor_attached(self)
        self._editor.event("initialized")
        await self._control.watch()

    async def _configuration_done(self, arguments: Json) -> Json:
        if not self.attached:
            raise Refusal("send attach before configurationDone")
        # debugpy answers in order, so these answers mean that the breakpoints are in place.
        await self._threads.listing()
        self.configured = True
        if self._inherited is not None:
            self._control.adopt_stops(self._inherited)
        self._job.editor_configured()
        return {}

    async def _change_settings(self, arguments: Json) -> Json:
        settings = self._inspection.settings
        settings.update({name: arguments[name] for name in _RANK_SETTINGS if name in arguments})
        await asyncio.gather(
            *(link.result(link.configure(settings)) for link in self._links.values())
        )
        return {}
