"""Debug a multi-GPU PyTorch job like one program.

Everything here imports without torch and is harmless outside distdebug.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # importing typing would slow the start of every rank
if TYPE_CHECKING:
    from collections.abc import Iterable

__version__ = "0.1.0"
__all__ = ["breakpoint"]


def breakpoint(ranks: int | str | Iterable[int] | None = None) -> None:
    """Stop here in the debugger, and wait for an editor if none is attached.

    `ranks` limits the stop to some ranks: `2`, `[0, 3]` or `"0,3-5"`. The others pass.
    Outside distdebug, and under PYTHONBREAKPOINT=0, nothing happens.
    """
    from distdebug.rank import stops

    stops.user_breakpoint(sys._getframe(1), ranks)
