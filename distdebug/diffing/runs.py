"""Records the reference, the job and, if need be, a perturbed reference, and judges the result."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from distdebug.diagnosis import diff_text, first_difference
from distdebug.diagnosis.diff_text import Result
from distdebug.diffing import comparer
from distdebug.display import direct
from distdebug.model import measurements, recording
from distdebug.model.recording import Order, StopAt, Unusable
from distdebug.model.spec import JobSpec
from distdebug.model.streams import STDERR, STDOUT

RunJob = Callable[[JobSpec], int]  # runs a job to its end, and returns its exit code
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


@dataclass(frozen=True)
class Plan:
    """What `diff SCRIPT` is to run."""

    job: JobSpec
    reference_size: int
    reference_args: tuple[str, ...]
    steps: int
    budget: int
    keeps_dropout: bool
    copies_weights: bool
    folder: str  # which will hold both recordings

    @property
    def folders(self) -> tuple[str, str]:
        return os.path.join(self.folder, "reference"), os.path.join(self.folder, "job")


def compare_folders(python: str, reference: str, job: str) -> Result:
    for folder in (reference, job):
        recording.header_of(folder, 0)  # refuse at once, before torch has loaded
    found, summary = comparer.compare(python, reference, job)
    return Result(first_difference.judge(found, summary), found, summary, (reference, job), False)


def run_and_compare(plan: Plan, run_job: RunJob) -> Result:
    """Raises Unusable if a run fails, and SystemExit if the user ends one."""
    reference, job = plan.folders
    order = _order(plan)._replace(ends_job=True)
    # Each run must end by itself, and none is debugged.
    plain = dataclasses.replace(
        plan.job, debug_ranks=frozenset(), terminal=False, port=None, exit_on_hang=True, cold=True
    )
    alone = dataclasses.replace(plain, world_size=plan.reference_size, args=plan.reference_args)
    names = diff_text.names_for((alone.world_size, plain.world_size))
    _record(
        "the job", plain, order._replace(folder=job, has_whole_weights=plan.copies_weights), run_job
    )
    order = order._replace(weights_from=job if plan.copies_weights else None)
    _record("the reference", alone, order._replace(folder=reference), run_job)
    result = compare_folders(plain.python, reference, job)
    if first_difference.needs_noise(result.summary, result.verdict):
        noisy = os.path.join(reference, recording.NOISE_FOLDER)
        order = order._replace(folder=noisy, noise=measurements.noise_for(result.summary.epsilon))
        _record(
            "the reference with noise, to learn how far rounding carries", alone, order, run_job
        )
        result = compare_folders(plain.python, reference, job)
    return result._replace(names=names, has_run=True, keeps_dropout=plan.keeps_dropout)


def rerun_to_difference(plan: Plan, result: Result, run_job: RunJob) -> int:
    """Run the job under its debugger, and stop it at the first difference."""
    tensor = result.verdict.first
    assert tensor is not None
    names = tensor.own_names or (tensor.name,)
    stop = StopAt(tensor.step, tensor.phase, names, tensor.nth, plan.folders[0], tensor.key)
    what = " ".join(
        filter(None, [tensor.slot or tensor.phase, tensor.name and f"of {tensor.name}"])
    )
    what = f"gradient of the {what}" if tensor.phase == recording.BACKWARD else what
    direct.say(f"rerunning the job to stop there; `distdebug.reference` is the reference's {what}")
    order = _order(plan)._replace(stop=stop)
    return run_job(dataclasses.replace(plan.job, run_id=str(uuid.uuid4()), recording=order))


def exit_on_signals() -> None:
    """So that temporary recordings are removed. A job replaces these handlers while it runs."""

    def leave(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    for number in _ENDING_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, leave)


def _order(plan: Plan) -> Order:
    order = Order(None, plan.job.run_id, 0, plan.steps - 1, plan.budget)
    return order._replace(without_dropout=not plan.keeps_dropout)


def _record(name: str, spec: JobSpec, order: Order, run_job: RunJob) -> None:
    direct.say(f"recording {name}, on {spec.world_size} rank{'s' * (spec.world_size > 1)} ...")
    with output_to_stderr():
        code = run_job(dataclasses.replace(spec, run_id=str(uuid.uuid4()), recording=order))
    exit_on_signals()
    if code - 128 in _ENDING_SIGNALS:
        raise SystemExit(code)
    if code:
        is_reference = name != "the job"
        advice = "; --ref-args and --ref-n say how it is run" if is_reference else ""
        raise Unusable(f"{name.partition(' with')[0]} has failed with exit code {code}{advice}")


@contextlib.contextmanager
def output_to_stderr() -> Iterator[None]:
    """Keep the script's output out of standard output, which has the result."""
    saved = os.dup(STDOUT)
    os.dup2(STDERR, STDOUT)
    try:
        yield
    finally:
        os.dup2(saved, STDOUT)
        os.close(saved)
