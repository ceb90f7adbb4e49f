"""The prompt's commands, given as a script on standard input."""

import subprocess
import sys
import textwrap

import pytest

from harness import EXAMPLES, Script, wait_until

MODEL = """
class Model:
    def forward(self, x):
        "Doubles it."
        doubled = 2 * x  # @forward
        return doubled  # @return
def train(steps):
    total = 0  # @train
    for step in range(steps):
        total += Model().forward(step + rank)  # @call
        # @comment
        last = step  # @last
    return total  # @after
result = train(50)  # @main
print("result", result)  # @end
"""


@pytest.fixture
def play(launch):
    """Returns the job, and its answers: the lines of standard output that are not a rank's."""

    def play(script, commands, *options, code=0):
        job = launch("-n", 2, "--terminal", *options, script, stdin=subprocess.PIPE)
        job.process.stdin.write(textwrap.dedent(commands).encode())
        job.process.stdin.close()
        assert job.wait() == code
        assert "\x1b" not in job.out and "(rank 0 |" not in job.out
        lines = job.out.splitlines()[2:]  # after the stop at the first line
        return job, [line for line in lines if not line.startswith("[rank")]

    return play


def stops(answers):
    return [line for line in answers if " stopped at " in line]


def test_stepping(plain, play):
    script = plain(MODEL)
    at = script.place
    job, answers = play(
        script,
        f"""
        tbreak train
        c
        until {script.line("call")}
        s
        r
        n
        until
        u
        n
        p result
        """,
    )
    assert stops(answers) == [
        f"ranks 0-1 stopped at {at('train')} in train (breakpoint 1, now deleted)",
        f"ranks 0-1 stopped at {at('call')} in train",
        f"ranks 0-1 stopped at {at('forward')} in forward",
        f"ranks 0-1 stopped at {at('call')} in train",
        f"ranks 0-1 stopped at {at('last')} in train",
        f"ranks 0-1 stopped at {at('after')} in train",
        f"ranks 0-1 stopped at {at('end')} in <module>",
    ]
    assert "forward returned:\n  rank 0: 0\n  rank 1: 2\n" in job.out
    assert answers[-2:] == ["rank 0: 2450", "rank 1: 2550"]
    assert "[rank 1] result 2550" in job.out  # at the end of input, the job finishes


def test_breakpoints_and_displays(plain, play, write):
    write("def helper():\n    return 1\n", name="helpers.py")
    script = plain("from helpers import helper" + MODEL + "helper()\n")
    job, answers = play(
        script,
        f"""
        b Model.forward, x == 3 + RANK
        b {script.line("comment")}
        b
        disable 2
        c
        display doubled if 'doubled' in dir() else 0
        p x
        n
        n
        undisplay
        cl 1
        b helper
        c
        cl helpers:2
        enable 2
        condition 2 step > 99
        cl
        b
        """,
    )
    first = f"breakpoint 1 at {script.place('forward')}, if x == 3 + RANK"
    assert answers[0] == answers[2] == first
    assert answers[4].endswith("(disabled)")
    assert "rank 0: 3\nrank 1: 4\n" in job.out
    assert "else 0:\n  rank 0: 6\n  rank 1: 8\n" in job.out
    assert stops(answers)[-1] == "ranks 0-1 stopped at helpers.py:2 in helper (breakpoint 3)"
    assert answers[-2].startswith("deleted breakpoint 2") and answers[-2].endswith("if step > 99")
    assert answers[-1] == "there are no breakpoints"


def test_looking_and_addressing(plain, play):
    script = plain(MODEL)
    job, answers = play(
        script,
        """
        tbreak forward
        c
        ll
        u
        n = steps + rank
        p n
        rank + 1
        d
        lockstep off
        rank 1
        r
        w
        ranks 1
        pp ["x" * 50] * 2
        print("printed once")
        compare rank
        status
        h tbreak
        """,
    )
    assert answers[3:7] == [
        f"{script.line('forward') - 2:4}         def forward(self, x):",
        f'{script.line("forward") - 1:4}             "Doubles it."',
        f"{script.line('forward'):4}  ->         doubled = 2 * x  # @forward",
        f"{script.line('return'):4}             return doubled  # @return",
    ]
    assert "rank 0: 50\nrank 1: 51\nrank 0: 1\nrank 1: 2\n" in job.out
    assert (
        f"ranks 0-1\n  {script.place('main')} in <module>\n  {script.place('call')} in train\n"
        f"  rank 0\n    {script.place('forward')} in forward\n> rank 1 is shown at"
    ) in job.out
    assert (
        f"rank 1: ['{'x' * 50}',\n '{'x' * 50}']\n[rank 1] printed once\ndiffers between" in job.out
    )
    assert job.out.count("printed once") == 1
    assert "paused: rank" in job.out and "break there once" in job.out


def test_each_mistake_gets_one_message(plain, play):
    mistakes = {
        "b 999": "train.py has lines 1 to",
        "b nowhere.py:1": "there is no file nowhere.py",
        "b nothing": "there is no function nothing",
        "b 1, x ==": "not a Python expression",
        "b json/decoder.py:30": "type `libraries on` first",
        "cl 7": "there is no breakpoint 7",
        "l x": "write `l`",
        "u": "outermost frame",
        "until 1": "is not after this one",
        "rank 2": "rank 2 is outside this job",
        "rank all": "did you mean `ranks all`",
        "ranks x": "not a set of ranks",
        "p": "write an expression",
        "p missing": "NameError",
        "def": "SyntaxError",
        "n 3": "takes no argument",
        "run --fixed": "arguments cannot be changed",
        "interact": "any Python statement works",
        "ignore 1 5": "there is no breakpoint 1",
        "retval": "no call has returned",
        "jump": "write `jump LINE`",
        "jump 999": "no statement of <module> begins on line 999",
        "ranks tp=0": "there is no mesh dimension tp",
        "libraries no-such": "is not a package's name",
        "libraries no_such": "has no package no_such",
        "shard w": "write `shard PATTERN dim=D",
        "shard w dim=0": "has built no such module",
        "gather rank dim=x": "dim=x cannot work",
        "gather RANK dim=0": "needs a tensor, and not int",
        "gather rank over tp": "say how the parts go together",
        "compare RANK over tp": "there is no mesh dimension tp",
        "compare RANK over 5": "after `over`, write a process group",
        "compare": "write `compare EXPR`",
        "undisplay x": "is not displayed",
        "p " + "1" * (2 << 20): "over 1 MiB",
    }
    _, answers = play(plain("pass"), "\n".join([*mistakes, "b", "q"]), code=143)
    for answer, expected in zip(answers, [*mistakes.values(), "no breakpoints"], strict=True):
        assert expected in answer


def test_libraries_input_and_breakpoint_calls_after_the_end(plain, play):
    script = plain("""
        import json
        name = input() if rank == 1 else sys.stdin.read()
        json.dumps(name)  # @dumps
        breakpoint()
        print("got", repr(name))
    """)
    commands = f"until {script.line('dumps')}\nAda\nlibraries on\ns\n"
    job, answers = play(script, commands, "--debug-rank", 1)
    assert stops(answers)[-1].endswith("in dumps")
    assert "[rank 1] got 'Ada'" in job.out and "[rank 0] got ''" in job.out


def test_attach_is_scriptable(plain, launch, start, tmp_path):
    job = launch("-n", 2, plain("print('begun')\nwait_for('go')"))
    job.expect("begun", 2)
    attach = start("attach", stdin=subprocess.PIPE)
    attach.process.stdin.write(b"p rank\n")
    attach.process.stdin.close()
    assert attach.wait() == 0
    assert "rank 0: 0\nrank 1: 1\n" in attach.out
    (tmp_path / "go").touch()
    assert job.wait() == 0


def test_attach_pauses_a_rank_that_has_yet_to_leave_the_last_prompts_stop(
    plain, launch, start, tmp_path
):
    job = launch("-n", 1, plain("print('begun')\nwait_for('go')"))
    job.expect("begun")
    first = start("attach", stdin=subprocess.PIPE, bufsize=0)
    first.process.stdin.write(b"open('busy', 'w').close(); wait_for('leave')\n")
    wait_until((tmp_path / "busy").exists, "the statement to run")
    first.process.terminate()
    job.expect("has detached")
    second = start("attach", stdin=subprocess.PIPE, bufsize=0)
    second.expect("debugging rank 0")
    (tmp_path / "leave").touch()
    second.expect(r"rank 0 stopped at .* in wait_for \(pause\)")
    for attach in (first, second):
        attach.process.stdin.close()
    assert second.wait() == 0
    (tmp_path / "go").touch()
    assert job.wait() == 0


@pytest.mark.full
def test_the_planted_bug_is_found_from_the_prompt(play):
    script = Script(EXAMPLES / "unreduced_gradient.py")
    commands = f"""
        b {script.line("break here")}
        c
        compare model
        gather model.up.bias
        layout model.up.bias
    """
    job, _ = play(script, commands)
    assert "model.norm.weight.grad differs" in job.out
    assert "float32[8] cpu: [" in job.out and "| rank 0 | rank 1 |" in job.out


def test_errors_set_trace_and_threads(plain, play):
    script = plain("""
        import pdb, threading
        def work():
            first = 1  # @work
            second = 2
        pdb.set_trace()  # @trace
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()  # @join
        raise ValueError("boom")  # @raise
    """)
    commands = f"""
        b {script.line("join")}, typo > 1
        c
        sys.exit(3)
        p(rank)
        tbreak work
        c
        thread
        c
        exit()
    """
    job, answers = play(script, commands, code=1)
    first, second, third = stops(answers)
    assert script.place("trace") in first and ", on Thread-" in second
    assert third.endswith(f"{script.place('raise')} in <module> (ValueError: boom)")
    assert "an expression cannot end a rank" in job.out and "rank 0: 0\nrank 1: 1\n" in job.out
    assert sum(" (work)" in line and "stopped" not in line for line in answers) == 2
    assert job.err.count(f"condition at {script.place('join')} raised NameError") == 1


def test_pdbs_other_commands_and_the_variables_that_come_first(plain, play, write):
    write(
        "def double(x, *rest, shard=0):\n    y = 2 * x\n    return y\n", name="pkg/deep/blocks.py"
    )
    script = plain("""
        import pkg.deep.blocks
        total = 0  # @loaded
        for step in range(9):
            total += pkg.deep.blocks.double(step)  # @call
        args = "the script's"
        print("total", total)  # @end
        print("again")  # @again
    """)
    job, answers = play(
        script,
        f"""
        tbreak {script.line("loaded")} ;; c
        b blocks.py:3 ;; b pkg.deep.blocks.double ;; disable 2
        ignore 3 2
        condition 3 x % 2
        c
        args
        shard
        all: x + RANK
        1: ";;"
        r
        retval
        cl ;; b {script.line("again")} ;; c
        args
        jump {script.line("end")}
        ranks 0 ;; cl ;; n ;; j {script.line("end")} ;; c
        """,
    )
    text = "\n".join(answers)
    assert "breakpoint 2 at blocks.py:3\nbreakpoint 3 at blocks.py:2\n" in text
    assert (
        "x = ranks 0-1: 5\nrest = ranks 0-1: ()\nshard = ranks 0-1: 0\n"
        "ranks 0-1: 0\nrank 0: 5\nrank 1: 6\nrank 1: ';;'\n"
    ) in text
    assert text.count("double returned: ranks 0-1: 10") == 2
    assert f'ranks 0-1: "the script\'s"\nranks 0-1 stopped at {script.place("end")}' in text
    assert (job.out.count("[rank 0] total 72"), job.out.count("[rank 1] total 72")) == (3, 2)


def test_a_breakpoint_changes_without_the_others_being_sent_again(plain, launch, typed, tmp_path):
    script = plain("".join(f"x = {number}  # @x{number}\n" for number in range(30)))
    commands = [f"b {script.line(f'x{number}')}" for number in range(30)]
    commands += [f"cl {number}" for number in range(1, 31) if number != 21]
    log = tmp_path / "log"
    job = launch(
        *("-n", 1, "--terminal", script),
        stdin=typed(*commands, "c", "p x", "c"),
        env={"DISTDEBUG_LOG": str(log)},
    )
    assert job.wait() == 0
    assert job.out.count(" stopped at ") == 2 and "rank 0: 19" in job.out
    requests = [line for line in log.read_text().splitlines() if "'type': 'request'" in line]
    assert sum(line.count("{'line': ") for line in requests) == 3 * 30  # sent, received, passed on


def test_one_installed_package_becomes_the_users_code(plain, launch, typed, write, tmp_path):
    packages = tmp_path / "env/lib/python3.99/site-packages"
    for name in ("first", "second"):
        write("def run():\n    return 1\n", name=packages / name / "__init__.py")
    script = plain("""
        import first, second
        first.run()  # @first
        second.run()  # @second
        second.run()  # @third
    """)
    job = launch(
        *("-n", 1, "--terminal", "--debug-package", "first", "--debug-package", "absent", script),
        stdin=typed(
            f"tbreak {script.line('first')} ;; c ;; s ;; status",
            f"tbreak {script.place('second')} ;; c ;; s ;; b second.run",
            "libraries second ;; s",
        ),
        env={"PYTHONPATH": str(packages), "LIBRARY_ROOTS": f"{packages}:{sys.base_prefix}"},
    )
    assert job.wait() == 0
    assert [line.split()[4] for line in stops(job.out.splitlines())[1:]] == [
        *(script.place("first"), "first/__init__.py:2"),
        *(script.place("second"), script.place("third"), "second/__init__.py:2"),
    ]
    assert "rank 0 is stopped in the debugger at __init__.py:2" in job.out
    assert "type `libraries on`, or `libraries second`, first" in job.out
    assert "--debug-package absent has no effect" in job.err
    assert "launch.json" not in job.out + job.err
