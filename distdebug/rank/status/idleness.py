"""Measures how long the rank has done nothing, which on all ranks at once is a stall.

A rank is not idle while it or its child processes compute or move data, while it waits for input or
for its GPU, or while it is in one sleep of the script's own. This runs on the channel's thread.
"""

from __future__ import annotations

import ctypes
import glob
import os
import socket
import struct
import sys
import threading
import time
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

from distdebug.model import user_code
from distdebug.rank.core import channel, frames, procfs, unobtrusive
from distdebug.rank.cuda import host_waits, streams
from distdebug.rank.cuda.host_waits import Activity

_WINDOW_SECONDS = 1.5  # child processes' CPU time comes in ticks of 10 ms
_IDLE_SHARE_OF_CPU = 0.02
_IDLE_BYTES_A_SECOND = 500  # a loop that polls a file, or prints that it waits, stays below this
_READS_INPUT = {"input", "getpass", "accept", "serve_forever", "run_forever"}
_TCP_BYTES = struct.Struct("120x2Q")  # in Linux's `struct tcp_info`: acknowledged, and received


class _Reading(NamedTuple):
    time: float
    cpu_seconds: float
    moved_bytes: int
    is_running: bool


class Idleness:
    """Owns the readings from which the time since the rank's last activity follows."""

    def __init__(self) -> None:
        self._since = self._checked = self._woke = time.monotonic()
        self._progress: object = None
        self._places: set[tuple[int, int]] = set()  # the lines that it has been on since then
        self._main_clock = 0.0
        self._reading: _Reading | None = None
        self._is_asleep = False

    @property
    def seconds(self) -> float:
        """A sleep of the script's own counts only once the thread has woken, and slept again."""
        end = min(self._checked, self._woke) if self._is_asleep else self._checked
        return max(end - self._since, 0.0)

    def observe(self, stack: Sequence[FrameType], progress: object, is_paused: bool) -> None:
        now, clock = time.monotonic(), frames.main_cpu_seconds()
        if clock != self._main_clock:
            self._main_clock, self._woke = clock, now
        own = next(filter(frames.is_users, stack), None)
        place = (id(own.f_code), own.f_lineno) if own else (0, 0)
        self._is_asleep = bool(stack) and stack[0] is own and "sleep" in host_waits.callees(own)
        if progress != self._progress or is_paused or not stack or _waits_on_purpose(stack):
            self._progress, self._places, self._reading = progress, set(), None
        if place not in self._places:
            self._places.add(place)
            self._since = now
        elif self._reading is None or now - self._reading.time >= _WINDOW_SECONDS:
            before, self._reading = self._reading, _read()
            if before is not None and _is_active(before, self._reading):
                self._since = now
            self._checked = now


def _waits_on_purpose(stack: Sequence[FrameType]) -> bool:
    """Whether the thread waits for input, or may be waiting for its GPU to finish some work."""
    top = stack[0]
    names = host_waits.callees(top) | {frame.f_code.co_name for frame in stack}
    if names & _READS_INPUT or any(
        f.f_code.co_filename.endswith("/rank/agent/stdin.py") for f in stack
    ):
        return True
    if not user_code.is_standard(top.f_code.co_filename) and "stdin" in host_waits.source_line(top):
        return True
    return bool(streams.used_devices()) and host_waits.activity(stack) is not Activity.ELSEWHERE


def _is_active(before: _Reading, after: _Reading) -> bool:
    passed = after.time - before.time
    return (
        abs(after.cpu_seconds - before.cpu_seconds) >= _IDLE_SHARE_OF_CPU * passed
        or abs(after.moved_bytes - before.moved_bytes) >= _IDLE_BYTES_A_SECOND * passed
        or (before.is_running and after.is_running)  # it wants a CPU, and gets little
    )


def _read() -> _Reading:
    """The totals of this process and its descendants, without those of the channel's thread."""
    own = os.times()
    seconds = time.process_time() - time.thread_time() + own.children_user + own.children_system
    if sys.platform != "linux":
        return _Reading(time.monotonic(), seconds, 0, False)
    moved = _io_bytes("self") - _io_bytes(f"self/task/{threading.get_native_id()}") + _tcp_bytes()
    is_running = frames.main_thread_is_runnable()
    for pid in _descendants():
        stat = procfs.stat(pid)
        seconds += sum(map(int, stat[11:15])) / os.sysconf("SC_CLK_TCK")
        moved += _io_bytes(pid)
        is_running |= stat[0] == "R"
    return _Reading(time.monotonic(), seconds, moved, is_running)


def _descendants() -> list[str]:
    found = ["self"]
    for pid in found:
        for task in glob.glob(f"/proc/{pid}/task/*"):
            found += procfs.text(f"{task.removeprefix('/proc/')}/children").split()
    return found[1:]


def _io_bytes(process: str) -> int:
    return sum(map(int, procfs.text(f"{process}/io").split()[1:4:2]))  # rchar and wchar


def _tcp_bytes() -> int:
    """The traffic of the script's TCP connections, which /proc's counts of bytes leave out."""
    total, info = 0, ctypes.create_string_buffer(_TCP_BYTES.size)
    getsockopt = ctypes.CDLL(None).getsockopt
    with channel.quiet_descriptor() as channels:
        own = {channels, *unobtrusive.own_descriptors}
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - own:
        size = ctypes.c_uint(len(info))
        if not getsockopt(
            descriptor, socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(size)
        ):
            total += sum(_TCP_BYTES.unpack(info.raw)) if size.value == len(info) else 0
    return total
