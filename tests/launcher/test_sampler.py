"""The signal for a stack can crash a thread that runs Python, so few ranks may get it."""

import asyncio
import sys
import time
from unittest.mock import Mock

import psutil
import pytest

from distdebug.launcher.monitors.sampler import Sampler
from distdebug.launcher.ranks.ownership import OwnRanks
from distdebug.launcher.ranks.table import Process, ProcessTable
from distdebug.model.process_id import ProcessId

from harness import wait_until

JUST_NOW, LONG_AGO = 3600, -3600  # a time to come stays recent however slowly the test runs


@pytest.mark.parametrize(
    ("code", "state", "asked_at", "is_signalled"),
    [
        ("while True: pass", "running", JUST_NOW, False),
        ("while True: pass", "running", LONG_AGO, True),
        ("import signal; signal.pause()", "sleeping", JUST_NOW, True),
        ("import signal; signal.raise_signal(signal.SIGSTOP)", "stopped", LONG_AGO, False),
    ],
)
def test_a_silent_rank_is_signalled_only_if_it_sleeps_or_is_stuck(
    start, code, state, asked_at, is_signalled
):
    job = start("-c", f"print('up', flush=True)\n{code}", program=[sys.executable])
    job.expect("up")
    wait_until(lambda: psutil.Process(job.process.pid).status() == state, state)
    ownership, table = OwnRanks(), ProcessTable(1)
    ownership.request_stack_dump = Mock()

    async def sample():
        process = Process(ProcessId.of_rank(0), None, pid=job.process.pid)
        process.questions[object] = (asyncio.Future(), time.monotonic() + asked_at)
        table.add(process)
        await Sampler(table, ownership, dict, lambda _: "")._dump_stacks([process])

    asyncio.run(sample())
    job.process.kill()
    assert ownership.request_stack_dump.called == is_signalled
