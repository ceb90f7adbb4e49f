"""`distdebug join`: replaces this process with one rank of a job that `serve` debugs."""

from __future__ import annotations

import os
import sys

import click

from distdebug.cli import options
from distdebug.cli.script_command import ScriptCommand


@click.command(
    short_help="Run one rank of a job that `serve` debugs.",
    cls=ScriptCommand,
    params=[options.JOB_FILE, options.MODULE, options.command_argument()],
)
def join(command: tuple[str, ...], job_file: str, is_module: bool) -> None:
    """Run a script as one rank of `distdebug serve`. torchrun or srun starts this, once per rank.

    Everything after the script or module is its own.
    """
    import subprocess

    from distdebug.cli.targets import check_script
    from distdebug.model.errors import UsageError
    from distdebug.model.paths import BOOT_FILE
    from distdebug.model.printable import shell_word
    from distdebug.model.rank_setup import JOIN_VARIABLE

    if not command:
        example = f"distdebug join --job-file {shell_word(job_file)} train.py"
        raise UsageError(f"name the script to run: {example}")
    if not is_module:
        check_script(command)
    flags = vars(subprocess)["_args_from_interpreter_flags"]()
    if getattr(sys.stdout, "write_through", False):
        flags.append("-u")
    target = ("-m", *command) if is_module else command
    os.environ[JOIN_VARIABLE] = job_file
    # Start a fresh interpreter, so that the script finds none of the CLI's modules loaded.
    os.execv(sys.executable, [sys.executable, *flags, BOOT_FILE, *target])
