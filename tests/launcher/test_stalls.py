"""Jobs in which no rank waits for another, and ranks or workers that are killed."""

import os
import re
import signal

import pytest

from harness.backends import FORK

pytestmark = pytest.mark.full

LOADER = """
import signal, threading
lock, trouble = threading.Lock(), sys.argv[1]
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 8
    def __getitem__(self, index):
        if index == 5 and trouble == "lock":
            lock.acquire()  # @lock
        if index == 5 and rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.ones(4)
with lock:
    options = dict(num_workers=1, timeout=7, multiprocessing_context="fork")
    batches = iter(torch.utils.data.DataLoader(Rows(), **options))
for batch in batches:  # @loop
    dist.all_reduce(batch.to(device))
"""


def test_a_stall_shows_the_workers_and_ends_once_a_lifted_timeout_is_over(distributed, run):
    script = distributed(LOADER)
    job = run("-n", 2, *FORK, "--exit-on-hang", "--hang-after", 2, script, "lock", code=124)
    assert (
        f"distdebug: stall: ranks 0-1 wait for a batch at {script.place('loop')}\n"
        f"distdebug:   on ranks 0-1, DataLoader worker 0 is at {script.place('lock')}"
    ) in job.err
    assert "timeout of 7 s would have fired by now" in job.err
    assert job.err.splitlines()[-1].startswith("distdebug: ended by --exit-on-hang: stall")


@pytest.mark.parametrize("backend", ["gloo"], indirect=True)
def test_a_dead_worker_is_named_in_the_last_line(distributed, run):
    job = run("-n", 2, *FORK, distributed(LOADER), "kill", code=1)
    last = job.err.splitlines()[-1]
    assert re.match(r".*rank 1 failed first: its DataLoader worker 0 .* killed by SIGKILL", last)


def test_polling_is_a_stall_which_ends_a_job_only_on_request(plain, launch, typed, tmp_path):
    script = plain("""
        wait_for("go")
        print("passed")  # @passed
    """)
    ended = launch("-n", 2, "--exit-on-stall", "--hang-after", 2, script)
    commands = typed(f"b {script.line('passed')}", "c")
    waited = launch(
        "-n", 1, "--exit-on-hang", "--hang-after", 2, "--terminal", script, stdin=commands
    )
    assert ended.wait() == 124
    assert "ended by --exit-on-stall: stall: ranks 0-1 wait without progress at" in ended.err
    waited.expect("distdebug: stall: rank 0")
    (tmp_path / "go").touch()
    assert waited.wait() == 0
    assert "(pause)" not in waited.out and "(breakpoint 1)" in waited.out


BUSY = {
    "one sleep": "time.sleep(9)",
    "a child computes": """
        code = "import time\\nwhile time.monotonic() < %r: pass" % (time.monotonic() + 9)
        subprocess.run([sys.executable, "-c", code])
    """,
    "a download": """
        server = socket.create_server(("127.0.0.1", 0))
        theirs, ours = socket.create_connection(server.getsockname()), server.accept()[0]
        def serve():
            for _ in range(18):
                theirs.sendall(bytes(2000))
                time.sleep(0.5)
            theirs.close()
        threading.Thread(target=serve).start()
        while ours.recv(9999):
            pass
    """,
    "input": """
        reading, writing = os.pipe()
        sys.stdin = open(reading)
        threading.Timer(9, os.write, (writing, b"\\n")).start()
        input()
    """,
}


def test_a_rank_that_sleeps_works_or_waits_for_input_is_not_stalled(write, launch):
    header = "import os, socket, subprocess, sys, threading, time\n"
    scripts = [write(text, f"job{n}.py", header) for n, text in enumerate(BUSY.values())]
    jobs = [launch("-n", 1, "--exit-on-stall", "--hang-after", 2, script) for script in scripts]
    assert dict(zip(BUSY, (job.wait() for job in jobs), strict=True)) == dict.fromkeys(BUSY, 0)


def test_a_rank_that_is_stuck_in_a_library_can_be_read(plain, launch, start, typed):
    script = plain("""
        import queue
        wanted = "a batch"
        queue.Queue().get()
    """)
    job = launch("-n", 1, "--hang-after", 2, script)
    job.expect("distdebug: stall")
    prompt = start("attach", stdin=typed("p wanted", "kill"))
    prompt.wait()
    assert "rank 0: 'a batch'  (waiting in wait)" in prompt.out
    assert job.wait() == 143


def test_a_killed_rank_gets_its_last_line_and_its_memory(plain, launch):
    script = plain("""
        kept = b"x" * (200 << 20)
        print("pid", os.getpid())
        import threading; threading.Event().wait()  # @last
    """)
    job = launch("-n", 1, "--hang-after", 2, script)
    job.expect("distdebug: stall")  # so the launcher has seen the rank there
    os.kill(int(job.expect(r"pid (\d+)")[1]), signal.SIGKILL)
    assert job.wait() == 137
    found = re.search(rf"rank 0 was last seen at {script.place('last')}, with (\d+) MiB", job.err)
    assert 200 < int(found[1]) < 300
