"""A stand-in for PyCharm's side of pydevd's protocol. The Python side is the real one.

It follows the IDE's rules where they could trip a debugger: which stop takes the view and which is
queued, one Resume or Pause per thread, what it decodes, and how it names variables.
"""

import contextlib
import itertools
import os
import random
import re
import socket
import sys
import threading
import traceback
from pathlib import Path
from urllib.parse import unquote_plus
from xml.etree import ElementTree

from harness.job import DEADLINE, EDITOR_TOOLS

RUN, THREAD_CREATED, THREAD_ENDED, PAUSE, RESUME = 101, 103, 104, 105, 106
STEP_INTO, STEP_OVER, STEP_OUT, STEP_INTO_MY_CODE = 107, 108, 109, 144
BREAKPOINT, CONSOLE_OUTPUT, EXCEPTION, EXIT, VERSION = 111, 116, 122, 129, 501
# TEST_PYDEVD names the folder of another release.
PYDEVD = Path(os.environ.get("TEST_PYDEVD") or EDITOR_TOOLS / "pydevd")


class DebuggerError(Exception):
    """An answer with an id from 900 to 999."""


def attribute(element, name, default=None):
    text = element.get(name)
    return default if text is None else unquote_plus(text)


def as_code(text):
    return text.replace("\n", "@LINE@")


def as_condition(text):
    return text and text.replace("\n", "@_@NEW_LINE_CHAR@_@").replace("\t", "@_@TAB_CHAR@_@")


class Variable:
    def __init__(self, stop, element, parent=None, temporary=None):
        self._stop, self._parent = stop, parent
        self.name = attribute(element, "name")
        self.shown_name = re.sub(r"\s*\([^(]*\)$", "", self.name)
        self.type = attribute(element, "type", "")
        self.value = attribute(element, "value", "").removeprefix(f"{self.type}: ")
        self.shape = attribute(element, "shape")
        self.is_container = element.get("isContainer") == "True"
        self.is_error = element.get("isErrorOnEval") == "True"
        self._path = [*parent._path, self.name] if parent else [temporary or self.name]

    @property
    def expression(self):
        if self._parent is None:
            return self._path[0]
        if self._parent.type in ("dict", "list", "tuple"):
            return f"{self._parent.expression}[{re.sub('^0+(?=.)', '', self.shown_name)}]"
        return f"{self._parent.expression}.{self.name}"

    def children(self):
        assert self.is_container, f"PyCharm cannot expand {self.name}"
        names = [name.replace("\t", "@_@TAB_CHAR@_@") for name in self._path]
        listed = self._stop.ask_xml(110, "FRAME", 0, *names)
        return {v.shown_name: v for v in (Variable(self._stop, e, self) for e in listed)}

    def set(self, text):
        found = self._stop.ask_xml(117, "FRAME", self.expression, as_code(text))
        return Variable(self._stop, found[0])

    def view_as_array(self, rows=-1, columns=-1, pattern="%"):
        """The cells that the classic viewer shows, by rows."""
        assert self.type in ("Tensor", "ndarray"), f"PyCharm offers no viewer for {self.type}"
        stop = self._stop
        where = (stop.thread.id, stop.frame, "FRAME", 0, self.expression)
        answer = stop.thread.process.ask(143, 0, 0, rows, columns, pattern, *where)
        shown = []
        for element in ElementTree.fromstring(answer):
            if element.tag == "row":
                shown.append([])
            elif element.tag == "var":
                shown[-1].append(Variable(stop, element).value)
        return shown

    def view_as_table(self, kind, *window):
        return self._stop.ask(211, self.expression, kind, *window)


class Stop:
    def __init__(self, thread, element):
        self.thread, self.thread_name = thread, thread.name
        self.reason = int(element.get("stop_reason"))
        self.message = attribute(element, "message")
        self.frames = [frame.get("id") for frame in element]
        self.frame = self.frames[0] if self.frames else None  # the selected one
        self.places = [(frame.get("file"), int(frame.get("line"))) for frame in element]
        self.stack = [(os.path.basename(path), line) for path, line in self.places]
        self.functions = [attribute(frame, "name") for frame in element]

    @property
    def line(self):
        return self.stack[0][1]

    def ask(self, command, *fields):
        return self.thread.process.ask(command, self.thread.id, self.frame, *fields)

    def ask_xml(self, command, *fields):
        return ElementTree.fromstring(self.ask(command, *fields))

    def watch(self, text, command=113, is_shortened=True):
        temporary = f"__py_debug_temp_var_{random.randrange(10**9)}"
        self.thread.temporaries.append((self, temporary))
        found = self.ask_xml(command, "FRAME", as_code(text), int(is_shortened), temporary)
        return Variable(self, found[0], temporary=temporary)

    def evaluate(self, text):
        return self.watch(text).value

    def variables(self):
        listed = (Variable(self, element) for element in self.ask_xml(114, "FRAME", 0))
        return {variable.shown_name: variable for variable in listed}

    def console(self, text):
        """What the console prints, or None if it waits for more lines."""
        ide = self.thread.process.ide
        before = len(ide.console)
        more, _ = (Variable(self, e) for e in self.ask_xml(121, "FRAME", as_code(text)))
        return None if more.value == "True" else ide.console[before:]

    def completions(self, prefix):
        return {attribute(element, "p0") for element in self.ask_xml(120, "FRAME", prefix)}


class Thread:
    def __init__(self, process, number, name):
        self.process, self.id, self.name = process, number, name
        self.stop = None
        self.temporaries = []

    def send(self, command, *fields):
        self.process.send(command, self.id, *fields)


class DebuggedProcess:
    def __init__(self, connection, ide):
        self.ide = ide
        self.connection = connection
        self.is_closed = False
        self._numbers = itertools.count(1, 2)
        self._answers = {}
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, command, *fields):
        with self.ide.changed:
            number = next(self._numbers)
            line = f"{command}\t{number}\t" + "\t".join(map(str, fields)) + "\n"
            self.connection.sendall(line.encode())
        return number

    def ask(self, command, *fields):
        number = self.send(command, *fields)
        self.ide.wait_for(lambda: number in self._answers, f"an answer to {command}")
        kind, payload = self._answers.pop(number)
        if 900 <= kind <= 999:
            raise DebuggerError(payload)
        return payload

    def serve(self):
        with contextlib.suppress(OSError), self.connection:
            self.send(VERSION, "0.1", "UNIX")
            rest = b""
            while received := self.connection.recv(1 << 20):
                *lines, rest = (rest + received).split(b"\n")
                with self.ide.changed:  # no user presses a key between lines that came together
                    for line in lines:
                        self._handle_line(line.decode())
                    self.ide.changed.notify_all()
        with self.ide.changed:
            self.is_closed = True
            self.ide.changed.notify_all()

    def _handle_line(self, line):
        command, number, payload = line.split("\t", 2)
        try:
            self._handle(int(command), int(number), unquote_plus(payload).strip())
        except OSError:
            raise
        except Exception:
            self.ide.faults.append(traceback.format_exc())

    def _handle(self, command, number, payload):
        if (command, number) == (VERSION, 1):
            self.ide.configure(self)
        elif number % 2:
            self._answers[number] = (command, payload)
        else:
            self.ide.handle_event(self, command, payload)


class PyCharm:
    def __init__(self, script=None, *markers):
        """Each marker is a name, or a pair of that and a condition."""
        self.changed = threading.Condition()
        self.processes, self.threads = [], {}
        self.shown = None  # the stop in the editor; None while the session counts as running
        self.queued = []  # breakpoints' stops that wait for the next Resume
        self.console = ""
        self.faults = []
        self._unseen = False
        self._breakpoints, self._cursor = {}, None
        self._exceptions = {"BaseException": (None, None, 0, 1, 0)}  # PyCharm's default
        self._order = random.Random(0)
        for marker in markers:
            name, condition = (marker, None) if isinstance(marker, str) else marker
            self.set_breakpoint(script, name, condition)
        self._server = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, daemon=True).start()

    def debug_button(self, follow_subprocesses=True, module="distdebug"):
        """The command line that PyCharm builds for a module configuration."""
        return [
            *(sys.executable, PYDEVD / "pydevd.py", "--module"),
            *(["--multiprocess"] if follow_subprocesses else []),
            *("--qt-support=auto", "--client", "127.0.0.1"),
            *("--port", str(self._server.getsockname()[1]), "--file", module),
        ]

    def close(self):
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()
        assert not self.faults, self.faults[0]

    # What the user sees

    def wait_for(self, condition, what):
        with self.changed:
            result = self.changed.wait_for(lambda: self.faults or condition(), DEADLINE)
        assert not self.faults, self.faults[0]
        assert result, f"timed out waiting for {what}; the threads are {self.names()}"
        return result

    def names(self):
        return [thread.name for thread in self.threads.values()]

    def next_stop(self):
        """Wait until the editor moves to a stop."""
        self.wait_for(lambda: self._unseen, "a stop")
        self._unseen = False
        return self.shown

    def stop_of(self, rank):
        def find():
            mine = (t for t in self.threads.values() if re.match(rf"rank {rank}( \(|$)", t.name))
            return next((thread.stop for thread in mine), None)

        return self.wait_for(find, f"rank {rank} to stop")

    def lines(self, ranks):
        return [self.stop_of(rank).line for rank in ranks]

    # What the user does

    def set_breakpoint(self, script, marker, condition=None, log=None, policy="THREAD"):
        place = (os.fspath(script), script.line(marker))
        self._breakpoints[place] = (policy, as_condition(condition), as_condition(log))
        self._send_to_all(BREAKPOINT, "python-line", *place, None, *self._breakpoints[place])

    def remove_breakpoint(self, script, marker):
        place = (os.fspath(script), script.line(marker))
        del self._breakpoints[place]
        self._send_to_all(112, "python-line", *place)

    def break_on(self, name, on_raise=0, on_termination=0, condition=None, ignore_libraries=0):
        self._exceptions[name] = (condition, None, on_raise, on_termination, ignore_libraries)
        self._send_to_all(EXCEPTION, f"python-{name}", *self._exceptions[name])

    def stop_breaking_on(self, name):
        del self._exceptions[name]
        self._send_to_all(123, f"python-{name}")

    def select(self, rank):
        self.shown = self.stop_of(rank)
        return self.shown

    def resume(self, hold_back=0):
        """Press Resume. Returns the threads whose command is held back, for the test to send."""
        if self.queued:
            self._show(self.queued.pop(0))
            return []
        self._leave_stop()
        return self._burst(RESUME, list(self.threads.values()), hold_back)

    def pause(self):
        assert self.shown is None, "Pause is greyed out while a stop is shown"
        self._burst(PAUSE, list(self.threads.values()))

    def press(self, command, *fields):
        thread = self._leave_stop()
        assert thread.stop is not None, "PyCharm sends a step only for a thread that is stopped"
        thread.send(command, *fields)

    def step(self, command=STEP_OVER):
        self.press(command)
        return self.next_stop()

    def smart_step_into(self, function, order=0):
        stop = self.shown
        offered = [attribute(each, "name") for each in stop.ask_xml(160, stop.line, stop.line)]
        assert function in offered, offered
        self.press(128, stop.frame, stop.line, function, order, stop.line, stop.line)
        return self.next_stop()

    def run_to_cursor(self, script, marker):
        self._cursor = (os.fspath(script), script.line(marker))
        self._send_to_all(BREAKPOINT, "python-line", *self._cursor, None, "NONE", None, None)
        return self.step(RESUME)

    # The IDE's own rules

    def configure(self, process):
        for place, settings in self._breakpoints.items():
            process.send(BREAKPOINT, "python-line", *place, None, *settings)
        for name, settings in self._exceptions.items():
            process.send(EXCEPTION, f"python-{name}", *settings)
        process.send(146, "CMD_SHOW_RETURN_VALUES", 0)
        process.send(RUN)

    def handle_event(self, process, command, payload):
        if command == THREAD_CREATED:
            found = ElementTree.fromstring(payload).find("thread")
            number = attribute(found, "id")
            thread = self.threads[number] = Thread(process, number, attribute(found, "name"))
            if self._suspends_all():
                thread.send(PAUSE)
        elif command == THREAD_ENDED:
            self.threads.pop(payload, None)
        elif command == PAUSE:
            found = ElementTree.fromstring(payload).find("thread")
            self._handle_stop(self.threads[attribute(found, "id")], found)
        elif command == RESUME and (thread := self.threads.get(payload.split("\t")[0])):
            thread.stop = None
        elif command == CONSOLE_OUTPUT:
            self.console += attribute(ElementTree.fromstring(payload).find("io"), "s")

    def _handle_stop(self, thread, element):
        if thread.stop is not None:
            return
        stop = thread.stop = Stop(thread, element)
        if stop.reason == BREAKPOINT:
            policy, _, log = self._breakpoints.get(stop.places[0], ("THREAD", None, None))
            if log:
                self.console += f"{stop.message}\n"
            if stop.places[0] == self._cursor:
                self._send_to_all(112, "python-line", *self._cursor)
                self._cursor = None
            if policy == "NONE":
                self._burst(RESUME, list(self.threads.values()))
                return
            if policy == "ALL":
                self._burst(PAUSE, [t for t in self.threads.values() if t.stop is None])
        if self.shown is None or stop.reason not in (PAUSE, BREAKPOINT):
            self._show(stop)
        elif stop.reason == BREAKPOINT:
            self.queued.append(stop)

    def _suspends_all(self):
        is_at_breakpoint = self.shown is not None and self.shown.reason == BREAKPOINT
        return is_at_breakpoint and "ALL" in self._breakpoints.get(self.shown.places[0], ())

    def _show(self, stop):
        self.shown, self._unseen = stop, True

    def _leave_stop(self):
        assert self.shown is not None, "steps and Resume are greyed out while no stop is shown"
        thread = self.shown.thread
        for each in self.threads.values():
            while each.temporaries:
                stop, name = each.temporaries.pop()
                if stop is each.stop:
                    stop.ask(115, "FRAME", as_code(f"try:\n  del {name}\nexcept:\n  pass"), 1)
        with self.changed:
            self.shown, self._unseen = None, False
        return thread

    def _burst(self, command, threads, hold_back=0):
        self._order.shuffle(threads)
        for thread in threads[hold_back:]:
            with contextlib.suppress(OSError):  # its process has ended
                thread.send(command)
        return threads[:hold_back]

    def _send_to_all(self, command, *fields):
        for process in self.processes:
            process.send(command, *fields)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self.processes.append(DebuggedProcess(self._server.accept()[0], self))
                threading.Thread(target=self.processes[-1].serve, daemon=True).start()
