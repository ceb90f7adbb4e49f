"""`distdebug diff`: compares a job with a reference, or one recording with another."""

from __future__ import annotations

import contextlib
import os
import shlex
from typing import TYPE_CHECKING, Any

import click

from distdebug.cli import options
from distdebug.cli.script_command import ScriptCommand
from distdebug.model.errors import UsageError

if TYPE_CHECKING:
    from distdebug.diffing.runs import Plan

_FOR_RECORDINGS = ("as_json", "html", "python", "command")


@click.command(
    short_help="Find the first layer at which a job parts from a reference.",
    cls=ScriptCommand,
    params=[*options.DIFF_OPTIONS, options.command_argument("(SCRIPT [ARGS]... | DIR_A DIR_B)")],
)
def diff(command: tuple[str, ...], **values: Any) -> int:
    """Run a script on one rank and on N, and name the first tensor that differs.

    \b
      distdebug diff -n 4 train.py
      distdebug diff -n 4 --ref-args "--tp 1" --terminal train.py --tp 4
      distdebug diff yesterday/ today/      (recordings from `run --record DIR`)

    The exit code is 0 if the runs are the same, 1 if they differ, and 3 if they are not comparable.
    """
    from distdebug.diffing import report
    from distdebug.model.recording import Unusable

    is_of_folders = bool(command) and os.path.isdir(command[0]) and not values["is_module"]
    if is_of_folders and not os.path.exists(os.path.join(command[0], "__main__.py")):
        command, values = _with_later_options(command)
        work = _compare_recordings
    else:
        work = _run_and_compare
    if values["html"] is not None:
        report.check_page(values["html"])
    try:
        return work(command, values)
    except Unusable as error:
        return report.show_failure(str(error), values["as_json"])


def _with_later_options(words: tuple[str, ...]) -> tuple[tuple[str, ...], dict[str, Any]]:
    """Folders have no arguments of their own, so options may follow them."""
    context = click.get_current_context()
    later = click.Command("diff", params=diff.params).make_context(
        "diff", list(words), context.parent
    )
    values = {}
    for name, value in context.params.items():
        sources = [each.get_parameter_source(name) for each in (context, later)]
        is_typed = [source is click.core.ParameterSource.COMMANDLINE for source in sources]
        if any(is_typed) and name not in _FOR_RECORDINGS:
            flag = next(option.opts[0] for option in diff.params if option.name == name)
            raise UsageError(f"{flag} is for a script, and not for two recordings; leave it out")
        values[name] = later.params[name] if is_typed[1] else value
    return values.pop("command"), values


def _compare_recordings(command: tuple[str, ...], values: dict[str, Any]) -> int:
    from distdebug.cli import targets
    from distdebug.diffing import report, runs

    if len(command) != 2:
        raise UsageError("name two recordings, the reference first: distdebug diff DIR_A DIR_B")
    result = runs.compare_folders(targets.find_interpreter(values["python"]), *command)
    return report.show(result, values["as_json"], values["html"])


def _run_and_compare(command: tuple[str, ...], values: dict[str, Any]) -> int:
    from distdebug.cli import launching
    from distdebug.diagnosis.first_difference import DIFFERS
    from distdebug.diffing import report, runs
    from distdebug.launcher.jobs.launched import LaunchedJob
    from distdebug.model.spec import JobSpec

    editor = launching.take_over_editor(values)

    def run_job(spec: JobSpec) -> int:
        return launching.run_job(LaunchedJob, spec, editor if spec.debug_ranks else None)

    with contextlib.ExitStack() as cleanup:
        runs.exit_on_signals()
        plan = _plan(command, values, cleanup)
        result = runs.run_and_compare(plan, run_job)
        exit_code = report.show(result, values["as_json"], values["html"])
        if result.verdict.kind == DIFFERS and plan.job.debug_ranks:
            with runs.output_to_stderr() if values["as_json"] else contextlib.nullcontext():
                runs.rerun_to_difference(plan, result, run_job)
        return exit_code


def _plan(command: tuple[str, ...], values: dict[str, Any], cleanup: contextlib.ExitStack) -> Plan:
    import tempfile

    from distdebug.cli import spec
    from distdebug.diffing.runs import Plan
    from distdebug.model import recording

    if not command:
        raise UsageError("name a script or two recordings: distdebug diff -n 4 train.py")
    job = spec.build_spec(command, options.defaults_of_run() | values)
    try:
        own_args = (
            job.args if values["ref_args"] is None else tuple(shlex.split(values["ref_args"]))
        )
    except ValueError as error:
        raise UsageError(f"--ref-args cannot be split into words: {str(error).lower()}") from None
    budget = spec.record_budget(values["record_budget"])
    if (folder := values["keep"]) is None:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="distdebug-diff-"))
    recording.check_is_free(folder, "--keep")
    switches = (values["keep_dropout"], values["same_weights"])
    return Plan(
        job, values["ref_n"], own_args, values["steps"], budget, *switches, os.path.abspath(folder)
    )
