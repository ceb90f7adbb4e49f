"""Finding a job's processes."""

import os
import signal
import sys

from distdebug.supervisor import process_tree

CHAIN = """
    import os, signal
    for _ in range(12):
        print(os.getpid(), flush=True)
        if os.fork():
            os.wait()
            os._exit(0)
    print("last", os.getpid(), flush=True)
    signal.pause()
"""


def test_a_parent_is_listed_before_its_children(write, start):
    """A shell that is signalled after its child has time to run its next command."""
    job = start(write(CHAIN), program=[sys.executable])
    job.expect(r"last \d+")
    top, *below = map(int, job.out.replace("last", "").split())
    found = process_tree.members(top, None)
    os.kill(below[-1], signal.SIGTERM)
    assert job.wait() == 0
    assert [process.pid for process in found] == below
