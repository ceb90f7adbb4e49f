"""The debug console: runs the commands of model/commands.py, and passes on all other text."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Set
from typing import Protocol

from distdebug.dap.framing import Json
from distdebug.diagnosis import history_text
from distdebug.diagnosis.status_text import in_full
from distdebug.model import commands, meshes, user_code
from distdebug.model.errors import UsageError
from distdebug.model.python_text import is_python
from distdebug.model.ranks import as_count, format_ranks, name_ranks, parse_ranks
from distdebug.mux.console import arguments as command_arguments
from distdebug.mux.console.compare import Comparer
from distdebug.mux.console.expressions import Expressions, as_answer
from distdebug.mux.console.module_breakpoints import ConsoleBreakpoints, Places
from distdebug.mux.console.watches import Watches
from distdebug.mux.stepping.rules import SteppingRules
from distdebug.mux.target.inspection import Inspection
from distdebug.mux.target.link import Refusal

_FOR_WATCHES = ("compare", "gather", "layout")  # these change nothing, so a watch can repeat them
_IS_IMPORTABLE = (
    "{0!r} in __import__('sys').modules or "
    "__import__('importlib.util').util.find_spec({0!r}) is not None"
)


class Controlled(Protocol):
    """What the console's commands need from the session."""

    addressed: frozenset[int] | None  # the ranks that run the console's Python; None for the focus
    console_breakpoints: ConsoleBreakpoints

    async def debug_package(self, name: str) -> None: ...

    async def change_settings(self, arguments: Json) -> Json: ...


class ConsoleCommands:
    """Owns the `evaluate` request: runs the text as a command, or else as Python."""

    def __init__(
        self,
        session: Controlled,
        inspection: Inspection,
        expressions: Expressions,
        comparer: Comparer,
        places: Places,
        watches: Watches,
        stepping: SteppingRules,
        world_size: int,
        add_ranks: Callable[[Set[int]], None],
        status: Callable[..., Awaitable[Json]],
        restart_at_origin: Callable[[], None],
    ) -> None:
        self._session = session
        self._inspection = inspection
        self._expressions = expressions
        self._comparer = comparer
        self._places = places
        self._watches = watches
        self._stepping = stepping
        self._world_size = world_size
        self._add_ranks = add_ranks
        self._status = status
        self._restart_at_origin = restart_at_origin

    async def evaluate(self, request: Json) -> Json:
        try:
            return await self._evaluate(request["expression"], request.get("context"), request)
        except UsageError as error:
            raise Refusal(str(error)) from None

    async def _evaluate(self, text: str, context: str | None, request: Json) -> Json:
        is_typed = context in ("repl", None)
        if text.split() == ["distdebug", "status"]:
            return self._fitted(as_answer("\n".join(in_full(await self._status()))), request)
        if context != "hover" and (prefixed := commands.ON_RANKS.fullmatch(text)):
            if not prefixed[2].strip():
                raise Refusal(f"write an expression after `{prefixed[1]}:`")
            ranks = await self._select(prefixed[1])
            return await self._expressions.on_ranks(ranks, {**request, "expression": prefixed[2]})
        command, argument = commands.parse_in_console(text)
        if command and (is_typed or (context != "hover" and command.console in _FOR_WATCHES)):
            if not argument and text.strip() != "break":
                try:  # a variable of the script's comes before a command
                    return await self._expressions.on_focus(request)
                except Refusal:
                    if not is_typed:
                        raise
            answer = await getattr(self, f"_{command.console}")(argument, request)
            return self._fitted(as_answer(answer) if isinstance(answer, str) else answer, request)
        if is_typed and self._session.addressed is not None:
            return await self._expressions.on_ranks(self._session.addressed, request)
        return await self._expressions.on_focus(request)

    def _fitted(self, answer: Json, request: Json) -> Json:
        if request.get("context") != "watch":
            return answer
        return self._watches.folded(self._inspection.selected(request)[0], answer)

    async def _select(self, text: str) -> frozenset[int]:
        if "=" not in text:
            return parse_ranks(text, self._world_size)
        return meshes.select(text, {r["rank"]: r["mesh"] for r in (await self._status())["ranks"]})

    # The commands. Each takes its argument and the `evaluate` request.

    async def _help(self, argument: str, request: Json) -> str:
        return commands.help_in_console()

    async def _history(self, argument: str, request: Json) -> str:
        count = as_count(argument) if argument else history_text.DEFAULT_CALLS
        if not count or count > history_text.MAX_CALLS:
            raise Refusal(
                f"write `history`, or `history N` for 1 to {history_text.MAX_CALLS} calls"
            )
        return "\n".join(history_text.lines(await self._status(count)))

    async def _restart(self, argument: str, request: Json) -> str:
        if argument != "origin":
            raise Refusal("write `restart origin`; for a plain rerun, use the editor's Restart")
        self._restart_at_origin()
        return "rerunning the job, to stop where the value is made"

    async def _debug(self, argument: str, request: Json) -> str:
        ranks = await self._select(argument)
        if not (new := ranks - self._expressions.debugged):
            return f"{name_ranks(ranks, 'is', 'are')} already in the session"
        self._add_ranks(new)
        return f"adding {name_ranks(new)} to the session"

    async def _ranks(self, argument: str, request: Json) -> str:
        if argument:
            self._session.addressed = None if argument == "focus" else await self._select(argument)
        if (ranks := self._session.addressed) is None:
            return "the console's Python runs on the focused rank"
        return (
            f"the console's Python runs on {name_ranks(ranks)}, as after `{format_ranks(ranks)}:`; "
            "`ranks focus` ends that"
        )

    async def _lockstep(self, argument: str, request: Json) -> str:
        if argument not in ("on", "off"):
            raise Refusal("write `lockstep on` or `lockstep off`")
        self._stepping.set_lockstep(argument == "on")
        if argument == "on":
            return "a step moves every rank that is stopped on the focused rank's line"
        return "a step moves the focused rank alone; `lockstep on` returns to lock-step"

    async def _libraries(self, argument: str, request: Json) -> str:
        if not argument:
            raise Refusal(
                "write `libraries on`, `libraries off`, or `libraries` and a package's name"
            )
        if argument in ("on", "off"):
            more: Json = {"distdebugPackages": []} if argument == "off" else {}
            await self._session.change_settings({"justMyCode": argument == "off", **more})
            return f"steps and breakpoints {'reach' if argument == 'on' else 'skip'} installed code"
        top = user_code.package_name(argument).partition(".")[0]
        question = {**request, "expression": _IS_IMPORTABLE.format(top), "context": "watch"}
        if (await self._expressions.on_focus(question))["result"] != "True":
            raise Refusal(f"the ranks' Python has no package {top}; give the name that you import")
        await self._session.debug_package(argument)
        return f"{argument} now counts as your code"

    async def _break(self, argument: str, request: Json) -> str:
        if not argument:
            return self._session.console_breakpoints.listing()
        commas = (found.start() for found in re.finditer(",", argument))
        end = next((n for n in commas if is_python(argument[:n], "eval")), None)
        place, condition = (
            argument.partition(",")[::2] if end is None else (argument[:end], argument[end + 1 :])
        )
        found = await self._places.find({**request, "expression": place})
        return await self._session.console_breakpoints.add(found, condition.strip())

    async def _clear(self, argument: str, request: Json) -> str:
        return await self._session.console_breakpoints.clear(argument)

    async def _shard(self, argument: str, request: Json) -> str:
        shards = self._comparer.shards
        if not argument:
            return shards.listing()
        given = None if argument == "clear" else command_arguments.read_shard(argument)
        frames = (await self._inspection.stopped_frames(request))[1]
        async with self._comparer.calls_in(frames) as calls:
            return await (shards.declare(calls, given) if given else shards.clear(calls))

    async def _layout(self, argument: str, request: Json) -> Json:
        call = f"__import__('distdebug').layout(({_required(argument, 'layout')}\n))"
        if self._comparer.shards and self._inspection.selected(request)[0] in self._stepping.stops:
            frames = (await self._inspection.stopped_frames(request))[1]
            async with self._comparer.calls_in(frames):
                pass  # this has applied the declarations
        return await self._expressions.on_focus({**request, "expression": call, "context": "watch"})

    async def _compare(self, argument: str, request: Json) -> str:
        given = command_arguments.read(_required(argument, "compare"))
        if given.is_cut:
            raise Refusal("write `compare EXPR [over GROUP]`; `shard` says how parameters are cut")
        frames = (await self._inspection.stopped_frames(request))[1]
        return await self._comparer.compare(frames, given.subject, given.over)

    async def _gather(self, argument: str, request: Json) -> Json:
        given = command_arguments.read(_required(argument, "gather"))
        if given.over and not given.is_cut:
            raise Refusal("with `over`, say how the parts go together: `dim=D`, or `sum`")
        focus, frames = await self._inspection.stopped_frames(request)
        return await self._comparer.gather(frames, focus, given)


def _required(argument: str, command: str) -> str:
    if not argument:
        raise Refusal(f"write an expression after `{command}`")
    return argument
