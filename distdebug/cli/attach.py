"""`distdebug attach`: opens a prompt, or the editor port, on a running job."""

from __future__ import annotations

import click

from distdebug.display import direct
from distdebug.model.errors import UsageError


@click.command(short_help="Debug a running job: in this terminal, or in an editor.")
@click.argument("job", required=False)
@click.option("--listen", is_flag=True, help="Open the job's editor port instead.")
@click.option("--port", type=click.IntRange(0, 65535), metavar="PORT", help="The port to open.")
def attach(job: str | None, listen: bool, port: int | None) -> int:
    """Pause a running job and debug it here, even one that was started with no debugger.

    When you leave the prompt, the job runs on.

    JOB is the launcher's pid or the run id. It may be left out when you have one job.
    """
    from distdebug.host import jobs
    from distdebug.launcher.jobs import control_socket

    if port is not None and not listen:
        raise UsageError("--port goes with --listen; add that, or leave --port out")
    found = jobs.find(job)
    if not listen:
        import asyncio

        from distdebug.terminal import attach as terminal

        return asyncio.run(terminal.attach(control_socket.open_session(found)))
    address = control_socket.ask(found, "listen", port=port)["address"]
    direct.say(f"waiting for a debugger on {address} ... (job {found.pid} runs on)")
    return 0
