"""The debug console: expressions on one rank or on many, and distdebug's own commands."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable, Mapping, Set

from distdebug.dap.framing import Json
from distdebug.model.errors import UsageError
from distdebug.model.ranks import name_ranks, parse_ranks
from distdebug.mux.effects import ThreadKey
from distdebug.mux.ids import StaleId
from distdebug.mux.inspection import FrameRef, Inspection
from distdebug.mux.link import DEADLINE_SECONDS, NoAnswer, RankLink, Refusal, Reply
from distdebug.mux.stepping import Stepping
from distdebug.mux.threads import Threads

MANY_RANKS_DEADLINE_SECONDS = 10.0
HELP = """\
all: EXPR      evaluate on all stopped ranks at once, so that a collective works
1,3: EXPR      evaluate on these ranks
lockstep off   step the focused rank alone
lockstep on    step ranks together again
debug 2        add ranks to the session: 2, 0,3-5 or all
RANK, LOCAL_RANK and WORLD_SIZE can be used here, in conditions and in logpoints."""

# None of these is a Python expression, so no variable is hidden by them.
_ON_RANKS = re.compile(r"\s*(all|\d[\d,\- ]*):(?!=)\s*(.*)", re.DOTALL)
_COMMAND = re.compile(r"\s*(lockstep|debug|help) +(\w[\w,\- ]*?)\s*")
_PYTHON_WORDS = re.compile(r"(and|or|if|in|is|not)\b")


class Console:
    def __init__(
        self,
        links: Mapping[int, RankLink],
        inspection: Inspection,
        threads: Threads,
        stepping: Stepping,
        world_size: int,
        add_ranks: Callable[[Set[int]], None],
        say: Callable[[str], None],
    ) -> None:
        self._links = links
        self._inspection = inspection
        self._threads = threads
        self._stepping = stepping
        self._world_size = world_size
        self._add_ranks = add_ranks
        self._say = say

    async def evaluate(self, arguments: Json) -> Json:
        text, context = arguments["expression"], arguments.get("context")
        try:
            command = _COMMAND.fullmatch(text)
            if command and context in ("repl", None) and not _PYTHON_WORDS.match(command[2]):
                return _text(self._command(command[1], command[2]))
            if context != "hover" and (prefixed := _ON_RANKS.fullmatch(text)):
                return _text(await self._on_ranks(prefixed[1], prefixed[2], arguments))
        except UsageError as error:
            raise Refusal(str(error)) from None
        thread, frame = await self._inspection.frame_for(arguments.get("frameId"))
        stop = self._stepping.stops.get(thread)
        body = await self._evaluate_in(thread, frame, arguments, DEADLINE_SECONDS)
        if self._stepping.stops.get(thread) is not stop:
            body["variablesReference"] = 0
        return self._inspection.translate(thread, body)

    def _command(self, name: str, argument: str) -> str:
        if name == "debug":
            ranks = parse_ranks(argument, self._world_size)
            if not (new := ranks - self._links.keys()):
                return f"{name_ranks(ranks, 'is', 'are')} already in the session"
            self._add_ranks(new)
            return f"adding {name_ranks(new)} to the session"
        if name == "help":
            return HELP
        if argument not in ("on", "off"):
            raise Refusal("write `lockstep on` or `lockstep off`")
        self._stepping.set_lockstep(argument == "on")
        if argument == "on":
            return "a step moves every rank that is stopped on the focused rank's line"
        return "a step moves the focused rank alone; `lockstep on` returns to lock-step"

    async def _on_ranks(self, rank_set: str, expression: str, arguments: Json) -> str:
        ranks = parse_ranks(rank_set, self._world_size)
        if not expression.strip():
            raise Refusal(f"write an expression after `{rank_set}:`")
        focus, frame = self._stepping.focus, None
        if arguments.get("frameId") is not None:
            focus, frame = self._inspection.frame(arguments["frameId"])
        threads: dict[int, ThreadKey] = {}
        for key in sorted(self._stepping.stops, key=lambda key: key != focus):
            if key.rank in ranks:
                threads.setdefault(key.rank, key)
        arguments = {**arguments, "expression": expression}
        results = await asyncio.gather(
            *(self._answer(key, frame, arguments) for key in threads.values())
        )
        answers = dict(zip(threads, results, strict=True))
        for rank in ranks - threads.keys():
            answers[rank] = f"not stopped ({self._threads.state(rank) or 'running'})"
        groups: dict[str, list[int]] = {}
        for rank in sorted(answers):
            groups.setdefault(answers[rank], []).append(rank)
        lines = [f"{name_ranks(group)}: {answer}" for answer, group in groups.items()]
        if any("..." in answer and len(group) > 1 for answer, group in groups.items()):
            lines.append("(shortened values that read the same may still differ)")
        return "\n".join(lines)

    async def _answer(self, thread: ThreadKey, like: FrameRef | None, arguments: Json) -> str:
        try:
            stack = await asyncio.wait_for(
                self._inspection.own_stack(thread), MANY_RANKS_DEADLINE_SECONDS
            )
            frame = _matching_frame(stack, like)
            body = await self._evaluate_in(
                thread, frame["id"], arguments, MANY_RANKS_DEADLINE_SECONDS
            )
        except (NoAnswer, asyncio.TimeoutError):
            return f"no answer in {MANY_RANKS_DEADLINE_SECONDS:g} s"
        except Refusal as error:
            return str(error).strip().splitlines()[-1]  # of a traceback, the error itself
        except StaleId:
            return "no longer stopped"
        return str(body["result"]) or "None"

    async def _evaluate_in(
        self, thread: ThreadKey, frame: int, arguments: Json, deadline: float
    ) -> Json:
        link = self._links.get(thread.rank)
        if link is None:
            raise StaleId
        expression = arguments["expression"]
        bound = self._inspection.bind(thread, expression)
        reply = link.request("evaluate", {**arguments, "expression": bound, "frameId": frame})

        def tell_late(late: Reply) -> None:
            answer = (late.result().get("body") or {}).get("result") or late.result().get("message")
            self._say(f"rank {thread.rank} has now answered `{expression}`: {answer}")

        try:
            return await link.result(reply, deadline)
        except NoAnswer:
            reply.add_done_callback(tell_late)
            raise


def _matching_frame(stack: list[Json], like: FrameRef | None) -> Json:
    """The frame of the function that the user has selected on the focused rank, else the top."""
    if like is None:
        return stack[0]
    same = [
        (abs(depth - like.depth), depth)
        for depth, frame in enumerate(stack)
        if (frame["name"], frame.get("source", {}).get("path")) == (like.function, like.path)
    ]
    return stack[min(same)[1] if same else 0]


def _text(result: str) -> Json:
    return {"result": result, "variablesReference": 0}
