"""Breakpoints, steps and failures in DataLoader workers."""

import pytest

from harness.pycharm import BREAKPOINT
from harness.terminal import Terminal

pytestmark = pytest.mark.full

LOADING = """
    import os, sys, torch
    from torch.utils.data import DataLoader, get_worker_info
    rank = int(os.environ["RANK"])
    class Numbers(torch.utils.data.Dataset):
        def __len__(self):
            return 2
        def __getitem__(self, index):
            value = index + 10 * rank  # @item
            if "STOP" in os.environ and index == rank == 1:
                breakpoint()
            return value  # @return
    def collate(values):
        return values[0], "pydevd" in sys.modules  # @collate
    def unused():
        pass  # @unused
    if __name__ == "__main__":
        loader = DataLoader(
            Numbers(),
            num_workers=2,
            collate_fn=collate,
            multiprocessing_context=os.environ.get("METHOD", "fork"),
            persistent_workers="PERSISTENT" in os.environ,
        )
        if "profiled" in sys.argv:
            sys.setprofile(lambda *_: None)
        for epoch in range(2):
            batches = list(loader)  # @load
            print(batches)  # @print
"""
ONLY_ITEM_1 = ("item", {"condition": "index == 1"})


def stop_in_worker(editor):
    """Wait for a stop. Returns the thread's name, its id and its top frame."""
    thread = editor.event("stopped")["threadId"]
    (name,) = [t["name"] for t in editor.request("threads")["threads"] if t["id"] == thread]
    return name, thread, editor.request("stackTrace", threadId=thread)["stackFrames"][0]


def evaluate(editor, frame, text):
    return editor.request("evaluate", expression=text, frameId=frame["id"], context="repl")[
        "result"
    ]


@pytest.mark.parametrize(
    "env",
    [
        {"METHOD": "fork"},
        {"METHOD": "spawn", "PERSISTENT": "1"},
        {"METHOD": "forkserver"},
        pytest.param({"METHOD": "fork", "PERSISTENT": "1"}, marks=pytest.mark.exhaustive),
        pytest.param({"METHOD": "spawn"}, marks=pytest.mark.exhaustive),
    ],
    ids=lambda env: "-".join(env.values()),
)
def test_a_breakpoint_stops_in_the_worker_at_every_epoch(env, write, debug):
    script = write(LOADING)
    job, editor = debug(script, ONLY_ITEM_1, n=1, env=env)
    for _ in range(2):
        name, thread, frame = stop_in_worker(editor)
        assert (name, frame["line"]) == ("rank 0 worker 1", script.line("item"))
        assert evaluate(editor, frame, "get_worker_info().id") == "1"
        editor.request("continue", threadId=thread)
    assert job.wait() == 0
    assert job.out.count("[(0, True), (1, True)]") == 2
    assert "num_workers=0" not in job.err


def test_a_worker_steps_alone_and_its_rank_is_paused_and_no_straggler(distributed, debug, status):
    script = distributed("""
        def collate(values):
            total = sum(values)  # @collate
            return total  # @return
        for batch in torch.utils.data.DataLoader(
            [1, 2], 2, num_workers=1, collate_fn=collate, multiprocessing_context="fork"
        ):
            dist.all_reduce(x := torch.tensor([batch], device=device))
            print(x.item())
        dist.destroy_process_group()
    """)
    options = ["--hang-after", 0.5]
    job, editor = debug(
        script, ("collate", {"condition": "rank == 1"}), ranks="all", options=options
    )
    name, thread, _ = stop_in_worker(editor)
    assert name == "rank 1 worker 0"
    seen = status(lambda found: found["verdict"]["kind"] == "paused")
    assert seen["verdict"]["summary"] == "rank 1 is paused by a stop in DataLoader worker 0"
    status(lambda found: (found["ranks"][0]["collective"] or {}).get("seconds", 0) > 3)
    assert "straggler" not in job.err.partition("worker 0 stopped")[2]
    editor.request("next", threadId=thread)
    name, _, frame = stop_in_worker(editor)
    assert (name, frame["line"]) == ("rank 1 worker 0", script.line("return"))
    assert evaluate(editor, frame, "total") == "3"
    editor.request("setExpression", expression="total", value="100", frameId=frame["id"])
    editor.request("next", threadId=thread)
    editor.expect_console("rank 1 worker 0 has finished its batch")
    assert job.wait() == 0
    assert job.out.count("103") == 2


def test_a_worker_loads_no_debugger_until_a_breakpoint_can_hit(write, debug):
    script = write(LOADING)
    job, editor = debug(script, "unused", "print", n=1, env={"METHOD": "spawn", "PERSISTENT": "1"})
    editor.stop(0)
    assert editor.evaluate(0, "batches") == "[(0, False), (1, False)]"
    editor.set_breakpoints(script, ("collate", {"condition": "values == [0]"}))
    editor.resume()
    name, thread, frame = stop_in_worker(editor)
    assert (name, frame["name"]) == ("rank 0 worker 0", "collate")
    editor.request("continue", threadId=thread)
    assert job.wait() == 0


def test_only_the_workers_of_debugged_ranks_stop(write, debug):
    job, editor = debug(write(LOADING), ONLY_ITEM_1, ranks="1")
    for _ in range(2):
        name, thread, _ = stop_in_worker(editor)
        assert name == "rank 1 worker 1"
        editor.request("continue", threadId=thread)
    assert job.wait() == 0
    assert job.out.count("[rank 0] [(0, False), (1, False)]") == 2


def test_an_editor_that_leaves_lets_the_workers_run_on(write, debug):
    job, editor = debug(write(LOADING), "item", n=1)
    stop_in_worker(editor)
    editor.vanish()
    assert job.wait() == 0


def test_post_mortem_stops_in_the_worker_with_its_real_frames(write, launch, connect):
    script = write(LOADING.replace("return value  #", "return 1 / (value - 11)  #"))
    job = launch("-n", 2, "--post-mortem", "--port", 0, script)
    job.expect(f"rank 1 worker 1 raised ZeroDivisionError.* at {script.place('return')}")
    editor = connect(job.port).attach()
    name, thread, frame = stop_in_worker(editor)
    assert (name, frame["name"]) == ("rank 1 worker 1", "__getitem__")
    assert evaluate(editor, frame, "value") == "11"
    editor.request("continue", threadId=thread)
    assert editor.stop(1)["reason"] == "exception"  # torch raises the error again in the rank
    editor.resume(1)
    assert job.wait() == 1
    assert job.last_line.startswith("distdebug: rank 1 failed first: ZeroDivisionError")


def test_breakpoint_in_a_worker_opens_the_prompt(write, launch, cleanup):
    script = write(LOADING)
    terminal = Terminal(launch, "-n", 2, script, env={"STOP": "1"})
    cleanup.callback(terminal.close)
    for epoch in (1, 2):
        terminal.expect(
            rf"(?s)(rank 1 worker 1 stopped at train.py.*){{{epoch}}}\| ranks? [\d-]+\)$"
        )
        terminal.type(f"p f'epoch {epoch} has {{value}}'\r")
        terminal.expect(f"epoch {epoch} has 11")
        terminal.type("c\r")
    assert terminal.job.wait() == 0


def test_breakpoint_in_a_worker_is_skipped_if_nobody_can_come(write, run):
    job = run("-n", 2, write(LOADING), env={"STOP": "1"})
    assert "is in a child process, and is skipped" in job.err


def test_skip_workers_turns_it_off(write, debug):
    script = write(LOADING)
    options, env = ["--skip-workers"], {"STOP": "1"}
    job, editor = debug(script, "item", ranks="all", options=options, env=env)
    assert job.wait() == 0
    assert not editor.events("stopped")
    assert f"the breakpoint at {script.place('item')} is in code that DataLoader" in job.err


def test_pycharm_shows_the_worker_as_a_thread(write, pycharm):
    script = write(LOADING)
    ide, job = pycharm(script, ("item", "index == 1"), options=["-n", 1])
    for _ in range(2):
        stop = ide.next_stop()
        assert (stop.thread_name, stop.reason) == ("rank 0 worker 1", BREAKPOINT)
        assert ide.step().evaluate("value") == "1"
        ide.resume()
    assert job.wait() == 0


PREFETCHING = """
    def collate(values):
        if values == [2]:
            return 2  # @collate
    options = {"num_workers": 1, "collate_fn": collate, "multiprocessing_context": "fork"}
    batches = iter(torch.utils.data.DataLoader(range(4), **options))
    next(batches)
    wait_for("stopped")
"""


def test_a_script_that_ends_waits_for_its_stopped_worker(plain, debug, status, tmp_path):
    script = plain("    import torch" + PREFETCHING)
    job, editor = debug(script, "collate", n=1)
    _, thread, frame = stop_in_worker(editor)
    (tmp_path / "stopped").touch()
    status(lambda found: any(f["function"] == "_exit_function" for f in found["ranks"][0]["stack"]))
    assert evaluate(editor, frame, "values") == "[2]"
    editor.request("continue", threadId=thread)
    assert job.wait() == 0


def test_a_step_that_ends_the_loader_leads_to_the_stopped_worker(plain, debug, tmp_path):
    script = plain("    import torch" + PREFETCHING + "    del batches  # @end\n    done = True")
    job, editor = debug(script, "collate", "end", n=1)
    _, worker, _ = stop_in_worker(editor)
    (tmp_path / "stopped").touch()
    editor.stop(0)
    editor.request("next", threadId=editor.thread(0))
    editor.event("stopped", lambda b: b["threadId"] == worker and not b["preserveFocusHint"])
    editor.vanish()
    assert job.wait() == 0


def test_a_breakpoint_hits_under_a_profiler_and_through_a_link(write, launch, connect, tmp_path):
    script = write(LOADING)
    (tmp_path / "link.py").symlink_to(script)
    for words in ([script, "profiled"], ["link.py"]):
        job = launch("-n", 1, "--debug-rank", 0, "--port", 0, *words)
        editor = connect(job.port).attach(script, ONLY_ITEM_1)
        assert stop_in_worker(editor)[0] == "rank 0 worker 1"
        editor.vanish()
        assert job.wait() == 0


def test_raised_exceptions_stop_in_a_worker(write, debug):
    script = write(LOADING.replace("return value  #", "return 1 / (value - 1)  #"))
    job, editor = debug(script, n=1, filters=["raised"])
    name, _, frame = stop_in_worker(editor)
    assert (name, frame["line"]) == ("rank 0 worker 1", script.line("return"))
    editor.vanish()
    assert job.wait() == 1


def test_a_file_named_like_one_of_torchs_loads_no_debugger(write, debug):
    unrelated = write("def unused():\n" + "    pass\n" * 60, name="model/fetch.py")
    script = write(LOADING)
    job, editor = debug(script, "print", n=1, env={"METHOD": "spawn"})
    editor.stop(0)
    every_line = [{"line": line} for line in range(2, 60)]
    editor.request("setBreakpoints", source={"path": str(unrelated.path)}, breakpoints=every_line)
    editor.set_breakpoints(script)
    editor.resume()
    assert job.wait() == 0
    assert job.out.count("[(0, False), (1, False)]") == 2


@pytest.mark.parametrize("module", ["pydevd", "distdebug.rank.evaluate.hooks"])
def test_a_worker_stops_that_is_forked_while_its_rank_loads_the_debugger(
    write, launch, start, typed, module
):
    script = write("""
        import os, sys, time
        from torch.utils.data import DataLoader
        def collate(values):
            return values  # @collate
        loader = DataLoader(
            [0], num_workers=1, collate_fn=collate, persistent_workers=True,
            multiprocessing_context="fork",
        )
        # Load once, so that the next fork has nothing to import first.
        list(DataLoader([0], num_workers=1, multiprocessing_context="fork"))
        print("waiting")
        while sys.argv[1] not in sys.modules:
            time.sleep(0.0001)
        while not os.path.exists("done"):
            list(loader)
    """)
    job = launch("-n", 1, script, module)
    job.expect("waiting")
    keys = typed(f"b {script.place('collate')}", "c", "open('done', 'w').close()", "detach")
    attach = start("attach", stdin=keys)
    assert attach.wait() == job.wait() == 0
    assert f"rank 0 worker 0 stopped at {script.place('collate')}" in attach.out
    assert "Traceback" not in job.err
