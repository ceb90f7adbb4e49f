"""Works out from the ranks' snapshots which ranks each one is waiting for."""

from __future__ import annotations

from collections.abc import Mapping, Set

from distdebug.diagnosis import graph
from distdebug.model import counters
from distdebug.model.snapshot import DESTROYING, Operation, Snapshot


def waits_of(snapshot: Snapshot) -> list[Operation]:
    return [wait for wait in (snapshot.blocked_in, *snapshot.other_waits) if wait]


def awaited(rank: int, snapshots: Mapping[int, Snapshot], world_size: int) -> set[int]:
    """Return the ranks that have not yet done their part in what `rank` is waiting in.

    On a GPU, a peer that has started its part can be held up by earlier operations in its stream.
    The ranks that those need are included, and `rank` itself can be one of them.
    """
    own = snapshots.get(rank, Snapshot())
    is_on_stream = own.blocked_in is not None and bool(own.blocked_in.counter)
    queue = [(rank, wait) for wait in (*waits_of(own), *(own.gpu_queue if is_on_stream else ()))]
    seen, missing = set(queue), set()
    for waiter, wait in queue:
        for peer in set(range(world_size) if wait.peers is None else wait.peers) - {waiter}:
            if not _has_arrived(snapshots.get(peer), wait):
                missing.add(peer)
            elif wait.counter:
                earlier = {(peer, each) for each in _queued_before(wait, snapshots[peer])} - seen
                seen |= earlier
                queue += earlier
    return missing


def needed_among(
    rank: int, held: Set[int], snapshots: Mapping[int, Snapshot], world_size: int
) -> set[int]:
    """Return the ranks in `held` that `rank` waits for, directly or through other waiting ranks."""
    seen, queue = {rank}, [rank]
    for waiter in queue:
        for peer in awaited(waiter, snapshots, world_size) - seen:
            seen.add(peer)
            if peer not in held:
                queue.append(peer)
    return (seen - {rank}) & held


def stranded(
    exited: Set[int],
    snapshots: Mapping[int, Snapshot],
    world_size: int,
    final_counts: Mapping[int, Mapping[str, int]] | None = None,
) -> dict[int, set[int]]:
    """Map each rank that waits only for exited ranks to the ranks that it waits for.

    `final_counts` has the number of GPU operations that each exited rank had started. It is needed
    because a rank that has sent its data can exit before a peer's busy GPU has received it.
    """
    found = {}
    for rank, snapshot in snapshots.items():
        wait = snapshot.blocked_in
        if wait is None or not wait.names_peers:
            continue
        missing = awaited(rank, {**snapshots, rank: Snapshot(blocked_in=wait)}, world_size)
        if wait.name == DESTROYING or graph.can_end_early(wait.name):
            for peer, issued in (final_counts or {}).items():
                if counters.has_matched(wait.counter, wait.number, issued, is_final=True):
                    missing.discard(peer)
        if missing and missing <= exited:
            found[rank] = missing
    return found


def _has_arrived(snapshot: Snapshot | None, wait: Operation) -> bool:
    if snapshot is None:
        return False
    if (
        has_matched := counters.has_matched(wait.counter, wait.number, snapshot.issued)
    ) is not None:
        return has_matched
    groups = (*snapshot.entered, *(other.group for other in waits_of(snapshot)))
    return bool(wait.group) and wait.group in groups


def _queued_before(wait: Operation, peer: Snapshot) -> tuple[Operation, ...]:
    """Return the operations that are ahead of the peer's side of `wait` in its GPU queue."""
    places = [(operation.counter, operation.number) for operation in peer.gpu_queue]
    place = (counters.at_peer(wait.counter), wait.number)
    return peer.gpu_queue[: places.index(place) if place in places else 0]
