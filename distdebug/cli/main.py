"""The entry point. Wrong use, whoever finds it, becomes one line and exit code 2."""

from __future__ import annotations

import os
import sys

import click

import distdebug
from distdebug.cli.adapter import adapter
from distdebug.cli.attach import attach
from distdebug.cli.diff import diff
from distdebug.cli.doctor import doctor
from distdebug.cli.exec import exec_command
from distdebug.cli.init import init
from distdebug.cli.join import join
from distdebug.cli.run import run
from distdebug.cli.serve import serve
from distdebug.cli.status import status
from distdebug.display import direct
from distdebug.model import debug_log
from distdebug.model.errors import UsageError
from distdebug.model.streams import STDERR, STDOUT
from distdebug.model.writing import is_out_of_space


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(distdebug.__version__, prog_name="distdebug")
def commands() -> None:
    """Debug a multi-GPU PyTorch job like one program."""


for command in (run, exec_command, diff, attach, status, init, serve, join, doctor, adapter):
    commands.add_command(command)


def main() -> None:
    try:
        exit_code = _run_command()
    except OSError as error:
        if not is_out_of_space(error):
            raise
        direct.say(f"cannot write {error.filename or 'the output'} ({error.strerror})")
        _discard_buffered_output()
        exit_code = 1
    sys.exit(exit_code or int(direct.has_lost_errors))


def _run_command() -> int:
    try:
        if os.name == "nt":
            raise UsageError("native Windows is not supported; run distdebug inside WSL")
        _fill_standard_descriptors()
        if sys.argv[1:2] != ["join"]:  # a rank reports to `serve`, which may be on another machine
            debug_log.open_if_asked(direct.say)
            debug_log.log.info("distdebug %s on Python %s", distdebug.__version__, sys.version)
        return commands.main(sys.argv[1:] or ["--help"], "distdebug", standalone_mode=False) or 0
    except click.ClickException as error:
        context = getattr(error, "ctx", None)
        name = context.command_path if context else "distdebug"
        return _refuse(f"{error.format_message().rstrip('.')}; see `{name} --help`")
    except UsageError as error:
        return _refuse(str(error), error.details)
    except click.Abort:
        return 130


def _refuse(message: str, details: str = "") -> int:
    direct.say(message)
    if details:
        direct.answer(details)
    return 2


def _discard_buffered_output() -> None:
    """Python would try to write it again at exit, and print an error of its own."""
    for stream in (STDOUT, STDERR):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


def _fill_standard_descriptors() -> None:
    """If one is closed, a socket of ours would get its number, and then the job's output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
