"""Answers `getArray` and `getTable`, which JetBrains added to DAP for View as Array."""

from __future__ import annotations

import json
import re

from distdebug.dap.framing import Json
from distdebug.model.decoding import Malformed
from distdebug.model.viewing import ARRAY, TABLE_COMMANDS, Viewing
from distdebug.mux.console.blocked_frames import BlockedFrames
from distdebug.mux.console.frame_calls import FrameCalls
from distdebug.mux.target.ids import StaleId
from distdebug.mux.target.inspection import Inspection
from distdebug.mux.target.link import Refusal

# The width and the precision are short, or one cell could take gigabytes.
_CONVERSION = re.compile(r"%[-+ #0]{0,5}([1-9][0-9]?)?(\.[0-9]{0,2})?[diuoxXeEfFgGs]")


class ArrayViewer:
    """Passes the viewer's requests to the rank of their frame, whether it is stopped or waits."""

    def __init__(self, inspection: Inspection, calls: FrameCalls, blocked: BlockedFrames) -> None:
        self._inspection = inspection
        self._calls = calls
        self._blocked = blocked

    async def get_array(self, arguments: Json) -> Json:
        return await self._view(arguments["frameId"], array_viewing(arguments))

    async def get_table(self, arguments: Json) -> Json:
        return await self._view(arguments["frameId"], table_viewing(arguments))

    async def _view(self, frame_id: int, viewing: Viewing) -> Json:
        thread, frame = self._inspection.frame(frame_id)
        expression = self._inspection.bind(thread, viewing.name).strip()
        if self._blocked.wait_of(thread):
            return {"result": await self._blocked.view(thread, frame, expression, viewing)}
        thread, own_id = await self._inspection.frame_for(frame_id)
        async with self._calls.running({thread: own_id}) as calls:
            if (call := calls.get(thread.rank)) is None:
                raise StaleId
            return await call.ask("view", expression=expression, viewing=viewing._asdict())


def array_viewing(arguments: Json) -> Viewing:
    row, column = arguments.get("rowOffset", 0), arguments.get("colOffset", 0)
    if min(row, column) < 0:
        raise Malformed("its offsets cannot be negative")
    size = arguments.get("rows", -1), arguments.get("cols", -1)
    pattern = _pattern(arguments.get("format", ""))
    return Viewing(ARRAY, arguments["variableName"], row, column, *size, pattern)


def table_viewing(arguments: Json) -> Viewing:
    if (form := arguments["commandType"]) not in TABLE_COMMANDS:
        raise Refusal(f"distdebug answers only the table commands {', '.join(TABLE_COMMANDS)}")
    given = {**arguments, **_parameters(arguments.get("parametersJson", {}))}
    start, end, pattern = given.get("start"), given.get("end"), given.get("format") or ""
    if not all(n is None or (type(n) is int and n >= 0) for n in (start, end)):
        raise Malformed("its start and end must be row numbers")
    if not isinstance(pattern, str):
        raise Malformed(f"its format needs str, not {type(pattern).__name__}")
    rows = -1 if end is None else max(end - (start or 0), 0)
    return Viewing(form, arguments["command"], start or 0, rows=rows, format=_pattern(pattern))


def _pattern(given: str) -> str:
    """The IDE writes `%` or `null` where the user has chosen no format."""
    if given == "%" or not given.startswith("%"):
        return ""
    if not _CONVERSION.fullmatch(given):
        raise Refusal(
            f"cannot use the format {given[:40]!r}: give one conversion, such as %.3f or %d, "
            "with a width and a precision of up to 99"
        )
    return given


def _parameters(given: object) -> Json:
    """JetBrains does not say whether parametersJson is an object or its text, so take both."""
    try:
        parameters = json.loads(given or "{}") if isinstance(given, str) else given
    except (ValueError, RecursionError):
        parameters = None
    if not isinstance(parameters, dict):
        raise Malformed("its parametersJson is not a JSON object")
    return parameters
