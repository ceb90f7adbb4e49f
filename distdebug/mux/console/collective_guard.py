"""Lets an expression start a collective only when all of its group is about to. No I/O."""

from __future__ import annotations

from collections.abc import Set

from distdebug.diagnosis.mismatch import mismatch
from distdebug.model.calls import Call
from distdebug.model.messages.answers import Permission
from distdebug.model.ranks import name_ranks
from distdebug.model.wire import Reply


class CollectiveGuard:
    """Owns the collectives requested by one expression that several ranks run at once."""

    def __init__(self, ranks: Set[int], stopped: Set[int]) -> None:
        self._ranks = ranks
        self._stopped = stopped
        self._running = set(ranks)
        self._counts: dict[int, int | None] = {}
        self._waiting: dict[int, tuple[Call, bool, Reply]] = {}

    @property
    def is_over(self) -> bool:
        return not self._running

    def propose(
        self, rank: int, call: Call, is_quiet: bool, count: int | None, answer: Reply
    ) -> None:
        """A rank asks to start `call`. `answer` gets a Permission once that is decided.

        `is_quiet` means that none of the script's own collectives is under way in the group.
        `count` is how many collectives the rank has started there, if that is known.
        """
        self._counts[rank] = count
        if outside := set(call.members) - self._ranks:
            advice = "use `all:`"
            if running := outside - self._stopped:
                advice = f"{name_ranks(running, 'is', 'are')} not stopped in this session"
            reason = f"{call.name} is refused: it needs {name_ranks(outside)} too; {advice}"
            answer(Permission(False, reason))
        elif not call.group:  # ranks post sends and receives in any order, so none can wait here
            answer(Permission(True))
        else:
            self._waiting[rank] = (call, is_quiet, answer)
            self._decide()

    def leave(self, rank: int) -> None:
        self._running.discard(rank)
        self._waiting.pop(rank, None)
        self._decide()

    def cancel(self) -> None:
        self._settle(set(self._waiting), None)

    def _decide(self) -> None:
        for rank, (call, _, _) in list(self._waiting.items()):
            if rank not in self._waiting:
                continue
            here = {r: c for r, (c, _, _) in self._waiting.items() if c.group == call.group}
            if gone := set(call.members) - self._running:
                self._refuse(set(here), call, f"{name_ranks(gone)} did not start it")
            elif len(here) < len(call.members):
                continue
            elif busy := self._ahead(set(here)):
                reason = (
                    f"{name_ranks(busy, 'is', 'are')} in one of the program's own collectives, "
                    "which it would pair with; step the other ranks past that first"
                )
                self._refuse(set(here), call, reason)
            elif problem := mismatch(here):
                sides = {str(c): r for r, c in reversed(here.items())}
                calls = "; ".join(f"rank {r} has {text}" for text, r in list(sides.items())[:3])
                self._refuse(set(here), call, f"the ranks disagree on the {problem} ({calls})")
            else:
                self._settle(set(here), Permission(True))
        if self._waiting and self._waiting.keys() == self._running:
            self._settle(
                set(self._waiting), Permission(False, "refused: the ranks use different groups")
            )

    def _ahead(self, ranks: Set[int]) -> list[int]:
        counts = {rank: count for rank in ranks if (count := self._counts[rank]) is not None}
        least = min(counts.values(), default=0)
        return [rank for rank in ranks if not self._waiting[rank][1] or counts.get(rank, 0) > least]

    def _refuse(self, ranks: Set[int], call: Call, reason: str) -> None:
        self._settle(ranks, Permission(False, f"{call.name} is refused: {reason}"))

    def _settle(self, ranks: Set[int], permission: Permission | None) -> None:
        for rank in ranks:
            self._waiting.pop(rank)[2](permission)
