"""`distdebug attach`."""

from __future__ import annotations

import click

from distdebug.model.errors import UsageError


@click.command(short_help="Open a running job to an editor.")
@click.argument("job", required=False)
@click.option("--listen", is_flag=True, help="Open the job's editor port.")
@click.option("--port", type=click.IntRange(0, 65535), metavar="PORT", help="The port to open.")
def attach(job: str | None, listen: bool, port: int | None) -> int:
    """Open a running job to an editor, even one that was started with no debugger.

    JOB is the launcher's pid or the run id. It may be left out when you have one job.
    """
    from distdebug.host import jobs
    from distdebug.launcher import control

    if not listen:
        raise UsageError("add --listen, which opens the job's port for an editor")
    found = jobs.find(job)
    address = control.ask(found, "listen", port=port)["address"]
    click.echo(
        f"distdebug: waiting for a debugger on {address} ... (job {found.pid} runs on)", err=True
    )
    return 0
