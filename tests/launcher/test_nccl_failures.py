"""Failures that NCCL would hide: it blocks in destroy_process_group, and aborts from a watchdog."""

import pytest

from harness.backends import ABORT_AT_ONCE, ON_A_GPU, ON_NCCL, STAND_IN_ONLY

FINALLY = """
x = torch.ones(1, device=device)
try:
    if rank == 1:
        {failure}  # @raise
    {peer}
finally:
    dist.destroy_process_group()
"""
REDUCE = "dist.all_reduce(x); x.item()"


@pytest.mark.full
@pytest.mark.parametrize(
    ("failure", "peer", "code", "headline"),
    [
        ("raise ValueError('boom')", "time.sleep(600)", 1, "ValueError: boom"),
        ("raise ValueError('boom')", "dist.all_reduce(x)", 1, "ValueError: boom"),
        ("sys.exit(3)", REDUCE, 3, "exited with code 3"),
    ],
)
def test_an_error_that_enters_destroy_ends_the_job(
    distributed, backend, run, failure, peer, code, headline
):
    if not backend.on_gpu and backend.torch_version < (2, 5):
        pytest.skip("older torch can hang in destroy_process_group on gloo")
    script = distributed(FINALLY.format(failure=failure, peer=peer))
    job = run("-n", 2, "--exit-on-hang", script, code=code)
    assert job.last_line == f"distdebug: rank 1 failed first: {headline}"
    assert "deadlock" not in job.err


@ON_NCCL
def test_post_mortem_stops_at_an_error_that_would_wait_in_destroy(distributed, debug):
    script = distributed(FINALLY.format(failure="raise ValueError('boom')", peer=REDUCE))
    job, editor = debug(script, options=["--post-mortem"])
    assert editor.stop(1)["reason"] == "exception"
    assert editor.line(1) == script.line("raise")
    editor.resume(1)
    assert job.wait() == 1
    assert job.last_line == "distdebug: rank 1 failed first: ValueError: boom"


@ON_NCCL
@pytest.mark.parametrize(
    ("wait", "operation"),
    [
        (
            "torch.nn.parallel.DistributedDataParallel(layer, process_group=fresh)",
            "DDP's constructor",
        ),
        ("dist.all_reduce(x); torch.save(x, io.BytesIO())", "all_reduce"),
    ],
)
def test_a_wait_that_nccl_never_ends_ends_when_the_peer_has_exited(
    distributed, run, wait, operation
):
    script = distributed(f"""
        import io
        layer, x = torch.nn.Linear(2, 2, device=device), torch.ones(1, device=device)
        fresh = dist.new_group()
        if rank == 1:
            os._exit(0)
        {wait}
    """)
    last_line = run("-n", 2, script, code=1).last_line
    assert last_line == f"distdebug: rank 1 failed first: exited while rank 0 was in {operation}"


@ON_A_GPU
@STAND_IN_ONLY
def test_a_sender_may_exit_before_a_busy_gpu_has_received(distributed, run):
    script = distributed("""
        connect(pairs=[(1, 0)])
        x = torch.full((1,), float(rank), device=device)
        busy(8 * (rank == 0))  # longer than a stranded rank is given
        dist.send(x, 0) if rank else dist.recv(x, 1)
        print("has", x.item())
        os._exit(0)
    """)
    assert run("-n", 2, script).out.count("has 1.0") == 2


@ON_NCCL
@STAND_IN_ONLY
def test_a_rank_that_exits_is_blamed_and_not_the_watchdog_that_then_aborts(distributed, run):
    script = distributed(f"""
        x = torch.ones(1, device=device)
        if rank == 1:
            os._exit(0)
        {REDUCE}
    """)
    job = run("-n", 2, script, code=1, env={"STAND_IN_NETWORK": "1", **ABORT_AT_ONCE})
    assert job.last_line == "distdebug: rank 1 failed first: exited while rank 0 was in all_reduce"
    assert "remote" in job.err


@ON_NCCL
def test_a_late_rank_is_blamed_and_not_the_watchdog_that_times_out(distributed, run):
    script = distributed(f"""
        from datetime import timedelta
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
        x = torch.ones(1, device=device)
        if rank == 1:
            time.sleep(600)  # @asleep
        {REDUCE}
    """)
    job = run("-n", 2, "--keep-timeouts", script, code=134, env=ABORT_AT_ONCE)
    assert job.last_line == (
        f"distdebug: rank 1 failed first: was still at {script.place('asleep')} when NCCL's "
        "watchdog aborted rank 0 in all_reduce"
    )


@ON_NCCL
def test_post_mortem_keeps_a_rank_after_a_cuda_error(distributed, debug):
    script = distributed("""
        x, index = torch.ones(4, device=device), torch.tensor([9 * rank], device=device)
        busy(1)  # so that the collective below is unfinished when the error comes
        y = x[index]
        dist.all_reduce(y)
        y.item()  # @read
    """)
    job, editor = debug(script, options=["--post-mortem"], env=ABORT_AT_ONCE)
    assert "CUDA error" in editor.stop(1)["text"]
    assert editor.evaluate(1, "time.sleep(3) or rank") == "1"  # for the watchdog to look
    assert editor.line(1) == script.line("read")
    assert "float32[4]" in editor.values(1)["x"]
    editor.resume(1)
    assert job.wait() != 0
    assert "rank 1 failed first" in job.last_line and "device-side assert" in job.last_line
