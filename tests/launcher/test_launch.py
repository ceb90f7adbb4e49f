"""Ranks start as under torchrun, and scripts run as under python."""

import json
import os
import socket
import subprocess
import sys
import zipfile

import pytest

PRINT_ENVIRONMENT = "import json; print(json.dumps(dict(os.environ)))"
LOOK_AROUND = """
import json, sys
main = sys.modules["__main__"]
print(json.dumps([
    sys.argv, sys.orig_argv[1:], sys.path[0], __name__, __file__, __package__,
    vars(main) is globals(), __spec__ and __spec__.name, type(__loader__).__name__,
    "torch" in sys.modules, sorted(name for name in globals() if not name.startswith("__")),
]))
"""


def printed(job):
    """Each rank's one line of JSON, in order."""
    return [json.loads(line.partition("] ")[2]) for line in sorted(job.out.splitlines())]


def test_ranks_get_torchruns_environment_and_nothing_stale(plain, run):
    stale = {
        "RANK": "7",
        "MASTER_ADDR": "elsewhere.invalid",
        "MASTER_PORT": "1",
        "NODE_RANK": "1",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "3",
        "OMP_NUM_THREADS": None,
    }
    environments = printed(run("-n", 3, plain(PRINT_ENVIRONMENT), env=stale))
    for rank, env in enumerate(environments):
        expected = {
            **dict.fromkeys(["RANK", "LOCAL_RANK", "ROLE_RANK"], str(rank)),
            **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"], "3"),
            **dict.fromkeys(
                ["GROUP_RANK", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"], "0"
            ),
            **dict.fromkeys(
                ["GROUP_WORLD_SIZE", "OMP_NUM_THREADS", "TORCH_NCCL_ASYNC_ERROR_HANDLING"], "1"
            ),
            "ROLE_NAME": "default",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": environments[0]["MASTER_PORT"],
            "TORCHELASTIC_RUN_ID": environments[0]["TORCHELASTIC_RUN_ID"],
        }
        assert expected.items() <= env.items()
        assert int(env["MASTER_PORT"]) > 1023
        assert {"TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_SIGNALS_TO_HANDLE"} <= env.keys()
        assert not {"NODE_RANK", "TORCHELASTIC_USE_AGENT_STORE"} & env.keys()
    assert len(environments) == 3


def test_the_store_port_is_held_before_rank_0_uses_it(plain, launch, run):
    script = plain("""print("port", os.environ["MASTER_PORT"]); wait_for("never")""")
    port = int(launch("-n", 1, script).expect(r"port (\d+)")[1])
    with socket.socket() as rival, pytest.raises(OSError, match="in use"):
        rival.bind(("127.0.0.1", port))
    assert f"cannot use port {port}" in run("--master-port", port, script, code=2).err


@pytest.mark.parametrize(
    "target",
    [["sub/tool.py"], ["link.py"], ["-m", "sub.tool"], ["-m", "sub"], ["sub"], ["app.zip"]],
)
def test_a_program_sees_what_it_would_under_python(write, run, tmp_path, target):
    write(LOOK_AROUND, name="sub/tool.py")
    write(LOOK_AROUND, name="sub/__main__.py")
    (tmp_path / "link.py").symlink_to("sub/tool.py")
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        archive.writestr("__main__.py", LOOK_AROUND)
    command = [*target, "-n", "9", "--help", "--", "", "a b", "+b=[50,75]", "é$HOME"]
    reference = subprocess.check_output([sys.executable, *command], cwd=tmp_path)
    assert printed(run("-n", 1, *command)) == [json.loads(reference)]


def test_main_can_be_pickled_under_spawn_and_in_exit_handlers(write, run):
    job = run(
        "-n",
        1,
        write("""
        import atexit, multiprocessing, pickle
        class Shard:
            size = 4
        def show(shard):
            print("child", shard.size)
        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=show, args=(Shard(),))
            child.start()
            child.join()
            atexit.register(lambda: print("exit", pickle.loads(pickle.dumps(Shard())).size))
    """),
    )
    assert (job.out, job.err) == ("[rank 0] child 4\n[rank 0] exit 4\n", "")


def test_a_script_sees_no_thread_of_ours_and_its_files_shadow_none_of_our_modules(
    plain, write, run
):
    for name in ("queue", "psutil", "selectors"):
        write("raise RuntimeError('the wrong module')", name=f"{name}.py")
    assert printed(run("-n", 1, plain("import threading; print(threading.active_count())"))) == [1]


def test_stdin_goes_to_one_rank(plain, launch):
    job = launch("-n", 2, plain("print(repr(sys.stdin.read()))"), stdin=subprocess.PIPE)
    job.process.stdin.write(b"typed")
    job.process.stdin.close()
    assert job.wait() == 0
    assert sorted(job.out.splitlines()) == ["[rank 0] 'typed'", "[rank 1] ''"]


@pytest.mark.parametrize(
    "flags",
    [
        "--standalone --nnodes=1 --nproc-per-node=3",
        "--nnodes 1:1 --nproc_per_node 3 --node_rank 0 --master_addr localhost --max_restarts 0",
        "--nproc-per-node 3 --rdzv-backend c10d --rdzv_endpoint localhost:0 --rdzv-id 7 --tee 3",
        "--nproc_per_node 3 --host localhost --num_nodes 1",
        "--nproc 3",
        "-n 3 --shutdown-timeout 30 --exit_barrier_timeout 60 --log-line-prefix-template ${rank}:",
    ],
)
def test_other_launchers_command_lines_work(plain, run, flags):
    assert printed(run(*flags.split(), plain("print(rank)"))) == [0, 1, 2]


def test_other_launchers_flags_take_effect(plain, run):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--master_port {port} --role trainer --rdzv_id job7 --local-ranks-filter 1"
    (env,) = printed(run(*flags.split(), plain(PRINT_ENVIRONMENT)))
    assert [env[name] for name in ("RANK", "MASTER_PORT", "ROLE_NAME", "TORCHELASTIC_RUN_ID")] == [
        "1",
        str(port),
        "trainer",
        "job7",
    ]


def test_the_legacy_argument_is_opt_in(plain, run):
    script = plain("import json; print(json.dumps(sys.argv[1:]))")
    assert printed(run("--pass-local-rank", script, "x")) == [
        ["--local-rank=0", "x"],
        ["--local-rank=1", "x"],
    ]


@pytest.mark.full
@pytest.mark.parametrize("options", [[], ["--fork"]])
def test_the_local_rank_is_filled_into_arguments(plain, run, options):
    script = plain("import json; print(json.dumps(sys.argv[1:]))")
    given = ["--out=r${local_rank}.pt", "$local_rank", "$${local_rank}", "${rank}", "a$$b"]
    assert printed(run(*options, script, *given)) == [
        [f"--out=r{rank}.pt", str(rank), "${local_rank}", "${rank}", "a$$b"] for rank in range(2)
    ]


def test_options_come_from_the_environment_too(plain, run):
    env = {"DISTDEBUG_NPROC": "3", "DISTDEBUG_SHOW_RANKS": "0,2"}
    assert printed(run(plain("print(rank)"), env=env)) == [0, 2]


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("missing.py", "no script missing.py"),
        ("python train.py", "leave `python` out"),
        ("-m no_such_module", "no module no_such_module"),
        ("-m train.py", "leave -m out"),
        ("-n 2", "name the script"),
        ("-n 0 train.py", "from 1 to 256"),
        ("-n 257 train.py", "from 1 to 256"),
        ("-n many train.py", "from 1 to 256"),
        ("-n 4 --debug-rank 4 train.py", "choose from ranks 0-3"),
        ("--show-ranks x train.py", "write 2, 0,3-5 or all"),
        ("--port TAKEN train.py", "choose another --port"),
        ("--port 70000 train.py", "--port"),
        ("--python /no/such/python train.py", "--python"),
        ("--python /bin/true train.py", "not Python"),
        ("--log-dir train.py train.py", "choose another --log-dir"),
        ("--json train.py", "--dry-run"),
        ("--no-such-flag train.py", "--no-such-flag"),
        ("--nnodes 2 train.py", "--nnodes 2 cannot be honoured"),
        ("--max_restarts 3 train.py", "--max_restarts"),
        ("--hostfile hosts train.py", "--hostfile"),
        ("--no-python train.py", "--no-python"),
        ("--rdzv-backend etcd train.py", "--rdzv-backend"),
    ],
)
def test_wrong_use_gets_one_line_and_starts_nothing(write, run, tmp_path, arguments, advice):
    write("open('started', 'w')")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        job = run(*arguments.replace("TAKEN", str(taken.getsockname()[1])).split(), code=2)
    (line,) = job.err.splitlines()
    assert line.startswith("distdebug: ")
    assert advice in line
    assert not (tmp_path / "started").exists()


def test_dry_run_prints_the_plan_and_starts_nothing(write, run, tmp_path):
    script = write("open('started', 'w')")
    env = {"CUDA_VISIBLE_DEVICES": "5,GPU-ab,7", "PRIVATE": "x"}
    plan = json.loads(run("--dry-run", "--json", script, "--lr", "1", env=env).out)
    assert plan["schema"] == 1
    assert [(r["rank"], r["gpu"], r["env"]["RANK"]) for r in plan["ranks"]] == [
        (0, "5", "0"),
        (1, "GPU-ab", "1"),
        (2, "7", "2"),
    ]
    assert plan["ranks"][0]["argv"][-3:] == [os.fspath(script), "--lr", "1"]
    assert "PRIVATE" not in plan["ranks"][0]["env"]
    assert "rank 1 (no GPU, debugged):" in run("--dry-run", "--debug-rank", 1, script).out
    assert not (tmp_path / "started").exists()


def test_another_environment_needs_nothing_of_ours_and_sees_nothing_of_ours(write, debug, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "other"], check=True)
    script = write("""
        import importlib.util, multiprocessing, sys
        import distdebug
        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process()
            child.start()
            child.join()
            leaked = list(filter(importlib.util.find_spec, ["click", "psutil", "torch"]))
            print(sys.prefix, leaked, child.exitcode)  # @last
    """)
    job, editor = debug(script, "last", n=1, options=["--python", tmp_path / "other/bin/python"])
    editor.stop(0)
    editor.resume()
    assert job.wait() == 0
    assert job.out == f"[rank 0] {tmp_path / 'other'} [] 0\n"


def test_the_launcher_never_imports_torch_or_debugpy(plain, start):
    program = [sys.executable, "-X", "importtime", "-m", "distdebug"]
    job = start("run", "--debug-rank", 0, "--no-wait", "--port", 0, plain("pass"), program=program)
    assert job.wait() == 0
    imported = {line.rpartition("|")[2].strip() for line in job.err.splitlines()}
    assert "distdebug.launcher.debug.coordinator" in imported
    assert not {"torch", "debugpy"} & imported
