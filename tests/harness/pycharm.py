"""A stand-in for PyCharm's side of its debugger protocol. The Python side is the real one."""

import contextlib
import itertools
import os
import queue
import socket
import sys
import threading
from urllib.parse import unquote
from xml.etree import ElementTree

from harness.job import DEADLINE, EDITOR_TOOLS

RUN, THREAD_CREATED, SUSPENDED, RESUME, STEP_OVER = 101, 103, 105, 106, 108
GET_VARIABLE, GET_FRAME = 110, 114
SET_BREAKPOINT, EVALUATE, SET_EXCEPTION_BREAKPOINT, VERSION = 111, 113, 122, 501


class Stop:
    def __init__(self, process, payload):
        thread = ElementTree.fromstring(payload).find("thread")
        self._process = process
        self._thread = thread.get("id")
        self._frame = thread[0].get("id")
        self.thread_name = process.thread_names[self._thread]
        self.stack = [
            (os.path.basename(unquote(f.get("file"))), int(f.get("line"))) for f in thread
        ]

    def evaluate(self, expression):
        answer = self._process.ask(EVALUATE, self._thread, self._frame, "FRAME", expression, "1")
        return unquote(ElementTree.fromstring(answer)[0].get("value"))

    def variables(self, *path):
        """The frame's, or the children of one."""
        question = (GET_VARIABLE, "FRAME", "-", *path) if path else (GET_FRAME, "FRAME", 0)
        answer = self._process.ask(question[0], self._thread, self._frame, *question[1:])
        return {v.get("name"): unquote(v.get("value", "")) for v in ElementTree.fromstring(answer)}

    def resume(self, command=RESUME):
        self._process.send(command, self._thread)


class DebuggedProcess:
    def __init__(self, connection, ide):
        self.thread_names = {}
        self._connection = connection
        self._numbers = itertools.count(1, 2)
        self._answers = queue.Queue()
        self._ide = ide

    def send(self, command, *fields):
        line = f"{command}\t{next(self._numbers)}\t" + "\t".join(map(str, fields)) + "\n"
        self._connection.sendall(line.encode())

    def ask(self, command, *fields):
        self.send(command, *fields)
        return self._answers.get(timeout=DEADLINE)

    def serve(self):
        with contextlib.suppress(OSError), self._connection, self._connection.makefile() as lines:
            self.send(VERSION, "1.1", "UNIX")
            for line in lines:
                command, _, payload = line.rstrip("\n").split("\t", 2)
                self._hear(int(command), unquote(payload))

    def _hear(self, command, payload):
        if command == VERSION:
            for path, line, condition in self._ide.breakpoints:
                self.send(SET_BREAKPOINT, "python-line", path, line, None, "NONE", condition, None)
            self.send(SET_EXCEPTION_BREAKPOINT, "python-BaseException", None, None, 0, 1, 0)
            self.send(RUN)
        elif command == THREAD_CREATED:
            thread = ElementTree.fromstring(payload).find("thread")
            self.thread_names[thread.get("id")] = unquote(thread.get("name"))
        elif command == SUSPENDED:
            self._ide.stops.put(Stop(self, payload))
        elif command in (EVALUATE, GET_VARIABLE, GET_FRAME):
            self._answers.put(payload)


class PyCharm:
    def __init__(self, script, *markers):
        """Each marker is a name, or a pair of that and a condition."""
        pairs = [(marker, None) if isinstance(marker, str) else marker for marker in markers]
        self.breakpoints = [(os.fspath(script), script.line(name), test) for name, test in pairs]
        self.processes = []
        self.stops = queue.Queue()
        self._server = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, daemon=True).start()

    def debug_button(self, follow_subprocesses=True):
        """The command line that PyCharm builds for a module configuration."""
        return [
            *(sys.executable, EDITOR_TOOLS / "pydevd/pydevd.py", "--module"),
            *(["--multiprocess"] if follow_subprocesses else []),
            *("--qt-support=auto", "--client", "127.0.0.1"),
            *("--port", str(self._server.getsockname()[1]), "--file", "distdebug"),
        ]

    def next_stop(self):
        return self.stops.get(timeout=DEADLINE)

    def close(self):
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self.processes.append(DebuggedProcess(self._server.accept()[0], self))
                threading.Thread(target=self.processes[-1].serve, daemon=True).start()
