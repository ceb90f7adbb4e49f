"""The demo, and the GPU check's own logic. No test here says anything about a GPU."""

import re
import sys

import pytest

from harness import EXAMPLES, wait_until
from harness.backends import ON_A_GPU, STAND_IN_ONLY
from harness.terminal import Terminal

GPU_CHECK = [EXAMPLES.parent / "gpu-check"]


def test_the_gpu_check_fails_without_a_gpu(start):
    job = start(program=GPU_CHECK, env={"PYTHON": sys.executable})
    assert job.wait() == 1
    assert "sees no GPU" in job.last_line


@ON_A_GPU
@STAND_IN_ONLY
@pytest.mark.exhaustive
def test_the_gpu_checks_steps_work_on_the_stand_in(backend, start):
    job = start(program=GPU_CHECK, env={"PYTHON": sys.executable})
    for rows in range(1, 8):
        job.expect("passed", rows)
    assert job.wait() == 0
    assert job.out.startswith("NO GPU: the stand-in")


@pytest.mark.full
def test_the_demos_own_instructions_work_on_a_terminal(start, cleanup, tmp_path):
    env = {"XDG_STATE_HOME": str(tmp_path), "DISTDEBUG_PORT": "0"}
    terminal = Terminal(start, program=[EXAMPLES.parent / "demo"], env=env)
    cleanup.callback(terminal.close)
    terminal.wait_for_prompt()
    *lines, last = re.findall(r"^  (\w(?: \w+)?)   +\w", terminal.text, re.MULTILINE)
    answers = [terminal.command(line) for line in lines[:2]]
    wait_until(lambda: "not stopped" not in terminal.command("p 1"), "all ranks to stop")
    answers += [terminal.command(line) for line in lines[2:]]
    assert "rank 3: float32[2, 8]" in answers[2]
    assert answers[4].startswith("ranks 0-3: float32[2, 8]")
    terminal.type(last + "\r")
    assert terminal.job.wait() == 0
    terminal.expect("init vscode")
    terminal.expect("first differ from 1 rank at step 0, in the backward pass of blocks.1.up")
