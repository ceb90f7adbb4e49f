"""Forwards requests that inspect a stopped rank to that rank, and translates ids both ways."""

from __future__ import annotations

import asyncio
import itertools
import os
from collections.abc import Hashable, Mapping, Set
from typing import NamedTuple

from distdebug.dap.framing import Json
from distdebug.model.position import Position
from distdebug.model.process_id import ProcessId
from distdebug.model.snapshot import Frame
from distdebug.mux.client.paths import EditorPaths
from distdebug.mux.stepping.effects import MAIN, ThreadKey
from distdebug.mux.stepping.rules import SteppingRules
from distdebug.mux.target import rank_names
from distdebug.mux.target.ids import IdTable, StaleId
from distdebug.mux.target.link import RankLink, Refusal
from distdebug.mux.target.threads import Threads

BY_REFERENCE = ("setVariable", "setExpression", "completions")
_STACK_SECONDS = 10.0


class FrameRef(NamedTuple):
    """The frame that one of the editor's frame ids stands for."""

    id: int | None  # None for a frame from a snapshot, of which debugpy knows nothing
    function: str
    path: str
    depth: int


class Inspection:
    """Owns the editor's ids for frames, variables and sources, and the debuggers' settings."""

    def __init__(
        self,
        links: Mapping[ProcessId, RankLink],
        threads: Threads,
        stepping: SteppingRules,
        paths: EditorPaths,
        world_size: int,
    ) -> None:
        self.paths = paths
        self._links = links
        self._threads = threads
        self._stepping = stepping
        self._world_size = world_size
        self._frames: IdTable[FrameRef] = IdTable()
        # Each value is debugpy's own reference, or a row that distdebug has added.
        self.references: IdTable[Hashable] = IdTable()
        self._jumps: IdTable[tuple[str, int]] = IdTable()
        self._source_numbers = itertools.count(1)
        self._source_ids: dict[str, int] = {}
        self._sources: dict[int, tuple[ProcessId, int]] = {}
        self.settings: Json = {}
        self.has_gathered = False  # so `_` may stand for a gathered tensor

    def expire(self, thread: ThreadKey) -> None:
        for table in (self._frames, self.references, self._jumps):
            table.expire(thread)

    def frame(self, number: int) -> tuple[ThreadKey, FrameRef]:
        return self._frames.resolve(number)

    def selected(self, request: Json) -> tuple[ThreadKey, FrameRef | None]:
        """The thread and the frame that a request names. By default, the focused thread."""
        if request.get("frameId") is None:
            return self._stepping.focus, None
        return self.frame(request["frameId"])

    async def stopped_frames(self, request: Json) -> tuple[ThreadKey, dict[ThreadKey, int]]:
        """The selected thread, which must be stopped, and each stopped rank's like frame."""
        await self.frame_for(request.get("frameId"))
        focus, like = self.selected(request)
        return focus, await self.frames_like(focus, like)

    def position(self, thread: ThreadKey) -> Position | None:
        known = self._modules_of(thread).get("position")
        return Position(*known) if known else None

    def unfolded(self, thread: ThreadKey, frames: list[Json]) -> list[Json]:
        """Drop the frames that lie between a module's call and its forward."""
        folded = set(self._modules_of(thread).get("folded", ()))
        return [frame for frame in frames if frame["id"] not in folded]

    def _modules_of(self, thread: ThreadKey) -> Json:
        link = self._links.get(thread.process)
        return link.modules_of(thread) if link else {}

    async def stack_trace(self, arguments: Json) -> Json:
        thread = self._threads.key_of(arguments["threadId"])
        start = arguments.get("startFrame") or 0
        if thread not in self._stepping.stops:
            return self._stack_from_snapshot(thread, start, arguments.get("levels") or None)
        link = self._links[thread.process]
        whole = {**arguments, "threadId": link.id_of(thread), "startFrame": 0, "levels": 0}
        stack = self.unfolded(thread, (await self.ask(thread, "stackTrace", whole))["stackFrames"])
        frames = stack[start:][: arguments.get("levels") or None]
        self.translate_frames(thread, frames, start)
        return {"stackFrames": frames, "totalFrames": len(stack)}

    def translate_frames(self, thread: ThreadKey, frames: list[Json], start: int = 0) -> None:
        """Give debugpy's frames the editor's ids and paths. The first is at depth `start`."""
        labels = self._modules_of(thread).get("labels", {})
        for depth, frame in enumerate(frames, start):
            source = frame.get("source") or {}
            ref = FrameRef(frame["id"], frame["name"], source.get("path", ""), depth)
            if label := labels.get(str(frame["id"])):
                function, space, rest = ref.function.partition(" ")  # debugpy may add a remark
                frame.update(
                    name=f"{function} [{label}]{space}{rest}", distdebugFunction=ref.function
                )
            frame["id"] = self._frames.issue(thread, ref)
            # With mappings, debugpy gives a reference to each file that it has not mapped.
            is_mapped = self.paths.mappings and not source.get("sourceReference")
            if not is_mapped and (shown := self.paths.shown(ref.path)) != ref.path:
                source.update(path=shown, sourceReference=0)
            if source.get("sourceReference"):
                source["sourceReference"] = self._source_id(thread.process, source)

    async def by_reference(self, command: str, arguments: Json) -> Json:
        arguments = dict(arguments)
        if command in ("variables", "setVariable"):
            thread, number = self.references.resolve(arguments["variablesReference"])
            if not isinstance(number, int):
                raise Refusal(
                    "this view cannot be changed; on stopped ranks, use `all: NAME = VALUE`"
                )
            arguments["variablesReference"] = number
        else:
            thread, arguments["frameId"] = await self.frame_for(arguments.get("frameId"))
        return self.translate(thread, await self.ask(thread, command, arguments))

    async def frame_for(self, number: int | None) -> tuple[ThreadKey, int]:
        """A rank's own id for a frame; by default, for the top frame of the focused thread."""
        if number is None:
            thread = self._stepping.focus
            if thread in self._stepping.stops:
                return thread, (await self.own_stack(thread))[0]["id"]
        else:
            thread, frame = self.frame(number)
            if frame.id is not None:
                return thread, frame.id
        state = self._threads.state(thread.rank) or "running"
        raise Refusal(f"rank {thread.rank} is not stopped ({state}), so that cannot be done there")

    async def own_stack(self, thread: ThreadKey) -> list[Json]:
        arguments = {"threadId": self._links[thread.process].id_of(thread)}
        frames = self.unfolded(
            thread, (await self.ask(thread, "stackTrace", arguments))["stackFrames"]
        )
        if not frames:
            raise Refusal(f"rank {thread.rank} is stopped outside your code")
        return frames

    async def frames_like(
        self,
        focus: ThreadKey,
        like: FrameRef | None,
        ranks: Set[int] | None = None,
        exactly: bool = False,
    ) -> dict[ThreadKey, int]:
        """On each stopped rank, the frame of the function that is selected on the focused rank.

        A rank that is not in that function gives its top frame, or with `exactly`, no frame.
        """
        threads: dict[int, ThreadKey] = {}
        for key in sorted(self._stepping.stops, key=lambda key: _distance(key, focus)):
            if ranks is None or key.rank in ranks:
                threads.setdefault(key.rank, key)
        stacks = await asyncio.gather(
            *(asyncio.wait_for(self.own_stack(key), _STACK_SECONDS) for key in threads.values()),
            return_exceptions=True,
        )
        found = {}
        for key, stack in zip(threads.values(), stacks, strict=True):
            if isinstance(stack, list):
                places = [(f["name"], f.get("source", {}).get("path", "")) for f in stack]
                depth = matching_depth(places, like)
                if depth is not None or not exactly:
                    found[key] = stack[depth or 0]["id"]
        return found

    async def exception_info(self, arguments: Json) -> Json:
        thread = self._threads.key_of(arguments["threadId"])
        if thread not in self._stepping.stops:
            raise StaleId
        return await self.ask(
            thread, "exceptionInfo", {"threadId": self._links[thread.process].id_of(thread)}
        )

    async def source(self, arguments: Json) -> Json:
        number = (arguments.get("source") or {}).get("sourceReference")
        process, own_number = self._sources.get(
            number or arguments.get("sourceReference") or 0, (None, 0)
        )
        if process is None or process not in self._links:
            raise Refusal("that source is not available")
        return await self._links[process].call("source", {"sourceReference": own_number})

    async def modules(self, arguments: Json) -> Json:
        link = self._links.get(self._stepping.focus.process)
        return await link.call("modules", arguments) if link else {"modules": []}

    async def goto_targets(self, arguments: Json) -> Json:
        path, line = arguments["source"]["path"], arguments["line"]
        number = self._jumps.issue(self._stepping.focus, (path, line))
        return {"targets": [{"id": number, "label": f"{path}:{line}", "line": line}]}

    async def goto(self, arguments: Json) -> Json:
        """Jump to a line on this thread alone, even in lock-step."""
        thread = self._threads.key_of(arguments["threadId"])
        path, line = self._jumps.resolve(arguments["targetId"])[1]
        found = await self.ask(thread, "gotoTargets", {"source": {"path": path}, "line": line})
        link = self._links[thread.process]
        return await link.call(
            "goto", {"threadId": link.id_of(thread), "targetId": found["targets"][0]["id"]}
        )

    def bind(self, thread: ThreadKey, expression: str) -> str:
        link = self._links.get(thread.process)
        local_rank = link.local_rank if link else thread.rank
        numbers = rank_names.numbers(thread.rank, local_rank, self._world_size)
        return rank_names.bind(expression, numbers, self.has_gathered)

    async def ask(self, thread: ThreadKey, command: str, arguments: Json) -> Json:
        """Query a stopped thread. Raises StaleId if the stop ends, which voids the answer's ids."""
        stop = self._stepping.stops.get(thread)
        if stop is None:
            raise StaleId
        body = await self._links[thread.process].call(command, arguments)
        if self._stepping.stops.get(thread) is not stop:
            raise StaleId
        return body

    def translate(self, thread: ThreadKey, body: Json) -> Json:
        for item in (body, *body.get("scopes", ()), *body.get("variables", ())):
            if item.get("variablesReference"):
                item["variablesReference"] = self.references.issue(
                    thread, item["variablesReference"]
                )
        return body

    def _source_id(self, process: ProcessId, source: Json) -> int:
        """One id per file, so that stepping through a file stays in one tab."""
        path = source.get("path", "")
        if path not in self._source_ids:
            self._source_ids[path] = next(self._source_numbers)
        self._sources[self._source_ids[path]] = (process, source["sourceReference"])
        return self._source_ids[path]

    def snapshot_stack(self, thread: ThreadKey) -> list[tuple[int, Frame]]:
        """The frames to show of a thread that is not stopped, each with its true depth."""
        snapshot = self._threads.snapshots.get(thread.rank)
        stack = list(enumerate(snapshot.stack)) if snapshot and thread.id == MAIN else []
        own = [(depth, frame) for depth, frame in stack if not frame.library]
        return own if own and self.settings.get("justMyCode", True) else stack

    def _stack_from_snapshot(self, thread: ThreadKey, start: int, levels: int | None) -> Json:
        stack = [frame for _, frame in self.snapshot_stack(thread)]
        frames = [self._snapshot_frame(thread, depth, frame) for depth, frame in enumerate(stack)]
        return {"stackFrames": frames[start:][:levels], "totalFrames": len(frames)}

    def _snapshot_frame(self, thread: ThreadKey, depth: int, frame: Frame) -> Json:
        path = self.paths.mapped(frame.file)
        return {
            "id": self._frames.issue(thread, FrameRef(None, frame.function, path, depth)),
            "name": frame.function,
            "line": frame.line,
            "column": 1,
            "source": {"name": os.path.basename(frame.file), "path": self.paths.shown(frame.file)},
            "presentationHint": "subtle" if frame.library else "normal",
        }


def _distance(key: ThreadKey, focus: ThreadKey) -> tuple[bool, bool, bool]:
    """Orders stopped threads: the focus, then its like on other ranks, such as their worker 1."""
    own, other = key.process, focus.process
    return key != focus, own.role != other.role, own.worker != other.worker


def matching_depth(places: list[tuple[str, str]], like: FrameRef | None) -> int | None:
    """The depth of `like`'s function in `places`, a stack of (function, path); None if absent."""
    if like is None:
        return 0
    same = [depth for depth, place in enumerate(places) if place == (like.function, like.path)]
    return min(same, key=lambda depth: abs(depth - like.depth), default=None)
