"""Every faulty program gets the right culprit and line, and no healthy one is called deadlocked."""

from pathlib import Path

import pytest

from harness import Script
from harness.versions import NEEDS_RECORDER, needs_torch

GALLERY = Path(__file__).parents[1] / "gallery"
FAULTY, HEALTHY = Script(GALLERY / "faulty.py"), Script(GALLERY / "healthy.py")
QUICK = ("only_on_rank_zero", "pipeline_with_a_microbatch_missing", "holds_the_gil", "checkpoint")
NEEDS = {
    **dict.fromkeys(("uneven_batches", "dtensor_printed_on_one_rank"), NEEDS_RECORDER),
    **dict.fromkeys(("slow_loader", "asynchronous_and_late"), NEEDS_RECORDER),
    "fsdp2_with_tensor_parallelism": needs_torch(2, 6, reason="has no FSDP2 on the CPU"),
}


def cases(*rows, marks=(pytest.mark.full,)):
    def marks_of(name):
        return [*(() if name in QUICK else marks), *([NEEDS[name]] if name in NEEDS else [])]

    return [pytest.param(*row, id=row[0], marks=marks_of(row[0])) for row in rows]


@pytest.mark.parametrize(
    ("name", "size", "kind", "culprits", "words"),
    cases(
        ("other_operation", 4, "deadlock", [1], "ranks 0,2-3 wait in all_reduce at faulty.py"),
        ("only_on_rank_zero", 3, "deadlock", [0], "; rank 0 is in all_reduce at"),
        ("other_root", 3, "deadlock", [2], "broadcast with root 2"),
        ("other_order", 3, "deadlock", [2], "rank 2 is in barrier"),
        ("other_operation_after_transfers", 3, "deadlock", [2], "rank 2 is in barrier"),
        ("on_a_joined_thread", 3, "deadlock", [0], "rank 0 is in barrier"),
        ("uneven_batches", 3, "deadlock", [1], "ranks 0,2 wait in barrier"),
        ("dtensor_printed_on_one_rank", 3, "deadlock", [0], "rank 0 is in all_gather"),
        ("all_receive_first", 3, "deadlock", [0, 1, 2], "rank 2 waits in recv from rank 0"),
        ("other_tag", 3, "deadlock", [0, 1], "recv from rank 0 (tag 1)"),
        ("pipeline_with_a_microbatch_missing", 3, "deadlock", [0, 1, 2], "recv from rank 2"),
        ("mesh_in_a_cycle", 4, "deadlock", [0, 1, 2, 3], "all_reduce among ranks 0,2"),
        ("mesh_with_a_sleeper", 4, "straggler", [3], "ranks 0-1 wait in all_reduce"),
        ("pipeline_with_a_slow_stage", 4, "straggler", [1], "rank 3 waits in recv from rank 2"),
        ("slow_loader", 3, "straggler", [1], "rank 1 is outside communication"),
        ("late_for_a_broadcast", 4, "straggler", [3], "in broadcast"),
        ("asynchronous_and_late", 2, "straggler", [0], "rank 1 waits in all_reduce"),
        ("never_reaches_init", 3, "straggler", [1], "rank 1 has not reached it"),
        ("skips_a_new_group", 3, "straggler", [2], "in new_group"),
        ("holds_the_gil", 2, "straggler", [1], "may hold the GIL"),
        ("stopped_by_a_signal", 2, "straggler", [1], "rank 1 is stopped by a signal"),
        ("stuck_at_exit", 3, "straggler", [1], "rank 1 is stuck in exit"),
    ),
)
def test_a_faulty_program(launch, status, name, size, kind, culprits, words):
    job = launch("-n", size, "--hang-after", 3, FAULTY, name)
    job.expect(
        rf"distdebug: {kind}: (?!.*(has not reached|starting))|rank 1 has not reached it.*faulty"
    )

    def is_settled(found):  # on a loaded machine, healthy ranks are slow to exit too
        exiting = [rank for rank in found["ranks"] if rank["state"] == "exiting"]
        return words in found["verdict"]["summary"] and len(exiting) <= 1

    found = status(is_settled)
    assert (found["verdict"]["kind"], found["verdict"]["culprits"]) == (kind, culprits)
    if name != "stopped_by_a_signal":  # no stack can be had from it
        culprit = found["ranks"][culprits[0]]
        assert (culprit["file"], culprit["line"]) == (str(FAULTY.path), FAULTY.line(name))
    assert job.process.poll() is None
    assert "warning" not in job.err
    assert kind == "deadlock" or "deadlock" not in job.err


@pytest.mark.parametrize("options", [[], ["--check-collectives"]], ids=["watched", "checked"])
@pytest.mark.parametrize(
    ("name", "size"),
    cases(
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
        marks=(pytest.mark.full, pytest.mark.exhaustive),
    ),
)
def test_a_healthy_program(run, name, size, options):
    job = run("-n", size, *options, HEALTHY, name)
    assert job.out.count("finished") == size
    assert "distdebug:" not in job.err.replace("distdebug: warning: this torch is too old", "")
