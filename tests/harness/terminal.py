"""A command on a real pseudo-terminal, read through a terminal emulator."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import termios
import threading

import pyte

from harness.job import DEADLINE

ROWS, COLUMNS = 400, 160
PROMPT = r"\(rank \d+ \| ranks? [\d,-]+\)"
CONTROL_C, CONTROL_D, TAB, UP = "\x03", "\x04", "\t", "\x1b[A"


class Terminal:
    def __init__(self, start, *args, env=None, **options):
        """`start` starts a Job. Options replace its streams, as a shell's redirections would."""
        self._ours, self._theirs = pty.openpty()
        fcntl.ioctl(self._theirs, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
        self._first_modes = termios.tcgetattr(self._theirs)
        self._screen = pyte.Screen(COLUMNS, ROWS)
        self._changed = threading.Condition()
        self.raw = b""
        self.job = start(
            *args,
            env={"TERM": "xterm", "NO_COLOR": None, **(env or {})},
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
            **{**dict.fromkeys(("stdin", "stdout", "stderr"), self._theirs), **options},
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def text(self):
        with self._changed:
            rows = (self._screen.buffer[row] for row in range(self._screen.cursor.y + 1))
            lines = ("".join(row[x].data for x in range(COLUMNS)).rstrip() for row in rows)
            return "\n".join(lines).rstrip()

    @property
    def is_restored(self):
        return termios.tcgetattr(self._theirs) == self._first_modes

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def expect(self, pattern, start=0):
        with self._changed:
            found = self._changed.wait_for(lambda: re.search(pattern, self.text[start:]), DEADLINE)
        assert found, f"no {pattern!r} on the screen"
        return found

    def wait_for_prompt(self):
        self.expect(PROMPT + "$")

    def command(self, line):
        """Type it at the prompt, and return all that comes before the next."""
        self.wait_for_prompt()
        start = self.text.rfind("\n") + 1
        self.type(line + "\r")
        return self.expect(rf"(?s)^[^\n]*\n(.*?)\n?{PROMPT}$", start)[1]

    def close(self):
        print(f"--- screen\n{self.text[-5000:]}")
        os.close(self._theirs)
        assert "Traceback" not in self.text or "/distdebug/" not in self.text

    def _read(self):
        stream = pyte.ByteStream(self._screen)
        with contextlib.suppress(OSError):
            while data := os.read(self._ours, 1 << 16):
                with self._changed:
                    self.raw += data
                    stream.feed(data)
                    self._changed.notify_all()
        os.close(self._ours)
