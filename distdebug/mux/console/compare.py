"""`compare`, `gather`, and the comparison of a frame's locals across the stopped ranks."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping

from distdebug.dap.framing import Json
from distdebug.diagnosis import differences
from distdebug.diagnosis.differences import Finding, Gap
from distdebug.model.leaves import Leaf
from distdebug.model.ranks import group_ranks, name_ranks
from distdebug.mux.console.frame_calls import FrameCall, FrameCalls
from distdebug.mux.stepping.effects import ThreadKey
from distdebug.mux.target.inspection import Inspection
from distdebug.mux.target.link import DEADLINE_SECONDS, Refusal

# Two time limits each: for reading the values, and for finding the largest differences.
LOCALS_SECONDS = (12.0, 3.0)
COMPARE_SECONDS = (120.0, 30.0)
ALONE = "no other rank is stopped here; `debug all` adds the other ranks to the session"

Frames = Mapping[ThreadKey, int]
Calls = dict[int, FrameCall]


class Comparer:
    """Owns the frame calls that compare or gather a value across ranks."""

    def __init__(self, frame_calls: FrameCalls, inspection: Inspection, world_size: int) -> None:
        self._frame_calls = frame_calls
        self._inspection = inspection
        self._world_size = world_size

    async def locals(self, frames: Frames) -> tuple[dict[str, list[Finding]], list[int]]:
        """The findings by name, and the ranks that they cover."""
        reading, measuring = LOCALS_SECONDS
        async with self._frame_calls.running(frames) as calls:
            answers, failures = await _ask_all(
                calls, lambda call: call.ask("digest_locals", 2 * reading, seconds=reading)
            )
            if not answers:
                raise Refusal(_name_failures(failures))
            names = sorted({name for answer in answers.values() for name in answer["values"]})
            found = {name: _findings(answers, name) for name in names}
            deadline = time.monotonic() + measuring
            for name, findings in found.items():
                await _measure(calls, name, _differing(findings)[:1], deadline)
        return found, sorted(answers)

    async def compare(self, frames: Frames, expression: str) -> str:
        if len(frames) < 2:
            raise Refusal(ALONE)
        reading, measuring = COMPARE_SECONDS
        async with self._frame_calls.running(frames) as calls:
            results, failures = await self._evaluate(calls, expression)
            answers, late = await _ask_all(
                {rank: calls[rank] for rank in results},
                lambda call: call.ask("digest_value", reading + DEADLINE_SECONDS, seconds=reading),
            )
            failures.update(late)
            if len(answers) < 2:
                raise Refusal(_name_failures(failures))
            findings = _findings(answers, "")
            listed = differences.by_suspicion(findings)[: differences.MAX_LISTED]
            await _measure(calls, "", listed, time.monotonic() + measuring)
        name = expression.strip()
        if all(answer["is_module"] for answer in answers.values()) and findings[0].path:
            lines = [differences.report_on_module(name, findings, sorted(answers))]
        else:
            lines = [differences.summarize(findings)]
            if len(listed) > 1:
                lines += [f"  {name}{f.path} {differences.describe(f)}" for f in listed]
        lines += {f"(on each rank, this is {r['note']})" for r in results.values() if r["note"]}
        if absent := set(range(self._world_size)) - calls.keys():
            lines.append(f"{name_ranks(absent, 'is', 'are')} not stopped, and not compared")
        return "\n".join([*lines, *filter(None, [_name_failures(failures)])])

    async def gather(self, frames: Frames, focus: ThreadKey, expression: str) -> Json:
        async with self._frame_calls.running(frames) as calls:
            results, failures = await self._evaluate(calls, expression)
            if focus.rank not in results:
                raise Refusal(_name_failures(failures) or f"rank {focus.rank} is not stopped")
            collector = calls[focus.rank]
            holders = (await collector.ask("begin_gathering"))["holders"]
            if missing := [group[0] for group in holders if not results.keys() & group]:
                advice = "stop there too; `debug all` adds all ranks"
                reason = _name_failures(failures) or advice
                raise Refusal(f"gather needs the part on {name_ranks(missing)}: {reason}")
            mesh = {r: calls[r] for group in holders for r in group if r in results}
            text = await _collect(collector, mesh, holders)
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

        return await _ask_all(calls, evaluate)


async def _collect(collector: FrameCall, mesh: Calls, holders: list[list[int]]) -> str:
    answers, failures = await _ask_all(mesh, lambda call: call.ask("digest_value", seconds=20))
    if failures:
        raise Refusal(_name_failures(failures))
    findings = _findings(answers, "")
    for finding in findings:
        if len({leaf.form for leaf in finding.leaves.values()}) > 1:
            raise Refusal(f"it is not the same tensor: it {differences.describe(finding)}")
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
    lines += [f"warning: it {differences.describe(f)}" for f in _differing(findings)]
    return "\n".join(lines)


async def _ask_all(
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


def _name_failures(failures: Mapping[int, str]) -> str:
    groups = group_ranks(failures)
    return "\n".join(f"{name_ranks(ranks)}: {failure}" for failure, ranks in groups.items())


def _findings(answers: Mapping[int, Json], name: str) -> list[Finding]:
    return differences.compare(
        {r: [Leaf(*leaf) for leaf in a["values"].get(name, ())] for r, a in answers.items()}
    )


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
