"""Words what --check-replicas has found, with the reason where the ranks' reports show one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from distdebug.diagnosis.replicas import GRADIENT, SETTING, WEIGHT, Difference
from distdebug.model.module_paths import folded
from distdebug.model.ranks import group_ranks, name_ranks
from distdebug.model.replicas import BYPASSED, NEEDS_ALL, NO_SYNC, Checksums, Start

_MAX_NAMED = 4
_DIFFERENT_STEPS = "the ranks have taken different numbers of steps"


class Parting(NamedTuple):
    """What the user is told."""

    headline: str
    details: list[str]
    culprits: list[int]  # empty if no rank is more likely to be wrong than the others


class Evidence(NamedTuple):
    """The ranks' reports of the step in question, and what is known from before."""

    reports: Mapping[int, Checksums]
    starts: Mapping[int, Start]
    usual_backwards: Mapping[int, int]  # each rank's count in the step before


def name_paths(paths: Iterable[str]) -> str:
    """List parameters in one line. Repeated layers count once."""
    unique = list(dict.fromkeys(paths))
    repeats = Counter(map(folded, unique))
    firsts = {folded(path): path for path in reversed(unique)}
    names = [f"{key} ({n} times)" if n > 1 else firsts[key] for key, n in repeats.items()]
    others = sum(list(repeats.values())[_MAX_NAMED:])
    return ", ".join(names[:_MAX_NAMED]) + (f" and {others} more" if others else "")


def of_differences(differences: Sequence[Difference], evidence: Evidence) -> Parting:
    first = min(differences, key=lambda each: (WEIGHT, GRADIENT, SETTING).index(each.what))
    involved = {rank for side in first.sides for rank in side}
    reports = {rank: each for rank, each in evidence.reports.items() if rank in involved}
    report = reports[first.sides[0][0]]
    when = "before the first step" if report.start else _at(report.step)
    has_majority = len(first.sides[0]) > len(first.sides[1])
    odd = sorted(involved - set(first.sides[0])) if has_majority else []
    reason, blamed = _reason(differences, evidence._replace(reports=reports))
    between = " | ".join(map(name_ranks, first.sides[:_MAX_NAMED]))
    if has_majority:
        between = f"{name_ranks(odd, 'differs', 'differ')} from {name_ranks(first.sides[0])}"
    elif len(first.sides) == len(involved):
        between = f"{name_ranks(involved)} differ from each other"
    details = [
        f"  {title:9}  {name_paths(each.name for each in differences if each.what == what)}"
        for what, title in ((WEIGHT, "weights"), (GRADIENT, "gradients"), (SETTING, "settings"))
        if any(each.what == what for each in differences)
    ]
    details.append(f"  {'ranks':9}  {between}, at {report.place}")
    return Parting(f"the replicas parted {when}: {reason}", details, blamed or odd)


def of_missing_step(
    report: Checksums, stepped: Iterable[int], absent: Mapping[int, str]
) -> Parting:
    """`absent` says what each rank that has not taken the step is doing."""
    details = [f"  {name_ranks(stepped)} took that step at {report.place}"]
    details += [
        f"  {name_ranks(ranks)} did not, and {doing}"
        for doing, ranks in list(group_ranks(absent).items())[:_MAX_NAMED]
    ]
    headline = f"the replicas parted {_at(report.step)}: {_DIFFERENT_STEPS}"
    return Parting(headline, details, sorted(absent))


def _at(step: int | None) -> str:
    return "in this step" if step is None else f"at step {step}"


def _reason(differences: Sequence[Difference], evidence: Evidence) -> tuple[str, list[int]]:
    """The likeliest reason, and the ranks that it blames."""
    reports = evidence.reports
    if setting := next((each for each in differences if each.what == SETTING), None):
        is_complete = all(side[0] in reports for side in setting.sides)
        values = (
            f"{reports[side[0]].settings.get(setting.name)} on {name_ranks(side)}"
            for side in setting.sides[:_MAX_NAMED]
        )
        how = f"is {', and '.join(values)}" if is_complete else "differs"
        return f"the optimizer's {setting.name} {how}", []
    if any(each.start for each in reports.values()):
        return "parameters that must be equal were initialised or loaded differently", []
    if not (gradients := [each for each in differences if each.what == GRADIENT]):
        return (
            "the gradients and settings are equal, so the optimizer's state differs, or the "
            "script has changed weights on some ranks"
        ), []
    found = _from_backwards(evidence) or _from_ddp(evidence, len(gradients))
    if found is not None:
        return found
    if any(each.ddp for each in reports.values()) and any(each.is_marked for each in gradients):
        return "the gradients differ after DDP's all_reduce; does the script change them?", []
    reason = "the gradients differ; is an all_reduce missing?"
    if not evidence.usual_backwards and not any(each.is_marked for each in gradients):
        reason += " If these are shards, every rank has initialised them alike"
    return reason, []


def _from_backwards(evidence: Evidence) -> tuple[str, list[int]] | None:
    counts = {rank: each.backwards for rank, each in evidence.reports.items()}
    if len(set(counts.values())) == 1:
        return None
    if evidence.usual_backwards:
        odd = [r for r, count in counts.items() if count != evidence.usual_backwards.get(r, count)]
    else:
        odd = [rank for rank, count in counts.items() if not count]
    calls = ", and ".join(
        f"{_times(count)} on {name_ranks(ranks)}"
        for count, ranks in list(group_ranks(counts).items())[:_MAX_NAMED]
    )
    calls = f"for this step, backward ran {calls}"
    if not odd or len(odd) == len(counts):
        return None if evidence.usual_backwards else (calls, [])
    if counts[odd[0]] == min(counts.values()):
        return f"{name_ranks(odd, 'has', 'have')} skipped a backward: {calls}", odd
    return f"{_DIFFERENT_STEPS}; {name_ranks(odd, 'has', 'have')} skipped one: {calls}", odd


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")


def _from_ddp(evidence: Evidence, differing: int) -> tuple[str, list[int]] | None:
    reports, nothing = evidence.reports, "DDP reduced nothing in this backward"
    for state, why in (
        (BYPASSED, "the script called the wrapped module, and not the DDP wrapper"),
        (NO_SYNC, "the step's last forward ran under no_sync()"),
    ):
        if ranks := [rank for rank, each in reports.items() if each.ddp == state]:
            is_all = len(ranks) == len(reports)
            return f"{nothing}: {why}{'' if is_all else f', on {name_ranks(ranks)}'}", (
                [] if is_all else ranks
            )
    missing = {
        rank: [
            p.path
            for p, g in zip(evidence.starts[rank].parameters, each.gradients, strict=True)
            if g is None and p.is_trained
        ]
        for rank, each in reports.items()
    }
    everywhere = set.intersection(*map(set, missing.values()))
    if ranks := [rank for rank, own in missing.items() if set(own) - everywhere]:
        names = name_paths(p for p in missing[ranks[0]] if p not in everywhere)
        return f"{names} got no gradient on {name_ranks(ranks)}", ranks if len(ranks) < len(
            reports
        ) else []
    rank, report = next(iter(reports.items()))
    if everywhere and report.ddp == NEEDS_ALL:
        is_none_reduced = differing == sum(each is not None for each in report.gradients)
        what = nothing if is_none_reduced else "DDP did not finish reducing in this backward"
        return (
            f"{what}: {name_paths(missing[rank])} got no gradient, and DDP waits for every "
            "parameter unless it has find_unused_parameters=True"
        ), []
    return None
