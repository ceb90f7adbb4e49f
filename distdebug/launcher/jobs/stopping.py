"""Tells each rank to stop, once, and waits for those that clean up. The rest are soon killed."""

from __future__ import annotations

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass

from distdebug.aio import Tasks, first_of
from distdebug.diagnosis import clean_up
from distdebug.launcher.ranks import last_calls
from distdebug.launcher.ranks.table import Process, ProcessTable, State
from distdebug.model.messages.to_rank import GetSnapshot
from distdebug.model.ranks import name_ranks
from distdebug.model.snapshot import Snapshot
from distdebug.model.spec import JobSpec
from distdebug.model.wire import Reply
from distdebug.supervisor.processes import Processes

_EXIT_POLL_SECONDS = 0.01
_LOOKS_PER_SHORT_WAIT = 6
# Of the short wait. The ranks go first, so that they do not see their workers die and report it.
_RANKS_SHARE = 2 / 3


@dataclass
class _Told:
    """One process that has had its signal."""

    number: int
    at: float
    before: asyncio.Future[Snapshot | None]
    can_answer: bool  # False if the script has closed our channel
    cleaned_at: float  # when it was last seen cleaning up, or else when it was told
    asked: asyncio.Future[Snapshot | None] | None = None
    latest: Snapshot | None = None
    is_cleaning: bool = False
    is_killed: bool = False

    def see(self, now: Snapshot | None, has_ended: bool) -> clean_up.Sighting:
        earlier, self.latest = self.latest, now
        before = _answer(self.before) if self.can_answer else Snapshot()
        has_progressed = bool(earlier and now and earlier.progress != now.progress)
        return clean_up.Sighting(self.number, before, now, has_ended, has_progressed)


class Stopping:
    """Owns the end of one guardian's ranks, and of the ranks that they have started."""

    def __init__(
        self,
        spec: JobSpec,
        guardian: Processes,
        short_wait: float,
        find: Callable[[], tuple[ProcessTable, Process | None]],
        say: Callable[[str], None],
    ) -> None:
        """`short_wait` is the time in which everything ends if no rank cleans up.

        `find` gives the ranks, and their parent if they are the script's children.
        """
        self._grace = spec.grace or 0.0
        self._guardian = guardian
        self._short_wait = short_wait
        self._interval = short_wait / _LOOKS_PER_SHORT_WAIT
        self._find = find
        self._say = say
        self.hint = ""  # how the user can end the wait
        self._tasks = Tasks()
        self._told: dict[Process, _Told] = {}
        self._left_to_parent: set[Process] = set()  # the children that the script signals itself
        self._ending: asyncio.Task[None] | None = None
        self._watching: asyncio.Task[None] | None = None
        self._is_hurried = False
        self._has_announced = False

    @property
    def is_waiting(self) -> bool:
        return bool(self._living())

    def begin(self, number: int) -> None:
        """Begin to end every process, with this signal. Only the first call has an effect."""
        self._ending = self._ending or self._tasks.start(self._end(number))

    async def finish(self) -> None:
        """Return once the guardian has been told to end whatever is left."""
        self.begin(signal.SIGTERM)
        assert self._ending is not None
        await asyncio.wait([self._ending])

    async def stop_ranks(self, number: int) -> None:
        """End the ranks with this signal, and leave all other processes running."""
        before = await self._look_before(process for process in self._find()[0] if process.pid)
        self._guardian.tell(_pids(before), number)
        self._watch(before, number)
        await self.wait_for_clean_up()

    async def wait_for_ranks(self, number: int, send: Callable[[], None] | None = None) -> None:
        """End ranks that get this signal from their own launcher, once `send` has signalled that.

        Without `send`, the terminal has sent the signal already.
        """
        before = await self._look_before(process for process in self._find()[0] if process.pid)
        if send is not None:
            send()
        self._guardian.tell(_pids(before), None)
        self._watch(before, number)
        await self.wait_for_clean_up()

    def kill(self) -> None:
        """Wait for nobody."""
        self._guardian.end(0)
        self._is_hurried = True
        if cleaning := [process for process in self._living() if self._told[process].is_cleaning]:
            self._kill(cleaning)
            self._say(f"{_names(cleaning, 'was', 'were')} cut off while cleaning up")

    def before_signal_from_parent(self, child: Process, reply: Reply) -> None:
        """The script signals its child once `reply` is called, as mp.spawn does after a failure."""
        if child in self._left_to_parent:
            reply()
        elif self._ending is not None:
            self._tasks.start(_reply_once_gone(child, reply))  # the child has had our signal
        else:
            self._left_to_parent.add(child)
            self._tasks.start(self._let_parent_signal(child, reply))

    async def wait_for_clean_up(self) -> None:
        """Wait until each process that has had a signal is gone, or is not worth waiting for."""
        if self._watching is not None:
            await asyncio.wait([self._watching])

    # Signals

    async def _let_parent_signal(self, child: Process, reply: Reply) -> None:
        self._guardian.tell(_pids([child]), None)
        self._watch(await self._look_before([child]), signal.SIGTERM)
        reply()

    async def _end(self, number: int) -> None:
        began = time.monotonic()
        try:
            table, parent = self._find()
            everyone = {*table, *filter(None, [parent])} - self._left_to_parent
            before = await self._look_before(p for p in everyone if p.pid and _runs_script(p))
            frozen = []
            if parent in before and _would_die(parent, number, _answer(before[parent])):
                # The kernel would signal mp.spawn's children again as their parent dies.
                frozen = _pids([parent])
                self._guardian.tell(frozen, signal.SIGSTOP)
                del before[parent]
            self._guardian.tell(_pids(before), number)
            self._guardian.tell(_pids(p for p in everyone if not _runs_script(p)), signal.SIGTERM)
            self._watch(before, number)
            await self.wait_for_clean_up()
            self._guardian.tell(frozen, signal.SIGKILL)
        finally:
            left = began + self._short_wait - time.monotonic()
            self._guardian.end(max(left, self._short_wait * (1 - _RANKS_SHARE)))

    def _kill(self, processes: list[Process]) -> None:
        self._guardian.tell(_pids(processes), signal.SIGKILL)
        for process in processes:
            self._told[process].is_killed = True

    # Watching

    async def _look_before(
        self, processes: Iterable[Process]
    ) -> dict[Process, asyncio.Future[Snapshot | None]]:
        asked = {p: p.peer.ask(GetSnapshot(is_urgent=False), Snapshot) for p in processes}
        if asked:
            await asyncio.wait(asked.values(), timeout=self._interval)
        return asked

    def _watch(self, before: dict[Process, asyncio.Future[Snapshot | None]], number: int) -> None:
        now = time.monotonic()
        for process, answer in before.items():
            self._told[process] = _Told(number, now, answer, process.is_connected, cleaned_at=now)
        if self._watching is None or self._watching.done():
            self._watching = self._tasks.start(self._watch_until_over())

    async def _watch_until_over(self) -> None:
        while await self._wait(asyncio.sleep(self._interval)):
            if not await self._wait(self._look()):
                return
            now = time.monotonic()
            self._announce(now)
            self._end_overdue(now)

    async def _wait(self, work: Awaitable[None]) -> bool:
        """Wait for `work`, or until there is nobody to wait for. Returns whether there still is."""

        def goes_on() -> bool:
            is_over = self._is_hurried or self._guardian.gone.is_set()
            return not is_over and self.is_waiting

        async def until_over() -> None:
            while goes_on():
                await asyncio.sleep(_EXIT_POLL_SECONDS)

        await first_of(work, until_over())
        return goes_on()

    async def _look(self) -> None:
        """Ask each process what it is doing, and note which are cleaning up."""
        asked = {}
        for process in self._living():
            told = self._told[process]
            if told.asked is None or told.asked.done():
                told.asked = process.peer.ask(GetSnapshot(is_urgent=True), Snapshot)
            asked[process] = told.asked
        if fresh := [asked[process] for process in asked if self._told[process].before.done()]:
            await asyncio.wait(fresh, timeout=2 * self._interval)
        table, parent = self._find()
        answers = {
            process: _answer(asked[process]) for process in self._living() if process in asked
        }
        snapshots = last_calls.complete_snapshots(
            table, {p.rank: answer for p, answer in answers.items() if answer and p.is_rank}
        )
        seen = {}
        for process, answer in answers.items():
            latest = snapshots.get(process.rank) if process.is_rank else answer
            seen[process] = self._told[process].see(latest, process.state is State.EXITING)
        ranks = clean_up.cleaning_up({p.rank: seen[p] for p in seen if p.is_rank}, table.world_size)
        for process in seen:
            told = self._told[process]
            told.is_cleaning = (
                process.rank in ranks if process.is_rank else clean_up.is_leaving(seen[process])
            )
            # A parent's death would be a second signal to its children.
            if told.is_cleaning or (process is parent and ranks):
                told.cleaned_at = time.monotonic()

    def _living(self) -> list[Process]:
        return [
            p
            for p, told in self._told.items()
            if p.state is not State.EXITED and not told.is_killed
        ]

    def _announce(self, now: float) -> None:
        cleaning = [process for process in self._living() if self._told[process].is_cleaning]
        is_late = any(now >= self._announced_at(process) for process in cleaning)
        if is_late and not self._has_announced and self._grace > self._short_wait:
            self._has_announced = True
            self._say(
                f"waiting up to {self._grace:g} s for {_names(cleaning)} to clean up "
                f"(--grace){self.hint}"
            )

    def _announced_at(self, process: Process) -> float:
        """Later for a process that may only be shutting Python down, which torch makes slow."""
        told = self._told[process]
        is_shutting_down = process.state is State.EXITING and told.latest is None
        return told.at + self._short_wait * (2 if is_shutting_down else 1)

    def _end_overdue(self, now: float) -> None:
        reasons: dict[str, list[Process]] = {}
        for process in self._living():
            told = self._told[process]
            if now >= min(told.at + self._grace, told.cleaned_at + self._short_wait * _RANKS_SHARE):
                reasons.setdefault(self._why_cut_off(process), []).append(process)
        for reason, processes in reasons.items():
            self._kill(processes)
            if reason:
                self._say(f"{_names(processes, 'was', 'were')} cut off {reason}")

    def _why_cut_off(self, process: Process) -> str:
        """Empty for a process that is not in its clean-up."""
        told = self._told[process]
        if told.is_cleaning:
            return clean_up.out_of_time(self._grace)
        now = told.latest or Snapshot()
        was_awaited = told.cleaned_at >= told.at + self._short_wait
        if now.blocked_in and (now.is_unwinding or was_awaited):
            wait = f"{now.blocked_in.name} at {now.where}"
            return f"while cleaning up: {wait} cannot finish without the other ranks"
        if now.is_held and was_awaited and process.is_rank:
            return f"while cleaning up: it had stopped at {now.where}"
        return ""


async def _reply_once_gone(child: Process, reply: Reply) -> None:
    await child.peer.closed.wait()
    reply()


def _answer(asked: asyncio.Future[Snapshot | None]) -> Snapshot | None:
    return asked.result() if asked.done() else None


def _runs_script(process: Process) -> bool:
    """A child becomes a rank in the middle of its script."""
    return process.has_begun or process.info is not None


def _would_die(parent: Process, number: int, before: Snapshot | None) -> bool:
    """Whether a signal would end a parent that has no rank at once, with no clean-up."""
    survived = (*before.handled_signals, *before.ignored_signals) if before else ()
    return not parent.is_rank and number == signal.SIGTERM and number not in survived


def _pids(processes: Iterable[Process]) -> list[int]:
    return [process.pid for process in processes if process.pid is not None]


def _names(processes: list[Process], singular: str = "", plural: str = "") -> str:
    """Name the ranks. The parent is named only if it is alone, since it waits for them."""
    ranks = [process.rank for process in processes if process.is_rank]
    return name_ranks(ranks, singular, plural) if ranks else f"the parent {singular}".rstrip()
