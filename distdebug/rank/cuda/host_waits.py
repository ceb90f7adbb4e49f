"""Tells from a thread's stack whether the thread is blocked on the GPU.

CPU use is no evidence, since CUDA spins while it waits. So this module goes by the name of the
native function that the innermost frame is calling.
"""

from __future__ import annotations

import dis
import enum
import functools
import itertools
import linecache
from collections.abc import Sequence
from types import CodeType, FrameType

from distdebug.rank.core import frames


class Activity(enum.Enum):
    """What a thread is waiting for, as far as its stack shows."""

    WAITS_FOR_DEVICE = enum.auto()  # for all of the device's streams
    WAITS_FOR_STREAM = enum.auto()  # for the thread's current stream
    UNKNOWN = enum.auto()  # any operator blocks once CUDA's queue of launches is full
    ELSEWHERE = enum.auto()  # asleep, in I/O, or waiting for another thread or process


_DEVICE_WAITS = {"_cuda_synchronize", "_accelerator_synchronizeDevice"}
_READS = {"item", "tolist", "cpu", "cuda", "to", "nonzero", "masked_select", "equal", "allclose"}
_CONVERSIONS = {"float", "int", "bool", "tensor"}
_OTHER_WAITS = {
    *("sleep", "acquire", "get", "join", "poll", "select", "system", "waitpid", "input"),
    *("open", "read", "readinto", "readline", "write", "write_record", "flush", "fsync", "close"),
    *("accept", "connect", "recv", "recv_into", "sendall"),
}
_WAITING_MODULES = {
    *("threading", "queue", "concurrent", "multiprocessing", "subprocess", "asyncio"),
    *("selectors", "socket", "ssl", "shutil"),
}
_TRUTH_TESTS = ("TO_BOOL", "UNARY_NOT", "IF_TRUE", "IF_FALSE", "IF_TRUE_OR_POP", "IF_FALSE_OR_POP")
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")


def activity(stack: Sequence[FrameType]) -> Activity:
    top = stack[0]
    names = _callees(top.f_code, top.f_lasti)
    if names & _OTHER_WAITS:  # on Python 3.10, a line such as `log.write(loss.item())` gives both
        return Activity.UNKNOWN if "item" in names or "tolist" in names else Activity.ELSEWHERE
    if names & _DEVICE_WAITS:
        return Activity.WAITS_FOR_DEVICE
    if names & (_READS | _CONVERSIONS):
        return Activity.WAITS_FOR_STREAM
    module = str(top.f_globals.get("__name__")).partition(".")[0]
    if module in _WAITING_MODULES:
        return Activity.ELSEWHERE
    # A mode or a tensor subclass puts its own frames between the user's `x.item()` and the wait.
    for inner, outer in itertools.pairwise(stack):
        if frames.is_users(inner):
            break
        if _callees(outer.f_code, outer.f_lasti) & (_READS | _CONVERSIONS):
            return Activity.WAITS_FOR_STREAM
    return Activity.UNKNOWN


def callees(frame: FrameType) -> set[str]:
    """The name of the function that a frame is calling."""
    return _callees(frame.f_code, frame.f_lasti)


def source_line(frame: FrameType) -> str:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)


def _callees(code: CodeType, offset: int) -> set[str]:
    try:
        return _read_callees(code, offset)
    except TypeError:  # code that torch.compile has written can hold a dict, and has no hash then
        return _read_callees.__wrapped__(code, offset)


@functools.lru_cache(maxsize=64)
def _read_callees(code: CodeType, offset: int) -> set[str]:
    """The names that the instruction at `offset` may call. On Python 3.10, all on its line."""
    *earlier, current = itertools.takewhile(
        lambda instruction: instruction.offset <= max(offset, 0), dis.get_instructions(code)
    )
    if current.opname.endswith(_TRUTH_TESTS):
        return {"bool"}
    if "CALL" not in current.opname:
        return set()
    loads = [load for load in reversed(earlier) if load.opname.startswith(_LOADS)]
    if not hasattr(current, "positions"):
        line_start = max(start for start, _ in dis.findlinestarts(code) if start <= offset)
        return {str(load.argval) for load in loads if load.offset >= line_start}
    # The callee's expression starts where the call does, and its last name is the function's.
    callee = (load for load in loads if _start(load) == _start(current))
    return {str(load.argval) for load in itertools.islice(callee, 1)}


def _start(instruction: dis.Instruction) -> tuple[object, object]:
    positions = getattr(instruction, "positions", None)
    return (positions.lineno, positions.col_offset) if positions else (None, None)
