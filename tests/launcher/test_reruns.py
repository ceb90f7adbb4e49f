"""--watch, Restart and `restart`: the session carries over, and a warm run equals a cold one."""

import os
import re
import signal
import subprocess

import psutil
import pytest

from harness import wait_until
from harness.terminal import Terminal

WARM = {"DISTDEBUG_COLD": None}
WAITING = "waiting for a source file to be saved"
# Each import leaves a file, so that a test knows when the spares have done theirs.
LIBRARY = """\
import os, sys
MODE = os.environ.get("MODE")
IS_PRELOADED = not sys.modules["__main__"].__file__.endswith("train.py")
open(f"imported-{os.getpid()}", "w").close()
"""


def edit(script, old, new):
    text = script.path.read_text()
    assert old in text
    saving = script.path.with_suffix(".tmp")
    saving.write_text(text.replace(old, new))
    saving.replace(script.path)


@pytest.fixture
def library(write, tmp_path):
    return write(LIBRARY, name="site-packages/heavy.py")


@pytest.fixture
def environment(library):
    return {**WARM, "PYTHONPATH": str(library.path.parent)}


@pytest.fixture
def watch(launch, environment, tmp_path):
    """Returns the job once its first run has ended and its spares have imported the library."""

    def watch(script, *options, n=2):
        job = launch("-n", n, "--watch", *options, script, env=environment)
        job.expect(WAITING)
        wait_for_imports(tmp_path, 2 * n)
        return job

    return watch


def wait_for_imports(folder, count):
    wait_until(lambda: len(list(folder.glob("imported-*"))) >= count, "the spares' imports")


def test_a_saved_module_is_loaded_afresh_by_spares(watch, write, plain):
    model = write("SIZE = 1\n", name="model.py")
    job = watch(plain("import heavy, model\nprint(model.SIZE, heavy.IS_PRELOADED, hash('a'))"))
    before = model.path.stat()
    edit(model, "1", "2")
    # The same size and second, which Python takes for unchanged when it has bytecode.
    os.utime(model.path, ns=(before.st_atime_ns, before.st_mtime_ns))
    job.expect(WAITING, 2)
    assert "model.py was saved; running again" in job.err
    assert job.out.count("] 1 False") == 2
    assert len(set(re.findall(r"\] 2 True (\S+)", job.out))) == 2, "each has its own hash seed"
    job.process.send_signal(signal.SIGINT)
    assert job.wait() == 130


def test_a_save_interrupts_a_run_and_a_failure_waits_for_the_next(launch, plain):
    script = plain("print('running')\nwait_for('never')\n")
    job = launch("-n", 2, "--watch", "--log-dir", "logs", script, env=WARM)
    job.expect("running", 2)
    edit(script, "wait_for('never')", "def (")
    job.expect(r"failed first: SyntaxError.*\n.*failed with exit code 1; " + WAITING)
    edit(script, "def (", "print('mended')")
    job.expect("the run succeeded")
    log = (script.path.parent / "logs" / "rank1.log").read_text()
    assert log.count("--- new run") == 2 and log.endswith("mended\n")


def test_a_file_loaded_by_its_path_is_watched_and_others_are_not(watch, write, plain):
    settings, unused = write("N = 1\n", name="conf/settings.py"), write("", name="unused.py")
    job = watch(
        plain("""
        import heavy, importlib.util
        spec = importlib.util.spec_from_file_location("settings", "conf/settings.py")
        sys.modules["settings"] = settings = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(settings)
        print("N is", settings.N)
        """)
    )
    unused.path.write_text("x = 1\n")
    edit(settings, "1", "22")
    job.expect("N is 22", 2)
    assert re.findall(r"(\S+) was saved", job.err) == ["settings.py"]


def test_variables_set_before_an_import_reach_the_spares(watch, plain):
    script = plain("""
        print("at first", os.environ.get("MODE"))
        os.environ["MODE"] = "a"
        import heavy
        print("first", heavy.MODE, heavy.IS_PRELOADED)
        """)
    job = watch(script)
    edit(script, '"first"', '"second"')
    job.expect("second a True", 2)
    assert job.out.count("at first None") == 4


@pytest.mark.parametrize(
    ("old", "new", "reason", "expected"),
    [
        ("# before", "os.environ['MODE'] = 'b'", "train.py has changed its imports", "b False"),
        ("# before", "exec(open('mode.txt').read())", "sets MODE differently", "c False"),
        ("# before", "import first", "now imports first before heavy", "None False"),
        ("# before", "sys.path.insert(0, 'vendor')", "heavy is now found at", "vendored False"),
        ("import heavy", "heavy = sys.modules.get('heavy')", "changed its imports", "absent"),
    ],
)
def test_a_run_that_could_differ_starts_cold(watch, write, plain, old, new, reason, expected):
    write("os.environ['MODE'] = 'c'", name="mode.txt")
    write("", name="site-packages/first.py")
    write("MODE, IS_PRELOADED = 'vendored', False", name="vendor/heavy.py")
    script = plain("""
        # before
        import heavy
        print("mode", f"{heavy.MODE} {heavy.IS_PRELOADED}" if heavy else "absent")
        """)
    job = watch(script)
    first_run = len(job.out)
    edit(script, old, new)
    job.expect(WAITING, 2)
    assert re.search(f"starting cold, since .*{reason}", job.err)
    assert re.findall("mode (.*)", job.out[first_run:]) == [expected] * 2


@pytest.mark.parametrize("is_importing", [False, True])
def test_a_changed_package_starts_cold(watch, library, plain, tmp_path, is_importing):
    stall = "while IS_PRELOADED and not os.path.exists('edited'):\n    os.sched_yield()\n"
    library.path.write_text(LIBRARY + stall * is_importing)
    script = plain("import heavy\nprint('first', getattr(heavy, 'NEW', 0))")
    job = watch(script)
    edit(library, "MODE =", "NEW = 7\nMODE =")
    (tmp_path / "edited").touch()
    edit(script, "first", "second")
    job.expect("second 7", 2)
    assert "second 0" not in job.out and "starting cold" in job.err


def test_a_library_that_imports_the_users_code_is_not_preloaded(launch, environment, write, plain):
    write("import plugin", name="site-packages/host.py")
    plugin = write("NAME = 'old'", name="plugin.py")
    script = plain("import heavy, host\nprint(host.plugin.NAME, heavy.IS_PRELOADED)")
    job = launch("-n", 1, "--watch", script, env=environment)
    wait_for_imports(script.path.parent, 2)
    edit(plugin, "old", "new")
    job.expect("new True")


def test_a_variable_that_never_repeats_stops_wasting_starts(watch, plain, tmp_path):
    script = plain("os.environ['MODE'] = str(time.time())\nimport heavy\nprint('run 0')")
    job = watch(script, n=1)
    for run in (1, 2, 3):
        wait_for_imports(tmp_path, min(2 * run, 5))
        edit(script, f"run {run - 1}", f"run {run}")
        job.expect(WAITING, run + 1)
    assert job.err.count("starting cold") == 2 and "run 3" in job.out


def test_spares_die_with_a_killed_launcher(watch, plain):
    job = watch(plain("import heavy"))
    assert sum("RANK" in process.environ() for process in job.processes()) == 2
    job.process.kill()
    job.assert_nothing_left()
    assert not list(job.runtime.glob("*/*"))


def test_a_killed_spare_means_a_cold_run(watch, plain):
    script = plain("import heavy\nprint('first')")
    job = watch(script)
    spare = job.rank_process(1)
    spare.kill()
    wait_until(lambda: not psutil.pid_exists(spare.pid), "the spare to be reaped")
    edit(script, "first", "second")
    job.expect(r"(?s)starting cold.*the run succeeded")
    assert job.out.count("second") == 2


def test_restart_keeps_the_session_and_its_breakpoints(debug, plain, environment, tmp_path):
    script = plain("import heavy\nvalue = 1\nprint(value)  # @stop\npass  # @next\n")
    job, editor = debug(script, "stop", ranks="all", env=environment)
    editor.stops([0, 1])
    editor.evaluate(1, "lockstep off")
    old_frame = editor.stack(0)[0]["id"]
    wait_for_imports(tmp_path, 4)
    edit(script, "value = 1", "value = 2")
    editor.request("restart")
    assert editor.stop(1)["hitBreakpointIds"] == [editor.placed[0]["id"]]
    editor.stop(0)
    assert editor.evaluate(0, "all: value, heavy.IS_PRELOADED") == "ranks 0-1: (2, True)"
    assert editor.stack(0)[0]["id"] != old_frame
    assert editor.names() == ["rank 0", "rank 1"] and not editor.events("terminated")
    held_frame = editor.stack(0)[0]
    assert editor.step(1) == script.line("next")
    assert editor.stack(0)[0] == held_frame  # lock-step is still off
    editor.resume()
    assert editor.event("exited") == {"exitCode": 0}
    assert job.wait() == 0 and job.out.count("] 2") == 2


def test_restart_with_a_changed_launch_entry_has_the_editor_launch_anew(start_adapter, plain):
    script = plain("pass  # @stop")
    _, editor = start_adapter("adapter")
    entry = {"program": os.fspath(script), "args": ["a"]}
    editor.attach(script, "stop", command="launch", **entry).stops([0, 1])
    editor.request("restart", arguments=entry)
    editor.stops([0, 1])
    editor.request("restart", arguments={**entry, "args": ["b"]})
    assert editor.event("terminated") == {"restart": True}


def test_the_prompt_restarts_and_its_breakpoint_follows_the_edit(start, cleanup, plain):
    script = plain("value = 1\nprint(value)  # @stop\n")
    terminal = Terminal(start, "run", "-n", 2, "--terminal", "--watch", script, env=WARM)
    cleanup.callback(terminal.close)
    assert "(entry)" in terminal.command("restart")
    terminal.command(f"b {script.line('stop')}")
    assert "waiting for a source file" in terminal.command("c") + terminal.command("c")
    assert "the run has ended" in terminal.command("n")
    edit(script, "value = 1", "extra = 5\nvalue = 2")
    terminal.expect(rf"ranks 0-1 stopped at {script.place('stop')} .*breakpoint 1")
    terminal.expect(r"8 B-> print")
    assert terminal.command("p value") == "ranks 0-1: 2"
    answer = terminal.command("restart")
    assert answer.count("stopped at") == 1 and f"stopped at {script.place('stop')}" in answer
    terminal.type("q\r")
    assert terminal.job.wait() == 143 and terminal.is_restored


def test_a_save_at_the_prompt_keeps_the_focus_and_says_that_the_run_is_new(
    start, cleanup, plain, tmp_path
):
    script = plain("pass\nvalue = 1\nprint(value)  # @stop\n")
    terminal = Terminal(start, "run", "-n", 2, "--terminal", "--watch", script)
    cleanup.callback(terminal.close)
    terminal.command(f"b {script.line('stop')}")
    terminal.command("c")
    wait_until(lambda: terminal.command("p value") == "ranks 0-1: 1", "both ranks to stop")
    seen = len(terminal.text)
    edit(script, "pass", "print('again'); wait_for('go')")
    terminal.expect(r"(?s)again.*\] again.*\] again", seen - 20)
    assert "has not stopped yet" in terminal.command("p value")
    assert "(rank 1 |" not in terminal.text and "stopped at" not in terminal.text[seen:]
    (tmp_path / "go").touch()
    terminal.expect("B-> print", seen)
    terminal.type("p value + 1\r")
    terminal.expect(r"(rank 0|ranks 0-1): 2", seen)


def test_a_script_of_commands_can_restart(launch, plain):
    script = plain("pid = os.getpid()\nprint('end')  # @stop\n")
    job = launch("-n", 1, "--terminal", script, stdin=subprocess.PIPE, env=WARM)
    job.process.stdin.write(f"b {script.line('stop')}\nc\np pid\nrestart\np pid\n".encode())
    job.process.stdin.close()
    assert job.wait() == 0
    assert len(set(re.findall(r"rank 0: (\d+)", job.out))) == 2 and job.out.count("] end") == 1


TORCH = """
    import random, numpy, heavy
    torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    total = torch.ones(1)
    dist.all_reduce(total)
    draws = torch.rand(1).item(), numpy.random.rand(), random.random()
    print("first", int(total), heavy.IS_PRELOADED, *draws)
    """


@pytest.mark.parametrize("options", [[], pytest.param(["--fork"], marks=pytest.mark.full)])
@pytest.mark.full
def test_warm_ranks_form_a_group_and_draw_their_own_numbers(watch, write, options):
    joins = "import torch, heavy, torch.distributed as dist\ndist.init_process_group('gloo')\n"
    script = write(TORCH, header=joins)
    job = watch(script, *options)
    edit(script, "first", "second")
    job.expect(WAITING, 2)
    draws = " ".join(re.findall("second 2 True (.*)", job.out)).split()
    assert len(set(draws)) == 6 and "cold" not in job.err and "warning" not in job.err


@pytest.mark.full
def test_the_variables_that_we_set_for_nccl_do_not_stop_torchs_lazy_imports_being_preloaded(
    watch, gloo
):
    """--post-mortem sets them as the group is made, as a debugger does."""
    script = gloo("""
        print("first", "torch._dynamo" in sys.modules)
        import torch._dynamo  # as an optimizer does
        dist.destroy_process_group()
        import heavy
    """)
    job = watch(script, "--post-mortem", "--port", 0, n=1)
    edit(script, "first", "second")
    job.expect(WAITING, 2)
    assert re.findall(r"(?:first|second) \w+", job.out) == ["first False", "second True"]
