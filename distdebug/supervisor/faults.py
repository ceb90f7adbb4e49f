"""Reads faulthandler's dumps, of a crash or of a stack, and the last words of gloo and NCCL."""

from __future__ import annotations

import codecs
import re
import signal
from collections.abc import Sequence

from distdebug.model import user_code
from distdebug.model.failure import Crash
from distdebug.model.snapshot import Frame

# distdebug's frames are matched by pattern, since a joined rank may have it installed anywhere.
_HIDDEN = re.compile(r"/distdebug/(rank/|__init__\.py)|/debugpy/")
_SIGNALS = {
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Floating": signal.SIGFPE,
    "Illegal instruction": signal.SIGILL,
    "Segmentation fault": signal.SIGSEGV,
}
FATAL = "Fatal Python error"
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")
_GLOO_MISMATCH = "op.preamble.length <= op.nbytes"
_WATCHDOG_REASONS = {
    "lost a peer": re.compile(r"ncclRemoteError|remote process exited"),
    "timed out": re.compile(
        r"Watchdog caught collective operation timeout|Aborting process on rank \d+ due to timeout"
    ),
}


def reason_for_abort(errors: Sequence[str]) -> Crash | None:
    """Read an aborted rank's standard error. Returns a crash if gloo or NCCL has said why."""
    if any(_GLOO_MISMATCH in line[:1000] for line in errors):
        return Crash(
            "SIGABRT, from gloo, which got more data than it expected", "", is_mismatch=True
        )
    for reason, pattern in _WATCHDOG_REASONS.items():
        if any(pattern.search(line[:1000]) for line in errors):
            return Crash(f"SIGABRT, from NCCL's watchdog, which {reason}", "", lost_peer=True)
    return None


def parse_stack(dump: str) -> list[Frame]:
    stack = []
    for found in _FRAME.finditer(dump):
        if not _HIDDEN.search(found[1]):
            file, function = map(_unescaped, (found[1], found[3]))
            stack.append(Frame(file, int(found[2]), function, not user_code.is_users(file)))
    return stack


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda escape: codecs.decode(escape[0], "unicode_escape"), text)


def signal_in(dump: str) -> int | None:
    return next((n for name, n in _SIGNALS.items() if f"{FATAL}: {name}" in dump), None)


def crashed_stack(dump: str) -> list[str]:
    blocks = [block.splitlines() for block in dump.split("\n\n")]
    headers = [block for block in blocks if block and block[0].startswith(FATAL)]
    current = [block for block in blocks if block and block[0].startswith("Current thread")]
    # With no current thread the crash was in native code: show where the script's threads were.
    threads = current or [block for block in blocks if block and block[0].startswith("Thread")]
    lines = [line for header in headers for line in header]
    for title, *frames in threads:
        own = [frame for frame in frames if not _HIDDEN.search(frame)]
        if own:
            lines += [title, *own]
    return lines
