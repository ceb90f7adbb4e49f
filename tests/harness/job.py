"""A running distdebug command, its output, and the check that it leaves nothing behind."""

import contextlib
import os
import re
import select
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import psutil

DEADLINE = int(os.environ.get("TEST_DEADLINE", 90))
EXAMPLES = Path(__file__).parents[2] / "scripts" / "examples"
GALLERY = Path(__file__).parents[1] / "gallery"
EDITOR_TOOLS = Path(__file__).parents[2] / ".venv" / "editors"  # from scripts/setup-editors
FRAMEWORKS = Path(__file__).parents[2] / ".venv" / "frameworks"  # from scripts/setup-frameworks
# Runs a command in a network namespace that has only loopback.
ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]
DISTDEBUG = [sys.executable, "-m", "distdebug"]
OUR_TRACEBACK = re.compile(r'File ".*/distdebug/(\w+/)+\w+\.py"')
OUR_FAULT = re.compile(r"distdebug: (internal error|warning: cannot .* here \(\w+: ).*")
LOST_TRACING = re.compile("breakpoints (may have been missed|cannot hit)")
_GLOO_GREETING = "[Gloo] Rank"


def without_gloos_greetings(text):
    """torch 2.10 prints each in pieces, which mix where ranks share their stdout."""
    if _GLOO_GREETING not in text:
        return text
    kept, unfinished = [], 0
    for line in re.findall(r".*\n?", text):
        unfinished += line.count(_GLOO_GREETING)
        if unfinished:
            unfinished -= 1
        elif "peer ranks" not in line:
            kept.append(line)
    return "".join(kept)


def can_isolate():
    with contextlib.suppress(OSError):
        return subprocess.run([*ISOLATED, "true"], capture_output=True).returncode == 0
    return False


def wait_until(condition, what, deadline=DEADLINE):
    """For what sends no event, such as the end of a process that is not our child."""
    end = time.monotonic() + deadline
    while not (result := condition()):
        assert time.monotonic() < end, f"timed out waiting for {what}"
        time.sleep(0.02)
    return result


class Script:
    """A program whose lines can be named with `# @name` comments."""

    def __init__(self, path):
        self.path = Path(path)

    def __fspath__(self):
        return str(self.path)

    def line(self, name):
        marker = name if " " in name else f"@{name}"
        lines = self.path.read_text().splitlines()
        (number,) = [n for n, text in enumerate(lines, 1) if re.search(rf"# {marker}\b", text)]
        return number

    def place(self, name):
        return f"{self.path.name}:{self.line(name)}"


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class Job:
    talks_nonsense = False
    has_fault_of_ours = False  # set by a test that provokes one
    loses_tracing = False  # set by a test whose script removes the trace function
    unwanted = None  # a pattern for lines of standard error that the test is not about

    def __init__(self, args, cwd, env=None, program=DISTDEBUG, **options):
        self.marker = str(uuid.uuid4())
        self.runtime = Path(cwd) / "runtime"
        self.runtime.mkdir(exist_ok=True)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("DISTDEBUG_")}
        environment = {
            **inherited,
            "CUDA_VISIBLE_DEVICES": "",
            "XDG_RUNTIME_DIR": str(self.runtime),
            "TEST_JOB": self.marker,
            "PYTEST_ADDOPTS": None,  # some jobs run pytest themselves
            "DISTDEBUG_COLD": "1",  # spares would import torch again in every test that stops
            **(env or {}),
        }
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.process = subprocess.Popen(
            [*program, *(os.fspath(a) if isinstance(a, os.PathLike) else str(a) for a in args)],
            cwd=cwd,
            env={k: v for k, v in environment.items() if v is not None},
            start_new_session=True,
            **{**pipes, **options},
        )
        self.raw = {"stdout": b"", "stderr": b""}
        self._known = set()
        self._changed = threading.Condition()
        self._streams = {
            name: getattr(self.process, name) for name in self.raw if name not in options
        }
        for stream in self._streams.values():
            os.set_blocking(stream.fileno(), False)
        self._readers = [
            threading.Thread(target=self._read, args=(name,), daemon=True) for name in self._streams
        ]
        self._open = len(self._readers)
        for reader in self._readers:
            reader.start()

    @property
    def out(self):
        return without_gloos_greetings(self.raw["stdout"].decode(errors="replace"))

    @property
    def err(self):
        text = self.raw["stderr"].decode(errors="replace")
        return self.unwanted.sub("", text) if self.unwanted else text

    @property
    def last_line(self):
        return self.err.splitlines()[-1]

    @property
    def port(self):
        return int(self.expect(r"(?:debugger|attach) on \S+:(\d+)")[1])

    def expect(self, pattern, count=1):
        """Wait for output on either stream, and return the last match."""

        def matches():
            return list(re.finditer(pattern, self.out + self.err))

        with self._changed:
            self._changed.wait_for(lambda: len(matches()) >= count or not self._open, DEADLINE)
            for name in self._streams:  # what came before it on the other stream
                self._take_waiting(name)
        assert len(matches()) >= count, f"no {pattern!r} in the output"
        return matches()[-1]

    def wait(self, deadline=DEADLINE):
        code = self.process.wait(deadline)
        for reader in self._readers:
            reader.join(DEADLINE)
        return code

    def processes(self):
        """All that the job has started, also what has since left its tree or environment."""
        if self.process.poll() is None:
            with contextlib.suppress(psutil.Error):
                self._known.update(psutil.Process(self.process.pid).children(recursive=True))
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.environ().get("TEST_JOB") == self.marker:
                    self._known.add(process)
        return [process for process in self._known if is_alive(process)]

    def rank_process(self, rank):
        def find():
            for process in self.processes():
                with contextlib.suppress(psutil.Error):
                    is_rank = process.environ().get("RANK") == str(rank)
                    if is_rank and "RANK" not in process.parent().environ():
                        return process
            return None

        return wait_until(find, f"rank {rank}")

    def assert_nothing_left(self, deadline=DEADLINE):
        wait_until(lambda: not self.processes(), "the job's processes to end", deadline)

    def close(self):
        print(f"--- stdout\n{self.out[-6000:]}\n--- stderr\n{self.err[-6000:]}")
        try:
            if self.process.poll() is None:
                self.processes()
                self.process.terminate()
                self.wait()
            self.assert_nothing_left(10)
            assert not OUR_TRACEBACK.search(self.err), self.err[-3000:]
            assert self.talks_nonsense or "message is ignored" not in self.err
            assert self.loses_tracing or not LOST_TRACING.search(self.out + self.err)
            assert self.has_fault_of_ours or not OUR_FAULT.search(self.out + self.err)
        finally:
            for process in self.processes():
                process.kill()

    def _take_waiting(self, name):
        """Call it with the lock held. Returns whether the stream is still open."""
        try:
            data = os.read(self._streams[name].fileno(), 1 << 20)
        except BlockingIOError:
            return True
        except ValueError:  # its reader has closed it
            return False
        self.raw[name] += data
        self._changed.notify_all()
        return bool(data)

    def _read(self, name):
        waiting, is_open = select.poll(), True
        waiting.register(self._streams[name], select.POLLIN)
        while is_open:
            waiting.poll()
            with self._changed:
                is_open = self._take_waiting(name)
        with self._changed:
            self._streams[name].close()
            self._open -= 1
            self._changed.notify_all()
