"""Feeds the stepping rules with the ranks' events and snapshots, and carries out their effects."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Mapping
from typing import Protocol

from distdebug.aio import Tasks
from distdebug.dap.channel import Channel
from distdebug.dap.framing import Json
from distdebug.model.failure import is_lost_peer
from distdebug.model.process_id import ProcessId, name_processes
from distdebug.model.snapshot import Snapshot, short_place
from distdebug.mux.moves import Mover
from distdebug.mux.stepping.effects import (
    MAIN,
    STEP_INTO_TARGET,
    Answer,
    Effect,
    Move,
    Say,
    ShowRunning,
    ShowStopped,
    Stop,
    ThreadKey,
)
from distdebug.mux.stepping.rules import SteppingRules
from distdebug.mux.stop_events import Event, Shown, for_client
from distdebug.mux.target.breakpoints import Breakpoints
from distdebug.mux.target.inspection import Inspection
from distdebug.mux.target.link import RankLink, Refusal
from distdebug.mux.target.threads import Threads

COMMANDS = ("next", "stepIn", "stepOut", "continue", "pause")
_FASTEST_WATCH_SECONDS = 0.01
_SLOWEST_WATCH_SECONDS = 0.5
_PLACE_DEADLINE_SECONDS = 5.0


class Watched(Protocol):
    """What run control needs from the job: snapshots, and a way to print stops."""

    async def snapshots(self, is_urgent: bool) -> dict[int, Snapshot]: ...

    def report_stop(self, text: str) -> None: ...


class RunControl:
    """Owns one run's step, continue and pause requests, and the stops sent to the editor."""

    def __init__(
        self,
        editor: Channel,
        job: Watched,
        links: Mapping[ProcessId, RankLink],
        stepping: SteppingRules,
        threads: Threads,
        inspection: Inspection,
        breakpoints: Breakpoints,
        tasks: Tasks,
        say: Callable[[str], None],
        on_stop: Callable[[int], None],
    ) -> None:
        self._editor = editor
        self._events = for_client(editor.abilities)
        self._job = job
        self._links = links
        self._stepping = stepping
        self._threads = threads
        self._inspection = inspection
        self._breakpoints = breakpoints
        self._tasks = tasks
        self._say = say
        self._on_stop = on_stop
        self._locating: dict[ThreadKey, Json] = {}  # stops whose line is being fetched
        self._step_targets: dict[ThreadKey, dict[int, str]] = {}  # labels offered in this stop
        self._mover = Mover(links)
        self._changed = asyncio.Event()

    def handle(self, request: Json, arguments: Json) -> None:
        try:
            effects = self._decide(request["command"], arguments, time.monotonic())
        except Refusal as error:
            effects = [Answer(str(error))]
        self._apply(effects, request)

    def _decide(self, command: str, arguments: Json, now: float) -> list[Effect]:
        # A client that sees all threads as stopped resumes them all, whichever thread it names.
        is_for_all = (command == "continue" and self._events.is_all_or_nothing) or (
            command == "pause" and self._events.is_suspended
        )
        if is_for_all or (command in ("continue", "pause") and not arguments.get("threadId")):
            key = self._stepping.focus
        else:
            key = self._threads.key_of(arguments["threadId"])
        alone = arguments.get("singleThread") is True and not is_for_all
        if command == "pause":
            if self._events.is_all_or_nothing and not self._events.is_suspended:
                self._stepping.show_stops_again(now)
            effects = self._stepping.pause(key, now)
        elif command == "continue":
            effects = self._stepping.resume(key, alone, now)
        else:
            if command == "stepIn" and "targetId" in arguments:
                # debugpy would refuse it too, but by then the thread is shown as running.
                if arguments["targetId"] not in self._step_targets.get(key, ()):
                    raise Refusal(f"rank {key.rank} has no such call to step into")
                command = STEP_INTO_TARGET
                self._mover.step_target = self._step_targets[key][arguments["targetId"]]
            effects = self._stepping.step(key, command, alone, now)
        if key not in self._stepping.stops:  # the thread may be shown inside a collective
            self._inspection.expire(key)
        return effects

    async def step_in_targets(self, arguments: Json) -> Json:
        key, frame = await self._inspection.frame_for(arguments.get("frameId"))
        body = await self._inspection.ask(key, "stepInTargets", {"frameId": frame})
        self._step_targets[key] = {target["id"]: target["label"] for target in body["targets"]}
        return body

    def close(self) -> None:
        self._mover.close()

    def end_run(self) -> None:
        self._send(self._events.resumed())

    def adopt_stops(self, focus: ThreadKey) -> None:
        """Show the stops that the previous session has left."""
        self._stepping.prefer(focus)
        for link in self._links.values():
            for body in list(link.stops.values()):
                key = link.key_of(body["threadId"])
                if key not in self._stepping.stops and key not in self._locating:
                    self.handle_event(link, "stopped", {**body, "hitBreakpointIds": []})

    def process_added(self, link: RankLink) -> None:
        if link.process.is_worker:
            self._send(self._events.thread_changed(self._threads.id_of(link.main_key), "started"))
        else:
            self._apply(self._stepping.rank_added(link.rank))
            self.rename(link.rank)

    def process_left(self, process: ProcessId, passes_focus: bool) -> None:
        self._apply(self._stepping.ended(process, None, time.monotonic(), passes_focus))
        for key in self._threads.of_process(process):
            self._forget(key)
        if not process.is_worker:
            self.rename(ThreadKey(process).rank)

    def worker_is_idle(self, key: ThreadKey) -> None:
        self._apply(self._stepping.stepped_past_batch(key, time.monotonic()))

    def rename(self, rank: int) -> None:
        # DAP has no rename event, but editors fetch the names again when a thread starts.
        number = self._threads.id_of(ThreadKey.main(rank))
        self._send(self._events.thread_changed(number, "started"))

    def handle_event(self, link: RankLink, event: str, body: Json) -> None:
        key = link.key_of(body["threadId"])
        self._step_targets.pop(key, None)
        if event == "stopped":
            self._locating[key] = body
            self._mover.stopped(key, None)
            self._tasks.start(self._locate(link, key, body))
        elif event == "continued":
            self._locating.pop(key, None)
            self._mover.running(key)
            self._apply(self._stepping.ran_on(key))
        elif key == link.main_key:
            return  # a main thread begins and ends with its process
        elif body["reason"] == "started":
            self._send(self._events.thread_changed(self._threads.id_of(key), "started"))
        else:
            self._apply(self._stepping.ended(key.process, key.id, time.monotonic()))
            self._forget(key)

    async def watch(self) -> None:
        """Poll the ranks' snapshots: often just after a change, seldom while nothing happens."""
        changed_at = time.monotonic()
        while True:
            pause = (time.monotonic() - changed_at) / 4
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), min(pause, _SLOWEST_WATCH_SECONDS))
            if self._changed.is_set():
                changed_at = time.monotonic()
            await asyncio.sleep(_FASTEST_WATCH_SECONDS)  # most steps are over by then
            self._changed.clear()
            snapshots = await self._job.snapshots(self._stepping.is_in_use)
            if self._changed.is_set():  # the snapshots may be from before the change
                self._carry_out(self._stepping.tick(time.monotonic()))
                continue
            stopped = {key.rank for key in self._stepping.stops if key.id == MAIN}
            for rank in self._threads.observe(snapshots, stopped):
                self.rename(rank)
            self._carry_out(self._stepping.observe(snapshots, time.monotonic()))

    async def _locate(self, link: RankLink, key: ThreadKey, body: Json) -> None:
        place = top_frame = None
        stack: list[Json] = []
        wants_stack = self._editor.abilities.get("distdebugWantsStacks") is True
        hits = self._breakpoints.ids_of(key.process, body.get("hitBreakpointIds") or [])
        with contextlib.suppress(Refusal):
            arguments = {"threadId": body["threadId"], "levels": 0 if wants_stack else 1}
            found = await link.call("stackTrace", arguments, _PLACE_DEADLINE_SECONDS)
            stack = found["stackFrames"]
            for frame in stack[:1]:
                place, top_frame = (frame["source"]["path"], frame["line"]), frame["id"]
                if "hitBreakpointIds" not in body:
                    hits = self._breakpoints.ids_at(body["reason"], frame)
        if self._locating.get(key) is not body or self._links.get(key.process) is not link:
            return
        del self._locating[key]
        self._mover.stopped(key, top_frame)
        if body["reason"] == "exception" and is_lost_peer(
            body.get("text", ""), body.get("description", "")
        ):
            self._mover.move(Move(key, "continue"))
            return
        details = {name: body[name] for name in ("description", "text") if body.get(name)}
        if body["reason"] == "exception":
            # VS Code puts the description beside the thread's name, and a long one hides the rank.
            kind = details.get("text", "exception").partition(" ")[0]  # debugpy may add a note
            details = {"description": kind, "text": f"{kind}: {details.get('description', '')}"}
        if hits:
            details["hitBreakpointIds"] = hits
        if position := str(self._inspection.position(key) or ""):
            details = {"text": position, **details, "distdebugPosition": position}
        coordinates = link.modules_of(key).get("coordinates")
        if coordinates and self._threads.note_coordinates(key.rank, coordinates):
            self.rename(key.rank)
        self._inspection.expire(key)
        if wants_stack and stack:
            stack = self._inspection.unfolded(key, stack)
            self._inspection.translate_frames(key, stack)
            details["distdebugStack"] = stack
        self._apply(
            self._stepping.stopped(key, Stop(body["reason"], place, details), time.monotonic())
        )

    def _forget(self, key: ThreadKey) -> None:
        self._locating.pop(key, None)
        self._inspection.expire(key)
        if (number := self._threads.forget(key)) is not None:
            self._send(self._events.thread_changed(number, "exited"))

    def _apply(self, effects: list[Effect], request: Json | None = None) -> None:
        self._changed.set()
        self._carry_out(effects, request)

    def _carry_out(self, effects: list[Effect], request: Json | None = None) -> None:
        for kind, alike in itertools.groupby(effects, type):
            if kind is ShowStopped:
                self._show([effect for effect in alike if isinstance(effect, ShowStopped)])
                continue
            for effect in alike:
                match effect:
                    case Answer(error) if request:
                        self._answer(request, error)
                    case Move():
                        self._move(effect)
                    case ShowRunning(thread):
                        self._inspection.expire(thread)
                        self._send(self._events.running(self._threads.id_of(thread)))
                    case Say(text):
                        self._say(text)
        self._report_stops([effect for effect in effects if isinstance(effect, ShowStopped)])

    def _answer(self, request: Json, error: str | None) -> None:
        if error is not None:
            self._editor.refuse(request, error)
            self._send(self._events.refused(error))
            return
        # If this is false even though all resume, each other thread gets its own `continued`.
        body = {"allThreadsContinued": self._events.is_all_or_nothing}
        self._editor.respond(request, body if request["command"] == "continue" else {})
        if request["command"] != "pause":
            self._send(self._events.resumed())

    def _show(self, stops: list[ShowStopped]) -> None:
        shown = [Shown(self._threads.id_of(each.thread), each.stop, each.focus) for each in stops]
        self._send(self._events.stopped(shown, self._stepping.is_stepping))
        for each in stops:
            if each.thread.id == MAIN and not each.stop.in_collective:
                self._threads.rank_moved(each.thread.rank)
            self._on_stop(each.thread.rank)

    def _send(self, events: list[Event]) -> None:
        for name, body in events:
            self._editor.event(name, **body)

    def _move(self, move: Move) -> None:
        if move.command != "pause":
            self._inspection.expire(move.thread)
            self._locating.pop(move.thread, None)
        self._mover.move(move)
        self._changed.set()

    def _report_stops(self, shown: list[ShowStopped]) -> None:
        """Print the stops in the launcher's terminal, to explain why its output has paused."""
        groups: dict[str, list[ProcessId]] = {}
        for effect in shown:
            if effect.stop.place and effect.stop.reason not in ("step", "goto"):
                where = f"{short_place(*effect.stop.place)} ({effect.stop.reason})"
                if position := effect.stop.details.get("distdebugPosition"):
                    where += f" [{position}]"
                groups.setdefault(where, []).append(effect.thread.process)
        for where, processes in groups.items():
            text = f"{name_processes(processes)} stopped at {where}"
            self._job.report_stop(text)
            if self._events.is_all_or_nothing:  # the client itself shows only one of the stops
                self._say(text)
