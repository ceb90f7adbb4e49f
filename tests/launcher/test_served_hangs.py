"""Hangs, checks and recordings under `serve`, which reports its findings and ends no rank."""

import pytest

pytestmark = pytest.mark.full

JOIN = """\
import os, time
import torch, torch.distributed as dist
rank = int(os.environ["RANK"])
dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
"""
# On a loaded machine, a rank that is slow to import torch would be the first straggler.
JOIN_TOGETHER = JOIN.replace(
    "dist.init_process_group",
    """open(f"up{rank}", "w").close()
while not os.path.exists(f"up{1 - rank}"):
    time.sleep(0.01)
dist.init_process_group""",
)


def test_exit_on_hang_ends_only_serve(serve, pair, write, tmp_path):
    script = write(
        """
        dist.barrier()
        while rank == 1 and not os.path.exists("go"): time.sleep(0.01)  # @late
        dist.barrier()  # @waits
        print("done")
        """,
        header=JOIN_TOGETHER,
    )
    # On a loaded machine, importing torch can hold the GIL for 3 s, which must not end the job.
    job = serve(2, "--hang-after", 8, "--exit-on-hang")
    ranks = pair(script)
    assert job.wait() == 124
    assert job.last_line.endswith(
        f"ended by --exit-on-hang: straggler: rank 0 waits in barrier at {script.place('waits')}; "
        f"rank 1 is outside communication at {script.place('late')}"
    )
    (tmp_path / "go").touch()
    assert [(rank.wait(), "done" in rank.out) for rank in ranks] == [(0, True)] * 2


def test_a_hang_that_is_killed_is_not_said_to_have_passed(serve, pair, write):
    script = write(
        """
        try:
            dist.recv(torch.ones(1), 1 - rank)
        finally:
            time.sleep(2)  # the watch gets to see this rank outside its wait
        """,
        header=JOIN,
    )
    job = serve(2)
    ranks = pair(script)
    job.expect("deadlock: ")
    ranks[0].process.kill()
    assert job.wait() == 1
    assert "the job goes on" not in job.err


def test_a_mismatch_is_reported_and_then_runs(serve, pair, write):
    script = write(
        """
        dist.barrier()
        x = torch.ones(1, dtype=[torch.float32, torch.int32][rank])
        dist.all_reduce(x)
        print("done")
        """,
        header=JOIN,
    )
    job = serve(2, "--check-collectives")
    ranks = pair(script)
    assert job.wait() == 1
    assert "the ranks disagree on the dtype" in job.last_line
    assert [(rank.wait(), "done" in rank.out) for rank in ranks] == [(0, True)] * 2


def test_a_served_job_is_recorded_and_checked(serve, pair, start, write):
    script = write(
        """
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(4):
            scale = torch.tensor(-1.0 if (step, rank) == (3, 1) else 1.0).sqrt()  # @origin
            (model(torch.ones(2, 4)) * scale).sum().backward()
            optimizer.step()
        dist.destroy_process_group()
        """,
        header=JOIN,
    )
    job = serve(2, "--check", "--record", "recording")
    ranks = pair(script)
    assert job.wait() == 1 and f"rank 1  {script.place('origin')}" in job.err
    assert [rank.wait() for rank in ranks] == [0, 0]
    compared = start("diff", "recording", "recording")
    assert compared.wait() == 0 and "18 tensors compared, 0 unpaired" in compared.out
