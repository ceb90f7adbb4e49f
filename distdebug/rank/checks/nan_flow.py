"""Follows NaN and Inf from tensor to tensor. It knows only ranges of bytes, and needs no torch.

Values are followed by storage, so views, saved tensors and DDP's buckets need no special case.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from distdebug.model.non_finite import COMPUTED, CONSTANT, INF, NAN, UNSEEN, Transfer

HAS_NAN, HAS_PLUS_INF, HAS_MINUS_INF = 1, 2, 4  # a tensor's flags


class Event(NamedTuple):
    """The appearance of a NaN or an Inf. nan_sites.py makes an Origin of it."""

    kind: str
    how: str
    site: Any  # it has an `order`
    transfer: Transfer | None = None


class Span(NamedTuple):
    """A range of a storage that has such values. With no flags, one that has not been read yet."""

    start: int
    stop: int
    flags: int
    events: tuple[Event, ...]


class Memory:
    """What is known about one storage."""

    __slots__ = ("is_receiving", "measured", "period", "spans")

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.is_receiving = False  # a collective has written it, and nothing has read it since
        self.period = -1  # the period to which `measured` applies
        self.measured: set[tuple[int, int]] = set()  # the ranges whose flags have been taken


class Region(NamedTuple):
    """The bytes of one tensor."""

    memory: Memory
    start: int
    stop: int
    is_dense: bool  # the tensor has every byte between the two


def flags_of(low: float, high: float) -> int:
    """The flags of a tensor with this minimum and maximum."""
    if math.isnan(low) or math.isnan(high):
        return HAS_NAN
    return HAS_PLUS_INF * (high == math.inf) + HAS_MINUS_INF * (low == -math.inf)


def kind_of(flags: int) -> str:
    return NAN if flags & HAS_NAN else INF


def arrived(region: Region, how: str, site: Any, transfer: Transfer | None = None) -> None:
    """Values have come that cannot be read yet, or need never be. `found` may meet them later."""
    _clear(region)
    region.memory.spans.append(
        Span(region.start, region.stop, 0, (Event("", how, site, transfer),))
    )


def found(flags: int, region: Region, site: Any, suspects: Sequence[Region] = ()) -> Span | None:
    """A tensor has these flags, though no operator has just written it. Returns their span.

    `suspects` are the tensors from which code outside torch may have computed this one.
    """
    if not flags:
        if region.is_dense:
            _clear(region, keeps_unread=True)
        return None
    known = worst([region])
    if known is not None and (known.flags & HAS_NAN or not flags & HAS_NAN):
        return known
    events = _as_arrived(flags, [region]) or _inherited(flags, worst([region, *suspects]))
    return _add(region, flags, events or (Event(kind_of(flags), UNSEEN, site),))


def written(
    flags: int, region: Region, site: Any, inputs: Sequence[Region], how: str = COMPUTED
) -> Span | None:
    """An operator has written a tensor with these flags. Returns their span.

    `how` is UNSEEN for an operator that only picks values from inputs that were not measured.
    """
    if not flags:
        if region.is_dense and region.memory.spans:
            _clear(region)
        return None
    source = worst(inputs)
    events = _inherited(flags, source) or (_as_arrived(flags, inputs) if how == UNSEEN else ())
    if not events:
        is_from_inf = source is not None and flags & HAS_NAN and how != CONSTANT
        earlier = source.events if source and is_from_inf else ()
        events = (*earlier, Event(kind_of(flags), how, site))
    _clear(region)
    return _add(region, flags, events)


def worst(regions: Sequence[Region]) -> Span | None:
    """The span in these tensors that best explains a bad result: a NaN first, and a mask last."""
    spans = [span for region in regions for span in _overlapping(region) if span.flags]
    return min(spans, key=suspicion, default=None)


def suspicion(span: Span) -> tuple[bool, bool, bool, int]:
    """A key that sorts the likelier causes first."""
    first = span.events[0]
    is_minus_inf = span.flags == HAS_MINUS_INF
    return not span.flags & HAS_NAN, first.how == CONSTANT, is_minus_inf, first.site.order


def _inherited(flags: int, source: Span | None) -> tuple[Event, ...]:
    """The source's events, if it has the same kind of value. A NaN may have hidden an Inf."""
    if source is None:
        return ()
    if flags & HAS_NAN:
        return source.events if source.flags & HAS_NAN else ()
    return tuple(event for event in source.events if event.kind == INF)


def _as_arrived(flags: int, regions: Sequence[Region]) -> tuple[Event, ...]:
    unread = [span for region in regions for span in _overlapping(region) if not span.flags]
    latest = max(unread, key=lambda span: span.events[0].site.order, default=None)
    return () if latest is None else (latest.events[0]._replace(kind=kind_of(flags)),)


def _overlapping(region: Region) -> list[Span]:
    return [s for s in region.memory.spans if s.start < region.stop and region.start < s.stop]


def _add(region: Region, flags: int, events: tuple[Event, ...]) -> Span:
    region.memory.spans.append(span := Span(region.start, region.stop, flags, events))
    return span


def _clear(region: Region, keeps_unread: bool = False) -> None:
    """Take a range out of the spans. An unread span is not cut, which keeps the list short."""
    memory, start, stop, _ = region
    kept = []
    for span in memory.spans:
        is_covered = start <= span.start and span.stop <= stop
        if span.stop <= start or stop <= span.start:
            kept.append(span)
        elif not span.flags:
            kept += [span] if keeps_unread or not is_covered else []
        else:
            kept += [span._replace(stop=start)] if span.start < start else []
            kept += [span._replace(start=stop)] if stop < span.stop else []
    memory.spans = kept
