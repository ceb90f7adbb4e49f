"""The package as a user gets it, and the commands that the README shows."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

import pytest

from harness import EXAMPLES, Script
from harness.job import DISTDEBUG

ROOT = EXAMPLES.parents[1]
EXAMPLE = Script(EXAMPLES / "tensor_parallel.py")
NOBODY = 65534
# Debian's, since a Python that root has built in its home is out of another user's reach.
SYSTEM_PYTHON = "/usr/bin/python3"


def call(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


def debug_the_example(job):
    with job.process.stdin:
        job.process.stdin.write(f"b {EXAMPLE.line('break here')}\nc\nn\np output\n".encode())
    assert job.wait() == 0
    assert re.search(r"^ranks 0-\d: float32\[2, 8\]", job.out, re.MULTILINE)
    assert "warning" not in job.err


@pytest.fixture
def place(cleanup):
    """Outside the checkout, and open to any user."""
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="mes données ")))
    folder.chmod(0o777)
    return folder


@pytest.fixture
def repository(tmp_path):
    """The working tree, so that what is not yet committed is tested too."""
    copy = tmp_path / "source"
    listed = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
        call("git", *command, cwd=copy)
    return copy


def _suits(python):
    return os.path.exists(python) and call(python, "-V").split(".")[1] == str(sys.version_info[1])


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
def test_an_install_works_for_another_user(source, repository, place, start):
    pip, target = [sys.executable, "-m", "pip"], f"git+{repository.as_uri()}"
    if source == "wheel":
        call(*pip, "wheel", "--no-deps", "--wheel-dir", place, repository)
        (target,) = place.glob("*.whl")
        assert "distdebug/py.typed" in zipfile.ZipFile(target).namelist()
    is_root, environment = os.geteuid() == 0, place / "env"
    if is_root and not _suits(SYSTEM_PYTHON):
        pytest.skip("needs a Python of this version that another user can run")
    call(SYSTEM_PYTHON if is_root else sys.executable, "-m", "venv", "--without-pip", environment)
    # torch alone is borrowed, with what it needs: it is large, and the user has it already.
    ours, (theirs,) = Path(sysconfig.get_path("purelib")), environment.glob("lib/*/site-packages")
    names = "torch functorch typing_extensions filelock sympy mpmath networkx jinja2 markupsafe"
    for name in [*names.split(), "fsspec", "setuptools", "numpy"]:
        for found in ours.glob(f"{name}*"):
            (theirs / found.name).symlink_to(found)
    call(*pip, "--python", environment / "bin/python", "install", target)
    assert (environment / "share/bash-completion/completions/distdebug").is_file()

    shutil.copy(EXAMPLE, place / "entraîne.py")
    user = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if is_root else {}
    (place / "runtime").mkdir()
    (place / "runtime").chmod(0o777)
    settings = {"program": [environment / "bin/distdebug"], "cwd": place, **user}
    settings["env"] = {"HOME": str(place), "PYTHONPATH": None}
    version = start("--version", **settings)
    assert version.wait() == 0 and re.fullmatch(r"distdebug, version [\d.]+\n", version.out)
    debug_the_example(
        start("run", "-n", 2, "--terminal", "entraîne.py", stdin=subprocess.PIPE, **settings)
    )


def readme_commands():
    text = (ROOT / "README.md").read_text()
    lines = re.findall(r"^distdebug .*", text, re.MULTILINE)
    return [shlex.split(line, comments=True)[1:] for line in lines if " -" in line or "#" in line]


@pytest.mark.full
@pytest.mark.parametrize("words", readme_commands(), ids=" ".join)
def test_the_readmes_commands(words, start, connect, tmp_path):
    script = Script(shutil.copy(EXAMPLE, tmp_path / "train.py"))
    job = start(*words, stdin=subprocess.PIPE, env={"DISTDEBUG_PORT": "0"})
    if "--terminal" in words:
        debug_the_example(job)
    elif "--debug-rank" in words:
        editor = connect(job.port).attach(script, "break here")
        editor.stops(range(4))
        editor.request("disconnect")
    assert job.wait() == 0
    assert (tmp_path / ".vscode/launch.json").exists() == (words[0] == "init")


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("ru", "plain,run"), ("run --term", "plain,--terminal"), ("run -n 2 tr", "file,tr")],
)
def test_the_shell_completes_commands_options_and_scripts(start, typed, offered):
    words = {"COMP_WORDS": f"distdebug {typed}", "COMP_CWORD": str(len(typed.split()))}
    job = start(program=DISTDEBUG, env={"_DISTDEBUG_COMPLETE": "bash_complete", **words})
    assert job.wait() == 0
    assert job.out == f"{offered}\n"
