"""Decides which ranks of an ending job are cleaning up, and so are worth waiting for.

A rank that has acted on its signal is cleaning up, unless the debugger holds it, or it waits for a
rank that is not cleaning up. Acting includes a handler that only sets a flag: the script then
finishes its step, with its peers, before it saves.
"""

from __future__ import annotations

import signal
from collections.abc import Mapping, Set
from typing import NamedTuple

from distdebug.diagnosis import waits
from distdebug.model.snapshot import Snapshot


class Sighting(NamedTuple):
    """What is known of one living process, some time after it was told to stop."""

    number: int | None  # the signal, or None if the process has had none
    before: Snapshot | None  # its first answer, normally from just before the signal
    now: Snapshot | None  # None if it does not answer: the GIL is held, or Python is shutting down
    has_ended: bool = False  # the script is over, and exit handlers or threads remain
    has_progressed: bool = False  # it has communicated since the last sighting


def cleaning_up(ranks: Mapping[int, Sighting], world_size: int) -> set[int]:
    """The ranks that are working on their clean-up, or waiting in it for ranks that are."""
    snapshots = {rank: each.now for rank, each in ranks.items() if each.now is not None}
    willing = {rank for rank, each in ranks.items() if is_leaving(each)}
    blocked = {r for r, now in snapshots.items() if now.blocked_in and not ranks[r].has_progressed}
    found = willing - blocked
    needs = {rank: waits.awaited(rank, snapshots, world_size) for rank in willing - found}
    while more := {
        rank
        for rank in willing - found
        if _can_go_on(rank, needs[rank], snapshots, willing, busy=found)
    }:
        found |= more
    return found


def is_leaving(seen: Sighting) -> bool:
    """Whether a process is on its own way out, leaving aside what it may wait for."""
    if seen.now is not None and (seen.now.is_held or _only_joins_children(seen.now)):
        return False
    if seen.has_ended:
        return True
    if seen.before is None:
        return False  # it has never answered, so it is stuck in native code
    if seen.number in seen.before.ignored_signals:
        return False
    if seen.now is None or seen.now.is_unwinding:
        return True
    if seen.number != signal.SIGINT:
        return seen.number is not None  # only a script that handles SIGTERM outlives it
    # KeyboardInterrupt moves a script on, unless a native call keeps it from being raised.
    return seen.number in seen.before.handled_signals or seen.now.stack != seen.before.stack


def out_of_time(grace: float) -> str:
    """How a sentence goes on that begins with `rank 0 was cut off`."""
    return f"after {grace:g} s, while cleaning up; a larger --grace gives more time"


def _can_go_on(
    rank: int,
    needed: Set[int],
    snapshots: Mapping[int, Snapshot],
    willing: Set[int],
    busy: Set[int],
) -> bool:
    wait = snapshots[rank].blocked_in
    assert wait is not None
    if not wait.names_peers:
        return bool(busy)  # any rank may set a key in the store
    if needed:
        return needed <= busy or _is_being_transferred(rank, needed, snapshots, willing)
    # Every peer has arrived. The call is under way if it is the same call on all of them.
    others = {peer: snapshots.get(peer, Snapshot()).blocked_in for peer in wait.peers or ()}
    return all(
        peer in busy or (peer in willing and other is not None and other.name == wait.name)
        for peer, other in others.items()
    )


def _is_being_transferred(
    rank: int, needed: Set[int], snapshots: Mapping[int, Snapshot], willing: Set[int]
) -> bool:
    """Whether a rank is in a send or a receive, and its one peer is in the other half of it."""
    own = snapshots[rank].blocked_in
    other = snapshots.get(min(needed), Snapshot()).blocked_in
    if own is None or other is None or len(needed) > 1 or not needed <= willing:
        return False
    orders = ((own.name, other.name), (other.name, own.name))
    is_pair = any("send" in first and "recv" in second for first, second in orders)
    return is_pair and rank in (other.peers or (rank,))


def _only_joins_children(snapshot: Snapshot) -> bool:
    """Whether multiprocessing waits at the exit for children, which nobody has told to stop."""
    return any(
        frame.function == "_exit_function" and frame.file.endswith("multiprocessing/util.py")
        for frame in snapshot.stack
    )
