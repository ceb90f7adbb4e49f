"""Tracing is slow, so it is off wherever nothing could stop, and on again as soon as it could."""

import os
import sys

import pytest

from harness import wait_until

traces_by_settrace = pytest.mark.skipif(
    sys.version_info >= (3, 12) or "TEST_RANK_PYTHON" in os.environ,
    reason="sys.monitoring costs nothing where there is no breakpoint",
)


@traces_by_settrace
def test_the_main_thread_is_traced_only_while_it_has_a_breakpoint(debug, plain, tmp_path):
    script = plain("""
        def note():
            open(f"traced-{sys.gettrace() is not None}", "w").close()
        while True:
            note()
            count = 1  # @loop
        """)

    def wait_for_tracing(is_on):
        note = tmp_path / f"traced-{is_on}"
        for _ in range(2):  # the first may have been under way
            note.unlink(missing_ok=True)
            wait_until(note.exists, note.name)

    _, editor = debug(script, n=1)
    wait_for_tracing(False)
    assert not (tmp_path / "traced-True").exists()
    editor.set_breakpoints(script, ("loop", {"condition": "False"}))
    wait_for_tracing(True)
    editor.set_breakpoints(script)
    wait_for_tracing(False)
    editor.set_breakpoints(script, "loop")
    editor.stop(0)
    editor.set_breakpoints(script)
    assert editor.step(0) != script.line("loop")
    editor.resume()
    wait_for_tracing(False)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="so deep a stack would overflow C's")
def test_continue_from_a_very_deep_stack_still_stops_further_out(debug, write):
    script = write("""
        import sys
        sys.setrecursionlimit(50_000)
        def down(depth):
            if not depth:
                depth += 1  # @bottom
                return depth
            return down(depth - 1) + 1
        def main():
            total = down(40_000)
            print("total", total)  # @outer
        main()
        """)
    job, editor = debug(script, "bottom", n=1)
    thread = editor.stop(0)["threadId"]
    editor.set_breakpoints(script, "outer")
    editor.request("next", threadId=thread)
    editor.stop(0)
    editor.resume()
    editor.stop(0)
    assert editor.line(0) == script.line("outer")
    editor.resume()
    assert job.wait() == 0 and "total 40001" in job.out


def test_a_loop_that_calls_nothing_can_be_paused(debug, plain):
    job, editor = debug(plain("print('looping')\nn = 0\nwhile True:\n    n += 1\n"), n=1)
    job.expect("looping")
    editor.request("pause", threadId=editor.thread(0))
    assert editor.stop(0)["reason"] == "pause"


@pytest.mark.parametrize("just_my_code", [True, False])
def test_imports_are_traced_only_where_they_could_stop(debug, write, just_my_code):
    traced = "import sys\nTRACED = sys.gettrace() is not None\n"
    outer = write(traced + "import marked, plugin\n", name="site-packages/outer.py")
    marked = write("pass  # @library\n", name="site-packages/marked.py")
    plugin = write("name = 1  # @plugin\n", name="plugin.py")
    script = write("import outer  # @start\nprint(outer.TRACED)  # @end\n")
    environment = {"PYTHONPATH": str(outer.path.parent)}
    _, editor = debug(script, "start", "end", n=1, env=environment, justMyCode=just_my_code)
    editor.stop(0)
    editor.set_breakpoints(plugin, "plugin")
    editor.set_breakpoints(marked, "library")
    for expected in [*["marked.py"] * (not just_my_code), "plugin.py", "train.py"]:
        editor.resume()
        editor.stop(0)
        assert editor.stack(0)[0]["source"]["path"].endswith(expected)
    assert editor.evaluate(0, "outer.TRACED") == "False"


def test_an_import_shows_no_frame_of_ours(run, write):
    write("import warnings\nwarnings.warn('old', stacklevel=2)\n1 / 0\n", name="module.py")
    script = write("""
        import traceback
        try:
            import module
        except ZeroDivisionError:
            traceback.print_exc()
        """)
    job = run("-n", 1, script)
    assert "train.py:3: UserWarning: old" in job.err and job.err.count('File "') == 2
