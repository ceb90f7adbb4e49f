"""Each framework's example, on the real library, stopped at a breakpoint with two ranks."""

import pytest

from harness import EXAMPLES, Script
from harness.job import FRAMEWORKS, ISOLATED, can_isolate

pytestmark = pytest.mark.full

COMMON = FRAMEWORKS / "common/bin/python"
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.fixture
def stopped(launch, connect):
    def stopped(name, *args, options=(), python=COMMON, env=None):
        script = Script(EXAMPLES / "frameworks" / name)
        debugging = ["--debug-rank", "all", "--port", 0, "--python", python]
        job = launch("-n", 2, *debugging, *options, script, *args, env={**OFFLINE, **(env or {})})
        editor = connect(job.port).attach(script, "break here")
        editor.stops([0, 1])
        return job, editor

    return stopped


def finish(job, editor, text):
    editor.vanish()
    assert job.wait() == 0
    assert job.out.count(text) == 2
    assert "distdebug: warning" not in job.err


def test_colossalai(stopped):
    python = FRAMEWORKS / "colossalai/bin/python"
    job, editor = stopped("colossalai_layers.py", options=["--cpu"], python=python)
    assert "dim 0  0:8 | rank 0 | rank 1 |" in editor.evaluate(0, "layout model[2].weight")
    assert editor.evaluate(0, "compare model") == "same on ranks 0-1: 1 equal, 3 sharded"
    finish(job, editor, "matches the unsharded model")


@pytest.mark.exhaustive
def test_colossalai_on_four_ranks_under_pycharms_debug_button(pycharm):
    script = Script(EXAMPLES / "frameworks/colossalai_layers.py")
    python = FRAMEWORKS / "colossalai/bin/python"
    options = ["-n", 4, "--cpu", "--debug-rank", "all", "--python", python]
    ide, job = pycharm(script, "step here", options=options)
    ide.next_stop()
    assert ide.lines(range(4)) == [script.line("step here")] * 4
    stop = ide.step()
    assert ide.lines(range(4)) == [script.line("break here")] * 4
    across = stop.variables()["Across ranks"].children()
    assert across["output"].value == "same: float32[4, 8]"
    assert "3 sharded" in across["model"].value
    ide.resume()
    assert job.wait() == 0
    assert job.out.count("matches the unsharded model") == 4
    assert "distdebug: warning" not in job.err


@pytest.mark.parametrize(
    ("start_method", "options", "env"),
    [
        ("fork", ["--cpu"], {"NODE_RANK": "1"}),
        ("spawn", [], {"SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_JOB_NAME": "train"}),
        ("forkserver", [], {"SLURM_NTASKS": "2", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}),
    ],
)
def test_lightning(stopped, start_method, options, env):
    job, editor = stopped("lightning_stream.py", start_method, options=options, env=env)
    assert editor.evaluate(0, "all: batch.tolist()") == "rank 0: [0, 4]\nrank 1: [2, 6]"
    assert editor.evaluate(0, "batch.is_cuda") == str("--cpu" in options)
    finish(job, editor, "read 12 of 24 items, with no gap and no repeat")
    assert job.out.count("starting as rank") == 2


@pytest.mark.skipif(not can_isolate(), reason="needs unshare and ip")
def test_the_rank_helpers_under_lightnings_own_launcher(start):
    env = {
        "PYTHONPATH": str(EXAMPLES.parents[1]),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    job = start(
        EXAMPLES / "frameworks/lightning_stream.py", "spawn", program=[*ISOLATED, COMMON], env=env
    )
    assert job.wait() == 0
    assert "starting as rank 1 of 2" in job.out
    assert job.out.count("with no gap and no repeat") == 2


def test_accelerate_with_hydra(stopped):
    job, editor = stopped("accelerate_loop.py", "+lr=0.1", "+widths=[4, 8]")
    assert editor.evaluate(0, "compare model").startswith("same on ranks 0-1")
    finish(job, editor, "2 processes, widths [4, 8], mean gradient 1.5")


def test_the_transformers_trainer(stopped):
    job, editor = stopped("transformers_trainer.py")
    assert editor.evaluate(0, "compare x").startswith("differs")
    finish(job, editor, "2 processes took 4 steps")
