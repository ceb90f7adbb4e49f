"""Builds the wait-for graph from hang evidence: which peers each waiting rank needs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from typing import NamedTuple

from distdebug.model import counters
from distdebug.model.hang_evidence import COLLECTIVE, MAKER, TRANSFER, HangEvidence, Record

# The first match wins, so "allreduce" must come before "reduce", which it contains.
_FAMILIES = (
    "barrier",
    "allreduce",
    "allgather",
    "reducescatter",
    "alltoall",
    "broadcast",
    "gather",
    "scatter",
    "reduce",
)
_ROOTED = ("broadcast", "gather", "scatter", "reduce")
# The families of collectives to which every rank gives a tensor of the same size.
SAME_SIZE = ("allreduce", "broadcast", "reduce")


class Needs(NamedTuple):
    """The peers that a waiting rank certainly needs, and those that it may need."""

    missing: frozenset[int]  # peers that have not done their part
    doubtful: frozenset[int]  # peers that may not have, or of which any one would do


def family(record: Record) -> str:
    """Return the name that all spellings of an operation share, or "" if it is unknown."""
    return family_of(record.operation or record.name)


def can_end_early(name: str) -> bool:
    """Whether one rank can finish its part in this operation before another has begun."""
    return family_of(name) in _ROOTED or name.startswith(("send", "recv"))


def family_of(name: str) -> str:
    squeezed = name.replace("_", "").lower()
    return next((known for known in _FAMILIES if known in squeezed), "")


def needs_of(rank: int, evidence: Mapping[int, HangEvidence], world_size: int) -> Needs:
    found: dict[bool | None, set[int]] = {True: set(), False: set(), None: set()}
    for wait in evidence[rank].waits:
        for peer in range(world_size) if wait.members is None else wait.members:
            if peer != rank and peer < world_size:
                found[_has_arrived(wait, evidence[rank], evidence.get(peer))].add(peer)
    return Needs(frozenset(found[False]), frozenset(found[None] - found[False]))


def is_queued(wait: Record, peer: HangEvidence) -> bool:
    """Whether the peer has started its part, but its GPU cannot begin that yet."""
    if wait.is_connecting or wait.number is None:  # to connect, only the peer's host is needed
        return False
    key = (counters.at_peer(wait.counter), wait.number)
    return any(r.is_queued and (r.counter, r.number) == key for r in peer.records)


def _has_arrived(wait: Record, waiter: HangEvidence, peer: HangEvidence | None) -> bool | None:
    """Whether the peer has done its part in `wait`; None if the evidence cannot tell."""
    if peer is not None and peer.is_partial:
        if wait.on_gpu:  # the peer may be waiting for this very operation, with the GIL held
            return _has_matched(wait, peer) or None
        peer = None
    if peer is not None and wait.on_gpu and wait.number is not None:
        if is_queued(wait, peer):
            return False
        if (has_matched := _has_matched(wait, peer)) is not None:
            return has_matched
    if wait.kind == COLLECTIVE:
        return _is_in_collective(wait, peer or HangEvidence())
    if wait.kind == TRANSFER and wait.members is not None and len(wait.members) == 1:
        return peer is not None and _has_matched(wait, peer)
    if wait.kind == MAKER:
        return peer is not None and (
            any(own.name == wait.name for own in peer.waits)
            or peer.groups_made >= max(waiter.groups_made, 1)
        )
    return None


def _is_in_collective(wait: Record, peer: HangEvidence) -> bool | None:
    unfinished = [r for r in (*peer.waits, *peer.records) if not r.is_done]
    if not wait.group:  # torch has no flight recorder, and the stack does not show the group
        return None if unfinished else False
    if (has_matched := _has_matched(wait, peer)) is not None:
        return has_matched
    is_in_group = any(r.kind == COLLECTIVE and r.counter == wait.counter for r in unfinished)
    if is_in_group:
        return True
    # The peer can finish its part in a rooted collective before another rank has even begun.
    may_have_passed = family(wait) in _ROOTED or any(
        not r.group for r in peer.waits if r.kind == COLLECTIVE
    )
    return None if may_have_passed else False


def _has_matched(wait: Record, peer: HangEvidence) -> bool | None:
    return counters.has_matched(wait.counter, wait.number, peer.issued)


def reach(edges: Mapping[int, Set[int]]) -> dict[int, set[int]]:
    """Return, for each rank, all the ranks that it waits for, directly or through others."""
    masks = {rank: sum(1 << peer for peer in peers) for rank, peers in edges.items()}
    for middle in masks:
        for rank, mask in masks.items():
            if mask >> middle & 1:
                masks[rank] = mask | masks[middle]
    return {rank: set(_bits(mask)) for rank, mask in masks.items()}


def _bits(mask: int) -> Iterable[int]:
    return (bit for bit in range(mask.bit_length()) if mask >> bit & 1)
