"""The options of `run`, `exec`, `diff`, `serve` and `join`. Each also reads DISTDEBUG_<NAME>."""

from __future__ import annotations

import copy
from typing import Any

import click

from distdebug.model.ranks import MAX_RANKS
from distdebug.model.recording import DEFAULT_STEPS
from distdebug.model.spec import DEFAULT_GRACE, DEFAULT_HANG_AFTER


def _option(
    *flags: str, name: str | None = None, variable: str | None = None, **settings: Any
) -> click.Option:
    name = name or flags[0].lstrip("-").replace("-", "_")
    return click.Option(
        [*flags, name], envvar=f"DISTDEBUG_{(variable or name).upper()}", **settings
    )


def _flag(flag: str, text: str, **settings: Any) -> click.Option:
    return _option(flag, is_flag=True, help=text, **settings)


def _complete_path(context: click.Context, parameter: click.Parameter, typed: str) -> list[Any]:
    return click.Path().shell_complete(context, parameter, typed)


def _path(flag: str, metavar: str, text: str, *aliases: str, **settings: Any) -> click.Option:
    return _option(
        flag, *aliases, metavar=metavar, help=text, shell_complete=_complete_path, **settings
    )


def command_argument(metavar: str = "(SCRIPT | -m MODULE) [ARGS]...") -> click.Argument:
    return click.Argument(
        ["command"],
        nargs=-1,
        type=click.UNPROCESSED,
        metavar=metavar,
        shell_complete=_complete_path,
    )


MODULE = click.Option(
    ["-m", "--module", "is_module"], is_flag=True, help="Run a module, as python -m does."
)
PYTHON = _path("--python", "PATH", "The ranks' interpreter. It needs only torch.")
JOB_FILE = _path("--job-file", "F", "Where `serve` puts its address and secret.", required=True)
_DEBUGGING_OPTIONS = [
    _option("--debug-rank", metavar="SET", help="Debug these ranks; the job waits for an editor."),
    _flag("--terminal", "Debug in this terminal: all ranks, unless --debug-rank narrows it."),
    _flag("--no-wait", "Start at once; an editor can attach later."),
    _option(
        "--debug-host",
        default="127.0.0.1",
        metavar="HOST",
        help="Where the editor port listens: 127.0.0.1.",
    ),
    _option(
        "--port",
        type=click.IntRange(0, 65535),
        metavar="PORT",
        help="The editor port: 5678, or the next free one.",
    ),
    _option(
        "--debug-package",
        multiple=True,
        metavar="NAME",
        help="Treat this installed package as your own code. Can be repeated.",
    ),
    _flag("--post-mortem", "Hold a crashed rank, and its peers, for the debugger."),
    _option(
        "--hang-after",
        type=float,
        default=DEFAULT_HANG_AFTER,
        metavar="S",
        help=f"Report a wait that lasts this many seconds: {DEFAULT_HANG_AFTER:g}.",
    ),
    _flag("--exit-on-hang", "End the job after a hang's report, with exit code 124."),
    _flag("--exit-on-stall", "As --exit-on-hang, and also when no rank makes progress."),
    _flag("--check-collectives", "Compare each collective across its group before it runs."),
    _flag("--check-nan", "Name the rank and line that made a NaN or Inf in the loss or weights."),
    _flag("--check-replicas", "After each step, compare what should be equal across ranks."),
    _flag("--check", "All three of the checks above."),
    _path("--record", "DIR", "Record the first steps' tensors there, for `distdebug diff`."),
    _option("--record-steps", metavar="A-B", help="Which steps to record: 0-1."),
    _option(
        "--record-budget",
        metavar="SIZE",
        help="Past this much for each rank, large tensors become sketches: 4G.",
    ),
    _flag("--keep-timeouts", "Leave the script's timeouts as they are."),
    _flag("--keep-compile", "Leave torch.compile on while debugging."),
]
EXEC_OPTIONS = [
    *_DEBUGGING_OPTIONS,
    _flag("--skip-workers", "Do not debug DataLoader workers."),
    _option(
        "--grace",
        "--shutdown-timeout",
        "--shutdown_timeout",
        metavar="S",
        help=f"How many seconds a rank may clean up after it is told to stop: {DEFAULT_GRACE:g}.",
    ),
    _flag("--share-gpus", "Run more ranks than there are GPUs: device numbers wrap round."),
    _flag("--cpu", "Emulate CUDA and NCCL on the CPU and gloo."),
    _flag("--watch", "Run again whenever a source file that the job imported is saved."),
    _flag("--keep-children", "Leave children that outlive a normal exit."),
    _flag("--keep-network", "Let torch's store, gloo and NCCL listen beyond loopback."),
]
RUN_OPTIONS = [
    _option(
        "-n",
        "--nproc-per-node",
        "--nproc_per_node",
        name="nproc",
        metavar="N",
        help=f"How many ranks, up to {MAX_RANKS}. The default, auto, is the visible GPUs, else 2.",
    ),
    MODULE,
    *EXEC_OPTIONS,
    _option("--gpus", metavar="LIST", help="Use only these of the visible GPUs, such as 5,7."),
    _flag("--share-ray", "Give the job one Ray cluster, and not one per rank."),
    _flag("--cold", "Keep no spare interpreters: reruns are slower, and take no extra memory."),
    _flag(
        "--fork",
        "Import torch once and fork the ranks, to fit many. They then share one hash seed, "
        "which hides bugs that depend on the order of a set.",
    ),
    PYTHON,
    _path("--log-dir", "DIR", "Keep all output, in one file per rank.", "--log_dir"),
    _option("--show-ranks", metavar="SET", help="Show only these ranks' output."),
    _flag("--pass-local-rank", "Add the legacy --local-rank argument."),
    _flag("--dry-run", "Print the plan and start nothing."),
    _flag("--json", "Print the plan as JSON.", name="as_json", variable="json"),
]
SERVE_OPTIONS = [
    _option("--world-size", required=True, metavar="N", help=f"How many ranks, up to {MAX_RANKS}."),
    JOB_FILE,
    _option(
        "--address",
        metavar="HOST[:PORT]",
        help="Where ranks can join: 127.0.0.1. 0.0.0.0 is every interface.",
    ),
    *_DEBUGGING_OPTIONS,
]
_FOR_DIFF = [
    "nproc",
    "is_module",
    "gpus",
    "share_gpus",
    "cpu",
    "fork",
    "python",
    "pass_local_rank",
    "show_ranks",
    "terminal",
    "debug_rank",
    "port",
    "debug_host",
    "debug_package",
    "hang_after",
    "keep_network",
    "record_budget",
]
DIFF_OPTIONS = [
    *(option for option in RUN_OPTIONS if option.name in _FOR_DIFF),
    _option(
        "--steps",
        type=click.IntRange(1, 1000),
        default=DEFAULT_STEPS,
        metavar="K",
        help=f"How many steps to compare: {DEFAULT_STEPS}.",
    ),
    _option(
        "--ref-n",
        type=click.IntRange(1, MAX_RANKS),
        default=1,
        metavar="K",
        help="How many ranks the reference has: 1.",
    ),
    _option("--ref-args", metavar="TEXT", help="The reference's arguments, in place of the job's."),
    _flag("--keep-dropout", "Leave dropout on."),
    _flag("--same-weights", "Start the reference from the job's first weights."),
    _path("--keep", "DIR", "Keep both recordings there."),
    _path("--html", "FILE", "Write a page with a plot, and a table of every tensor."),
    _flag("--json", "Print the result as JSON.", name="as_json", variable="json"),
]


def defaults_of_run() -> dict[str, Any]:
    """The values of `run`'s options when none is given, in the environment either."""
    plain = [copy.copy(option) for option in RUN_OPTIONS]
    for option in plain:
        option.envvar = None
    return click.Command("run", params=list(plain)).make_context("run", []).params
