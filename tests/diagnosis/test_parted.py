"""Real jobs whose ranks have parted get the guilty rank and line, in the words that come first."""

import json
import re

import pytest

from harness import GALLERY, Script
from harness.backends import FORK, ON_A_GPU, STAND_IN_ONLY
from harness.versions import NEEDS_RECORDER, needs_torch

pytestmark = [pytest.mark.full, NEEDS_RECORDER]

PARTED = Script(GALLERY / "parted.py")
NEEDS_FSDP2 = ("idle_expert", "fewer_validation_batches", "saves_on_rank_zero")
ROWS = [  # the program, its size, the backends on which CI runs it, and what its report says
    ("skips_a_batch", 3, "gloo nccl", "rank 2 ran the backward at {} nine times, the others ten"),
    ("one_barrier_more", 2, "gloo nccl2", "rank 0's barrier at {} paired with rank 1's barrier"),
    ("idle_expert", 2, "gloo", "rank 1 did not gather `experts.1`.* at {}"),
    ("own_group_only", 4, "gloo", r"ranks 0,3 passed \[0, 3\] to their first `new_group` at {}"),
    ("shares_a_group_with_a_thread", 2, "gloo", "two threads share group 0.* at {} on the thread"),
    ("receives_on_another_group", 2, "nccl", "send to rank 1 at {} is on group 1, but rank 1's"),
    (
        "one_microbatch_short",
        2,
        "gloo nccl",
        # The report says "has ended" if rank 1 exits before rank 0 begins to wait.
        "rank 1 (ran to its end|has ended); its last call was send to rank 0 at {}",
    ),
    ("validates_through_ddp", 3, "", "rank 0's broadcast at {} paired with the others' barrier"),
    ("receives_into_the_wrong_shape", 3, "gloo", r"rank 2 gave float32\[5, 4\] to broadcast at {}"),
    ("fewer_validation_batches", 3, "", "rank 1 did not gather `0`.* at {}"),
    ("skips_a_metric", 3, "", r"rank 1 ran the all_gather_object at {} \(called from .* once"),
    ("evaluates_on_rank_zero", 3, "", "rank 0 .*; its barrier at {} paired with"),
    ("catches_and_continues", 3, "", "rank 1 ran the backward at {} five times, the others six"),
    ("saves_on_rank_zero", 3, "", "rank 0's all_gather.* at {} paired with the others' barrier"),
    ("stops_early_alone", 3, "", "rank 2 ran the backward at {} three times, the others four"),
    ("runs_out_of_data_first", 3, "", "rank 0 ran the backward at {} three times, the others four"),
    ("only_the_main_process_stops", 3, "", "rank 0 ran the backward at {} twice, the others three"),
]


def case(backend, name, size, in_ci, words):
    marks = [pytest.mark.nccl] * (backend != "gloo")
    marks += [pytest.mark.exhaustive] * (backend not in in_ci.split())
    marks += [needs_torch(2, 6, reason="has no FSDP2 on the CPU")] * (name in NEEDS_FSDP2)
    return pytest.param(backend, name, size, words, id=f"{backend}-{name}", marks=marks)


@pytest.mark.parametrize(
    ("backend", "name", "size", "words"),
    [case(backend, *row) for row in ROWS for backend in ("gloo", "nccl", "nccl2")],
    indirect=["backend"],
)
def test_the_report_names_where_the_ranks_parted(backend, launch, name, size, words):
    job = launch("-n", size, *FORK, "--exit-on-hang", "--hang-after", 5, PARTED, name)
    code = job.wait()
    lines = re.findall(r"^distdebug: (.*)", job.err, re.MULTILINE)
    # A hang's cause is in its second line, and a failure's in its last few.
    telling = lines[1] if code == 124 else "\n".join(lines[-5:])
    if backend.on_gpu and name == "receives_into_the_wrong_shape":
        # gloo aborts, but NCCL hangs in that very call, so the first line has the sizes.
        words = r"rank 2 is in broadcast of float32\[5, 4\] at {}\n.*the size; .*look at rank 2"
        telling = "\n".join(lines[:2])
    assert code != 0 and re.search(words.format(PARTED.place(name)), telling)
    assert "may be slow" not in job.err and "distdebug: warning" not in job.err


def test_the_check_catches_a_new_group_as_it_is_made(run):
    job = run("-n", 4, *FORK, "--check-collectives", PARTED, "own_group_only", code=1)
    last = job.err.splitlines()[-1]
    assert "the ranks disagree on the members" in last
    assert f"called new_group([0, 3]) at {PARTED.place('own_group_only')}" in last


def test_the_history_is_bounded_and_shown_in_status_and_at_the_prompt(gloo, launch, start, typed):
    script = gloo("""
        history = "the script's"
        for step in range(1500):
            dist.all_reduce(torch.ones(2, 3))  # @loop
        (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)
        dist.barrier()  # @barrier
        print("ready")
        while not os.path.exists("go"):
            time.sleep(0.01)
    """)
    job = launch("-n", 2, *FORK, script)
    job.expect("ready", 2)
    asked = start("status", "--history", "--json")
    assert asked.wait() == 0
    *_, loop, transfer, barrier = json.loads(asked.out)["ranks"][1]["history"]
    assert (loop["count"], loop["shape"], loop["line"]) == (1500, [2, 3], script.line("loop"))
    assert (transfer["operation"], transfer["peer"]) == ("recv", 0)
    assert (barrier["number"], barrier["members"]) == (1502, [0, 1])
    prompt = start("attach", stdin=typed("history", "history 2", "history 0", "kill"))
    prompt.wait()
    assert '"the script\'s"' in prompt.out and "*** write `history`" in prompt.out
    place = script.place("barrier")
    assert re.search(rf"#1502 +barrier {place} +barrier {place}\n", prompt.out)
    assert job.wait() == 143


def test_a_new_default_group_begins_a_new_series(gloo, run):
    script = gloo("""
        from distdebug.rank.status import history_log
        dist.destroy_process_group(dist.group.WORLD)
        print("generation", history_log.generation)
    """)
    assert "generation 1" in run("-n", 1, script).out


@ON_A_GPU
@STAND_IN_ONLY  # real NCCL may abort the operations as the process exits
def test_a_script_that_ends_with_unmatched_gpu_operations_is_not_left_in_silence(
    distributed, backend, run
):
    if backend.torch_version < (2, 8):
        pytest.skip("older torch aborts those operations, and the process exits")
    script = distributed("""
        x = torch.zeros(2, device=device)
        for _ in range(3 - rank):
            if rank == 0:
                dist.recv(x, 1)  # @receives
            else:
                dist.send(x, 0)
    """)
    job = run("-n", 2, *FORK, script, code=1)
    assert job.last_line == "distdebug: rank 1 failed first: exited while rank 0 was in recv"
    assert f"rank 0 was waiting at {script.place('receives')}" in job.err
