"""Starts the same work under distdebug or under the peer, with the tests' harness."""

import contextlib
import json
import re
import signal
import statistics
import sys
import tempfile
from pathlib import Path

from harness import Editor, Job, Script

WORK = Path(__file__).with_name("work")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone"]

running_on = contextlib.ExitStack()  # the jobs that last until their benchmark ends


def work(name):
    return Script(WORK / f"{name}.py")


@contextlib.contextmanager
def started(*args, **options):
    with tempfile.TemporaryDirectory() as folder:
        job = Job(args, folder, env={"DISTDEBUG_COLD": None}, **options)
        try:
            yield job
        except Exception:
            print(f"exit code {job.process.poll()} from {args}\n{job.err[-5000:]}", file=sys.stderr)
            raise
        finally:
            job.process.terminate()
            job.process.wait()
            for process in job.processes():  # debugpy's adapters outlive torchrun
                with contextlib.suppress(Exception):
                    process.kill()


def suspended_between_turns(running, measure):
    """A contender that lets a job run only while `measure` does.

    A shared machine's speed drifts. Short turns of jobs that stay up see nearly the same speed.
    """
    processes = running.processes()

    def send(number):
        for process in processes:
            process.send_signal(number)

    def take_turn():
        send(signal.SIGCONT)
        figures = measure()
        send(signal.SIGSTOP)
        return figures

    send(signal.SIGSTOP)
    running_on.callback(send, signal.SIGCONT)
    return take_turn


def taking_turns(job, batches):
    """A contender from a job that prints `took SECONDS` for ever."""
    running = running_on.enter_context(job)
    running = running[0] if isinstance(running, tuple) else running
    running.expect("took ")

    def measure():
        count = running.out.count("took ") + 1 + batches  # the first has been suspended
        running.expect(r"took \S+\n", count)
        seconds = re.findall(r"took (\S+)\n", running.out)[count - batches : count]
        return {"step ms": 1000 * statistics.mean(map(float, seconds))}

    return suspended_between_turns(running, measure)


def ours(ranks, *args, **options):
    return started("run", "-n", ranks, *args, **options)


def torchrun(ranks, *args, **options):
    return started("--nproc-per-node", ranks, *args, program=TORCHRUN, **options)


@contextlib.contextmanager
def ours_debugged(ranks, script, *args, points=(), options=(), **streams):
    with ours(ranks, "--debug-rank", "all", "--port", 0, *options, script, *args, **streams) as job:
        editor = Editor.connect(job.port)
        try:
            yield job, [editor.attach(script, *points)]
        finally:
            editor.vanish()


@contextlib.contextmanager
def torchrun_debugged(ranks, script, *args, points=()):
    with torchrun(ranks, work("with_debugpy"), script, *args) as job:
        job.expect("listens on", ranks)
        editors = [Editor.connect(int(port)) for port in re.findall(r"listens on (\d+)", job.out)]
        try:
            yield job, [editor.attach(script, *points, justMyCode=True) for editor in editors]
        finally:
            for editor in editors:
                editor.vanish()


@contextlib.contextmanager
def served(ranks):
    options = ["--job-file", "job", "--debug-rank", "all", "--port", 0]
    with started("serve", "--world-size", ranks, *options) as job:
        folder, editor = job.runtime.parent, Editor.connect(job.port).attach()

        def ask_status():
            command = Job(["status", "--json"], folder)
            assert command.wait() == 0, command.err
            return json.loads(command.out)

        with started(work("simulated_ranks"), folder / "job", ranks, program=[sys.executable]):
            yield ask_status, editor
