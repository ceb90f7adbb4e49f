"""Runs what only a GPU can show, and prints a table. It also runs on the stand-in, and says so."""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

from harness import Editor, Job, Script, wait_until

PROGRAMS = Script(Path(__file__).resolve().parent / "programs.py")
BUDGET_SECONDS = 420  # no row starts after this, so the check ends within ten minutes
RANKS_PYTHON = os.environ.get("DISTDEBUG_PYTHON", sys.executable)
STAND_IN = "CUDA stand-in"  # the name of its devices
DESCRIBE_GPUS = """
import torch
print("torch", torch.__version__)
for index in range(torch.cuda.device_count()):
    print(torch.cuda.get_device_name(index))
"""


@contextlib.contextmanager
def launched(program, *options):
    """With a GPU for each rank, --share-gpus changes no number."""
    arguments = ["run", "--share-gpus", "--python", RANKS_PYTHON, *options, PROGRAMS, program]
    env = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")}
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Job(arguments, folder, env)) as job,
    ):
        yield job


@contextlib.contextmanager
def debugged(program, world_size, ranks, *breakpoints):
    with (
        launched(program, "-n", world_size, "--debug-rank", ranks, "--port", 0) as job,
        contextlib.closing(Editor.connect(job.port)) as editor,
    ):
        yield job, editor.attach(PROGRAMS, *breakpoints)


def breakpoints_in_autograd():
    markers = ("forward", "backward", "hook")
    with debugged("autograd", 1, "0", *markers) as (job, editor):
        for marker in markers:
            thread = editor.event("stopped")["threadId"]
            frame = editor.request("stackTrace", threadId=thread)["stackFrames"][0]
            assert frame["line"] == PROGRAMS.line(marker)
            editor.request("continue", threadId=thread)
        assert job.wait() == 0
        assert "gradient 6.0" in job.out


def pause_past_a_timeout():
    with debugged("pause", 2, "0", "paused") as (job, editor):
        editor.stop(0)
        job.expect("waited past the timeout")
        editor.resume()
        assert job.wait() == 0
        assert job.out.count("sum 2.0") == 2


def step_with_a_rank_behind():
    with debugged("branch", 2, "all", "branch") as (job, editor):
        editor.stops([0, 1])
        assert PROGRAMS.line("rejoined") in (editor.step(1) for _ in range(3))
        assert editor.evaluate(1, "total") == "3.0"
        editor.resume()
        assert job.wait() == 0


def four_ranks_in_lockstep():
    ranks = range(4)
    with debugged("shards", 4, "all", "reduce") as (job, editor):
        editor.stops(ranks)
        assert editor.values(0, "Across ranks")["x"].startswith("differs on every rank")
        assert editor.step(2) == PROGRAMS.line("reduced")
        editor.stops([0, 1, 3])
        wait_until(lambda: editor.evaluate(0, "compare x").startswith("same"), "equal sums", 20)
        assert "this rank holds [2:4]: [2.0, 3.0]" in editor.values(1)["sharded"]
        assert editor.evaluate(0, "gather sharded").endswith("5.0, 6.0, 7.0]")
        assert "would start" in editor.refusal(0, "sharded.full_tensor()")
        editor.resume()
        assert job.wait() == 0
        assert job.out.count("sum 6.0") == 4


def look_while_the_gpu_is_busy():
    with debugged("busy", 1, "0", "idle", "busy") as (job, editor):
        editor.stop(0)
        assert "max 99.0" in editor.values(0)["x"]
        editor.resume()
        editor.stop(0)
        assert "pending" in editor.values(0)["x"]
        editor.resume()
        assert job.wait() == 0


def look_while_a_peer_is_paused():
    with debugged("behind", 2, "all", "behind", "ahead") as (job, editor):
        editor.stops([0, 1])
        assert "pending" in editor.values(0)["result"]
        assert "pending" in editor.refusal(0, "result.sum().item()")
        editor.set_breakpoints(PROGRAMS)
        editor.resume()
        assert job.wait() == 0
        assert job.out.count("mean 3.0") == 2


def hang_behind_the_thread():
    with launched("hang", "-n", 2, "--hang-after", 3) as job:
        job.expect(f"straggler: rank 0 waits in all_reduce at {PROGRAMS.place('started')}; rank 1")


def used_mebibytes():
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query, timeout=20).split()))


def memory_after_a_kill():
    with debugged("memory", 1, "0", "holding") as (job, editor):
        editor.stop(0)
        holding = used_mebibytes()
        job.process.kill()
        job.assert_nothing_left(deadline=3)
        wait_until(lambda: used_mebibytes() < holding - 900, "the memory to be freed", 10)


ROWS = [
    ("breakpoints in CUDA forward, backward and a hook", 1, breakpoints_in_autograd),
    ("GPU memory is freed after the launcher is killed", 1, memory_after_a_kill),
    ("four ranks in lock-step over NCCL, with tensor views", 4, four_ranks_in_lockstep),
    ("a tensor on a busy stream shows as pending", 1, look_while_the_gpu_is_busy),
    ("a tensor behind NCCL, with a peer paused, is pending", 2, look_while_a_peer_is_paused),
    ("a hang under NCCL is traced to the line that started it", 2, hang_behind_the_thread),
    ("a pause past an NCCL timeout", 2, pause_past_a_timeout),
    ("a step over an NCCL all_reduce advances a held rank", 2, step_with_a_rank_behind),
]


def run_row(check):
    transcript = io.StringIO()
    started = time.monotonic()
    try:
        with contextlib.redirect_stdout(transcript):
            check()
    except Exception:
        print(transcript.getvalue(), traceback.format_exc(), file=sys.stderr)
        return "FAILED"
    return f"passed in {time.monotonic() - started:.0f} s"


def main():
    started = time.monotonic()
    version, *gpus = subprocess.check_output(
        [RANKS_PYTHON, "-c", DESCRIBE_GPUS], text=True
    ).splitlines()
    if not gpus:
        sys.exit(f"gpu-check: {version} sees no GPU, so nothing was checked")
    print("NO GPU: the stand-in" if STAND_IN in gpus else ", ".join(gpus), f"({version})")
    failed = False
    for title, ranks, check in ROWS:
        if check is memory_after_a_kill and STAND_IN in gpus:
            result = "skipped: it needs a GPU"
        elif time.monotonic() - started > BUDGET_SECONDS:
            result = "FAILED: out of time"
        else:
            result = run_row(check)
        failed |= result.startswith("FAILED")
        shared = " (on shared GPUs)" * (0 < len(gpus) < ranks)
        print(f"{title:60}{result}{shared}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
