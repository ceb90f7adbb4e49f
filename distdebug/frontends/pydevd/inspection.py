"""Answers PyCharm's commands on a stopped frame: variables, watches, the console and arrays."""

from __future__ import annotations

import codeop
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Callable

from distdebug.dap.client import Client, CommandError
from distdebug.dap.framing import Json
from distdebug.frontends.pydevd import commands, replies
from distdebug.frontends.pydevd.names import Names, Path
from distdebug.frontends.pydevd.replies import Event
from distdebug.model.wire import ACROSS_RANKS

# PyCharm believes that it keeps results in variables of this name, which no rank ever has.
_TEMPORARY = r"__py_debug_temp_var_-?\d+"
_FORGET_TEMPORARIES = re.compile(rf"(\s*try:\s*del {_TEMPORARY}\s*except:\s*pass)+\s*")


class Inspection:
    """Owns the names of the variables that PyCharm has been shown, until their thread runs."""

    def __init__(self, session: Client, send: Callable[[list[Event]], None]) -> None:
        self._session = session
        self._send = send
        self.running = 0  # how many statements run now; debugpy reports what only these print
        self._names: defaultdict[str, defaultdict[int, Names]] = defaultdict(
            lambda: defaultdict(Names)
        )

    def forget(self, thread: str) -> None:
        self._names.pop(thread, None)

    async def variables(self, command: commands.GetVariables) -> str:
        if command.skips:
            return replies.document([])
        names = self._names[command.thread][command.frame]
        listed = await self._children(names, command.frame, command.names)
        return replies.document(replies.variable(name, found) for name, found in listed)

    async def evaluate(self, command: commands.Evaluate) -> str:
        if _FORGET_TEMPORARIES.fullmatch(command.text):
            return replies.document([replies.variable("", {"type": "NoneType", "value": "None"})])
        names = self._names[command.thread][command.frame]
        context = "watch" if command.is_shortened else "clipboard"
        context = "repl" if command.may_be_statement else context
        try:
            # To copy or view a whole value, PyCharm evaluates its own expression for that row.
            row = names.spelled(command.text)
            if row is not None and row.expression is None:
                return replies.document([replies.variable(command.text, row.found)])
            text = row.expression if row and row.expression else command.text
            found = await self._run(command.frame, text, context)
        except CommandError as error:
            return replies.document([replies.failed_variable(command.text, str(error))])
        if row is None:
            names.add_result(command.text, text, found)
        if command.temporary:
            names.add_result(command.temporary, text, found)
        return replies.document([replies.variable(command.text, found)])

    async def set_value(self, command: commands.SetValue) -> str:
        names = self._names[command.thread][command.frame]
        row = names.spelled(command.target)
        if re.fullmatch(_TEMPORARY, command.target):
            found = await self._run(command.frame, command.text, "watch")
            names.add_result(command.target, command.text, found)
        elif row is not None and row.expression is None:
            found = await self._session.call(
                "setVariable",
                variablesReference=row.parent,
                name=row.found["name"],
                value=command.text,
            )
        else:
            target = names.to_python(command.target)
            await self._run(command.frame, f"{target} = ({command.text}\n)", "repl")
            found = await self._run(command.frame, target, "watch")
        return replies.document([replies.variable(command.target, found)])

    async def console(self, command: commands.ConsoleInput) -> str:
        if needs_more_lines(command.text):
            return replies.console_answer(needs_more=True)
        try:
            result = (await self._run(command.frame, command.text, "repl"))["result"]
        except CommandError as error:
            self._send([replies.console(f"{error}\n", is_error=True)])
            return replies.console_answer(needs_more=False, has_failed=True)
        if result:
            self._send([replies.console(f"{result}\n")])
        return replies.console_answer(needs_more=False)

    async def complete(self, command: commands.Complete) -> str:
        found = await self._session.call(
            "completions", frameId=command.frame, text=command.text, column=len(command.text) + 1
        )
        return replies.completions(found["targets"])

    async def describe(self, command: commands.Describe) -> str:
        try:
            found = await self._run(command.frame, f"({command.text}).__doc__ or ''", "hover")
        except CommandError:
            found = {}
        return replies.document([replies.variable("", found)])

    async def get_array(self, command: commands.GetArray) -> str:
        found = await self._session.call(
            "getArray",
            frameId=command.frame,
            variableName=self._names[command.thread][command.frame].to_python(command.target),
            rowOffset=command.row_offset,
            colOffset=command.column_offset,
            rows=command.rows,
            cols=command.columns,
            format=command.format,
        )
        return str(found["result"])

    async def get_table(self, command: commands.GetTable) -> str:
        window = {"start": command.start, "end": command.end, "format": command.format}
        found = await self._session.call(
            "getTable",
            frameId=command.frame,
            command=self._names[command.thread][command.frame].to_python(command.target),
            commandType=command.kind,
            parametersJson=None if command.start is None else json.dumps(window),
        )
        return str(found["result"])

    async def _run(self, frame: int, text: str, context: str) -> Json:
        self.running += context == "repl"
        try:
            return await self._session.call(
                "evaluate", expression=text, frameId=frame, context=context
            )
        finally:
            self.running -= context == "repl"

    async def _children(self, names: Names, frame: int, path: Path) -> list[tuple[str, Json]]:
        added: list[Json] = []
        if not path:
            scopes = (await self._session.call("scopes", frameId=frame))["scopes"]
            reference = scopes[0]["variablesReference"] if scopes else 0
            added = [scope for scope in scopes if scope["name"] == ACROSS_RANKS]
        else:
            for depth in range(len(path)):  # PyCharm may remember rows from before a step
                if names.at(path[: depth + 1]) is None:
                    await self._list_once(names, frame, path[:depth], path[depth])
            parent = names.at(path)
            reference = parent.found.get("variablesReference", 0) if parent else 0
        if not reference:
            return []
        found = (await self._session.call("variables", variablesReference=reference))["variables"]
        return [(names.add_child(path, reference, each), each) for each in (*added, *found)]

    async def _list_once(self, names: Names, frame: int, path: Path, name: str) -> None:
        if name not in dict(await self._children(names, frame, path)):
            raise CommandError(f"there is no variable {name!r} there now")


def needs_more_lines(text: str) -> bool:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the rank warns of what it runs
        try:
            return codeop.compile_command(text) is None
        except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError):
            return False  # it may be one of distdebug's commands; if not, the rank reports it
