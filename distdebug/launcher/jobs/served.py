"""A job whose ranks another launcher starts. It is watched and debugged, and never ended by us."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import os
import secrets
import shlex
import socket
from collections.abc import Callable

from distdebug.aio import Tasks, first_of
from distdebug.dap.channel import Channel
from distdebug.host import job_files, open_files, ports
from distdebug.launcher.debug.coordinator import DebugCoordinator
from distdebug.launcher.debug.prompt_host import MakePrompt
from distdebug.launcher.jobs.base import Job
from distdebug.launcher.jobs.run import Run
from distdebug.launcher.ranks.join_notices import JoinNotices
from distdebug.launcher.ranks.join_server import JoinRequest, JoinServer, TooLate
from distdebug.model import handshake
from distdebug.model.errors import UsageError
from distdebug.model.handshake import RankInfo
from distdebug.model.job_file import JobFile
from distdebug.model.limits import ABSENT_RANK_SECONDS
from distdebug.model.ranks import name_ranks
from distdebug.model.spec import JobSpec, Serving
from distdebug.model.wire import JOINED
from distdebug.supervisor import processes
from distdebug.supervisor.blame import Failure
from distdebug.supervisor.peer import Peer
from distdebug.supervisor.plan import setup_for

_DESCRIPTORS_PER_RANK = 6
_HEARTBEAT_SECONDS = 2.0
_DUPLICATE_SECONDS = 2.0  # the news that the rank's last process has gone may be on its way
_AFTERMATH_SECONDS = 5.0  # for their launcher to end the other ranks after a failure
_FAREWELL_SECONDS = 1.0
_RESTART_SECONDS = 120.0
_LOOK_SECONDS = 1.0


class ServedJob(Job):
    _debugging: DebugCoordinator

    def __init__(self, spec: JobSpec, serving: Serving, make_prompt: MakePrompt) -> None:
        super().__init__(spec, make_prompt=make_prompt)
        self._serving = serving
        self._tasks = Tasks()
        self._guardian: processes.Processes | None = None
        self._claims: dict[int, JoinRequest] = {}
        self._has_begun = asyncio.Event()  # and admits ranks
        self._is_superseded = asyncio.Event()  # a rank of the next run is at the door

    def _prepare(self, cleanup: contextlib.AsyncExitStack) -> None:
        serving, secret = self._serving, secrets.token_hex(32)
        open_files.allow(self._spec.world_size, _DESCRIPTORS_PER_RANK)
        listening = cleanup.enter_context(ports.listen_for_ranks(serving.address))
        self._address = listening.getsockname()[:2]
        addresses = ports.ways_to_reach(self._address[0])
        job = JobFile(addresses, self._address[1], secret, socket.gethostname(), os.getpid())
        # A rank that is still to come would take a missing file for wrong use, and exit.
        cleanup.enter_context(
            job_files.published(
                serving.job_file, job, lambda: bool(self._claims and self._absent())
            )
        )
        door = JoinServer(listening, secret, serving.version, self._admit, self._voice.say_once)
        cleanup.callback(door.close)
        cleanup.callback(self._tasks.cancel)

    def _use_folder(self, folder: str, cleanup: contextlib.AsyncExitStack) -> None:
        self._guardian = processes.guard(folder)
        cleanup.push_async_callback(self._guardian.dismiss)

    async def _live(self) -> int:
        self._begin()
        self._say_how_to_join()
        self._announce()
        self._tasks.start(self._beat())
        while True:
            verdict = await self._finish_run()
            if not self._expects_restart(verdict):
                break
            exit_code = self._conclude_run(verdict)
            if not await self._wait_for_restart():
                await self._leave_prompt()
                return self._conclude(None) or exit_code
            self._debugging.end_run()
            self._voice.output.close_logs()
            self._screen.say("the ranks have been started again")
            self._begin()
        await self._leave_prompt()
        return self._conclude_run(verdict)

    def restart(self) -> None:
        raise UsageError("distdebug did not start these ranks; restart them with their launcher")

    def _stop_ranks(self, number: int) -> None:
        """`_finish_run` lets them go."""

    def _begin(self) -> None:
        self._voice.begin_run([], None)
        self._run = Run(self._spec, self._voice, self._debugging, self._hung)
        self._roster = JoinNotices(self._spec.world_size, self._screen.say)
        self._claims = {}
        self._is_superseded.clear()
        self._has_begun.set()

    def _say_how_to_join(self) -> None:
        host, port = self._address
        self._screen.say(
            f"waiting for {name_ranks(range(self._spec.world_size))} to join on "
            f"{ports.format_address(host, port)}; start each with: "
            f"python -m distdebug join --job-file {shlex.quote(self._serving.job_file)} SCRIPT"
        )
        if ports.is_loopback(host):
            self._screen.say("only this machine can join; for others, give --address")

    # A run's end

    async def _finish_run(self) -> Failure | None:
        run = self._run
        stops = [self._interrupted.wait, self._is_superseded.wait]
        verdict: Failure | None = await first_of(
            run.wait(), self._deserted(), *(s() for s in stops)
        )
        self._has_begun.clear()
        self._roster.arrivals.flush()
        verdict = run.first_cause(verdict)
        has_succeeded = verdict is None and not (
            self._present() or self._absent() or run.outcome.lost
        )
        run.is_ending = True
        if run.outcome.has_failed_rank:
            await first_of(self._all_gone(), *(s() for s in stops), timeout=_AFTERMATH_SECONDS)
        if present := self._present():
            self._screen.say(
                f"{name_ranks(present, 'runs', 'run')} on: distdebug does not end ranks that it "
                "did not start"
            )
        for peer in present.values():
            peer.send("farewell", reason="`distdebug serve` has let go of this rank")
        await first_of(self._all_gone(), timeout=_FAREWELL_SECONDS)
        for peer in present.values():
            peer.close()
        if has_succeeded:
            run.watch.warn_if_apart()
        return verdict

    def _present(self) -> dict[int, Peer]:
        return {r: peer for r, peer in self._run.probes.peers.items() if not peer.closed.is_set()}

    def _absent(self) -> set[int]:
        return set(range(self._spec.world_size)) - self._claims.keys()

    async def _deserted(self) -> None:
        """Returns when all who have joined have been gone for a while, and others never came."""
        alone_for = 0.0
        while alone_for < ABSENT_RANK_SECONDS:
            await asyncio.sleep(_LOOK_SECONDS)
            is_alone = self._claims and self._absent() and not self._present()
            alone_for = alone_for + _LOOK_SECONDS if is_alone else 0.0
            if alone_for == _LOOK_SECONDS:
                self._screen.say(
                    f"{name_ranks(self._claims, 'has', 'have')} ended; "
                    f"waiting {ABSENT_RANK_SECONDS:g} s more for {name_ranks(self._absent())}"
                )

    async def _all_gone(self) -> None:
        for peer in self._present().values():
            await peer.closed.wait()

    def _conclude_run(self, verdict: Failure | None) -> int:
        if verdict is not None and verdict.rank in self._claims:
            note = f"rank {verdict.rank} ran on {self._claims[verdict.rank].guest.host}"
            verdict = dataclasses.replace(verdict, notes=(*verdict.notes, note))
        exit_code = self._conclude(verdict)
        if (lost := self._run.outcome.lost) and not exit_code:
            self._screen.say(f"{name_ranks(lost, 'was', 'were')} lost, so the outcome is unknown")
            return 1
        if (absent := self._absent()) and not exit_code:
            self._screen.say(f"{name_ranks(absent)} never joined; check --world-size")
            return 1
        return exit_code

    def _expects_restart(self, verdict: Failure | None) -> bool:
        failed = self._run.outcome.lost if verdict is None else {verdict.rank}
        may_restart = any(self._claims[r].guest.restarts_left > 0 for r in failed & {*self._claims})
        return not self._interrupted.is_set() and (may_restart or self._is_superseded.is_set())

    async def _wait_for_restart(self) -> bool:
        if not self._is_superseded.is_set():
            self._screen.say(
                f"waiting {_RESTART_SECONDS:g} s for torchrun to restart the ranks ..."
            )
        await first_of(
            self._is_superseded.wait(), self._interrupted.wait(), timeout=_RESTART_SECONDS
        )
        return self._is_superseded.is_set() and not self._interrupted.is_set()

    async def _beat(self) -> None:
        """A rank takes a long silence for a loss."""
        while True:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            await self._run.probes.heartbeat()

    # Arrivals

    async def _admit(self, claim: JoinRequest) -> Callable[[socket.socket], None]:
        guest, size = claim.guest, self._spec.world_size
        if claim.purpose != handshake.PROBE:
            known = self._claims.get(guest.rank)
            if known is None or known.ticket != claim.ticket:
                raise TooLate(f"rank {guest.rank} is of a run that has ended")
            take = self._take_faults if claim.purpose == handshake.FAULTS else self._take_debugger
            return functools.partial(take, guest)
        if guest.world_size not in (0, size):
            raise UsageError(
                f"its job has {guest.world_size} ranks, but --world-size is {size}; make them agree"
            )
        if not 0 <= guest.rank < size:
            raise UsageError(f"it is rank {guest.rank}, but --world-size is {size}; raise that")
        await self._make_room(guest)
        return functools.partial(self._take_probe, claim)

    async def _make_room(self, guest: RankInfo) -> None:
        """A number that comes back after its process has gone means that the job was restarted."""
        rank = guest.rank
        while not self._has_begun.is_set() or rank in self._claims:
            if peer := self._present().get(rank):
                holder = self._claims[rank].guest
                await first_of(peer.closed.wait(), timeout=_DUPLICATE_SECONDS)
                if not peer.closed.is_set():
                    raise UsageError(
                        f"rank {rank} has joined already, as pid {holder.pid} on {holder.host}; "
                        "give each process its own RANK, and each job its own `serve`"
                    )
            elif guest.is_worker and self._has_begun.is_set() and self._present():
                return  # Ray restarts an actor alone
            elif not self._is_superseded.is_set() and self._is_late(guest):
                raise TooLate("the job had failed before this rank came")
            else:
                self._has_begun.clear()
                self._is_superseded.set()
                await self._has_begun.wait()

    def _is_late(self, guest: RankInfo) -> bool:
        attempts = {claim.guest.restarts_left for claim in self._claims.values()}
        return guest.rank not in self._claims and attempts == {guest.restarts_left}

    def _take_probe(self, claim: JoinRequest, connection: socket.socket) -> None:
        guest = claim.guest
        self._claims[guest.rank] = claim
        setup = setup_for(self._spec, guest.rank, -1, None, relays_input=False)
        self._run.add_guest(guest, connection, setup._replace(origin=JOINED, loopback_only=False))
        self._roster.add(guest.rank, guest.host)
        if self._guardian and not self._absent():
            self._guardian.entrust(os.path.realpath(self._serving.job_file))

    def _take_faults(self, guest: RankInfo, connection: socket.socket) -> None:
        self._voice.output.add_faults(guest.rank, os.dup(connection.fileno()))
        self._run.observer.remote[guest.rank] = connection

    def _take_debugger(self, guest: RankInfo, connection: socket.socket) -> None:
        async def greet() -> None:
            channel = Channel(*await asyncio.open_connection(sock=connection))
            await self._debugging.greet_rank(channel)

        self._tasks.start(greet())
