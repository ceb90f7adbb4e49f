"""`diff` on real jobs: it finds planted bugs, and raises no alarm over a healthy layout."""

import json
import os
import re
import signal

import pytest

from harness import DEADLINE, GALLERY, Script
from harness.backends import FORK
from harness.versions import needs_torch

pytestmark = [pytest.mark.full, needs_torch(2, 6, reason="lacks some layouts on the CPU")]

PARALLEL = Script(GALLERY / "parallel.py")
HEALTHY = [  # diff's options, the script's arguments, and the backends on which CI runs it
    ("", "accumulate dropout", "gloo"),
    ("-n 4", "fsdp_tp", "gloo"),
    ("", "sp selective", "gloo"),
    ("", "pipeline", "gloo"),
    ("", "by_hand checkpoint sgd", "gloo nccl"),
    ("", "fsdp bf16", "gloo"),
    ("--same-weights", "tp seed_by_size", "gloo nccl"),
    ("--same-weights", "ddp seed_by_size no_optimizer", ""),
    ("", "tp inference", ""),
    ("--ref-n 2 -n 4", "by_hand", ""),
]
FAULTY = [  # the script's arguments, CI's backends, the phase, the module, and part of the report
    (
        "by_hand no_backward_reduce",
        "gloo nccl",
        "backward",
        "blocks.2.mlp.up",
        "summed over ranks 0-1",
    ),
    ("by_hand no_forward_reduce bf16", "gloo", "forward", "blocks.2.mlp.down", "used unsummed"),
    ("by_hand cut_as_one", "", "forward", "blocks.2.mlp", PARALLEL.place("down")),
    ("tp local_mean", "", "forward", "blocks.2.mlp", "The input of blocks.2.mlp.down is wrong"),
    ("sp unreduced", "gloo", "gradient", "blocks.2.norm.weight", "summed over ranks 0-1"),
    ("ddp bypass", "", "gradient", "blocks.0.norm.weight", "averaged over ranks 0-1"),
    ("pipeline wrong_epsilon", "gloo", "forward", "blocks.2.norm", "wrong on rank 1"),
    ("fsdp rate_by_size", "gloo", "update", "blocks.0.norm.weight", "2 times the reference's"),
    ("tp cuts_graph", "", "update", "blocks.0.norm.weight", "It is not updated"),
    ("tp own_seed", "", "weights", "blocks.1.norm.weight", "differs on rank 1"),
]


def on_backends(rows, at):
    """Each row on gloo and on NCCL. The column `at` names the backends that CI runs."""
    return [
        pytest.param(
            *(backend, *row[:at], *row[at + 1 :]),
            id=" ".join(filter(None, (backend, *row[:at]))),
            marks=[pytest.mark.nccl] * (backend != "gloo")
            + [pytest.mark.exhaustive] * (backend not in row[at].split()),
        )
        for row in rows
        for backend in ("gloo", "nccl")
    ]


@pytest.fixture
def diff(start, tmp_path):
    def diff(options, words, code, **streams):
        (temporary := tmp_path / "tmp").mkdir(exist_ok=True)
        env = {"TMPDIR": str(temporary), "OMP_NUM_THREADS": "1"}
        chosen = os.environ.get("TEST_RANK_PYTHON")
        env |= {"DISTDEBUG_PYTHON": chosen} if chosen else {}
        job = start(
            "diff", "-n", 2, *FORK, *options.split(), PARALLEL, *words.split(), env=env, **streams
        )
        assert job.wait(2 * DEADLINE) == code
        assert not list(temporary.glob("distdebug*"))
        return job

    return diff


@pytest.mark.parametrize(
    ("backend", "options", "words"), on_backends(HEALTHY, 2), indirect=["backend"]
)
def test_a_healthy_layout_is_the_same(backend, diff, options, words):
    job = diff(f"--json {options}", words, 0)
    found = json.loads(job.out)
    assert (found["schema"], found["verdict"], found["first"]) == (1, "same", None)
    assert found["compared"] > 100 > 5 * found["unpaired"]
    assert "finished step 2" not in job.err and "no known layout" not in job.err
    assert ("Dropout was turned off in both runs" in job.err) == ("dropout" in words)
    assert bool(re.search(r"Errors under about \d\.?\d?% cannot be seen", job.err)) == (
        "bf16" in words
    )


@pytest.mark.parametrize(
    ("backend", "words", "phase", "module", "text"), on_backends(FAULTY, 1), indirect=["backend"]
)
def test_a_bug_is_found_in_its_module_and_phase(backend, diff, words, phase, module, text):
    job = diff("--json", words, 1)
    first = json.loads(job.out)["first"]
    assert (first["step"], first["phase"], first["module"]) == (0, phase, module)
    assert first["error"] > first["tolerance"] and first["file"] == str(PARALLEL.path)
    assert "distdebug: 2 ranks first differ from 1 rank at step 0" in job.err and text in job.err


@pytest.mark.parametrize(
    ("options", "words", "reason", "remedy"),
    [
        ("", "tp seed_by_size", "the runs start from different weights", "--same-weights"),
        ("", "ddp same_data", "the runs have different data", "All ranks have the same batch"),
        ("--keep-dropout", "ddp dropout", "blocks.0.drop draws other random", "leave out --keep-"),
        ("--same-weights", "by_hand seed_by_size", "--same-weights had to guess", "seeded weights"),
        ("--ref-args=", "ddp", "the reference has failed with exit code 1", "--ref-args"),
    ],
)
def test_runs_that_start_differently_are_not_comparable(diff, options, words, reason, remedy):
    job = diff(options, words, 3)
    assert job.out.startswith(f"distdebug: not comparable: {reason}") and remedy in job.out


LOOP = """
    world, case = dist.get_world_size(), sys.argv[1]
    torch.manual_seed(0)
    class Net(torch.nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0].float()
    net = Net(4, 4, num_layers=2, dropout=0.5, batch_first=True)
    model = torch.nn.parallel.DistributedDataParallel(net)
    temperature = torch.ones((), requires_grad=case == "outside")
    optimizer = torch.optim.AdamW([*net.parameters(), temperature])
    scaler = torch.amp.GradScaler("cpu", enabled="skip" in case)
    def closure():
        loss = (model(x) * temperature).square().mean()
        scaler.scale(loss * (torch.inf if step < skips else 1)).backward()
        net.weight_ih_l1.grad *= world if case == "closure" else 1
    skips = {"equal skips": 1, "unequal skips": world}.get(case, 0)
    for step in range(5):
        x = torch.randn(4, 3, 4).chunk(world)[rank]
        if case == "closure":
            optimizer.step(closure)
        else:
            closure()
            scaler.step(optimizer)
            scaler.update()
        optimizer.zero_grad()
"""


@pytest.mark.parametrize(
    ("case", "code", "text"),
    [
        ("equal skips", 0, "Dropout was turned off"),
        ("unequal skips", 3, "skipped different numbers of steps: 2 in the job, and 1 in the"),
        ("closure", 1, "at step 0, in the gradient of weight_ih_l1\n"),
        ("outside", 1, "at step 0, in the gradient of parameter 0 outside the model\n"),
    ],
)
def test_other_kinds_of_training_loop(gloo, start, case, code, text):
    job = start("diff", "-n", 2, *FORK, gloo(LOOP), case, env={"OMP_NUM_THREADS": "1"})
    assert job.wait(2 * DEADLINE) == code and text in job.out


def test_the_rerun_stops_at_the_difference_with_the_reference_at_hand(diff, typed):
    commands = typed("p tuple(distdebug.reference.shape)", "s", "p x.shape[-1]", "c")
    job = diff("--terminal", "by_hand no_backward_reduce", 1, stdin=commands)
    stop = f"ranks 0-1 stopped at {PARALLEL.place('up')} in forward (breakpoint) [blocks.2.mlp, "
    assert stop in job.out and "(entry)" not in job.out and "ranks 0-1: (8, 12, 32)\n" in job.out
    assert "ranks 0-1: 32\n" in job.out and "finished step 3" in job.out
    assert re.search(r"\n  backward +[▁▂]+[▆▇█]+  up to 0\.\d+\n +\^ blocks.2.mlp.up\n", job.out)


def test_a_signal_removes_the_recordings(start, write, tmp_path):
    script = write("""
        import time
        print("begun", flush=True)
        time.sleep(600)
    """)
    (temporary := tmp_path / "tmp").mkdir()
    job = start("diff", "-n", 1, script, env={"TMPDIR": str(temporary)})
    job.expect("begun")
    job.process.send_signal(signal.SIGTERM)
    assert job.wait() == 143 and not list(temporary.iterdir()) and not job.out
