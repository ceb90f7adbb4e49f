"""Joins the ranks' traces of a NaN or an Inf across collectives, and words the report."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from distdebug.model import non_finite
from distdebug.model.non_finite import (
    CONSTANT,
    GRADIENTS,
    INF,
    LAST_SCALAR,
    NAN,
    RECEIVED,
    Finding,
    Origin,
    StopPoint,
    Trace,
    Transfer,
)
from distdebug.model.ranks import name_ranks

# The trace of what each rank has sent in a call, by the call's key. Only bad values are listed.
Sent = Mapping[tuple[str, int], Mapping[int, Trace]]
HasChecked = Callable[[int, Transfer], bool]  # whether Sent is complete for a rank and a call

_ORDER = (non_finite.OUTPUT, non_finite.LOSS, GRADIENTS, non_finite.WEIGHTS, LAST_SCALAR)
_MAX_ROWS = 3  # for each of Inf and NaN
_MAX_TRANSFERS_NAMED = 3


class Source(NamedTuple):
    """An origin on some rank, and the way from there to a finding."""

    rank: int
    origin: Origin
    route: tuple[str, ...]  # the calls that carried the value, in order
    mask: Origin | None = None  # the constant Inf from which this NaN was computed
    unheard: tuple[int, ...] = ()  # for a RECEIVED value: senders that have not said what they sent


class Report(NamedTuple):
    """What the user is told."""

    lines: list[str]
    culprits: list[int]
    headline: str  # what the first of the culprits has done
    stops: dict[int, StopPoint]  # for `restart origin`, by rank
    is_complete: bool  # False if a rank has yet to say what it has sent


def explain(findings: Mapping[int, Finding], sent: Sent, has_checked: HasChecked) -> Report:
    ranks = sorted(
        findings, key=lambda r: (findings[r].step or 0, _ORDER.index(findings[r].reached), r)
    )
    first = findings[ranks[0]]
    seen: set[tuple[int, tuple[str, int]]] = set()
    sources = [
        source
        for rank in ranks
        if findings[rank].step == first.step
        for source in _sources(rank, findings[rank].trace, sent, has_checked, seen)
    ]
    rows = [row for kind in (INF, NAN) for row in _rows(sources, kind)]
    cause = rows[0]
    culprits = sorted({source.rank for source in cause})
    own = min(cause, key=lambda source: source.rank)
    what = f"{'an' if own.origin.kind == INF else 'a'} {own.origin.kind}"
    return Report(
        [_headline(ranks[0], first, cause[0], culprits), *_table(rows, first.step)],
        culprits,
        f"{what} from {own.origin.place} has reached {_target(first)}",
        {source.rank: source.origin.stop for source in reversed(cause) if source.origin.stop},
        not any(source.unheard for source in sources),
    )


def _sources(
    rank: int,
    trace: Trace,
    sent: Sent,
    has_checked: HasChecked,
    seen: set[tuple[int, tuple[str, int]]],
) -> list[Source]:
    """Follow a trace back through its senders. The way can be thousands of calls long."""
    found: list[Source] = []
    waiting: list[tuple[int, Trace, tuple[str, ...]]] = [(rank, trace, ())]
    for rank, (first, *later), route in waiting:
        is_mask = first.how == CONSTANT and bool(later)
        found += [Source(rank, each, route, first if is_mask else None) for each in later]
        if (transfer := first.transfer) is None:
            found += [] if is_mask else [Source(rank, first, route)]
            continue
        senders = {r: t for r, t in sent.get(transfer.key, {}).items() if r in transfer.senders}
        if not senders:
            unheard = tuple(r for r in transfer.senders if not has_checked(r, transfer))
            found.append(Source(rank, first, route, unheard=unheard))
        elif first.kind == NAN and all(each[-1].kind == INF for each in senders.values()):
            found += [Source(rank, first, route)] if _reduces(transfer) else []  # Inf - Inf
        onward = route if transfer.name in route else (transfer.name, *route)
        waiting += [
            (r, senders[r], onward) for r in sorted(senders) if (r, transfer.key) not in seen
        ]
        seen.update((sender, transfer.key) for sender in senders)
    return found


def _reduces(transfer: Transfer) -> bool:
    return "reduce" in transfer.name


def _rows(sources: list[Source], kind: str) -> list[list[Source]]:
    """The sources of one kind, grouped by their place, and the earliest first."""
    own = [source for source in sources if source.origin.kind == kind]
    if kind == INF and any(source.origin.kind == NAN for source in sources):
        own = [source for source in own if source.origin.how != CONSTANT]  # another rank's mask
    rows: dict[object, list[Source]] = {}
    for source in sorted(own, key=lambda s: (s.origin.step or 0, s.origin.order, s.rank)):
        origin = source.origin
        rows.setdefault((origin.place, origin.operator, origin.module, origin.how), []).append(
            source
        )
    return list(rows.values())[:_MAX_ROWS]


def _target(finding: Finding) -> str:
    return "a scalar" if finding.reached == LAST_SCALAR else f"the {finding.reached}"


def _headline(rank: int, finding: Finding, cause: Source, culprits: list[int]) -> str:
    text = f"rank {rank}'s {finding.reached} became {finding.kind}"
    if finding.reached == LAST_SCALAR:
        text = f"before rank {rank} failed, it computed a scalar that was {finding.kind}"
    if finding.step is not None and finding.reached != non_finite.OUTPUT:
        text += f" at step {finding.step}"
    if route := cause.route[:_MAX_TRANSFERS_NAMED]:
        text += f", through {' and then '.join(route)}, from {name_ranks(culprits)}"
    if finding.reached == GRADIENTS:
        text += (
            f". GradScaler has skipped {finding.skipped_steps} steps in a row, "
            f"and its scale has fallen to {finding.scale:g}"
        )
    return text


def _table(rows: list[list[Source]], step: int | None) -> list[str]:
    cells, kinds = [], set()
    for row in rows:
        origin = row[0].origin
        title = f"{'also' if origin.kind in kinds else 'first'} {origin.kind}"
        kinds.add(origin.kind)
        ranks = name_ranks({source.rank for source in row})
        cells.append((title, ranks, origin.place, _where(row[0], step)))
    widths = [max(len(row[column]) for row in cells) for column in range(3)]
    return ["  " + "  ".join([*map(str.ljust, row, widths), row[3]]) for row in cells]


def _where(source: Source, step: int | None) -> str:
    """`step` is that of the finding. An origin's step is named only if it is another."""
    origin = source.origin
    parts = [_how(source)]
    parts += [f"at {origin.library_place}"] if origin.library_place else []
    parts += [f"in {origin.module}"] if origin.module else []
    parts += (
        [f"at step {origin.step}"]
        if None not in (step, origin.step) and step != origin.step
        else []
    )
    parts += [f"from the mask of {source.mask.place}"] if source.mask else []
    return ", ".join(parts)


def _how(source: Source) -> str:
    origin, transfer = source.origin, source.origin.transfer
    if origin.how == RECEIVED and transfer is not None:
        if source.unheard or not transfer.senders:
            senders = name_ranks(source.unheard) if source.unheard else "another rank"
            return f"received by {transfer.name}; what {senders} sent is unknown"
        if _reduces(transfer) and origin.kind == INF:
            return f"in {transfer.name}, which has overflowed though every rank sent finite values"
        return f"in {transfer.name}"
    return {
        CONSTANT: f"as a constant, in {origin.operator}",
        non_finite.DATA: "in the input data",
        non_finite.UNINITIALIZED: (
            f"in memory from {origin.operator}, which no torch operator has written"
        ),
        non_finite.UNSEEN: f"found at {origin.operator}, in values that no torch operator has made",
    }.get(origin.how, f"in {origin.operator}")
