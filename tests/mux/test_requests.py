"""Which of a client's requests are malformed, and what the handlers get of the others."""

import pytest

from distdebug.model.decoding import Malformed
from distdebug.mux.client.requests import checked

SOURCE = {"path": "train.py"}
KEY_ERROR = [{"names": ["Python Exceptions"]}, {"names": ["KeyError"]}]


def options(**option):
    return {"filters": [], "exceptionOptions": [option]}


@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        ("attach", {"clientOS": "Windows", "connect": {"port": 1}, "env": {"path": 3, "A": None}}),
        ("attach", {"rules": [{"path": "**/lib/**", "include": False}, {"module": "torch"}]}),
        ("completions", {"text": "", "column": 1}),
        ("continue", {}),
        ("setBreakpoints", {"source": {"path": "not-utf-8-\udcff.py"}, "lines": [3]}),
        ("setExceptionBreakpoints", options(path=KEY_ERROR, breakMode="userUnhandled")),
        ("setExceptionBreakpoints", options(breakMode="never")),
        ("setFunctionBreakpoints", {"breakpoints": []}),
    ],
)
def test_a_sound_request_is_passed_on_whole(command, arguments):
    assert checked(command, arguments) == arguments


@pytest.mark.parametrize(
    ("command", "arguments", "kept"),
    [
        ("attach", {"pathMappings": None, "rules": None}, {}),
        ("attach", {"pathMappings": [{"localRoot": None}]}, {"pathMappings": [{}]}),
        ("stepIn", {"threadId": 1, "targetId": None}, {"threadId": 1}),
        ("restart", {"arguments": {"clientOS": None}}, {"arguments": {}}),
        ("continue", {"threadId": "*"}, {}),
        ("pause", {"threadId": "*"}, {}),
    ],
)
def test_null_or_a_star_stands_for_an_optional_argument_that_is_left_out(command, arguments, kept):
    assert checked(command, arguments) == kept


@pytest.mark.parametrize(
    ("command", "arguments", "reason"),
    [
        ("next", {}, "it has no threadId"),
        ("next", {"threadId": None}, "it has no threadId"),
        ("next", {"threadId": "*"}, "its threadId needs int, not str"),
        ("next", {"threadId": True}, "its threadId needs int, not bool"),
        ("stackTrace", {"threadId": 1, "levels": "x"}, "its levels needs int, not str"),
        ("attach", {"rules": {}}, "its rules needs list, not dict"),
        ("attach", {"rules": [{"module": 1}]}, "its module needs str, not int"),
        ("attach", {"pathMappings": [None]}, "its pathMappings needs dict, not NoneType"),
        ("attach", {"clientOS": "mac"}, "its clientOS cannot be 'mac'"),
        ("restart", {"arguments": 3}, "its arguments needs dict, not int"),
        ("restart", {"arguments": {"debugOptions": [1]}}, "its debugOptions needs str, not int"),
        ("completions", {"column": 1}, "it has no text"),
        ("setVariable", {"variablesReference": 1}, "it has no name"),
        ("gotoTargets", {"line": 1}, "it has no source"),
        ("gotoTargets", {"line": 1, "source": {}}, "it has no source.path"),
        ("setBreakpoints", {"source": {"path": "a\0"}}, r"its path cannot be 'a\x00'"),
        ("setBreakpoints", {"source": {"path": "\ud800"}}, r"its path cannot be '\ud800'"),
        (
            "setBreakpoints",
            {"source": SOURCE, "breakpoints": [{"line": 1}, {}]},
            "it has no breakpoints.line",
        ),
        ("setFunctionBreakpoints", {"breakpoints": [{}]}, "it has no breakpoints.name"),
        ("setExceptionBreakpoints", options(breakMode="x"), "its breakMode cannot be 'x'"),
        ("setExceptionBreakpoints", options(), "it has no exceptionOptions.breakMode"),
        (
            "setExceptionBreakpoints",
            options(breakMode="always", path=[{}]),
            "it has no exceptionOptions.path.names",
        ),
    ],
)
def test_a_malformed_request_is_told_why(command, arguments, reason):
    with pytest.raises(Malformed) as caught:
        checked(command, arguments)
    assert str(caught.value) == reason


def test_deep_nesting_does_not_exhaust_the_stack():
    nested = innermost = {}
    for _ in range(5000):
        nested = {"source": nested}
    found = checked("source", nested)
    while "source" in found:
        found = found["source"]
    assert found is innermost
