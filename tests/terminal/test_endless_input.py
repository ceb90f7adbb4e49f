"""Input that is too long, or never ends, is refused."""

import asyncio
import io
import types

import pytest

from distdebug.host.keyboard import MAX_LINE_BYTES as LIMIT
from distdebug.terminal.pastes import CONTROL_C, END, START, Pastes
from distdebug.terminal.plain_reader import TOO_LONG, EndlessInput, read_command

from harness.terminal import UP, Terminal

LONGEST = "x" * LIMIT


def first_command(read):
    """Return the command, and what was shown before it."""

    async def read_line():
        return read()

    keyboard, shown = types.SimpleNamespace(read=read_line, is_terminal=False), []
    return asyncio.run(read_command(keyboard, shown.append)), shown


@pytest.mark.parametrize(
    ("text", "command", "shown"),
    [
        (f"{LONGEST}\n", f"{LONGEST}\n", []),
        (f"{LONGEST}x\nc\n", "c\n", [TOO_LONG]),
        (f"{LONGEST * 3} q\nc", "c", [TOO_LONG]),
        ("\ufeff# a comment\r\n\r\nc\r\n", "c\r\n", []),
        ("\n", None, []),
    ],
    ids=range(5),
)
def test_the_limit_of_a_piped_line(text, command, shown):
    piped = io.BytesIO(text.encode())
    assert first_command(lambda: piped.readline(LIMIT + 1)) == (command, shown)


@pytest.mark.parametrize("part", ["\n", "# a\n", f"{LONGEST}x", f"{LONGEST}x\n"], ids=range(4))
def test_input_that_never_comes_to_a_command(part):
    with pytest.raises(EndlessInput):
        first_command(part.encode)


@pytest.mark.parametrize(
    ("sent", "keys", "refusals"),
    [
        (f"p 1{UP}\rc\r", f"p 1{UP}\rc\r", 0),
        (f"p {START}a\rb{END}\r", f"p {START}a\rb{END}\r", 0),
        ("y" * 1021 + f"{START}a{END}", f"{START}{'y' * 1021}a{END}", 0),
        (f"{LONGEST}\r{LONGEST}\r", f"{START}{LONGEST}{END}\r" * 2, 0),
        (f"{LONGEST}x\rc\r", f"{CONTROL_C}c\r", 1),
        (f"{START}{LONGEST}\rq\r{END}c", f"{CONTROL_C}c", 1),
        (f"{START}{LONGEST * 3}{CONTROL_C}c\r", f"{CONTROL_C}c\r", 1),
        ("\0" * 2 * LIMIT, "", 1),
        ("y" * 2000, f"{START}{'y' * 2000}{END}", 0),
        ("\x1b", "\x1b", 0),
    ],
    ids=range(10),
)
def test_the_limit_of_a_paste(sent, keys, refusals):
    refused = []
    pastes = Pastes(lambda: refused.append(True))
    passed = "".join(pastes.feed(sent[at : at + 1024]) for at in range(0, len(sent), 1024))
    assert (passed + pastes.pause(), len(refused)) == (keys, refusals)


@pytest.mark.full
def test_run_ends_and_attach_leaves(plain, run, launch, start, tmp_path):
    script = plain("print('begun'); wait_for('go')")
    with open("/dev/zero") as zeros:
        refused = run("-n", 1, "--terminal", script, stdin=zeros, code=2)
        assert "over 1 MiB" in refused.out and "has no command" in refused.err
        assert "begun" not in refused.out
        job = launch("-n", 1, script)
        job.expect("begun")
        attached = start("attach", stdin=zeros)
    assert attached.wait() == 2 and "has no command" in attached.err
    (tmp_path / "go").touch()
    assert job.wait() == 0


@pytest.mark.full
def test_the_prompt_goes_on_after_a_paste_over_the_limit(plain, launch, cleanup, tmp_path):
    arguments = ["-n", 1, "--terminal", "--port", 0, plain("pass")]
    terminal = Terminal(launch, *arguments, env={"XDG_STATE_HOME": str(tmp_path)})
    cleanup.callback(terminal.close)
    for number, paste in enumerate([f"{START}{LONGEST}\rq\r{END}", f"{LONGEST}x\r"]):
        terminal.wait_for_prompt()
        terminal.type(f"{paste}p {number}\r")
        terminal.expect(f"rank 0: {number}")
        assert terminal.text.count("over 1 MiB") == number + 1
    assert "xxx" not in (tmp_path / "distdebug/history").read_text()
