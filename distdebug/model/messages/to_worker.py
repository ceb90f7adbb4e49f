"""What the launcher sends a DataLoader worker. rank/agent/workers.py handles it."""

from typing import NamedTuple


class BreakpointPlaces(NamedTuple):
    """Where the breakpoints are, for a worker that has no debugger yet."""

    lines: dict[str, list[int]]  # by a file's name, and also by `folder/name`
    functions: list[str]
    on_raise: bool = False  # an exception breakpoint can stop in any function


class GetStack(NamedTuple):
    """A question, whose answer is a hang_evidence.Thread."""
