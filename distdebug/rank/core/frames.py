"""Identifies the rank's main thread, and tells the user's frames from all others."""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from types import FrameType

from distdebug.model import user_code
from distdebug.model.paths import PACKAGE_FOLDER
from distdebug.model.snapshot import Frame
from distdebug.rank.core import channel, procfs, sampled_frames
from distdebug.rank.core.patching import loaded_torch

_OURS = PACKAGE_FOLDER + os.sep
_CHANNEL = os.path.join(PACKAGE_FOLDER, "rank", "core", "channel.py")
_MAX_FRAMES = 200

_chosen: threading.Thread | None = None
_chosen_clock: int | None = None


def choose_main_thread() -> None:
    """Treat this thread as the rank's main one, since a framework may run a rank on any thread."""
    global _chosen, _chosen_clock
    _chosen = threading.current_thread()
    if sys.platform == "linux":  # get the clock now: doing so after the thread ends could crash
        _chosen_clock = time.pthread_getcpuclockid(threading.get_ident())


def main_thread() -> threading.Thread:
    return _chosen or threading.main_thread()


def main_cpu_seconds() -> float:
    """The main thread's CPU time. macOS gives only the process's, less the calling thread's."""
    if sys.platform != "linux":
        return time.process_time() - time.thread_time()
    try:
        return time.clock_gettime(
            _chosen_clock or time.pthread_getcpuclockid(main_thread().ident or 0)
        )
    except OSError:  # the thread has just ended
        return 0.0


def main_thread_is_runnable() -> bool:
    """Whether it runs or wants to. On a busy machine, a thread that computes may get no CPU."""
    thread = main_thread()
    # After a fork, the first thread's native_id can still be the parent's.
    task = os.getpid() if thread is threading.main_thread() else thread.native_id
    return procfs.stat(f"self/task/{task}")[0] == "R"


def main_thread_exists() -> bool:
    return main_thread() is threading.main_thread() or main_thread().is_alive()


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


def is_torchs(file: str) -> bool:
    return file.startswith(loaded_torch().__path__[0] + os.sep)


def is_channel(file: str) -> bool:
    return file == _CHANNEL


def is_debugger(file: str) -> bool:
    module = sys.modules.get("debugpy") or sys.modules.get("pydevd")
    home = getattr(module, "__file__", None)
    # The debugger's Cython modules have relative file names.
    return bool(home and file.startswith((os.path.dirname(home) + os.sep, "_pydevd_")))


def is_users(frame: FrameType) -> bool:
    return is_users_file(frame.f_code.co_filename)


@functools.lru_cache(maxsize=4096)  # this runs at each NCCL call, on several frames
def is_users_file(file: str) -> bool:
    return user_code.is_users(file) and not (is_ours(file) or is_debugger(file))


def debug_packages(names: Iterable[str]) -> None:
    """Count these installed packages as the user's code, along with those of --debug-package."""
    setup = channel.setup or channel.worker_of
    user_code.debugged_packages = frozenset([*names, *(setup.debug_packages if setup else ())])
    is_users_file.cache_clear()


def is_suspended(top: FrameType | None) -> bool:
    """Whether a thread is stopped in the debugger, perhaps evaluating an expression there."""
    while top is not None and top.f_code.co_name != "do_wait_suspend":
        top = top.f_back
    return top is not None


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def other_threads() -> dict[int, FrameType]:
    """The innermost frame of every other thread, by thread id.

    This thread's frame would form a reference cycle, and so keep the script's values alive.
    """
    tops = sys._current_frames()
    del tops[threading.get_ident()]
    sampled_frames.note(tops)
    return tops


def visible_frames(whole: Iterable[FrameType]) -> list[FrameType]:
    stack: list[FrameType] = []
    for frame in whole:
        file = frame.f_code.co_filename
        if is_debugger(file) or is_channel(file):
            stack.clear()  # also hide the frames that the debugger or the channel has called
        elif not is_ours(file):
            stack.append(frame)
    return stack[:_MAX_FRAMES]


def describe(frame: FrameType) -> Frame:
    file = frame.f_code.co_filename
    return Frame(file, frame.f_lineno or 0, frame.f_code.co_name, not is_users_file(file))


def visible_stack(whole: Iterable[FrameType]) -> tuple[Frame, ...]:
    return tuple(map(describe, visible_frames(whole)))
