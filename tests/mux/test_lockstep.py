"""Four ranks, stepped with one key."""

import re

import pytest

from harness import EXAMPLES, Script
from harness.backends import EVERYWHERE_IN_CI, FORK
from harness.spares import WITH_SPARES, wait_for_spares
from harness.versions import NEEDS_RECORDER, version_of

ALL = range(4)


def lines(editor, ranks=ALL):
    return [editor.line(rank) for rank in ranks]


def step_to(editor, rank, line, most=40):
    for _ in range(most):
        if editor.step(rank) == line:
            return
    raise AssertionError(f"rank {rank} never reached line {line}")


def finish(job, editor, script, expected, count=4):
    editor.set_breakpoints(script)
    editor.resume()
    assert job.wait() == 0
    assert job.out.count(expected) == count


@pytest.mark.full
def test_a_dtensor_tensor_parallel_model(backend, debug):
    script = Script(EXAMPLES / "dtensor_mlp.py")
    job, editor = debug(script, "break here", n=4, ranks="all", options=FORK)
    editor.stops(ALL)
    assert editor.names() == [f"rank {rank}" for rank in ALL]
    first = script.line("break here")
    for line in range(first + 1, first + 5):  # forward, loss, backward and the optimizer
        assert editor.step(2) == line
        editor.stops([0, 1, 3])
        assert lines(editor) == [line] * 4
    assert re.fullmatch(r"ranks 0-3: [\d.]+", editor.evaluate(2, "all: loss.item()"))
    editor.resume()
    job.expect("matches the unsharded model", 4)
    if version_of("torch") >= (2, 5):  # 2.4 can hang in destroy_process_group
        assert job.wait() == 0


@pytest.mark.full
@NEEDS_RECORDER
def test_a_two_by_two_mesh_advances_only_the_ranks_that_are_needed(distributed, debug):
    script = distributed("""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed._tensor import DTensor, Partial
        mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("data", "tensor"))
        part = DTensor.from_local(torch.ones(1, device=device), mesh["tensor"], [Partial()])
        if rank == 0:  # @first
            x = part.full_tensor() + 0  # @lead
        else:
            pause = 1  # @held
            x = part.full_tensor() + 0
        dist.all_reduce(x, group=mesh.get_group("data"))  # @columns
        dist.all_reduce(x, group=mesh.get_group("tensor"))  # @rows
        print("sum", x.item())  # @last
    """)
    job, editor = debug(script, "first", n=4, ranks="all")
    editor.stops(ALL)
    assert editor.step(0) == script.line("lead")
    assert editor.step(0) == script.line("columns")
    editor.expect_console("rank 0 waits in all_reduce: advancing rank 1 until")
    assert lines(editor, [2, 3]) == [script.line("held")] * 2
    assert editor.step(0) == script.line("rows")
    editor.expect_console("advancing rank 2 until")
    editor.expect_console("advancing rank 3 until")  # rank 2 needs it first
    assert editor.step(0) == script.line("last")
    finish(job, editor, script, "sum 8.0")


@pytest.mark.full
@EVERYWHERE_IN_CI
def test_a_rank_0_branch_holds_the_others_until_they_rejoin(distributed, debug):
    script = distributed("""
        x = torch.ones(1, device=device)
        if rank == 0:  # @branch
            x += 1  # @inside
            x += 1
        dist.all_reduce(x)  # @reduce
        print("sum", x.item())  # @last
    """)
    job, editor = debug(script, "branch", n=4, ranks="all")
    editor.stops(ALL)
    editor.step(0)
    editor.stops([1, 2, 3])
    assert lines(editor) == [script.line("inside")] + [script.line("reduce")] * 3
    editor.step(0)
    editor.step(0)
    assert lines(editor) == [script.line("reduce")] * 4
    editor.step(0)
    editor.stops([1, 2, 3])
    assert lines(editor) == [script.line("last")] * 4
    assert "advancing" not in editor.console
    finish(job, editor, script, "sum 6.0")


@pytest.mark.full
def test_a_focus_that_is_ahead_brings_the_rank_behind_through_short_and_long_work(
    distributed, debug
):
    script = distributed("""
        if rank == 0:  # @branch
            a = 1
            b = 2
        dist.barrier()  # @barrier
        if rank == 0:  # @again
            for i in range(100000):
                a += i
        dist.barrier()
        c = 3  # @last
        print("done")
    """)
    job, editor = debug(script, "branch", n=4, ranks="all", options=FORK)
    editor.stops(ALL)
    assert editor.step(3) == script.line("barrier")
    assert editor.step(3) == script.line("again")
    editor.expect_console("rank 3 waits in barrier: advancing rank 0")
    editor.stops([0, 1, 2])
    assert lines(editor) == [script.line("again")] * 4
    step_to(editor, 3, script.line("last"))
    editor.stop(0)
    assert editor.line(0) == script.line("last")
    finish(job, editor, script, "done")


@pytest.mark.full
def test_a_two_stage_pipeline(distributed, debug):
    script = distributed("""
        first_stage, peer = rank < 2, (rank + 2) % 4
        x = torch.zeros(1, device=device)
        for batch in range(2):  # @first
            if first_stage:
                x = x + 1
                dist.send(x, peer)
                dist.irecv(x, peer).wait()
            else:
                scale = 10
                dist.recv(x, peer)
                x = x * scale
                dist.send(x, peer)
        result = x.item()
        print("result", result)  # @last
    """)
    job, editor = debug(script, "first", n=4, ranks="all", options=FORK)
    editor.stops(ALL)
    step_to(editor, 2, script.line("last"))
    assert editor.evaluate(2, "x.item()") == "110.0"
    editor.expect_console("rank 2 waits in recv: advancing rank 0")
    assert "advancing rank 1" not in editor.console
    finish(job, editor, script, "result 110.0")


@pytest.mark.full
def test_looking_at_ranks_in_and_around_a_collective(distributed, debug):
    script = distributed("""
        def reduce(x):
            dist.all_reduce(x); x.item()  # @reduce
        x = torch.tensor([float(rank)], device=device)
        y = torch.ones(1, device=device)  # @first
        reduce(y)  # @call
        print("sum", y.item())  # @last
    """)
    job, editor = debug(script, "first", n=4, ranks="all", options=FORK)
    editor.stops(ALL)
    assert editor.evaluate(0, "all: (dist.all_reduce(x), x.item())[1]") == "ranks 0-3: 6.0"

    editor.set_breakpoints(script, ("call", {"condition": "RANK == 2"}))
    editor.resume()
    assert not editor.stop(2)["preserveFocusHint"]
    editor.wait_for_name(rf"rank 1 \(waiting in all_reduce, {script.place('reduce')}\)")
    assert len(editor.events("stopped")) == 5
    assert editor.evaluate(2, "0,2: rank") == "rank 0: 0  (waiting in all_reduce)\nrank 2: 2"

    editor.request("pause", threadId=editor.thread(1))
    assert [stop["description"] for stop in editor.stops([0, 1, 3])] == [
        "Waiting in all_reduce"
    ] * 3
    stack = editor.stack(1)
    assert [(f["name"], f["line"]) for f in stack] == [
        ("reduce", script.line("reduce")),
        ("<module>", script.line("call")),
    ]
    assert editor.evaluate(1, "rank") == "1"

    editor.step(1)  # from inside the collective: rank 2 is brought to it
    editor.expect_console("rank 1 waits in all_reduce: advancing rank 2")
    assert editor.evaluate(1, "y.item()") == "4.0"
    finish(job, editor, script, "sum 4.0")


def test_stepping_alone_says_when_it_needs_the_others(distributed, debug):
    script = distributed("""
        a = 1  # @first
        b = 2
        dist.barrier()  # @barrier
        print("done")  # @last
    """)
    job, editor = debug(script, "first", ranks="all", env=WITH_SPARES)
    editor.stops([0, 1])
    wait_for_spares(job, 2)
    editor.step(0, singleThread=True)
    assert "alone" in editor.evaluate(0, "lockstep off")
    editor.step(0)
    assert lines(editor, [0, 1]) == [script.line("barrier"), script.line("first")]

    editor.request("next", threadId=editor.thread(0))
    editor.expect_console("rank 0 waits in barrier for held rank 1; type `lockstep on`")
    assert editor.line(1) == script.line("first")
    editor.evaluate(1, "lockstep on")
    editor.stop(0)
    assert editor.line(0) == script.line("last")
    finish(job, editor, script, "done", count=2)


@pytest.mark.full
@NEEDS_RECORDER
def test_a_rank_that_computes_but_gets_no_cpu_is_not_taken_to_wait(gloo, launch):
    script = gloo("""
        import contextlib, subprocess, threading
        from distdebug.rank.status import snapshots
        if rank == 0:
            threading.Event().wait()
        torch.set_num_threads(1)
        work, big = dist.all_reduce(torch.ones(1), async_op=True), torch.ones(4000, 4000)
        cpu = {max(os.sched_getaffinity(0))}
        def starve():
            while sys._current_frames()[threading.main_thread().ident].f_code.co_name != "einsum":
                time.sleep(0.01)
            spinner = subprocess.Popen(["sh", "-c", "while :; do :; done"])
            for pid in (spinner.pid, os.getpid()):
                os.sched_setaffinity(pid, cpu)
            os.setpriority(os.PRIO_PROCESS, os.getpid(), 19)
            waits = [time.sleep(0.02) or snapshots.take().blocked_in for _ in range(5)]
            spinner.kill()
            with contextlib.suppress(PermissionError):  # so that it can exit quickly
                os.setpriority(os.PRIO_PROCESS, os.getpid(), 0)
            print("waits:", waits)
        threading.Thread(target=starve).start()
        torch.einsum("ij,jk,kl,lm->im", big, big, big, big)
    """)
    job = launch("-n", 2, *FORK, "--grace", 0, script)
    assert job.expect(r"waits: (.*)\n")[1] == str([None] * 5)
    job.process.terminate()
    job.wait()


@pytest.mark.full
def test_an_advanced_rank_stops_inside_the_call_and_only_for_a_real_wait(distributed, debug):
    script = distributed("""
        def stage():
            for _ in range(3):
                dist.send(torch.ones(1, device=device), 1)
                sent = True  # @sent
        x, big = torch.ones(1, device=device), torch.ones(1500, 1500)
        connect(other := dist.new_group(), pairs=[(0, 1)])
        if rank == 0:  # @first
            stage()  # @held
            dist.all_reduce(x, group=other)
        else:
            work = dist.all_reduce(x, group=other, async_op=True)
            y = torch.einsum("ij,jk,kl,lm->im", big, big, big, big)
            for _ in range(3):  # @loop
                dist.recv(y := torch.empty_like(x), 0); y.item()
            work.wait()
        dist.destroy_process_group()
        print("done")
    """)
    job, editor = debug(script, "first", ranks="all")
    editor.stops([0, 1])
    step_to(editor, 1, script.line("loop"))
    assert (editor.line(0), "advancing" in editor.console) == (script.line("held"), False)
    editor.step(1)
    editor.step(1)
    editor.stop(0)
    assert editor.line(0) == script.line("sent")
    finish(job, editor, script, "done", count=2)
