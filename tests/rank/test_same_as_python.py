"""Differential tests without torch: a script prints, logs and exits as it does under python."""

import re
import sys

import pytest

FROZEN = """
import dataclasses
@dataclasses.dataclass(frozen=True)
class BadBatch(Exception):
    step: int
"""
LOGGED = """
import atexit
atexit.register(lambda: print(open("log").read()))
"""
FAILING = {
    "frozen": FROZEN + "raise BadBatch(3)",
    "frozen, in an import": "import frozen_library",
    "false": """
class Errors(Exception):
    __len__ = lambda self: 0
try:
    raise Errors("first")
except Errors as error:
    raise KeyError("second") from error
""",
    "no text": """
class Odd(Exception):
    __hash__ = None
    def __str__(self): raise ValueError
raise Odd
""",
    "suggestion": "weight = 1\nprint(wieght)",
    "closed descriptors": """
import os
os.closerange(3, 1024)
files = [open(f"file-{n}", "w") for n in range(20)]
raise ValueError(files[0].fileno())
""",
    "hook exits": "sys.excepthook = lambda *_: sys.exit(7)\n1 / 0",
    "hook exits at once": "import os\nsys.excepthook = lambda *_: os._exit(7)\n1 / 0",
    "hook fails": "sys.excepthook = lambda *_: print(sys.exc_info()) or [][0]\n1 / 0",
    "exit handler exits": "import atexit, os\natexit.register(os._exit, 5)\n1 / 0",
    "sys.stderr in a file": LOGGED + "sys.stderr = open('log', 'w', buffering=1)\n1 / 0",
    "descriptor in a file": LOGGED
    + "import os\nos.dup2((log := open('log', 'w')).fileno(), 2)\n1 / 0",
}
SIGNALS = """
import os, signal
for number in (signal.SIGUSR1, signal.SIGHUP, signal.SIGTERM):
    signal.pthread_sigmask(signal.SIG_BLOCK, {number})
    os.kill(os.getpid(), number)
    print(signal.sigwait({number}))
for thread in os.listdir("/proc/self/task"):
    (mask,) = [line for line in open(f"/proc/self/task/{thread}/status") if "SigBlk" in line]
    assert int(mask.split()[1], 16) >> signal.SIGUSR1 - 1 & 1, "a thread could take the signal"
"""
# Modules that distdebug or debugpy imports for itself.
STANDARD = ["code", "queue", "json", "socket", "platform", "inspect", "xml", "token", "types"]


@pytest.fixture
def python(start):
    def python(*args, **options):
        job = start(*args, program=[sys.executable], **options)
        return job, job.wait()

    return python


def ranks_own(text):
    """The lines that rank 0 has written, without its prefix."""
    lines = re.findall(r"^\[rank 0\](?: |$)(.*)", text, re.MULTILINE)
    return "".join(f"{line}\n" for line in lines if not line.startswith("distdebug: "))


@pytest.mark.full
@pytest.mark.parametrize("name", FAILING)
def test_a_failure_is_as_under_python(write, python, run, at_prompt, name):
    if sys.version_info < (3, 11) and name in ("frozen", "false", "no text"):
        pytest.skip("Python 3.10's traceback module words these differently from its interpreter")
    write(FROZEN + "raise BadBatch(3)", name="site-packages/frozen_library.py")
    script, env = write("import sys\n" + FAILING[name]), {"PYTHONPATH": "site-packages"}
    expected, code = python(script, env=env)
    jobs = [run("-n", 1, script, code=code, env=env)]
    if name not in ("closed descriptors", "no text"):  # debugpy prints errors of its own then
        jobs.append(at_prompt(["b 1", "c", "c"], "-n", 1, script, code=code, env=env))
    for job in jobs:
        assert ranks_own(job.out) == expected.out
        # The launcher prints the first failure's traceback even if the script has not.
        assert expected.err in ranks_own(job.err)
        if expected.err and not name.startswith("hook"):
            assert ranks_own(job.err) == expected.err


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_our_threads_take_no_signal(write, python, run, at_prompt):
    script = write(SIGNALS)
    expected, code = python(script)
    assert code == 0
    assert ranks_own(run("-n", 1, script).out) == expected.out
    assert ranks_own(at_prompt(["p 1", "c"], "-n", 1, script).out) == expected.out


@pytest.fixture
def shadowing(write):
    """A script whose packages have the names of standard modules."""

    def shadowing(then=""):
        for name in STANDARD:
            write("NAME = __name__", name=f"project/{name}/__init__.py")
        lines = [f"import {name}; print(getattr({name}, 'NAME', 'standard'))" for name in STANDARD]
        return write("\n".join([*lines, then]), name="project/train.py")

    return shadowing


@pytest.mark.full
def test_the_users_packages_win_over_standard_modules(shadowing, python, run, at_prompt):
    script = shadowing()
    expected, _ = python(script)
    assert expected.out.startswith("code\nqueue\njson\n")
    assert ranks_own(run("-n", 1, script).out) == expected.out
    assert ranks_own(at_prompt(["n", "n", "c"], "-n", 1, script).out) == expected.out


@pytest.mark.full
def test_standard_names_on_pythonpath_break_neither_the_launcher_nor_a_rank(write, at_prompt):
    names = ["queue", "select", "signal", "resource", "json"]
    for name in names:
        write("NAME = __name__", name=f"library/{name}.py")
    script = write("\n".join(f"import {name}; print({name}.NAME)" for name in names))
    job = at_prompt(["n", "c"], "-n", 1, script, env={"PYTHONPATH": "library"})
    assert ranks_own(job.out).split() == names


@pytest.mark.full
def test_a_debugger_that_starts_late_gets_the_standard_modules(shadowing, launch, connect):
    script = shadowing("breakpoint()  # @stop\nimport code, queue; print(code.NAME, queue.NAME)")
    job = launch("-n", 1, "--port", 0, script)
    editor = connect(job.port).attach(script)
    editor.stop(0)
    assert editor.line(0) == script.line("stop")
    editor.resume()
    assert job.wait() == 0 and job.out.endswith("[rank 0] code queue\n")


@pytest.mark.full
def test_a_folder_added_later_wins_only_where_python_would_let_it(write, python, at_prompt):
    for package in ("code", "token"):
        write("", name=f"src/{package}/__init__.py")
        write("WIDTH = 4", name=f"src/{package}/model.py")
    write("raise SystemExit('the script has the standard json already')", name="src/json.py")
    script = write("""
        import json, sys
        sys.path.insert(0, "src")
        from code import model
        from token.model import WIDTH
        import json.scanner, json.decoder
        print(json.dumps(WIDTH + model.WIDTH))
    """)
    assert ranks_own(at_prompt(["c"], "-n", 1, script).out) == python(script)[0].out == "8\n"
