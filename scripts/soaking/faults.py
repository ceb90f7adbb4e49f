"""The faults. Each gets a trial, does its harm, and returns the exit codes that would be right."""

import contextlib
import os
import signal
import socket
import time

import psutil

from harness import Editor, pycharm, wait_until

_REQUEST = b'{"seq": 99, "type": "request", "command": "threads"}'


def _expect_blame(job, rank):
    job.wait()
    assert f"rank {rank} failed first" in job.last_line, f"rank {rank} is not blamed"


def _press_keys(trial, editor):
    thread = editor.event("stopped")["threadId"]
    for _ in range(trial.random.randrange(4)):
        command = trial.random.choice(["next", "stepIn", "continue", "pause", "stackTrace"])
        editor.send(command, threadId=thread)
        time.sleep(trial.random.uniform(0, 0.03))


def rank_killed(trial):
    job = trial.run()
    trial.any_rank(job).kill()
    _expect_blame(job, trial.victim)
    return {job: [137]}


def rank_stopped(trial):
    job = trial.run()
    (rank := trial.any_rank(job)).suspend()
    trial.dawdle()
    if trial.random.random() < 0.5:
        job.process.send_signal(signal.SIGINT)
        return {job: [130]}
    rank.resume()
    return trial.finish(job)


def launcher_killed(trial):
    job = trial.run(*trial.random.choice([[], ["--debug-rank", "all", "--port", 0], ["--watch"]]))
    trial.dawdle()
    job.process.kill()
    return {job: [-signal.SIGKILL]}


def launcher_stopped(trial):
    job = trial.run()
    for number in (signal.SIGSTOP, signal.SIGCONT):
        trial.dawdle()
        job.process.send_signal(number)
    return trial.finish(job)


def guardian_killed(trial):
    job = trial.run()
    trial.any_rank(job).parent().kill()
    return {job: [1]}


def interrupted_twice(trial):
    job = trial.run(*trial.random.choice([[], ["--debug-rank", "all", "--port", 0]]))
    wait_until(lambda: trial.has_begun(job), "the launcher's own code")
    for longest in (1.0, 0.1):
        trial.dawdle(longest)
        job.process.send_signal(signal.SIGINT)
    return {job: [130, -signal.SIGINT]}  # a shell shows both as 130


def editor_dropped(trial):
    job = trial.run("--debug-rank", "all", "--port", 0)
    connection = socket.create_connection(("127.0.0.1", job.port))
    editor = Editor.over(connection).attach(trial.script, "loop")
    _press_keys(trial, editor)
    frame = b"Content-Length: %d\r\n\r\n%b" % (len(_REQUEST), _REQUEST)
    connection.sendall(frame[: trial.random.randrange(len(frame))])
    editor.vanish()
    return trial.finish(job)


def full_log_disk(trial):
    (logs := trial.folder / "logs").mkdir()
    (logs / f"rank{trial.random.randrange(trial.ranks)}.log").symlink_to("/dev/full")
    job = trial.run("--log-dir", logs)
    job.expect("No space left")
    return trial.finish(job)


def stale_job_folder(trial):
    """One of a process that has gone, and one whose pid another program has now."""
    root = trial.folder / "runtime" / f"distdebug-{os.geteuid()}"
    root.mkdir(0o700, parents=True)
    for pid in (4_000_000, os.getpid()):
        (stale := root / f"{pid}-old").mkdir()
        with socket.socket(socket.AF_UNIX) as control:
            control.bind(str(stale / "control"))
        os.utime(stale, (0, 0))
    job = trial.run()
    trial.any_rank(job)
    return {trial.start("status"): [0], **trial.finish(job, after=trial.jobs[-1])}


def eight_at_once(trial):
    trial.arguments = []
    jobs = [trial.run("--debug-rank", 0, "--no-wait") for _ in range(8)]
    assert len({job.port for job in jobs}) == 8, "two jobs share a port"
    trial.dawdle()
    trial.finish(jobs[0])
    return {job: [0] for job in jobs}


def serve_killed(trial):
    trial.arguments = []
    options = ["--job-file", "job", "--debug-rank", "all", "--port", 0]
    serve = trial.start("serve", "--world-size", trial.ranks, *options)
    editor = Editor.connect(serve.port).attach(trial.script, "loop")
    ranks = [
        trial.start("join", "--job-file", "job", trial.script, env={"RANK": str(rank)})
        for rank in range(trial.ranks)
    ]
    serve.expect("no rank is missing")
    with contextlib.closing(editor):
        trial.dawdle()
        serve.process.kill()
    trial.finish(serve, after=serve)
    return {serve: [-signal.SIGKILL], **{rank: [0] for rank in ranks}}


def rank_killed_under_exec(trial):
    job = trial.execute()
    job.expect("working")
    trial.any_rank(job).kill()
    return {job: [137]}


def exec_ended(trial):
    job = trial.execute(*trial.random.choice([[], ["--debug-rank", "all", "--port", 0]]))
    wait_until(lambda: trial.has_begun(job), "the launcher's own code")
    trial.dawdle()
    job.process.send_signal(number := trial.random.choice([signal.SIGKILL, signal.SIGTERM]))
    return {job: [-number] + [143] * (number == signal.SIGTERM)}


def pycharm_dropped(trial):
    """PyCharm's connection breaks during some steps, or its Stop button sends SIGINT."""
    ide = pycharm.PyCharm(trial.script, "loop")
    with contextlib.closing(ide):
        job = trial.run("--debug-rank", "all", program=ide.debug_button())
        ide.next_stop()
        ide.lines(range(trial.ranks))  # as a user does, see every rank stopped before stepping
        for _ in range(trial.random.randrange(3)):
            ide.step()
            ide.lines(range(trial.ranks))
        ide.press(trial.random.choice([pycharm.STEP_OVER, pycharm.STEP_INTO, pycharm.RESUME]))
        time.sleep(trial.random.uniform(0, 0.03))
        if trial.random.random() < 0.5:
            job.process.send_signal(signal.SIGINT)
            job.wait()
            return {job: [130]}
        ide.processes[0].connection.shutdown(socket.SHUT_RDWR)
    return trial.finish(job)


def worker_killed(trial):
    job = trial.train(arguments=["workers"])
    job.expect("working", 2)
    rank = trial.random.randrange(2)
    trial.dawdle(0.1)
    pid = int(job.expect(rf"rank {rank} has pid (\d+)\n")[1])
    trial.random.choice(psutil.Process(pid).children()).kill()
    _expect_blame(job, rank)
    assert "worker" in job.last_line, "the worker is not named"
    return {job: [1]}


def editor_dropped_in_worker(trial):
    job = trial.train("--debug-rank", "all", "--port", 0, arguments=["workers"])
    with contextlib.closing(Editor.connect(job.port).attach(trial.training, "batch")) as editor:
        _press_keys(trial, editor)
    return trial.finish(job)


def bug_under_check(trial):
    bug, rank = trial.random.choice(["nan", "drift", "mismatch"]), trial.random.randrange(3)
    job = trial.train("--check", ranks=3)
    job.expect("working")
    trial.dawdle(0.1)
    (trial.folder / "new").write_text(f"{bug} {rank}")
    (trial.folder / "new").rename(trial.folder / "bug")
    _expect_blame(job, rank)
    assert bug == "drift" or trial.training.place(bug) in job.err, "the line is not named"
    return {job: [1]}


def killed_under_check(trial):
    job = trial.train("--check")
    job.expect("working", 2)
    rank = trial.random.randrange(2)
    trial.dawdle(0.1)
    os.kill(int(job.expect(rf"rank {rank} has pid (\d+)\n")[1]), signal.SIGKILL)
    _expect_blame(job, rank)
    return {job: [137]}


def recording_cut_off(trial):
    job = trial.train("--record", "recording", "--record-steps", "0-100000")
    job.expect("working", 2)
    trial.dawdle(0.1)
    if is_launchers := trial.random.random() < 0.5:
        job.process.kill()
    else:
        os.kill(int(job.expect(r"rank 1 has pid (\d+)\n")[1]), signal.SIGKILL)
    job.assert_nothing_left()
    diff = trial.start("diff", "recording", "recording")
    diff.wait()
    said = (diff.out + diff.err).splitlines()
    assert len(said) == 1 and "is cut short" in said[0], said
    return {job: [-signal.SIGKILL if is_launchers else 137], diff: [3]}


TRAINING = [
    worker_killed,
    editor_dropped_in_worker,
    bug_under_check,
    killed_under_check,
    recording_cut_off,
]
QUICK = [
    rank_killed,
    rank_stopped,
    launcher_killed,
    launcher_stopped,
    guardian_killed,
    interrupted_twice,
    editor_dropped,
    full_log_disk,
    stale_job_folder,
    eight_at_once,
    serve_killed,
    rank_killed_under_exec,
    exec_ended,
    pycharm_dropped,
]
