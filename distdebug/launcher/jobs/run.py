"""One run of the script: hears its ranks, watches them, and finds how it ended.

A job has several runs when it is rerun. How the ranks come to exist is not known here.
"""

from __future__ import annotations

import asyncio
import functools
import signal
import socket
from collections.abc import Callable

from distdebug.launcher.debug.coordinator import DebugCoordinator
from distdebug.launcher.debug.external import ExternalDebugging
from distdebug.launcher.monitors.collective_check import CollectiveCheck
from distdebug.launcher.monitors.exits import ExitMonitor
from distdebug.launcher.monitors.hangs import HangMonitor
from distdebug.launcher.monitors.sampler import Sampler
from distdebug.launcher.ranks import join_notices, ray_cluster
from distdebug.launcher.ranks.probes import Probes
from distdebug.launcher.reporter import Reporter
from distdebug.model.handshake import RankInfo
from distdebug.model.spec import JobSpec
from distdebug.model.wire import Message, RankSetup
from distdebug.supervisor import blame, faults
from distdebug.supervisor.blame import Ending, Failure
from distdebug.supervisor.peer import Peer

_DEBUGGING_MESSAGES = ("ready", "hold", "debugger_started", "debugger_failed")
_CHECK_MESSAGES = ("collective", "parked_at_mismatch", "mismatch_seen")
_SESSION_QUESTIONS = ("errand", "ballot")


class Run:
    def __init__(
        self,
        spec: JobSpec,
        voice: Reporter,
        debugging: DebugCoordinator | ExternalDebugging,
        on_hang: Callable[[str], None],
    ) -> None:
        self.spec = spec
        self.probes = probes = Probes()
        self.is_ending = False  # from then on, what fails is our doing
        self._voice = voice
        self._losses = join_notices.losses(voice.tell)
        self._output = voice.output
        self._debugging = debugging
        self.observer = Sampler(spec, probes, lambda: debugging.held_ranks, self._output.read_stack)
        self.watch = HangMonitor(
            spec,
            probes,
            self.observer,
            voice.tell,
            lambda: self.outcome.is_failing or self.is_ending,
            lambda: self.outcome.may_be_failing,
            on_hang,
            debugging.tell_of_hang,
        )
        self.outcome = ExitMonitor(
            spec,
            probes,
            lambda: debugging.stopped_ranks,
            lambda: self.watch.is_deadlocked,
            voice.say_once,
        )
        self._checking = CollectiveCheck(
            probes,
            lambda: spec.post_mortem or debugging.has_editor,
            voice.tell,
            self.outcome.fail,
            spec.is_served,
        )
        self.ray = ray_cluster.RayCluster(spec, probes, voice.say_once)
        debugging.begin_run(spec, probes)

    async def wait(self) -> Failure | None:
        """None if every rank succeeded."""
        watching = asyncio.create_task(self.watch.run())
        try:
            return await self.outcome.wait()
        finally:
            watching.cancel()

    def first_cause(self, verdict: Failure | None) -> Failure | None:
        """A mismatch can crash a rank before the others' calls are in."""
        return self._checking.verdict or verdict or self.outcome.known_failure()

    def hear(self, rank: int, message: Message) -> None:
        kind, reply = message["kind"], functools.partial(self.probes.peers[rank].reply, message)
        debugging = self._debugging
        if kind == "ended" and message.get("raised"):
            self._output.drain()
            self._output.log(rank, message["crash"][1].encode(errors="backslashreplace"))
        self.watch.hear(rank, message)
        if kind == "notice":
            self._voice.say_once(message["text"], message.get("topic"))
        elif kind == "last_calls":
            if not self.spec.is_served:  # the path would be another machine's
                self.probes.last_calls.open(rank, message["path"])
        elif kind == "leaving":
            reply()
        elif self.is_ending:
            if "id" in message and kind not in ("ready", "joining", *_CHECK_MESSAGES):
                reply()
        elif kind == "input" and isinstance(debugging, DebugCoordinator):
            debugging.prompting.relay_input(rank, self._output, reply)
        elif kind in ray_cluster.MESSAGES:
            self.ray.hear(rank, message)
        elif kind in _CHECK_MESSAGES:
            self._checking.hear(rank, message)
        elif kind in _SESSION_QUESTIONS:
            if debugging.session:
                debugging.session.answer_rank(rank, message, reply)
            else:
                reply()
        elif kind in _DEBUGGING_MESSAGES:
            self._output.drain()
            debugging.hear(rank, message)
        else:
            self.outcome.hear(rank, message)
            if kind == "linger":
                debugging.rank_exited(rank, "ending")

    def add_guest(self, guest: RankInfo, connection: socket.socket, setup: RankSetup) -> None:
        """A rank that is not the guardian's child, so that only its channel tells of its end."""
        rank = guest.rank
        self.probes.peers[rank] = Peer(
            connection, functools.partial(self.hear, rank), lambda: self._guest_left(guest)
        )
        self.probes.peers[rank].send("setup", setup=setup)
        self.outcome.forget(rank)
        self.observer.note_guest(rank, guest.host)
        self._debugging.note_guest(guest)

    def _guest_left(self, guest: RankInfo) -> None:
        rank = guest.rank
        if self.probes.peers[rank].was_cut and not self.outcome.has_ended(rank):
            self.outcome.lose(rank)
            self._debugging.rank_exited(rank, "lost")
            self.observer.rank_lost(rank)
            self._losses.add(rank, guest.host)
        elif self.is_ending:
            self._note_exit(Ending(rank, 0))
        else:
            self._note_exit(self.outcome.vanished(self._guess_end(guest)))

    def _guess_end(self, guest: RankInfo) -> Ending:
        rank = guest.rank
        has_unasked_stack = bool(self._output.read_stack(rank))
        if number := faults.signal_in(self._output.crash_of(rank)):
            return Ending(rank, -number)
        if guest.is_worker:
            return Ending(rank, 0)
        if has_unasked_stack:
            return Ending(rank, -signal.SIGTERM, by_its_launcher=True)
        return Ending(rank, 1, how=blame.SILENT_DEATH)

    def rank_exited(self, rank: int, code: int) -> None:
        self.probes.peers[rank].read_available()  # its last words come before its exit
        self.probes.peers[rank].close()
        if self.is_ending:
            self._note_exit(Ending(rank, code))
            return
        abort = None
        if code == -signal.SIGABRT:
            self._output.drain()
            abort = faults.watchdog_abort(self._output.last_errors(rank))
        self._note_exit(self.outcome.exited(rank, code, abort))

    def _note_exit(self, ending: Ending) -> None:
        rank = ending.rank
        self._debugging.rank_exited(rank, "finished" if ending.code == 0 else ending.headline)
        self.observer.rank_exited(rank, "" if ending.code == 0 else ending.headline)
