"""Checks a client's request before it is handled, so that any later exception is our own bug.

It also protects debugpy, whose reading thread ends if an argument is missing or of a wrong type.
DAP gives each argument's name the same type in every request, so one table covers them all.
Only JetBrains' own requests differ.
"""

from __future__ import annotations

import re
from typing import Any

from distdebug.dap.framing import Json
from distdebug.model.decoding import Malformed

_INTEGERS = "column frameId levels line sourceReference startFrame targetId threadId"
_TEXTS = "condition context expression hitCondition logMessage module name text"
_PATH = re.compile(r"[^\0\ud800-\udc7f\udd00-\udfff]*")  # the characters that a file name can hold
_BREAK_MODE = re.compile("never|always|unhandled|userUnhandled")
# Only the arguments that the session or that thread reads. `dict` is an object with these same
# names, a dict is an object with names of its own, and a list holds the type of its items.
_TYPES: dict[str, Any] = {
    **dict.fromkeys([*_INTEGERS.split(), "variablesReference"], int),
    **dict.fromkeys(_TEXTS.split(), str),
    **dict.fromkeys(["localRoot", "path", "remoteRoot"], _PATH),
    **dict.fromkeys(["arguments", "format", "source"], dict),
    **{name: [dict] for name in ["breakpoints", "pathMappings", "rules"]},
    "clientOS": re.compile("(windows|win|unix)?", re.IGNORECASE),
    "debugOptions": [str],
    "distdebugLines": [int],
    "distdebugPackages": [str],
    "exceptionOptions": [
        {"breakMode": _BREAK_MODE, "distdebugDetails": dict, "path": [{"names": [str]}]}
    ],
    "filters": [str],
    "lines": [int],
}
_VIEWER_TYPES = {
    **dict.fromkeys(["colOffset", "cols", "frameId", "rowOffset", "rows"], int),
    **dict.fromkeys(["command", "commandType", "format", "variableName"], str),
}
# In a dotted name, only the last part is required.
_REQUIRED = {
    "completions": "column text",
    "distdebugPlace": "expression",
    "evaluate": "expression",
    "exceptionInfo": "threadId",
    "getArray": "frameId variableName",
    "getTable": "frameId command commandType",
    "goto": "threadId targetId",
    "gotoTargets": "line source source.path",
    "next": "threadId",
    "scopes": "frameId",
    "setBreakpoints": "source breakpoints.line",
    "setExceptionBreakpoints": "exceptionOptions.breakMode exceptionOptions.path.names",
    "setFunctionBreakpoints": "breakpoints.name",
    "setVariable": "variablesReference name",
    "stackTrace": "threadId",
    "stepIn": "threadId",
    "stepOut": "threadId",
    "variables": "variablesReference",
}
_MAX_DEPTH = 4


def checked(command: str, arguments: Json) -> Json:
    """Returns the arguments without those that are null. Raises Malformed, with a reason."""
    if command in ("continue", "pause") and arguments.get("threadId") == "*":
        arguments = {**arguments, "threadId": None}  # debugpy's adapter writes this for all threads
    kind = _VIEWER_TYPES if command in ("getArray", "getTable") else dict
    given: Json = _typed("arguments", arguments, kind, 0)
    for name in _REQUIRED.get(command, "").split():
        if _lacks(given, *name.split(".")):
            raise Malformed(f"it has no {name}")
    return given


def _typed(name: str, value: Any, kind: Any, depth: int) -> Any:
    expected: Any = kind if isinstance(kind, type) else type(getattr(kind, "pattern", kind))
    if type(value) is not expected:
        raise Malformed(f"its {name} needs {expected.__name__}, not {type(value).__name__}")
    if isinstance(kind, re.Pattern) and not kind.fullmatch(value):
        raise Malformed(f"its {name} cannot be {value[:80]!r}")
    if expected is list:
        return [_typed(name, item, kind[0], depth) for item in value]
    if expected is not dict or depth > _MAX_DEPTH:
        return value
    types = _TYPES if kind is dict else kind
    return {
        key: _typed(key, item, types[key], depth + 1) if key in types else item
        for key, item in value.items()
        if item is not None
    }


def _lacks(holder: Any, name: str, *inner: str) -> bool:
    if isinstance(holder, list):
        return any(_lacks(item, name, *inner) for item in holder)
    return _lacks(holder.get(name, []), *inner) if inner else name not in holder
