"""Progress bars: each rank's rows must look as they would on a terminal of its own."""

import os

import pyte
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distdebug.display.layouts import TerminalLayout
from distdebug.model.process_id import ProcessId
from distdebug.supervisor.lines import LineAssembler

from harness.terminal import Terminal

COLUMNS, ROWS = 40, 24
HIDE, SHOW, ERASE, UP = "\x1b[?25l", "\x1b[?25h", "\x1b[2K", "\x1b[1A"
REDRAW = f"\r{ERASE}{UP}{ERASE}"  # as rich begins each picture of two rows
WIDE = "━" * 35  # with its label, this wraps
PICTURES = {
    "rich": [f"{HIDE}a 0\nb 0", f"{REDRAW}a 1\nb 1", f"{REDRAW}a 2\nb 2\n{SHOW}", "end\n"],
    "rich with a log": [f"{HIDE}a\nb", f"{REDRAW}log\na 1\nb 1", f"{REDRAW}a 2\nb 2"],
    "rich growing": [f"{HIDE}a", f"\r{ERASE}a\nb", f"{REDRAW}a\nb\nc", f"{REDRAW}{UP}{ERASE}d"],
    "rich transient": [f"{HIDE}a\nb", f"{REDRAW}c\nd\n{SHOW}\r{UP}{ERASE}{UP}{ERASE}", "end\n"],
    "wrapped": [f"kept\n{HIDE}{WIDE}\nb", f"{REDRAW}a 1\nb 1"],
    "tqdm": ["\rout 0", "\n\rin 0\x1b[A", "\n\n\rdeep\x1b[A\x1b[A", "\n\rin 1\x1b[A", "\rout 1"],
    "up by a count": ["kept\na 0\nb 0\n", "\x1b[2Aa 1\nb 1\n", "\x1b[2A\x1b[Jlog\na\nb\n"],
    "previous line": ["a 10\nb 10\n", "\x1b[2Fa 9\x1b[K\x1b[Eb 9\x1b[K\n"],
    "backspaces": ["0/3 keras" + "\b" * 9, "1/3", "\n"],
    "a shorter text": ["loss 1\rL", "\n"],
    "columns": ["abcdef\x1b[3Gx\x1b[2Cy", "\x1b[99Dz\x1b[9Cw\n"],
    "wide characters": ["train 50%", "\r训练  60%\n"],
    "colours": ["\x1b[31mred and more\x1b[0m", "\r\x1b[32mRED\x1b[0m\n"],
}


class Emulated:
    """The ranks' streams, drawn on one emulated terminal."""

    def __init__(self):
        self._screen = pyte.Screen(COLUMNS, ROWS)
        self._screen.set_mode(pyte.modes.LNM)
        self._stream = pyte.Stream(self._screen)
        size = os.terminal_size((COLUMNS, ROWS))
        self._layout = TerminalLayout(lambda _, text: self.write(text), True, lambda: size)
        self._assemblers = [LineAssembler(is_for_terminal=True) for _ in range(2)]

    def write(self, text):
        self._stream.feed(text)

    def feed(self, rank, data):
        assembler = self._assemblers[rank]
        lines, source = assembler.feed(data), (ProcessId.of_rank(rank), 1)
        self._layout.show(source, lines, assembler.unfinished, assembler.take_reopened())

    def rows(self, label=""):
        rows = [row.removeprefix(label) for row in self._screen.display if row.startswith(label)]
        return [row.rstrip() for row in rows if row.strip()]


@pytest.mark.parametrize("bytewise", [False, True])
@pytest.mark.parametrize("name", PICTURES)
def test_two_ranks_each_get_what_a_terminal_would_show(name, bytewise):
    alone, shared = Emulated(), Emulated()
    for picture in PICTURES[name]:
        alone.write(picture)
        data = picture.encode()
        for piece in [bytes([byte]) for byte in data] if bytewise else [data]:
            shared.feed(0, piece)
            shared.feed(1, piece)
        if WIDE not in picture:
            assert shared.rows("[rank 0] ") == shared.rows("[rank 1] ") == alone.rows()
            assert len(shared.rows()) == 2 * len(alone.rows())


def test_bars_stay_together_below_another_ranks_lines():
    shared = Emulated()
    shared.feed(0, f"{HIDE}a 0\nb 0".encode())
    for step in (1, 2):
        shared.feed(1, f"line {step}\n".encode())
        shared.feed(0, f"{REDRAW}a {step}\nb {step}".encode())
    assert shared.rows() == ["[rank 1] line 1", "[rank 1] line 2", "[rank 0] a 2", "[rank 0] b 2"]


def test_a_line_that_has_scrolled_off_is_left_alone():
    shared = Emulated()
    shared.feed(0, b"a 0\n")
    shared.feed(1, b"line\n" * ROWS)
    shared.feed(0, b"\x1b[Aa 1")
    assert shared.rows() == ["[rank 1] line"] * (ROWS - 1) + ["[rank 0] a 1"]


CODES = [f"\x1b[{count}{kind}" for count in ("", 2, 9999) for kind in "ABCDEFGHJKLM"]
TEXTS = ["\n", "\r", "\b", "x", "训\t", WIDE, HIDE, SHOW, "\x1bc", "\x1bM", "\x1b[?1049h"]


@given(st.lists(st.lists(st.sampled_from(CODES) | st.sampled_from(TEXTS), max_size=4), max_size=4))
def test_no_code_reaches_another_ranks_lines(writes):
    shared = Emulated()
    for number, pieces in enumerate(writes):
        shared.feed(0, f"line {number}\n".encode())
        shared.feed(1, "".join(pieces).replace("9999C", "9C").replace("9999G", "9G").encode())
    assert shared.rows("[rank 0] ") == [f"line {number}" for number in range(len(writes))]


def test_a_file_gets_the_first_and_the_last_picture():
    assembler = LineAssembler()
    pictures = [f"{HIDE}a 0\nb 0", *(f"{REDRAW}a {n}\nb {n}" for n in range(50)), f"\n{SHOW}end\n"]
    lines = [line for picture in pictures for line in assembler.feed(picture.encode())]
    assert lines == ["a 0", "a 49", "b 49", "end"]


@pytest.mark.full
def test_real_bars_leave_one_row_each(plain, launch, cleanup, tmp_path):
    script = plain("""
        from rich.console import Console
        from rich.progress import Progress
        from tqdm import trange
        options = {"bar_format": "{desc} {n}/{total}", "mininterval": 0}
        for epoch in trange(2, desc="epoch", **options):
            for step in trange(3, desc="step", leave=False, **options):
                pass
        wait_for("go")
        columns = "{task.description} {task.completed}"
        with Progress(columns, console=Console(force_terminal=True)) as progress:
            tasks = [progress.add_task(name) for name in "ab"]
            for step in range(4):
                for task in tasks:
                    progress.update(task, advance=1, refresh=True)
                if step == 1:
                    print("halfway")
        print("end")
    """)
    terminal = Terminal(launch, "-n", 2, script, env={"DISTDEBUG_PYTHON": None})
    cleanup.callback(terminal.close)
    terminal.expect(r"(?s)(epoch 2/2.*){2}")
    (tmp_path / "go").touch()
    assert terminal.job.wait() == 0
    terminal.expect(r"(?s)(\] end.*){2}")
    for label in ("[rank 0] ", "[rank 1] "):
        rows = [row for row in terminal.text.split("\n") if row.startswith(label)]
        assert rows == [label + row for row in ("epoch 2/2", "halfway", "a 4", "b 4", "end")]
    assert len(terminal.text.split("\n")) == 10
