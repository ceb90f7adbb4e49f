"""The benchmarks. Each gives its contenders, the peer first; a contender returns its figures."""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import jobs
import psutil
from jobs import work

from harness import Editor, Script, wait_until
from harness.pycharm import PyCharm

MB = 1e6


def job():
    """A whole 4-rank job of one all_reduce."""

    def measure(start, *options):
        began = time.perf_counter()
        with start(4, *options, work("one_all_reduce")) as running:
            assert running.wait() == 0, running.err
            return {"wall s": time.perf_counter() - began}

    return {
        "torchrun": partial(measure, jobs.torchrun),
        "distdebug": partial(measure, jobs.ours),
        "--fork": partial(measure, jobs.ours, "--fork"),
    }


def start():
    """--help, the time until the first rank's process exists, and the launcher's memory."""

    def measure(start, program):
        began = time.perf_counter()
        subprocess.run([*program, "--help"], capture_output=True, check=True)
        helped, began = time.perf_counter() - began, time.clock_gettime(time.CLOCK_BOOTTIME)
        with start(1, work("first_line")) as running:
            made = float(running.expect(r"made at (\S+)\n")[1])
            memory = psutil.Process(running.process.pid).memory_info().rss / MB
        return {"--help s": helped, "first spawn s": made - began, "launcher MB": memory}

    return {
        "torchrun": partial(measure, jobs.torchrun, jobs.TORCHRUN),
        "distdebug": partial(measure, jobs.ours, [sys.executable, "-m", "distdebug"]),
    }


def no_rank():
    """The start of a Python process that is no rank; the median of 100."""

    def measure(*program):
        with jobs.started(sys.executable, work("python_starts"), program=program) as running:
            return {"start ms": 1000 * json.loads(running.expect(r"\{.*\}")[0])["start"]}

    return {"python": measure, "exec": partial(measure, sys.executable, "-m", "distdebug", "exec")}


def epoch():
    """The time to the first batch from two new workers, with an editor but no breakpoint."""

    def waiting_job(*options):
        """The jobs stay up and take turns, so that the machine's speed drifts little in a round."""
        job = jobs.ours_debugged(1, work("epochs"), options=options, stdin=subprocess.PIPE)
        return partial(measure, jobs.running_on.enter_context(job)[0])

    def measure(running):
        count = running.out.count("{") + 1
        os.write(running.process.stdin.fileno(), b"\n")
        found = json.loads(running.expect(r"\{.*\}", count)[0])
        return {f"{method} ms": 1000 * seconds for method, seconds in found.items()}

    return {
        "--skip-workers": waiting_job("--cold", "--skip-workers"),
        "distdebug": waiting_job("--cold"),
    }


def step():
    """A DDP step with three collectives, on two ranks that are not debugged."""

    def contender(start, *options):
        return jobs.taking_turns(start(2, *options, work("ddp_steps")), batches=2)

    return {
        "torchrun": contender(jobs.torchrun),
        "distdebug": contender(jobs.ours),
        "--check-collectives": contender(jobs.ours, "--check-collectives"),
    }


def checks():
    """A DDP step of a transformer of width 512 with 1,024 tokens, on two ranks, with each check."""

    def contender(*options, args=()):
        return jobs.taking_turns(jobs.ours(2, *options, work("transformer_steps"), *args), 1)

    return {
        "no check": contender(),
        **{flag: contender(flag) for flag in ("--check-nan", "--check-replicas", "--check")},
        "detect_anomaly": contender(args=["anomaly"]),
    }


def record():
    """The same step, while every step is recorded; the mean of 10."""

    def measure(*options, args=()):
        with jobs.ours(2, *options, work("transformer_steps"), *args) as running:
            running.expect(r"took \S+\n", 10)
            seconds = re.findall(r"took (\S+)\n", running.out)[:10]
            return {"step ms": 1000 * statistics.mean(map(float, seconds))}

    recording = partial(measure, "--record", "recording", "--record-steps", "0-11")
    writing = partial(measure, args=["write"])
    return {"not recorded": measure, "--record": recording, "only writing": writing}


def diff():
    """Two steps of that transformer on 8 ranks: their recorded run, and its comparison with 1."""
    kept = tempfile.TemporaryDirectory()

    def seconds(*args):
        began = time.monotonic()
        with jobs.started(*args) as running:
            assert running.wait() == 0, running.out + running.err
        return {"seconds": time.monotonic() - began}

    def run(ranks, folder="recording"):
        return seconds("run", "-n", ranks, "--record", folder, work("transformer_steps"), "split")

    folders = [f"{kept.name}/{ranks}" for ranks in (1, 8)]
    run(1, folders[0]), run(8, folders[1])
    return {"the run": partial(run, 8), "diff": lambda kept=kept: seconds("diff", *folders)}


def attached():
    """The small DDP step, in one long job to which an editor attaches, and then detaches."""
    job = jobs.ours(2, "--debug-rank", "all", "--no-wait", "--port", 0, work("ddp_steps"))
    running = jobs.running_on.enter_context(job)
    running.expect("took ", 32)  # by then the flight recorder is full, and a dump is at its slowest

    def measure():
        count = running.out.count("took ") + 6
        running.expect(r"took \S+\n", count)
        seconds = re.findall(r"took (\S+)\n", running.out)[count - 4 : count]
        return {"step ms": 1000 * statistics.mean(map(float, seconds))}

    def with_editor():
        editor = Editor.connect(running.port).attach()
        try:
            return measure()
        finally:
            editor.request("disconnect")
            editor.vanish()

    return {"no editor": measure, "editor": with_editor}


def _debuggers(contender):
    """Contenders for one rank, with and without a breakpoint that is never reached."""
    script = work("parallel_mlps")
    found = {"plain": contender(lambda: jobs.torchrun(1, script))}
    for name, start in (("debugpy", jobs.torchrun_debugged), ("distdebug", jobs.ours_debugged)):
        found[name] = contender(partial(start, 1, script))
        found[f"{name}, breakpoint"] = contender(partial(start, 1, script, points=["unreached"]))
    return found


def debugged_start():
    """The CPU time of one rank's start, up to its training loop."""

    def measure(job):
        with job() as running:
            running = running[0] if isinstance(running, tuple) else running
            return {"start-up CPU s": float(running.expect(r"started in (\S+)\n")[1])}

    return _debuggers(lambda job: partial(measure, job))


def debugged_step():
    """The CPU time of one rank's training step."""
    return _debuggers(lambda job: jobs.taking_turns(job(), batches=2))


def deep_stack():
    """The CPU time of Continue after a step, from a deep stack to its bottom, for 1,000 frames."""

    def measure(depth):
        script = work("recursion")
        with jobs.ours_debugged(1, script, depth, points=["top"]) as (running, [editor]):
            editor.stop(0)
            editor.step(0)
            editor.resume()
            return {"CPU ms": 1e6 * float(running.expect(r"took (\S+)\n")[1]) / depth}

    return {f"{depth} frames": partial(measure, depth) for depth in (1000, 3000, 10000)}


def lockstep():
    """From Step Over until every rank's stop has reached the editor; the median of 20 steps."""
    return {
        "debugpy, 8 sessions": _stepping(jobs.torchrun_debugged, 8),
        **{f"{n} ranks": _stepping(jobs.ours_debugged, n) for n in (8, 16, 32, 64)},
    }


def breakpoints():
    """The time to set and clear each of many breakpoints at the prompt, on two ranks."""

    def measure(count):
        with tempfile.TemporaryDirectory() as folder:
            script, typed = Path(folder, "long.py"), Path(folder, "commands")
            script.write_text("def unused():\n" + "    x = 1\n" * 1000)
            clock = "0: print('at', __import__('time').perf_counter())\n"
            numbers = range(1, count + 1)
            commands = [*(f"b {n + 1}\n" for n in numbers), *(f"cl {n}\n" for n in numbers)]
            typed.write_text("".join([clock, *commands, clock]))
            with typed.open() as keys, jobs.ours(2, "--terminal", script, stdin=keys) as running:
                assert running.wait() == 0, running.err
                began, ended = map(float, re.findall(r"\] at (\S+)", running.out))
        return {"breakpoint ms": 1000 * (ended - began) / count}

    return {"100": partial(measure, 100), "500": partial(measure, 500)}


def pycharm():
    """As `lockstep` on 8 ranks, under PyCharm's Debug button. Needs scripts/setup-editors."""

    def step():
        earlier = [thread.stop for thread in ide.threads.values()]
        ide.step()
        ide.wait_for(
            lambda: all(t.stop not in [None, *earlier] for t in ide.threads.values()), "stops"
        )

    def measure():
        return {"step ms": 1000 * statistics.median(timeit.repeat(step, number=1, repeat=20))}

    over_dap, ide = _stepping(jobs.ours_debugged, 8), PyCharm(work("counting"), "first")
    job = jobs.ours(8, "--debug-rank", "all", work("counting"), program=ide.debug_button())
    running = jobs.running_on.enter_context(job)
    ide.next_stop()
    ide.lines(range(8))
    return {"DAP": over_dap, "pydevd": jobs.suspended_between_turns(running, measure)}


def served():
    """`status` and a step under `serve`. One process simulates all the ranks."""

    def measure(ranks):
        with jobs.served(ranks) as (ask_status, editor):
            step = _time_steps([editor], ranks, _stops([editor], ranks))
            began = time.perf_counter()
            found = ask_status()
            seconds = time.perf_counter() - began
            assert all(rank["stack"] and rank["memory_bytes"] for rank in found["ranks"])
            return {"step ms": step, "status s": seconds}

    return {f"{n} ranks": partial(measure, n) for n in (8, 64, 256)}


def rerun():
    """From a saved edit until four ranks have stopped at the start of their training loop."""

    def cold(start):
        began = time.perf_counter()
        with start(4, work("parallel_mlps"), points=["loop"]) as (_, editors):
            for editor in editors * (4 // len(editors)):
                editor.event("stopped")
            return {"wall s": time.perf_counter() - began}

    def warm():
        with tempfile.TemporaryDirectory() as folder:
            script = Script(shutil.copy(work("parallel_mlps"), folder))
            debugged = jobs.ours_debugged(4, script, points=["loop"], options=["--watch"])
            with debugged as (running, [editor]):
                editor.stops(range(4))
                _wait_until_idle(running)  # the spares load while the user looks and edits
                began = time.perf_counter()
                script.path.write_text(script.path.read_text().replace("1e-4", "2e-4"))
                for _ in range(4):
                    editor.event("stopped")
                assert "cold" not in running.err
                return {"wall s": time.perf_counter() - began}

    return {
        "debugpy, cold": partial(cold, jobs.torchrun_debugged),
        "distdebug, cold": partial(cold, jobs.ours_debugged),
        "--watch": warm,
    }


def fork():
    """A 32-rank job of one all_reduce. PSS is of all its processes; reading it is not timed."""

    def measure(start, *options):
        with tempfile.TemporaryDirectory() as folder:
            hold = Path(folder, "hold")
            hold.touch()
            began = time.perf_counter()
            with start(32, *options, work("one_all_reduce"), hold) as running:
                running.expect("reduced", 32)
                reduced = time.perf_counter()
                memory = sum(process.memory_full_info().pss for process in running.processes())
                hold.unlink()
                began += time.perf_counter() - reduced
                assert running.wait() == 0, running.err
                return {"wall s": time.perf_counter() - began, "PSS MB": memory / MB}

    return {
        "torchrun": partial(measure, jobs.torchrun),
        "--fork": partial(measure, jobs.ours, "--fork"),
    }


def output():
    """Four ranks print 2 million lines into a pipe. The time runs from the first to the last."""

    def measure(start, *options, pause=0.0):
        lines = 2_000_000
        with start(4, *options, work("printing"), lines // 4, stdout=subprocess.PIPE) as running:
            launcher, stream = psutil.Process(running.process.pid), running.process.stdout
            count, began, memory = stream.read1(1 << 16).count(b"\n"), time.perf_counter(), 0
            while count < lines and (data := stream.read1(1 << 16)):
                count += data.count(b"\n")
                memory = max(memory, launcher.memory_info().rss)
                time.sleep(pause)
            assert count == lines, f"{lines - count} lines were lost"
            rate = lines / (time.perf_counter() - began)
        return {"1000 lines/s": rate / 1000, "launcher's peak MB": memory / MB}

    return {
        "torchrun, no labels": partial(measure, jobs.torchrun),
        "distdebug": partial(measure, jobs.ours),
        "slow reader": partial(measure, jobs.ours, pause=0.005),
    }


def _stepping(start, ranks):
    """A contender that steps a debugged job over DAP. A thread keeps its id from stop to stop."""
    job = start(ranks, work("counting"), points=["first"])
    running, editors = jobs.running_on.enter_context(job)
    stopped = _stops(editors, ranks)
    return jobs.suspended_between_turns(
        running, lambda: {"step ms": _time_steps(editors, ranks, stopped)}
    )


def _stops(editors, ranks):
    """The last in each session, once all have come."""
    return [[e.event("stopped") for _ in range(ranks // len(editors))][-1] for e in editors]


def _time_steps(editors, ranks, stopped):
    times = []
    for _ in range(20):
        for editor in editors:
            editor.forget_all()
        began = time.perf_counter()
        for editor, stop in zip(editors, stopped, strict=True):
            editor.send("next", threadId=stop["threadId"])
        stopped = _stops(editors, ranks)
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)


def _wait_until_idle(running):
    def used():
        return sum(sum(process.cpu_times()[:2]) for process in running.processes())

    def is_idle():
        before = used()
        time.sleep(1)
        return used() - before < 0.3

    wait_until(is_idle, "the job to be idle")


TURNS = {
    step: 12,
    checks: 4,
    debugged_step: 12,
    debugged_start: 6,
    attached: 20,
    epoch: 6,
    record: 3,
    lockstep: 10,
    pycharm: 20,
}
ALL = [
    job,
    start,
    no_rank,
    step,
    checks,
    record,
    diff,
    debugged_start,
    debugged_step,
    deep_stack,
    lockstep,
    breakpoints,
    pycharm,
    served,
    rerun,
    fork,
    output,
    epoch,
    attached,
]
