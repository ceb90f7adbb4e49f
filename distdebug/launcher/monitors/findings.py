"""What follows a finding of any check: its report, a stop if there is a debugger, and failure."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Set

from distdebug.launcher.ranks.ownership import Ownership
from distdebug.launcher.ranks.table import Process
from distdebug.model.messages.answers import Stop
from distdebug.model.messages.from_rank import FindingSeen
from distdebug.model.wire import Reply
from distdebug.supervisor.blame import Failure


class Findings:
    """Owns a run's first finding, which ends the run."""

    def __init__(
        self,
        ownership: Ownership,
        can_stop: Callable[[], bool],
        say: Callable[[str], None],
        fail: Callable[[Failure], None],
    ) -> None:
        self.failure: Failure | None = None
        self.can_stop = can_stop
        self._can_end_ranks = ownership.can_end_ranks
        self._say = say
        self._fail = fail
        self._is_stopped = False

    def report(
        self, failure: Failure, held: Mapping[int, Reply], culprits: Set[int], text: str = ""
    ) -> None:
        """`held` are the ranks that wait for an answer. `text` says more than the headline."""
        if self.failure is not None:  # the job is ending over an earlier finding
            for reply in held.values():
                self.hold(reply)
            return
        self.failure = failure
        if not self.can_stop():
            if text:
                self._say(text)
            self._fail(failure)
            return
        self._is_stopped = True
        if text:
            sequel = "The job ends" if self._can_end_ranks else "The ranks go on, without `serve`,"
            self._say(f"{text}\n  {sequel} when you continue")
        else:
            sequel = "The job ends" if self._can_end_ranks else "The call runs, without `serve`,"
            self._say(f"{failure.headline}. {sequel} when you continue")
        for rank, reply in held.items():
            reply(Stop(is_culprit=rank in culprits or not culprits & held.keys()))

    def hold(self, reply: Reply) -> None:
        """Keep a rank that has reached a check after the finding from going on."""
        if self._is_stopped:
            reply(Stop(is_culprit=False))

    def handle_seen(self, process: Process, message: FindingSeen, reply: Reply) -> None:
        if self.failure is not None:
            self._fail(self.failure)
