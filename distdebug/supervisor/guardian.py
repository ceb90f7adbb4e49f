"""The ranks' parent: a small process, in its own session, that outlives a killed launcher.

The guardian adopts every orphan of the job, so whatever the ranks start stays its descendant. It
ends all descendants when told to, or when the launcher's end of its socket closes. Once none is
left it sends Empty, and waits to be dismissed, so that it can still remove the job's folder and
restore the terminal if the launcher is killed.
"""

from __future__ import annotations

import contextlib
import math
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from distdebug.model import wire
from distdebug.model.messages import guardian as messages
from distdebug.supervisor import process_tree, spawning, terminal_modes

if TYPE_CHECKING:
    import psutil

GRACE_SECONDS = 1.5  # for a process that is not cleaning up, and for all after a killed launcher
_ECHO_SECONDS = 5.0  # for the launcher to act on a signal that the whole job has had
_PR_SET_CHILD_SUBREAPER = 36


class Guardian:
    """Owns the ranks' processes, and all that they start."""

    def __init__(self, launcher: socket.socket) -> None:
        self._launcher: socket.socket | None = launcher
        self._decoder = wire.Decoder()
        self._terminal_modes = terminal_modes.save()
        self._ranks: dict[int, int] = {}  # by pid
        # Kept because a Popen that is garbage-collected reaps its process.
        self._started: list[subprocess.Popen[bytes]] = []
        self._forker: spawning.Forker | None = None
        self._world_size = 0
        self._dismissed = False
        self._adopts_orphans = _adopt_orphans()
        self._run_id: str | None = None
        self._folder: str | None = None
        self._to_remove: messages.RemoveIfKilled | None = None
        self._kill_at: float | None = None
        self._others_at = 0.0  # when the ranks' descendants get SIGTERM
        self._released = False
        self._told: set[int] = set()  # the pids that have had their signal
        self._signalled_at: dict[int | None, float] = {}  # when the guardian itself got each signal
        self._wakeup, wakeup_writer = os.pipe()
        os.set_blocking(wakeup_writer, False)
        signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(launcher, selectors.EVENT_READ)
        self._selector.register(self._wakeup, selectors.EVENT_READ)
        # Handlers rather than SIG_IGN, which the ranks would inherit.
        for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, lambda *_: None)

    def run(self) -> None:
        try:
            while self._run_id is None and self._kill_at is None:
                self._poll(None)
            while self._kill_at is None and not self._released and self._has_work():
                self._poll(None if self._adopts_orphans or self._ranks else 0.1)
            if self._kill_at is not None:
                # End the ranks first, so that they do not see their workers die and report errors.
                while self._has_work() and self._ranks and time.monotonic() < self._others_at:
                    self._poll(0.02)
        finally:
            if not self._released and self._has_work():
                self._end(GRACE_SECONDS)
                process_tree.end_all(self._members, lambda: self._kill_at or 0.0, self._told)
                self._reap()
            self._send(messages.Empty())
            while self._launcher is not None and not self._dismissed:
                self._poll(None)
            if not self._dismissed:
                self._remove_files()

    def _remove_files(self) -> None:
        import shutil

        from distdebug.model.preloads import file_version

        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        if self._to_remove and file_version(self._to_remove.file) == self._to_remove.version:
            with contextlib.suppress(OSError):
                os.unlink(self._to_remove.file)

    def _poll(self, timeout: float | None) -> None:
        ready = [key.fileobj for key, _ in self._selector.select(timeout)]
        if self._wakeup in ready:
            self._signalled_at.update(dict.fromkeys(os.read(self._wakeup, 4096), time.monotonic()))
        if self._launcher is None or self._launcher not in ready:
            return
        try:
            data = self._launcher.recv(1 << 20)
        except OSError:
            data = b""
        if not data:
            self._selector.unregister(self._launcher)
            self._launcher = None
            terminal_modes.restore(self._terminal_modes)
            self._end(GRACE_SECONDS)
        for line in self._decoder.feed(data):
            self._handle(wire.unpack(line, wire.kinds_in(messages)))

    def _handle(self, message: wire.Message) -> None:
        match message:
            case messages.Start():
                self._start(message)
            case messages.Tell(pids, number):
                self._tell(pids, number)
            case messages.TellGroup(number, ranks):
                self._tell(self._in_commands_group(ranks), number)
            case messages.End(seconds):
                self._end(seconds)
            case messages.PassOn(number):
                for pid in self._ranks:
                    with contextlib.suppress(OSError):
                        os.killpg(pid, number)
            case messages.RemoveIfKilled():
                self._to_remove = message
            case messages.Release():
                self._released = True
            case messages.Dismiss():
                self._dismissed = True
                self._end(0)  # nothing is left, unless the launcher has a bug

    def _start(self, order: messages.Start) -> None:
        self._run_id, self._folder = order.run_id, order.folder
        self._world_size = len(order.ranks)
        try:
            if order.fork:
                self._forker = spawning.Forker(order)
                self._started.append(self._forker.process)
                return
            for rank, process in enumerate(spawning.start_each(order)):
                self._started.append(process)
                self._ranks[process.pid] = rank
        except (OSError, ValueError) as error:
            self._fail(f"cannot start {order.ranks[0].argv[0]}: {error}")
        if order.shares_terminal:
            os.setsid()  # so as to outlive a signal to the launcher's whole group

    def _in_commands_group(self, ranks: list[int]) -> list[int]:
        """Find them one by one, since the launcher and its shell's pipeline may share a group."""
        groups = {}
        for process in process_tree.members(os.getpid(), None):
            with contextlib.suppress(OSError):
                groups[process.pid] = os.getpgid(process.pid)
        found = [pid for pid, group in groups.items() if group in map(groups.get, self._ranks)]
        line = {
            *self._ranks,
            *ranks,
            *(pid for rank in ranks for pid in process_tree.ancestors(rank)),
        }
        return [pid for pid in found if pid in line or not ranks]

    def _tell(self, pids: Iterable[int], number: int | None) -> None:
        # PyCharm's Stop and a scheduler signal every process, the guardian included.
        have_had_it = time.monotonic() - self._signalled_at.get(number, -math.inf) < _ECHO_SECONDS
        for pid in pids:
            is_repeat = have_had_it or pid in self._told
            if number is not None and (number == signal.SIGKILL or not is_repeat):
                with contextlib.suppress(OSError):
                    os.kill(pid, number)
            self._told.add(pid)

    def _end(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        # The ranks have not been reaped, so their pids have not been reused.
        self._tell(self._ranks, signal.SIGTERM if seconds else signal.SIGKILL)
        self._others_at = min(deadline - GRACE_SECONDS / 3, self._others_at or deadline)
        self._kill_at = min(deadline, self._kill_at or deadline)

    def _has_work(self) -> bool:
        has_children = self._reap()
        return has_children or (not self._adopts_orphans and bool(self._members()))

    def _members(self) -> list[psutil.Process]:
        self._poll(0)
        self._reap()
        return process_tree.members(os.getpid(), None if self._adopts_orphans else self._run_id)

    def _reap(self) -> bool:
        """Report the ranks that have exited. Returns whether any child is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if self._forker is not None and pid == self._forker.process.pid:
                self._adopt_forked(self._forker)
            if pid in self._ranks:
                self._send(messages.Exited(self._ranks.pop(pid), os.waitstatus_to_exitcode(status)))

    def _adopt_forked(self, forker: spawning.Forker) -> None:
        self._forker, self._ranks = None, forker.ranks()
        if len(self._ranks) < self._world_size and self._kill_at is None:
            self._fail("the process that forks the ranks has died; try without --fork")

    def _fail(self, reason: str) -> None:
        self._send(messages.Failed(reason))
        self._end(0)

    def _send(self, message: wire.Message) -> None:
        if self._launcher is not None:
            with contextlib.suppress(OSError):
                self._launcher.sendall(wire.pack(message))


def _adopt_orphans() -> bool:
    if sys.platform != "linux":
        return False
    try:
        import ctypes

        return bool(ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0)
    except (ImportError, OSError):
        return False


def main(descriptor: int) -> None:
    guardian = Guardian(socket.socket(fileno=descriptor))
    guardian.run()
    os._exit(0)
