"""The stepping rules, against a model of the ranks and of what the editor believes."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from distdebug.model.process_id import ProcessId, Role
from distdebug.model.snapshot import Frame, Operation, Snapshot
from distdebug.mux.stepping import rules as stepping
from distdebug.mux.stepping.effects import (
    RUN_TO_COMMUNICATION,
    Answer,
    Move,
    Say,
    ShowRunning,
    ShowStopped,
    Stop,
    ThreadKey,
)

WORLD = 3
ranks = st.integers(0, WORLD - 1)
threads = st.builds(ThreadKey, ranks.map(ProcessId.of_rank), st.sampled_from([0, 0, 0, 7]))
IN_BARRIER = Snapshot(blocked_in=Operation("barrier", "0", tuple(range(WORLD))))


def at(line, reason="step"):
    return Stop(reason, ("train.py", line))


class AnyOrder(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.rules_under_test = stepping.SteppingRules(WORLD)
        self.now = 0.0
        self.alive = set()
        self.dead = set()
        self.paused = {}  # the truth: thread to the time that it stopped
        self.shown = {}  # the editor's belief: thread to stop

    def apply(self, effects, is_request=False):
        answers = [i for i, effect in enumerate(effects) if isinstance(effect, Answer)]
        assert answers == ([0] if is_request else [])
        stops = [effect for effect in effects if isinstance(effect, ShowStopped)]
        assert not any(stop.focus for stop in stops[1:])
        for effect in effects:
            if isinstance(effect, Move):
                assert effect.thread.rank in self.alive
                if effect.command not in ("pause", "continue"):
                    assert effect.thread in self.paused
                if effect.command != "pause":
                    self.paused.pop(effect.thread, None)
            elif isinstance(effect, ShowStopped):
                assert effect.stop.in_collective or effect.thread in self.paused
                self.shown[effect.thread] = effect.stop
            elif isinstance(effect, ShowRunning):
                assert self.shown.pop(effect.thread, None) is not None

    def request(self, thread, effects):
        if effects[0].error is None:
            self.shown.pop(thread, None)  # an editor takes the thread that it moved for running
        self.apply(effects, is_request=True)

    @initialize(debugged=st.sets(ranks, min_size=1))
    def start(self, debugged):
        for rank in debugged:
            self.join(rank)

    @rule(rank=ranks)
    def join(self, rank):
        if rank not in self.alive | self.dead:
            self.alive.add(rank)
            self.apply(self.rules_under_test.rank_added(rank))

    @rule(
        thread=threads,
        line=st.integers(1, 3),
        reason=st.sampled_from(["step", "breakpoint", "exception", "pause"]),
    )
    def stop(self, thread, line, reason):
        if thread.rank in self.alive and thread not in self.paused:
            self.paused[thread] = self.now
            self.apply(self.rules_under_test.stopped(thread, at(line, reason), self.now))

    @rule(thread=threads)
    def jump(self, thread):
        self.paused.pop(thread, None)
        self.apply(self.rules_under_test.ran_on(thread))

    @rule(rank=ranks, thread_id=st.sampled_from([7, 7, None]))
    def end(self, rank, thread_id):
        if thread_id is None:
            self.alive.discard(rank)
            self.dead.add(rank)
        self.paused = {
            t: at
            for t, at in self.paused.items()
            if t.rank != rank or thread_id not in (None, t.id)
        }
        self.apply(self.rules_under_test.ended(ProcessId.of_rank(rank), thread_id, self.now))

    @rule(
        thread=threads, command=st.sampled_from(["next", "stepIn", "stepOut"]), alone=st.booleans()
    )
    def step(self, thread, command, alone):
        effects = self.rules_under_test.step(thread, command, alone, self.now)
        moved = {e.thread for e in effects if isinstance(e, Move) and e.command != "pause"}
        assert not alone or moved <= {thread}
        self.request(thread, effects)

    @rule(thread=threads, alone=st.booleans())
    def resume(self, thread, alone):
        self.request(thread, self.rules_under_test.resume(thread, alone, self.now))
        assert thread not in self.paused
        assert alone or not (self.paused or self.shown)

    @rule(thread=threads)
    def pause(self, thread):
        self.apply(self.rules_under_test.pause(thread, self.now), is_request=True)

    @rule(on=st.booleans())
    def lockstep(self, on):
        self.rules_under_test.set_lockstep(on)

    @rule(
        seconds=st.sampled_from([0.0, 0.3, 1.0, 3.0]),
        blocked=st.sets(ranks),
        answered=st.booleans(),
    )
    def watch(self, seconds, blocked, answered):
        self.now += seconds
        snapshots = {
            rank: IN_BARRIER
            if rank in blocked and ThreadKey.main(rank) not in self.paused
            else Snapshot()
            for rank in set(range(WORLD)) - self.dead
        }
        rules = self.rules_under_test
        self.apply(rules.observe(snapshots, self.now) if answered else rules.tick(self.now))
        for thread, since in self.paused.items():
            if self.now - since >= stepping.HOLD_BACK_SECONDS:
                assert thread in self.shown, "paused without the editor knowing"
                assert not self.shown[thread].in_collective

    @invariant()
    def the_rules_know_who_is_stopped(self):
        assert self.rules_under_test.stops.keys() == self.paused.keys()

    @invariant()
    def no_running_thread_looks_stopped(self):
        assert all(
            stop.in_collective or thread in self.paused for thread, stop in self.shown.items()
        )


AnyOrder.TestCase.settings = settings(max_examples=400, stateful_step_count=40)
TestAnyOrder = AnyOrder.TestCase


def stopped_at(*lines):
    rules = stepping.SteppingRules(len(lines))
    for rank in range(len(lines)):
        rules.rank_added(rank)
    for rank, line in enumerate(lines):
        rules.stopped(ThreadKey.main(rank), at(line, "breakpoint"), 0)
    return rules


def moves(effects):
    return [(effect.thread.rank, effect.command) for effect in effects if isinstance(effect, Move)]


def shown(effects):
    return [(e.thread.rank, e.focus) for e in effects if isinstance(e, ShowStopped)]


def test_only_ranks_on_the_same_line_step():
    assert moves(stopped_at(1, 2, 1).step(ThreadKey.main(2), "stepIn", False, 1)) == [
        (2, "stepIn"),
        (0, "stepIn"),
    ]


def test_a_rank_that_just_left_the_collective_is_not_advanced():
    rules = stopped_at(1, 1, 1)
    rules.step(ThreadKey.main(0), "next", False, 1)
    for rank in (1, 2):
        rules.stopped(ThreadKey.main(rank), at(2), 1)
    assert rules.observe({0: IN_BARRIER, 1: Snapshot(), 2: Snapshot()}, 1.1) == []
    assert shown(rules.stopped(ThreadKey.main(0), at(2), 1.2)) == [
        (0, True),
        (1, False),
        (2, False),
    ]


def test_a_breakpoint_that_only_a_needed_rank_hit_takes_the_focus():
    rules = stopped_at(1, 1, 1)
    rules.step(ThreadKey.main(0), "next", False, 1)
    rules.stopped(ThreadKey.main(2), at(9, "breakpoint"), 1)
    effects = rules.observe({0: IN_BARRIER, 1: IN_BARRIER, 2: Snapshot()}, 2)
    assert (moves(effects), shown(effects)) == ([], [(2, True)])
    assert effects[0] == Say(
        "rank 0 waits in barrier for rank 2, which has stopped on a breakpoint at train.py:9"
    )


def test_an_advanced_rank_passes_breakpoints_and_says_so():
    rules = stopped_at(1, 2, 2)
    snapshots = {0: IN_BARRIER, 1: Snapshot(), 2: Snapshot(entered=("0",))}
    rules.step(ThreadKey.main(0), "next", False, 1)
    assert moves(rules.observe(snapshots, 1)) == [(1, RUN_TO_COMMUNICATION)]
    rules.stopped(ThreadKey.main(1), at(3, "breakpoint"), 1)
    assert rules.observe(snapshots, 1) == [
        Say("rank 1 passed a breakpoint at train.py:3 on the way"),
        Move(ThreadKey.main(1), RUN_TO_COMMUNICATION),
    ]


def test_a_wait_that_cannot_be_named_is_still_explained():
    rules = stopped_at(1, 2)
    rules.step(ThreadKey.main(0), "next", False, 1)
    (said,) = rules.observe({0: Snapshot(), 1: Snapshot()}, 9)
    assert said.text.endswith("held until you continue: rank 1")


def test_a_held_thread_of_the_same_rank_is_named():
    rules = stopped_at(1)
    rules.stopped(ThreadKey(ProcessId.of_rank(0), 7), at(5, "breakpoint"), 0)
    rules.step(ThreadKey.main(0), "next", False, 1)
    (said,) = rules.observe({0: Snapshot()}, 9)
    assert said.text.endswith("held until you continue: another of its threads")


def test_a_background_threads_wait_advances_no_one():
    rules = stopped_at(1, 2)
    rules.step(ThreadKey.main(0), "next", False, 1)
    listening = Snapshot(other_waits=(Operation("recv", "", (1,)),))
    assert rules.observe({0: listening, 1: Snapshot()}, 2) == []


def test_a_true_deadlock_is_not_put_down_to_the_debugger():
    rules = stopped_at(1, 1)
    rules.step(ThreadKey.main(0), "next", False, 1)
    snapshots = {rank: Snapshot(blocked_in=Operation("recv", "", (1 - rank,))) for rank in (0, 1)}
    assert rules.observe(snapshots, 9) == [
        Say("rank 0 waits in recv for rank 1, not for the debugger")
    ]


def test_an_advanced_rank_that_was_not_needed_after_all_is_paused():
    rules = stopped_at(1, 2, 2)
    rules.step(ThreadKey.main(0), "next", False, 1)
    rules.observe({0: IN_BARRIER, 1: Snapshot(), 2: Snapshot()}, 1)
    rules.stopped(ThreadKey.main(1), at(3), 2)
    assert moves(rules.stopped(ThreadKey.main(0), at(3), 2)) == []
    assert moves(rules.tick(3)) == [(2, "pause")]


def worker_stopped_on(line, rules, rank=0):
    worker = ThreadKey(ProcessId(Role.WORKER, rank, 1, 100 + rank), 7)
    rules.stopped(worker, at(line, "breakpoint"), 0)
    return worker


def moved_threads(effects):
    return [effect.thread for effect in effects if isinstance(effect, Move)]


def test_workers_and_ranks_on_one_line_do_not_step_together():
    for leads in ("worker", "rank"):
        rules = stopped_at(1, 1)
        workers = [worker_stopped_on(1, rules, rank) for rank in (0, 1)]
        expected = workers[:1] if leads == "worker" else [ThreadKey.main(0), ThreadKey.main(1)]
        assert moved_threads(rules.step(expected[0], "next", False, 1)) == expected


def test_a_step_that_waits_for_data_hands_the_focus_to_the_stopped_worker():
    rules = stopped_at(1)
    worker = worker_stopped_on(5, rules)
    rules.step(ThreadKey.main(0), "next", False, 1)
    loading = Snapshot(stack=(Frame("dataloader.py", 9, "_try_get_data", True),))
    effects = rules.observe({0: loading}, 2)
    assert [e.thread for e in effects if isinstance(e, ShowStopped) and e.focus] == [worker]
    assert moved_threads(effects) == []


def test_a_worker_that_exits_leaves_its_rank_debugged():
    rules = stopped_at(1)
    rules.ended(worker_stopped_on(5, rules).process, None, 1)
    assert moves(rules.step(ThreadKey.main(0), "next", False, 2)) == [(0, "next")]
