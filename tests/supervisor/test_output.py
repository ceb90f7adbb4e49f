"""What the ranks print, through a pipe and on a terminal."""

import os
import pty
import re
import signal
import subprocess
import threading

import pytest

from harness import wait_until

BAR = """
from tqdm import tqdm
for _ in tqdm(range(200), desc=f"bar{rank}", position=rank, mininterval=0):
    pass
print("after")
"""


@pytest.fixture
def on_terminal(launch):
    def on_terminal(*args, env=None):
        ours, theirs = pty.openpty()
        job = launch(
            *args,
            stdout=theirs,
            stderr=theirs,
            env={"TERM": "xterm", "NO_COLOR": None, **(env or {})},
        )
        os.close(theirs)
        chunks = []

        def read():
            try:
                while chunk := os.read(ours, 65536):
                    chunks.append(chunk)
            except OSError:
                os.close(ours)

        reader = threading.Thread(target=read, daemon=True)
        reader.start()
        assert job.wait() == 0
        reader.join()
        return b"".join(chunks).decode()

    return on_terminal


def test_lines_never_interleave_and_keep_their_stream(plain, run):
    job = run(
        "-n",
        4,
        plain("""
        for i in range(2000):
            for piece in (f"{rank}:", str(i), "x" * (i % 7 * 1000), "\\n"):
                sys.stdout.write(piece)
        print("oops", file=sys.stderr)
    """),
    )
    lines = job.out.splitlines()
    for rank in range(4):
        expected = [f"[rank {rank}] {rank}:{i}{'x' * (i % 7 * 1000)}" for i in range(2000)]
        assert [line for line in lines if line.startswith(f"[rank {rank}]")] == expected
    assert len(lines) == 8000
    assert sorted(job.err.splitlines()) == [f"[rank {rank}] oops" for rank in range(4)]


def test_a_partial_line_shows_while_the_rank_waits(plain, launch, tmp_path):
    job = launch(
        "-n",
        1,
        plain("""
        print("loading... ", end="")
        wait_for("go")
        print("done\\nno newline", end="")
    """),
    )
    job.expect(r"\[rank 0\] loading\.\.\. ")
    (tmp_path / "go").touch()
    assert job.wait() == 0
    assert job.out == "[rank 0] loading... done\n[rank 0] no newline\n"


def test_bytes_and_markup_pass_untouched(plain, run):
    job = run("-n", 1, plain(r"""os.write(1, b"\xff\xfe [bold]x[/red] {0} %s \xc3\xa9\r\n")"""))
    assert job.raw["stdout"] == b"[rank 0] \xff\xfe [bold]x[/red] {0} %s \xc3\xa9\n"


def test_progress_bars_do_not_flood_a_pipe(plain, run):
    job = run("-n", 2, plain(BAR), env={"DISTDEBUG_PYTHON": None})
    lines = job.err.splitlines()
    assert all(re.match(r"\[rank (\d)\] (bar\1: |$)", line) for line in lines)
    assert sum("200/200" in line for line in lines) >= 2
    assert len(lines) < 50


def test_a_terminal_gets_colour_and_live_bars(plain, on_terminal):
    shown = on_terminal("-n", 2, plain(BAR), env={"DISTDEBUG_PYTHON": None})
    colours = set(re.findall(r"\x1b\[(\d+)m\[rank \d\]\x1b\[0m after", shown))
    assert len(colours) == 2
    assert "\r\x1b[J" in shown


def test_no_color_and_control_codes_on_a_terminal(plain, on_terminal):
    script = plain(r"""os.write(1, b"\x1b[2J\x1b]0;title\x07\x1b[31mred \xff\n")""")
    assert on_terminal("-n", 1, script, env={"NO_COLOR": "1"}) == "[rank 0] red \\xff\r\n"


def test_show_ranks_filters_and_logs_keep_everything(plain, run, tmp_path):
    script = plain("""
        print("out", rank)
        print("err", rank, file=sys.stderr)
    """)
    for _ in range(2):
        job = run("-n", 3, "--show-ranks", 1, "--log-dir", "logs/new", script)
    assert (job.out, job.err) == ("[rank 1] out 1\n", "[rank 1] err 1\n")
    for rank in range(3):
        log = (tmp_path / f"logs/new/rank{rank}.log").read_text()
        assert (log.count(f"out {rank}"), log.count(f"err {rank}")) == (2, 2)


@pytest.mark.parametrize("failure", ["raise ValueError('the reason')", "sys.exit('the reason')"])
def test_show_ranks_never_hides_a_failure(plain, run, tmp_path, failure):
    script = plain(f"if rank == 1: {failure}")
    job = run("--show-ranks", 0, "--log-dir", "logs", script, code=1)
    assert re.search(r"\[rank 1\] .*the reason", job.err)
    assert "the reason" in (tmp_path / "logs/rank1.log").read_text()


def test_a_full_log_disk_does_not_end_the_job(plain, run, tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/rank0.log").symlink_to("/dev/full")
    job = run("-n", 1, "--log-dir", "logs", plain("print('a'); print('b')"))
    assert job.out == "[rank 0] a\n[rank 0] b\n"
    assert job.err.count("cannot write") == 1


def test_a_closed_pipe_ends_the_job_quietly(plain, launch):
    job = launch(plain("while True: print('line')"), stdout=subprocess.PIPE)
    job.process.stdout.readline()
    job.process.stdout.close()
    assert job.wait() == 141
    assert job.err == ""


def test_a_reader_that_stalls_holds_the_ranks_but_not_ctrl_c(plain, launch, tmp_path):
    script = plain("""
        import select
        while select.select([], [1], [], 1)[1]:
            os.write(1, b"x" * 1000 + b"\\n")
        open("held", "w").close()
        wait_for("never")
    """)
    job = launch("-n", 1, script, stdout=subprocess.PIPE)
    wait_until((tmp_path / "held").exists, "the rank's pipe to fill")
    job.process.send_signal(signal.SIGINT)
    assert job.wait() == 130
    job.process.stdout.close()


def test_a_stalled_reader_does_not_split_a_line(plain, launch):
    script = plain("""
        if rank == 1:
            print("first half", end="")
            open("begun", "w").close()
            time.sleep(4)  # longer than an unfinished line is held
            print(", second half")
            open("ended", "w").close()
        else:
            wait_for("begun")
            for _ in range(4000):
                print("x" * 1000)
    """)
    job = launch("-n", 2, script, stdout=subprocess.PIPE)
    wait_until((script.path.parent / "ended").exists, "the line's end")
    with job.process.stdout as output:
        assert b"[rank 1] first half, second half\n" in output.read()
    assert job.wait() == 0
