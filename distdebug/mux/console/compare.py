"""`compare`, `gather`, and the comparison of a frame's locals across the stopped ranks."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Hashable, Iterable, Mapping, Set

from distdebug.dap.framing import Json
from distdebug.diagnosis import differences
from distdebug.diagnosis.differences import Finding, Gap
from distdebug.diagnosis.differences_text import (
    MAX_LISTED,
    describe,
    report_on_module,
    report_on_value,
)
from distdebug.model.leaves import Leaf
from distdebug.model.ranks import group_ranks, name_ranks
from distdebug.mux.console.arguments import Arguments
from distdebug.mux.console.frame_calls import Calls, FrameCall, FrameCalls, ask_all, name_failures
from distdebug.mux.console.shards import Shards
from distdebug.mux.stepping.effects import ThreadKey
from distdebug.mux.target.inspection import Inspection
from distdebug.mux.target.link import DEADLINE_SECONDS, Refusal
from distdebug.mux.target.threads import NOT_DEBUGGED, Threads

# Two time limits each: for reading the values, and for finding the largest differences.
LOCALS_SECONDS = (12.0, 3.0)
COMPARE_SECONDS = (120.0, 30.0)

Frames = Mapping[ThreadKey, int]


class Comparer:
    """Owns the frame calls that compare or gather a value across ranks."""

    def __init__(
        self,
        frame_calls: FrameCalls,
        inspection: Inspection,
        threads: Threads,
        shards: Shards,
        world_size: int,
    ) -> None:
        self.shards = shards
        self._frame_calls = frame_calls
        self._inspection = inspection
        self._threads = threads
        self._world_size = world_size

    @contextlib.asynccontextmanager
    async def calls_in(self, frames: Frames) -> AsyncIterator[Calls]:
        """Start a call in each frame, on ranks that then know which shards have been declared."""
        async with self._frame_calls.running(frames) as calls:
            await self.shards.apply(calls)
            yield calls

    def why_alone(self, frames: Frames) -> str:
        others = set(range(self._world_size)) - {key.rank for key in frames}
        return f"no other rank is stopped here; {self._where_are(others)}"

    def apart(self, frames: Frames) -> str:
        """Say where in the model the ranks are, if they are not all in the same call."""
        known = {key.rank: found for key in frames if (found := self._inspection.position(key))}
        # What a rank that has attached late does not know is no difference.
        unknown: Json = {
            f: None for f in ("step", "call") for p in known.values() if getattr(p, f) is None
        }
        if len({position._replace(**unknown) for position in known.values()}) < 2:
            return ""
        groups = group_ranks({rank: str(position) for rank, position in sorted(known.items())})
        places = (f"{name_ranks(r)} [{text or 'outside the model'}]" for text, r in groups.items())
        return f"the ranks are in different places: {'; '.join(places)}"

    def _where_are(self, ranks: Set[int]) -> str:
        states = group_ranks(
            {rank: self._threads.state(rank) or "running" for rank in sorted(ranks)}
        )
        texts = [
            "`debug all` adds the other ranks to the session"
            if state == NOT_DEBUGGED
            else f"{name_ranks(group)}: {state}"
            for state, group in states.items()
        ]
        return "; ".join(texts) or "the job has only one"

    async def locals(self, frames: Frames) -> tuple[dict[str, list[Finding]], list[int]]:
        """The findings by name, and the ranks that they cover."""
        reading, measuring = LOCALS_SECONDS
        async with self.calls_in(frames) as calls:
            answers, failures = await ask_all(
                calls, lambda call: call.ask("digest_locals", 2 * reading, seconds=reading)
            )
            if not answers:
                raise Refusal(name_failures(failures))
            names = sorted({name for answer in answers.values() for name in answer["values"]})
            found = {name: _findings(answers, name) for name in names}
            deadline = time.monotonic() + measuring
            for name, findings in found.items():
                await _measure(calls, name, _differing(findings)[:1], deadline)
        return found, sorted(answers)

    async def compare(self, frames: Frames, expression: str, over: str) -> str:
        if len(frames) < 2:
            raise Refusal(self.why_alone(frames))
        reading, measuring = COMPARE_SECONDS
        async with self.calls_in(frames) as calls:
            results, failures = await self._evaluate(calls, expression)
            groups, outside = await _groups({r: calls[r] for r in results}, over)
            answers, late = await ask_all(
                {rank: calls[rank] for rank in groups},
                lambda call: call.ask("digest_value", reading + DEADLINE_SECONDS, seconds=reading),
            )
            failures.update({**outside, **late})
            if len(answers) < 2:
                raise Refusal(name_failures(failures))
            findings = _findings(answers, "", groups)
            listed = differences.fold(differences.by_suspicion(findings))[:MAX_LISTED]
            await _measure(calls, "", [alike[0] for alike in listed], time.monotonic() + measuring)
        lines = [self.apart(frames)]
        if all(answer["is_module"] for answer in answers.values()) and findings[0].path:
            meshes = {rank: answer["mesh"] for rank, answer in answers.items()}
            lines += report_on_module(expression, findings, meshes)
            if over:
                lines.append(f"each rank was compared only with those of its {over}")
        else:
            lines += report_on_value(expression, findings)
        lines += {f"(on each rank, this is {r['note']})" for r in results.values() if r["note"]}
        if absent := set(range(self._world_size)) - calls.keys():
            lines.append(f"{name_ranks(absent, 'is', 'are')} not stopped, and not compared")
        return "\n".join(filter(None, [*lines, name_failures(failures)]))

    async def gather(self, frames: Frames, focus: ThreadKey, given: Arguments) -> Json:
        async with self.calls_in(frames) as calls:
            results, failures = await self._evaluate(calls, given.subject)
            if focus.rank not in results:
                raise Refusal(name_failures(failures) or f"rank {focus.rank} is not stopped")
            collector, ready = calls[focus.rank], {rank: calls[rank] for rank in results}

            def require(holders: list[list[int]]) -> None:
                if missing := {group[0] for group in holders if not ready.keys() & group}:
                    reason = (
                        name_failures(failures) or f"stop there too; {self._where_are(missing)}"
                    )
                    raise Refusal(f"gather needs the part on {name_ranks(missing)}: {reason}")

            if given.is_cut:
                members = (await collector.ask("find_group", over=given.over))["members"]
                require([[member] for member in members])
                await _cut({rank: ready[rank] for rank in members}, given)
            require(holders := (await collector.ask("begin_gathering"))["holders"])
            mesh = {r: ready[r] for group in holders for r in group if r in ready}
            text = await _collect(collector, mesh, holders)
            others = {rank: call for rank, call in calls.items() if call is not collector}
            await ask_all(others, lambda call: call.ask("forget_gathered"))
        self._inspection.has_gathered = True
        if apart := self.apart({key: frame for key, frame in frames.items() if key.rank in mesh}):
            text += f"\nwarning: {apart}"
        shown: Json = {}
        with contextlib.suppress(asyncio.TimeoutError):
            ending = await asyncio.wait_for(asyncio.shield(collector.ending), DEADLINE_SECONDS)
            shown = ending.get("body") or {}
        result = {"result": text, "variablesReference": shown.get("variablesReference", 0)}
        return self._inspection.translate(focus, result)

    async def _evaluate(
        self, calls: Calls, expression: str
    ) -> tuple[dict[int, Json], dict[int, str]]:
        guard = self._frame_calls.open_guard(set(calls))

        async def evaluate(call: FrameCall) -> Json:
            bound = self._inspection.bind(call.thread, expression)
            try:
                return await call.ask("evaluate", expression=bound, guard=guard)
            finally:
                self._frame_calls.leave_guard(guard, call.thread.rank)

        return await ask_all(calls, evaluate)


async def _groups(calls: Calls, over: str) -> tuple[dict[int, Hashable], dict[int, str]]:
    """Each rank's group, and why any other rank has none."""
    if not over:
        return dict.fromkeys(calls), {}
    answers, failures = await ask_all(calls, lambda call: call.ask("find_group", over=over))
    return {rank: frozenset(answer["members"]) for rank, answer in answers.items()}, failures


async def _cut(members: Calls, given: Arguments) -> None:
    """Tell a group's ranks how their value is cut. The first round finds the parts' sizes."""
    how: Json = {"dim": given.dim, "members": list(members), "over": given.over, "sizes": []}
    for _ in range(2):
        answers, failures = await ask_all(members, lambda call: call.ask("cut_value", **how))
        if failures:
            raise Refusal(name_failures(failures))
        how["sizes"] = [] if given.is_sum else [answers[rank]["size"] for rank in members]


async def _collect(collector: FrameCall, mesh: Calls, holders: list[list[int]]) -> str:
    answers, failures = await ask_all(mesh, lambda call: call.ask("digest_value", seconds=20))
    if failures:
        raise Refusal(name_failures(failures))
    findings = _findings(answers, "")
    for finding in findings:
        if len({leaf.form for leaf in finding.leaves.values()}) > 1:
            raise Refusal(f"it is not the same tensor: it {describe(finding)}")
    leaves = findings[0].leaves if findings else {}
    for group in holders:
        present = sorted(leaves.keys() & group, key=lambda rank: rank != collector.thread.rank)
        rank = next((rank for rank in present if leaves[rank].chunks), None)
        if rank is None:
            reason = leaves[present[0]].unread or "it is sparse"
            raise Refusal(f"the part on {name_ranks(present)} cannot be read: {reason}")
        for chunk in range(len(leaves[rank].chunks)):
            content = await mesh[rank].ask("read", name="", path="", chunk=chunk)
            await collector.ask("take", rank=rank, **content)
    lines = [str((await collector.ask("finish_gathering"))["text"])]
    lines += [f"warning: it {describe(f)}" for f in _differing(findings)]
    return "\n".join(lines)


def _findings(
    answers: Mapping[int, Json], name: str, groups: Mapping[int, Hashable] | None = None
) -> list[Finding]:
    values = {r: [Leaf(*leaf) for leaf in a["values"].get(name, ())] for r, a in answers.items()}
    return differences.compare(values, groups)


def _differing(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.state == differences.DIFFERS]


async def _measure(calls: Calls, name: str, findings: Iterable[Finding], deadline: float) -> None:
    """Find the largest difference between any two ranks. Only chunks that differ are sent."""
    for finding in findings:
        for groups in finding.disputes:
            reference, *others = (group[0] for group in groups)
            theirs = finding.leaves[reference]
            alike = [r for r in others if finding.leaves[r].shape == theirs.shape]
            for chunk, digest in enumerate(theirs.chunks):
                odd = [rank for rank in alike if finding.leaves[rank].chunks[chunk] != digest]
                if odd and finding.gap and time.monotonic() > deadline:
                    finding.is_measured = False
                    break
                if odd:
                    await _measure_chunk(calls, name, finding, chunk, reference, odd)


async def _measure_chunk(
    calls: Calls, name: str, finding: Finding, chunk: int, reference: int, odd: list[int]
) -> None:
    where: Json = {"name": name, "path": finding.path, "chunk": chunk}
    await calls[reference].ask("begin_measuring", rank=reference, **where)
    for rank in odd:
        content = await calls[rank].ask("read", **where)
        found = await calls[reference].ask("measure", rank=rank, **content)
        if found["gap"] > (finding.gap.size if finding.gap else 0):
            finding.gap = Gap(found["gap"], found["index"], dict(found["values"]))
