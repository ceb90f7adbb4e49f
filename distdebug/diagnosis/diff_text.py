"""Words the result of `diff`: its report, the error along the model, and its JSON."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from distdebug.diagnosis import first_difference
from distdebug.diagnosis.first_difference import DIFFERS, SAME, Verdict
from distdebug.diagnosis.replicas_text import name_paths
from distdebug.model.measurements import COARSE_EPSILON, WORST_ERROR, Measurement, Summary
from distdebug.model.ranks import name_ranks
from distdebug.model.recording import BACKWARD, FORWARD, GRADIENT, INPUT, LOSS, UPDATE, WEIGHTS
from distdebug.model.snapshot import place_in_package

_BARS = "▁▂▃▄▅▆▇█"
_PICTURE_WIDTH = 60
_ROWS = {"forward": (INPUT, FORWARD, LOSS), "backward": (BACKWARD,), "gradients": (GRADIENT,)}
_WHERE = {
    WEIGHTS: "in the weights of {}",
    INPUT: "in the input of {}",
    FORWARD: "in the forward pass of {}",
    LOSS: "in the loss",
    BACKWARD: "in the backward pass of {}",
    GRADIENT: "in the gradient of {}",
    UPDATE: "in the update of {}",
}


class Result(NamedTuple):
    """All that a comparison has found. `names` are the reference's and the job's, for people."""

    verdict: Verdict
    measurements: Sequence[Measurement]
    summary: Summary
    names: tuple[str, str]
    has_run: bool  # `diff` has started both runs itself, so its options apply
    keeps_dropout: bool = False

    @property
    def compared(self) -> int:
        return len(self.measurements) - len(self.verdict.set_aside)

    @property
    def unpaired(self) -> int:
        return len(self.summary.unpaired) + len(self.verdict.set_aside)


_MOST_TERMS = 1e5  # a larger factor is no count of ranks or microbatches


def names_for(sizes: Sequence[int]) -> tuple[str, str]:
    reference, job = (f"{size} rank{'s' * (size > 1)}" for size in sizes)
    return ("the reference", "the job") if reference == job else (reference, job)


def headline(result: Result) -> str:
    verdict, (reference, job) = result.verdict, result.names
    if verdict.kind == SAME:
        count = len({each.step for each in result.measurements})
        rounding = "16-bit rounding" if result.summary.epsilon > COARSE_EPSILON else "rounding"
        how = f" beyond {rounding}" if any(each.error for each in result.measurements) else ""
        steps = f"{count} step{'s' * (count > 1)}"
        return f"no difference{how} between {job} and {reference} in {steps}"
    if verdict.kind == DIFFERS:
        verb = "differ" if job.endswith(" ranks") else "differs"
        return f"{job} first {verb} from {reference} {_place(verdict)}"
    return f"not comparable: {_why_not(result)[0]}"


def lines(result: Result) -> list[str]:
    verdict, details = result.verdict, []
    if verdict.first is not None and verdict.first.file and verdict.phase != WEIGHTS:
        details.append(
            f"{place_in_package(verdict.first.file, verdict.first.line)}  {verdict.first.source}"
        )
    if verdict.kind == DIFFERS:
        details += _explanation(verdict, result.summary.sizes[1])
    elif verdict.kind == SAME:
        details += _what_was_not_seen(result)
    else:
        details.append(_why_not(result)[1])
    if verdict.kind in (SAME, DIFFERS):
        details += picture(result)
    return [headline(result), *(f"  {line}" for line in (*details, *notes(result)))]


def as_json(result: Result) -> dict[str, Any]:
    verdict, first = result.verdict, None
    if verdict.kind == DIFFERS and (tensor := verdict.first) is not None:
        wrong = verdict.shown_by or tensor
        first = {
            "step": tensor.step,
            "phase": verdict.phase,
            "module": verdict.module,
            "ranks": list(wrong.ranks),
            "file": tensor.file,
            "line": tensor.line,
            "error": wrong.error,
            "tolerance": wrong.tolerance,
        }
    return json_of(verdict.kind, headline(result), first, result.compared, result.unpaired)


def json_of(
    kind: str, summary: str, first: object = None, compared: int = 0, unpaired: int = 0
) -> dict[str, Any]:
    found = {"verdict": kind, "summary": summary, "first": first}
    return {"schema": 1, **found, "compared": compared, "unpaired": unpaired}


def notes(result: Result) -> list[str]:
    found = [f"{result.compared} tensors compared, {result.unpaired} unpaired."]
    if aside := result.verdict.set_aside:
        names = name_paths(each.name or "the model" for each in aside)
        found[0] += (
            f" {len(aside)} of those fit no known layout, and changed no result: in {names}."
        )
    if sketched := sum(each.is_sketch for each in result.measurements):
        found.append(f"{sketched} were past the recording's budget, and were compared as sketches.")
    if result.summary.dropout_was_off:
        found.append("Dropout was turned off in both runs; --keep-dropout leaves it on.")
    if result.summary.guessed and result.verdict.kind == SAME:
        found.append(
            f"The shards of {name_paths(result.summary.guessed)} were joined in rank order."
        )
    return found


def size_of(error: float) -> str:
    return "infinite" if error >= WORST_ERROR else f"{error:.2g}"


def _place(verdict: Verdict) -> str:
    step = verdict.first.step if verdict.first else 0
    more = f" and {len(verdict.others)} more" if verdict.others else ""
    return f"at step {step}, {_WHERE[verdict.phase].format(verdict.module or 'the model')}{more}"


def _subject(verdict: Verdict) -> str:
    assert verdict.first is not None
    tensor = verdict.first
    kind, _, which = tensor.slot.partition(" ")
    what = kind if which in ("", "0") else f"{kind} `{which}`"
    if tensor.phase in (INPUT, FORWARD, BACKWARD):
        is_own = tensor.name == verdict.module
        what = f"its {what}" if is_own else f"the {what} of {tensor.name}"
        what = f"the gradient of {what}" if tensor.phase == BACKWARD else what
        return what[0].upper() + what[1:]
    return f"The {tensor.phase}"


def _explanation(verdict: Verdict, size: int) -> list[str]:
    assert verdict.first is not None
    wrong = verdict.shown_by or verdict.first
    error = (
        f"relative error is {size_of(wrong.error)}, where {size_of(wrong.tolerance)} would pass."
    )
    if verdict.shown_by is None:
        error = f"The {error}"
    else:
        error = f"It is used unsummed, and at {wrong.name or 'the model'} the {error}"
    others = [f"Also {name_paths(verdict.others)}."] if verdict.others else []
    return [_what_is_wrong(verdict.first, _subject(verdict), size), error, *others]


def _what_is_wrong(tensor: Measurement, subject: str, size: int) -> str:
    on = f" on {name_ranks(tensor.ranks)}" if len(tensor.ranks) < size else ""
    if tensor.phase == WEIGHTS:
        return f"The ranks should hold replicas, but it differs{on}. Do they share a seed?"
    if tensor.summed:
        how = "averaged" if round(tensor.factor) == len(tensor.summed) else "summed"
        over = name_ranks(tensor.summed)
        return f"{subject} is right only when {how} over {over}. Is an all_reduce missing?"
    if abs(tensor.factor - 1) > max(tensor.tolerance, 1e-3):
        scaled = f"{subject} is {tensor.factor:.3g} times the reference's{on}."
        if tensor.phase == UPDATE and tensor.factor < 1e-3:
            return f"It is not updated{on}. Does it get a gradient, and does the optimizer hold it?"
        if tensor.phase == UPDATE:
            return f"{scaled} Check the optimizer's settings."
        ratio = max(abs(tensor.factor), 1 / max(abs(tensor.factor), 1e-30))
        if 1.5 < ratio < _MOST_TERMS and abs(ratio - round(ratio)) < 0.01:
            return f"{scaled} Is a sum taken for a mean, or taken twice?"
        return f"{scaled} Check any clipping or scaling."
    labels = " Do both runs have the same labels?" if tensor.phase == LOSS else ""
    return f"{subject} is wrong{on}, and the tensors before it match.{labels}"


def _what_was_not_seen(result: Result) -> list[str]:
    found = []
    first_step = [each for each in result.measurements if each.step == result.measurements[0].step]
    limit = max((each.tolerance for each in first_step if each.phase != UPDATE), default=0.0)
    if result.summary.epsilon > COARSE_EPSILON:
        found.append(
            f"Errors under about {100 * limit:.2g}% cannot be seen at this precision: try fp32."
        )
    outputs = [each for each in first_step if each.phase == FORWARD]
    if outputs and outputs[-1].summed and not any(each.phase == LOSS for each in first_step):
        found.append(
            f"The last output is right only when summed over {name_ranks(outputs[-1].summed)}."
        )
    return found


def _why_not(result: Result) -> tuple[str, str]:
    """The reason, and what mends it."""
    verdict, tensor = result.verdict, result.verdict.first
    if verdict.why == first_difference.NOTHING_PAIRED or tensor is None:
        advice = (
            "Both must call a torch.nn.Module with the same names inside, in the recorded steps."
        )
        return "the runs have no module's output in common", advice
    if verdict.why == first_difference.OTHER_WEIGHTS:
        names = name_paths([verdict.module, *verdict.others])
        advice = "Give both runs one seed, with torch.manual_seed, or load one checkpoint."
        if result.has_run:
            advice += " If the weights depend on the number of ranks, add --same-weights."
        return f"the runs start from different weights: {names}", advice
    theirs, own = result.summary.skipped_steps
    if verdict.why == first_difference.OTHER_DATA and theirs != own:
        counts = f"{own} in the job, and {theirs} in the reference"
        advice = "Give it an init_scale that is low enough to skip none."
        return f"GradScaler has skipped different numbers of steps: {counts}", advice
    if verdict.why == first_difference.OTHER_DATA and tensor.has_uneven_calls:
        reason = f"the ranks call the model different numbers of times at step {tensor.step}"
        return reason, "If some of those calls are an evaluation, put them under torch.no_grad()."
    if verdict.why == first_difference.OTHER_DATA:
        where = f"{tensor.slot} of {tensor.name or 'the model'}"
        advice = "Seed the data, and its order, alike in both runs."
        if len(set(result.summary.sizes)) > 1:
            advice = "The ranks' batches together must make the reference's batch. " + advice
            advice += " --ref-args can give the reference a larger batch." * result.has_run
        if tensor.is_same_on_ranks:
            advice = f"All ranks have the same batch. {advice}"
        return (
            f"the runs have different data at step {tensor.step}, in {where}",
            advice,
        )
    if verdict.why == first_difference.RANDOMNESS:
        advice = "Turn that randomness off in both runs, such as dropout with p=0"
        advice += ", or leave out --keep-dropout." if result.keeps_dropout else "."
        return f"{verdict.module or 'the model'} draws other random numbers in each run", advice
    return (
        f"--same-weights had to guess how {name_paths(result.summary.guessed)} are cut, and the "
        f"runs then differ {_place(verdict)}",
        "A wrong guess would do that too. Cut the shards from whole, seeded weights.",
    )


def picture(result: Result) -> list[str]:
    """The error along the model, on a logarithmic scale from one rounding to 1."""
    if not result.measurements or not any(each.error for each in result.measurements):
        return []
    verdict = result.verdict
    step = (verdict.first or result.measurements[0]).step
    found = []
    for title, phases in _ROWS.items():
        own = [each for each in result.measurements if each.step == step and each.phase in phases]
        if not (own := [each for each in own if each not in verdict.set_aside]):
            continue
        columns = [0.0] * min(len(own), _PICTURE_WIDTH)
        for index, each in enumerate(own):
            at = index * len(columns) // len(own)
            columns[at] = max(columns[at], each.error)
        bars = "".join(_bar(error, result.summary.epsilon) for error in columns)
        found.append(f"{title:9}  {bars}  up to {size_of(max(columns))}")
        if verdict.first in own:
            at = own.index(verdict.first) * len(columns) // len(own)
            found.append(f"{'':{11 + at}}^ {verdict.module or 'the model'}")
    return found


def _bar(error: float, epsilon: float) -> str:
    height = 1 - math.log(min(max(error, epsilon), 1.0)) / math.log(epsilon)
    return _BARS[round(height * (len(_BARS) - 1))]
