"""The GPU check's own logic. Neither test says anything about a GPU."""

import sys

import pytest

from harness import EXAMPLES

GPU_CHECK = [EXAMPLES.parent / "gpu-check"]


def test_the_gpu_check_fails_without_a_gpu(start):
    job = start(program=GPU_CHECK, env={"PYTHON": sys.executable})
    assert job.wait() == 1
    assert "sees no GPU" in job.last_line


@pytest.mark.full
def test_the_gpu_checks_steps_work_on_the_cpu(start):
    job = start("--rehearse", program=GPU_CHECK, env={"PYTHON": sys.executable})
    for rows in range(1, 8):
        job.expect("passed", rows)
    assert job.wait() == 0
