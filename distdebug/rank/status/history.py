"""Answers with the rank's history: its log, and from the flight recorder what C++ has started."""

from __future__ import annotations

from collections import Counter

from distdebug.model import counters
from distdebug.model.hang_evidence import COLLECTIVE
from distdebug.model.history import MAX_CALLS, Call, History
from distdebug.rank.c10d import call_log, flight_recorder, groups
from distdebug.rank.status import history_log


def take() -> History:
    logged = history_log.read()
    if not groups.is_followed or not _has_native_calls(logged):
        return logged._replace(has_native_calls=True)
    sites, calls = {site: index for index, site in enumerate(logged.sites)}, list(logged.calls)
    own = [(logged.sites[call.site], call.number) for call in calls]
    seen = {
        (site.group, number) for site, number in own if site.generation == history_log.generation
    }
    since = calls[0].time_ns if len(calls) == MAX_CALLS else 0
    known, counts = groups.by_name(), Counter[int]()
    records = [r for r in flight_recorder.whole() if r.kind == COLLECTIVE and r.group in known]
    # A site's calls can be counted only if the recorder still has its group's first one.
    from_start = {record.counter for record in records if record.number == 1 and not since}
    for record in records:
        if (
            record.number
            and (record.counter, record.number) not in seen
            and record.started_ns >= since
        ):
            site = history_log.group_site(known[record.group], record.name, record.on_gpu)
            site = site._replace(stack=(record.started_at,) if record.started_at else ())
            counts[index := sites.setdefault(site, len(sites))] += 1
            count = counts[index] if record.counter in from_start else None
            shape = tuple(record.shapes[0]) if record.shapes else ()
            calls.append(
                Call(record.started_ns, index, count, record.number, record.dtype, shape, True)
            )
    totals = [*logged.counts, *[0] * (len(sites) - len(logged.counts))]
    for call in calls:
        if call.is_native and call.total:
            totals[call.site] = call.total
    calls.sort(key=lambda call: call.time_ns)
    return History(list(sites), totals, calls[-MAX_CALLS:], logged.new_groups, bool(records))


def _has_native_calls(logged: History) -> bool:
    """Whether any group has run more collectives than the log has. Reading a recorder is slow."""
    totals: Counter[str] = Counter()
    for site, count in zip(logged.sites, logged.counts, strict=True):
        if site.generation == history_log.generation and site.peer is None:
            totals[site.group] += count
    issued = call_log.issued()
    names = (counters.of_group(n, on_gpu) for n in groups.by_name() for on_gpu in (False, True))
    return any(issued.get(name, 0) > totals[name] for name in names)
