"""distdebug's own debugging: adds each run's ranks to the client's session, then releases them."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Set
from typing import TYPE_CHECKING

from distdebug.aio import Tasks
from distdebug.dap.channel import Channel, channel_pair
from distdebug.dap.framing import Json
from distdebug.launcher.debug.attach_hints import AttachHints
from distdebug.launcher.debug.clients import (
    ATTACHED_PROMPT,
    EDITOR,
    OUTER_EDITOR,
    OWN_PROMPT,
    ClientKind,
    Clients,
)
from distdebug.launcher.debug.editor_port import EditorPort
from distdebug.launcher.debug.holds import Holds
from distdebug.launcher.debug.interface import (
    EDITOR_GRACE_SECONDS,
    ControlledJob,
    Debugging,
    FrontEnd,
)
from distdebug.launcher.debug.links import Links
from distdebug.launcher.debug.prompt_host import MakePrompt, PromptHost
from distdebug.launcher.debug.workers import Workers
from distdebug.launcher.ranks import probes
from distdebug.launcher.ranks.ownership import Ownership
from distdebug.launcher.ranks.table import Debugger, Process, ProcessTable
from distdebug.launcher.reporter import Reporter
from distdebug.model.errors import UsageError
from distdebug.model.limits import ABSENT_RANK_SECONDS
from distdebug.model.messages.answers import FrameContents, Proceed
from distdebug.model.messages.from_rank import (
    DebuggerFailed,
    DebuggerStarted,
    Hold,
    Ready,
)
from distdebug.model.messages.to_rank import ReadFrame
from distdebug.model.process_id import ProcessId
from distdebug.model.ranks import EVERY_RANK, name_ranks
from distdebug.model.snapshot import Snapshot
from distdebug.model.spec import JobSpec
from distdebug.model.wire import Reply
from distdebug.mux.stepping.effects import ThreadKey
from distdebug.mux.target.link import Refusal
from distdebug.supervisor.guardian import GRACE_SECONDS

if TYPE_CHECKING:
    from distdebug.mux.session import Session

_RANKS_START_SECONDS = 30.0


class DebugCoordinator(Debugging):
    """Owns the choice of ranks to debug, which like the session outlives a run.

    The job uses this class as its `Debugging`, and the session as its `DebuggedJob`.
    """

    def __init__(
        self,
        spec: JobSpec,
        reporter: Reporter,
        job: ControlledJob,
        ownership: Ownership,
        make_prompt: MakePrompt | None,
        owner: tuple[Channel, Json] | None,
        front_end: FrontEnd | None = None,
    ) -> None:
        """`owner` is an editor that has started the job itself, with its launch request."""
        self._spec = spec
        self._screen = reporter.screen
        self._say_once = reporter.say_once
        self._job = job
        self._ownership = ownership
        self._owner = owner
        self._front_end = front_end
        self.grace_seconds = EDITOR_GRACE_SECONDS if front_end else GRACE_SECONDS
        self._tasks = Tasks()
        clients = self._clients = Clients(reporter.screen, self._open_session, self._client_left)
        self._port = EditorPort(spec, lambda c: clients.greet(c, EDITOR), reporter.say_once)
        self._prompt_host = PromptHost(
            make_prompt, reporter.screen, lambda c: clients.greet(c, OWN_PROMPT), spec.terminal
        )
        self._hints = AttachHints(self._port, self._prompt_host, reporter)
        self._wanted = set(spec.debug_ranks)
        self._stops_on_entry = spec.stop_on_entry
        self._awaits_first_client = bool(spec.debug_ranks and (spec.wait or front_end))
        self._skips_holds = False  # set once piped prompt commands have ended: no client will come
        self._is_closed = False
        self._ranks_changed = asyncio.Event()

    @property
    def session(self) -> Session | None:
        return self._clients.session

    @property
    def prompt_host(self) -> PromptHost:
        return self._prompt_host

    @property
    def workers(self) -> Workers:
        return self._workers

    @property
    def has_client(self) -> bool:
        return self._clients.attached is not None

    @property
    def stopped_ranks(self) -> set[int]:
        return self._holds.held | {ThreadKey(process).rank for process in self._stopped_processes}

    @property
    def _stopped_processes(self) -> set[ProcessId]:
        return self._workers.held | (self.session.stopped_processes if self.session else set())

    @property
    def held_ranks(self) -> dict[int, str]:
        is_ready = self.session is not None and self.session.configured
        reason = "waiting for the other ranks" if is_ready else "waiting for a debugger"
        reasons = dict.fromkeys(self.stopped_ranks, "")
        stopped = self._stopped_processes | set(map(ProcessId.of_rank, self._holds.held))
        for process in sorted(stopped, reverse=True):
            rank = ThreadKey(process).rank
            if ProcessId.of_rank(rank) not in stopped:
                reasons[rank] = f"paused by a stop in DataLoader worker {process.worker}"
        return reasons | dict.fromkeys(self._holds.waiting, reason)

    def will_debug(self, rank: int) -> bool:
        return rank in self._wanted

    # The job's life

    def reserve_port(self, cleanup: contextlib.AsyncExitStack) -> None:
        if self._owner is None and self._front_end is None:
            self._port.reserve(cleanup)

    def announce(self) -> None:
        if self._owner is not None:
            self._tasks.start(self._clients.serve(self._owner[0], EDITOR, self._owner[1]))
        if self._front_end is not None:
            self._tasks.start(self._run_front_end(self._front_end))
        self._hints.at_start(self._spec.terminal, not self._holds.may_begin, self._has_job)

    def begin_run(self, table: ProcessTable) -> None:
        self._table = table
        self._holds = Holds(table, may_begin=not (self._awaits_first_client or self.has_client))
        self._absence_timer: asyncio.TimerHandle | None = None
        needs_port = self._ownership.needs_debugger_port
        self.links = Links(table, needs_port, self._add_link, self._remove_link, self._say_once)
        self._workers = Workers(table, self.links, lambda: self._clients.attached, self._release)
        if self.session is not None:
            self.session.begin_run(table.world_size)

    def end_run(self) -> None:
        self.links.close()
        for worker in self._table.workers:
            worker.peer.close()

    async def close(self, exit_code: int) -> None:
        self._is_closed = True
        self._port.close()
        if self.session is not None:
            await self.session.finish(exit_code)
        self.end_run()

    # Processes

    def process_added(self, process: Process) -> None:
        if process.info is not None:  # joined and spawned ranks arrive one by one
            self._absence_timer = self._absence_timer or asyncio.get_running_loop().call_later(
                ABSENT_RANK_SECONDS, self._give_up_on_absent, self._holds
            )
            if self.session is not None:
                self.session.note_arrival(process.rank)
            elif self._spec.command and not self._holds.may_begin:
                self._hints.offer_prompt()
        elif (link := process.debugger.ready_link) is not None:
            link.process, link.local_rank = process.id, process.rank
            self.links.use_if_ready(process)

    def process_set_aside(self, process: Process) -> None:
        if (link := process.debugger.ready_link) is not None:
            link.end()  # the link stays open, with no breakpoints
        else:
            process.debugger = Debugger()

    def process_ended(self, process: Process, how: str) -> None:
        self._holds.forget(process)
        self.links.make_unavailable(process, how)

    def handle_ready(self, process: Process, message: Ready, reply: Reply) -> None:
        process.at_entry = reply
        if process.rank in self._wanted and not process.debugger.is_ordered:
            self._holds.start_debugger(process, self.links.order)
        self._release()

    def handle_hold(self, process: Process, message: Hold, reply: Reply) -> None:
        rank = process.rank
        if process.id.is_worker:
            self._hold_worker(process, message, reply)
            return
        if message.is_failure:
            self._holds.note_failure(process)
        if not (process.debugger.is_ordered or (self._skips_holds and self.session is None)):
            # Start debugpy on the thread that asks, so that it need not attach to a running thread.
            self._wanted.add(rank)
            reply(Proceed(start_debugger=self.links.order(process)))
        else:
            self._holds.hold(process, message.is_failure, reply)
            if self._skips_holds and not self.has_client:
                self._say_once(
                    f"rank {rank} {message.reason}, and goes on: the commands have ended"
                )
            elif not self.has_client:
                self._screen.say(f"rank {rank} {message.reason}")
                self._hints.for_held(process.id)
        self._release()

    def handle_started(self, process: Process, message: DebuggerStarted, reply: Reply) -> None:
        process.debugger.has_started = True
        self.links.use_if_ready(process)
        self._release()

    def handle_failed(self, process: Process, message: DebuggerFailed, reply: Reply) -> None:
        self._screen.say(f"{process.id.label} cannot be debugged, and runs on: {message.reason}")
        self.links.make_unavailable(process, "cannot be debugged")

    def _hold_worker(self, worker: Process, message: Hold, reply: Reply) -> None:
        """Hold a worker at breakpoint() only if someone can come: a batch job must run on."""
        can_open_prompt = self._prompt_host.is_open or self._prompt_host.has_user
        is_wanted = not self._skips_holds and (message.is_failure or can_open_prompt)
        if not (self.has_client or is_wanted):
            reply()
        elif self._workers.start_or_hold(worker, True, reply) and not self.has_client:
            self._screen.say(f"{worker.id.label} {message.reason}")
            self._hints.for_held(worker.id)
        self._release()

    # Clients

    def listen_for_all(self, port: int | None) -> str:
        address = self._port.open(port)
        self._screen.say(f"a debugger can attach on {address}")
        return address

    def check_is_free(self) -> None:
        if self.session is not None or self._prompt_host.is_open:
            holder = self._clients.kind.name
            raise UsageError(f"{holder} is already attached to this job; leave that one first")

    async def serve_prompt(self, channel: Channel) -> None:
        await self._clients.greet(channel, ATTACHED_PROMPT)

    def report_hang(self, headline: str) -> None:
        """Repeat a hang report's headline, which the stacks push out of an editor's console."""
        if (session := self._clients.attached) and not self._clients.kind.is_prompt:
            session.output.say(f"in short, {headline}. Press Pause to look inside")

    def notify_of_hang(self, kind: str) -> None:
        if self.session is not None and self._clients.kind.is_prompt:
            self.session.notify_of_hang(kind)

    def notify_of_idleness(self) -> None:
        if self.session is not None and self._clients.kind.is_prompt:
            self.session.notify_of_idleness()

    async def _run_front_end(self, front_end: FrontEnd) -> None:
        ours, theirs = await channel_pair()
        serving = self._tasks.start(self._clients.greet(ours, OUTER_EDITOR))
        serving.add_done_callback(lambda _: ours.close())
        try:
            await front_end(theirs, self._screen.say)
        finally:
            theirs.close()

    def _open_session(self, client: Channel, focus: ThreadKey | None) -> Session:
        from distdebug.mux.session import Session  # slow to import, and ranks need not wait for it

        session = Session(client, self, self._table.world_size, focus)
        self._prompt_host.withdraw_offer()
        for process in self._table:
            if process.debugger.unavailable:
                session.remove(process.id, process.debugger.unavailable)
        return session

    def _client_left(self, session: Session, kind: ClientKind, had_taken_over: bool) -> None:
        self._hints.has_said_waiting = False
        unavailable = self._table.ranks(lambda process: process.debugger.unavailable)
        if self._is_closed or len(unavailable) == self._table.world_size:
            return
        if not self._awaits_first_client:  # a rerun waits only for a client that is still there
            self._holds.may_begin = True
            self._release()
        for process in self._table.debuggable if had_taken_over else ():
            if (link := process.debugger.ready_link) is not None:
                link.end()  # the client may have left before these links were added to its session
        if kind.is_own_prompt and self._prompt_host.is_scripted:
            self._skips_holds = True
            self._release()
        elif self._holds.held or self._workers.held or not self._holds.may_begin:
            self._hints.say_waiting()
        elif session.attached and not kind.shares_screen:
            self._hints.say_detached(kind.is_prompt)

    # Called by the session

    async def snapshots(self, is_urgent: bool) -> dict[int, Snapshot]:
        return await probes.snapshots(self._table, is_urgent)

    def read_frame(self, rank: int, question: ReadFrame) -> asyncio.Future[FrameContents | None]:
        if (process := self._table.of_rank(rank)) is None:
            raise Refusal("it has ended")
        return process.peer.ask(question, FrameContents)

    async def status(self, history: int = 0) -> Json:
        return await self._job.status(history)

    def is_ending(self) -> bool:
        return self._job.is_ending()

    def host_of(self, rank: int) -> str | None:
        process = self._table.of_rank(rank)
        return process.host if process else None

    def terminate(self) -> None:
        self._job.terminate()

    def restart(self, stops_on_entry: bool, at_origin: bool = False) -> None:
        try:
            self._job.restart(at_origin)
        except UsageError as error:
            raise Refusal(str(error)) from None
        self._stops_on_entry = not at_origin and (stops_on_entry or self._spec.stop_on_entry)

    def report_stop(self, text: str) -> None:
        if not self._clients.kind.shares_screen:
            self._screen.say(text, mirrored=False)
        if self.session is not None:
            self._holds.note_stops({ThreadKey(p).rank for p in self.session.stopped_processes})
            self._release()

    def debug(self, ranks: Set[int]) -> None:
        self._wanted |= ranks
        for process in self._table:
            debugger = process.debugger
            if process.rank in ranks and not (debugger.is_ordered or debugger.unavailable):
                self._holds.start_debugger(process, self.links.order)
        self.breakpoints_changed()

    def breakpoints_changed(self) -> None:
        self._workers.update(self._wanted, self._skips_holds)

    async def client_attached(self, session: Session) -> None:
        kind = self._clients.kind
        mirror = None if kind.shares_screen else session.output.mirror
        self._screen.mirror(mirror, session.wants_rank_output)
        has_own_stop = self._spec.recording is not None and self._spec.recording.stop is not None
        self._stops_on_entry |= kind.is_prompt and not (self._holds.may_begin or has_own_stop)
        if not self._wanted and not session.ends_job:
            self.debug(EVERY_RANK)
        for process in self._table.debuggable:
            self.links.use_if_ready(process)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._until_prepared(session), _RANKS_START_SECONDS)
        if self._wanted:
            size = self._table.world_size if self._has_job else None
            self._hints.say_debugging(self._wanted, size, kind.is_own_prompt)
            if not kind.is_prompt:
                session.output.say("type `help distdebug` here for the console's commands")

    def client_configured(self) -> None:
        self._release()

    # Releasing ranks

    @property
    def _chosen(self) -> set[int]:
        """The ranks that are to be debugged, of those that this run has."""
        return {rank for rank in self._wanted if rank < self._table.world_size}

    @property
    def _has_job(self) -> bool:
        """False under `exec` until the command has started a rank."""
        return not self._spec.command or bool(self._table.ranks())

    def _add_link(self, process: Process) -> None:
        async def add(session: Session, table: ProcessTable) -> None:
            if (link := process.debugger.ready_link) is not None and table is self._table:
                await session.add(link)
            self._release()

        if (session := self._clients.attached) is not None:
            self._tasks.start(add(session, self._table))

    def _remove_link(self, process: Process) -> None:
        if self.session is not None:
            self.session.remove(process.id, process.debugger.unavailable)
        self._release()

    async def _until_prepared(self, session: Session) -> None:
        while (
            self._wanted
            & self._table.ranks(lambda p: not p.debugger.unavailable) - session.prepared
        ):
            self._ranks_changed.clear()
            await self._ranks_changed.wait()

    def _give_up_on_absent(self, holds: Holds) -> None:
        holds.waits_for_absent = False
        if (
            holds is self._holds
            and holds.waiting
            and (absent := self._chosen & self._table.absent())
        ):
            self._screen.say(f"the ranks that have joined no longer wait for {name_ranks(absent)}")
            self._release()

    def _release(self) -> None:
        """Answer each held rank that may now go on. Call this after any change of state."""
        self._ranks_changed.set()
        session, holds = self.session, self._holds
        prepared = session.prepared if session is not None and session.configured else None
        has_begun = holds.release(self._chosen, prepared, self._stops_on_entry)
        if prepared is not None and holds.may_begin:
            self._awaits_first_client = False
        if has_begun and self._table.have_all_begun and self._chosen:
            self._stops_on_entry = self._spec.stop_on_entry
        if self._skips_holds and prepared is None:
            holds.skip()
        self._workers.update(self._wanted, self._skips_holds)
