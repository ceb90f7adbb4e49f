"""Reads the ranks' pipes, keeps their logs, and passes their lines on."""

from __future__ import annotations

import asyncio
import contextlib
import os
import subprocess
import time
from collections import deque
from collections.abc import Callable, Set
from typing import BinaryIO

from distdebug.model.errors import UsageError
from distdebug.model.process_id import ProcessId
from distdebug.model.streams import STDERR, STDOUT
from distdebug.model.writing import write_all
from distdebug.supervisor.faults import FATAL
from distdebug.supervisor.lines import LineAssembler

_TAIL_LINES = 40
_KEPT_LINES = 200  # NCCL's watchdog follows its reason with several C++ stacks
_MAX_FAULT_BYTES = 1 << 20
_CHUNK = 1 << 16
_PIPE_CHUNKS = 32  # more than a pipe holds, but finite in case a child keeps writing

# The writer, its stream, its finished lines, its unfinished rows, and the lines that it takes back.
Show = Callable[[ProcessId, int, list[str], list[str], list[str]], None]


def open_logs(folder: str, world_size: int) -> dict[ProcessId, BinaryIO]:
    return {rank: _open_log(folder, rank) for rank in map(ProcessId.of_rank, range(world_size))}


def _open_log(folder: str, process: ProcessId) -> BinaryIO:
    """Open a process's log for appending, with a heading if an earlier run has written to it."""
    name = process.label.replace(" ", "") + ".log"
    try:
        os.makedirs(folder, exist_ok=True)
        log = open(os.path.join(folder, name), "ab", buffering=0)  # noqa: SIM115
        if os.fstat(log.fileno()).st_size:
            heading = time.strftime("\n--- new run, %Y-%m-%d %H:%M:%S ---\n")
            write_all(log.fileno(), heading.encode())
    except OSError as error:
        raise UsageError(
            f"cannot write logs in {folder} ({error.strerror}); choose another --log-dir"
        ) from None
    return log


class Output:
    """Owns one run's pipes and log files: each process's output, errors and faulthandler dumps."""

    def __init__(
        self,
        logs: dict[ProcessId, BinaryIO],
        shown: Set[int] | None,
        show: Show,
        say: Callable[[str], None],
        redrawn_streams: Set[int],
    ) -> None:
        self._logs = logs
        self._shown = shown
        self._show = show
        self._say = say
        self._redrawn_streams = redrawn_streams
        self._log_errors: set[int | None] = set()
        self._pipes: dict[int, tuple[ProcessId, int, LineAssembler]] = {}
        self._other_pipe: dict[int, int] = {}  # a process's stderr by its stdout, and the reverse
        self._fault_pipes: dict[ProcessId, int] = {}
        self._crashes: dict[ProcessId, str] = {}
        self._last_errors: dict[ProcessId, deque[str]] = {}
        self._is_reading = True
        self._loop = asyncio.get_running_loop()

    def add(self, process: ProcessId, stdout: int, stderr: int, faults: int) -> None:
        self.add_faults(process, faults)
        self._other_pipe.update({stdout: stderr, stderr: stdout})
        for descriptor, stream in ((stdout, STDOUT), (stderr, STDERR)):
            os.set_blocking(descriptor, False)
            assembler = LineAssembler(is_for_terminal=stream in self._redrawn_streams)
            self._pipes[descriptor] = (process, stream, assembler)
            if self._is_reading:
                self._loop.add_reader(descriptor, self._read, descriptor)

    def add_faults(self, process: ProcessId, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        if process in self._fault_pipes:
            os.close(self._fault_pipes[process])
        self._fault_pipes[process], self._crashes[process] = descriptor, ""

    def add_log(self, process: ProcessId, folder: str) -> None:
        try:
            if process not in self._logs:
                self._logs[process] = _open_log(folder, process)
        except UsageError as error:
            self._say(f"warning: {error}")

    def relabel(self, old: ProcessId, new: ProcessId) -> None:
        """Rename the script's first process. Its pipes are the oldest two with the old label."""
        self.drain()
        for descriptor in [d for d, pipe in self._pipes.items() if pipe[0] == old][:2]:
            _, stream, assembler = self._pipes[descriptor]
            self._pass_on(old, stream, assembler.finish(), assembler)
            self._pipes[descriptor] = (new, stream, assembler)
        if old in self._fault_pipes:
            self.add_faults(new, self._fault_pipes.pop(old))

    def set_reading(self, reading: bool) -> None:
        """Pause or resume reading. Behind a slow reader, the ranks then block as under python."""
        self._is_reading = reading
        for descriptor in self._pipes:
            if reading:
                self._loop.add_reader(descriptor, self._read, descriptor)
            else:
                self._loop.remove_reader(descriptor)

    def drain(self) -> None:
        """Pass on what has been written so far. EOF may never come: children keep pipes open."""
        for descriptor in list(self._pipes):
            for _ in range(_PIPE_CHUNKS):
                if not self._read(descriptor):
                    break

    def drop_unfinished(self, process: ProcessId) -> None:
        """Forget an input prompt that the user has answered: the terminal shows it already."""
        for owner, _, assembler in self._pipes.values():
            if owner == process:
                assembler.finish()

    def finish(self) -> None:
        self.drain()
        for descriptor in list(self._pipes):
            self._close(descriptor)

    def close_logs(self) -> None:
        """Call this after the run's report, which still reads the dumps and writes to the logs."""
        while self._logs:
            self._close_log(self._logs.popitem()[1])
        while self._fault_pipes:
            os.close(self._fault_pipes.popitem()[1])

    def hand_over(self) -> None:
        """Leave a reader on each pipe, or under --keep-children a child's next print would fail."""
        self.drain()
        for descriptor, (process, _, _) in list(self._pipes.items()):
            os.set_blocking(descriptor, True)
            with contextlib.suppress(OSError):
                subprocess.Popen(
                    ["cat"],
                    stdin=descriptor,
                    stdout=self._logs.get(process, subprocess.DEVNULL),
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )
            self._close(descriptor)

    def read_stack(self, process: ProcessId) -> str:
        """What faulthandler has written since the last call, apart from a crash's dump."""
        dump = ""
        with contextlib.suppress(OSError, KeyError):
            dump = os.read(self._fault_pipes[process], _MAX_FAULT_BYTES).decode(errors="replace")
        stack, *crash = ("", dump) if self._crashes.get(process) else dump.partition(FATAL)
        self._crashes[process] = self._crashes.get(process, "") + "".join(crash)
        return stack

    def crash_of(self, process: ProcessId) -> str:
        """The dump of a fatal signal, as far as `read_stack` has read it."""
        return self._crashes.get(process, "")

    def fault_dump(self, process: ProcessId) -> str:
        self.read_stack(process)
        self.log(process, self._crashes[process].encode())
        return self._crashes[process]

    def last_errors(self, process: ProcessId) -> list[str]:
        """The last lines of a rank's standard error."""
        return list(self._last_errors.get(process, ()))

    def hidden_errors(self, process: ProcessId) -> list[str]:
        return [] if self._is_shown(process) else self.last_errors(process)[-_TAIL_LINES:]

    def log(self, process: ProcessId, data: bytes) -> None:
        if log := self._logs.get(process):
            try:
                write_all(log.fileno(), data)
            except OSError as error:
                self._report_lost(log, error)
                self._close_log(self._logs.pop(process))

    def _close_log(self, log: BinaryIO) -> None:
        try:
            log.close()
        except OSError as error:  # a network file system tells of a full disk only now
            self._report_lost(log, error)

    def _report_lost(self, log: BinaryIO, error: OSError) -> None:
        """Say it once, although a full disk cuts off the log of every rank."""
        if error.errno not in self._log_errors:
            self._log_errors.add(error.errno)
            self._say(
                f"cannot write {log.name} ({error.strerror}); the job goes on without it, "
                "and without any other log that fails so"
            )

    def _read(self, descriptor: int) -> bool:
        try:
            data = os.read(descriptor, _CHUNK)
        except BlockingIOError:
            return False
        if not data:
            self._close(descriptor)
            return False
        process, stream, assembler = self._pipes[descriptor]
        self.log(process, data)
        lines = assembler.feed(data)
        if lines and descriptor in self._other_pipe:  # a bar that has ended stays above these lines
            _, other_stream, other = self._pipes[self._other_pipe[descriptor]]
            if settled := other.settle():
                self._pass_on(process, other_stream, settled, other)
        self._pass_on(process, stream, lines, assembler)
        return True

    def _close(self, descriptor: int) -> None:
        process, stream, assembler = self._pipes.pop(descriptor)
        self._other_pipe.pop(self._other_pipe.pop(descriptor, -1), None)
        self._loop.remove_reader(descriptor)
        os.close(descriptor)
        self._pass_on(process, stream, assembler.finish(), assembler)

    def _pass_on(
        self, process: ProcessId, stream: int, lines: list[str], assembler: LineAssembler
    ) -> None:
        reopened = assembler.take_reopened()
        if self._is_shown(process):
            self._show(process, stream, lines, assembler.unfinished, reopened)
        if stream == STDERR:
            self._last_errors.setdefault(process, deque(maxlen=_KEPT_LINES)).extend(lines)

    def _is_shown(self, process: ProcessId) -> bool:
        """Whether --show-ranks includes a process. The parent counts as rank 0."""
        return self._shown is None or (process.rank or 0) in self._shown
