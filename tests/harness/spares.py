"""Users get spare interpreters beside a debugged job. Tests get none, unless they ask."""

import contextlib

import psutil

from harness.job import wait_until

WITH_SPARES = {"DISTDEBUG_COLD": None}


def wait_for_spares(job, size):
    """They start once a rank has stopped. Each looks like a second copy of its rank."""

    def count():
        found = 0
        for process in job.processes():
            with contextlib.suppress(psutil.Error, AttributeError):  # it may be ending
                found += "RANK" in process.environ() and "RANK" not in process.parent().environ()
        return found

    wait_until(lambda: count() == 2 * size, "a spare for each rank")
