"""Every faulty program gets the right culprit and line, and no healthy one is called deadlocked."""

import pytest

from harness import GALLERY, Script
from harness.backends import FORK
from harness.versions import NEEDS_RECORDER, needs_torch

FAULTY, HEALTHY = Script(GALLERY / "faulty.py"), Script(GALLERY / "healthy.py")
QUICK = ("only_on_rank_zero", "pipeline_with_a_microbatch_missing", "holds_the_gil", "checkpoint")
NEEDS = {
    **dict.fromkeys(("uneven_batches", "dtensor_printed_on_one_rank"), NEEDS_RECORDER),
    **dict.fromkeys(("slow_loader", "asynchronous_and_late", "missing_from_ddp"), NEEDS_RECORDER),
    **dict.fromkeys(("asleep_in_backward", "indexes_behind_ddp"), NEEDS_RECORDER),
    "missing_from_a_first_functional_collective": NEEDS_RECORDER,
    "fsdp2_with_tensor_parallelism": needs_torch(2, 6, reason="has no FSDP2 on the CPU"),
}
# NCCL has no tags, no recv from any rank, and no transfers from two threads at once.
ONLY_ON_GLOO = ("other_tag", "receive_from_anyone", "a_thread_ends_the_cycle")
BOTH, NCCL = ("gloo", "nccl", "nccl2"), ("nccl", "nccl2")


def fork_unless_quick(name):
    """The QUICK programs start their ranks in the default way, so that both ways are diagnosed."""
    return [] if name in QUICK else FORK


def cases(*rows, on=BOTH, in_ci=BOTH):
    """`in_ci` names the backends on which CI runs these rows."""

    def marks_of(name, backend):
        if backend != "gloo":
            marks = [pytest.mark.nccl, pytest.mark.full]
        else:
            marks = [
                *([] if name in QUICK else [pytest.mark.full]),
                *filter(None, [NEEDS.get(name)]),
            ]
        is_in_ci = backend in in_ci or (backend == "gloo" and name in QUICK)
        return marks if is_in_ci else [*marks, pytest.mark.exhaustive]

    return [
        pytest.param(backend, *row, id=f"{backend}-{row[0]}", marks=marks_of(row[0], backend))
        for row in rows
        for backend in on
        if backend == "gloo" or row[0] not in ONLY_ON_GLOO
    ]


FAULTS = [
    *cases(
        ("other_operation", 4, "deadlock", [1], "ranks 0,2-3 wait in all_reduce at faulty.py"),
        ("other_root", 3, "deadlock", [2], "broadcast with root 2"),
        ("other_operation_after_transfers", 3, "deadlock", [2], "rank 2 is in barrier"),
        ("uneven_batches", 3, "deadlock", [1], "ranks 0,2 wait in barrier"),
        ("dtensor_printed_on_one_rank", 3, "deadlock", [0], "rank 0 is in all_gather"),
        ("all_receive_first", 3, "deadlock", [0, 1, 2], "rank 2 waits in recv from rank 0"),
        ("other_tag", 3, "deadlock", [0, 1], "recv from rank 0 (tag 1)"),
        ("pipeline_with_a_microbatch_missing", 3, "deadlock", [0, 1, 2], "recv from rank 2"),
        ("asynchronous_and_late", 2, "straggler", [0], "rank 1 waits in all_reduce"),
        ("holds_the_gil", 2, "straggler", [1], "may hold the GIL"),
    ),
    *cases(
        ("only_on_rank_zero", 3, "deadlock", [0], "; rank 0 is in all_reduce at"),
        ("other_order", 3, "deadlock", [2], "rank 2 is in barrier"),
        ("on_a_joined_thread", 3, "deadlock", [0], "rank 0 is in barrier"),
        ("mesh_in_a_cycle", 4, "deadlock", [0, 1, 2, 3], "all_reduce among ranks 0,2"),
        ("mesh_with_a_sleeper", 4, "straggler", [3], "ranks 0-1 wait in all_reduce"),
        ("pipeline_with_a_slow_stage", 4, "straggler", [1], "rank 3 waits in recv from rank 2"),
        ("slow_loader", 3, "straggler", [1], "rank 1 is outside communication"),
        ("late_for_a_broadcast", 4, "straggler", [3], "in broadcast"),
        ("never_reaches_init", 3, "straggler", [1], "rank 1 has not reached it"),
        ("skips_a_new_group", 3, "straggler", [2], "in new_group"),
        ("stopped_by_a_signal", 2, "straggler", [1], "rank 1 is stopped by a signal"),
        ("stuck_at_exit", 3, "straggler", [1], "rank 1 is stuck in exit"),
        in_ci=["gloo"],
    ),
    *cases(
        ("missing_from_ddp", 2, "straggler", [1], "rank 0 waits in"),
        ("missing_from_a_first_functional_collective", 2, "straggler", [1], "rank 0 waits in"),
        ("missing_from_a_first_batch", 2, "straggler", [1], "rank 0 waits in"),
        ("asleep_in_backward", 2, "straggler", [1], FAULTY.place("waits_for_backward")),
        ("skipped_in_another_group", 2, "deadlock", [0, 1], "rank 1 waits in barrier among"),
        ("groups_in_opposite_orders", 2, "deadlock", [0, 1], "wait in all_reduce among"),
        ("both_receive_before_they_send", 2, "deadlock", [0, 1], "rank 1 waits in recv from"),
        ("saves_behind_a_collective", 3, "straggler", [1], "ranks 0,2 wait in all_reduce"),
        ("late_for_an_executors_work", 2, "straggler", [1], "rank 0 waits in all_reduce"),
        ("indexes_behind_ddp", 2, "straggler", [1], "rank 0 waits in"),
        in_ci=NCCL,
    ),
    *cases(
        ("late_for_destroy", 2, "straggler", [1], "rank 0 waits in destroy_process_group"),
        ("one_more_before_destroy", 2, "deadlock", [0, 1], "rank 1 waits in destroy_process_group"),
        ("fills_the_launch_queue", 2, "straggler", [1], "rank 0 waits in all_reduce"),
        ("skips_an_uneven_all_gather", 2, "straggler", [1], "rank 0 waits in all_gather"),
        ("other_operation_with_two_backends", 3, "deadlock", [2], "rank 2 is in broadcast"),
        ("late_on_a_side_stream", 2, "straggler", [1], "rank 0 waits in all_reduce"),
        on=NCCL,
    ),
]


@pytest.mark.parametrize(
    ("backend", "name", "size", "kind", "culprits", "words"), FAULTS, indirect=["backend"]
)
def test_a_faulty_program(backend, launch, status, name, size, kind, culprits, words):
    # On NCCL, new_group may leave the wait to the group's first collective.
    accepted = [words, *(["in barrier"] if backend.on_gpu and name == "skips_a_new_group" else [])]
    job = launch("-n", size, *fork_unless_quick(name), "--hang-after", 3, FAULTY, name)
    job.expect(
        rf"distdebug: {kind}: (?!.*(has not reached|starting))|rank 1 has not reached it.*faulty"
    )

    def is_settled(found):  # on a loaded machine, healthy ranks are slow to exit too
        exiting = [rank for rank in found["ranks"] if rank["state"] == "exiting"]
        return any(each in found["verdict"]["summary"] for each in accepted) and len(exiting) <= 1

    found = status(is_settled)
    assert (found["verdict"]["kind"], found["verdict"]["culprits"]) == (kind, culprits)
    if name != "stopped_by_a_signal":  # no stack can be had from it
        culprit = found["ranks"][culprits[0]]
        assert (culprit["file"], culprit["line"]) == (str(FAULTY.path), FAULTY.line(name))
    assert job.process.poll() is None
    assert "warning" not in job.err
    assert kind == "deadlock" or "deadlock" not in job.err


HEALTHY_PROGRAMS = [
    *cases(
        ("uneven_transfer_counts", 4),
        ("checkpoint", 2),
        ("slow_start", 2),
        ("ddp", 2),
        ("fsdp2_with_tensor_parallelism", 4),
        ("ranks_that_pass_a_broadcast", 4),
        ("legal_differences", 3),
        ("asynchronous_in_any_order", 3),
        ("joins_a_second_time", 2),
        ("computes_beside_a_collective", 2),
        ("a_thread_ends_the_cycle", 2),
        ("receive_from_anyone", 3),
        in_ci=[],
    ),
    *cases(
        ("receives_early_and_saves", 2),
        ("receives_early_and_reads_a_slow_result", 2),
        ("overlaps_two_groups", 3),
        ("pipeline", 3),
        ("gathers_objects_behind_a_busy_gpu", 2),
        ("destroys_while_handling_an_error", 2),
        in_ci=NCCL,
    ),
    *cases(("reduces_on_side_streams", 3), on=NCCL),
]
CHECKED = pytest.param(["--check-collectives"], id="checked")


@pytest.mark.parametrize("options", [pytest.param([], id="watched"), CHECKED])
@pytest.mark.parametrize(("backend", "name", "size"), HEALTHY_PROGRAMS, indirect=["backend"])
def test_a_healthy_program(backend, run, name, size, options):
    job = run("-n", size, *fork_unless_quick(name), *options, HEALTHY, name)
    assert job.out.count("finished") == size
    assert_no_report(job)


def assert_no_report(job):
    assert "distdebug:" not in job.err.replace("distdebug: warning: this torch is too old", "")


def left_out_of_ci(size):
    """The healthy programs of that size that CI does not run alone on gloo, and this torch can."""
    return [
        case.values[1]
        for case in HEALTHY_PROGRAMS
        if (case.values[0], case.values[2]) == ("gloo", size)
        and any(mark.name == "exhaustive" for mark in case.marks)
        and not any(mark.name == "skipif" and mark.args[0] for mark in case.marks)
    ]


@pytest.mark.full
@pytest.mark.parametrize("size", sorted({case.values[2] for case in HEALTHY_PROGRAMS}))
def test_the_other_healthy_programs_one_after_another(launch, size):
    """Importing torch is most of a job's cost, so these share jobs, which run side by side."""
    # These make and end the group. Joining again can hang while a DDP model holds the old one.
    order = {"slow_start": -2, "joins_a_second_time": -1, "destroys_while_handling_an_error": 1}
    names = sorted(left_out_of_ci(size), key=lambda name: order.get(name, 0))
    jobs = [
        launch("-n", size, *FORK, *options, HEALTHY, *names)
        for options in ([], ["--check-collectives"])
    ]
    for job in jobs:
        for name in names:
            job.expect(f"running {name}\n", size)
        assert job.wait() == 0
        assert job.out.count("finished") == size
        assert_no_report(job)


@pytest.mark.parametrize(
    ("backend", "name"), cases(("backlog",), ("replays_a_graph",), on=NCCL), indirect=["backend"]
)
def test_a_gpu_that_works_while_its_host_waits_is_not_hung(backend, run, name):
    job = run("-n", 2, *FORK, "--exit-on-hang", "--hang-after", 6, HEALTHY, name)
    assert job.out.count("finished") == 2
    assert "distdebug:" not in job.err
