"""`distdebug run`: starts a job, or prints its plan under --dry-run."""

from __future__ import annotations

import json
import os
from typing import TYPE_CHECKING, Any

import click

from distdebug.cli import options, other_launchers
from distdebug.cli.script_command import ScriptCommand
from distdebug.display import direct
from distdebug.model.printable import printable, shell_word

if TYPE_CHECKING:
    from distdebug.model.spec import JobSpec


@click.command(
    short_help="Start the ranks of a job, and debug them.",
    cls=ScriptCommand,
    params=[*options.RUN_OPTIONS, *other_launchers.OPTIONS, options.command_argument()],
)
def run(command: tuple[str, ...], dry_run: bool, as_json: bool, **values: Any) -> int:
    """Start the ranks of a job. Everything after the script or module is theirs.

    \b
      distdebug run -n 4 train.py --lr 3e-4
      distdebug run -n 4 --debug-rank all train.py
      distdebug run -n 4 --terminal train.py

    A rank set is 2, 0,3-5 or all. Each option also reads DISTDEBUG_<NAME>, such as
    DISTDEBUG_DEBUG_RANK. The one-machine flags of torchrun and `colossalai run` work too.
    """
    from distdebug.cli import launching
    from distdebug.cli.spec import build_spec
    from distdebug.launcher.jobs.launched import LaunchedJob
    from distdebug.model.errors import UsageError

    if as_json and not dry_run:
        raise UsageError("--json goes with --dry-run; add that, or leave --json out")
    editor = launching.take_over_editor(values)
    spec = build_spec(command, values)
    if dry_run:
        direct.answer(describe_plan(spec, as_json))
        return 0
    return launching.run_job(LaunchedJob, spec, editor)


def describe_plan(spec: JobSpec, as_json: bool) -> str:
    from distdebug.display.direct import say
    from distdebug.host import gpus, jobs, ports
    from distdebug.supervisor.plan import plan_ranks

    with ports.reserve_store_port(spec.master_port) as port:
        plans = plan_ranks(spec, port, jobs.folder_for(spec.run_id), os.environ)
    visible = gpus.visible_gpus(say) if spec.gpus is None else spec.gpus
    gpu_of = {plan.rank: gpus.gpu_of(plan.rank, visible, spec.share_gpus) for plan in plans}
    if as_json:
        ranks = [
            {"rank": p.rank, "argv": p.argv, "env": p.env, "gpu": gpu_of[p.rank]} for p in plans
        ]
        return json.dumps({"schema": 1, "ranks": ranks}, indent=2)
    shared = {k: v for k, v in plans[0].env.items() if all(p.env[k] == v for p in plans)}
    lines = ["on every rank:", *(f"  {k}={shell_word(v)}" for k, v in shared.items())]
    for plan in plans:
        notes = [f"GPU {gpu_of[plan.rank]}" if gpu_of[plan.rank] else "no GPU"]
        notes += ["debugged"] if plan.rank in spec.debug_ranks else []
        lines.append(f"rank {plan.rank} ({', '.join(notes)}):")
        lines += [f"  {k}={shell_word(v)}" for k, v in plan.env.items() if k not in shared]
        lines.append(f"  {' '.join(map(shell_word, plan.argv))}")
    return "\n".join(map(printable, lines))
