"""The console's commands as watches, of which editors show one line."""

import pytest

from harness import Refused


def test_a_watch_has_one_line_and_children(plain, debug):
    script = plain("""
        values = [rank // 2]
        done = True  # @stop
        wait_for("never")
    """)
    _, editor = debug(script, "stop", n=3, ranks="0,2")
    editor.stops([0, 2])

    def watch(expression):
        frame = editor.stack(0)[0]["id"]
        return editor.request("evaluate", expression=expression, frameId=frame, context="watch")

    values = watch("all: values")
    assert values["result"] == "rank 0: [0]; rank 1: not stopped (not debugged); rank 2: [1]"
    rows = editor.children(values)
    assert list(rows) == ["rank 0", "rank 1", "rank 2"]
    assert editor.children(rows["rank 2"])["0"]["value"] == "1"
    assert editor.evaluate(0, "0,2: values") == "rank 0: [0]\nrank 2: [1]"

    lines = editor.evaluate(0, "compare values").splitlines()
    compared = watch("compare values")
    assert compared["result"] == f"{lines[0]} ..."
    assert [row["value"] for row in editor.children(compared).values()] == lines

    editor.step(0)
    with pytest.raises(Refused, match="moved on"):
        editor.children(values)
