"""The processes of one run. Spares are a launch that was started ahead, and is not yet heard."""

from __future__ import annotations

import asyncio
import functools
import os
import signal
from collections.abc import Callable

from distdebug.host import open_files
from distdebug.model.spec import JobSpec
from distdebug.model.wire import Message
from distdebug.supervisor.peer import Peer
from distdebug.supervisor.plan import forked_modules, plan_ranks, setup_for
from distdebug.supervisor.process_tree import MARKER
from distdebug.supervisor.processes import DESCRIPTORS_PER_RANK, Processes


class ProcessSet:
    def __init__(
        self,
        spec: JobSpec,
        number: int,
        master_port: int,
        folder: str | None,
        grace: float,
        reads_input: int | None,
        relays_input: int | None,
        is_spare: bool,
    ) -> None:
        self.idle: dict[int, Message] = {}  # spares that wait for work, each with its question
        self.problem: Message | None = None  # why the spares cannot be used
        self._backlog: list[tuple[int, Message]] = []
        self._is_active = False
        self._hear: Callable[[int, Message], None] = self._hear_spare
        self._on_exit: Callable[[int, int], None] = lambda *_: self._spoil("a spare has died")
        self._on_error: Callable[[str], None] = self._spoil
        # Its own, so that a search for one run's processes does not find the next one's.
        marker = spec.run_id + f".{number}" * (number > 1)
        plans = plan_ranks(spec, master_port, folder, os.environ)
        for plan in plans:
            plan.env[MARKER] = marker
        self.processes = Processes(
            marker, grace, lambda *news: self._on_exit(*news), lambda why: self._on_error(why)
        )
        limit = open_files.allow(spec.world_size, DESCRIPTORS_PER_RANK)
        self.ends = self.processes.start(plans, reads_input, folder, forked_modules(spec), limit)
        self.peers: dict[int, Peer] = {}
        for rank, ends in enumerate(self.ends):
            self.peers[rank] = Peer(ends.probe, functools.partial(self._route, rank))
            setup = setup_for(spec, rank, ends.fault_fd_in_rank, folder, rank == relays_input)
            self.peers[rank].send("setup", setup=setup._replace(is_spare=is_spare))

    def activate(
        self,
        hear: Callable[[int, Message], None],
        on_exit: Callable[[int, int], None],
        on_error: Callable[[str], None],
    ) -> None:
        self._is_active = True
        self._hear, self._on_exit, self._on_error = hear, on_exit, on_error
        for rank, message in (*self._backlog, *self.idle.items()):
            self._route(rank, message)

    def discard(self) -> None:
        """For spares that are not used. They have nothing to save."""
        self.processes.signal(signal.SIGKILL)
        for rank, ends in enumerate(self.ends):
            self.peers[rank].close()
            for descriptor in (ends.stdout, ends.stderr, ends.faults):
                os.close(descriptor)

    def dismiss(self) -> asyncio.Future[None]:
        return asyncio.ensure_future(self.processes.dismiss())

    def _route(self, rank: int, message: Message) -> None:
        if message["kind"] == "spare" and self._is_active:
            self.peers[rank].reply(message)
        else:
            self._hear(rank, message)

    def _hear_spare(self, rank: int, message: Message) -> None:
        if message["kind"] == "spare":
            self.idle[rank] = message
        elif message["kind"] == "needs_cold_start":
            self.problem = self.problem or message
        else:
            self._backlog.append((rank, message))

    def _spoil(self, reason: str) -> None:
        self.problem = self.problem or {"reason": reason, "package": None}
