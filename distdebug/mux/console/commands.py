"""The debug console: expressions on one rank or on many, and distdebug's own commands."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping, Set

from distdebug.dap.framing import Json
from distdebug.diagnosis.status_text import in_full
from distdebug.model.errors import UsageError
from distdebug.model.leaves import GUARD_MARK
from distdebug.model.process_id import ProcessId
from distdebug.model.python_text import is_python
from distdebug.model.ranks import group_ranks, name_ranks, parse_ranks
from distdebug.mux.console.blocked_frames import BlockedFrames
from distdebug.mux.console.compare import Comparer
from distdebug.mux.console.frame_calls import FrameCalls
from distdebug.mux.console.watches import Row, Watches
from distdebug.mux.stepping.effects import ThreadKey
from distdebug.mux.stepping.rules import SteppingRules
from distdebug.mux.target.ids import StaleId
from distdebug.mux.target.inspection import FrameRef, Inspection
from distdebug.mux.target.link import DEADLINE_SECONDS, NoAnswer, RankLink, Refusal, Reply
from distdebug.mux.target.threads import Threads

MANY_RANKS_DEADLINE_SECONDS = 10.0
HELP = """\
all: EXPR      evaluate on all stopped ranks at once, so that a collective works
1,3: EXPR      evaluate on these ranks
compare EXPR   say which ranks' values differ; of a module, every parameter, buffer and gradient
gather EXPR    show the whole of a DTensor
layout EXPR    draw which rank holds which part
lockstep off   step the focused rank alone
lockstep on    step ranks together again
debug 2        add ranks to the session: 2, 0,3-5 or all
distdebug status   say what every rank is doing, and why the job waits
RANK, LOCAL_RANK and WORLD_SIZE can be used here, in conditions and in logpoints."""

# No text that these patterns match is a Python expression, so they hide no variable.
_ON_RANKS = re.compile(r"\s*(all|\d[\d,\- ]*):(?!=)\s*(.*)", re.DOTALL)
_COMMAND = re.compile(r"\s*(lockstep|debug|help) +(\w[\w,\- ]*?)\s*")
_ON_VALUE = re.compile(r"\s*(compare|gather|layout)\s+(\S.*)", re.DOTALL)
_REFUSED = re.compile(r"^(?:distdebug\.)?Refused: (.*)", re.MULTILINE)
_PYTHON_WORDS = re.compile(r"(and|or|if|in|is|not)\b")


class ConsoleCommands:
    """Owns the `evaluate` request: runs the text as a command, or on the ranks that it names."""

    def __init__(
        self,
        links: Mapping[ProcessId, RankLink],
        inspection: Inspection,
        frame_calls: FrameCalls,
        comparer: Comparer,
        blocked: BlockedFrames,
        watches: Watches,
        threads: Threads,
        stepping: SteppingRules,
        world_size: int,
        add_ranks: Callable[[Set[int]], None],
        status: Callable[[], Awaitable[Json]],
        say: Callable[[str], None],
    ) -> None:
        self._links = links
        self._inspection = inspection
        self._frame_calls = frame_calls
        self._comparer = comparer
        self._blocked = blocked
        self._watches = watches
        self._threads = threads
        self._stepping = stepping
        self._world_size = world_size
        self._add_ranks = add_ranks
        self._status = status
        self._say = say

    async def evaluate(self, arguments: Json) -> Json:
        text, context = arguments["expression"], arguments.get("context")
        if text.split() == ["distdebug", "status"]:
            return self._fitted(_text("\n".join(in_full(await self._status()))), arguments)
        try:
            command = _COMMAND.fullmatch(text)
            if command and context in ("repl", None) and not _PYTHON_WORDS.match(command[2]):
                return _text(self._command(command[1], command[2]))
            if context != "hover" and (prefixed := _ON_RANKS.fullmatch(text)):
                return await self._on_ranks(prefixed[1], prefixed[2], arguments)
        except UsageError as error:
            raise Refusal(str(error)) from None
        on_value = _ON_VALUE.fullmatch(text)
        # `compare - 1` and `layout = 2` are about the script's own variables.
        if (
            on_value
            and context != "hover"
            and (on_value[2][0] in "([" or not is_python(text.strip()))
        ):
            answer = await self._on_value(on_value[1], on_value[2], arguments)
            return self._fitted(answer, arguments)
        try:
            return await self._on_focus(arguments)
        except Refusal as error:
            if context == "repl" and text.strip() in ("compare", "gather", "layout"):
                raise Refusal(f"write an expression after `{text.strip()}`") from error
            raise

    def _fitted(self, answer: Json, arguments: Json) -> Json:
        if arguments.get("context") != "watch":
            return answer
        return self._watches.folded(self._selected(arguments)[0], answer)

    async def _on_focus(self, arguments: Json) -> Json:
        thread, like = self._selected(arguments)
        if self._blocked.wait_of(thread):
            return _text(await self._blocked.evaluate(thread, like, arguments))
        thread, frame = await self._inspection.frame_for(arguments.get("frameId"))
        return await self._evaluate_in(thread, frame, arguments, DEADLINE_SECONDS)

    def _command(self, name: str, argument: str) -> str:
        if name == "debug":
            ranks = parse_ranks(argument, self._world_size)
            if not (new := ranks - self._debugged()):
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

    async def _on_ranks(self, rank_set: str, expression: str, arguments: Json) -> Json:
        ranks = parse_ranks(rank_set, self._world_size)
        if not expression.strip():
            raise Refusal(f"write an expression after `{rank_set}:`")
        arguments = {**arguments, "expression": expression}
        focus, like = self._selected(arguments)
        async with self._frame_calls.together:
            frames = await self._inspection.frames_like(focus, like, ranks)
            guard = self._frame_calls.open_guard({key.rank for key in frames})
            results = await asyncio.gather(
                *(self._answer(key, frame, arguments, guard) for key, frame in frames.items())
            )
        bodies = dict(zip((key.rank for key in frames), results, strict=True))
        answers = {rank: str(body["result"]) or "None" for rank, body in bodies.items()}
        for rank in {key.rank for key in self._stepping.stops} & ranks - answers.keys():
            answers[rank] = "stopped, but shows no frame of your code"
        # A rank that is not debugged runs an expression only if the user has chosen it.
        others = (ranks - answers.keys()) & {*self._debugged(), focus.rank}
        waiting = filter(self._blocked.wait_of, map(ThreadKey.main, others))
        waits = {key.rank: self._blocked.note_on(key, like) for key in waiting}
        texts = await asyncio.gather(*(self._read(rank, like, arguments) for rank in waits))
        answers.update({r: f"{text}  ({waits[r]})" for r, text in zip(waits, texts, strict=True)})
        for rank in ranks - answers.keys():
            answers[rank] = f"not stopped ({self._threads.state(rank) or 'running'})"
        groups = group_ranks(dict(sorted(answers.items())))
        lines = [f"{name_ranks(group)}: {answer}" for answer, group in groups.items()]
        if any("..." in answer and len(group) > 1 for answer, group in groups.items()):
            lines.append("(shortened values that read the same may still differ)")
        if arguments.get("context") != "watch":
            return _text("\n".join(lines))
        rows = [
            Row(f"rank {rank}", answer, bodies.get(rank, {}).get("variablesReference", 0))
            for rank, answer in sorted(answers.items())
        ]
        return self._watches.with_children(focus, "\n".join(lines), rows)

    async def _on_value(self, command: str, expression: str, arguments: Json) -> Json:
        if command == "layout":
            call = f"__import__('distdebug').layout(({expression.strip()}\n))"
            return await self._on_focus({**arguments, "expression": call, "context": "watch"})
        await self._inspection.frame_for(arguments.get("frameId"))  # raises if not stopped
        focus, like = self._selected(arguments)
        frames = await self._inspection.frames_like(focus, like)
        if command == "gather":
            return await self._comparer.gather(frames, focus, expression)
        return _text(await self._comparer.compare(frames, expression))

    def _debugged(self) -> set[int]:
        return {link.rank for link in self._links.values()}

    def _selected(self, arguments: Json) -> tuple[ThreadKey, FrameRef | None]:
        if arguments.get("frameId") is None:
            return self._stepping.focus, None
        return self._inspection.frame(arguments["frameId"])

    async def _read(self, rank: int, like: FrameRef | None, arguments: Json) -> str:
        try:
            return await self._blocked.evaluate(ThreadKey.main(rank), like, arguments)
        except Refusal as error:
            return str(error)

    async def _answer(self, thread: ThreadKey, frame: int, arguments: Json, guard: int) -> Json:
        try:
            return await self._evaluate_in(
                thread, frame, arguments, MANY_RANKS_DEADLINE_SECONDS, guard
            )
        except NoAnswer:
            return _text(f"no answer in {MANY_RANKS_DEADLINE_SECONDS:g} s")
        except Refusal as error:
            return _text(str(error).strip().splitlines()[-1])  # a traceback ends in the error
        except StaleId:
            return _text("no longer stopped")

    async def _evaluate_in(
        self,
        thread: ThreadKey,
        frame: int,
        arguments: Json,
        deadline: float,
        guard: int | None = None,
    ) -> Json:
        def leave_guard(_: object = None) -> None:
            if guard is not None:
                self._frame_calls.leave_guard(guard, thread.rank)

        link = self._links.get(thread.process)
        if link is None:
            leave_guard()
            raise StaleId
        expression, stop = arguments["expression"], self._stepping.stops.get(thread)
        bound = self._inspection.bind(thread, expression)
        if guard is not None:
            bound += f"{GUARD_MARK}{guard}"
        reply = link.request("evaluate", {**arguments, "expression": bound, "frameId": frame})
        reply.add_done_callback(leave_guard)

        def report_late(late: Reply) -> None:
            answer = (late.result().get("body") or {}).get("result") or late.result().get("message")
            self._say(f"rank {thread.rank} has now answered `{expression}`: {answer}")

        try:
            body = await link.result(reply, deadline)
        except NoAnswer:
            reply.add_done_callback(report_late)
            raise
        except Refusal as error:
            raise _without_traceback(error) from None
        if self._stepping.stops.get(thread) is not stop:
            body["variablesReference"] = 0
        return self._inspection.translate(thread, body)


def _without_traceback(error: Refusal) -> Refusal:
    """Keep only the reason for a refused collective: torch's frames are of no use to the user."""
    found = _REFUSED.search(str(error))
    return Refusal(found[1]) if found else error


def _text(result: str) -> Json:
    return {"result": result, "variablesReference": 0}
