"""Keeps distdebug's threads and file descriptors out of the script's way."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
from collections.abc import Iterator

# These come from the thread that has crashed, and must reach faulthandler there.
_CRASHES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
_BLOCKED = signal.valid_signals() - _CRASHES

own_descriptors: set[int] = set()  # those that `renumbered` has returned


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """Start threads inside this block. They inherit its mask, and so never take a signal.

    A thread that took one would defeat the script's own mask, and could keep its main thread
    asleep in a system call that the signal should interrupt.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def renumbered(descriptor: int) -> int:
    """Move a descriptor to a high number, and make it non-inheritable.

    A script may close descriptors that it did not open. Its next files then get the lowest free
    numbers, and distdebug must not write into those files.
    """
    limit = min(os.sysconf("SC_OPEN_MAX"), 1024)
    try:
        moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, max(limit - 64, 3))
    except OSError:  # the high numbers are all in use
        os.set_inheritable(descriptor, False)
        moved = descriptor
    else:
        os.close(descriptor)
    own_descriptors.add(moved)
    return moved
