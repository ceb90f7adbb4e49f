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
from distdebug.model.ranks import PARENT
from distdebug.model.streams import STDERR, STDOUT
from distdebug.supervisor.faults import FATAL
from distdebug.supervisor.lines import LineAssembler

_TAIL_LINES = 40
_KEPT_LINES = 200  # NCCL's watchdog follows its reason with several C++ stacks
_MAX_FAULT_BYTES = 1 << 20
_CHUNK = 1 << 16
_PIPE_CHUNKS = 32  # more than a pipe holds; a child that writes on cannot keep us here

# rank, stream, finished lines, unfinished rows
Show = Callable[[int, int, list[str], list[str]], None]


def open_logs(folder: str, world_size: int) -> list[BinaryIO]:
    return [_open_log(folder, rank) for rank in range(world_size)]


def _open_log(folder: str, rank: int) -> BinaryIO:
    """Earlier runs' logs are kept: a new run is added after a heading."""
    name = "parent.log" if rank == PARENT else f"rank{rank}.log"
    try:
        os.makedirs(folder, exist_ok=True)
        log = open(os.path.join(folder, name), "ab", buffering=0)  # noqa: SIM115
        if os.fstat(log.fileno()).st_size:
            log.write(time.strftime("\n--- new run, %Y-%m-%d %H:%M:%S ---\n").encode())
    except OSError as error:
        raise UsageError(
            f"cannot write logs in {folder} ({error.strerror}); choose another --log-dir"
        ) from None
    return log


class Output:
    def __init__(
        self, logs: list[BinaryIO], shown: Set[int] | None, show: Show, say: Callable[[str], None]
    ) -> None:
        self._logs = dict(enumerate(logs))
        self._shown = shown
        self._show = show
        self._say = say
        self._pipes: dict[int, tuple[int, int, LineAssembler]] = {}
        self._fault_pipes: dict[int, int] = {}
        self._crashes: dict[int, str] = {}
        self._last_errors: dict[int, deque[str]] = {}
        self._is_reading = True
        self._loop = asyncio.get_running_loop()

    def add(self, rank: int, stdout: int, stderr: int, faults: int) -> None:
        self.add_faults(rank, faults)
        for descriptor, stream in ((stdout, STDOUT), (stderr, STDERR)):
            os.set_blocking(descriptor, False)
            self._pipes[descriptor] = (rank, stream, LineAssembler())
            if self._is_reading:
                self._loop.add_reader(descriptor, self._read, descriptor)

    def add_faults(self, rank: int, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        if rank in self._fault_pipes:
            os.close(self._fault_pipes[rank])
        self._fault_pipes[rank], self._crashes[rank] = descriptor, ""

    def add_log(self, rank: int, folder: str) -> None:
        try:
            if rank not in self._logs:
                self._logs[rank] = _open_log(folder, rank)
        except UsageError as error:
            self._say(f"warning: {error}")

    def relabel(self, old: int, new: int) -> None:
        """The first pipes with that label: a script's own process was there before its ranks."""
        self.drain()
        for descriptor in [d for d, pipe in self._pipes.items() if pipe[0] == old][:2]:
            _, stream, assembler = self._pipes[descriptor]
            self._pass_on(old, stream, assembler.finish(), [])
            self._pipes[descriptor] = (new, stream, assembler)
        if old in self._fault_pipes:
            self.add_faults(new, self._fault_pipes.pop(old))

    def set_reading(self, reading: bool) -> None:
        """Behind a slow reader the ranks wait, as under python, and memory stays flat."""
        self._is_reading = reading
        for descriptor in self._pipes:
            if reading:
                self._loop.add_reader(descriptor, self._read, descriptor)
            else:
                self._loop.remove_reader(descriptor)

    def drain(self) -> None:
        """Pass on what has been written so far. End of file may never come: children hold it."""
        for descriptor in list(self._pipes):
            for _ in range(_PIPE_CHUNKS):
                if not self._read(descriptor):
                    break

    def drop_unfinished(self, rank: int) -> None:
        """The rank's question has been answered on the terminal, where it stays."""
        for owner, _, assembler in self._pipes.values():
            if owner == rank:
                assembler.finish()

    def finish(self) -> None:
        self.drain()
        for descriptor in list(self._pipes):
            self._close(descriptor)

    def close_logs(self) -> None:
        """Once the run's report is written."""
        while self._logs:
            self._logs.popitem()[1].close()
        while self._fault_pipes:
            os.close(self._fault_pipes.popitem()[1])

    def hand_over(self) -> None:
        """Leave a reader on each pipe that kept children hold, or their next print would fail."""
        self.drain()
        for descriptor, (rank, _, _) in list(self._pipes.items()):
            os.set_blocking(descriptor, True)
            with contextlib.suppress(OSError):
                subprocess.Popen(
                    ["cat"],
                    stdin=descriptor,
                    stdout=self._logs.get(rank, subprocess.DEVNULL),
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )
            self._close(descriptor)

    def read_stack(self, rank: int) -> str:
        """What faulthandler has written since the last call, short of a crash."""
        dump = ""
        with contextlib.suppress(OSError, KeyError):
            dump = os.read(self._fault_pipes[rank], _MAX_FAULT_BYTES).decode(errors="replace")
        stack, *crash = ("", dump) if self._crashes.get(rank) else dump.partition(FATAL)
        self._crashes[rank] = self._crashes.get(rank, "") + "".join(crash)
        return stack

    def crash_of(self, rank: int) -> str:
        """As of the last `read_stack`."""
        return self._crashes.get(rank, "")

    def fault_dump(self, rank: int) -> str:
        self.read_stack(rank)
        self.log(rank, self._crashes[rank].encode())
        return self._crashes[rank]

    def last_errors(self, rank: int) -> list[str]:
        """The last lines of a rank's standard error."""
        return list(self._last_errors.get(rank, ()))

    def hidden_errors(self, rank: int) -> list[str]:
        return [] if self._is_shown(rank) else self.last_errors(rank)[-_TAIL_LINES:]

    def log(self, rank: int, data: bytes) -> None:
        if log := self._logs.get(rank):
            try:
                log.write(data)
            except OSError as error:
                del self._logs[rank]
                self._say(f"cannot write {log.name} ({error.strerror}); the job goes on without it")

    def _read(self, descriptor: int) -> bool:
        try:
            data = os.read(descriptor, _CHUNK)
        except BlockingIOError:
            return False
        if not data:
            self._close(descriptor)
            return False
        rank, stream, assembler = self._pipes[descriptor]
        self.log(rank, data)
        self._pass_on(rank, stream, assembler.feed(data), assembler.unfinished)
        return True

    def _close(self, descriptor: int) -> None:
        rank, stream, assembler = self._pipes.pop(descriptor)
        self._loop.remove_reader(descriptor)
        os.close(descriptor)
        self._pass_on(rank, stream, assembler.finish(), [])

    def _pass_on(self, rank: int, stream: int, lines: list[str], unfinished: list[str]) -> None:
        if self._is_shown(rank):
            self._show(rank, stream, lines, unfinished)
        if stream == STDERR:
            self._last_errors.setdefault(rank, deque(maxlen=_KEPT_LINES)).extend(lines)

    def _is_shown(self, rank: int) -> bool:
        return self._shown is None or rank in self._shown or (rank == PARENT and 0 in self._shown)
