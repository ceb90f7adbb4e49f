"""The files that `init` writes."""

import json
import re
import sys
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distdebug.editors.pycharm import quote

AWKWARD = ["a b", 'say "hi"', "x&y<z>", "", "it's", "two\nlines", "dir name\\", "é"]


@pytest.fixture
def init(start):
    def init(*args, code=0, **options):
        job = start("init", *args, **options)
        assert job.wait() == code
        return job

    return init


def split_as_pycharm_does(text):
    words = re.findall(r'(?:\\"|"(?:\\"|[^"])*"|[^\s"])+', text)
    return [re.sub(r'\\"|"', lambda match: match[0][1:], word) for word in words]


def options_in(path):
    root = ElementTree.parse(path).getroot()
    return {option.get("name"): option.get("value") for option in root.iter("option")}


def test_vscode_files_hold_no_absolute_path(init, write, tmp_path):
    script = write("", name="src/train.py")
    options = [
        "-n",
        4,
        "--post-mortem",
        "--log-dir",
        tmp_path / "logs",
        "--port",
        6000,
        "--standalone",
    ]
    init("vscode", *options, script, "--lr", "1", env={"DISTDEBUG_SHOW_RANKS": "0"})
    launch, attach = json.loads((tmp_path / ".vscode/launch.json").read_text())["configurations"]
    assert (launch["program"], launch["args"]) == ("${workspaceFolder}/src/train.py", ["--lr", "1"])
    assert launch["env"] == {
        "DISTDEBUG_DEBUG_RANK": "all",
        "DISTDEBUG_NPROC": "4",
        "DISTDEBUG_PORT": "6000",
        "DISTDEBUG_POST_MORTEM": "1",
        "DISTDEBUG_LOG_DIR": "./logs",
    }
    assert attach["connect"] == {"host": "127.0.0.1", "port": 6000}
    for path in (tmp_path / ".vscode").iterdir():
        assert str(tmp_path) not in path.read_text()
        assert sys.prefix not in path.read_text()


def test_launch_json_keeps_its_bytes_mode_and_link(init, tmp_path):
    theirs = b'\xef\xbb\xbf// caf\xe9\r\n{\r\n\t"configurations": [\r\n\t\t{"name": "mine"},'
    real = tmp_path / "shared.json"
    real.write_bytes(theirs + b"\r\n\t],\r\n}")
    real.chmod(0o640)
    (tmp_path / ".vscode").mkdir()
    (tmp_path / ".vscode/launch.json").symlink_to(real)
    init("vscode")
    first = real.stat()
    assert real.read_bytes().startswith(theirs)
    assert b'"program": "${file}"' in real.read_bytes()
    assert first.st_mode & 0o777 == 0o640
    assert init("vscode").err.count("is up to date") == 2
    assert real.stat().st_ino == first.st_ino


def test_a_broken_launch_json_is_left_and_the_entries_are_printed(init, write):
    broken = write(
        '{\n"configurations": [\n{"name": "a"} {"name": "b"}]}', name=".vscode/launch.json"
    )
    before = broken.path.read_bytes()
    job = init("vscode", code=2)
    assert "line 3" in job.last_line
    assert [entry["request"] for entry in json.loads(f"[{job.out}]")] == ["launch", "attach"]
    assert broken.path.read_bytes() == before


@pytest.mark.parametrize(
    "arguments",
    [
        *("vscode -n 0", "vscode -n 2 --debug-rank 2", "vscode --record-steps 3"),
        *("pycharm missing.py", "pycharm -m", "emacs", ""),
    ],
)
def test_wrong_use_writes_nothing(init, tmp_path, arguments):
    assert len(init(*arguments.split(), code=2).err.splitlines()) == 1
    assert not list(tmp_path.glob(".*"))


def test_the_shells_variables_are_neither_stored_nor_refused(init, tmp_path):
    init("vscode", "-n", 2, env={"DISTDEBUG_TERMINAL": "1", "DISTDEBUG_DEBUG_RANK": "3"})
    assert "TERMINAL" not in (tmp_path / ".vscode/launch.json").read_text()


def test_pycharm_arguments_survive_and_the_module_comes_from_idea(init, write, tmp_path):
    script = write("", name="my train.py")
    run_file = tmp_path / ".run/distdebug.run.xml"
    init("pycharm", "-n", 4, script, *AWKWARD)
    parameters = options_in(run_file)["PARAMETERS"]
    assert split_as_pycharm_does(parameters) == ["run", "-n", "4", "my train.py", *AWKWARD]
    assert ElementTree.parse(run_file).find(".//module").get("name") == tmp_path.name
    assert (
        options_in(tmp_path / ".run/distdebug-attach.run.xml")["remoteAddress"] == "127.0.0.1:5678"
    )

    write("<module/>", name=".idea/R&D.iml")
    init("pycharm")
    assert ElementTree.parse(run_file).find(".//module").get("name") == "R&D"
    assert options_in(run_file)["PARAMETERS"] == 'run "$FilePath$"'
    assert "XML cannot hold" in init("pycharm", script, "\x07", code=2).err


@given(st.lists(st.text("a \\\"'\t", max_size=5)))
def test_any_argument_survives_pycharms_splitting(words):
    assert split_as_pycharm_does(" ".join(map(quote, words))) == words


@pytest.mark.parametrize(
    ("editor", "name"),
    [("pycharm", ".run/distdebug.run.xml"), ("vscode", ".vscode/distdebug_adapter.py")],
)
def test_a_changed_file_is_overwritten_only_with_force(init, tmp_path, editor, name):
    path = tmp_path / name
    init(editor)
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))  # git's doing, not the user's
    init(editor, "-n", 3)
    changed = path.read_text().replace("distdebug", "mine", 1)
    path.write_text(changed)
    assert "--force" in init(editor, "-n", 4, code=2).err
    assert path.read_text() == changed
    init(editor, "--force", "-n", 4)
    assert path.read_text() != changed


@pytest.mark.parametrize("typed", ["-t.py", "./-t.py", "-- -t.py"])
def test_a_script_whose_name_starts_with_a_dash(init, start, write, tmp_path, typed):
    write("", name="-t.py")
    for editor in ("pycharm", "vscode"):
        init(editor, "-n", 1, *typed.split(), "-t.py")
    launch, _ = json.loads((tmp_path / ".vscode/launch.json").read_text())["configurations"]
    assert (launch["program"], launch["args"]) == ("${workspaceFolder}/-t.py", ["-t.py"])
    parameters = options_in(tmp_path / ".run/distdebug.run.xml")["PARAMETERS"]
    plan = start(*split_as_pycharm_does(parameters), env={"DISTDEBUG_DRY_RUN": "1"})
    assert plan.wait() == 0 and plan.out.endswith("boot.py ./-t.py -t.py\n")


@pytest.mark.parametrize(
    ("typed", "stored"),
    [
        (["--cpu", "--", "bash", "go.sh", "a b"], ["exec", "--cpu", "--", "bash", "go.sh", "a b"]),
        (["--", "./go.sh"], ["exec", "--", "./go.sh"]),
        (["--", "train.py", "x"], ["run", "train.py", "x"]),
        (["--", "train"], ["run", "train"]),
        (["train.py", "--", "bash"], ["run", "train.py", "--", "bash"]),
        (["-m", "--", "bash"], ["run", "-m", "bash"]),
    ],
)
def test_only_a_command_after_two_dashes_is_stored_for_exec(typed, stored, init, write, tmp_path):
    write("#!/bin/sh\ntorchrun train.py", name="go.sh").path.chmod(0o755)
    write("print(1)", name="train")
    write("print(1)")
    init("pycharm", *typed)
    parameters = options_in(tmp_path / ".run/distdebug.run.xml")["PARAMETERS"]
    assert split_as_pycharm_does(parameters) == stored
