"""Real Ray. It probes cloud addresses and posts reports, so it runs with nothing but loopback."""

import re
import subprocess
import tempfile

import pytest

from harness import EXAMPLES, Script
from harness.job import DISTDEBUG, FRAMEWORKS, ISOLATED, can_isolate

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not can_isolate(), reason="needs unshare and ip"),
]

SCRIPT = Script(EXAMPLES / "frameworks/ray_preprocessing.py")


@pytest.fixture
def isolated(start, tmp_path, cleanup):
    """No editor can reach into the namespace, so the prompt on standard input is the debugger."""

    def isolated(*options, gpus=""):
        # Ray's sockets need a short path.
        scratch = cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        (tmp_path / "ray_bootstrap_config.yaml").touch()  # or it asks a cloud who it is
        env = {
            "CUDA_VISIBLE_DEVICES": gpus,
            "HOME": str(tmp_path),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_TMPDIR": scratch,
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        python = ["--python", FRAMEWORKS / "common/bin/python"]
        return start(
            "run",
            "-n",
            2,
            *python,
            *options,
            program=[*ISOLATED, *DISTDEBUG],
            env=env,
            stdin=subprocess.PIPE,
        )

    return isolated


def clusters(job):
    return [process for process in job.processes() if process.name() == "gcs_server"]


def type_in(job, commands):
    job.process.stdin.write(commands.encode())
    job.process.stdin.flush()


def test_a_cluster_in_every_rank_is_pointed_out(isolated):
    job = isolated(SCRIPT)
    job.expect("starts a whole Ray cluster in each rank.*--share-ray")
    assert job.wait() == 0
    assert len(set(re.findall(r"total 13 from (\S+)", job.out))) == 2


def test_one_shared_cluster_with_the_scripts_resources(isolated):
    job = isolated("--share-ray", "--terminal", SCRIPT)
    type_in(job, f"b {SCRIPT.line('break here')}\nc\np total.item()\n")
    job.expect("rank 0: 4")
    assert len(clusters(job)) == 1
    job.process.stdin.close()
    assert job.wait() == 0
    first, second = re.findall(r"total 13 from (\S+), with 2 CPUs", job.out)
    assert first == second
    assert "warning" not in job.err and "children" not in job.err
    assert not job.processes()


def test_the_cluster_has_the_jobs_gpus_outlives_a_rank_and_goes_after_a_kill(isolated, plain):
    script = plain("""
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        import ray
        if rank == 1:
            wait_for("left")
        ray.init(num_cpus=2, num_gpus=2, object_store_memory=80 << 20, include_dashboard=False)
        if rank == 0:
            ray.shutdown()
            open("left", "w").close()
            sys.exit()
        @ray.remote(num_gpus=2)
        def visible():
            return sorted(os.environ["CUDA_VISIBLE_DEVICES"].split(",")), os.environ.get("RANK")
        print("a task sees", *ray.get(visible.remote()))
        wait_for("never")
    """)
    job = isolated("--share-ray", "--gpus", "5,7", script, gpus="3,5,7")
    job.expect(r"a task sees \['5', '7'\] None")
    assert len(clusters(job)) == 1
    job.process.kill()
    job.assert_nothing_left()
