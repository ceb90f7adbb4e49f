"""Checks a client's request before it is handled, so that any later exception is our own bug.

DAP gives each argument's name the same type in every request, so one table covers them all.
"""

from __future__ import annotations

from typing import Any

from distdebug.dap.framing import Json
from distdebug.model.decoding import Malformed

_INTEGERS = "column frameId levels line sourceReference startFrame targetId threadId"
_TEXTS = "condition context expression localRoot logMessage name path remoteRoot"
# Only the arguments that the session itself reads. `[dict]` means a list of dicts.
_TYPES: dict[str, Any] = {
    **dict.fromkeys([*_INTEGERS.split(), "variablesReference"], int),
    **dict.fromkeys(_TEXTS.split(), str),
    **dict.fromkeys(["arguments", "format", "source"], dict),
    "breakpoints": [dict],
    "debugOptions": [str],
    "lines": [int],
    "pathMappings": [dict],
}
_REQUIRED = {
    "completions": ["column"],
    "evaluate": ["expression"],
    "exceptionInfo": ["threadId"],
    "goto": ["threadId", "targetId"],
    "gotoTargets": ["line", "source.path"],
    "next": ["threadId"],
    "scopes": ["frameId"],
    "setBreakpoints": ["source", "breakpoints.line"],
    "setVariable": ["variablesReference"],
    "stackTrace": ["threadId"],
    "stepIn": ["threadId"],
    "stepOut": ["threadId"],
    "variables": ["variablesReference"],
}
_MAX_DEPTH = 4


def check(command: str, arguments: Json) -> None:
    """Raises Malformed, with a reason for the user."""
    _check_types(arguments, 0)
    for path in _REQUIRED.get(command, ()):
        outer, _, name = path.rpartition(".")
        found: Any = arguments.get(outer) if outer else arguments
        holders = found or () if outer == "breakpoints" else [found or {}]
        if any(holder.get(name) is None for holder in holders):
            raise Malformed(f"it has no {path}")


def _check_types(arguments: Json, depth: int) -> None:
    for name, value in arguments.items():
        if value is None or (kind := _TYPES.get(name)) is None:
            continue
        is_list = isinstance(kind, list)
        if is_list and type(value) is not list:
            raise Malformed(f"its {name} is no list")
        for item in value if is_list else [value]:
            if type(item) is not (expected := kind[0] if is_list else kind):
                raise Malformed(f"its {name} needs {expected.__name__}, not {type(item).__name__}")
            if expected is dict and depth < _MAX_DEPTH:
                _check_types(item, depth + 1)
