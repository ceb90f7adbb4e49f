"""A stand-in for the DAP client of JetBrains' IDEs, which has one state for the whole session."""

import bisect


class JetBrainsClient:
    """Drives an `Editor` as the IDE would. It reads events only when a test waits for something."""

    def __init__(self, editor, script, *points, **settings):
        self.editor = editor.attach(script, *points, abilities={"clientID": "pycharm"}, **settings)
        self.is_suspended = False
        self.queued = []  # what arrived while suspended: Resume shows these first
        self.threads = []
        self.stacks = {}
        self.stop = self.shown = None

    @property
    def place(self):
        """The name of the thread that is shown, and its line."""
        return self.shown["name"], self.stacks[self.shown["id"]][0]["line"]

    def wait_for_stop(self):
        """Returns the place that the IDE shows next."""
        before = self.stop
        while not self.is_suspended or self.stop is before:
            self._handle(self.editor.take(_changes_state, "stop"))
        return self.place

    def catch_up(self):
        """Handle every event that has been sent so far."""
        barrier = self.editor.send("threads")
        while True:
            message = self.editor.take(
                lambda m: _changes_state(m) or m.get("request_seq") == barrier, "answer"
            )
            if message["type"] == "response":
                return
            self._handle(message)

    def resume(self):
        self.catch_up()
        if self.queued:
            self._show(self.queued.pop(0))
        else:
            self._move("continue", self.threads[0]["id"])

    def step(self, thread=None):
        """A refusal is not shown."""
        self.catch_up()
        self._move("next", thread or self.shown["id"])

    def pause(self):
        self.editor.request("pause", threadId=self.threads[0]["id"])

    def _move(self, command, thread):
        assert self.is_suspended, "the IDE offers this only while it is suspended"
        self.is_suspended = False
        number = self.editor.send(command, threadId=thread)
        self.editor.take(lambda m: m.get("request_seq") == number, "answer")

    def _handle(self, message):
        event, body = message["event"], message["body"]
        if event == "continued":
            self.is_suspended &= not body.get("allThreadsContinued", True)
        elif self.is_suspended:
            self.queued.append(body if event == "stopped" else self.stop)
        elif event == "stopped":
            self._show(body)

    def _show(self, stop):
        self.is_suspended, self.stop = True, stop
        self.threads = self.editor.request("threads")["threads"]
        ids = [thread["id"] for thread in self.threads]
        index = bisect.bisect_left(ids, stop["threadId"])
        self.shown = self.threads[index if ids[index : index + 1] == [stop["threadId"]] else 0]
        self.stacks = {
            number: self.editor.request("stackTrace", threadId=number)["stackFrames"]
            for number in ids
        }


def _changes_state(message):
    return message.get("event") in ("stopped", "continued", "thread")
