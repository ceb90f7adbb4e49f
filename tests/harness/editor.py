"""A DAP client that shares no code with the product."""

import contextlib
import json
import os
import re
import socket
import threading

from harness import schema
from harness.job import DEADLINE


class Refused(Exception):
    pass


class Editor:
    def __init__(self, reader, writer, connection=None):
        self._writer = writer
        self._connection = connection
        self._sequence = 0
        self._changed = threading.Condition()
        self._taken = set()
        self.received = []
        self.closed = False
        self.is_strict = True
        threading.Thread(target=self._read, args=(reader,), daemon=True).start()

    @classmethod
    def connect(cls, port, host="127.0.0.1"):
        return cls.over(socket.create_connection((host, port)))

    @classmethod
    def over(cls, connection):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return cls(connection.makefile("rb"), connection.makefile("wb"), connection)

    def send(self, command, /, **arguments):
        return self.send_as_is(command, arguments)

    def send_as_is(self, command, arguments):
        self._sequence += 1
        message = {"seq": self._sequence, "type": "request", "command": command}
        self.send_message({**message, "arguments": arguments})
        return self._sequence

    def send_message(self, message):
        body = json.dumps(message).encode()
        self._writer.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
        self._writer.flush()

    def response(self, sequence):
        message = self.take(lambda m: m.get("request_seq") == sequence, f"response {sequence}")
        if not message["success"]:
            raise Refused(message["message"])
        return message.get("body")

    def request(self, command, /, **arguments):
        return self.response(self.send(command, **arguments))

    def event(self, name, test=lambda body: True):
        """The oldest such event that has not been taken yet."""
        return self.take(lambda m: m.get("event") == name and test(m.get("body")), name).get(
            "body", {}
        )

    def events(self, name):
        return [m["body"] for m in list(self.received) if m.get("event") == name]

    @property
    def console(self):
        return "".join(body["output"] for body in self.events("output"))

    def expect_console(self, pattern):
        with self._changed:
            self._changed.wait_for(
                lambda: re.search(pattern, self.console) or self.closed, DEADLINE
            )
        assert re.search(pattern, self.console), f"no {pattern!r} in {self.console!r}"

    def attach(self, script=None, *points, filters=(), command="attach", abilities=(), **settings):
        abilities = dict(abilities, supportsInvalidatedEvent=True)
        self.request("initialize", adapterID="debugpy", **abilities)
        started = self.send(command, **settings)
        self.event("initialized")
        self.placed = self.set_breakpoints(script, *points) if script else []
        self.request("setExceptionBreakpoints", filters=list(filters))
        self.request("configurationDone")
        self.response(started)
        return self

    def set_breakpoints(self, script, *points):
        """Each point is a marker's name, or a pair of that and the breakpoint's options."""
        pairs = [(point, {}) if isinstance(point, str) else point for point in points]
        wanted = [{"line": script.line(name), **options} for name, options in pairs]
        source = {"path": os.fspath(script)}
        return self.request("setBreakpoints", source=source, breakpoints=wanted)["breakpoints"]

    def names(self):
        return [thread["name"] for thread in self.request("threads")["threads"]]

    def wait_for_name(self, pattern):
        while not any(re.fullmatch(pattern, name) for name in self.names()):
            self.event("thread")

    def thread(self, rank):
        threads = self.request("threads")["threads"]
        (found,) = [t["id"] for t in threads if re.fullmatch(rf"rank {rank}( \(.*)?", t["name"])]
        return found

    def stop(self, rank):
        thread = self.thread(rank)
        return self.event("stopped", lambda body: body["threadId"] == thread)

    def stops(self, ranks):
        return [self.stop(rank) for rank in ranks]

    def stack(self, rank):
        return self.request("stackTrace", threadId=self.thread(rank))["stackFrames"]

    def line(self, rank):
        return self.stack(rank)[0]["line"]

    def evaluate(self, rank, expression, context="repl"):
        frame = self.stack(rank)[0]["id"]
        answer = self.request("evaluate", expression=expression, frameId=frame, context=context)
        return answer["result"]

    def refusal(self, rank, expression, context="repl"):
        try:
            answer = self.evaluate(rank, expression, context)
        except Refused as refusal:
            return str(refusal)
        raise AssertionError(f"{expression} was answered: {answer}")

    def variables(self, rank, scope="Locals"):
        scopes = self.request("scopes", frameId=self.stack(rank)[0]["id"])["scopes"]
        return self.children(next(found for found in scopes if found["name"] == scope))

    def values(self, rank, scope="Locals"):
        return {name: found["value"] for name, found in self.variables(rank, scope).items()}

    def children(self, parent):
        listed = self.request("variables", variablesReference=parent["variablesReference"])
        return {variable["name"]: variable for variable in listed["variables"]}

    def expand_all(self, variables, depth):
        for name, variable in variables.items():
            if depth and variable["variablesReference"] and not name.endswith(" variables"):
                self.expand_all(self.children(variable), depth - 1)

    def step(self, rank, command="next", **arguments):
        """Step, and return the rank's new line. The focus must stay on it."""
        thread = self.thread(rank)
        self.forget_stops()
        self.request(command, threadId=thread, **arguments)
        stop = self.event("stopped", lambda body: not body["preserveFocusHint"])
        assert stop["threadId"] == thread
        return self.line(rank)

    def resume(self, rank=0):
        thread = self.thread(rank)
        self.forget_stops()
        self.request("continue", threadId=thread)

    def forget_stops(self):
        self._taken.update(i for i, m in enumerate(self.received) if m.get("event") == "stopped")

    def forget_all(self):
        with self._changed:
            self.received.clear()
            self._taken.clear()

    def wait_closed(self):
        with self._changed:
            assert self._changed.wait_for(lambda: self.closed, DEADLINE)

    def vanish(self):
        with contextlib.suppress(OSError):
            if self._connection:
                self._connection.shutdown(socket.SHUT_RDWR)
                self._connection.close()
            self._writer.close()

    def close(self):
        self.vanish()
        for message in self.received[-25:]:
            print("<-", json.dumps(message)[:300])
        answered = [m["request_seq"] for m in self.received if m["type"] == "response"]
        assert len(answered) == len(set(answered)), "a request was answered twice"
        wrong = {text for message in list(self.received) for text in schema.violations(message)}
        assert not (self.is_strict and wrong), f"against the protocol's schema: {wrong}"

    def take(self, test, what):
        def find():
            fresh = (i for i, m in enumerate(self.received) if i not in self._taken and test(m))
            return next(fresh, None)

        with self._changed:
            self._changed.wait_for(lambda: find() is not None or self.closed, DEADLINE)
            index = find()
        assert index is not None, f"no {what} came"
        self._taken.add(index)
        return self.received[index]

    def _read(self, reader):
        with contextlib.suppress(OSError), reader:
            while header := reader.readline():
                reader.readline()
                message = json.loads(reader.read(int(header.split(b":")[1])))
                with self._changed:
                    self.received.append(message)
                    self._changed.notify_all()
        with self._changed:
            self.closed = True
            self._changed.notify_all()
