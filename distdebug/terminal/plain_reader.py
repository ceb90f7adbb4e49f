"""Reads commands without line editing: from a pipe, a file, or a terminal that cannot edit."""

from __future__ import annotations

from collections.abc import Callable

from distdebug.host.keyboard import MAX_LINE_BYTES, Keyboard
from distdebug.model.errors import UsageError

TOO_LONG = f"*** a command is over {MAX_LINE_BYTES >> 20} MiB, and is skipped"
_MAX_SKIPPED_BYTES = 16 << 20
_MAX_SKIPPED_LINES = 100_000


class EndlessInput(UsageError):
    """Standard input goes on and on, and holds no command."""

    def __init__(self, amount: str) -> None:
        super().__init__(
            f"standard input has no command in {amount}; "
            f"give one command a line, of up to {MAX_LINE_BYTES >> 20} MiB"
        )


async def read_command(keyboard: Keyboard, show: Callable[[str], None]) -> str | None:
    """Return the next command, or None at the end of input. Raises EndlessInput.

    Comments and blank lines are skipped, except on a terminal, where Enter means something.
    """
    skipped, is_in_long_line = 0, False
    for _ in range(_MAX_SKIPPED_LINES):
        if not (data := await keyboard.read()):
            return None
        is_too_long = is_in_long_line or len(data.removesuffix(b"\n")) > MAX_LINE_BYTES
        if not is_too_long:
            line = data.decode("utf-8-sig", errors="surrogateescape")
            if keyboard.is_terminal or is_command(line):
                return line
        elif not is_in_long_line:
            show(TOO_LONG)
        is_in_long_line = is_too_long and not data.endswith(b"\n")
        if (skipped := skipped + len(data)) > _MAX_SKIPPED_BYTES:
            raise EndlessInput(f"{_MAX_SKIPPED_BYTES >> 20} MiB")
    raise EndlessInput(f"{_MAX_SKIPPED_LINES:,} lines")


def is_command(line: str) -> bool:
    return line.lstrip()[:1] not in ("", "#")
