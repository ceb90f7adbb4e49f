"""A program that was written against a release keeps working.

Every expectation here is what release 0.1.0 did. Add to them, and never change one.
"""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import Editor
from harness.versions import NEEDS_RECORDER

KINDS = {"<str>": str, "<int>": int, "<float>": (float, int), "<bool>": bool, "<list>": list}
# distdebug sets these only where the shell has not.
UNSET = dict.fromkeys(("OMP_NUM_THREADS", "PYTHONBREAKPOINT", "TORCH_NCCL_ASYNC_ERROR_HANDLING"))
DEADLOCK = """\
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
x = torch.ones(2, 3)
if dist.get_rank() == 1:
    dist.broadcast(x, 0)
dist.all_reduce(x)
"""


def released(name):
    return json.loads((Path(__file__).parent / "released" / f"{name}.json").read_text())


def assert_keeps(old, new, path="$"):
    """JSON may gain keys. It may lose none, and what it had keeps its type and meaning."""
    if isinstance(old, dict) and "<each>" in old:
        assert isinstance(new, list) and new, path
        assert_keeps([old["<each>"]] * len(new), new, path)
    elif isinstance(old, dict):
        assert isinstance(new, dict) and not old.keys() - new.keys(), path
        for key in old:
            assert_keeps(old[key], new[key], f"{path}.{key}")
    elif isinstance(old, list):
        assert isinstance(new, list) and len(new) == len(old), path
        for index, pair in enumerate(zip(old, new, strict=True)):
            assert_keeps(*pair, f"{path}[{index}]")
    elif old in KINDS:
        assert isinstance(new, KINDS[old]) and isinstance(new, bool) == (old == "<bool>"), path
    else:
        assert (type(new), new) == (type(old), old), path


def variable(name):
    return "DISTDEBUG_" + name.upper().replace("-", "_")


@pytest.fixture(params=["flags", "variables"])
def given(request, start):
    """Starts a command with options given in either way. A switch's value is True."""

    def given(command, options, *rest, env=None, **settings):
        env, flags = dict(env or {}), []
        for name, value in options.items():
            if request.param == "variables":
                env[variable(name)] = "1" if value is True else str(value)
            else:
                flag = "-n" if name == "nproc" else f"--{name}"
                flags += [flag] if value is True else [flag, value]
        return start(command, *flags, *rest, env=env, **settings)

    return given


@pytest.mark.parametrize(("command", "flags"), released("flags").items(), ids=released("flags"))
def test_every_command_still_knows_its_flags(start, command, flags):
    """The whole line is parsed before -h is acted on, so an unknown flag is still refused."""
    words = flags["switches"].split()
    for flag in flags["with_values"].split():
        words += [f"{flag}=1"] if flag.startswith("--") else [flag, "1"]
    job = start(*command.split(), *words, "-h")
    assert job.wait() == 0
    assert job.out.startswith(f"Usage: distdebug {command} ")


def test_the_version_is_the_last_word(start):
    job = start("--version")
    assert job.wait() == 0 and job.out.split()[-1][0].isdigit()


def test_the_plan_keeps_its_json(start, write):
    write("")
    job = start("run", "--dry-run", "--json", "-n", 2, "train.py", "--lr", 1, env=UNSET)
    assert job.wait() == 0
    plan = json.loads(job.out)
    assert_keeps(released("dry_run"), plan)
    for rank in plan["ranks"]:
        assert (rank["argv"][0], rank["argv"][-3:]) == (sys.executable, ["train.py", "--lr", "1"])


@pytest.mark.parametrize(
    ("options", "env", "gpu"),
    [
        (
            {"gpus": "7,5", "share-gpus": True, "role": "r", "rdzv-id": "id"},
            {"CUDA_VISIBLE_DEVICES": "7,5", "ROLE_NAME": "r", "TORCHELASTIC_RUN_ID": "id"},
            "7",
        ),
        (
            {"cpu": True, "share-ray": True},
            {"CUDA_VISIBLE_DEVICES": "", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"},
            None,
        ),
        (
            {"keep-timeouts": True, "keep-network": True},
            {"TORCH_NCCL_ENABLE_MONITORING": None, "GLOO_SOCKET_IFNAME": None},
            "7",
        ),
    ],
    ids=["placement", "cpu", "keeping"],
)
def test_options_still_change_the_plan(given, write, tmp_path, options, env, gpu):
    python = tmp_path / "python"
    python.symlink_to(sys.executable)
    common = {"nproc": 3, "dry-run": True, "json": True, "pass-local-rank": True, "python": python}
    job = given("run", {**common, **options}, write(""), env={"CUDA_VISIBLE_DEVICES": "5,6,7"})
    assert job.wait() == 0
    *_, last = json.loads(job.out)["ranks"]
    assert (last["rank"], last["gpu"]) == (2, gpu)
    assert (last["argv"][0], last["argv"][-1]) == (str(python), "--local-rank=2")
    assert {name: last["env"].get(name) for name in env} == env


# What these do is tested with their features. A refusal shows that the variable is still read.
SWITCHES = """terminal no-wait post-mortem exit-on-hang check-collectives keep-compile watch cold
fork keep-children"""


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    [*SWITCHES.split(), "port", "hang-after", "debug-rank", "local-ranks-filter", "master-port"],
)
def test_a_variable_with_a_bad_value_is_still_wrong_use(run, write, name):
    job = run("--dry-run", write(""), env={variable(name): "perhaps"}, code=2)
    assert f"--{name}" in job.last_line


def test_the_rendezvous_endpoint_is_still_read(given, write):
    job = given("run", {"rdzv-endpoint": "localhost:perhaps", "dry-run": True}, write(""))
    assert job.wait() == 2 and "--rdzv-endpoint" in job.last_line


@pytest.mark.full
def test_options_still_steer_debugging_and_output(given, plain, cleanup, tmp_path):
    script = plain("print('said')  # @say")
    options = {"debug-rank": 1, "debug-host": "127.0.0.2", "port": 0, "show-ranks": 0}
    job = given("run", {**options, "log-dir": "logs"}, script)
    editor = Editor.connect(job.port, "127.0.0.2")
    cleanup.callback(editor.close)
    editor.attach(script, "say").stop(1)
    editor.resume(1)
    assert job.wait() == 0
    assert len(editor.events("stopped")) == 1
    assert job.out == "[rank 0] said\n"
    assert (tmp_path / "logs/rank1.log").read_text() == "said\n"


@pytest.mark.full
def test_serve_and_join_still_meet(given, plain):
    script = plain("import distdebug\nprint('size', distdebug.get_world_size())")
    serve = given("serve", {"world-size": 1, "job-file": "job", "address": "127.0.0.2"})
    serve.expect("to join on 127.0.0.2:")
    place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    rank = given("join", {"job-file": "job"}, script, env=place)
    assert (rank.wait(), serve.wait(), rank.out) == (0, 0, "size 1\n")


@pytest.mark.full
@NEEDS_RECORDER
def test_status_keeps_its_json(launch, write, status):
    job = launch("-n", 2, write(DEADLOCK))
    job.expect("deadlock: ")
    found = status(lambda found: found["verdict"]["kind"] == "deadlock", job.process.pid)
    assert_keeps(released("status"), found)
    assert found["pid"] == job.process.pid
    assert status(bool, found["run_id"])["pid"] == job.process.pid


@pytest.mark.parametrize(
    ("ending", "code"),
    [("pass", 0), ("raise ValueError", 1), ("sys.exit(7)", 7), ("os.kill(os.getpid(), 9)", 137)],
)
def test_the_exit_code_is_the_first_failures(launch, plain, ending, code):
    assert launch("-n", 1, plain(ending)).wait() == code


@pytest.mark.full
@pytest.mark.parametrize(("name", "code"), [("SIGINT", 130), ("SIGTERM", 143), ("SIGHUP", 129)])
def test_the_exit_code_after_a_signal(launch, plain, name, code):
    job = launch("-n", 1, plain("print('up')\nwait_for('never')"))
    job.expect("up")
    job.process.send_signal(getattr(signal, name))
    assert job.wait() == code


def test_the_exit_code_when_the_reader_has_gone(launch, plain):
    job = launch("-n", 1, plain("while True: print('more')"), stdout=subprocess.PIPE)
    job.process.stdout.close()
    assert job.wait() == 141


@pytest.mark.full
def test_the_exit_code_of_a_hang(launch, write):
    script = write("""
        import torch.distributed as dist
        dist.init_process_group("gloo", "file://" + __file__ + ".store", rank=0, world_size=1)
        dist.distributed_c10d._get_default_store().get("never set")
    """)
    assert launch("-n", 1, "--exit-on-hang", "--hang-after", 1, script).wait() == 124


@pytest.mark.parametrize(
    "line", ["nonsense", "run missing.py", "status", "attach", "doctor --python missing"]
)
def test_the_exit_code_of_wrong_use(start, line):
    assert start(*line.split()).wait() == 2


@pytest.fixture
def play(launch, plain):
    def play(*commands):
        script = plain("""
            def double(x):
                return 2 * x
            total = double(rank)
            print("total", total)
        """)
        job = launch("-n", 2, "--terminal", "--port", 0, script, stdin=subprocess.PIPE)
        job.process.stdin.write("\n".join([*commands, ""]).encode())
        job.process.stdin.close()
        return job

    return play


def test_every_name_at_the_prompt_is_still_the_same_command(play):
    names = {name: usual for usual, names in released("prompt").items() for name in names}
    job = play(*(line for name in names for line in ("p 'next answer'", f"h {name}")), "q")
    assert job.wait() == 143
    helps = dict(zip(names, job.out.split("ranks 0-1: 'next answer'\n")[1:], strict=True))
    assert not [name for name in names if "there is no command" in helps[name]]
    assert {name: helps[usual] for name, usual in names.items()} == helps
    assert len(set(helps.values())) == len(released("prompt"))


@pytest.mark.full
def test_a_script_for_the_prompt_still_runs(play):
    job = play("break double", "continue", "p x + 10", "return", "next", "total += 5", "detach")
    assert job.wait() == 0
    assert "rank 0: 10\nrank 1: 11\n" in job.out
    assert "[rank 0] total 5\n" in job.out and "[rank 1] total 7\n" in job.out


def test_the_python_functions_keep_their_signatures_and_need_no_torch(start, write):
    script = write("""
        import inspect, json, sys
        sys.modules["torch"] = None
        import distdebug
        def parameters(function):
            return [
                [p.name, p.kind.name, *([] if p.default is p.empty else [p.default])]
                for p in inspect.signature(function).parameters.values()
                if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
            ]
        distdebug.breakpoint(ranks=[0])
        print(json.dumps([
            {name: parameters(getattr(distdebug, name)) for name in distdebug.__all__},
            [distdebug.get_rank(), distdebug.get_local_rank(), distdebug.get_world_size()],
        ]))
    """)
    place = {"RANK": "5", "LOCAL_RANK": "1", "WORLD_SIZE": "8"}
    job = start(script, program=[sys.executable], env=place)
    assert job.wait() == 0
    functions, numbers = json.loads(job.out)
    assert numbers == [5, 1, 8]
    for name, old in released("functions").items():
        kept, added = functions[name][: len(old)], functions[name][len(old) :]
        assert kept == old, name
        assert all(len(parameter) == 3 for parameter in added), f"{name} needs a new argument"
