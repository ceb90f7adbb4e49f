"""`distdebug doctor`: runs the checks of this machine in order, and prints their findings."""

from __future__ import annotations

from collections.abc import Iterable

import click

import distdebug
from distdebug.cli import options


@click.command(short_help="Check this machine, with a real two-rank run.", params=[options.PYTHON])
def doctor(python: str | None) -> int:
    """Check this machine, and debug a real job of two ranks. The exit code is 1 if a check fails.

    The output holds no secret, so it can go into a bug report.
    """
    from distdebug.cli.targets import find_interpreter
    from distdebug.display import direct
    from distdebug.doctor import machine, software, trial
    from distdebug.doctor.findings import FAILED, Finding
    from distdebug.model.printable import printable

    def passes(findings: Iterable[Finding]) -> bool:
        levels = set()
        for finding in findings:
            direct.answer("\n".join(map(printable, finding.lines())))
            levels.add(finding.level)
        return FAILED not in levels

    python = find_interpreter(python)
    has_debugger = passes(software.check_launcher(distdebug.__version__))
    found = software.take_inventory(python)
    can_try = passes(software.check_ranks(python, found)) and has_debugger
    checks = [
        machine.check_gpus(found),
        machine.check_ports(),
        machine.check_variables(),
        machine.check_shared_memory(),
        machine.check_job_folder(),
    ]
    if can_try:
        checks.append(trial.run_trial(python, found))
    results = [passes(check) for check in checks]
    if not can_try:
        direct.answer("The trial run is left out until the failures above are mended.")
    return 0 if can_try and all(results) else 1
