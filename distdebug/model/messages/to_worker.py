"""What the launcher sends a DataLoader worker. rank/agent/workers.py handles it."""

from typing import NamedTuple


class BreakpointPlaces(NamedTuple):
    """Where the breakpoints are, for a worker that has no debugger yet."""

    lines: dict[str, list[int]]  # by the last part of a file's path
    functions: list[str]
