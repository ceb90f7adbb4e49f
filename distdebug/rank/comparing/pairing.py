"""Pairs the entries of two recordings by their names, in the order that the reference ran."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from distdebug.model.recording import (
    BACKWARD,
    FORWARD,
    GRADIENT,
    INPUT,
    UPDATE,
    WEIGHTS,
    Entry,
    Index,
)
from distdebug.rank.recording.reading import Listed

_OF_MODULES = (INPUT, FORWARD, BACKWARD)


class Key(NamedTuple):
    """What all ranks' and all microbatches' entries of one tensor have in common."""

    step: int
    phase: str
    name: str
    slot: str
    nth: int


Grouped = dict[Key, list[Listed]]


class Pairing(NamedTuple):
    """Both recordings' entries by key."""

    reference: Grouped
    job: Grouped
    keys: list[Key]  # those in both, in order
    unpaired: list[Key]


def pair(reference: Sequence[Index], job: Sequence[Index]) -> Pairing:
    theirs = grouped(reference)
    weights = [listed[0].entry for key, listed in theirs.items() if key.phase == WEIGHTS]
    is_alike = [_weight_names(each) for each in reference] == [_weight_names(each) for each in job]
    own: Grouped = {}
    unpaired: dict[Key, None] = {}
    renamings = [{} if is_alike else _renaming(_weights(index), weights) for index in job]
    held = [
        frozenset(_new_name(name, renamed) for name in _weight_names(index))
        for index, renamed in zip(job, renamings, strict=True)
    ]
    for index, renamed, own_weights in zip(job, renamings, held, strict=True):
        partial = set() if is_alike or len(set(held)) == 1 else _partly_held(own_weights, weights)
        for entry in index.entries:
            name = _new_name(entry.name, renamed)
            key = _key(entry)._replace(name=entry.name if name is None else name)
            if name is None or (entry.phase in _OF_MODULES and name in partial):
                unpaired[key] = None
            else:
                _add(own, key, Listed(index.header.rank, entry))
    steps = {key.step for key in own} & {key.step for key in theirs}
    keys = sorted(theirs.keys() & own.keys(), key=lambda key: (key.step, _time(theirs[key], key)))
    unpaired |= dict.fromkeys(k for k in (*theirs, *own) if (k in theirs) != (k in own))
    return Pairing(theirs, own, keys, [key for key in unpaired if key.step in steps or not steps])


def grouped(indexes: Sequence[Index]) -> Grouped:
    found: Grouped = {}
    for index in indexes:
        for entry in index.entries:
            _add(found, _key(entry), Listed(index.header.rank, entry))
    return found


def _key(entry: Entry) -> Key:
    return Key(entry.step, entry.phase, entry.name, entry.slot, entry.nth)


def _add(found: Grouped, key: Key, listed: Listed) -> None:
    """Of two entries from one call, as when two optimizers step a parameter, keep the later."""
    own = found.setdefault(key, [])
    if own and (own[-1].rank, own[-1].entry.call) == (listed.rank, listed.entry.call):
        own.pop()
    own.append(listed)


def _time(listed: list[Listed], key: Key) -> tuple[int, int]:
    """Stages record their parameters at different times, so those go by their phase first."""
    position = {WEIGHTS: 0, GRADIENT: 2, UPDATE: 3}.get(key.phase, 1)
    return position, min(each.entry.time for each in listed)


def _weights(index: Index) -> list[Entry]:
    return [entry for entry in index.entries if entry.phase == WEIGHTS]


def _weight_names(index: Index) -> list[str]:
    return [entry.name for entry in _weights(index)]


def _renaming(own: Sequence[Entry], theirs: Sequence[Entry]) -> dict[str, str]:
    """The reference's names for a rank's modules, where equal weights show that they differ.

    A pipeline stage, or a rank's share of the experts, often numbers its layers from 0.
    """

    def content(entry: Entry) -> object:
        return entry.dtype, entry.shape, entry.checksum

    counts = Counter(map(content, theirs))
    by_content = {content(entry): entry.name for entry in theirs if counts[content(entry)] == 1}
    matches = [(e.name, by_content[content(e)]) for e in own if content(e) in by_content]
    if all(name == other for name, other in matches):
        return {}
    found: dict[str, str] = {}
    for name, other in matches:
        parts, others = name.split("."), other.split(".")
        while parts and others:
            found.setdefault(".".join(parts), ".".join(others))
            if parts.pop() != others.pop():
                break
    return found


def _new_name(name: str, renamed: Mapping[str, str]) -> str | None:
    """None for a numbered layer whose neighbours have new numbers, but which has no weights."""
    parts = name.split(".")
    for length in range(len(parts), 0, -1):
        if (known := renamed.get(".".join(parts[:length]))) is not None:
            return ".".join([known, *parts[length:]])
    container = name.rpartition(".")[0]
    has_moved_neighbour = any(
        old.rpartition(".")[0] == container and old != new for old, new in renamed.items()
    )
    return None if has_moved_neighbour and parts[-1].isdigit() else name


def _partly_held(held: frozenset[str | None], weights: Sequence[Entry]) -> set[str]:
    """The modules of which a stage lacks some parameter, and which so compute something else."""
    missing = (entry.name.split(".") for entry in weights if entry.name not in held)
    return {".".join(parts[:length]) for parts in missing for length in range(len(parts))}
