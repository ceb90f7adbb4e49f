"""The job of `serve`, which watches and debugs another launcher's ranks but never ends them."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import os
import secrets
import socket
from collections.abc import Callable

from distdebug.aio import Tasks, first_of
from distdebug.dap.channel import Channel
from distdebug.host import job_files, open_files, ports
from distdebug.launcher.debug.coordinator import DebugCoordinator
from distdebug.launcher.debug.prompt_host import MakePrompt
from distdebug.launcher.jobs.base import Job
from distdebug.launcher.ranks import join_notices, probes
from distdebug.launcher.ranks.join_server import JoinRequest, JoinServer, TooLate
from distdebug.launcher.ranks.ownership import ServedRanks
from distdebug.launcher.ranks.table import Process, ProcessTable
from distdebug.model import handshake
from distdebug.model.errors import UsageError
from distdebug.model.handshake import RankInfo
from distdebug.model.job_file import JobFile
from distdebug.model.limits import ABSENT_RANK_SECONDS
from distdebug.model.messages.to_rank import Farewell
from distdebug.model.printable import shell_word
from distdebug.model.rank_setup import JOINED
from distdebug.model.ranks import name_ranks
from distdebug.model.spec import JobSpec, Serving
from distdebug.supervisor.blame import Failure
from distdebug.supervisor.peer import Peer
from distdebug.supervisor.plan import setup_for

_DESCRIPTORS_PER_RANK = 6
_HEARTBEAT_SECONDS = 2.0
_DUPLICATE_SECONDS = 2.0  # for a rank's old connection to close, when the same rank joins again
_OTHERS_END_SECONDS = 5.0  # for the ranks' own launcher to end the rest after a failure
_FAREWELL_SECONDS = 1.0
_RESTART_SECONDS = 120.0
_POLL_SECONDS = 1.0


class ServedJob(Job):
    """Owns the job file and the port that ranks join, and assigns each rank to a run."""

    _debugging: DebugCoordinator

    def __init__(self, spec: JobSpec, serving: Serving, make_prompt: MakePrompt) -> None:
        super().__init__(spec, ServedRanks())
        self._debugging = DebugCoordinator(
            spec, self._reporter, self, self._ownership, make_prompt, None
        )
        self._serving = serving
        self._tasks = Tasks()
        self._table = ProcessTable(spec.world_size)  # the current run's
        self._admits_ranks = asyncio.Event()
        self._next_run_waits = asyncio.Event()  # a rank of the next run has connected

    def _prepare(self, cleanup: contextlib.AsyncExitStack) -> None:
        serving, secret = self._serving, secrets.token_hex(32)
        open_files.allow(self._spec.world_size, _DESCRIPTORS_PER_RANK)
        listening = cleanup.enter_context(ports.listen_for_ranks(serving.address))
        self._address = listening.getsockname()[:2]
        addresses = ports.ways_to_reach(self._address[0])
        job = JobFile(addresses, self._address[1], secret, socket.gethostname(), os.getpid())
        # Keep the job file while ranks are missing: a late rank would take its absence for a usage
        # error, and exit.
        cleanup.enter_context(job_files.published(serving.job_file, job, self._is_incomplete))
        server = JoinServer(
            listening, secret, serving.version, self._admit, self._reporter.say_once
        )
        cleanup.callback(server.close)
        cleanup.callback(self._tasks.cancel)

    def _begin_first_run(self) -> None:
        self._begin()
        self._say_how_to_join()
        self._tasks.start(self._send_heartbeats())

    def _begin_another_run(self) -> bool:
        if not self._next_run_waits.is_set():
            return False
        self._screen.say("the ranks have been started again")
        self._begin()
        return True

    def restart(self, at_origin: bool) -> None:
        raise UsageError("distdebug did not start these ranks; restart them with their launcher")

    def _stop_ranks(self, number: int) -> None:
        """Do nothing: `serve` disconnects ranks, and never signals them."""

    def _begin(self) -> None:
        self._reporter.begin_run({}, None)
        self._table = self._new_run(self._spec).table
        self._arrivals = join_notices.arrivals(self._table, self._screen.say)
        self._next_run_waits.clear()
        self._admits_ranks.set()

    def _say_how_to_join(self) -> None:
        host, port = self._address
        self._screen.say(
            f"waiting for {name_ranks(range(self._spec.world_size))} to join on "
            f"{ports.format_address(host, port)}; start each with: "
            f"python -m distdebug join --job-file {shell_word(self._serving.job_file)} SCRIPT"
        )
        if ports.is_loopback(host):
            self._screen.say("only this machine can join; for others, give --address")

    # A run's end

    async def _finish_run(self) -> Failure | None:
        run = self._run
        stops = [self._interrupted.wait, self._next_run_waits.wait]
        failure: Failure | None = await first_of(
            run.wait(), self._give_up_on_absent(), *(s() for s in stops)
        )
        self._admits_ranks.clear()
        self._arrivals.flush()
        failure = run.first_cause(failure)
        has_succeeded = failure is None and not (
            self._present() or self._table.absent() or run.exits.lost
        )
        run.is_ending = True
        if run.exits.has_failed_rank:
            await first_of(self._all_gone(), *(s() for s in stops), timeout=_OTHERS_END_SECONDS)
        if present := self._present():
            self._screen.say(
                f"{name_ranks(present, 'runs', 'run')} on: distdebug does not end ranks that it "
                "did not start"
            )
        for peer in present.values():
            peer.send(Farewell("`distdebug serve` has let go of this rank"))
        await first_of(self._all_gone(), timeout=_FAREWELL_SECONDS)
        for peer in present.values():
            peer.close()
        if has_succeeded:
            run.hangs.warn_if_apart()
        return failure

    def _present(self) -> dict[int, Peer]:
        return {process.rank: process.peer for process in self._table if process.is_connected}

    def _is_incomplete(self) -> bool:
        """Whether some ranks have joined, and others never have."""
        return bool(self._table.ranks() and self._table.absent())

    def _infos(self) -> dict[int, RankInfo]:
        return {process.rank: process.info for process in self._table if process.info}

    async def _give_up_on_absent(self) -> None:
        """Return once the ranks that joined have long been gone, and the rest have never joined."""
        empty_for = 0.0
        while empty_for < ABSENT_RANK_SECONDS:
            await asyncio.sleep(_POLL_SECONDS)
            is_empty = self._is_incomplete() and not self._present()
            empty_for = empty_for + _POLL_SECONDS if is_empty else 0.0
            if empty_for == _POLL_SECONDS:
                self._arrivals.flush()
                self._screen.say(
                    f"{name_ranks(self._table.ranks(), 'has', 'have')} ended; "
                    f"waiting {ABSENT_RANK_SECONDS:g} s more for {name_ranks(self._table.absent())}"
                )

    async def _all_gone(self) -> None:
        for peer in self._present().values():
            await peer.closed.wait()

    def _conclude_run(self, failure: Failure | None) -> int:
        if failure is not None and failure.rank in (infos := self._infos()):
            note = f"rank {failure.rank} ran on {infos[failure.rank].host}"
            failure = dataclasses.replace(failure, notes=(*failure.notes, note))
        exit_code = self._conclude(failure, advise=lambda _: None, out_of_memory=False)
        if (lost := self._run.exits.lost) and not exit_code:
            self._screen.say(f"{name_ranks(lost, 'was', 'were')} lost, so the outcome is unknown")
            return 1
        if (absent := self._table.absent()) and not exit_code:
            self._screen.say(f"{name_ranks(absent)} never joined; check --world-size")
            return 1
        return exit_code

    def _expects_another_run(self, failure: Failure | None) -> bool:
        failed = self._run.exits.lost if failure is None else {failure.rank}
        may_restart = any(i.restarts_left > 0 for r, i in self._infos().items() if r in failed)
        return may_restart or self._next_run_waits.is_set()

    async def _wait_for_another_run(self, exit_code: int) -> None:
        if not self._next_run_waits.is_set():
            self._screen.say(
                f"waiting {_RESTART_SECONDS:g} s for torchrun to restart the ranks ..."
            )
        await first_of(
            self._next_run_waits.wait(), self._interrupted.wait(), timeout=_RESTART_SECONDS
        )

    async def _send_heartbeats(self) -> None:
        """Send regular heartbeats: a rank takes a long silence to mean that `serve` is gone."""
        while True:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            await probes.heartbeat(self._table)

    # Arrivals

    async def _admit(self, request: JoinRequest) -> Callable[[socket.socket], None]:
        info, size = request.info, self._spec.world_size
        if request.purpose != handshake.PROBE:
            known = self._table.of_rank(info.rank)
            if known is None or known.ticket != request.ticket:
                raise TooLate(f"rank {info.rank} is of a run that has ended")
            take = self._take_faults if request.purpose == handshake.FAULTS else self._take_debugger
            return functools.partial(take, known)
        if info.world_size not in (0, size):
            raise UsageError(
                f"its job has {info.world_size} ranks, but --world-size is {size}; make them agree"
            )
        if not 0 <= info.rank < size:
            raise UsageError(f"it is rank {info.rank}, but --world-size is {size}; raise that")
        await self._make_room(info)
        return functools.partial(self._take_probe, request)

    async def _make_room(self, info: RankInfo) -> None:
        """Wait for a run that has room for this rank, or raise UsageError.

        A rank that connects again after its process has gone means that the job was restarted.
        """
        rank = info.rank
        while not self._admits_ranks.is_set() or self._table.of_rank(rank):
            if peer := self._present().get(rank):
                holder = self._infos()[rank]
                await first_of(peer.closed.wait(), timeout=_DUPLICATE_SECONDS)
                if not peer.closed.is_set():
                    raise UsageError(
                        f"rank {rank} has joined already, as pid {holder.pid} on {holder.host}; "
                        "give each process its own RANK, and each job its own `serve`"
                    )
            elif info.is_worker and self._admits_ranks.is_set() and self._present():
                return  # Ray restarts an actor alone
            elif not self._next_run_waits.is_set() and self._is_late(info):
                raise TooLate("the job had failed before this rank came")
            else:
                self._admits_ranks.clear()
                self._next_run_waits.set()
                await self._admits_ranks.wait()

    def _is_late(self, info: RankInfo) -> bool:
        """Whether a rank belongs to the same torchrun attempt as the run that has just ended."""
        attempts = {each.restarts_left for each in self._infos().values()}
        return self._table.of_rank(info.rank) is None and attempts == {info.restarts_left}

    def _take_probe(self, request: JoinRequest, connection: socket.socket) -> None:
        setup = setup_for(self._spec, request.info.rank, -1, None, relays_input=False)
        setup = setup._replace(origin=JOINED, loopback_only=False)
        process = Process.connect(connection, setup, info=request.info, ticket=request.ticket)
        self._run.add(process)
        self._arrivals.add(process)
        if not self._table.absent():
            self._arrivals.flush()
            self._folder_guardian.remove_if_killed(os.path.realpath(self._serving.job_file))

    def _take_faults(self, process: Process, connection: socket.socket) -> None:
        self._reporter.output.add_faults(process.id, os.dup(connection.fileno()))
        process.faults = connection

    def _take_debugger(self, process: Process, connection: socket.socket) -> None:
        async def greet() -> None:
            channel = Channel(*await asyncio.open_connection(sock=connection))
            await self._debugging.links.greet(channel)

        self._tasks.start(greet())
