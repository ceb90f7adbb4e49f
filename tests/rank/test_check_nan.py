"""--check-nan on real jobs: it names the origin, changes nothing, and can stop a rerun there."""

import re

import pytest

from harness import GALLERY, Script
from harness.backends import FORK, ON_A_GPU, STAND_IN_ONLY
from harness.versions import needs_torch

pytestmark = pytest.mark.full

FAULTY = Script(GALLERY / "non_finite.py")
RARELY = [pytest.mark.nccl, pytest.mark.exhaustive]
DDP = "rank 0's weights became NaN at step 1, through DDP's all_reduce, from rank 1"
SQRT = "first Inf  rank 1  {}  in the backward of sqrt, in blocks.1"
ROWS = [  # the case, the backends on which CI runs it, the report's first line, and its second
    ("zero_length", "gloo nccl", DDP, SQRT),
    ("recomputed", "nccl", DDP, SQRT),
    ("own_backward", "gloo", DDP, "first Inf  rank 1  {}  in div, in blocks.2"),
    ("fsdp", "gloo nccl", "through FSDP's reduce_scatter, from rank 1", SQRT),
    ("endless_skips", "gloo nccl", "from rank 1. GradScaler has skipped 3 steps in a row", SQRT),
    (
        "all_masked",
        "gloo",
        "rank 1's loss became NaN at step 1",
        "first NaN  rank 1  {}  in softmax, in blocks.1, from the mask of " + FAULTY.place("mask"),
    ),
    (
        "tensor_parallel",
        "gloo",
        "rank 0's loss became NaN at step 1, through DTensor's all_reduce, from rank 1",
        "first NaN  rank 1  {}  in log, in blocks.1",
    ),
    (
        "one_overflows",
        "nccl",
        "through all_reduce, from rank 1",
        "first Inf  rank 1     {}  in div",
    ),
    (
        "sum_overflows",
        "gloo",
        "at step 1",
        "first Inf  ranks 0-1  {}  in all_reduce, which has overflowed",
    ),
    ("bad_row", "gloo", "rank 1's loss became NaN", "first NaN  rank 1  {}  in the input data"),
    (
        "no_epsilon",
        "gloo",
        "weights became NaN at step 0",
        "first NaN  ranks 0-1  {}  in addcdiv, in Adam.step",
    ),
    ("by_hand", "gloo", "rank 1's loss became NaN at step 2", "first Inf  rank 1  {}  in div"),
    (
        "inference",
        "gloo",
        "rank 1's model output became NaN, through recv, from rank 0",
        "first NaN  rank 0  {}  in sqrt",
    ),
    (
        "asserts",
        "gloo",
        "before rank 1 failed, it computed a scalar that was NaN",
        "first NaN  rank 1  {}  in sqrt",
    ),
]


def case(backend, name, in_ci, *words):
    marks = [pytest.mark.nccl] * (backend != "gloo")
    marks += [pytest.mark.exhaustive] * (backend not in in_ci.split())
    if name in ("fsdp", "tensor_parallel"):
        marks.append(needs_torch(2, 6, reason="has no FSDP2 or public DTensor on the CPU"))
    return pytest.param(backend, name, *words, id=f"{backend}-{name}", marks=marks)


def said(job):
    lines = re.findall(r"^distdebug: +(.*)", job.err, re.MULTILINE)
    return [line for line in lines if "too old for reduce ops" not in line]


@pytest.mark.parametrize(
    ("backend", "name", "first", "second"),
    [case(backend, *row) for row in ROWS for backend in ("gloo", "nccl")],
    indirect=["backend"],
)
def test_the_report_names_the_origin(backend, run, name, first, second):
    job = run("-n", 2, *FORK, "--check-nan", FAULTY, name, code=1)
    assert first in said(job)[0] and said(job)[1].startswith(second.format(FAULTY.place(name)))
    assert "finished step 3" not in job.out
    if name == "asserts":  # the script's own error stays the failure
        assert job.last_line == "distdebug: rank 1 failed first: AssertionError"
    else:
        assert f" from {FAULTY.place(name)} has reached the " in job.last_line


def test_healthy_training_is_left_alone(backend, run):
    script = GALLERY / "checked.py"
    plain = run("-n", 2, *FORK, script)
    checked = run("-n", 2, *FORK, "--check", script)
    assert sorted(checked.out.splitlines()) == sorted(plain.out.splitlines())
    assert len(plain.out.splitlines()) == 2 * script.read_text().count("@case")
    shards = "takes these for shards, since they differ from the start: *.weight (2 times)"
    constant = "takes these for shards too, since they start as a constant and differ from their"
    assert said(checked) == [
        f"--check-replicas {shards}",
        f"--check-replicas {constant} first change: 0.bias",
    ]


def test_printing_a_tensor_leaves_the_check_on(write, run):
    """torch takes every mode off its stack while it prints."""
    script = write("""
        import torch
        weight = torch.zeros(2, requires_grad=True)
        for _ in range(3):
            print(torch.ones(2) + 1)
        (weight / weight).sum().backward()  # @divides
    """)
    job = run("-n", 1, "--check-nan", script, code=1)
    assert job.out.count("tensor([2., 2.])") == 3
    assert f"a NaN from {script.place('divides')} has reached the loss" in job.last_line


@needs_torch(2, 6, reason="needs a stage's shapes in advance")
def test_a_pipelines_extra_pass_over_unwritten_memory_is_no_finding(gloo, run):
    script = gloo("""
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
        torch.use_deterministic_algorithms(True)  # torch.empty then gives NaN
        model, x = torch.nn.Linear(4, 4), torch.ones(4, 4)
        stage = PipelineStage(model, rank, 2, torch.device("cpu"))
        schedule = ScheduleGPipe(stage, 2, loss_fn=torch.nn.MSELoss())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        schedule.step(target=x) if rank else schedule.step(x)
        optimizer.step()
        dist.barrier()
    """)
    assert not said(run("-n", 2, *FORK, "--check-nan", script))


def test_a_value_that_numpy_writes_is_not_blamed_on_the_operator_that_reads_it(gloo, run):
    script = gloo("""
        x = torch.ones(3)
        x.numpy()[1] = float("nan")
        (torch.ones(3, requires_grad=True) * x).sum().backward()
    """)
    job = run("-n", 1, "--check-nan", script, code=1)
    assert said(job)[1].endswith("found at mul, in values that no torch operator has made")


def test_restart_origin_stops_before_the_operator(backend, at_prompt):
    commands = [
        "restart origin",
        "c",
        "p step",
        "restart origin",
        "p lengths.sum().item()",
        "c",
        "c",
    ]
    job = at_prompt(commands, "-n", 2, *FORK, "--check-nan", FAULTY, "zero_length", code=1)
    assert "*** there is no origin: `restart origin` follows a finding of --check-nan" in job.out
    assert f"stopped at {FAULTY.place('step')} in <module> (breakpoint) [step 1]" in job.out
    stop = f"rank 1 stopped at {FAULTY.place('zero_length')} in forward (breakpoint) [blocks.1, "
    assert f"{stop}forward, step 1, call 1]" in job.out and "rank 1: 0.0\n" in job.out


def test_an_editors_console_has_restart_origin(launch, connect):
    options = ["--debug-rank", 0, "--port", 0, "--check-nan"]
    job = launch("-n", 2, *FORK, *options, FAULTY, "all_masked")
    editor = connect(job.port).attach(FAULTY)
    editor.stops([0, 1])
    editor.forget_stops()
    assert "rerunning" in editor.evaluate(0, "restart origin")
    editor.stop(1)
    assert editor.line(1) == FAULTY.line("all_masked")
    assert editor.evaluate(1, "mask.isinf().all().item()") == "True"
    editor.request("terminate")
    assert job.wait() == 143


def test_a_saved_fix_ends_the_stops_at_the_origin(gloo, debug):
    script = gloo("""
        model = torch.nn.Linear(2, 2)
        model(torch.zeros(2) / 0)  # @origin
    """)
    job, editor = debug(script, n=1, options=["--watch", "--check-nan"])
    editor.stop(0)
    editor.forget_stops()
    editor.evaluate(0, "restart origin")
    job.expect("the origin is the call")
    editor.stop(0)
    script.path.write_text(script.path.read_text().replace("/ 0", "/ 1"))
    job.expect("the run succeeded")
    assert job.err.count("the origin is the call") == 1


def test_a_forward_with_no_backward_is_reported_at_the_end(gloo, at_prompt):
    script = gloo("""
        model = torch.nn.Linear(2, 2)
        x = torch.zeros(2) / (1 - rank)  # @origin
        model(x)
    """)
    job = at_prompt(["c", "restart origin", "c", "c"], "-n", 2, "--check-nan", script, code=1)
    assert said(job)[1] == "rank 1's model output became NaN"
    assert f"rank 1 stopped at {script.place('origin')}" in job.out


STEPS = """
    import ctypes, gc
    torch.set_num_threads(1)
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3))).to(device)
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    x, mask = torch.ones(4, 8, device=device), torch.full([4, 8], -torch.inf, device=device).triu(1)
    def train(steps):
        for _ in range(steps):
            (model(x) + mask).softmax(-1).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    train(3)
"""


@ON_A_GPU
@STAND_IN_ONLY
def test_each_check_waits_for_the_gpu_once_a_step(distributed, run):
    script = distributed(f"""{STEPS}
    count = ctypes.CDLL(None).stand_in_synchronizations
    began = count()
    x.tolist()
    before = count()
    train(5)
    print("waits", (count() - before) // (before - began))  # in units of one copy to the host
    """)

    def waits(*options):
        return int(re.search(r"waits (\d+)", run("-n", 2, *FORK, *options, script).out)[1])

    plain = waits()  # the stand-in itself waits at some operators
    assert (waits("--check-nan") - plain, waits("--check") - plain) == (5, 10)


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=RARELY)], indirect=True)
def test_memory_stays_flat(backend, distributed, run):
    script = distributed(f"""{STEPS}
    def objects():
        gc.collect()
        return sys.getallocatedblocks()
    train(300)  # until the bounded logs are full
    counts = [objects()]
    for _ in range(2):  # Python's own caches may still grow in the first half
        train(500)
        counts.append(objects())
    print("growth", min(counts[1] - counts[0], counts[2] - counts[1]))
    """)
    job = run("-n", 1, "--check", script)
    assert int(re.search(r"growth (-?\d+)", job.out)[1]) < 250
