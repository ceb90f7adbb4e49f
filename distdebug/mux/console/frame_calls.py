"""Calls methods on stopped threads, and guards collectives in expressions that ranks run together.

debugpy only starts a frame call. Methods and results go over the probe channel, since debugpy keeps
every expression and result until the thread moves on.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Set
from typing import Any

from distdebug.dap.framing import Json
from distdebug.model.leaves import FRAME_CALL_MARK
from distdebug.model.messages.answers import FrameOrder
from distdebug.model.messages.from_rank import FrameCallTurn, GuardedCollective
from distdebug.model.process_id import ProcessId
from distdebug.model.ranks import group_ranks, name_ranks
from distdebug.model.wire import Message, Reply
from distdebug.mux.console.collective_guard import CollectiveGuard
from distdebug.mux.stepping.effects import ThreadKey
from distdebug.mux.stepping.rules import SteppingRules
from distdebug.mux.target.ids import StaleId
from distdebug.mux.target.link import DEADLINE_SECONDS, NoAnswer, RankLink, Refusal

_numbers = itertools.count()  # shared by all sessions, since ranks outlive a session


class FrameCall:
    """Owns one exchange with a stopped thread, which runs rank/evaluate/frame_calls.py."""

    def __init__(
        self, number: int, thread: ThreadKey, frame: int, link: RankLink, stepping: SteppingRules
    ) -> None:
        self.thread = thread
        self._stepping = stepping
        self._stop = stepping.stops.get(thread)
        self._turn: asyncio.Future[tuple[Json, Reply]] = asyncio.Future()
        arguments = {"expression": f"None{FRAME_CALL_MARK}{number}", "context": "watch"}
        self.ending = link.request("evaluate", {**arguments, "frameId": frame})

    def handle_turn(self, answer: Json, reply: Reply) -> None:
        self._turn.set_result((answer, reply))

    async def ask(self, method: str, deadline: float = DEADLINE_SECONDS, **fields: Any) -> Json:
        _, reply = await self._next_turn(DEADLINE_SECONDS)
        if self._stepping.stops.get(self.thread) is not self._stop:
            raise StaleId  # the user has stepped; the thread can move once this call is closed
        self._turn = asyncio.Future()
        reply(FrameOrder(method, fields))
        answer, _ = await self._next_turn(deadline)
        if "error" in answer:
            raise Refusal(answer["error"])
        return answer

    def close(self) -> None:
        if self._turn.done():
            self._turn.result()[1]()

    async def _next_turn(self, deadline: float) -> tuple[Json, Reply]:
        either: list[asyncio.Future[Any]] = [self._turn, self.ending]
        await asyncio.wait(either, timeout=deadline, return_when=asyncio.FIRST_COMPLETED)
        if self._turn.done():
            return self._turn.result()
        if self.ending.done():
            raise Refusal(str(self.ending.result().get("message") or "it is no longer stopped"))
        raise NoAnswer(f"no answer in {deadline:g} s")


Calls = dict[int, FrameCall]  # by rank


class FrameCalls:
    """Owns one run's open frame calls and collective guards, and routes ranks' questions."""

    def __init__(self, links: Mapping[ProcessId, RankLink], stepping: SteppingRules) -> None:
        self._links = links
        self._stepping = stepping
        self._frame_calls: dict[int, FrameCall] = {}
        self._guards: dict[int, CollectiveGuard] = {}
        # A thread serves one request at a time, so two requests that each need all ranks would
        # deadlock without this lock.
        self.together = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def running(self, frames: Mapping[ThreadKey, int]) -> AsyncIterator[Calls]:
        """Take the lock `together`, start a call in each frame, and yield the calls by rank."""
        started = {}
        async with self.together:
            try:
                for thread, frame in frames.items():
                    if (link := self._links.get(thread.process)) and thread in self._stepping.stops:
                        number = next(_numbers)
                        started[number] = FrameCall(number, thread, frame, link, self._stepping)
                self._frame_calls.update(started)
                yield {call.thread.rank: call for call in started.values()}
            finally:
                for number, call in started.items():
                    self._frame_calls.pop(number, None)
                    call.close()

    def open_guard(self, ranks: Set[int]) -> int:
        """Return a new guard's number. Call `leave_guard` for each rank when it is done."""
        number = next(_numbers)
        if ranks:
            self._guards[number] = CollectiveGuard(
                ranks, {key.rank for key in self._stepping.stops}
            )
        return number

    def leave_guard(self, number: int, rank: int) -> None:
        if guard := self._guards.get(number):
            guard.leave(rank)
            if guard.is_over:
                del self._guards[number]

    def handle_question(self, rank: int, message: Message, reply: Reply) -> None:
        if isinstance(message, FrameCallTurn) and message.number in self._frame_calls:
            self._frame_calls[message.number].handle_turn(message.result, reply)
        elif isinstance(message, GuardedCollective) and (guard := self._guards.get(message.guard)):
            guard.propose(rank, message.call, message.is_quiet, message.issued, reply)
        else:
            reply()

    def close(self) -> None:
        while self._guards:
            self._guards.popitem()[1].cancel()


async def ask_all(
    calls: Calls, ask: Callable[[FrameCall], Awaitable[Json]]
) -> tuple[dict[int, Json], dict[int, str]]:
    answers: dict[int, Json] = {}
    failures: dict[int, str] = {}
    outcomes = await asyncio.gather(*map(ask, calls.values()), return_exceptions=True)
    for rank, outcome in zip(calls, outcomes, strict=True):
        if isinstance(outcome, Refusal):
            failures[rank] = str(outcome)
        elif isinstance(outcome, BaseException):
            raise outcome
        else:
            answers[rank] = outcome
    return answers, failures


def name_failures(failures: Mapping[int, str]) -> str:
    groups = group_ranks(failures)
    return "\n".join(f"{name_ranks(ranks)}: {failure}" for failure, ranks in groups.items())
