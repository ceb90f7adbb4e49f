"""A job that an editor starts and owns, over standard input and output."""

from __future__ import annotations

import asyncio
import contextlib
import signal
from collections.abc import Callable

from distdebug.dap.channel import Channel, is_request
from distdebug.dap.framing import FramingError, Json
from distdebug.dap.stdio import take_stdio
from distdebug.launcher.jobs import editor_terminal
from distdebug.launcher.jobs.command import CommandJob
from distdebug.launcher.jobs.launched import LaunchedJob
from distdebug.model.errors import UsageError
from distdebug.model.spec import JobSpec
from distdebug.mux.client.capabilities import answer_initialize

_GOODBYE_SECONDS = 2.0


async def serve(prepare: Callable[[Json], JobSpec | str]) -> int:
    """`prepare` turns the launch request into a job, or into a dry run's text."""
    try:
        editor = await take_stdio()
    except (ValueError, OSError):
        raise UsageError(
            "`adapter` is for an editor to start; run `distdebug init vscode`"
        ) from None
    editor.name, exit_code = "the editor", 0
    _ignore_interrupts()
    with contextlib.suppress(FramingError, editor_terminal.EditorLeft):
        while (request := await editor.receive()) is not None:
            command = request["command"] if is_request(request) else None
            if command == "initialize":
                answer_initialize(editor, request, owns_job=True)
            elif command in ("disconnect", "terminate"):
                editor.respond(request)
                break
            elif command == "launch":
                try:
                    plan = prepare(request.get("arguments") or {})
                    if isinstance(plan, JobSpec):
                        return await _run(plan, editor, request)
                    _show_plan(editor, request, plan)
                except UsageError as error:
                    editor.refuse(request, f"distdebug: {error}", show_user=True)
                    exit_code = 2
            elif command is not None:
                reason = (
                    'distdebug: this adapter needs "request": "launch"; to attach, use "connect"'
                )
                editor.refuse(request, reason, show_user=command == "attach")
    await editor.close_after_sending(_GOODBYE_SECONDS)
    return exit_code


async def _run(spec: JobSpec, editor: Channel, launch: Json) -> int:
    await editor_terminal.borrow(editor, launch["arguments"].get("console"))
    job = CommandJob if spec.command else LaunchedJob
    exit_code = await job(spec, owner=(editor, launch)).run()
    _ignore_interrupts()
    # The `exited` event has given the job's code. Editors other than VS Code, such as nvim-dap,
    # report the adapter's own code as a crash unless it is 0.
    return exit_code if editor.abilities.get("clientID") in (None, "", "vscode") else 0


def _ignore_interrupts() -> None:
    """nvim-dap ends every session by closing the adapter's input and then sending it SIGINT."""
    asyncio.get_running_loop().remove_signal_handler(signal.SIGINT)
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _show_plan(editor: Channel, request: Json, plan: str) -> None:
    editor.respond(request)
    editor.event("output", category="stdout", output=plan + "\n")
    editor.event("terminated")
