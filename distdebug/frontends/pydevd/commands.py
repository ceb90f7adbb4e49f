"""Parses what PyCharm sends: one line per command, `ID TAB SEQ TAB PAYLOAD`. No I/O."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from distdebug.dap.framing import MAX_EDITOR_FRAME_BYTES, FramingError
from distdebug.model.decoding import Malformed

STEP_INTO, STEP_OVER, STEP_OUT, STEP_INTO_MY_CODE = 107, 108, 109, 144
_LINE = re.compile(rb"(\d{1,9})\t(-?\d{1,18})\t(.*)", re.DOTALL)


class Line(NamedTuple):
    """One command as it was sent. Its answer repeats `seq`."""

    id: int
    seq: int
    payload: str


class Decoder:
    """Owns the received bytes that do not yet make a whole line."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._searched = 0

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next_line(self) -> Line | None:
        """The next line, or None if more bytes are needed. Raises FramingError."""
        end = self._buffer.find(b"\n", self._searched)
        if (len(self._buffer) if end < 0 else end) > MAX_EDITOR_FRAME_BYTES:
            raise FramingError(f"a line is over the limit of {MAX_EDITOR_FRAME_BYTES} bytes")
        if end < 0:
            self._searched = len(self._buffer)
            return None
        found = _LINE.fullmatch(bytes(self._buffer[:end]))
        del self._buffer[: end + 1]
        self._searched = 0
        if found is None:
            raise FramingError("this is not pydevd's protocol")
        try:
            return Line(int(found[1]), int(found[2]), found[3].decode())
        except UnicodeDecodeError:
            raise FramingError("a line is not UTF-8") from None


# In these records, `thread` is the id that PyCharm was given, and `frame` is the session's id.


class Ignored(NamedTuple):
    """A command that needs no answer, and has no meaning for the ranks."""


class Version(NamedTuple):
    """Asks for the debugger's build."""


class SetBreakpoint(NamedTuple):
    """A line breakpoint. `policy` is NONE for one that does not suspend, and for Run to Cursor."""

    path: str
    line: int
    policy: str
    condition: str | None
    logged: str | None


class RemoveBreakpoint(NamedTuple):
    """Removes the breakpoint on a line."""

    path: str
    line: int


class SetExceptionBreakpoint(NamedTuple):
    """`on_raise` is 0 for never, 1 for in every frame, and 2 for only where it is first raised."""

    name: str
    condition: str | None
    on_raise: int
    on_termination: bool
    ignores_libraries: bool


class RemoveExceptionBreakpoint(NamedTuple):
    """Removes the breakpoint on an exception."""

    name: str


class ShowReturnValues(NamedTuple):
    """The setting Show Return Values."""

    is_on: bool


class Resume(NamedTuple):
    """PyCharm sends this for every thread, or for one after Run to Cursor."""

    thread: str


class Pause(NamedTuple):
    """PyCharm sends this for every thread."""

    thread: str


class Step(NamedTuple):
    """`kind` is the command's id."""

    thread: str
    kind: int


class ListCalls(NamedTuple):
    """Asks which calls Smart Step Into can enter."""

    thread: str
    frame: int


class StepIntoCall(NamedTuple):
    """Smart Step Into. `order` counts from 0, among the calls of the same function."""

    thread: str
    frame: int
    function: str
    order: int


class Jump(NamedTuple):
    """Jump to Cursor."""

    thread: str
    line: int


class GetVariables(NamedTuple):
    """`names` lead from the frame down to a variable. `skips` asks for what is never left out."""

    thread: str
    frame: int
    names: tuple[str, ...] = ()
    skips: bool = False


class Evaluate(NamedTuple):
    """A watch, a hover or Evaluate Expression. PyCharm then calls the result `temporary`."""

    thread: str
    frame: int
    text: str
    is_shortened: bool
    may_be_statement: bool
    temporary: str | None


class SetValue(NamedTuple):
    """`target` is an expression that PyCharm has made from a variable's names."""

    thread: str
    frame: int
    target: str
    text: str


class ConsoleInput(NamedTuple):
    """All the lines that have been typed for one statement."""

    thread: str
    frame: int
    text: str


class InterruptConsole(NamedTuple):
    """Ctrl-C in the console."""


class Complete(NamedTuple):
    """Asks for the names that `text` could become."""

    thread: str
    frame: int
    text: str


class Describe(NamedTuple):
    """Asks for the documentation of a name."""

    thread: str
    frame: int
    text: str


class GetArray(NamedTuple):
    """View as Array, in the classic viewer."""

    thread: str
    frame: int
    target: str
    row_offset: int
    column_offset: int
    rows: int
    columns: int
    format: str


class GetTable(NamedTuple):
    """View as Array, in the table viewer."""

    thread: str
    frame: int
    target: str
    kind: str
    start: int | None
    end: int | None
    format: str | None


Command = (
    Ignored | Version | SetBreakpoint | RemoveBreakpoint | SetExceptionBreakpoint
    | RemoveExceptionBreakpoint | ShowReturnValues | Resume | Pause | Step | ListCalls
    | StepIntoCall | Jump | GetVariables | Evaluate | SetValue | ConsoleInput | InterruptConsole
    | Complete | Describe | GetArray | GetTable
)  # fmt: skip


def _code(text: str) -> str:
    return text.replace("@LINE@", "\n")


def _name(text: str) -> str:
    return text.replace("@_@TAB_CHAR@_@", "\t").replace("@_@NEW_LINE_CHAR@_@", "\n")


def _optional_code(text: str) -> str | None:
    return None if text.strip() in ("", "None") else _name(text).strip()


def _flag(text: str) -> bool:
    return text != "0"


# Each kind of field: its pattern, and what turns its text into a value.
_KINDS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "word": (r"[^\t\0]*", str),
    "int": (r"-?\d{1,18}", int),
    "flag": (r"\d{1,18}", _flag),
    "code": (r".*", _code),
    "target": (r"[^\t]*", lambda text: _code(_name(text))),
    "optional": (r"[^\t]*", _optional_code),
    "names": (r".+", lambda text: tuple(map(_name, text.split("\t")))),
}
_IN_FRAME = "<thread:word> <frame:int>"
_EVALUATE = f"{_IN_FRAME} _ <text:code> <is_shortened:flag>( <temporary:word>)?"
# Each command's record, and its payload as a pattern. In a pattern, a space stands for a tab,
# `<name:kind>` for a field of the record, and `_` for a field that is not needed.
_FORMATS: dict[int, tuple[Callable[..., Command], str, dict[str, Any]]] = {
    **dict.fromkeys([101, 159, 170, 190], (Ignored, ".*", {})),
    105: (Pause, "<thread:word>", {}),
    106: (Resume, "<thread:word>", {}),
    **{
        kind: (Step, "<thread:word>", {"kind": kind})
        for kind in (STEP_INTO, STEP_OVER, STEP_OUT, STEP_INTO_MY_CODE)
    },
    110: (GetVariables, f"{_IN_FRAME} _ _( <skips:flag>)? <names:names>", {"skips": False}),
    111: (
        SetBreakpoint,
        "python-line <path:word> <line:int> _ <policy:word> <condition:optional> <logged:optional>",
        {},
    ),
    112: (RemoveBreakpoint, "python-line <path:word> <line:int>", {}),
    113: (Evaluate, _EVALUATE, {"may_be_statement": False}),
    114: (GetVariables, f"{_IN_FRAME} _( <skips:flag>)?", {"skips": False}),
    115: (Evaluate, _EVALUATE, {"may_be_statement": True}),
    117: (SetValue, f"{_IN_FRAME} _ <target:target> <text:code>", {}),
    120: (Complete, f"{_IN_FRAME} _ <text:code>", {}),
    121: (ConsoleInput, f"{_IN_FRAME} _ <text:code>", {}),
    122: (
        SetExceptionBreakpoint,
        "python-<name:word> <condition:optional> _ <on_raise:int> <on_termination:flag> "
        "<ignores_libraries:flag>",
        {},
    ),
    123: (RemoveExceptionBreakpoint, "python-<name:word>", {}),
    127: (Jump, "<thread:word> <line:int> .*", {}),
    128: (StepIntoCall, f"{_IN_FRAME} _ <function:word> <order:int> .*", {}),
    143: (
        GetArray,
        "<row_offset:int> <column_offset:int> <rows:int> <columns:int> <format:word> "
        f"{_IN_FRAME} _ _ <target:target>",
        {},
    ),
    146: (ShowReturnValues, "_ <is_on:flag>", {}),
    148: (Describe, f"{_IN_FRAME} <text:code>", {}),
    160: (ListCalls, f"{_IN_FRAME} .*", {}),
    211: (
        GetTable,
        f"{_IN_FRAME} <target:target> <kind:word>( <start:int> <end:int> <format:word>)?",
        {},
    ),
    212: (InterruptConsole, ".*", {}),
    501: (Version, ".*", {}),
}
_FIELD = re.compile(r"<(\w+):(\w+)>")
# PyCharm also sends the breakpoints of templates and notebooks, which no rank can have.
_OTHER_BREAKPOINT = re.compile(r"(django|jinja2|jupyter)-")


class Unsupported(Exception):
    """A command that distdebug does not have."""


def parse(line: Line) -> Command:
    """Raises Unsupported or Malformed."""
    if line.id not in _FORMATS:
        raise Unsupported(f"distdebug does not support PyCharm's command {line.id}")
    if line.id in (111, 112, 122, 123) and _OTHER_BREAKPOINT.match(line.payload):
        return Ignored()
    record, layout, fixed = _FORMATS[line.id]
    pattern = re.sub(r"(?<!\w)_(?!\w)", "[^\t]*", layout.replace(" ", "\t"))
    pattern = _FIELD.sub(lambda field: f"(?P<{field[1]}>{_KINDS[field[2]][0]})", pattern)
    if (found := re.fullmatch(pattern, line.payload, re.DOTALL | re.ASCII)) is None:
        raise Malformed(f"PyCharm's command {line.id} is malformed: {line.payload[:80]!r}")
    fields = {
        name: fixed.get(name) if found[name] is None else _KINDS[kind][1](found[name])
        for name, kind in _FIELD.findall(layout)
    }
    return record(**fixed | fields)
