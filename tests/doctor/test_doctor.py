"""`distdebug doctor`."""

import sys

import pytest

from distdebug.doctor import software

from harness.backends import ON_A_GPU, STAND_IN_ONLY


@pytest.mark.full
def test_a_sound_machine_passes_and_no_value_is_shown(start, tmp_path):
    env = {"MASTER_ADDR": "private-name", "DISTDEBUG_DEBUG_RANK": "77", "CUDA_VISIBLE_DEVICES": "0"}
    job = start("doctor", env={**env, "DISTDEBUG_LOG": "debug.log", "PET_NNODES": "2"})
    assert job.wait() == 0
    assert "DISTDEBUG_LOG" not in job.out
    assert "to rank 1" in (tmp_path / "debug.log").read_text()  # the trial's job is logged
    assert "two gloo ranks stopped at a breakpoint" in job.out.splitlines()[-1]
    assert "unset MASTER_ADDR" in job.out and "DISTDEBUG_DEBUG_RANK" in job.out
    assert "CUDA_VISIBLE_DEVICES gives 1, but" in job.out
    assert "private-name" not in job.out and "FAILED" not in job.out


def test_a_broken_torch_fails_with_advice_and_without_secrets(start, write, tmp_path):
    write("import os\nraise OSError(os.environ['HF_TOKEN'] + ' https://me:pw@a.test')", "torch.py")
    job = start("doctor", env={"PYTHONPATH": str(tmp_path), "HF_TOKEN": "hf_abcdef"})
    assert job.wait() == 1
    assert "cannot be imported: OSError: $HF_TOKEN https://...@a.test\n" in job.out
    assert "install torch" in job.out and "trial run is left out" in job.out


def test_a_trial_that_fails_is_quoted(start, write):
    python = write(
        f"""
        #!/bin/sh
        case "$1" in
          *inventory.py) echo '{{"python": "3.12.1", "torch": "2.9", "backends": ["gloo"]}}'
                         echo '{{"records_gloo": true, "cuda": null, "gpus": []}}' ;;
          *boot.py) exit 9 ;;
          *) exec {sys.executable} "$@" ;;
        esac
        """,
        "python",
    )
    python.path.chmod(0o755)
    job = start("doctor", "--python", python)
    assert job.wait() == 1
    assert "did not stop at a breakpoint" in job.out and "exited with code 9" in job.out


@ON_A_GPU
@STAND_IN_ONLY
@pytest.mark.parametrize(("gpus", "ranks"), [("2", "NCCL ranks"), ("1", "NCCL ranks on one GPU")])
def test_the_trial_runs_over_nccl_where_there_are_gpus(backend, start, gpus, ranks):
    job = start("doctor", env={"STAND_IN_GPUS": gpus})
    assert job.wait() == 0
    assert f"two {ranks} stopped at a breakpoint" in job.out.splitlines()[-1]


@pytest.mark.parametrize(
    ("version", "records_nccl", "advice"),
    [
        ("2.16.1+cu132", True, ""),
        ("2.17.0.dev20261201", True, "is newer than 2.16"),
        ("2.14.1", False, "cannot read its recorder for NCCL"),
    ],
)
def test_a_torch_that_may_hide_a_hang_gets_a_warning(version, records_nccl, advice):
    found = {"python": "3.12.1", "torch": version, "backends": ["gloo", "nccl"]}
    found |= {"records_gloo": True, "records_nccl": records_nccl}
    _, finding = software.check_ranks("python", found)
    assert finding.level == ("warning" if advice else "ok") and advice in finding.advice


@pytest.mark.full
def test_run_warns_once_of_a_torch_that_is_newer_than_any_tested(write, run):
    script = write("""
        import importlib.util, sys
        folder = importlib.util.find_spec("torch").submodule_search_locations[0]
        spec = importlib.util.spec_from_file_location("torch.version", f"{folder}/version.py")
        version = sys.modules["torch.version"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(version)
        version.__version__ = "2.99.0"
        import torch
    """)
    job = run("-n", 2, script)
    assert job.err.count("warning: torch 2.99.0 is newer than 2.16") == 1
