"""Turns a verdict into its summary sentence, and into the JSON of `status`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from distdebug.diagnosis import hangs
from distdebug.diagnosis.hangs import Rank, Verdict
from distdebug.model import meshes
from distdebug.model.hang_evidence import (
    LONG_WAIT_SECONDS,
    STORE,
    TRANSFER,
    UNNAMED,
    Record,
    Thread,
)
from distdebug.model.ranks import group_ranks, name_ranks
from distdebug.model.snapshot import INIT_PROCESS_GROUP, Frame, short_place, users_frame

_CLAUSES = 6

Phrase = tuple[str, str]  # the singular form, and the plural


def summary(verdict: Verdict, ranks: Mapping[int, Rank]) -> str:
    """Say in one sentence which ranks wait, and what the ranks that they need are doing."""
    absent = _clauses(
        [r for r in ranks if _is_absent(ranks[r]) and r not in verdict.culprits],
        lambda rank: _outside(ranks[rank], False),
    )
    if verdict.kind == hangs.RUNNING:
        return "; ".join([f"no rank has waited {LONG_WAIT_SECONDS:g} s", *absent])
    if verdict.kind == hangs.STALL:
        return "; ".join([*_clauses(verdict.culprits, lambda rank: _stalled(ranks[rank])), *absent])
    is_in_init = any(
        w.name == INIT_PROCESS_GROUP for r in verdict.waiters for w in ranks[r].evidence.waits
    )
    culprits = list(verdict.culprits)
    if verdict.kind == hangs.UNKNOWN:
        culprits = [
            r
            for r, rank in ranks.items()
            if r not in verdict.waiters and rank.state != hangs.FINISHED and not _is_absent(rank)
        ]
    has_sides = bool(verdict.calls) and len(culprits) < len(verdict.calls)

    def waits(rank: int) -> Phrase:
        wait = ranks[rank].evidence.waits[0]
        what = _name(wait, verdict) + _at(place_of(ranks[rank]))
        if rank in culprits and has_sides:
            return f"is in {what}", f"are in {what}"
        return f"waits in {what}", f"wait in {what}"

    def does(rank: int) -> Phrase:
        call = verdict.calls.get(rank)
        if call and call.is_done:
            return (f"called {_name(call, verdict)}{_at(call.started_at)}",) * 2
        if ranks[rank].state == hangs.WAITING:
            return waits(rank)
        return _outside(ranks[rank], is_in_init)

    victims = [rank for rank in verdict.waiters if rank not in culprits]
    return "; ".join([*_clauses(victims, waits), *_clauses(culprits, does), *absent])


def _is_absent(rank: Rank) -> bool:
    """Whether the rank's machine no longer answers `serve`, or the rank has not joined yet."""
    return rank.state in (hangs.LOST, hangs.STARTING) and bool(rank.detail)


def place_of(rank: Rank) -> Frame | None:
    """Return the frame to report for a rank.

    A thread runs ahead of its GPU, so for a wait on the GPU it is the line that started the
    operation, and not the thread's current line.
    """
    waits = rank.evidence.waits if rank.state == hangs.WAITING else ()
    if waits and waits[0].on_gpu and waits[0].started_at:
        return waits[0].started_at
    return users_frame(rank.evidence.stack)


def as_json(verdict: Verdict, ranks: Mapping[int, Rank]) -> dict[str, Any]:
    return {
        "schema": 1,
        "verdict": {
            "kind": verdict.kind,
            "culprits": list(verdict.culprits),
            "summary": summary(verdict, ranks),
            "reason": verdict.reason,
            "seconds": round(verdict.seconds, 1),
            "cause": verdict.cause or _in_workers(verdict, ranks) or None,
            "evidence": [*verdict.evidence, *_lifted_timeouts(ranks), *_unnamed_waits(ranks)],
        },
        "ranks": [
            _rank_as_json(number, rank, len(ranks)) for number, rank in sorted(ranks.items())
        ],
    }


def _rank_as_json(number: int, rank: Rank, world_size: int) -> dict[str, Any]:
    place = place_of(rank)
    wait = rank.evidence.waits[0] if rank.state == hangs.WAITING else None
    # A script may number its ranks otherwise than its launcher does.
    mesh = {name: list(along) for name, along in rank.evidence.mesh.items() if number in along}
    return {
        "rank": number,
        "state": rank.state,
        "detail": rank.detail,
        "file": place and place.file,
        "line": place and place.line,
        "function": place and place.function,
        "position": rank.evidence.position._asdict(),
        "coordinates": meshes.coordinates(number, mesh, world_size),
        "mesh": mesh,
        "collective": wait
        and {
            "operation": wait.name,
            "group": wait.group or None,
            "members": wait.members and list(wait.members),
            "is_transfer": wait.kind == TRANSFER,
            "shapes": [list(shape) for shape in wait.shapes],
            "dtype": wait.dtype or None,
            "root": wait.root,
            "seconds": round(rank.evidence.still_for, 1),
            "started_at": wait.started_at and wait.started_at._asdict(),
        },
        "stack": [frame._asdict() for frame in rank.evidence.stack],
        "threads": list(map(_thread_as_json, rank.evidence.threads)),
        "workers": list(map(_thread_as_json, rank.evidence.workers)),
    }


def _thread_as_json(thread: Thread) -> dict[str, Any]:
    return {
        "name": thread.name,
        "operation": thread.wait and thread.wait.name,
        "group": (thread.wait and thread.wait.group) or None,
        "stack": [frame._asdict() for frame in thread.stack],
    }


def _stalled(rank: Rank) -> Phrase:
    what = "for a batch" if waits_for_a_batch(rank) else "without progress"
    return f"waits {what}{_at(place_of(rank))}", f"wait {what}{_at(place_of(rank))}"


def waits_for_a_batch(rank: Rank) -> bool:
    return any(frame.library and frame.function == "_next_data" for frame in rank.evidence.stack)


def _in_workers(verdict: Verdict, ranks: Mapping[int, Rank]) -> str:
    """Name the lines of the user's code on which the culprits' DataLoader workers are."""
    places = {
        rank: ", ".join(list(dict.fromkeys(found))[:3])
        for rank in verdict.culprits
        if (
            found := [
                f"{worker.name} is{_at(frame)} in {frame.function}"
                for worker in ranks[rank].evidence.workers
                if (frame := users_frame(worker.stack)) and not frame.library
            ]
        )
    }
    groups = list(group_ranks(places).items())[:3]
    return "; ".join(f"on {name_ranks(group)}, DataLoader {text}" for text, group in groups)


def _lifted_timeouts(ranks: Mapping[int, Rank]) -> list[str]:
    lifted = {
        r: (rank.evidence.loader_timeout, hangs.has_timed_out(rank))
        for r, rank in ranks.items()
        if rank.evidence.loader_timeout and rank.evidence.loader_seconds >= LONG_WAIT_SECONDS
    }
    outcomes = {True: "would have fired by now, but", False: "has not run out yet, and"}
    return [
        f"on {name_ranks(group)}, the DataLoader's timeout of {seconds:g} s {outcomes[is_over]} "
        "distdebug has lifted it"
        for (seconds, is_over), group in group_ranks(lifted).items()
    ]


def _unnamed_waits(ranks: Mapping[int, Rank]) -> list[str]:
    waits = (wait for rank in ranks.values() for wait in rank.evidence.waits)
    if any(wait.name == UNNAMED and not (wait.on_gpu or wait.group) for wait in waits):
        return ["torch keeps no record of collectives here, so a wait has no name"]
    return []


def _clauses(ranks: Iterable[int], phrase: Callable[[int], Phrase]) -> list[str]:
    """Return one clause for each group of ranks with the same phrase, the largest group first."""
    groups = group_ranks({rank: phrase(rank) for rank in ranks})
    ordered = sorted(groups.items(), key=lambda item: -len(item[1]))
    clauses = [name_ranks(group, *words) for words, group in ordered[:_CLAUSES]]
    if rest := [rank for _, group in ordered[_CLAUSES:] for rank in group]:
        clauses.append(f"and so on for {name_ranks(rest)}")
    return clauses


def _name(wait: Record, verdict: Verdict) -> str:
    """Name an operation, with its peer or with the detail that the verdict depends on."""
    if wait.kind == TRANSFER and wait.members and len(wait.members) == 1:
        tag = wait.lane.rpartition(" ")[2]
        side = "to" if wait.name.startswith("send") else "from"
        suffix = "" if tag in ("", "0") else f" (tag {tag})"
        return f"{wait.name} {side} rank {wait.members[0]}{suffix}"
    if verdict.reason.endswith("root") and wait.root is not None:
        return f"{wait.name} with root {wait.root}"
    if verdict.reason.endswith("size") and wait.shapes:
        return f"{wait.name} of {wait.dtype}{list(wait.shapes[0])}"
    if verdict.reason.endswith("cycle") and wait.members and wait.kind not in (TRANSFER, STORE):
        return f"{wait.name} among {name_ranks(wait.members)}"
    return wait.name


def _outside(rank: Rank, is_in_init: bool) -> Phrase:
    """Describe a rank that is not waiting. `is_in_init` means others wait in init_process_group."""
    at = _at(place_of(rank))
    if rank.state == hangs.PAUSED:
        text = rank.detail or f"stopped in the debugger{at}"
    elif rank.state == hangs.FINISHED:
        return "has finished", "have finished"
    elif rank.state == hangs.EXITING:
        text = f"stuck in exit{at}, after the script's end"
    elif rank.state in (hangs.SUSPENDED, hangs.UNRESPONSIVE):
        text = rank.detail + at
    elif rank.state == hangs.LOST:
        text = "lost"
    elif rank.state == hangs.STARTING and rank.detail:
        return "has not joined", "have not joined"
    elif rank.state == hangs.STARTING:
        text = "still starting"
    elif is_in_init:
        return f"has not reached it, and is{at}", f"have not reached it, and are{at}"
    else:
        text = f"outside communication{at}"
    return f"is {text}", f"are {text}"


def _at(frame: Frame | None) -> str:
    return f" at {short_place(frame.file, frame.line)}" if frame else ""
