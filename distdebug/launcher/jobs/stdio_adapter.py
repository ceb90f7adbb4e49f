"""A job that an editor starts and owns, over standard input and output."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from distdebug.dap.channel import Channel, is_request
from distdebug.dap.framing import FramingError, Json
from distdebug.dap.stdio import take_stdio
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
    with contextlib.suppress(FramingError):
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
                        return await LaunchedJob(plan, owner=(editor, request)).run()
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


def _show_plan(editor: Channel, request: Json, plan: str) -> None:
    editor.respond(request)
    editor.event("output", category="stdout", output=plan + "\n")
    editor.event("terminated")
