"""`distdebug exec`."""

from __future__ import annotations

from typing import Any

import click

from distdebug.cli import options


@click.command(
    "exec",
    short_help="Run any launch command, and debug the ranks that it starts.",
    context_settings={"allow_interspersed_args": False},
    params=[*options.EXEC_OPTIONS, options.command_argument("-- COMMAND...")],
)
def exec_command(command: tuple[str, ...], **values: Any) -> int:
    """Run any command on this machine, and debug each Python process under it that is a rank.

    \b
      distdebug exec --debug-rank all -- bash scripts/pretrain.sh
      distdebug exec --terminal -- deepspeed --num_gpus 4 train.py

    A rank set is 2, 0,3-5 or all. Each option also reads DISTDEBUG_<NAME>.
    """
    from distdebug.cli import launching
    from distdebug.cli.spec import build_command_spec
    from distdebug.launcher.jobs.command import CommandJob

    editor = launching.take_over_editor(values)
    return launching.run_job(CommandJob, build_command_spec(command, values), editor)
