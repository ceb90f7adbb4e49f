"""`serve` and `join` on one machine. The test itself is the ranks' launcher."""

import contextlib
import json
import os
import signal
import socket
import stat
import sys
import threading

import pytest

from harness import Refused, wait_until
from harness.versions import needs_torch

LOOP = """
for step in range(3):
    value = rank * 10 + step  # @inside
    value += 0  # @after
print("done")
"""


def test_joined_ranks_are_one_session(serve, join, plain, connect, status, tmp_path):
    script, host = plain(LOOP), socket.gethostname()
    job = serve(2, "--debug-rank", "all", "--port", 0)
    assert stat.S_IMODE((tmp_path / "job").stat().st_mode) == 0o600
    editor = connect(job.port).attach(script, ("inside", {"condition": "LOCAL_RANK == 0"}))
    first = join(script, 1)
    job.expect(f"rank 1 joined from {host}; waiting for rank 0")
    assert editor.names()[0] == "rank 0 (not joined)"
    assert "rank 0 has not joined" in status(bool)["verdict"]["summary"]
    second = join(script, 0)
    editor.stops(range(2))
    assert editor.names() == [f"rank 0 (on {host})", f"rank 1 (on {host})"]
    assert editor.step(1) == editor.line(0) == script.line("after")
    assert editor.evaluate(0, "all: value, LOCAL_RANK") == "rank 0: (0, 0)\nrank 1: (10, 0)"
    assert "value" in editor.values(0, "Across ranks")
    row = status(lambda found: found["ranks"][1]["memory_bytes"])["ranks"][1]
    assert (row["host"], row["pid"], row["state"]) == (host, first.process.pid, "paused")
    with pytest.raises(Refused, match="did not start these ranks"):
        editor.request("restart")
    editor.request("disconnect")
    assert [each.wait() for each in (first, second, job)] == [0, 0, 0]
    assert (first.out, first.err) == ("done\n", "")
    assert not (tmp_path / "job").exists()


def test_the_script_runs_as_under_python(serve, start, write):
    script = write("import sys; print(sys.argv[1:], sys.path[0], 'click' in sys.modules); exit(7)")
    job = serve(1)
    rank = start("join", "--job-file", "job", script, "-m", "--help", env={"RANK": "0"})
    assert (rank.wait(), job.wait()) == (7, 7)
    assert rank.out == f"['-m', '--help'] {script.path.parent} False\n"
    assert job.last_line == "distdebug: rank 0 failed first: exited with code 7"


@pytest.mark.parametrize(
    ("death", "headline", "code"),
    [
        ("raise ValueError('boom')", "ValueError: boom", 1),
        ("os._exit(5)", "exited with code 5", 5),
        ("import ctypes; ctypes.string_at(0)", "SIGSEGV", 139),
        ("os.kill(os.getpid(), 9)", "died without a word, as after SIGKILL", 1),
    ],
)
def test_a_failure_is_blamed_and_not_the_sigterm_that_follows(
    serve, join, plain, death, headline, code
):
    script = plain(f"print('up')\nwait_for(f'go{{rank}}')\n{death}\n")
    job, other, failing = serve(2), join(script, 0), join(script, 1)
    other.expect("up")
    (script.path.parent / "go1").touch()
    failing.wait()
    other.process.terminate()
    assert (other.wait(), job.wait()) == (-signal.SIGTERM, code)
    assert job.last_line == f"distdebug: rank 1 failed first: {headline}"
    assert "rank 0" not in job.err.partition("no rank is missing")[2]
    assert ("Traceback" in failing.err) == ("Error" in headline)


@pytest.mark.parametrize("how", ["killed", "Ctrl-C", "Stop"])
def test_stopped_ranks_run_on_when_serve_goes(serve, pair, plain, connect, how):
    script = plain(LOOP + "breakpoint()\n")
    job = serve(2, "--debug-rank", "all", "--port", 0)
    ranks = pair(script)
    editor = connect(job.port).attach(script, "inside")
    editor.stops(range(2))
    if how == "Stop":
        editor.request("terminate")
    else:
        job.process.send_signal(signal.SIGKILL if how == "killed" else signal.SIGINT)
    for rank in ranks:
        assert (rank.wait(), rank.out) == (0, "done\n")
        assert rank.err.count("\n") == 1 and "running on" in rank.err
    assert job.wait() == {"killed": -9, "Ctrl-C": 130, "Stop": 143}[how]
    job.assert_nothing_left()
    assert not [*job.runtime.glob("*/*"), *script.path.parent.glob("job")]


@pytest.mark.full
@needs_torch(2, 10, reason="ignores a timeout that is set later")
def test_a_rank_that_has_lost_serve_gets_its_timeouts_back(serve, pair, write, status, tmp_path):
    script = write("""
        import datetime, os, time
        import torch, torch.distributed as dist
        RANK = int(os.environ["RANK"])
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=RANK, world_size=2)
        hasty = dist.new_group(timeout=datetime.timedelta(seconds=1))
        def after(name):
            while dist.get_rank() == 1 and not os.path.exists(name):
                time.sleep(0.01)
            dist.all_reduce(torch.ones(1), group=hasty)
        after("first")
        dist.recv(torch.ones(1), 1, hasty) if dist.get_rank() == 0 else after("never")
    """)
    job = serve(2)
    waiting, _ = pair(script)
    status(lambda found: found["verdict"]["seconds"] > 2)
    job.process.kill()
    waiting.expect("has lost `distdebug serve`; running on, with the script's own timeouts")
    waiting.expect(r"has waited in all_reduce at train.py:9 .* past the script's timeout of 1 s")
    (tmp_path / "first").touch()
    assert waiting.wait() == 1 and "Timed out waiting 1000ms" in waiting.err


def test_a_crash_is_held_and_a_busy_rank_still_gives_its_stack(serve, join, plain, connect, status):
    script = plain("""
        if rank == 0:
            sum(range(10**15))  # @busy
        secret = 42
        raise ValueError("boom")
    """)
    job = serve(2, "--post-mortem", "--port", 0)
    _, failing = join(script, 0), join(script, 1)
    job.expect("rank 1 raised ValueError: boom")
    found = status(lambda found: found["ranks"][0]["line"] == script.line("busy"))
    assert found["ranks"][0]["state"] == "unresponsive"
    editor = connect(job.port).attach()
    editor.stop(1)
    assert editor.evaluate(1, "secret") == "42"
    editor.resume(1)
    assert (failing.wait(), job.wait()) == (1, 1)
    assert "rank 0 runs on" in job.err


def test_restarted_ranks_join_the_same_session(serve, pair, plain, connect):
    script = plain("""
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        assert attempt == "1", "first try"
        print("done")  # @second
    """)
    job = serve(2, "--debug-rank", "all", "--port", 0)
    editor = connect(job.port).attach(script, "second")
    for rank in pair(script, TORCHELASTIC_RESTART_COUNT="0", TORCHELASTIC_MAX_RESTARTS="1"):
        assert rank.wait() == 1
    job.expect("failed first: AssertionError: first try\n.*for torchrun to restart")
    pair(script, TORCHELASTIC_RESTART_COUNT="1", TORCHELASTIC_MAX_RESTARTS="1")
    editor.stops(range(2))
    editor.resume()
    assert job.wait() == 0


def test_a_worker_joins_from_its_own_thread_after_making_its_group(serve, start, write, connect):
    script = write("""
        import datetime, threading
        import torch.distributed as dist
        import distdebug
        def train():
            with distdebug.join("job"):
                limit = dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout
                raise ValueError(limit.days)  # @inside
        def framework():
            try:
                train()
            except ValueError:
                print("caught")
        import torch
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        threading.Thread(target=framework).start()
    """)
    job = serve(1, "--debug-rank", 0, "--port", 0)
    worker = start(script, program=[sys.executable], env={"GLOO_SOCKET_IFNAME": "lo"})
    editor = connect(job.port).attach(script, "inside")
    editor.stop(0)
    assert editor.line(0) == script.line("inside")
    editor.resume()
    assert (worker.wait(), worker.out, job.wait()) == (0, "caught\n", 1)
    assert job.last_line == "distdebug: rank 0 failed first: ValueError: 20"


def test_a_restarted_worker_takes_its_place_again(serve, start, write, connect, tmp_path):
    script = write("""
        import os, sys, time
        import distdebug
        with distdebug.join("job", rank=int(sys.argv[1])):
            print("in")  # @in
            while not os.path.exists("go"):
                time.sleep(0.01)
            sys.exit(3 * int(sys.argv[1]))
    """)
    job = serve(2, "--debug-rank", "all", "--port", 0)
    editor = connect(job.port).attach(script, "in")
    workers = [start(script, rank, program=[sys.executable]) for rank in range(2)]
    editor.stops(range(2))
    workers[0].process.kill()
    workers[0].wait()
    start(script, 0, program=[sys.executable])
    editor.stop(0)
    assert editor.evaluate(0, "all: sys.argv[1]") == "rank 0: '0'\nrank 1: '1'"
    editor.resume()
    (tmp_path / "go").touch()
    assert job.wait() == 3 and "rank 1 failed first: exited with code 3" in job.last_line


@pytest.mark.full
def test_a_rank_that_never_joins_holds_up_neither_the_others_nor_the_end(
    serve, join, plain, connect, tmp_path
):
    script = plain("print('ran')  # @first")
    job = serve(2, "--debug-rank", "all", "--port", 0)
    editor, first = connect(job.port).attach(script, "first"), join(script, 0)
    editor.stop(0)
    editor.resume()
    assert (first.wait(), job.wait()) == (0, 1) and "rank 1 never joined" in job.last_line
    late = join(script, 1)
    assert (late.wait(), late.out) == (0, "ran\n") and "runs without it" in late.err


def test_a_short_lived_rank_is_said_to_join_before_it_is_said_to_end(serve, join, write):
    job = serve(2)
    join(write(""), 0)
    job.expect("rank 0 has ended")
    assert "rank 0 joined" in job.err.partition("rank 0 has ended")[0]


def test_the_function_only_warns_if_it_cannot_join(start, write):
    script = write("import distdebug\ndistdebug.join(__file__, rank=3)\nprint('on')")
    worker = start(script, program=[sys.executable])
    assert (worker.wait(), worker.out) == (0, "on\n")
    assert "rank 3" in worker.err and "is not a job file" in worker.err


def test_wrong_ranks_are_refused_and_the_job_is_unharmed(serve, join, start, plain, tmp_path):
    script = plain("print('ran')\nwait_for('go')")
    job, first = serve(2), join(script, 0)
    first.expect("ran")
    fields = json.loads((tmp_path / "job").read_text())
    (tmp_path / "forged").write_text(json.dumps({**fields, "secret": "0" * 64}))
    older = "import distdebug; distdebug.__version__ = '0.0.1'; distdebug.join('job', rank=1)"
    refused = {
        "rank 0 has joined already": join(script, 0),
        "its job has 4 ranks, but --world-size is 2": join(script, 1, size=4),
        "secret": join(script, 1, file="forged"),
        "it has distdebug 0.0.1": start("-c", older, program=[sys.executable]),
    }
    for reason, rank in refused.items():
        assert rank.wait() == (0 if "0.0.1" in reason else 2)
        assert reason in rank.err and rank.err.count("\n") == 1 and not rank.out
        job.expect(f"refused a rank from 127.0.0.1: .*{reason}")
    for junk in (
        b"GET / HTTP/1.1\r\n\r\n",
        b"x" * 100_000,
        b'{"kind": "hello"}\n[]\n',
        b"\x80\x04",
    ):
        stranger = socket.create_connection(("127.0.0.1", fields["port"]))
        with stranger, contextlib.suppress(OSError):
            stranger.sendall(junk)
            stranger.shutdown(socket.SHUT_WR)
            assert b"welcome" not in stranger.recv(4096)
    second = join(script, 1)
    (tmp_path / "go").touch()
    assert [each.wait() for each in (first, second, job)] == [0, 0, 0]


def test_the_secret_is_never_sent_and_a_replay_is_refused(serve, join, plain, tmp_path, cleanup):
    job = serve(2)
    fields, sent = json.loads((tmp_path / "job").read_text()), []
    relay = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))

    def pump(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sent.append(data)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def pass_on():
        for _ in ("probe", "faults"):
            ends = (relay.accept()[0], socket.create_connection(("127.0.0.1", fields["port"])))
            for each in (ends, ends[::-1]):
                threading.Thread(target=pump, args=each, daemon=True).start()

    threading.Thread(target=pass_on, daemon=True).start()
    (tmp_path / "relayed").write_text(json.dumps({**fields, "port": relay.getsockname()[1]}))
    assert join(plain("pass"), 0, file="relayed").wait() == 0
    assert fields["secret"].encode() not in b"".join(sent)
    with socket.create_connection(("127.0.0.1", fields["port"])) as replay:
        replay.sendall(sent[0])
        replay.recv(4096)
        replay.sendall(sent[2])
        assert b"refused" in replay.recv(4096)
    job.expect("does not hold this job's secret")


def test_the_job_file_replaces_nothing_else(serve, start, join, plain, tmp_path):
    script = plain("pass")
    before, job = script.path.read_text(), serve(1)
    for file, reason in ((script, "holds something else"), ("job", "is using job")):
        second = start("serve", "--world-size", 1, "--job-file", file)
        assert second.wait() == 2 and reason in second.err
    assert script.path.read_text() == before
    job.process.kill()
    job.wait()
    job = serve(1)  # the file that a killed one leaves is no obstacle
    os.chmod(tmp_path / "job", 0o666)
    rank = join(script, 0, size=1)
    assert rank.wait() == 2 and "another user can write" in rank.err


def test_a_rank_may_come_before_serve(start, serve, join, plain):
    rank = join(plain("print('ran')"), 0, size=1)
    wait_until(lambda: "boot.py" in str([p.cmdline() for p in rank.processes()]), "the rank")
    job = serve(1)
    assert (rank.wait(), job.wait(), rank.err) == (0, 0, "")


@pytest.mark.full
def test_with_no_serve_only_a_first_start_is_refused(join, plain):
    script = plain("print('ran')")
    first, restarted = join(script, 0), join(script, 0, TORCHELASTIC_MAX_RESTARTS="3")
    assert (first.wait(), first.out) == (2, "") and "there is no job file" in first.err
    assert (restarted.wait(), restarted.out) == (0, "ran\n")


def test_a_rank_can_exit_if_its_link_breaks_while_the_debugger_starts(start, write):
    script = write("""
        import socket
        from distdebug.model.messages.to_rank import StartDebugger
        from distdebug.rank.debugger.backends.debugpy_backend import Debugpy
        with socket.create_server(("127.0.0.1", 0)) as server:
            link = socket.create_connection(server.getsockname())
            serve = server.accept()[0]
        link.shutdown(socket.SHUT_WR)  # so the answer to this request cannot be sent
        body = b'{"seq": 1, "type": "request", "command": "threads", "arguments": {}}'
        serve.sendall(b"Content-Length: %d\\r\\n\\r\\n%b" % (len(body), body))
        Debugpy(StartDebugger(), link)
        print("running on")
    """)
    job = start(script, program=[sys.executable])
    assert (job.wait(), job.out) == (0, "running on\n")
