"""The entry point. Wrong use, whoever finds it, becomes one line and exit code 2."""

from __future__ import annotations

import os
import sys

import click

import distdebug
from distdebug.cli.adapter import adapter
from distdebug.cli.attach import attach
from distdebug.cli.doctor import doctor
from distdebug.cli.init import init
from distdebug.cli.join import join
from distdebug.cli.run import run
from distdebug.cli.serve import serve
from distdebug.cli.status import status
from distdebug.model import debug_log
from distdebug.model.errors import UsageError
from distdebug.model.printable import printable


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(distdebug.__version__, prog_name="distdebug")
def commands() -> None:
    """Debug a multi-GPU PyTorch job like one program."""


for command in (run, attach, status, init, serve, join, doctor, adapter):
    commands.add_command(command)


def main() -> None:
    try:
        if os.name == "nt":
            raise UsageError("native Windows is not supported; run distdebug inside WSL")
        _fill_standard_descriptors()
        if sys.argv[1:2] != ["join"]:  # a rank reports to `serve`, which may be on another machine
            debug_log.open_if_asked()
            debug_log.log.info("distdebug %s on Python %s", distdebug.__version__, sys.version)
        sys.exit(commands.main(sys.argv[1:] or ["--help"], "distdebug", standalone_mode=False))
    except click.ClickException as error:
        context = getattr(error, "ctx", None)
        name = context.command_path if context else "distdebug"
        _refuse(f"{error.format_message().rstrip('.')}; see `{name} --help`")
    except UsageError as error:
        _refuse(str(error), error.details)
    except click.Abort:
        sys.exit(130)


def _refuse(message: str, details: str = "") -> None:
    click.echo(f"distdebug: {printable(message)}", err=True)
    if details:
        click.echo(details)
    sys.exit(2)


def _fill_standard_descriptors() -> None:
    """If one is closed, a socket of ours would get its number, and then the job's output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
