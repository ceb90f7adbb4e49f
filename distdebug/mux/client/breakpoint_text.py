"""Checks a breakpoint's condition, hit count and log message, and rewrites them for debugpy.

debugpy verifies a breakpoint whatever these hold. It then never stops there, or logs an error.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from distdebug.dap.framing import Json
from distdebug.model.errors import UsageError
from distdebug.model.python_text import is_python

_HIT_COUNT = re.compile(r"(==|>=|<=|>|<|%)?\s*([0-9]{1,18})")
_HITS = "@HIT@"  # debugpy's name for the count, in a hit condition that is an expression
_FORMATTED = re.compile(r"(.+?)((?:![rsa])?(?::[^:{}'\\\n]*)?)", re.DOTALL)


def for_debugpy(point: Json, bind: Callable[[str], str] = str) -> Json:
    """`bind` rewrites each expression. Raises UsageError if the breakpoint cannot work."""
    point = dict(point)
    if condition := point.pop("condition", "").strip():
        if not is_python(condition, "eval"):
            raise UsageError(f"the condition is not a Python expression: {condition}")
        point["condition"] = bind(condition)
    if hit_count := point.pop("hitCondition", "").strip():
        point["hitCondition"] = _hit_condition(hit_count)
    if point.get("logMessage"):
        point["logMessage"] = _log_message(point["logMessage"], bind)
    return point


def merged(points: list[Json]) -> Json:
    """One breakpoint for several on a line. If one logs or counts hits, only the last can work."""
    if len(points) == 1 or any(p.get("logMessage") or p.get("hitCondition") for p in points):
        return points[-1]
    conditions = [point.get("condition", "").strip() for point in points]
    either = " or ".join(f"({condition}\n)" for condition in conditions) if all(conditions) else ""
    return {**points[-1], "condition": either}


def _hit_condition(text: str) -> str:
    if _HITS in text and is_python(text.replace(_HITS, "1"), "eval"):
        return text
    if not (found := _HIT_COUNT.fullmatch(text)):
        raise UsageError(f"the hit count must be like 5, >= 5 or % 5, and not {text}")
    operator, count = found[1] or "==", int(found[2])
    if count < {">": 0, ">=": 0, "<": 2}.get(operator, 1):
        raise UsageError(f"the hit count {text} is never met, since hits count from 1")
    return f"{operator} {count}"


def _log_message(message: str, bind: Callable[[str], str]) -> str:
    parts = _split(message)
    if not any(field.strip() for field in parts[1::2]):
        return message
    # debugpy fills the fields in with Python's % operator.
    parts[0::2] = [text.replace("%", "%%") for text in parts[0::2]]
    parts[1::2] = [f"{{{_field(field.strip(), bind)}}}" for field in parts[1::2]]
    return "".join(parts)


def _split(message: str) -> list[str]:
    """Plain text and the contents of braces, in turn. Braces may nest."""
    parts, depth = [""], 0
    for character in message:
        before = depth
        depth = max(0, depth + (character == "{") - (character == "}"))
        if {before, depth} == {0, 1}:
            parts.append("")
        else:
            parts[-1] += character
    if depth:
        raise UsageError(f"the log message has a {{ that is not closed: {message}")
    return parts


def _field(text: str, bind: Callable[[str], str]) -> str:
    """An expression for a field, which may end in a format as it does in an f-string."""
    if not text:
        return ""
    found = None if is_python(text, "eval") else _FORMATTED.fullmatch(text)
    expression, form = found.groups() if found else (text, "")
    if not is_python(expression, "eval"):
        raise UsageError(f"{{{text}}} in the log message is not a Python expression")
    value = f"({bind(expression)}\n)"  # the newline ends a comment
    return f"'{{{form}}}'.format({value})" if form else value
