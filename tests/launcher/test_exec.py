"""`distdebug exec`: finding the ranks under a command, and ending as that command does."""

import json
import os
import signal
import subprocess
import sys
import venv

import pytest

from harness import backends, wait_until
from harness.job import DISTDEBUG, ISOLATED, can_isolate
from harness.terminal import CONTROL_C, Terminal
from harness.versions import needs_torch

PYTHON = os.environ.get("TEST_RANK_PYTHON") or sys.executable
full = pytest.mark.full
ALL = ["--debug-rank", "all", "--port", 0]
# torchrun's own store listens on every interface.
NEEDS_NAMESPACE = pytest.mark.skipif(not can_isolate(), reason="needs unshare and ip")
# A launcher that ends no rank when another fails.
LOOP = """
    export MASTER_ADDR=127.0.0.1 WORLD_SIZE=2
    export MASTER_PORT=$($PY -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
    for rank in 0 1; do
        RANK=$rank LOCAL_RANK=$rank $PY "$@" &
    done
    wait
    echo the command goes on
    exit ${CODE:-0}
"""  # noqa: E501
SPAWNING = """
    import os, sys
    import torch, torch.distributed as dist
    def work(rank, size, store):
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
        x = torch.ones(1)
        dist.all_reduce(x)  # @reduce
        print(f"sum {x.item()}\\n", end="")
        dist.destroy_process_group()
    if __name__ == "__main__":
        for size in map(int, sys.argv[2:]):
            arguments = (size, os.path.abspath(f"store{size}"))
            torch.multiprocessing.start_processes(work, arguments, size, start_method=sys.argv[1])
"""


@pytest.fixture
def execute(start, write, request):
    """Start `distdebug exec`. In the command, `loop` starts two ranks and `python` is theirs."""
    backend = request.getfixturevalue("backend") if "backend" in request.fixturenames else None
    python = (backend.env if backend else {}).get("DISTDEBUG_PYTHON") or PYTHON
    loop = write(LOOP, name="loop.sh")
    torchrun = [python, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    names = {"loop": ["bash", loop], "python": [python], "torchrun": torchrun}

    def execute(*args, env=None, **options):
        words = [word for arg in args for word in names.get(arg, [arg])]
        return start("exec", *words, env={"PY": python, **(env or {})}, **options)

    return execute


def test_ranks_with_variables_are_debugged_from_their_first_line(plain, execute, connect, status):
    script = plain("""
        x = rank * 10  # @first
        print(f"{x} {sys.argv[1:]} {__name__}\\n", end="")  # @print
    """)
    job = execute(*ALL, "--", "loop", script, "a b", env={"CODE": "7"})
    editor = connect(job.port).attach(script, "first")
    editor.stops([0, 1])
    assert editor.step(1) == editor.line(0) == script.line("print")
    assert editor.evaluate(0, "all: x") == "rank 0: 0\nrank 1: 10"
    assert [frame["name"] for frame in editor.stack(0)] == ["<module>"]
    assert len(status(bool)["ranks"]) == 2
    editor.resume()
    assert job.wait() == editor.event("exited")["exitCode"] == 7
    lines = ["0 ['a b'] __main__", "10 ['a b'] __main__", "the command goes on"]
    assert sorted(job.out.splitlines()) == lines


@full
@NEEDS_NAMESPACE
def test_torchruns_ranks_step_together(distributed, execute, typed):
    script = distributed("""
        x = torch.ones(2, device=device) * rank
        dist.all_reduce(x)  # @reduce
        print("done")  # @print
        dist.destroy_process_group()
    """)
    stdin = typed(f"b {script.place('reduce')}", "c", "n", "p x.tolist()", "c")
    job = execute("--terminal", "torchrun", script, stdin=stdin, program=[*ISOLATED, *DISTDEBUG])
    assert job.wait() == 0
    assert f"ranks 0-1 stopped at {script.place('print')}" in job.out
    assert "ranks 0-1: [1.0, 1.0]" in job.out


@full
@NEEDS_NAMESPACE
def test_torchruns_restart_shares_the_session_and_the_first_cause_comes_last(plain, execute, typed):
    script = plain("""
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        ready = True  # @ready
        if rank == 1:
            raise ValueError(f"attempt {attempt}")
        wait_for("never")
    """)
    stdin = typed(f"b {script.place('ready')}", "c", *["p attempt", "c", "c"] * 2)
    command = ["torchrun", "--max-restarts", 1, script]
    job = execute("--terminal", *command, stdin=stdin, program=[*ISOLATED, *DISTDEBUG])
    assert job.wait() == 1
    assert "ranks 0-1: 0\n" in job.out and "ranks 0-1: 1\n" in job.out
    assert "in that job, rank 1 failed first: ValueError: attempt 0" in job.err
    assert "ChildFailedError" in job.err
    assert job.last_line == "distdebug: rank 1 failed first: ValueError: attempt 1"


@full
@pytest.mark.parametrize(
    "method", ["spawn", "fork", pytest.param("forkserver", marks=pytest.mark.exhaustive)]
)
def test_processes_become_ranks_in_init_process_group(method, write, execute, connect):
    script = write(SPAWNING)
    job = execute(*ALL, "--", "python", script, method, 2, 3)
    editor = connect(job.port).attach(script, "reduce")
    for size in (2, 3):
        job.expect(f"job,? of ranks 0-{size - 1}")
        editor.stops(range(size))
        assert editor.evaluate(0, "all: size") == f"ranks 0-{size - 1}: {size}"
        editor.resume()
    assert job.wait() == 0
    assert sorted(job.out.splitlines()) == ["sum 2.0"] * 2 + ["sum 3.0"] * 3


@full
@needs_torch(2, 5, reason="has a test class that this pytest cannot collect")
def test_pytest_with_torchs_multiprocess_test_case(write, execute, connect):
    script = write(
        """
        import torch, torch.distributed as dist
        from torch.testing._internal.common_distributed import MultiProcessTestCase
        class TestSum(MultiProcessTestCase):
            world_size = 2
            def setUp(self):
                super().setUp()
                self._spawn_processes()
            def check(self, expected):
                store = dist.FileStore(self.file_name, 2)
                dist.init_process_group("gloo", store=store, rank=self.rank, world_size=2)
                dist.all_reduce(x := torch.ones(1))  # @reduce
                dist.destroy_process_group()
                assert x.item() == expected or self.rank == 0, "a wrong sum"
            def test_a(self):
                self.check(2)
            def test_b(self):
                self.check(3)
        """,
        name="test_sum.py",
    )
    job = execute(*ALL, "--", "python", "-m", "pytest", "-q", script)
    editor = connect(job.port).attach(script, "reduce")
    for expected in (2, 3):
        editor.stops([0, 1])
        assert editor.evaluate(0, "all: expected") == f"ranks 0-1: {expected}"
        editor.resume()
    assert job.wait() == 1
    assert "1 failed, 1 passed" in job.out
    assert job.last_line.startswith("distdebug: rank 1 failed first")


@full
def test_another_environment_keeps_its_sitecustomize_and_gains_no_file(
    plain, write, execute, connect, tmp_path
):
    venv.create(tmp_path / "bare", symlinks=True)
    before = sorted((tmp_path / "bare").rglob("*"))
    write("import sys; sys.runs = getattr(sys, 'runs', 0) + 1", name="mine/sitecustomize.py")
    write("VALUE = 5", name="mine/helper.py")
    script = plain("import helper\nprint(sys.runs, helper.VALUE)  # @print")
    env = {"PY": str(tmp_path / "bare/bin/python"), "PYTHONPATH": str(tmp_path / "mine")}
    job = execute(*ALL, "--", "loop", script, env=env)
    editor = connect(job.port).attach(script, "print")
    editor.stops([0, 1])
    assert editor.evaluate(0, "all: sys.runs, helper.VALUE") == "ranks 0-1: (1, 5)"
    editor.resume()
    assert job.wait() == 0
    assert sorted((tmp_path / "bare").rglob("*")) == before


def test_a_process_that_is_no_rank_is_as_under_python(write, execute, tmp_path):
    write("import sys; sys.is_customized = True", name="mine/sitecustomize.py")
    script = write("""
        import sys
        print(sorted(sys.modules), sys.path, sys.is_customized, sys.stdin.read(), sys.orig_argv)
        sys.exit(3)
    """)
    env = {"PYTHONPATH": str(tmp_path / "mine"), "RANK": "0", "WORLD_SIZE": "1"}  # a stale rank
    usual = subprocess.run(
        [PYTHON, script], env=os.environ | env, input=b"typed", capture_output=True
    )
    job = execute("python", script, env=env, stdin=subprocess.PIPE)
    with job.process.stdin as typed:
        typed.write(b"typed")
    assert (job.wait(), job.out) == (3, usual.stdout.decode())
    assert "no rank was found" in job.err and "python -I" in job.err and "container" in job.err


def test_a_ranks_own_children_are_no_ranks(plain, execute):
    script = plain("""
        import subprocess
        code = "import sys; print('distdebug' in sys.modules)"
        subprocess.run([sys.executable, "-uc", code], check=True)
    """)
    job = execute("loop", script)
    assert (job.wait(), job.out.count("False")) == (0, 2)
    assert job.err == "distdebug: the command has started a job of ranks 0-1\n"


@pytest.mark.parametrize(
    "call",
    [
        "os.execv(sys.executable, [sys.executable, 'train.py'])",
        "os.execvp('sh', ['sh', '-c', 'exec $PY train.py'])",
        "subprocess.run([sys.executable, 'train.py'], env=os.environ | {'LOCAL_RANK': '7'})",
    ],
)
@full
def test_a_wrapper_hands_its_rank_on(call, plain, write, execute, connect):
    script = plain("done = True  # @last")
    wrapper = write(f"import os, subprocess, sys\n{call}", name="wrapper.py")
    job = execute(*ALL, "--", "loop", wrapper)
    editor = connect(job.port).attach(script, "last")
    editor.stops([0, 1])
    assert editor.evaluate(0, "all: rank") == "rank 0: 0\nrank 1: 1"
    editor.resume()
    assert job.wait() == 0
    assert "warning" not in job.err


@full
def test_a_second_job_at_once_runs_without_us_and_is_named(plain, execute):
    script = plain("""
        open(f"{sys.argv[1]}{rank}", "w").close()
        wait_for("second0"), wait_for("second1")
    """)
    both = "bash loop.sh train.py first & until [ -e first0 -a -e first1 ]; do sleep 0.05; done; "
    job = execute("bash", "-c", both + f"bash loop.sh {script.path} second; wait")
    assert job.wait() == 0
    assert job.err.count("two jobs at once") == 1 and "failed" not in job.err


@full
@pytest.mark.parametrize(
    "before",
    [
        "[ $RANK = 1 ] || $PY -c 'import apex' || true",
        # The rest of the wrapper takes until rank 1 would have been ended as stranded.
        "[ $RANK = 1 ] || $PY -m apex || until [ -e go ]; do sleep 0.05; done",
        "$PY monitor.py >/dev/null & until [ -e monitor$RANK ]; do sleep 0.05; done",
    ],
    ids=["a question", "a tolerated failure", "a monitor"],
)
def test_a_helper_with_the_ranks_variables_leaves_the_job_whole(
    before, gloo, plain, write, execute, tmp_path
):
    plain("open(f'monitor{rank}', 'w').close()\nwait_for('never')", name="monitor.py")
    gloo("dist.all_reduce(torch.ones(1))\nif rank == 1:\n    raise ValueError('the real one')")
    wrapper = write(f"#!/bin/bash\n{before}\n$PY train.py; exit", name="wrapper.sh")
    write(LOOP.replace('$PY "$@"', f"bash {wrapper.path}"), name="loop.sh")
    job = execute("loop")
    if "-m apex" in before:
        job.expect("the script that started it still runs")
        (tmp_path / "go").touch()
    assert job.wait() == 0
    assert "warning" not in job.err and "another job" not in job.err
    assert job.last_line == "distdebug: rank 1 failed first: ValueError: the real one"


SAVING = """
    import signal
    def save(number, frame):
        print("saving", flush=True)
        time.sleep(1)  # a second signal would enter this function again
        print("saved", flush=True)
        sys.exit()
    signal.signal(signal.SIGINT, save), signal.signal(signal.SIGTERM, save)
    print("ready", flush=True)
    wait_for("never")
"""


@full
def test_a_rank_can_print_through_a_pipe_while_it_cleans_up(plain, execute):
    job = execute("bash", "-c", f"bash loop.sh {plain(SAVING).path} | tee log")
    job.expect("ready", 2)
    job.process.terminate()
    assert job.wait() == 143
    assert (job.out.count("saving"), job.out.count("saved")) == (2, 2)


@full
def test_one_ctrl_c_reaches_each_rank_once_although_their_shell_dies(plain, execute, cleanup):
    terminal = Terminal(execute, "loop", plain(SAVING))
    cleanup.callback(terminal.close)
    terminal.expect("(?s)ready.*ready")
    shell = terminal.job.rank_process(0).parent()
    terminal.job.process.send_signal(signal.SIGSTOP)  # so that the shell is sure to die first
    terminal.type(CONTROL_C)
    wait_until(lambda: not shell.is_running(), "the shell's death")
    terminal.job.process.send_signal(signal.SIGCONT)
    terminal.expect("stopped by Ctrl-C")
    assert (terminal.text.count("saving"), terminal.text.count("saved")) == (2, 2)


def test_ctrl_c_ends_a_command_that_has_no_rank_yet(execute, cleanup):
    terminal = Terminal(execute, "--terminal", "--", "sh", "-c", "echo begun; sleep 600")
    cleanup.callback(terminal.close)
    terminal.expect("begun")
    terminal.type(CONTROL_C)
    assert terminal.job.wait() == 130


def test_the_command_inherits_the_shells_descriptors(execute):
    shell = ["bash", "-c", 'exec "$@" <(echo given)', "-", *DISTDEBUG]
    job = execute("cat", program=shell)
    assert (job.wait(), job.out) == (0, "given\n")


def test_a_job_on_several_machines_is_pointed_to_serve(plain, execute):
    ranks = ["env", "RANK=0", "WORLD_SIZE=4", "LOCAL_WORLD_SIZE=2"]
    job = execute(*ranks, "python", plain("print('ran')"))
    assert (job.wait(), job.out) == (0, "ran\n")
    assert "`distdebug serve`" in job.err and "no rank was found" not in job.err


@full
def test_peers_that_their_launcher_leaves_waiting_are_ended(distributed, execute):
    script = distributed(
        """
        if os.environ["RANK"] == "1":
            raise ValueError("no data")
        import on_backend
        on_backend.join()
        """,
        header="import os\n",
    )
    job = execute("loop", script)
    assert (job.wait(), job.out) == (0, "the command goes on\n")
    assert "its launcher has left rank 0 waiting" in job.err
    assert job.last_line == "distdebug: rank 1 failed first: ValueError: no data"


@full
def test_a_hang_ends_with_124(distributed, execute):
    script = distributed("""
        dist.recv(torch.ones(1, device=device), 1 - rank)  # @wait
        torch.ones(1, device=device).item()
    """)
    job = execute("--exit-on-hang", "--", "loop", script)
    assert (job.wait(), job.out) == (124, "")
    assert "ended by --exit-on-hang" in job.last_line and script.place("wait") in job.err


@full
def test_a_mismatch_ends_with_1(distributed, execute):
    script = distributed("dist.all_reduce(torch.ones(2 + rank, device=device))  # @reduce")
    job = execute("--check-collectives", "--", "loop", script)
    assert job.wait() == 1
    assert script.place("reduce") in job.err and "all_reduce" in job.last_line


@full
def test_cpu_emulates_cuda_before_and_after_a_process_is_a_rank(write, execute):
    script = write("""
        import torch, torch.distributed as dist
        def work(rank, size):
            torch.cuda.set_device(rank)
            dist.init_process_group("nccl", "file://" + __file__ + ".store", rank=rank, world_size=size)
            dist.all_reduce(x := torch.ones(1).cuda())
            print(f"{x.item()}\\n", end="")
            dist.destroy_process_group()
        if __name__ == "__main__":
            size = torch.cuda.device_count()
            torch.multiprocessing.spawn(work, (size,), size)
    """)  # noqa: E501
    job = execute("--cpu", "--", "python", script)
    assert (job.wait(), job.out) == (0, "2.0\n2.0\n")


@backends.ON_A_GPU
@backends.STAND_IN_ONLY
def test_ranks_share_one_gpu(distributed, execute):
    script = distributed("""
        dist.all_reduce(x := torch.ones(1, device=f"cuda:{rank}"))
        print(f"{x.device} {x.item()}\\n", end="")
        dist.destroy_process_group()
    """)
    job = execute("--share-gpus", "--", "loop", script, env={"CUDA_VISIBLE_DEVICES": "0"})
    assert (job.wait(), job.out.count("cuda:0 2.0")) == (0, 2)


@full
def test_post_mortem_and_a_late_attach(plain, execute, start):
    script = plain("secret = 41 + rank\nassert rank == 0\nwait_for('never')")
    job = execute("--post-mortem", "--port", 0, "--", "loop", script)
    job.expect("waiting for a debugger")
    prompt = start("attach", stdin=subprocess.PIPE)
    with prompt.process.stdin as typed:
        typed.write(b"ranks 1\np secret\n")
        typed.flush()
        prompt.expect("rank 1: 42")
        job.process.terminate()
        assert job.wait() == 128 + signal.SIGTERM


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@full
def test_nothing_is_left_when_the_launcher_is_signalled(number, plain, execute):
    script = plain("""
        import subprocess
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        print("ready", flush=True)
        wait_for("never")
    """)
    job = execute("loop", script)
    job.expect("ready", 2)
    job.processes()
    job.process.send_signal(number)
    assert job.wait() in (128 + number, -number)
    job.assert_nothing_left()


@full
def test_ranks_outlive_a_command_that_does_not_wait(plain, execute, tmp_path):
    script = plain("open('begun', 'w').close()\nwait_for('go')\nprint('finished')")
    line = f"RANK=0 WORLD_SIZE=1 $PY {script.path} & until [ -e begun ]; do sleep 0.05; done"
    job = execute("bash", "-c", line)
    job.expect("the command has ended; waiting for its ranks")
    (tmp_path / "go").touch()
    assert (job.wait(), job.out) == (0, "finished\n")


@full
def test_the_command_keeps_its_terminal(plain, execute, cleanup):
    script = plain("""
        try:
            print("waiting", sys.stdout.isatty(), open("/dev/tty").readline().strip())
            wait_for("never")
        except KeyboardInterrupt:
            time.sleep(0.3)  # a second signal would cut this short
            print("saved")
    """)
    terminal = Terminal(execute, "env", "RANK=0", "WORLD_SIZE=1", "python", script)
    cleanup.callback(terminal.close)
    terminal.type("typed\r")
    terminal.expect("waiting True typed")
    terminal.type(CONTROL_C)
    terminal.expect(r"saved\n.*stopped by Ctrl-C")
    assert terminal.job.wait() == 130


@full
def test_the_prompt_pauses_on_ctrl_c_and_restarts_the_command(plain, execute, cleanup):
    script = plain("print('looping')\nwhile True:\n    time.sleep(0.01)")
    terminal = Terminal(execute, "--terminal", "--", "loop", script)
    cleanup.callback(terminal.close)
    first = terminal.command("p __import__('os').getppid()")
    terminal.type("c\r")
    terminal.expect("(?s)looping.*looping")
    terminal.type(CONTROL_C)
    terminal.expect(r"\(pause")
    assert "(entry)" in terminal.command("restart")
    assert terminal.command("p __import__('os').getppid()") != first
    terminal.type("q\r")
    terminal.job.wait()
    assert terminal.is_restored


@full
def test_watch_runs_the_command_again(plain, write, execute):
    helper = write("TEXT = 'old'", name="helper.py")
    script = plain("import helper\nprint(helper.TEXT)")
    job = execute("--watch", "--", "loop", script)
    job.expect("waiting for a source file")
    helper.path.write_text("TEXT = 'newer'")
    job.expect("waiting for a source file", 2)
    assert (job.out.count("old"), job.out.count("newer")) == (2, 2)


@full
def test_vscodes_f5_runs_and_restarts_a_command(plain, write, start, start_adapter, tmp_path):
    script = plain("print('rank', rank)  # @print")
    write(LOOP.replace("$PY", "python"), name="loop.sh")
    assert start("init", "vscode", "--", "bash", "loop.sh", "train.py").wait() == 0
    entry = json.loads((tmp_path / ".vscode/launch.json").read_text())["configurations"][0]
    shim = [sys.executable, tmp_path / ".vscode/distdebug_adapter.py"]
    job, editor = start_adapter(program=shim, env={"PATH": os.defpath})
    editor.attach(script, "print", command="launch", **{**entry, "cwd": str(tmp_path)})
    editor.stops([0, 1])
    editor.request("restart")
    editor.stops([0, 1])
    editor.resume()
    assert editor.event("exited")["exitCode"] == 0
    assert editor.console.count("the command goes on") == 1
    editor.request("disconnect")
    assert job.wait() == 0


@full
def test_pycharms_debug_button_runs_a_command(plain, write, pycharm):
    script = plain("x = rank  # @first\ndone = True  # @last")
    command = ["--", "env", f"PY={sys.executable}", "bash", write(LOOP, name="loop.sh")]
    ide, job = pycharm(script, "first", options=["--debug-rank", "all", *command], command="exec")
    ide.next_stop()
    assert ide.lines([0, 1]) == [script.line("first")] * 2
    ide.step()
    assert ide.lines([0, 1]) == [script.line("last")] * 2
    ide.resume()
    assert job.wait() == 0


def test_only_the_jobs_user_can_reach_the_socket(plain, execute):
    job = execute("loop", plain("wait_for('never')"))
    (socket,) = wait_until(lambda: list(job.runtime.rglob("children")), "the job's socket")
    assert socket.parent.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("args", "advice"),
    [
        (["run", "go.sh", "a b"], "use `distdebug exec -- bash go.sh 'a b'`"),
        (["run", "go"], "use `distdebug exec -- bash go`"),
        (["run", "torchrun", "train.py"], "use `distdebug exec -- torchrun train.py`"),
        (["run", "deepspeed", "train.py"], "use `distdebug exec -- deepspeed train.py`"),
        (["init", "vscode", "go.sh"], "use `distdebug init vscode -- bash go.sh`"),
        (["init", "pycharm", "-n", 2, "--", "bash", "go.sh"], "-n is for a script"),
        (["exec"], "name the command"),
        (["exec", "--", "go.sh"], "use `distdebug exec -- bash go.sh`"),
        (["exec", "--", "train.py"], "use `distdebug exec -- python train.py`"),
        (["exec", "--", "A=1", "true"], "use `distdebug exec -- env A=1 true`"),
        (["exec", "--", "true && true"], "use `distdebug exec -- bash -c 'true && true'`"),
        (["exec", "--", "no-such-command"], "there is no command no-such-command"),
        (["exec", "--", "./bare"], "use `distdebug exec -- bash ./bare`"),
        (["exec", "--", "./crlf"], "Windows line endings"),
        (["init", "vscode", "--", "go.sh"], "use `distdebug init vscode -- bash go.sh`"),
        (["exec", "-n", 2, "--", "true"], "No such option"),
    ],
)
def test_wrong_use_gets_one_line(args, advice, write, start):
    write("torchrun train.py", name="go.sh")
    write("#!/usr/bin/env bash\ntorchrun train.py", name="go")
    write("")
    write("true", name="bare").path.chmod(0o755)
    write("#!/bin/sh\r\ntrue\r\n", name="crlf").path.chmod(0o755)
    job = start(*args)
    assert job.wait() == 2
    assert advice in job.err and job.err.count("\n") == 1


def test_run_still_runs_a_python_script_whose_first_line_names_a_shell(write, run):
    script = write("#!/bin/sh\n'''exec' python \"$0\"\n' '''\nprint('ran')", name="tool")
    assert "ran" in run("-n", 1, script).out


@full
@NEEDS_NAMESPACE
def test_run_still_runs_torchruns_module_with_a_hint(plain, run):
    job = run(
        "-n",
        1,
        "-m",
        "torch.distributed.run",
        plain("print('ran')"),
        program=[*ISOLATED, *DISTDEBUG],
    )
    assert "ran" in job.out
    assert "use `distdebug exec -- python -m torch.distributed.run " in job.err
