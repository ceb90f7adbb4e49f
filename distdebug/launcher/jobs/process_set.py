"""The processes that one guardian starts. Spares are such a set, started ahead of their run."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

from distdebug.launcher.ranks.table import Process
from distdebug.model.messages.from_rank import NeedsColdStart, SpareIdle
from distdebug.model.spec import JobSpec
from distdebug.model.wire import Message, Reply
from distdebug.supervisor.plan import forked_modules, plan_ranks, setup_for
from distdebug.supervisor.process_tree import MARKER
from distdebug.supervisor.processes import Processes


class ProcessSet:
    """Owns a guardian and its ranks, and keeps their messages until they enter a run."""

    def __init__(
        self,
        spec: JobSpec,
        number: int,
        master_port: int,
        folder: str | None,
        reads_input: int | None,
        relays_input: int | None,
        is_spare: bool,
        open_files: int,
    ) -> None:
        self.idle: dict[Process, Reply] = {}  # spares that wait for work
        self.problem: NeedsColdStart | None = None  # why the spares cannot be used
        self._backlog: list[tuple[Process, Message, Reply]] = []
        # Each set has its own marker, so that a search for its processes finds no other set's.
        marker = spec.marker(number)
        plans = plan_ranks(spec, master_port, folder, os.environ)
        for plan in plans:
            plan.env[MARKER] = marker
        self.guardian = Processes(marker)
        self.guardian.on_exit = lambda *_: self._mark_unusable("a spare has died")
        self.guardian.on_error = self._mark_unusable
        self.ends = self.guardian.start(
            plans, reads_input, folder, forked_modules(spec), open_files
        )
        self.processes: list[Process] = []
        for rank, ends in enumerate(self.ends):
            setup = setup_for(spec, rank, ends.fault_fd_in_rank, folder, rank == relays_input)
            process = Process.connect(ends.probe, setup._replace(is_spare=is_spare), index=rank)
            process.peer.handle = functools.partial(self._handle_spare, process)
            self.processes.append(process)

    def activate(
        self, on_exit: Callable[[Process, int], None], on_error: Callable[[str], None]
    ) -> None:
        """Hand the processes' messages and exits to a run. Add the processes to the run first."""
        self.guardian.on_exit = lambda index, code: on_exit(self.processes[index], code)
        self.guardian.on_error = on_error
        for process, message, reply in self._backlog:
            process.peer.handle(message, reply)
        for reply in self.idle.values():
            reply()

    def discard(self) -> None:
        """Kill spares that will not be used. Spares have no state to save, so they get SIGKILL."""
        self.guardian.end(0)
        for process, ends in zip(self.processes, self.ends, strict=True):
            process.peer.close()
            for descriptor in (ends.stdout, ends.stderr, ends.faults):
                os.close(descriptor)

    def _handle_spare(self, process: Process, message: Message, reply: Reply) -> None:
        if isinstance(message, SpareIdle):
            self.idle[process] = reply
        elif isinstance(message, NeedsColdStart):
            self.problem = self.problem or message
        else:
            self._backlog.append((process, message, reply))

    def _mark_unusable(self, reason: str) -> None:
        self.problem = self.problem or NeedsColdStart(reason)
