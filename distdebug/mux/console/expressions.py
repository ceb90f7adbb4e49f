"""Runs the user's Python on the focused rank, or on several ranks at once."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable, Mapping, Set

from distdebug.dap.framing import Json
from distdebug.model.leaves import GUARD_MARK
from distdebug.model.process_id import ProcessId
from distdebug.model.ranks import group_ranks, name_ranks
from distdebug.mux.console.blocked_frames import BlockedFrames
from distdebug.mux.console.frame_calls import FrameCalls
from distdebug.mux.console.watches import Row, Watches
from distdebug.mux.stepping.effects import ThreadKey
from distdebug.mux.stepping.rules import SteppingRules
from distdebug.mux.target import rank_names
from distdebug.mux.target.ids import StaleId
from distdebug.mux.target.inspection import FrameRef, Inspection
from distdebug.mux.target.link import DEADLINE_SECONDS, NoAnswer, RankLink, Refusal, Reply
from distdebug.mux.target.threads import Threads

MANY_RANKS_DEADLINE_SECONDS = 10.0
_REFUSED = re.compile(r"^(?:distdebug\.)?Refused: (.*)", re.MULTILINE)
_UNDEFINED = re.compile(r"NameError: name '(\w+)' is not defined.*")
_INTERRUPT = (
    "__import__('importlib').import_module('distdebug.rank.evaluate.interrupts').interrupt()"
)


class Expressions:
    """Owns the evaluation of Python text, and words the answers of many ranks as one."""

    def __init__(
        self,
        links: Mapping[ProcessId, RankLink],
        inspection: Inspection,
        frame_calls: FrameCalls,
        blocked: BlockedFrames,
        watches: Watches,
        threads: Threads,
        stepping: SteppingRules,
        say: Callable[[str], None],
    ) -> None:
        self._links = links
        self._inspection = inspection
        self._frame_calls = frame_calls
        self._blocked = blocked
        self._watches = watches
        self._threads = threads
        self._stepping = stepping
        self._say = say

    @property
    def debugged(self) -> set[int]:
        return {link.rank for link in self._links.values()}

    async def interrupt(self, arguments: Json) -> Json:
        """Answer `distdebugInterrupt`: end the statements that stopped threads are running."""
        for link in self._links.values():
            link.request("evaluate", {"expression": _INTERRUPT})
        return {}

    async def on_focus(self, arguments: Json) -> Json:
        thread, like = self._inspection.selected(arguments)
        if self._blocked.wait_of(thread):
            return as_answer(await self._blocked.evaluate(thread, like, arguments))
        thread, frame = await self._inspection.frame_for(arguments.get("frameId"))
        return await self._evaluate_in(thread, frame, arguments, DEADLINE_SECONDS)

    async def on_ranks(self, ranks: Set[int], arguments: Json) -> Json:
        focus, like = self._inspection.selected(arguments)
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
        others = (ranks - answers.keys()) & {*self.debugged, focus.rank}
        waiting = filter(self._blocked.wait_of, map(ThreadKey.main, others))
        waits = {key.rank: self._blocked.note_on(key, like) for key in waiting}
        texts = await asyncio.gather(*(self._read(rank, like, arguments) for rank in waits))
        answers.update({r: f"{text}  ({waits[r]})" for r, text in zip(waits, texts, strict=True)})
        for rank in ranks - answers.keys():
            answers[rank] = f"not stopped ({self._threads.state(rank) or 'running'})"
        lacking = await self._lacking(answers, frames, focus, like, waits.keys())
        groups = group_ranks({r: text for r, text in sorted(answers.items()) if r not in lacking})
        lines = [f"{name_ranks(group)}: {answer}" for answer, group in groups.items()]
        if any("..." in answer and len(group) > 1 for answer, group in groups.items()):
            lines.append("(shortened values that read the same may still differ)")
        lines += [
            f"({name_ranks(r, 'has', 'have')} {why})" for why, r in group_ranks(lacking).items()
        ]
        if arguments.get("context") != "watch":
            return as_answer("\n".join(lines))
        rows = [
            Row(f"rank {rank}", answer, bodies.get(rank, {}).get("variablesReference", 0))
            for rank, answer in sorted(answers.items())
        ]
        return self._watches.with_children(focus, "\n".join(lines), rows)

    async def _lacking(
        self,
        answers: Mapping[int, str],
        frames: Mapping[ThreadKey, int],
        focus: ThreadKey,
        like: FrameRef | None,
        waiting: Set[int],
    ) -> dict[int, str]:
        """The ranks whose NameError is to be expected, each with what it lacks and why."""
        names = {
            r: found[1] for r, text in answers.items() if (found := _UNDEFINED.fullmatch(text))
        }
        if not names or len(names) == len(answers) or like is None:
            return {}
        stopped = {key.rank for key in frames}
        inside = {k.rank for k in await self._inspection.frames_like(focus, like, stopped, True)}
        inside |= {r for r in waiting if self._blocked.is_in(ThreadKey.main(r), like)}
        return {
            rank: f"no {name}, which is on the rank that gathered it"
            if name in rank_names.GATHERED and self._inspection.has_gathered
            else f"no {name}, being in another function"
            for rank, name in names.items()
            if rank not in inside or (name in rank_names.GATHERED and self._inspection.has_gathered)
        }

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
            return as_answer(f"no answer in {MANY_RANKS_DEADLINE_SECONDS:g} s")
        except Refusal as error:
            return as_answer(str(error).strip().splitlines()[-1])  # a traceback ends in the error
        except StaleId:
            return as_answer("no longer stopped")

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


def as_answer(result: str) -> Json:
    return {"result": result, "variablesReference": 0}
