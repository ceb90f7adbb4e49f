"""Source lines, highlighted. Only this file imports rich."""

from __future__ import annotations

import functools
import io

from distdebug.model.printable import printable

_MAX_HIGHLIGHTED_LINES = 20_000


def plain(text: str) -> list[str]:
    # Not splitlines: Python does not count a form feed as the end of a line.
    return [printable(line.expandtabs()) for line in text.removesuffix("\n").split("\n")]


@functools.lru_cache(maxsize=16)
def highlighted(text: str) -> list[str]:
    """Highlight a whole file at once, since a single line can lie inside a long string."""
    from rich.console import Console
    from rich.syntax import Syntax

    lines = plain(text)
    if len(lines) > _MAX_HIGHLIGHTED_LINES:
        return lines
    styled = Syntax("", "python", theme="ansi_dark").highlight("\n".join(lines))
    written = io.StringIO()
    console = Console(file=written, force_terminal=True, color_system="standard", no_color=False)
    console.print(styled, soft_wrap=True, end="")
    coloured = written.getvalue().split("\n")[: len(lines)]
    return coloured if len(coloured) == len(lines) else lines
