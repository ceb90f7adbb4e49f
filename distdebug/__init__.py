"""Debug a multi-GPU PyTorch job like one program.

Everything here imports without torch and is harmless outside distdebug.
"""

from __future__ import annotations

import sys

_modules_before = frozenset(sys.modules)  # for rank/core/shadowing.py
TYPE_CHECKING = False  # importing typing would slow the start of every rank
if TYPE_CHECKING:
    import os
    from collections.abc import Iterable
    from contextlib import AbstractContextManager
    from typing import Any

__version__ = "0.2.0"
__all__ = ["breakpoint", "get_local_rank", "get_rank", "get_world_size", "join", "layout"]

# At a stop that `distdebug diff` has made: the reference's value of the first tensor that differs.
reference: Any = None


def _put_standard_library_first() -> None:
    """Reorder sys.path, so that a `queue.py` on the user's PYTHONPATH cannot break our imports."""
    import os

    standard = os.path.dirname(os.__file__)
    sys.path.sort(key=lambda folder: not folder.startswith(standard) or "-packages" in folder)


def breakpoint(ranks: int | str | Iterable[int] | None = None) -> None:
    """Stop here in the debugger, and wait for an editor if none is attached.

    `ranks` limits the stop to some ranks: `2`, `[0, 3]` or `"0,3-5"`. The others pass.
    Outside distdebug, and under PYTHONBREAKPOINT=0, nothing happens.
    """
    from distdebug.rank.debugger import stops

    stops.user_breakpoint(sys._getframe(1), ranks)


def layout(tensor: object) -> str:
    """Draw which rank holds which part of a tensor, or list a module's parameters so.

    This runs no collective, so one rank can call it alone. The drawing is printed and returned. In
    a debugger's console it is only returned.
    """
    from distdebug.rank.evaluate.show_layout import show_layout

    return show_layout(tensor)


def join(job_file: str | os.PathLike[str], rank: int | None = None) -> AbstractContextManager[None]:
    """Make this worker a rank of `distdebug serve`. If that fails, print why and go on.

    The rank is `get_rank()` unless it is given. A second call does nothing. In a `with` statement,
    an exception that leaves the block is reported too, before a framework can catch it.
    """
    import os

    from distdebug.rank.agent import served

    return served.join_as_worker(os.fspath(job_file), rank, sys._getframe(1))


def get_rank() -> int:
    """This process's rank, or 0. Works before init_process_group, and in a DataLoader worker."""
    from distdebug.rank.core import identity

    return identity.rank()


def get_local_rank() -> int:
    """This process's rank among those on its machine, or 0."""
    from distdebug.rank.core import identity

    return identity.local_rank()


def get_world_size() -> int:
    """How many ranks the job has, or 1."""
    from distdebug.rank.core import identity

    return identity.world_size()
