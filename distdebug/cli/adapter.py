"""`distdebug adapter`: turns an editor's launch request into a `run` or `exec` command line."""

from __future__ import annotations

import os
import shlex
import sys
from typing import TYPE_CHECKING, Any

import click

from distdebug.cli import targets
from distdebug.cli.exec import exec_command
from distdebug.cli.run import describe_plan, run
from distdebug.model.errors import UsageError

if TYPE_CHECKING:
    from distdebug.model.spec import JobSpec


@click.command(short_help="Speak DAP on stdio, and launch what an editor asks for.")
@click.option("--log-dir", hidden=True)  # VS Code adds it for "logToFile"
def adapter(log_dir: str | None) -> int:
    """Speak the Debug Adapter Protocol on stdio, and launch what the editor asks for.

    Editors start this; `distdebug init vscode` sets that up.
    """
    import asyncio

    from distdebug.launcher.jobs.stdio_adapter import serve

    if os.isatty(0):
        raise UsageError("`adapter` is for an editor to start; run `distdebug init vscode`")
    return asyncio.run(serve(_prepare))


def _prepare(launch: dict[str, Any]) -> JobSpec | str:
    """Return the job that a launch request asks for, or for a dry run the text of its plan."""
    import dataclasses

    from distdebug.cli.spec import build_command_spec, build_spec

    _enter(_setting(launch, "cwd", str), _setting(launch, "env", dict) or {})
    command, words = _command_line(launch)
    try:
        values = command.make_context(command.name, words).params
    except click.ClickException as error:
        problem = error.format_message().rstrip(".")
        raise UsageError(f'{problem}; correct its DISTDEBUG_ variable in "env"') from None
    python = _interpreter(launch)
    if command is run:
        values["python"] = values["python"] or python
    else:  # the editor may not have activated the environment that has `torchrun`
        folder = os.path.dirname(targets.find_interpreter(python))
        os.environ["PATH"] = os.pathsep.join([folder, *os.get_exec_path()])
    values["terminal"] = False  # DISTDEBUG_TERMINAL may be set for the user's shell
    values["debug_rank"] = values["debug_rank"] or "all"
    if launch.get("noDebug"):
        values.update(debug_rank=None, post_mortem=False)
        os.environ["PYTHONBREAKPOINT"] = "0"
    spec = dataclasses.replace(
        (build_spec if command is run else build_command_spec)(values["command"], values),
        stop_on_entry=launch.get("stopOnEntry") is True,
        is_from_adapter=True,
    )
    return describe_plan(spec, values["as_json"]) if values.get("dry_run") else spec


def _setting(launch: dict[str, Any], name: str, *kinds: type) -> Any:
    value = launch.get(name)
    if value is not None and not isinstance(value, kinds):
        names: dict[type, str] = {str: "a string", list: "a list", dict: "an object"}
        raise UsageError(f'"{name}" in launch.json must be {" or ".join(names[k] for k in kinds)}')
    return value


def _enter(folder: str | None, env: dict[str, Any]) -> None:
    """Apply the launch request's working folder and environment to this process."""
    try:
        os.chdir(folder or ".")
    except (OSError, ValueError):
        raise UsageError(f'there is no folder {folder}; correct "cwd" in launch.json') from None
    os.environ["PWD"] = os.getcwd()
    for name, value in env.items():
        try:
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = str(value)
        except (ValueError, OSError):
            raise UsageError(f'{name!r} cannot be set; correct "env" in launch.json') from None


def _command_line(launch: dict[str, Any]) -> tuple[click.Command, list[str]]:
    program, module = _setting(launch, "program", str), _setting(launch, "module", str)
    if bool(program) == bool(module):
        raise UsageError('give either "program" or "module" in launch.json')
    if program and os.path.isfile(program) and not targets.is_python_file(program):
        raise UsageError(
            f"{os.path.basename(program)} is not a Python file; open your script and press F5 "
            'again, or name it as "program" in launch.json. For a launch command, run '
            "`distdebug init vscode -- COMMAND`"
        )
    if launch.get("pythonArgs"):
        raise UsageError(
            '"pythonArgs" is not supported; use variables such as PYTHONWARNINGS in "env"'
        )
    args = _setting(launch, "args", list, str) or []
    try:
        words = shlex.split(args) if isinstance(args, str) else [str(arg) for arg in args]
    except ValueError as error:
        raise UsageError(
            f'"args" in launch.json cannot be split ({error}); make it a list'
        ) from None
    if module == "distdebug" and words[:1] == ["exec"]:
        return exec_command, words[1:]
    return run, [*(["-m", "--", module] if module else ["--", program]), *words]


def _interpreter(launch: dict[str, Any]) -> str | None:
    python = _setting(launch, "python", str, list) or _setting(launch, "pythonPath", str)
    if isinstance(python, list):
        if len(python) > 1:
            raise UsageError('"python" in launch.json must be one path, with no arguments')
        python = str(python[0])
    return None if python == sys.executable else python
