"""A rank is told to stop once. It gets --grace to clean up, and none of it if it is stuck."""

import signal
import subprocess

import pytest

from harness import wait_until

pytestmark = pytest.mark.full

# Longer than any test waits, so a job that ends has not waited for its grace.
FOR_EVER = ("--grace", 3600)
WAITING = r"waiting up to 3600 s for {} to clean up"
# The clean-up lasts until the test lets it end.
COUNTS_SIGNALS = """
import signal
def save(number, frame):
    print("got", signal.Signals(number).name)
    wait_for("go")
    print("saved")
    sys.exit()
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, save)
print("up")
"""
SPAWNS = """
import torch.distributed as dist, torch.multiprocessing as mp
def train(rank):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    dist.barrier()
    exec(BODY, globals())
    if rank == 1:
        wait_for("fail")
        raise ValueError("boom")
    wait_for("never")
if __name__ == "__main__":
    mp.start_processes(train, nprocs=2, start_method="fork")
"""


@pytest.fixture
def let_save(tmp_path):
    """Let the clean-up end, once the launcher has said that it waits for these ranks."""

    def let_save(job, ranks):
        job.expect(WAITING.format(ranks))
        (tmp_path / "go").touch()

    return let_save


def signals_in(job):
    return sorted(line for line in job.out.splitlines() if "] got " in line)


@pytest.mark.parametrize(
    ("sent", "got"), [("SIGINT", "SIGINT"), ("SIGTERM", "SIGTERM"), ("SIGHUP", "SIGTERM")]
)
def test_a_handler_is_entered_once_and_finishes(plain, launch, let_save, sent, got):
    job = launch(*FOR_EVER, plain(COUNTS_SIGNALS + "wait_for('never')"))
    job.expect("up", 2)
    job.process.send_signal(getattr(signal, sent))
    let_save(job, "ranks 0-1")
    assert job.wait() == 128 + getattr(signal, sent)
    assert signals_in(job) == [f"[rank 0] got {got}", f"[rank 1] got {got}"]
    assert job.out.count("saved") == 2 and "cut off" not in job.err


def test_a_signal_to_every_process_is_not_repeated(plain, launch, let_save):
    job = launch("-n", 1, *FOR_EVER, plain(COUNTS_SIGNALS + "wait_for('never')"))
    job.expect("up")
    rank = job.rank_process(0)
    for process in (rank, rank.parent()):
        process.terminate()
    job.expect("got")
    job.process.terminate()
    let_save(job, "rank 0")
    assert job.wait() == 143
    assert signals_in(job) == ["[rank 0] got SIGTERM"]


def test_every_form_of_clean_up_finishes_with_its_workers(plain, launch, let_save):
    script = plain("""
        import atexit, subprocess
        worker = subprocess.Popen(["sleep", "600"])
        def save():
            wait_for("go")
            print("saved", worker.poll())
        if rank == 0:
            atexit.register(save)
        try:
            print("up")
            wait_for("never")
        except KeyboardInterrupt:
            if rank == 1:
                save()
        if rank == 2:
            save()
    """)
    job = launch("-n", 4, *FOR_EVER, script)
    job.expect("up", 4)
    job.process.send_signal(signal.SIGINT)
    let_save(job, "ranks 0-2")
    assert job.wait() == 130
    assert job.out.count("saved None") == 3
    assert job.last_line == "distdebug: stopped by Ctrl-C"


@pytest.mark.parametrize(
    ("grace", "then", "said"),
    [
        (2, None, "rank 0 was cut off after 2 s, while cleaning up; a larger --grace"),
        (3600, signal.SIGINT, "rank 0 was cut off while cleaning up"),
        (3600, signal.SIGKILL, ""),
    ],
)
def test_an_endless_clean_up_is_cut_off(plain, launch, grace, then, said):
    job = launch("-n", 1, "--grace", grace, plain(COUNTS_SIGNALS + "wait_for('never')"))
    job.expect("up")
    job.process.send_signal(signal.SIGINT)
    if then:
        job.expect(WAITING.format("rank 0"))
        job.process.send_signal(then)
    assert job.wait() == (-9 if then == signal.SIGKILL else 130)
    job.assert_nothing_left()
    assert said in job.err
    assert signals_in(job) == ["[rank 0] got SIGINT"]


def test_after_a_failure_peers_clean_up_with_or_without_a_signal(plain, launch, let_save, tmp_path):
    script = plain(
        COUNTS_SIGNALS
        + """
if rank == 2:
    wait_for("fail")
    raise ValueError("boom")
try:
    if rank == 1:
        print("up")
        raise ConnectionError
    wait_for("never")
except ConnectionError:
    wait_for("uploaded")
    print("left")
"""
    )
    job = launch("-n", 3, *FOR_EVER, script)
    job.expect("up", 4)
    (tmp_path / "fail").touch()
    job.expect("the job has failed; rank 1 gets 3600 s to clean up")
    (tmp_path / "uploaded").touch()
    let_save(job, "rank 0")
    assert job.wait() == 1
    assert job.out.count("[rank 0] got") == 1
    assert "[rank 0] saved" in job.out and "[rank 1] left" in job.out
    assert job.last_line == "distdebug: rank 2 failed first: ValueError: boom"


def test_the_failed_rank_is_cut_off_after_its_grace(plain, run):
    script = plain("import atexit; atexit.register(wait_for, 'never'); raise ValueError('boom')")
    job = run("-n", 1, "--grace", 2, script, code=1)
    assert "rank 0 gets 2 s to clean up" in job.err
    assert "rank 0 was cut off after 2 s" in job.err


def test_a_rerun_waits_for_the_clean_up(plain, launch, let_save):
    script = plain(COUNTS_SIGNALS + "wait_for('never')\n")
    job = launch("-n", 1, "--watch", *FOR_EVER, script)
    job.expect("up")
    script.path.write_text("print('new')\n")
    let_save(job, "rank 0")
    job.expect("the run succeeded")
    assert job.out.endswith("[rank 0] got SIGTERM\n[rank 0] saved\n[rank 0] new\n")
    assert job.out.count("got") == 1


def test_stop_waits_for_a_running_rank_and_not_for_a_paused_one(plain, debug, let_save):
    script = plain("""
        import signal
        told = []
        signal.signal(signal.SIGTERM, lambda *_: told.append(1))
        print("up")
        wait_for("go")  # @wait
        print("saved", len(told))
    """)
    job, editor = debug(script, "wait", options=FOR_EVER)
    editor.stop(0)
    job.expect(r"\] up", 2)
    paused = job.rank_process(0)
    editor.request("terminate")
    wait_until(lambda: not paused.is_running(), "the paused rank to be killed")
    let_save(job, "rank 1")
    assert job.wait() == 143
    assert "[rank 1] saved 1" in job.out and "cut off" not in job.err


def test_a_clean_up_that_reaches_a_breakpoint_is_cut_off(plain, debug, let_save):
    script = plain("""
        try:
            print("up")
            wait_for("never")
        except KeyboardInterrupt:
            wait_for("go")
            print("saved")  # @save
    """)
    job, _ = debug(script, "save", n=1, options=FOR_EVER)
    job.expect(r"\] up")
    job.process.send_signal(signal.SIGINT)
    let_save(job, "rank 0")
    assert job.wait() == 130
    assert f"cut off while cleaning up: it had stopped at {script.place('save')}" in job.err


def test_quit_lets_the_handler_of_a_paused_rank_finish(plain, launch, let_save):
    script = plain(COUNTS_SIGNALS + "breakpoint()\nwait_for('never')\n")
    job = launch("-n", 1, "--terminal", *FOR_EVER, script, stdin=subprocess.PIPE)
    job.process.stdin.write(b"c\nq\n")
    job.process.stdin.close()
    let_save(job, "rank 0")
    assert job.wait() == 143
    assert signals_in(job) == ["[rank 0] got SIGTERM"] and "saved" in job.out


def test_ranks_clean_up_together(distributed, launch, let_save, tmp_path):
    script = distributed("""
        try:
            print("up")
            time.sleep(600)
        except KeyboardInterrupt:
            while rank == 0 and not os.path.exists("go"):
                time.sleep(0.01)
            dist.all_reduce(x := torch.ones(1, device=device))
            print("saved", x.item())
        dist.destroy_process_group()
    """)
    job = launch("-n", 2, *FOR_EVER, script)
    job.expect(r"\] up", 2)
    job.process.send_signal(signal.SIGINT)
    let_save(job, "ranks 0-1")
    assert job.wait() == 130
    assert job.out.count("saved 2.0") == 2


def test_a_deadlock_gets_no_grace_though_its_ranks_have_handlers(gloo, run):
    script = gloo("""
        import signal
        signal.signal(signal.SIGTERM, lambda *_: None)
        dist.recv(torch.ones(1), 1 - rank)
    """)
    job = run(*FOR_EVER, "--exit-on-hang", script, code=124)
    assert "clean" not in job.err


def test_a_clean_up_that_waits_for_a_stuck_peer_is_cut_off(gloo, launch, status):
    script = gloo("""
        try:
            print("up")
            dist.recv(torch.ones(1), 0) if rank else time.sleep(600)
        finally:
            dist.barrier()  # @barrier
    """)
    job = launch(*FOR_EVER, script)
    job.expect("up", 2)
    status(lambda found: found["ranks"][1]["state"] == "waiting")
    job.process.send_signal(signal.SIGINT)
    assert job.wait() == 130
    assert f"rank 0 was cut off while cleaning up: barrier at {script.place('barrier')}" in job.err


def test_a_child_that_was_never_told_does_not_hold_the_job_up(plain, launch):
    script = plain("""
        import multiprocessing
        multiprocessing.get_context("fork").Process(target=wait_for, args=["never"]).start()
        print("up")
        wait_for("never")
    """)
    job = launch("-n", 1, *FOR_EVER, script)
    job.expect("up")
    job.process.send_signal(signal.SIGINT)
    assert job.wait() == 130


@pytest.mark.parametrize(
    ("cause", "code", "ranks"), [("SIGINT", 130, 2), ("SIGTERM", 143, 2), ("fail", 1, 1)]
)
def test_spawned_ranks_are_told_once(plain, launch, let_save, tmp_path, cause, code, ranks):
    job = launch("-n", 1, *FOR_EVER, plain(f"BODY = {COUNTS_SIGNALS!r}{SPAWNS}"))
    job.expect(r"\] up", 2)
    if cause == "fail":
        (tmp_path / "fail").touch()
    else:
        job.process.send_signal(getattr(signal, cause))
    let_save(job, "ranks 0-1" if ranks == 2 else "rank 0")
    assert job.wait() == code
    got = "SIGINT" if cause == "SIGINT" else "SIGTERM"
    assert signals_in(job) == [f"[rank {rank}] got {got}" for rank in range(ranks)]
    assert job.out.count("saved") == ranks


def test_a_clean_up_can_run_collectives_while_they_are_checked(gloo, launch):
    script = gloo("""
        try:
            print("up")
            time.sleep(600)
        except KeyboardInterrupt:
            dist.all_reduce(total := torch.ones(1))
            print("saved", total.item())
    """)
    job = launch(*FOR_EVER, "--check-collectives", script)
    job.expect("up", 2)
    job.process.send_signal(signal.SIGINT)
    assert job.wait() == 130
    assert job.out.count("saved 2.0") == 2
