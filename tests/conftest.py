import contextlib
import json
import os
import subprocess
import sys
import textwrap

import pytest
from hypothesis import settings

from harness import DEADLINE, GALLERY, Editor, Job, Script, backends, wait_until
from harness.pycharm import PyCharm

examples = int(os.environ.get("FUZZ_EXAMPLES", 100))
settings.register_profile(
    "seeded", max_examples=examples, derandomize=True, deadline=None, database=None
)
settings.load_profile("seeded")

# Without the barrier, a rank that leaves at once fails or hangs a peer that is still connecting.
GLOO = """\
import os, sys, time
import torch
import torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
rank = dist.get_rank()
"""
ON_BACKEND = """\
import os, sys, time
import torch
import torch.distributed as dist
from on_backend import busy, connect, device, join, rank
join()
"""
PLAIN = """\
import os, sys, time
rank = int(os.environ["RANK"])
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def write(tmp_path):
    def write(text, name="train.py", header=""):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(header + textwrap.dedent(text).lstrip("\n"))
        return Script(path)

    return write


@pytest.fixture
def plain(write):
    """A script without torch, which knows its `rank` and can `wait_for` a file."""
    return lambda text, **options: write(text, header=PLAIN, **options)


@pytest.fixture
def gloo(write):
    """A script that has joined a gloo group."""
    return lambda text, **options: write(text, header=GLOO, **options)


@pytest.fixture(params=backends.ALL)
def backend(request, tmp_path):
    """Runs the test once on each backend. Every job that it starts gets that backend."""
    return backends.Backend(request.param, tmp_path)


@pytest.fixture
def distributed(write, backend):
    """A script that has joined a group on the test's backend, and knows its `device`."""
    write((GALLERY / "on_backend.py").read_text(), name="on_backend.py")
    return lambda text, header=ON_BACKEND, **options: write(text, header=header, **options)


@pytest.fixture
def start(tmp_path, cleanup, request):
    """Start any distdebug command. The test fails if it leaves a process behind."""

    backend = request.getfixturevalue("backend") if "backend" in request.fixturenames else None

    def start(*args, env=None, **options):
        env = {**(backend.env if backend else {}), **(env or {})}
        job = Job(args, options.pop("cwd", tmp_path), env, **options)
        job.unwanted = backends.PLACEMENT if backend else None
        cleanup.callback(job.close)
        return job

    return start


@pytest.fixture
def launch(start):
    """Start `distdebug run`. TEST_RANK_PYTHON tries the ranks on another Python or torch."""

    def launch(*args, env=None, **options):
        chosen = os.environ.get("TEST_RANK_PYTHON")
        python = {"DISTDEBUG_PYTHON": chosen} if chosen else {}
        return start("run", *args, env={**python, **(env or {})}, **options)

    return launch


@pytest.fixture
def run(launch):
    def run(*args, code=0, deadline=DEADLINE, **options):
        job = launch(*args, **options)
        assert job.wait(deadline) == code
        return job

    return run


@pytest.fixture
def typed(tmp_path, cleanup):
    """A standard input that holds these commands, for --terminal."""

    def typed(*commands):
        (tmp_path / "commands").write_text("".join(f"{command}\n" for command in commands))
        return cleanup.enter_context((tmp_path / "commands").open())

    return typed


@pytest.fixture
def status(start):
    """Ask `distdebug status --json` until its answer passes a test."""

    def status(test, *job):
        def ask():
            command = start("status", "--json", *job)
            found = json.loads(command.out) if command.wait() == 0 else None
            return found if found and test(found) else None

        return wait_until(ask, "the expected status")

    return status


@pytest.fixture
def connect(cleanup):
    def connect(port):
        editor = Editor.connect(port)
        cleanup.callback(editor.close)
        return editor

    return connect


@pytest.fixture
def start_adapter(start, cleanup):
    """Start a program that speaks DAP on stdio. Returns it, and the editor on its other end."""

    def start_adapter(*args, **options):
        job = start(*args, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)
        editor = Editor(job.process.stdout, job.process.stdin)
        cleanup.callback(editor.close)
        return job, editor

    return start_adapter


@pytest.fixture
def debug(launch, connect):
    """Start a job and attach to it, with breakpoints at the named markers."""

    def debug(script, *points, n=2, ranks="0", options=(), env=None, **settings):
        job = launch("-n", n, "--debug-rank", ranks, "--port", 0, *options, script, env=env)
        return job, connect(job.port).attach(script, *points, **settings)

    return debug


@pytest.fixture
def without_takeover(write):
    """A module that runs distdebug under a debugger which lacks one of the names that it needs."""
    text = """
        from distdebug.frontends import outer_debugger
        type(outer_debugger.find().reader).join = property()  # raises AttributeError
        from distdebug.__main__ import main
        main()
    """
    write(text, name="without_takeover.py")


@pytest.fixture
def pycharm(start, cleanup, without_takeover):
    """Press PyCharm's Debug button. `prepare` gets the IDE before that."""

    def pycharm(
        script, *markers, options=(), follow=True, prepare=bool, module="distdebug", command="run"
    ):
        ide = PyCharm(script, *markers)
        cleanup.callback(ide.close)
        prepare(ide)
        program = ide.debug_button(follow, module)
        env = {"PYCHARM_HOSTED": "1", "USE_LOW_IMPACT_MONITORING": "True"}
        return ide, start(command, *options, script, program=program, env=env)

    return pycharm


@pytest.fixture
def debugpy_launch(start_adapter, tmp_path, without_takeover):
    """Launch distdebug as a module through debugpy's own adapter."""

    def debugpy_launch(script, *points, options=(), follow=True, module="distdebug", **settings):
        job, editor = start_adapter(program=[sys.executable, "-m", "debugpy.adapter"])
        args = ["run", *options, str(script.path)]
        settings.update(module=module, args=args, cwd=str(tmp_path))
        settings.update(console="internalConsole", subProcess=follow)
        return job, editor.attach(
            script, *points, filters=["uncaught"], command="launch", **settings
        )

    return debugpy_launch
