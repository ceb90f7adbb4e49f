"""`distdebug status`: asks a running job what its ranks are doing, and prints the answer."""

from __future__ import annotations

import click


@click.command(short_help="Say what every rank is doing, and why the job waits.")
@click.argument("job", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--history", is_flag=True, help="Show each rank's latest communication too.")
def status(job: str | None, as_json: bool, history: bool) -> int:
    """Say what every rank is doing, and why the job waits. The job is not disturbed.

    JOB is the launcher's pid or the run id. It may be left out when you have one job.
    """
    import json

    from distdebug.diagnosis import history_text
    from distdebug.diagnosis.status_text import in_full
    from distdebug.display import direct
    from distdebug.host import jobs
    from distdebug.launcher.jobs import control_socket
    from distdebug.model.printable import printable

    found = control_socket.ask(jobs.find(job), "status", history=history)["status"]
    lines = in_full(found) + (["", *history_text.lines(found)] if history else [])
    direct.answer(json.dumps(found, indent=2) if as_json else "\n".join(map(printable, lines)))
    return 0
