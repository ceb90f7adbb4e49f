"""--grace, torchrun's flags and its PET_* variables, as they end up in the job's spec."""

import json
import os
import socket
import subprocess
import sys

import pytest

from distdebug.cli.run import run as run_command
from distdebug.cli.spec import build_spec
from distdebug.model.errors import UsageError

TORCHRUNS_FLAGS = """
import json, torch.distributed.run as run
actions = run.get_args_parser()._actions
print(json.dumps([flag for action in actions for flag in action.option_strings]))
"""


@pytest.fixture
def spec_of(monkeypatch, tmp_path, write):
    write("")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for name in [name for name in os.environ if name.startswith(("PET_", "DISTDEBUG_"))]:
        monkeypatch.delenv(name)

    def spec_of(line, target="train.py"):
        """`line` is variables and flags, as a shell takes them."""
        words = line.split()
        while words and "=" in words[0] and not words[0].startswith("-"):
            monkeypatch.setenv(*words.pop(0).split("=", 1))
        values = run_command.make_context("run", [*words, target]).params
        return build_spec(values["command"], values)

    return spec_of


@pytest.mark.parametrize(
    ("line", "field", "value"),
    [
        ("", "grace", 10),
        ("--grace 0", "grace", 0),
        ("--shutdown-timeout 30", "grace", 30),
        ("--shutdown_timeout=30", "grace", 30),
        ("DISTDEBUG_GRACE=2.5", "grace", 2.5),
        ("TORCH_ELASTIC_SHUTDOWN_TIMEOUT=5", "grace", 5),
        ("TORCH_ELASTIC_SHUTDOWN_TIMEOUT=5 PET_SHUTDOWN_TIMEOUT=4", "grace", 4),
        ("PET_SHUTDOWN_TIMEOUT=4 DISTDEBUG_GRACE=3", "grace", 3),
        ("DISTDEBUG_GRACE=3 --shutdown-timeout 2", "grace", 2),
        ("PET_NPROC_PER_NODE=3", "world_size", 3),
        ("PET_NPROC_PER_NODE=", "world_size", 2),
        ("PET_NPROC_PER_NODE=3 DISTDEBUG_NPROC=4", "world_size", 4),
        ("PET_NPROC_PER_NODE=3 -n auto", "world_size", 2),
        ("PET_NPROC_PER_NODE=xpu --nproc 5", "world_size", 5),
        ("PET_NNODES=1 PET_NODE_RANK=0 PET_MASTER_ADDR=localhost PET_TEE=3", "world_size", 2),
        ("PET_NNODES=4 PET_NO_PYTHON=0 --nnodes 1", "world_size", 2),
        ("PET_ROLE=trainer", "role", "trainer"),
        ("PET_ROLE=trainer DISTDEBUG_ROLE=mine", "role", "mine"),
        ("PET_RDZV_ID=7", "rdzv_id", "7"),
        ("PET_LOG_DIR=new/logs", "log_dir", "new/logs"),
        ("PET_LOCAL_RANKS_FILTER=1", "show_ranks", {1}),
        ("PET_LOCAL_RANKS_FILTER=9 --show-ranks 0", "show_ranks", {0}),
        ("PET_MASTER_PORT=x --rdzv-endpoint localhost:123", "master_port", 123),
        ("PET_RDZV_ENDPOINT=localhost:x --master-port 123", "master_port", 123),
        ("PET_MASTER_PORT=x --standalone", "master_port", None),
        ("PET_RDZV_ID=7 PET_STANDALONE=1", "rdzv_id", None),
    ],
)
def test_flags_come_first_then_our_variables_then_torchruns(spec_of, capfd, line, field, value):
    assert getattr(spec_of(line), field) == value
    assert capfd.readouterr().err == ""


def test_torchruns_variable_can_make_the_target_a_module(spec_of):
    assert spec_of("PET_MODULE=1", target="json.tool").is_module


@pytest.mark.parametrize(
    "setting",
    [
        "PET_NNODES=4",
        "PET_NODE_RANK=1",
        "PET_MAX_RESTARTS=3",
        "PET_RDZV_BACKEND=etcd",
        "PET_VIRTUAL_LOCAL_RANK=1",
        "PET_NPROC_PER_NODE=gpu",
        "PET_NPROC_PER_NODE=999",
        "PET_MASTER_PORT=http",
        "PET_RDZV_ENDPOINT=localhost:70000",
        "PET_LOCAL_RANKS_FILTER=7",
        "PET_SHUTDOWN_TIMEOUT=-1",
        "PET_LOG_DIR=train.py/logs",
        "PET_MODULE=1",
    ],
)
def test_a_variable_that_cannot_be_honoured_only_warns(spec_of, capfd, setting):
    without = vars(spec_of(""))
    assert {**vars(spec_of(setting)), "run_id": without["run_id"]} == without
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith(f"distdebug: warning: {setting} is ignored: ")


@pytest.mark.parametrize("setting", ["PET_MASTER_PORT=", "PET_RDZV_ENDPOINT=localhost:"])
def test_torchruns_port_is_taken_only_if_it_is_free(spec_of, capfd, setting):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert spec_of(f"{setting}{port}").master_port is None
    assert "is ignored: cannot use port" in capfd.readouterr().err
    assert spec_of(f"{setting}{port}").master_port == port


@pytest.mark.parametrize("line", ["--grace -1", "--grace nan", "--grace inf", "DISTDEBUG_GRACE=5s"])
def test_a_bad_grace_is_refused(spec_of, line):
    with pytest.raises(UsageError, match=r"--grace .* give a number of seconds, 0 or more"):
        spec_of(line)


@pytest.mark.full
def test_every_flag_of_the_installed_torchrun_is_known():
    python = os.environ.get("TEST_RANK_PYTHON", sys.executable)
    theirs = json.loads(subprocess.check_output([python, "-c", TORCHRUNS_FLAGS]))
    ours = {flag for option in run_command.params for flag in option.opts}
    assert set(theirs) - ours == {"-h", "--help"}
