"""`distdebug exec` on the frameworks' own launchers, each stopped at a breakpoint.

These launchers listen on every interface, so each test has a network namespace of its own.
"""

import os

import pytest

from harness import EXAMPLES, Script
from harness.job import DISTDEBUG, FRAMEWORKS, ISOLATED, can_isolate

pytestmark = [pytest.mark.full, pytest.mark.skipif(not can_isolate(), reason="needs unshare")]


@pytest.fixture
def debugged(start, typed, tmp_path):
    """Run a command to its end under --terminal, with a framework's environment activated."""

    def debugged(commands, *args, environment="common"):
        folders = [tmp_path, FRAMEWORKS / environment / "bin", os.environ["PATH"]]
        env = {"PATH": os.pathsep.join(map(str, folders)), "HF_HUB_OFFLINE": "1"}
        options = {"env": env, "stdin": typed(*commands), "program": [*ISOLATED, *DISTDEBUG]}
        job = start("exec", "--terminal", *args, **options)
        assert job.wait() == 0
        assert "distdebug: warning" not in job.err
        assert job.err.count("the command has started") == 1
        return job

    return debugged


def test_deepspeed(debugged, gloo):
    script = gloo("given = sys.argv[1:]\ndist.destroy_process_group()  # @last")
    commands = [f"b {script.place('last')}", "c", "p given", "c"]
    job = debugged(commands, "--", "deepspeed", "--num_gpus", 2, script)
    assert "rank 0: ['--local_rank=0']\nrank 1: ['--local_rank=1']" in job.out


def test_accelerate_launch(debugged):
    script = Script(EXAMPLES / "frameworks/accelerate_loop.py")
    commands = [f"b {script.place('break here')}", "c", "compare model", "c"]
    launch = ["accelerate", "launch", "--multi_gpu", "--num_processes", 2]
    job = debugged(commands, "--cpu", "--", *launch, script, "+lr=0.1", "+widths=[4,8]")
    assert "same on ranks 0-1" in job.out
    assert job.out.count("2 processes, widths [4, 8], mean gradient 1.5") == 2


def test_colossalai_run(debugged, write):
    # This environment borrows torch from another, and so has no torchrun of its own.
    write('#!/bin/sh\nexec python -m torch.distributed.run "$@"', name="torchrun").path.chmod(0o755)
    script = Script(EXAMPLES / "frameworks/colossalai_layers.py")
    commands = [f"b {script.place('break here')}", "c", "compare model", "c"]
    launch = ["colossalai", "run", "--nproc_per_node", 2]
    job = debugged(commands, "--cpu", "--", *launch, script, environment="colossalai")
    assert "same on ranks 0-1: 1 equal, 3 sharded" in job.out
    assert job.out.count("matches the unsharded model") == 2


def test_lightnings_own_launcher_and_a_worker_of_each_rank(debugged):
    script = Script(EXAMPLES / "frameworks/lightning_stream.py")
    place = script.place("stops in a worker")
    commands = [f"b {place}, worker.id == 1", *["c"] * 8]
    job = debugged(commands, "--", "python", script)
    for rank in (0, 1):
        assert f"rank {rank} worker 1" in job.out
    assert job.out.count("with no gap and no repeat") == 2
