"""Every kind of request is answered, whatever is wrong with it, and the session goes on."""

import contextlib
import os

import pytest

from harness import Refused, wait_until

pytestmark = pytest.mark.full

LOOP = """
print("begun")
def turn(items):
    count = len(items)  # @first
    time.sleep(0.01)  # @second
while not os.path.exists("go"):
    turn([rank])
print("done")
"""
MISSING = object()
WRONG = [MISSING, None, True, -1, 10**30, 1.5, "", "x", "\ud800\0", [], [None], [[]], {}, {"x": 1}]
MOVES = ("next", "stepIn", "stepOut", "continue", "pause", "goto")
# Words of an answer that tell of a fault in distdebug, not in the request.
CRASH = "internal error"
REFUSED_ANYWAY = ("initialize", "attach", "launch", "noSuchRequest")


def spoilt(good):
    """Copies of `good` that each have one part, at any depth, wrong or missing."""
    if isinstance(good, dict):
        for name in good:
            yield from spoilt_in(good, name)
    elif isinstance(good, list):
        for index, item in enumerate(good):
            for wrong in [*WRONG[1:], *spoilt(item)]:
                yield [*good[:index], wrong, *good[index + 1 :]]


def spoilt_in(good, name):
    for wrong in [*WRONG, *spoilt(good[name])]:
        yield {k: v for k, v in {**good, name: wrong}.items() if v is not MISSING}


class Session:
    """Two debugged ranks in a loop, which are kept either stopped or running."""

    def __init__(self, job, editor, script, is_stopped):
        self.job, self.editor, self.script, self.is_stopped = job, editor, script, is_stopped
        editor.is_strict = False  # debugpy echoes what it is given
        editor.stops([0, 1])

    def good_requests(self):
        """Call it at a stop. In a running session its ids are then stale, as an editor's are."""
        editor, line = self.editor, self.script.line("second")
        thread, frame = editor.thread(0), editor.stack(0)[0]["id"]
        source = {"path": os.fspath(self.script)}
        scope = editor.request("scopes", frameId=frame)["scopes"][0]["variablesReference"]
        target = editor.request("gotoTargets", source=source, line=line)["targets"][0]["id"]
        move = {"threadId": thread, "singleThread": False}
        point = {"condition": "RANK < 0", "hitCondition": "1"}
        key_error = [{"names": ["Python Exceptions"]}, {"names": ["KeyError"]}]
        style = {"format": {"hex": False}}
        grid = "__import__('numpy').array(items)"
        window = {"rowOffset": 0, "colOffset": 0, "rows": 1, "cols": 1}
        return {
            "initialize": {"adapterID": "debugpy", "columnsStartAt1": True},
            "attach": {"justMyCode": True},
            "launch": {"program": source["path"]},
            "configurationDone": {},
            "threads": {},
            "distdebugStatus": {},
            "distdebugSettings": {
                "justMyCode": True,
                "showReturnValue": False,
                "variablePresentation": {"all": "group"},
                "rules": [{"module": "absent", "path": "/absent", "include": False}],
                "clientOS": "unix",
                "autoReload": {"enable": False},
                "maxExceptionStackFrames": 0,
                "resolveSymlinks": False,
                "pathMappings": [{"localRoot": "/absent", "remoteRoot": "/absent"}],
            },
            "stackTrace": {"threadId": thread, "startFrame": 0, "levels": 5, **style},
            "exceptionInfo": {"threadId": thread},
            "source": {"source": {"sourceReference": 1}, "sourceReference": 1},
            "modules": {"startModule": 0, "moduleCount": 1},
            "scopes": {"frameId": frame},
            "variables": {"variablesReference": scope, "start": 0, "count": 5, **style},
            "evaluate": {"expression": "items", "frameId": frame, "context": "repl", **style},
            "getArray": {"variableName": grid, "frameId": frame, "format": "%d", **window},
            "getTable": {
                "command": grid,
                "frameId": frame,
                "commandType": "SLICE",
                "parametersJson": {"start": 0, "end": 1, "format": "%d"},
            },
            "setVariable": {"variablesReference": scope, "name": "count", "value": "1", **style},
            "setExpression": {"expression": "count", "value": "1", "frameId": frame, **style},
            "completions": {"frameId": frame, "text": "ite", "column": 4, "line": 1},
            "stepInTargets": {"frameId": frame},
            "gotoTargets": {"source": source, "line": line},
            "goto": {"threadId": thread, "targetId": target},
            "setBreakpoints": {
                "source": source,
                "breakpoints": [{"line": line, "logMessage": "here", **point}],
                "lines": [line],
            },
            "setFunctionBreakpoints": {"breakpoints": [{"name": "absent", **point}]},
            "setExceptionBreakpoints": {
                "filters": ["uncaught"],
                "exceptionOptions": [{"path": key_error, "breakMode": "never"}],
            },
            "next": move,
            "stepIn": {**move, "targetId": None},
            "stepOut": move,
            "continue": move,
            "pause": {"threadId": thread},
            "noSuchRequest": {"threadId": thread},
        }

    def ask(self, command, arguments):
        """Returns why it was refused, or None. `arguments` need not be an object."""
        number = self.editor.send_as_is(command, arguments)
        answer = self.editor.take(
            lambda message: message.get("request_seq") == number,
            f"answer to {command} {arguments!r}",
        )
        assert CRASH not in answer.get("message", ""), (command, arguments)
        return None if answer["success"] else answer["message"]

    def stop_afresh(self):
        """Wherever the ranks are, bring both to the first line, and see that they answer there."""
        editor = self.editor
        editor.request("setFunctionBreakpoints", breakpoints=[])
        editor.request("setExceptionBreakpoints", filters=[])
        editor.set_breakpoints(self.script)
        editor.request("pause", threadId=editor.thread(0))
        wait_until(lambda: self.answer("all: RANK") == "rank 0: 0\nrank 1: 1", "both to stop")
        editor.set_breakpoints(self.script, "first")
        editor.resume()
        editor.stops([0, 1])
        assert [editor.line(rank) for rank in (0, 1)] == [self.script.line("first")] * 2
        assert editor.values(1)["items"] == "[1]"
        self.check_and_forget()

    def check_and_forget(self):
        """The editor searches all that it has received, which would grow slow here."""
        received, console = list(self.editor.received), self.editor.console
        self.editor.forget_all()
        answered = [each["request_seq"] for each in received if each["type"] == "response"]
        assert len(answered) == len(set(answered)), "a request was answered twice"
        assert CRASH not in console

    def answer(self, expression):
        with contextlib.suppress(Refused):
            return self.editor.request("evaluate", expression=expression, context="repl")["result"]

    def prepare(self):
        """Returns good arguments for each command, with the ranks in this session's state."""
        good = self.good_requests()
        if not self.is_stopped:
            self.editor.set_breakpoints(self.script)
            self.editor.resume()
        return good

    def send_every_bad(self, command):
        """Spoil each field in every way. Nothing may harm the session."""
        good = self.prepare()[command]
        for name in list(good):
            for index in range(len(list(spoilt_in(good, name)))):
                arguments = list(spoilt_in(good, name))[index]
                if self.ask(command, arguments) is None and command in MOVES:
                    self.stop_afresh()  # it was good enough to be carried out
                    good = self.prepare()[command]
                assert "ending" not in str(self.editor.names()), (command, arguments)
        refusal = self.ask(command, good)  # which also puts back what the bad ones have set
        assert "malformed" not in (refusal or "")
        if self.is_stopped and command != "source":  # whether there is one depends on the stack
            assert (refusal is not None) == (command in REFUSED_ANYWAY), (command, refusal)
        for arguments in [None, 3, "x", [1]]:
            self.ask(command, arguments)
        self.stop_afresh()

    def finish(self):
        assert self.editor.step(0) == self.script.line("second")
        self.editor.set_breakpoints(self.script)
        (self.script.path.parent / "go").touch()
        self.editor.resume()
        assert self.job.wait() == 0 and self.job.out.count("done") == 2


@pytest.fixture
def begin(plain, debug):
    sessions = []

    def begin(state):
        script = plain(LOOP)
        job, editor = debug(script, "first", ranks="all")
        sessions.append(Session(job, editor, script, state == "stopped"))
        return sessions[-1]

    yield begin
    assert not [each for each in sessions if CRASH in each.job.err + each.editor.console]


IN_BOTH_STATES = pytest.mark.parametrize("state", ["stopped", "running"])


@IN_BOTH_STATES
def test_a_session_outlives_every_kind_of_bad_request(begin, state):
    session = begin(state)
    for command in session.good_requests():
        session.send_every_bad(command)
    session.finish()


def test_a_step_goes_only_into_a_target_that_was_offered_at_this_stop(plain, debug):
    script = plain("""
        def inner():
            return 1
        def outer(value):
            return value  # @outer
        for _ in range(2):
            outer(inner())  # @call
    """)
    _, editor = debug(script, "call", ranks="all")
    editor.stops([0, 1])

    def assert_refused(rank, target):
        with pytest.raises(Refused, match="no such call to step into"):
            editor.request("stepIn", threadId=editor.thread(rank), targetId=target)
        assert editor.line(rank) == script.line("call")

    assert_refused(0, 0)
    targets = editor.request("stepInTargets", frameId=editor.stack(0)[0]["id"])["targets"]
    (outer,) = [target["id"] for target in targets if target["label"].startswith("outer")]
    for rank, target in [(0, -1), (0, 10**30), (1, outer)]:
        assert_refused(rank, target)
    assert editor.step(0, "stepIn", targetId=outer) == script.line("outer")
    editor.resume()
    editor.stops([0, 1])
    assert_refused(0, outer)


def test_line_numbers_in_a_request_for_function_breakpoints_are_ignored(begin):
    session = begin("stopped")
    answer = session.editor.request("setFunctionBreakpoints", breakpoints=[], lines=[1])
    assert answer == {"breakpoints": []}
    session.finish()


def test_a_restart_with_a_bad_launch_entry_is_refused_and_restarts_nothing(begin):
    session = begin("stopped")
    for entry in [3, [], {"debugOptions": 3}, {"pathMappings": [None]}]:
        assert "malformed" in session.ask("restart", {"arguments": entry})
    session.finish()
    assert session.job.out.count("begun") == 2


@IN_BOTH_STATES
def test_bad_arguments_do_not_change_what_restarting_and_leaving_do(begin, connect, state):
    session = begin(state)
    session.prepare()
    assert session.ask("restart", {"arguments": None, "distdebugStopOnEntry": "x"}) is None
    session.job.expect("begun", 4)
    session.stop_afresh()
    session.prepare()
    assert session.ask("disconnect", {"terminateDebuggee": "no", "restart": [1]}) is None
    session.editor.wait_closed()
    editor = connect(session.job.port).attach(session.script, "first")
    session = Session(session.job, editor, session.script, session.is_stopped)
    session.prepare()
    assert session.ask("terminate", "x") is None
    assert session.job.wait() == 143
