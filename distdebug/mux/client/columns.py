"""Converts columns for an editor that counts from 0. debugpy always counts from 1."""

from __future__ import annotations

from distdebug.dap.framing import Json


def from_editor(command: str, arguments: Json) -> Json:
    if command == "completions":
        return {**arguments, "column": arguments["column"] + 1}
    return arguments


def to_editor(body: Json) -> Json:
    for item in (*body.get("stackFrames", ()), *body.get("targets", ())):
        item.update({key: max(item[key] - 1, 0) for key in ("column", "endColumn") if key in item})
    return body
