"""`distdebug init`: saves a `run` or `exec` command line as an editor's configuration."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from distdebug.cli import options, other_launchers
from distdebug.cli.script_command import ScriptCommand
from distdebug.display import direct
from distdebug.model.errors import UsageError

if TYPE_CHECKING:
    from distdebug.editors.setup import RunSetup

_STORED = [
    option
    for option in (*options.RUN_OPTIONS, *other_launchers.OPTIONS)
    if option.name not in ("dry_run", "as_json")
]
_PATHS = ("python", "log_dir", "record")


@click.group(short_help="Write an editor's configuration in this folder.", no_args_is_help=False)
def init() -> None:
    """Write an editor's configuration in the current folder."""


def _editor_command(summary: str) -> Callable[[Callable[..., int]], click.Command]:
    return init.command(
        short_help=summary,
        cls=ScriptCommand,
        params=[
            click.Option(
                ["--force"], is_flag=True, help="Overwrite generated files that were changed."
            ),
            *_STORED,
            options.command_argument("[SCRIPT [ARGS]... | -- COMMAND...]"),
        ],
    )


@_editor_command("Add entries to .vscode/launch.json.")
def vscode(force: bool, command: tuple[str, ...], **values: Any) -> int:
    """Add a launch entry and an attach entry to .vscode/launch.json.

    With no script, F5 debugs the open file. With no --debug-rank, it debugs all ranks.
    A command after --, such as `bash train.sh`, is run as `distdebug exec` runs it.
    """
    from distdebug.editors import vscode

    return _report(vscode.write(_setup(command, values), force))


@_editor_command("Write run configurations in .run/.")
def pycharm(force: bool, command: tuple[str, ...], **values: Any) -> int:
    """Write a Python configuration and an Attach to DAP one in .run/.

    With no script, the configuration runs the open file. With no --debug-rank, it debugs all ranks.
    A command after --, such as `bash train.sh`, is run as `distdebug exec` runs it.
    """
    from distdebug.editors import pycharm

    return _report(pycharm.write(_setup(command, values), force))


def _setup(command: tuple[str, ...], values: dict[str, Any]) -> RunSetup:
    """Collect the options to store: only typed ones, not this shell's DISTDEBUG_ variables."""
    from distdebug.cli import targets
    from distdebug.cli.spec import check_for_later
    from distdebug.editors.setup import RunSetup, StoredOption

    values["nproc"] = values["short_nproc"] or values["nproc"]
    context, is_module = click.get_current_context(), values["is_module"]
    has_separator = context.meta[ScriptCommand.HAS_SEPARATOR]
    is_command = has_separator and command and not is_module and targets.is_for_exec(command[0])
    if is_module and not command:
        raise UsageError("name the module after -m")
    if is_command:
        targets.check_command(command, f"init {context.info_name}")
    elif command and not is_module:
        targets.check_script(command, f"init {context.info_name}")
    source_of = context.get_parameter_source
    typed = {name for name in values if source_of(name) is click.core.ParameterSource.COMMANDLINE}
    typed |= {"nproc"} if "short_nproc" in typed else set()
    check_for_later(options.defaults_of_run() | {name: values[name] for name in typed})
    stored = []
    for option in _STORED:
        if is_command and option.name in typed and option not in options.EXEC_OPTIONS:
            raise UsageError(f"{option.opts[0]} is for a script, not for a command; leave it out")
        # A flag without a variable belongs to another launcher, and has no effect here.
        if option.name in typed and isinstance(option.envvar, str):
            given = ",".join(values[option.name]) if option.multiple else values[option.name]
            value = None if option.is_flag else str(given)
            if value and option.name in _PATHS:
                value = _relative(value)
            stored.append(StoredOption(option.opts[0], option.envvar, value))
    if is_command:
        return RunSetup(None, False, (), tuple(stored), command)
    target = command[0] if command else None
    if target and not is_module:
        target = os.path.relpath(target)
    return RunSetup(target, is_module, command[1:], tuple(stored))


def _relative(path: str) -> str:
    """Make a path relative, since a team will commit the files that `init` writes."""
    return os.path.join(".", os.path.relpath(path)) if os.path.isabs(path) else path


def _report(lines: list[str]) -> int:
    for line in lines:
        direct.say(line)
    return 0
