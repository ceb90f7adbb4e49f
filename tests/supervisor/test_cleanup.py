"""However the job ends, nothing of it is left, and nothing else is touched."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from harness import wait_until
from harness.job import DISTDEBUG, is_alive

# Each child ignores SIGTERM and has an empty environment; one has its own session, one no parent.
HOSTILE_CHILDREN = '''
import signal, subprocess
CHILD = """
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
{}
os.write(1, b"child %d" % os.getpid() + os.linesep.encode())
time.sleep(600)
"""
for setup in ("pass", "os.setsid()", "os.setsid(); os.fork() and os._exit(0)"):
    subprocess.Popen([sys.executable, "-c", CHILD.format(setup)], env={})
signal.signal(signal.SIGTERM, signal.SIG_IGN)
wait_for("go")
if rank == 1 and open("go").read() == "fail":
    raise ValueError("boom")
'''


def children_of(job, count):
    job.expect(r"child \d+\n", count)
    job.processes()
    return [psutil.Process(int(line.split()[-1])) for line in job.out.splitlines()]


def go(folder, how):
    (folder / "going").write_text(how)
    (folder / "going").rename(folder / "go")


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("exit", 0),
        ("fail", 1),
        ("SIGINT", 130),
        ("SIGTERM", 143),
        ("SIGHUP", 129),
        ("SIGKILL", -9),
        ("group", -9),
    ],
)
def test_no_descendant_survives(plain, launch, tmp_path, cleanup, ending, code):
    bystander = cleanup.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
    job = launch(plain(HOSTILE_CHILDREN))
    children = children_of(job, 6)
    if ending == "group":
        os.killpg(job.process.pid, signal.SIGKILL)
    elif ending.startswith("SIG"):
        job.process.send_signal(getattr(signal, ending))
    else:
        go(tmp_path, ending)
    assert job.process.wait(60) == code
    job.assert_nothing_left(deadline=3)
    job.wait()
    assert not any(map(is_alive, children))
    assert bystander.poll() is None
    assert not list(job.runtime.glob("*/*"))
    assert job.err.count("Traceback") == (ending == "fail")
    if ending == "exit":
        assert "their children get 5 s" in job.err
        assert all(f"pid {child.pid} " in job.err for child in children)


def test_a_child_that_the_launcher_inherited_is_not_the_jobs(plain, start):
    program = ["sh", "-c", 'sleep 600 >/dev/null 2>&1 & echo $!; exec "$@"', "sh", *DISTDEBUG]
    job = start("run", plain("raise ValueError"), program=program)
    assert job.wait() == 1
    inherited = psutil.Process(int(job.out))
    assert is_alive(inherited)
    inherited.kill()


def test_children_get_time_to_finish_after_a_normal_exit(plain, launch, tmp_path):
    job = launch(
        "-n",
        1,
        plain("""
        if os.fork() == 0:
            wait_for("go")
            print("uploaded")
    """),
    )
    job.expect("their children get")
    go(tmp_path, "")
    assert job.wait() == 0
    assert job.out == "[rank 0] uploaded\n"


def test_keep_children_leaves_them_able_to_print(plain, run, tmp_path):
    job = run(
        "-n",
        1,
        "--keep-children",
        "--log-dir",
        "logs",
        plain("""
        if os.fork() == 0:
            wait_for("go")
            print("uploaded")
    """),
    )
    assert "leaving their children: pid" in job.err
    go(tmp_path, "")
    wait_until(lambda: "uploaded" in (tmp_path / "logs/rank0.log").read_text(), "the child's line")


def test_ctrl_c_runs_finally_blocks_and_prints_no_traceback(plain, launch):
    job = launch(
        plain("""
        try:
            print("up")
            wait_for("never")
        finally:
            print("saved")
    """)
    )
    job.expect("up", 2)
    os.killpg(job.process.pid, signal.SIGINT)
    assert job.wait() == 130
    assert job.out.count("saved") == 2
    assert job.err == "distdebug: stopped by Ctrl-C\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.full
def test_a_paused_rank_its_blocked_peer_and_their_workers_all_end(gloo, debug, number):
    job, editor = debug(
        gloo("""
        torch.multiprocessing.set_start_method("fork")
        batches = iter(torch.utils.data.DataLoader(range(99), num_workers=2))
        dist.barrier()  # @barrier
    """),
        "barrier",
    )
    editor.stop(0)
    editor.wait_for_name(r"rank 1 \(waiting in barrier.*")
    assert len(job.processes()) >= 8
    job.process.send_signal(number)
    job.process.wait(60)
    job.assert_nothing_left(deadline=3)
    assert "Traceback" not in job.err


def test_ctrl_c_while_waiting_for_an_editor(plain, launch):
    job = launch("--debug-rank", 0, "--port", 0, plain("print('ran')"))
    job.expect("waiting for a debugger")
    job.rank_process(1)
    job.process.send_signal(signal.SIGINT)
    assert job.wait() == 130
    assert job.out == ""
    assert "Traceback" not in job.err


@pytest.mark.parametrize("launcher_too", [False, True])
def test_a_killed_guardian_leaves_no_rank(plain, launch, launcher_too):
    job = launch(plain("print('up'); wait_for('never')"))
    job.expect("up", 2)
    guardian = job.rank_process(0).parent()
    if launcher_too:
        guardian.suspend()
        job.process.kill()
    guardian.kill()
    assert job.wait() == (-9 if launcher_too else 1)
    job.assert_nothing_left(deadline=10)


def test_nohup_is_respected(plain, start, tmp_path):
    job = start(
        "run",
        plain("print('up'); wait_for('go')"),
        program=["nohup", sys.executable, "-m", "distdebug"],
    )
    job.expect("up", 2)
    job.process.send_signal(signal.SIGHUP)
    go(tmp_path, "")
    assert job.wait() == 0


def test_ctrl_z_suspends_the_ranks_too(plain, launch, tmp_path):
    job = launch(plain("print('up'); wait_for('go')"))
    job.expect("up", 2)
    processes = [psutil.Process(job.process.pid), job.rank_process(0), job.rank_process(1)]
    job.process.send_signal(signal.SIGTSTP)
    wait_until(lambda: {p.status() for p in processes} == {psutil.STATUS_STOPPED}, "all to stop")
    go(tmp_path, "")
    job.process.send_signal(signal.SIGCONT)
    assert job.wait() == 0


# distdebug, which gets SIGKILL when it first raises the audit event that its first argument names.
KILLED_AT_EVENT = """
import os, signal, sys
from distdebug.__main__ import main
fatal = sys.argv.pop(1)
def kill(event, arguments):
    if event == fatal:
        os.write(1, str(len(os.listdir(f"runtime/distdebug-{os.geteuid()}"))).encode())
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(kill)
main()
"""


@pytest.mark.parametrize("event", ["os.symlink", "shutil.rmtree"], ids=["filled", "removed"])
@pytest.mark.parametrize("command", ["run", "exec", "serve"])
def test_no_folder_is_left_by_a_launcher_that_is_killed_as_the_folder_is(
    plain, start, command, event
):
    arguments = {
        "run": [plain("")],
        "exec": ["--", "true"],
        "serve": ["--world-size", 1, "--job-file", "job"],
    }
    program = [sys.executable, "-c", KILLED_AT_EVENT, event]
    job = start(command, *arguments[command], program=program)
    if (command, event) == ("serve", "shutil.rmtree"):
        job.expect("to join on")
        job.process.terminate()
    assert job.wait() == -signal.SIGKILL
    assert job.out == "1"  # the number of job folders at that moment
    job.assert_nothing_left()
    assert not list(job.runtime.glob("*/*"))


@pytest.mark.parametrize("command", [["run", "-n", 1, "-m", "this"], ["exec", "--", "true"]])
def test_too_few_open_files_are_refused_before_a_guardian_starts(start, command):
    limited = ["sh", "-c", 'ulimit -n 12 && exec "$@"', "-", sys.executable, "-m", "distdebug"]
    job = start(*command, program=limited)
    assert job.wait() == 2
    assert job.err.endswith("raise `ulimit -n` from 12\n") and job.err.count("\n") == 1
