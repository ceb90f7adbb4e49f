"""The memory that is left under a cgroup's limit."""

import pytest

from distdebug.host import memory

V2, V1 = "sys/fs/cgroup", "sys/fs/cgroup/memory"


@pytest.mark.parametrize(
    ("membership", "files", "room"),
    [
        ("0::/", {f"{V2}/memory.max": "900", f"{V2}/memory.stat": "anon 100"}, [800]),
        (
            "0::/slurm/job_7/step_0",
            {
                f"{V2}/slurm/job_7/step_0/memory.max": "max",
                f"{V2}/slurm/job_7/step_0/memory.stat": "anon 50",
                f"{V2}/slurm/job_7/memory.max": "500",
                f"{V2}/slurm/job_7/memory.stat": "anon 200\nfile 300",
            },
            [300],
        ),
        (
            "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7",
            {
                f"{V1}/slurm/job_7/memory.limit_in_bytes": "500",
                f"{V1}/slurm/job_7/memory.stat": "total_rss 100",
            },
            [400],
        ),
        ("0::/user.slice", {}, []),
    ],
)
def test_room_under_each_limit(write, tmp_path, membership, files, room):
    for name, content in {"proc/self/cgroup": membership, **files}.items():
        write(content, name=name)
    assert list(memory.room_in_cgroups(tmp_path)) == room
