"""One run of the script: its processes, the monitors that watch them, and how it ended.

A job has several runs when it is rerun. A run does not know how its processes are started.
"""

from __future__ import annotations

import asyncio
import functools
import signal
from collections.abc import Callable, Mapping

from distdebug.launcher.debug.interface import Debugging
from distdebug.launcher.debug.links import ENDING
from distdebug.launcher.monitors import histories
from distdebug.launcher.monitors.collective_check import CollectiveCheck
from distdebug.launcher.monitors.exits import ExitMonitor
from distdebug.launcher.monitors.findings import Findings
from distdebug.launcher.monitors.hangs import HangMonitor
from distdebug.launcher.monitors.nan_check import NanCheck
from distdebug.launcher.monitors.replica_check import ReplicaCheck
from distdebug.launcher.monitors.sampler import Sampler
from distdebug.launcher.ranks import join_notices
from distdebug.launcher.ranks.child_server import Child
from distdebug.launcher.ranks.ownership import Ownership
from distdebug.launcher.ranks.ray_cluster import RayCluster
from distdebug.launcher.ranks.table import Debugger, Process, ProcessTable, State
from distdebug.launcher.reporter import Reporter
from distdebug.model import debug_log, wire
from distdebug.model.messages import from_rank
from distdebug.model.messages.answers import Proceed
from distdebug.model.non_finite import StopPoint
from distdebug.model.process_id import ProcessId, Role
from distdebug.model.spec import JobSpec
from distdebug.model.wire import Message, Reply
from distdebug.supervisor import blame, faults
from distdebug.supervisor.blame import Ending, Failure
from distdebug.supervisor.peer import Peer

_FROM_RANK = wire.kinds_in(from_rank)


class Run:
    """Owns one run's table of processes and its monitors. Every process enters through `add`."""

    def __init__(
        self,
        spec: JobSpec,
        reporter: Reporter,
        debugging: Debugging,
        ownership: Ownership,
        dispatch: Callable[[Run, Process, Message, Reply], None],
        on_hang: Callable[[str, str], None],
    ) -> None:
        self.spec = spec
        self.debugging = debugging
        self.table = table = ProcessTable(spec.world_size)
        self.is_ending = False  # once set, a rank's failure is put down to our ending the run
        self._reporter = reporter
        self._output = reporter.output
        self._ownership = ownership
        self._dispatch = dispatch
        self._losses = join_notices.losses(reporter.say_after_output)
        self.hangs: HangMonitor = HangMonitor(
            spec,
            table,
            Sampler(table, ownership, lambda: debugging.held_ranks, self._output.read_stack),
            reporter.say_after_output,
            lambda: self.exits.is_failing or self.is_ending,
            lambda: self.exits.may_be_failing,
            on_hang,
            debugging.notify_of_hang,
        )
        self.exits: ExitMonitor = ExitMonitor(
            spec,
            table,
            lambda: debugging.stopped_ranks,
            lambda: self.hangs.is_deadlocked,
            reporter.say_once,
        )
        self.findings = findings = Findings(
            ownership,
            lambda: spec.post_mortem or debugging.has_client,
            reporter.say_after_output,
            self.exits.fail,
        )
        self.collectives = CollectiveCheck(table, ownership, findings)
        self.nans = NanCheck(table, findings, reporter.say_after_output, ownership.can_end_ranks)
        self.replicas = ReplicaCheck(
            spec, table, findings, lambda: debugging.held_ranks.keys(), reporter.say_once
        )
        self.stops_before: Mapping[int, StopPoint] = {}  # after `restart origin`, by rank
        self.on_recorded: Callable[[], None] = lambda: None  # under `diff`, ends the job
        self._recorded: dict[int, int] = {}  # how many steps, by rank
        self.ray = RayCluster(spec, table, reporter.say_once)
        debugging.begin_run(table)

    def add(self, process: Process) -> None:
        self.table.add(process)
        process.peer.name = process.id.label
        process.peer.handle = functools.partial(self._dispatch, self, process)
        if process.index is None:  # the guardian cannot report this exit, so watch the channel
            process.peer.on_close = functools.partial(self._process_disconnected, process)
        if process.is_rank:
            self.debugging.process_added(process)

    def add_worker(self, child: Child) -> None:
        """Add a DataLoader worker, unless the process that has started it is no longer a rank."""
        arrival, rank = child.arrival, self.table.of_rank(child.arrival.rank)
        workers = None if self.is_ending else self.debugging.workers
        if rank is None or not rank.is_connected or arrival.worker is None or workers is None:
            child.refuse()
            return
        own_id = ProcessId(Role.WORKER, rank.rank, arrival.worker, arrival.pid)
        info = child.info._replace(local_rank=rank.info.local_rank if rank.info else rank.rank)
        worker = Process(own_id, Peer(child.connection, own_id.label, _FROM_RANK), info)
        worker.peer.handle = functools.partial(self._dispatch, self, worker)
        workers.add(worker)

    def dismiss(self, process: Process) -> None:
        """Take a process's rank away, as if it had succeeded. The process runs on, unfollowed."""
        if process.is_connected:
            self.exits.script_ended(process, from_rank.Ended(0))
            process.peer.close()

    async def wait(self) -> Failure | None:
        """Wait until the run is over. Return its first failure, or None if every rank succeeded."""
        watching = asyncio.create_task(self.hangs.run())
        try:
            failure = await self.exits.wait()
        finally:
            watching.cancel()
            self.nans.close()
            self.replicas.close()
        return failure and await histories.explained(failure, self.table)

    def first_cause(self, failure: Failure | None) -> Failure | None:
        """Prefer a check's finding: a mismatch can crash a rank before its peers' calls arrive."""
        return self.findings.failure or failure or self.exits.known_failure()

    # Messages that concern more than one monitor

    def handle_notice(self, process: Process, message: from_rank.Notice, reply: Reply) -> None:
        if message.traceback:
            debug_log.log.error("in %s: %s\n%s", process.id.label, message.text, message.traceback)
        self._reporter.say_once(message.text, message.topic)

    def handle_shared_file(
        self, process: Process, message: from_rank.SharedFile, reply: Reply
    ) -> None:
        self._ownership.open_shared_file(process, message.kind, message.path)

    def handle_final_history(
        self, process: Process, message: from_rank.FinalHistory, reply: Reply
    ) -> None:
        process.final_history = message.history

    def handle_ready(self, process: Process, message: from_rank.Ready, reply: Reply) -> None:
        if process.id.is_worker and (workers := self.debugging.workers):
            workers.handle_ready(process, reply)
            return
        process.pid = message.pid
        process.enter(State.RUNNING)
        if not self.is_ending:  # in an ending run, leave Ready unanswered so that no script begins
            self._output.drain()
            self.debugging.handle_ready(process, message, reply)

    def handle_hold(self, process: Process, message: from_rank.Hold, reply: Reply) -> None:
        if process.id.rank is not None:
            self._output.drain()
            self.debugging.handle_hold(process, message, reply)
            return
        if not message.is_failure:
            text = f"the parent {message.reason}, and goes on: its ranks are running"
            self._reporter.say_once(text)
        reply()

    def handle_lost_tracing(
        self, process: Process, message: from_rank.LostTracing, reply: Reply
    ) -> None:
        self._reporter.say_once(message.text, "lost tracing")

    def handle_own_debugger(self, process: Process, message: object, reply: Reply) -> None:
        is_debugged = self.spec.debug_ranks or self.debugging.has_client
        reply(Proceed() if is_debugged or process.debugger.is_ordered else None)

    def handle_replaced(self, process: Process, message: object, reply: Reply) -> None:
        process.questions.clear()  # the old program may have read them, and will never answer
        self.debugging.process_ended(process, ENDING)
        process.debugger, process.has_begun = Debugger(), False
        if self.debugging.session is not None:
            self.debugging.session.note_arrival(process.rank)

    def handle_recorded(self, process: Process, message: from_rank.Recorded, reply: Reply) -> None:
        self._recorded[process.rank] = message.steps
        if (order := self.spec.recording) is None or len(self._recorded) < self.spec.world_size:
            return
        if order.ends_job:
            self.on_recorded()
        elif order.folder is not None and not max(self._recorded.values()):
            self._reporter.say_after_output(
                f"warning: nothing was recorded: no module was called in step {order.first_step}"
            )

    def handle_where_to_stop(self, process: Process, message: object, reply: Reply) -> None:
        reply(self.stops_before.get(process.rank))

    def handle_input(self, process: Process, message: from_rank.ReadInput, reply: Reply) -> None:
        if self.debugging.prompt_host is None:
            reply()
            return
        self.debugging.prompt_host.relay_input(process.id, self._output, reply)
        if self.spec.is_from_adapter and not self.debugging.prompt_host.keyboard.is_terminal:
            self._reporter.say_once(
                f"{process.id.label} reads standard input, which is empty in the debug console. "
                'To type there, set "console": "integratedTerminal" in the launch entry'
            )

    def handle_for_session(self, process: Process, message: Message, reply: Reply) -> None:
        if self.debugging.session is None:
            reply()
        else:
            self.debugging.session.handle_question(process.id, message, reply)

    def handle_ended(self, process: Process, message: from_rank.Ended, reply: Reply) -> None:
        if message.raised and message.crash:
            self._output.drain()
            self._output.log(process.id, message.crash.traceback.encode(errors="backslashreplace"))
        process.enter(State.EXITING)
        if not self.is_ending:
            self.exits.script_ended(process, message)

    def handle_keeping_store(self, process: Process, message: object, reply: Reply) -> None:
        process.enter(State.KEEPING_STORE)
        if self.is_ending:
            reply()
        else:
            self.exits.rendezvous.keep_store(process.rank, reply)
            self.exits.note_change()
            self.debugging.process_ended(process, ENDING)

    # Process exits

    def process_exited(self, process: Process, code: int) -> None:
        """The guardian has reaped one of its children."""
        process.peer.read_available()  # handle the process's last messages before its exit
        process.peer.close()
        abort = None
        if code == -signal.SIGABRT:
            self._output.drain()
            abort = faults.reason_for_abort(self._output.last_errors(process.id))
        ending = Ending(0, code) if self.is_ending else self.exits.exited(process, code, abort)
        self._note_exit(process, ending)

    def _process_disconnected(self, process: Process) -> None:
        if process.peer.was_cut and process.ending is None:
            process.enter(State.LOST)
            self.exits.note_change()
            self.debugging.process_ended(process, "lost")
            self._losses.add(process)
        elif self.is_ending:
            self._note_exit(process, Ending(process.rank, 0))
        else:
            self._note_exit(process, self.exits.disconnected(process, self._guess_end(process)))

    def _guess_end(self, process: Process) -> Ending:
        has_unasked_stack = bool(self._output.read_stack(process.id))  # SIGTERM dumps a stack
        if number := faults.signal_in(self._output.crash_of(process.id)):
            return Ending(process.rank, -number)
        if process.info is not None and process.info.is_worker:
            return Ending(process.rank, 0)
        if has_unasked_stack:
            return Ending(process.rank, -signal.SIGTERM, by_its_launcher=True)
        return Ending(process.rank, 1, how=blame.SILENT_DEATH)

    def _note_exit(self, process: Process, ending: Ending) -> None:
        process.enter(State.EXITED)
        process.exit_note = "" if ending.code == 0 else ending.headline
        if process.is_rank:
            self.debugging.process_ended(process, process.exit_note or "finished")
