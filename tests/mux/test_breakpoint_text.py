"""Conditions, hit counts and log messages either work, or are rejected with a reason."""

import pytest

from distdebug.model.errors import UsageError
from distdebug.mux.client.breakpoint_text import for_debugpy


@pytest.mark.parametrize(
    ("typed", "sent"),
    [
        ("3", "== 3"),
        (" 007 ", "== 7"),
        (">=2", ">= 2"),
        ("> 0", "> 0"),
        ("%10", "% 10"),
        ("<2", "< 2"),
        ("@HIT@ in (1, 4)", "@HIT@ in (1, 4)"),
        (" ", None),
    ],
)
def test_hit_counts(typed, sent):
    assert for_debugpy({"hitCondition": typed}).get("hitCondition") == sent


@pytest.mark.parametrize(
    ("key", "texts", "reason"),
    [
        ("hitCondition", ["abc", "> abc", "=3", "-1", "1.5", "@HIT@ >", "9" * 5000], "be like 5"),
        ("hitCondition", ["0", "% 0", "< 1", "<= 0"], "is never met"),
        ("condition", ["x = 1", "x ==", "\0"], "not a Python expression"),
        ("logMessage", ["{x", "{{x}"], "not closed"),
        ("logMessage", ["{x y}", "{x = 1}", "{:.2f}", "{a) + (b}"], "not a Python expression"),
    ],
)
def test_what_cannot_work_is_rejected(key, texts, reason):
    for text in texts:
        with pytest.raises(UsageError, match=reason):
            for_debugpy({key: text})


LOGGED = {
    "accuracy {x}%": "accuracy 0.5%",
    "%s %d%% {x}": "%s %d%% 0.5",
    "100% {}": "100% ",
    "{7 % 4} and {x, 2}": "3 and (0.5, 2)",
    "{x:.2f} {'a'!r:>4} {'abc'[1:]:>3}": "0.50  'a'  bc",
    "{ {'r': RANK}['r'] } }": "0 }",
    "{x # a comment}": "0.5",
}


def test_logpoints_print_what_was_typed_and_faulty_breakpoints_say_why(plain, debug):
    lines = [f"pass  # @p{number}" for number in range(len(LOGGED))]
    script = plain("\n".join(["x = 0.5  # @count", "y = 1  # @condition", *lines, "y = 2  # @end"]))
    logpoints = [(f"p{number}", {"logMessage": text}) for number, text in enumerate(LOGGED)]
    faulty = [("count", {"hitCondition": "abc"}), ("condition", {"condition": "x ="})]
    _, editor = debug(script, *faulty, *logpoints, "end", n=1)
    assert editor.stop(0)["hitBreakpointIds"] == [editor.placed[-1]["id"]]
    printed = [line for line in editor.console.splitlines() if line.startswith("[rank 0] ")]
    assert printed == [f"[rank 0] {text}" for text in LOGGED.values()]

    assert [point["verified"] for point in editor.placed[:3]] == [False, False, True]
    reason = "the hit count must be like 5, >= 5 or % 5, and not abc"
    assert editor.placed[0]["message"] == reason
    editor.set_breakpoints(script, *faulty)
    assert editor.console.count(f"no breakpoint at {script.place('count')}: {reason}\n") == 1
    wanted = [{"name": "wait_for", "hitCondition": "abc"}]
    (placed,) = editor.request("setFunctionBreakpoints", breakpoints=wanted)["breakpoints"]
    assert (placed["verified"], placed["message"]) == (False, reason)
