"""Runs the comparison in the ranks' interpreter, which has torch, and shows its progress."""

from __future__ import annotations

import os
import subprocess
import tempfile
import time

from distdebug.display import direct
from distdebug.model import measurements, wire
from distdebug.model.errors import UsageError
from distdebug.model.measurements import Measurement, Progress, Refused, Summary
from distdebug.model.paths import BOOT_FILE
from distdebug.model.recording import Unusable
from distdebug.model.streams import STDERR
from distdebug.model.writing import write_all

_MODULE = "distdebug.rank.comparing.main"
_KINDS = wire.kinds_in(measurements)
_SECONDS_BETWEEN_LINES = {True: 0.2, False: 10.0}  # by whether they go to a terminal


def compare(python: str, reference: str, job: str) -> tuple[list[Measurement], Summary]:
    """Raises UsageError or Unusable if a recording cannot be read."""
    command = [python, BOOT_FILE, "-m", _MODULE, os.path.abspath(reference), os.path.abspath(job)]
    found: list[Measurement] = []
    meter, decoder = _Meter(), wire.Decoder()
    # In the user's folder, a file such as random.py would hide a module that torch needs.
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            command, cwd="/", stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors
        ) as process,
    ):
        try:
            for line in (each for text in process.stdout or () for each in decoder.feed(text)):
                message = wire.unpack(line, _KINDS)
                if isinstance(message, Summary):
                    return found, message
                if isinstance(message, Refused):
                    raise (UsageError if message.is_wrong_use else Unusable)(message.reason)
                meter.show(message) if isinstance(message, Progress) else found.append(message)
            process.wait()
        finally:
            meter.clear()
            process.kill()
        errors.seek(0)
        last = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
    raise Unusable(f"the comparison has failed: {last or f'exit code {process.returncode}'}")


class _Meter:
    """One line that is redrawn on a terminal. Elsewhere, a line now and then."""

    def __init__(self) -> None:
        self._is_terminal = os.isatty(STDERR)
        self._shown_at = time.monotonic()
        self._is_drawn = False

    def show(self, progress: Progress) -> None:
        if time.monotonic() - self._shown_at >= _SECONDS_BETWEEN_LINES[self._is_terminal]:
            self._shown_at, self._is_drawn = time.monotonic(), self._is_terminal
            text = f"compared {progress.done} of {progress.total} tensors"
            if self._is_terminal:
                write_all(STDERR, f"\rdistdebug: {text}".encode())
            else:
                direct.say(text)

    def clear(self) -> None:
        if self._is_drawn:
            write_all(STDERR, b"\r\x1b[K")
