"""What PyCharm is told of threads, breakpoints and variables, as tables."""

import itertools
import re

import pytest

from distdebug.dap.client import CommandError
from distdebug.frontends.pydevd.breakpoints import Breakpoints
from distdebug.frontends.pydevd.commands import SetBreakpoint, SetExceptionBreakpoint
from distdebug.frontends.pydevd.inspection import needs_more_lines
from distdebug.frontends.pydevd.names import Names
from distdebug.frontends.pydevd.run_control import function_name
from distdebug.frontends.pydevd.threads import Threads

RANKS = {"1": "rank 0", "2": "rank 1", "3": "rank 2"}


@pytest.fixture
def threads():
    threads = Threads()
    assert [event.id for event in threads.listed(RANKS)] == [103] * 3
    return threads


def stop(threads, thread, why="breakpoint", has_focus=True):
    """The reason that PyCharm is given."""
    events = threads.stopped(thread, why, has_focus, [], None)
    return int(re.search(r'stop_reason="(\d+)"', events[-1].payload)[1])


@pytest.mark.parametrize(
    ("why", "has_focus", "while_running", "while_suspended"),
    [
        ("breakpoint", True, 111, 108),
        ("pause", True, 105, 108),
        ("step", True, 108, 108),
        ("entry", True, 108, 108),
        ("exception", True, 122, 122),
        ("goto", False, 127, 127),
    ],
)
def test_only_the_focused_stop_takes_the_view_and_none_is_queued(
    threads, why, has_focus, while_running, while_suspended
):
    assert stop(threads, "1", why, has_focus) == while_running
    assert stop(threads, "2", why, has_focus) == while_suspended


def reasons(events):
    found = (re.search(r'id="(\d+)" stop_reason="(\d+)"', event.payload) for event in events)
    return [each.groups() for each in found if each]


@pytest.mark.parametrize("why", ["breakpoint", "step", "exception"])
def test_a_stop_without_the_focus_waits_for_the_focus_and_comes_as_a_pause(threads, why):
    assert threads.stopped("2", why, False, [], None) == []
    assert reasons(threads.stopped("1", "step", True, [], None)) == [("1", "108"), ("2", "105")]
    assert reasons(threads.stopped("3", why, False, [], None)) == [("3", "105")]


@pytest.mark.parametrize("is_resumed", [True, False])
def test_no_stop_follows_one_from_which_pycharm_is_about_to_resume(threads, is_resumed):
    assert reasons(threads.stopped("1", "breakpoint", True, [], None, True)) == [("1", "111")]
    assert threads.stopped("2", "breakpoint", False, [], None) == []
    if is_resumed:
        threads.all_running()
    assert reasons(threads.show_held_back()) == ([] if is_resumed else [("2", "105")])


def test_pause_counts_straight_after_resume(threads):
    stop(threads, "1")
    assert threads.resume("1") and threads.pause("1")


def test_a_thread_runs_before_it_stops_again(threads):
    stop(threads, "1")
    assert [event.id for event in threads.stopped("1", "step", True, [], None)] == [106, 105]


def test_a_stopped_thread_is_renamed_only_once_it_runs(threads):
    stop(threads, "1")
    renamed = threads.listed({**RANKS, "1": "rank 0 (a)", "2": "rank 1 (b)"})
    assert [(event.id, 'id="2"' in event.payload) for event in renamed] == [(103, True)]
    assert [event.id for event in threads.running("1")] == [106, 103]
    assert threads.running("1") == []


def test_a_stopped_thread_that_ends_is_resumed_and_removed(threads):
    stop(threads, "3")
    assert threads.listed({"1": "rank 0", "2": "rank 1"}) == [(106, "3\t106"), (104, "3")]
    assert not threads.resume("3")


@pytest.mark.parametrize("order", list(itertools.permutations(RANKS)))
@pytest.mark.parametrize("on_time", [1, 2, 3])
def test_each_press_of_resume_is_one_continue_however_late_its_commands(threads, order, on_time):
    for _ in range(2):
        stop(threads, "1")
        assert [threads.resume(thread) for thread in order[:on_time]].count(True) == 1
        stop(threads, "1")
        assert not any(threads.resume(thread) for thread in order[on_time:])


def test_run_to_cursor_works_from_each_thread_in_turn_and_so_does_resume(threads):
    for thread in "1233":
        stop(threads, thread)
        threads.note_cursor_breakpoint()
        assert threads.resume(thread)
    stop(threads, "1")
    assert [threads.resume(thread) for thread in "213"] == [True, False, False]


def test_each_press_of_pause_is_one_pause_and_a_stopped_thread_needs_none(threads):
    assert [threads.pause(thread) for thread in "312" * 2] == [True, False, False] * 2
    stop(threads, "1")
    assert not threads.pause("1")


@pytest.mark.parametrize(
    ("policy", "logged", "message"),
    [("NONE", "x", "line 7: {x}"), ("NONE", None, None), ("THREAD", "x", None), ("ALL", "x", None)],
)
def test_only_a_breakpoint_that_logs_without_suspending_is_a_logpoint(policy, logged, message):
    point = SetBreakpoint("/a", 7, policy, "y", logged)
    assert Breakpoints().change_line("/a", 7, point)["breakpoints"] == [
        {"line": 7, "condition": "y", "logMessage": message}
    ]


def test_each_change_repeats_the_files_other_breakpoints():
    points = Breakpoints()
    for path, line in [("/a", 1), ("/b", 2), ("/a", 3)]:
        points.change_line(path, line, SetBreakpoint(path, line, "ALL", None, None))
    assert [each["line"] for each in points.change_line("/a", 1, None)["breakpoints"]] == [3]


@pytest.mark.parametrize(
    ("names", "kind", "found"),
    [
        (["BaseException"], "KeyError", "python-BaseException"),
        (["BaseException", "builtins.KeyError"], "KeyError", "python-builtins.KeyError"),
        (["BaseException", "builtins.LookupError"], "KeyError", None),
        ([], "KeyError", None),
    ],
)
def test_an_exception_is_put_down_to_a_breakpoint_only_if_that_is_certain(names, kind, found):
    points = Breakpoints()
    for name in names:
        options = points.change_exception(name, SetExceptionBreakpoint(name, None, 1, True, False))
        assert [o["breakMode"] for o in options["exceptionOptions"][-2:]] == ["always", "unhandled"]
    assert points.id_for_exception(kind) == found


@pytest.fixture
def names():
    names = Names()
    names.add_result("__py_debug_temp_var_1", "f()", {"type": "list"})
    for path, name, kind, expression in [
        (("__py_debug_temp_var_1",), "007", "Tensor", "f()[7]"),
        ((), "od", "OrderedDict", "od"),
        (("od",), "'w'", "Tensor", "od['w']"),
        ((), "Across ranks", None, None),
        (("Across ranks",), "x", "Tensor", "x"),
    ]:
        names.add_child(path, 1, {"name": name, "type": kind, "evaluateName": expression})
    return names


@pytest.mark.parametrize(
    ("spelling", "python"),
    [
        ("__py_debug_temp_var_1", "(f()\n)"),
        ("__py_debug_temp_var_1[7][:2]", "(f()\n)[7][:2]"),
        ("od.'w'.grad", "od['w'].grad"),
        ("odd.T", "odd.T"),
    ],
)
def test_pycharms_expressions_become_python(names, spelling, python):
    assert names.to_python(spelling) == python


def test_another_ranks_variable_is_never_taken_for_this_ranks(names):
    with pytest.raises(CommandError, match="its own rank's frame"):
        names.to_python("Across ranks.x")


@pytest.mark.parametrize(
    ("text", "is_open"),
    [("if x:", True), ("f(", True), ("if x:\n y\n", False), ("compare x", False), ("\0", False)],
)
def test_the_console_waits_only_for_an_unfinished_statement(text, is_open):
    assert needs_more_lines(text) == is_open


@pytest.mark.parametrize("label", ["fc", "fc (call 2)", "self.fc(x)", "a.b().fc(f(x)) (call 3)"])
def test_a_step_in_target_is_offered_by_its_functions_name(label):
    assert function_name(label) == "fc"
