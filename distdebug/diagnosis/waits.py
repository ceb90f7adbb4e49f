"""Who waits for whom."""

from __future__ import annotations

from collections.abc import Mapping, Set

from distdebug.model.snapshot import Operation, Snapshot


def waits_of(snapshot: Snapshot) -> list[Operation]:
    return [wait for wait in (snapshot.blocked_in, *snapshot.other_waits) if wait]


def awaited(rank: int, snapshots: Mapping[int, Snapshot], world_size: int) -> set[int]:
    """The ranks that have not yet done their part in what `rank` is waiting in."""
    missing: set[int] = set()
    for wait in waits_of(snapshots[rank]) if rank in snapshots else []:
        peers = range(world_size) if wait.peers is None else wait.peers
        missing.update(p for p in peers if p != rank and not _has_arrived(snapshots.get(p), wait))
    return missing


def needed_among(
    rank: int, held: Set[int], snapshots: Mapping[int, Snapshot], world_size: int
) -> set[int]:
    """The held ranks that `rank` waits for, itself or through ranks that are waiting too."""
    seen, queue = {rank}, [rank]
    for waiter in queue:
        for peer in awaited(waiter, snapshots, world_size) - seen:
            seen.add(peer)
            if peer not in held:
                queue.append(peer)
    return (seen - {rank}) & held


def stranded(
    exited: Set[int], snapshots: Mapping[int, Snapshot], world_size: int
) -> dict[int, set[int]]:
    """Ranks that wait only for ranks that have exited, each with those that it waits for."""
    found = {}
    for rank, snapshot in snapshots.items():
        wait = snapshot.blocked_in
        if wait is not None and wait.names_peers:
            missing = awaited(rank, {**snapshots, rank: Snapshot(blocked_in=wait)}, world_size)
            if missing and missing <= exited:
                found[rank] = missing
    return found


def _has_arrived(snapshot: Snapshot | None, wait: Operation) -> bool:
    if snapshot is None or not wait.group:
        return False
    return wait.group in snapshot.entered or any(w.group == wait.group for w in waits_of(snapshot))
