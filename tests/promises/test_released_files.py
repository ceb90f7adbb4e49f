"""The editor files that a release has written still work, and `init` loses nothing in them."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

STORED = Path(__file__).parent / "released" / "editor_files"
# The files were written with these, into a launch.json that had comments and an entry already.
OPTIONS = ["-n", 3, "--show-ranks", 2, "--log-dir", "logs", "--keep-timeouts"]
COMMAND = ["train.py", "--name", "a b"]
STAMPED = [
    ("vscode", ".vscode/distdebug_adapter.py"),
    ("pycharm", ".run/distdebug.run.xml"),
    ("pycharm", ".run/distdebug-attach.run.xml"),
]
SAID = "['--name', 'a b'] 3 None\n"


@pytest.fixture(autouse=True)
def script(plain, tmp_path):
    for name in ("vscode", "run"):
        shutil.copytree(STORED / f"dot_{name}", tmp_path / f".{name}")
    return plain("""
        monitoring = os.environ.get("TORCH_NCCL_ENABLE_MONITORING")  # unset by --keep-timeouts
        print(sys.argv[1:], os.environ["WORLD_SIZE"], monitoring)  # @say
    """)


def entries(folder):
    text = re.sub(r"//.*", "", (folder / ".vscode/launch.json").read_text())
    listed = json.loads(text.replace("${workspaceFolder}", str(folder)))["configurations"]
    assert len({entry["name"] for entry in listed}) == len(listed)
    return {entry["name"]: entry for entry in listed}


def settings(path):
    return {each.get("name"): each.get("value") for each in ElementTree.parse(path).iter("option")}


def test_the_launch_entry_debugs_a_job_through_the_stored_adapter(start_adapter, script, tmp_path):
    entry = entries(tmp_path)["distdebug: launch"]
    job, editor = start_adapter(entry["debugAdapterPath"], program=[sys.executable])
    editor.attach(script, "say", command=entry["request"], **entry).stops(range(3))
    editor.resume()
    assert editor.event("exited")["exitCode"] == 0
    editor.request("disconnect")
    assert job.wait() == 0
    printed = [body["output"] for body in editor.events("output") if body["category"] == "stdout"]
    assert printed == [f"[rank 2] {SAID}"]
    assert (tmp_path / "logs/rank0.log").read_text() == SAID


@pytest.mark.full
def test_the_attach_entry_debugs_a_job(launch, connect, script, tmp_path):
    """Tests run side by side, so the job takes any port, and not the entry's."""
    entry = entries(tmp_path)["distdebug: attach"]
    job = launch("-n", 1, "--debug-rank", 0, "--port", 0, script)
    job.expect(f"debugger on {entry['connect']['host']}:")
    editor = connect(job.port).attach(script, "say", command=entry["request"], **entry)
    editor.stop(0)
    editor.resume()
    assert job.wait() == 0


def test_the_stored_addresses_are_still_the_default(start, tmp_path):
    fresh = tmp_path / "fresh"
    fresh.mkdir()
    assert [start("init", name, cwd=fresh).wait() for name in ("vscode", "pycharm")] == [0, 0]
    old, new = (
        (
            entries(folder)["distdebug: attach"]["connect"],
            settings(folder / ".run/distdebug-attach.run.xml")["remoteAddress"],
        )
        for folder in (tmp_path, fresh)
    )
    assert old == new


def test_pycharms_configuration_runs_a_job(start, tmp_path):
    stored = settings(tmp_path / ".run/distdebug.run.xml")
    program = [sys.executable, "-m", stored["SCRIPT_NAME"]]
    job = start(*shlex.split(stored["PARAMETERS"]), program=program)
    assert job.wait() == 0
    assert job.out == f"[rank 2] {SAID}"
    assert (tmp_path / "logs/rank0.log").read_text() == SAID


def test_init_updates_the_launch_entry_and_keeps_what_is_the_users(start, tmp_path):
    path = tmp_path / ".vscode/launch.json"
    edited = path.read_text().replace(
        '"env": {', '"justMyCode": false, "env": {"MINE": "1", // why'
    )
    path.write_text(edited)
    before = entries(tmp_path)
    assert start("init", "vscode", *OPTIONS, "-n", 4, *COMMAND).wait() == 0
    before["distdebug: launch"]["env"]["DISTDEBUG_NPROC"] = "4"
    after = entries(tmp_path)
    for name, entry in before.items():
        assert {key: after[name].get(key) for key in entry} == entry
    assert re.findall("//.*", path.read_text()) == re.findall("//.*", edited)


def test_init_takes_pycharms_files_for_its_own(start, tmp_path):
    assert start("init", "pycharm", "--port", 6000, *COMMAND).wait() == 0
    assert "--port 6000" in settings(tmp_path / ".run/distdebug.run.xml")["PARAMETERS"]
    assert settings(tmp_path / ".run/distdebug-attach.run.xml")["remoteAddress"].endswith(":6000")


@pytest.mark.parametrize(("editor", "name"), STAMPED)
def test_init_leaves_a_stored_file_that_was_edited(start, tmp_path, editor, name):
    path = tmp_path / name
    edited = path.read_bytes().replace(b"distdebug", b"mine", 1)
    path.write_bytes(edited)
    job = start("init", editor)
    assert job.wait() == 2 and name in job.last_line
    assert path.read_bytes() == edited
