"""One editor's session over the debugged ranks.

Each request is answered exactly once, by a task of its own, so a silent rank holds up no other.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable
from typing import Protocol

from distdebug.aio import INTERNAL_ERROR, Tasks, reporting_bugs
from distdebug.dap.channel import Channel, is_request
from distdebug.dap.framing import FramingError, Json
from distdebug.model.decoding import Malformed
from distdebug.model.messages.from_rank import WorkerIdle
from distdebug.model.messages.to_worker import BreakpointPlaces
from distdebug.model.process_id import ProcessId
from distdebug.model.wire import Message, Reply
from distdebug.mux import run_control
from distdebug.mux.client import columns, requests
from distdebug.mux.client.output import ConsoleOutput
from distdebug.mux.client.paths import EditorPaths
from distdebug.mux.client.settings import for_ranks, is_same_job, named_for_ranks
from distdebug.mux.console.handlers import Console, Inspected
from distdebug.mux.console.module_breakpoints import ConsoleBreakpoints
from distdebug.mux.console.shards import Shards
from distdebug.mux.stepping.effects import ThreadKey
from distdebug.mux.stepping.rules import SteppingRules
from distdebug.mux.target import breakpoints, inspection
from distdebug.mux.target.ids import StaleId
from distdebug.mux.target.link import DEADLINE_SECONDS, RankLink, Refusal
from distdebug.mux.target.threads import Threads

_FAREWELL_SECONDS = 1.0
_SKIPPED_LIBRARY = "Frame skipped from debugging"  # debugpy goes on with advice about launch.json


class DebuggedJob(run_control.Watched, Inspected, Protocol):
    """What a session needs from the job that it debugs."""

    async def client_attached(self, session: Session) -> None:
        """Add the ranks to the session. Return once they are prepared, or after a timeout."""

    def client_configured(self) -> None: ...

    def breakpoints_changed(self) -> None: ...

    def host_of(self, rank: int) -> str | None: ...

    def will_debug(self, rank: int) -> bool: ...

    def is_ending(self) -> bool: ...

    def terminate(self) -> None: ...


class Session:
    """Owns one client's DAP connection, its links to the ranks, and its breakpoints."""

    def __init__(
        self, editor: Channel, job: DebuggedJob, world_size: int, inherited: ThreadKey | None = None
    ) -> None:
        """`inherited` is the focus of a session that this one takes over from."""
        self._inherited = inherited
        self.is_handed_over = False
        self.is_own_prompt = False  # the client is in the terminal that shows the ranks' output
        self._editor = editor
        self._job = job
        self.output = ConsoleOutput(editor)
        self._links: dict[ProcessId, RankLink] = {}
        self._tasks = Tasks()
        self._watching: asyncio.Task[None] | None = None
        self._request: Json = {}  # the arguments of attach or launch
        self._paths = EditorPaths(lambda: self._inspection.settings)
        self._breakpoints = breakpoints.Breakpoints(
            self._links,
            world_size,
            self._paths,
            lambda point: editor.event("breakpoint", reason="changed", breakpoint=point),
            self.output.say,
            job.breakpoints_changed,
        )
        self.console_breakpoints = ConsoleBreakpoints(self._breakpoints)
        self.addressed: frozenset[int] | None = None
        self._shards = Shards()
        self._closed = asyncio.Event()
        self.ends_job = False
        self.attached = False
        self.configured = False
        self.wants_rank_output = False
        self._assemble(world_size)

    def _assemble(self, world_size: int) -> None:
        """Build the objects that last for one run."""
        editor, job = self._editor, self._job
        self.prepared: set[int] = set()  # ranks that hold the editor's breakpoints
        self.prepared_workers: set[ProcessId] = set()
        self._stepping = SteppingRules(world_size)
        self._threads = Threads(self._links, world_size, job.host_of, job.will_debug)
        self._inspection: inspection.Inspection = inspection.Inspection(
            self._links, self._threads, self._stepping, self._paths, world_size
        )
        console = Console(
            self,
            editor,
            job,
            self._links,
            self._threads,
            self._stepping,
            self._inspection,
            self._shards,
            world_size,
            self.output.say,
        )
        self._frame_calls = console.frame_calls
        self._control = run_control.RunControl(
            editor,
            job,
            self._links,
            self._stepping,
            self._threads,
            self._inspection,
            self._breakpoints,
            self._tasks,
            self.output.say,
            console.across.rank_stopped,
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
            "stepInTargets": self._control.step_in_targets,
            "distdebugStatus": lambda _: job.status(),
            "distdebugSettings": self.change_settings,
            **console.handlers,
            **{c: functools.partial(self._breakpoints.replace, c) for c in breakpoints.COMMANDS},
            **{
                c: functools.partial(self._inspection.by_reference, c)
                for c in inspection.BY_REFERENCE
            },
        }

    def begin_run(self, world_size: int) -> None:
        for process in list(self._links):
            self.remove(process, "ending")
        self._control.end_run()
        self._frame_calls.close()
        settings, stepping = self._inspection.settings, self._stepping
        self._assemble(world_size)
        self._inspection.settings = settings
        self._stepping.keep_choices_of(stepping)
        self._paths.begin_run()
        self._shards.begin_run()
        self.addressed = self.addressed and (self.addressed & set(range(world_size)) or None)
        self._breakpoints.begin_run(world_size)
        if self._watching is not None:
            self._watching.cancel()
            self._watching = self._tasks.start(self._control.watch())
            self._control.rename(0)
            if self._request.get("distdebugPreparesRuns"):  # the client will configure the new run
                self.configured = False
                self._editor.event("distdebugNewRun")

    @property
    def stopped_processes(self) -> set[ProcessId]:
        return {key.process for key in self._stepping.stops}

    @property
    def breakpoint_places(self) -> BreakpointPlaces:
        return self._breakpoints.places

    def is_in_use(self, process: ProcessId) -> bool:
        return self._stepping.is_using(process)

    async def serve(self, first: Json | None = None, ends_job: bool = False) -> None:
        """Serve an editor whose `initialize` has been answered, until it leaves."""
        self.ends_job = ends_job
        try:
            message = first or await self._editor.receive()
            while message is not None and self._dispatch(message):
                message = await self._editor.receive()
        except FramingError as error:
            self.output.say(f"closing this connection: {error}")
        finally:
            self._closed.set()
            self._tasks.cancel()
            self._frame_calls.close()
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

    def notify_of_hang(self, kind: str) -> None:
        self._editor.event("distdebugHang", kind=kind)

    def notify_of_idleness(self) -> None:
        self._editor.event("distdebugIdle")

    async def finish(self, exit_code: int) -> None:
        self._editor.event("exited", exitCode=exit_code)
        self._editor.event("terminated")
        with contextlib.suppress(asyncio.TimeoutError):  # editors answer with `disconnect`
            await asyncio.wait_for(self._closed.wait(), _FAREWELL_SECONDS)
        await self._editor.close_after_sending(_FAREWELL_SECONDS)

    async def add(self, link: RankLink) -> None:
        """Bring a rank or a worker into the session. Returns once it holds every breakpoint."""
        if link.process in self._links or self._closed.is_set():
            return
        self._links[link.process] = link
        replies = [
            link.begin(self._inspection.settings, self._handle_event),
            *self._breakpoints.place_all(link),
        ]
        self._control.process_added(link)
        await asyncio.wait(replies, timeout=DEADLINE_SECONDS)
        if self._links.get(link.process) is not link:
            return
        if link.process.is_worker:
            self.prepared_workers.add(link.process)
        else:
            self.prepared.add(link.rank)

    def remove(self, process: ProcessId, how: str) -> None:
        self._links.pop(process, None)
        self.prepared_workers.discard(process)
        if not process.is_worker:
            self._threads.rank_ended(ThreadKey(process).rank, how)
        if self.attached:
            self._control.process_left(process, passes_focus=not self._job.is_ending())

    def note_arrival(self, rank: int) -> None:
        self.prepared.discard(rank)
        self._threads.rank_ended(rank, "")
        if self._watching is not None:
            self._control.rename(rank)

    def handle_question(self, process: ProcessId, question: Message, reply: Reply) -> None:
        if not isinstance(question, WorkerIdle):
            self._frame_calls.handle_question(ThreadKey(process).rank, question, reply)
        elif (link := self._links.get(process)) is not None:
            self._control.worker_is_idle(link.main_key)

    def _handle_event(self, link: RankLink, event: str, body: Json) -> None:
        if event in ("stopped", "continued", "thread"):
            self._control.handle_event(link, event, body)
        elif event == "breakpoint":
            self._breakpoints.changed(link.process, body["breakpoint"])
        elif event == "output" and body.get("category") != "telemetry":
            is_prompt = self._editor.abilities.get("clientID") == "distdebug"
            if self.is_own_prompt and body.get("category") in ("stdout", "stderr"):
                return
            if is_prompt and body["output"].startswith(_SKIPPED_LIBRARY):
                return
            self.output.from_debugger(link.rank, body.get("category", "console"), body["output"])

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
        command, refuse = request["command"], functools.partial(self._editor.refuse, request)
        with reporting_bugs(f"answering {command}", then=lambda: refuse(INTERNAL_ERROR)):
            try:
                await self._carry_out(command, request, requests.checked(command, arguments))
            except Refusal as error:
                refuse(str(error))
            except StaleId:
                refuse("that rank has moved on since")
            except Malformed as error:
                refuse(f"the {command} request is malformed: {error}")

    async def _carry_out(self, command: str, request: Json, arguments: Json) -> None:
        if command in run_control.COMMANDS:
            self._control.handle(request, arguments)
        elif command == "terminate":
            self._editor.respond(request)
            self.ends_job = True
            self._job.terminate()
        elif command == "restart":
            self._restart(request, arguments)
        elif command in ("attach", "launch"):
            self._attach(request, arguments)
        elif command in self._handlers:
            self._editor.respond(request, await self._handle(command, arguments))
        else:
            raise Refusal(f"distdebug does not support the request {command!r}")

    async def _handle(self, command: str, arguments: Json) -> Json:
        handler = self._handlers[command]
        if self._editor.abilities.get("columnsStartAt1") is False:
            return columns.to_editor(await handler(columns.from_editor(command, arguments)))
        return await handler(arguments)

    def _attach(self, request: Json, arguments: Json) -> None:
        if self.attached:
            raise Refusal("this session has already started")
        self._request = {**arguments, "request": request["command"]}
        self._inspection.settings = for_ranks(arguments)
        self.wants_rank_output = self.ends_job or arguments.get("redirectOutput") is True
        self.attached = True
        self._editor.respond(request)
        self._tasks.start(self._begin())

    async def _begin(self) -> None:
        await self._job.client_attached(self)
        self._editor.event("initialized")
        self._watching = self._tasks.start(self._control.watch())

    def _restart(self, request: Json, arguments: Json) -> None:
        latest = arguments.get("arguments") or self._request
        is_launch = self._request.get("request") == "launch"
        if is_launch and not is_same_job(latest, self._request):
            self._editor.respond(request)
            self._editor.event("terminated", restart=True)  # the editor then launches anew
            return
        self._job.restart(
            *(arguments.get(f"distdebug{key}") is True for key in ("StopOnEntry", "AtOrigin"))
        )
        self._editor.respond(request)
        if latest is not self._request:
            packages = self._inspection.settings.get("distdebugPackages", [])
            self._inspection.settings = {**for_ranks(latest), "distdebugPackages": packages}

    async def _configuration_done(self, arguments: Json) -> Json:
        if not self.attached:
            raise Refusal("send attach before configurationDone")
        # debugpy answers in order, so these answers mean that the breakpoints are in place.
        await self._threads.listing()
        self.configured = True
        if self._inherited is not None:
            self._control.adopt_stops(self._inherited)
            self._inherited = None
        self._job.client_configured()
        return {}

    async def debug_package(self, name: str) -> None:
        known = self._inspection.settings.get("distdebugPackages", [])
        await self.change_settings({"distdebugPackages": [*known, name]})

    async def change_settings(self, arguments: Json) -> Json:
        settings = self._inspection.settings
        settings.update(named_for_ranks(arguments))
        await asyncio.gather(
            *(link.result(link.configure(settings)) for link in self._links.values())
        )
        await self._breakpoints.retry_refused()
        return {}
