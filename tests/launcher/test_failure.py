"""The first cause is printed once, and decides the last line and the exit code."""

import os
import signal

import pytest

SLOW_CLEAN_UP = """
try:
    if rank == 2:
        raise ValueError("boom")
    dist.all_reduce(x := torch.ones(1, device=device))
    x.item()
finally:
    dist.destroy_process_group()
    if rank == 2:
        time.sleep({seconds})
        print("cleaned up")
"""


@pytest.mark.parametrize("seconds", [2, 600])
@pytest.mark.full
def test_a_raise_is_the_cause_though_its_peers_exit_first(distributed, backend, run, seconds):
    job = run("-n", 3, "--grace", 5, distributed(SLOW_CLEAN_UP.format(seconds=seconds)), code=1)
    assert job.last_line == "distdebug: rank 2 failed first: ValueError: boom"
    assert job.err.count("Traceback") == 1
    assert '[rank 2]     raise ValueError("boom")' in job.err
    assert "Connection closed" not in job.err
    if not backend.on_gpu:  # NCCL's ranks all stay where they wait, rank 2 in its `finally`
        assert "ranks 0-1 then lost a connection" in job.err
        assert ("cleaned up" in job.out) == (seconds == 2)


def test_a_segfault_comes_with_its_stack(distributed, run):
    script = distributed("""
        import ctypes
        def crash():
            ctypes.string_at(0)  # @crash
        dist.barrier()
        crash() if rank == 1 else dist.barrier()
    """)
    job = run("-n", 2, script, code=139)
    assert job.last_line == "distdebug: rank 1 failed first: SIGSEGV"
    assert f'[rank 1]   File "{script.path}", line {script.line("crash")} in crash' in job.err
    assert "Traceback" not in job.err


def test_a_kill_names_memory_as_the_likely_reason(plain, launch):
    job = launch(plain("print('up'); wait_for('never')"))
    job.expect("up", 2)
    job.rank_process(1).send_signal(signal.SIGKILL)
    assert job.wait() == 137
    assert job.last_line == "distdebug: rank 1 failed first: SIGKILL"
    assert "memory" in job.err


@pytest.mark.parametrize("leave", ["sys.exit(0)", "os._exit(0)"])
def test_a_clean_exit_that_strands_peers_is_the_cause(distributed, run, leave):
    script = distributed(f"""
        dist.barrier()
        if rank == 2:
            time.sleep(0.5)
            {leave}
        dist.all_reduce(x := torch.ones(1, device=device))
        x.item()
    """)
    job = run("-n", 3, script, code=1)
    assert (
        job.last_line == "distdebug: rank 2 failed first: exited while ranks 0-1 were in all_reduce"
    )
    assert "Traceback" not in job.err


def test_an_exit_before_the_ranks_have_met_does_not_hang(plain, run):
    script = plain("""
        if rank == 0:
            import torch.distributed as dist
            dist.init_process_group("gloo")
    """)
    last_line = run("-n", 2, script, code=1).last_line
    assert last_line.endswith("rank 1 failed first: exited while rank 0 was in init_process_group")


@pytest.mark.full
def test_an_early_exit_that_strands_no_one_is_no_failure(distributed, run):
    script = distributed("""
        pair = dist.new_group([0, 1])
        if rank < 2:
            time.sleep(8 * rank)  # longer than a stranded rank is given
            connect(pair)
    """)
    assert run("-n", 3, script).err == ""


def test_the_same_error_on_all_ranks_is_printed_once(plain, run):
    script = plain("""
        open(f"up{rank}", "w").close()
        for other in range(4):
            wait_for(f"up{other}")
        raise KeyError("lr")
    """)
    job = run("-n", 4, script, code=1)
    assert job.err.count("Traceback") == 1
    assert "distdebug: ranks 0-3 raised the same error\n" in job.err
    assert job.last_line.endswith("failed first: KeyError: 'lr'")


@pytest.mark.parametrize(
    ("failure", "code", "headline"),
    [
        ("sys.exit(7)", 7, "exited with code 7"),
        ("os._exit(3)", 3, "exited with code 3"),
        ("import atexit; atexit.register(os._exit, 4); sys.exit()", 4, "exited with code 4"),
        ("os.abort()", 134, "SIGABRT"),
        (
            "raise ConnectionResetError('Connection reset by peer')",
            1,
            "ConnectionResetError: Connection reset by peer",
        ),
        ("raise ValueError('two\\nlines')", 1, "ValueError: two"),
    ],
)
def test_the_last_line_and_exit_code(plain, run, failure, code, headline):
    job = run(plain(f"if rank == 1: {failure}\nwait_for('never')"), code=code)
    assert job.last_line == f"distdebug: rank 1 failed first: {headline}"


def test_a_syntax_error_is_reported_as_python_would(write, run):
    script = write("def broken(:\n")
    job = run(script, code=1)
    assert job.err.count(f'File "{os.fspath(script)}", line 1') == 1
    assert "failed first: SyntaxError" in job.last_line


def test_a_scripts_own_excepthook_still_runs(plain, run):
    script = plain("""
        sys.excepthook = lambda kind, error, trace: print("hook saw", trace.tb_frame.f_code.co_name)
        raise ValueError
    """)
    assert run("-n", 1, script, code=1).out == "[rank 0] hook saw <module>\n"


def test_an_exit_of_the_stores_host_is_blamed_and_not_an_earlier_bystander(gloo, run):
    script = gloo("""
        pair = dist.new_group([0, 1])
        dist.barrier()
        if rank == 0:
            time.sleep(1)
        if rank == 1:
            try:
                next(iter([]))
            except StopIteration:
                try:
                    dist.barrier(pair)
                finally:
                    dist.destroy_process_group()
    """)
    last_line = run("-n", 3, script, code=1).last_line
    assert last_line == "distdebug: rank 0 failed first: exited while rank 1 was in barrier"


@pytest.mark.full
def test_hangs_on_the_way_out_are_explained(gloo, launch):
    script = gloo("""
        import threading
        first, second = dist.new_group([0, 1]), dist.new_group([2, 3])
        if rank == 0:
            try:
                raise ValueError("boom")  # @raise
            finally:
                dist.barrier(first)
        elif rank == 3:
            dist.all_reduce(torch.ones(1), group=second)
        elif rank == 2:
            threading.Thread(target=time.sleep, args=(600,)).start()
        else:
            time.sleep(600)
    """)
    job = launch("-n", 4, script)
    job.expect(
        rf"rank 0 has waited 5 s in barrier .* ValueError: boom \(raised at {script.place('raise')}"
    )
    job.expect("rank 3 waits in all_reduce for rank 2, whose script has ended")
