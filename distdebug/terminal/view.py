"""Tracks the prompt's selection: the focused thread and frame, and the addressed ranks."""

from __future__ import annotations

import re

from distdebug.dap.client import Client, CommandError
from distdebug.dap.framing import Json
from distdebug.model.commands import ON_RANKS
from distdebug.model.process_id import ProcessId, Role
from distdebug.model.ranks import format_ranks, name_ranks


class View:
    """What the prompt knows of the job's threads and stops, and which the user has selected."""

    def __init__(self, connection: Client) -> None:
        self.connection = connection
        self.stops: dict[int, Json] = {}  # by thread: its `stopped` event
        self.thread = 0  # the focused thread
        self.depth = 0  # the selected frame, where 0 is the innermost
        self.addressed: frozenset[int] = frozenset()  # the ranks that evaluate expressions
        self.main_threads: dict[int, int] = {}  # by rank
        self.names: dict[int, str] = {}
        self.listed_to: int | None = None  # the last line that `l` has listed
        self.is_restarting = False
        self._is_stale = self._addresses_all = False

    @property
    def world_size(self) -> int:
        return len(self.main_threads)

    @property
    def prompt(self) -> str:
        return f"({self.process_of(self.thread).label} | {name_ranks(self.addressed)}) "

    async def read_threads(self) -> None:
        threads = (await self.connection.call("threads"))["threads"]
        self.names.update({thread["id"]: thread["name"] for thread in threads})
        if self._is_stale:
            self.main_threads.clear()
        for thread in threads:
            self.main_threads.setdefault(self.rank_of(thread["id"]), thread["id"])
        self.thread = self.thread or threads[0]["id"]
        kept = frozenset() if self._addresses_all else self.addressed & self.main_threads.keys()
        self.addressed = frozenset(kept or self.main_threads)
        self._is_stale = self._addresses_all = False

    def forget_ranks(self) -> None:
        """Mark the list of ranks as stale, since a new run can have a different world size."""
        if self.addressed == self.main_threads.keys():
            self._addresses_all = True
        self.thread = self.main_threads.get(self.rank_of(self.thread), 0)
        self._is_stale = self.is_restarting = True

    def rank_of(self, thread: int) -> int:
        return self.process_of(thread).rank or 0

    def process_of(self, thread: int) -> ProcessId:
        found = re.match(r"rank (\d+)(?: worker (\d+))?", self.names.get(thread, ""))
        if found and found[2]:
            return ProcessId(Role.WORKER, int(found[1]), int(found[2]))
        return ProcessId.of_rank(int(found[1]) if found else 0)

    def thread_of(self, rank: int) -> int:
        """Return a stopped thread of the rank, preferring the focused one, or else its main one."""
        main = self.main_threads[rank]
        stopped = [thread for thread in (self.thread, main, *self.stops) if thread in self.stops]
        return next((thread for thread in stopped if self.rank_of(thread) == rank), main)

    def focus(self, thread: int, depth: int = 0) -> None:
        self.thread, self.depth, self.listed_to = thread, depth, None

    async def stack(self, thread: int) -> list[Json]:
        try:
            return list((await self.connection.call("stackTrace", threadId=thread))["stackFrames"])
        except CommandError:  # the thread has just resumed, or ended
            return []

    async def frame(self) -> Json:
        if not (stack := await self.stack(self.thread)):
            rank = self.rank_of(self.thread)
            raise CommandError(f"rank {rank} is not in your code; try `status`, or `rank N`")
        return stack[min(self.depth, len(stack) - 1)]

    async def evaluate(self, text: str, **options: object) -> str:
        """Evaluate Python, or one of the launcher's console commands, in the selected frame."""
        stack = await self.stack(self.thread)
        frame = {"frameId": stack[min(self.depth, len(stack) - 1)]["id"]} if stack else {}
        arguments = {"expression": text, "context": "repl", **frame, **options}
        return str((await self.connection.call("evaluate", **arguments))["result"])

    async def evaluate_addressed(self, code: str, **options: object) -> str:
        if self.is_restarting:
            raise CommandError("the new run has not stopped yet; `c` waits for its first stop")
        if ON_RANKS.fullmatch(code):
            return await self.evaluate(code, **options)
        return await self.evaluate(f"{format_ranks(self.addressed)}: {code}", **options)


def function_of(frame: Json) -> str:
    """The name of a frame's function, without the module that the frame's name may show."""
    return str(frame.get("distdebugFunction", frame["name"]))


def with_title(title: str, answer: str) -> str:
    """Put an answer after its title, or under the title if it has several lines."""
    separator = "\n  " if "\n" in answer else " "
    return title + separator + answer.replace("\n", separator)


def path_of(frame: Json) -> str:
    return str((frame.get("source") or {}).get("path", ""))
