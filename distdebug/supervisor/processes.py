"""Starts the ranks through the guardian, learns of their exits, and ends them."""

from __future__ import annotations

import asyncio
import os
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from distdebug.model import wire
from distdebug.model.messages import guardian as messages
from distdebug.model.paths import PACKAGE_FOLDER
from distdebug.model.preloads import file_version
from distdebug.model.rank_setup import CHANNEL_VARIABLE
from distdebug.supervisor import process_tree
from distdebug.supervisor.guardian import GRACE_SECONDS
from distdebug.supervisor.peer import Peer
from distdebug.supervisor.plan import RankPlan, without_stale

DESCRIPTORS_PER_RANK = 10
_GUARDIAN_DEADLINE_SECONDS = 10.0
# Run with -I and -S, so that the guardian starts fast and no user file can shadow a module.
_GUARDIAN_CODE = (
    "import sys; sys.path += sys.argv[2:]; "
    "from distdebug.supervisor.guardian import main; main(int(sys.argv[1]))"
)


@dataclass(frozen=True)
class RankEnds:
    """The launcher's ends of one rank's pipes."""

    stdout: int
    stderr: int
    faults: int
    probe: socket.socket
    fault_fd_in_rank: int


class Processes:
    """Owns one guardian, and through it the processes of one run."""

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id
        self.on_exit: Callable[[int, int], None] = lambda rank, code: None
        self.on_error: Callable[[str], None] = lambda reason: None
        self.gone = asyncio.Event()  # nothing of the run is left, or the guardian was killed
        self._is_empty = False

    def start(
        self,
        plans: list[RankPlan],
        stdin_rank: int | None,
        folder: str | None,
        fork: list[str],
        open_files: int,
    ) -> list[RankEnds]:
        """Start the ranks. If `fork` names modules, import them once and fork the ranks."""
        ends, orders = [], []
        for plan in plans:
            out, err, faults = os.pipe(), os.pipe(), os.pipe()
            probe, rank_socket = socket.socketpair()
            rank_probe = rank_socket.detach()
            descriptors = [out[1], err[1], faults[1], rank_probe]
            ends.append(RankEnds(out[0], err[0], faults[0], probe, faults[1]))
            env = {**plan.env, CHANNEL_VARIABLE: str(rank_probe)}
            orders.append(
                messages.RankCommand(plan.argv, env, descriptors, plan.rank == stdin_rank)
            )
        shared = without_stale(os.environ)
        order = messages.Start(self._run_id, folder, shared, open_files, orders, fork)
        self._start_guardian(order, reads_stdin=stdin_rank is not None)
        return ends

    def start_command(
        self,
        argv: list[str],
        env: dict[str, str],
        output: list[int],
        reads_stdin: bool,
        shares_terminal: bool,
        folder: str,
        open_files: int,
    ) -> None:
        """Start the command of `exec`, as the guardian's rank 0. Closes `output`."""
        # Only what the user's shell has opened is inheritable, as for `<(...)` or `3>file`.
        listed = [int(name) for name in os.listdir("/dev/fd") if os.path.exists(f"/dev/fd/{name}")]
        inherited = [number for number in listed if number > 2 and os.get_inheritable(number)]
        command = messages.RankCommand(argv, env, [*output, *inherited], reads_stdin)
        order = messages.Start(self._run_id, folder, dict(os.environ), open_files, [command], [])
        self._start_guardian(
            order._replace(shares_terminal=shares_terminal), reads_stdin, inherited
        )

    def _start_guardian(
        self, order: messages.Start, reads_stdin: bool, kept: Sequence[int] = ()
    ) -> None:
        """Closes the descriptors in the order, except those in `kept`."""
        passed = [descriptor for rank in order.ranks for descriptor in rank.descriptors]
        ours, theirs = socket.socketpair()
        path = [os.path.dirname(PACKAGE_FOLDER), *filter(os.path.isabs, sys.path)]
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _GUARDIAN_CODE, str(theirs.fileno()), *path],
            stdin=None if reads_stdin else subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno(), *passed],
            start_new_session=not order.shares_terminal,
        )
        theirs.close()
        for descriptor in set(passed) - set(kept):
            os.close(descriptor)
        self._guardian = Peer(ours, "the guardian", wire.kinds_in(messages))
        self._guardian.handle, self._guardian.on_close = self._handle, self.gone.set
        self._guardian.send(order)

    def leftovers(self) -> list[str]:
        return sorted(
            map(process_tree.describe, process_tree.members(self._process.pid, self._run_id))
        )

    def values_of(self, variable: str) -> set[str]:
        """The values that the job's living processes have for an environment variable."""
        return process_tree.values_of(variable, process_tree.members(None, self._run_id))

    def tell(self, pids: list[int], number: int | None) -> None:
        """Signal these processes, or note that someone else does. Only SIGKILL can follow."""
        self._guardian.send(messages.Tell(pids, number))

    def tell_command(self, number: int, ranks: list[int]) -> None:
        """Signal the process group of the command of `exec`, whose ranks have these pids."""
        self._guardian.send(messages.TellGroup(number, ranks))

    def end(self, seconds: float) -> None:
        """Send SIGTERM to the others, and kill all that is left after `seconds`."""
        self._guardian.send(messages.End(seconds))

    def pass_on(self, number: int) -> None:
        """Send a signal to each rank's process group, and do no more."""
        self._guardian.send(messages.PassOn(number))

    def remove_if_killed(self, file: str) -> None:
        """Have this file removed too if the launcher is killed, unless it is replaced by then."""
        self._guardian.send(messages.RemoveIfKilled(file, file_version(file)))

    def release(self) -> None:
        self._guardian.send(messages.Release())

    async def wait(self) -> list[str]:
        """Wait for the guardian after `end` or `release`. Returns what could not be ended."""
        started = time.monotonic()
        await self._wait_or_kill(self.gone)
        if not self._is_empty:
            kill_at = time.monotonic() + GRACE_SECONDS
            await asyncio.to_thread(
                process_tree.end_all,
                lambda: process_tree.members(None, self._run_id),
                lambda: kill_at,
            )
        if time.monotonic() - started < GRACE_SECONDS * 2:
            return []
        return list(map(process_tree.describe, process_tree.members(None, self._run_id)))

    async def dismiss(self) -> None:
        """Let the guardian exit."""
        self._guardian.send(messages.Dismiss())
        await self._wait_or_kill(self._guardian.closed)
        self._process.wait()

    async def _wait_or_kill(self, event: asyncio.Event) -> None:
        try:
            await asyncio.wait_for(event.wait(), _GUARDIAN_DEADLINE_SECONDS)
        except asyncio.TimeoutError:
            self._process.kill()

    def _handle(self, message: wire.Message, reply: wire.Reply) -> None:
        match message:
            case messages.Exited(rank, code):
                self.on_exit(rank, code)
            case messages.Failed(reason):
                self.on_error(reason)
            case messages.Empty():
                self._is_empty = True
                self.gone.set()


def guard(folder: str | None) -> Processes:
    """Start a guardian with no ranks.

    If the launcher is killed, this guardian restores the terminal and removes `folder`.
    """
    processes = Processes(str(uuid.uuid4()))
    processes.start([], 0, folder, [], 0)
    return processes
