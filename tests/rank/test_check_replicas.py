"""--check-replicas on real jobs: it names the step, the parameters, the ranks and the reason."""

import re

import pytest

from harness import GALLERY, Script
from harness.backends import FORK

pytestmark = pytest.mark.full

PARTING = Script(GALLERY / "replicas.py")
NOTHING = "at step 0: DDP reduced nothing in this backward: "
ROWS = [  # the case, the backends on which CI runs it, the reason, and a line of the details
    ("bypass", "gloo nccl", f"{NOTHING}the script called the wrapped module", "layers.*.weight (3"),
    ("unused", "gloo", f"{NOTHING}spare.weight, spare.bias got no gradient", "ranks 0-2 differ"),
    ("no_sync", "", f"{NOTHING}the step's last forward ran under no_sync()", "ranks 0-2 differ"),
    (
        "unreduced_norm",
        "",
        "at step 0: the gradients differ",
        "weights    norm.weight, norm.bias\n",
    ),
    ("outside_ddp", "gloo", "at step 0: the gradients differ; is an", "weights    parameter 8\n"),
    ("loads_alone", "", "before the first step", "rank 2 differs from ranks 0-1"),
    ("skips_backward", "gloo", "at step 2: rank 2 has skipped a backward", "rank 2 failed first"),
    (
        "skips_step",
        "gloo nccl",
        "at step 2: the ranks have taken different numbers of steps",
        "rank 2 failed first",
    ),
    (
        "never_steps",
        "gloo",
        "at step 0: the ranks have taken different",
        "rank 2 did not, and waits",
    ),
    (
        "own_rate",
        "",
        "at step 2: the optimizer's lr is 0.1 on ranks 0-1, and 0.05 on rank 2",
        "settings   lr",
    ),
]


def case(backend, name, in_ci, *words):
    marks = [pytest.mark.nccl] * (backend != "gloo")
    marks += [pytest.mark.exhaustive] * (backend not in in_ci.split())
    return pytest.param(backend, name, *words, id=f"{backend}-{name}", marks=marks)


@pytest.mark.parametrize(
    ("backend", "name", "reason", "detail"),
    [case(backend, *row) for row in ROWS for backend in ("gloo", "nccl")],
    indirect=["backend"],
)
def test_the_report_gives_the_reason(backend, run, name, reason, detail):
    job = run("-n", 3, *FORK, "--check-replicas", PARTING, name, code=1)
    assert f"distdebug: the replicas parted {reason}" in job.err and detail in job.err
    parted = int(found[1]) if (found := re.search(r"at step (\d)", reason)) else 0
    assert f"finished step {parted + 1}" not in job.out


def test_the_ranks_stop_after_the_step_that_parted(at_prompt):
    commands = ["c", "p step", "compare net", "c"]
    job = at_prompt(commands, "-n", 2, *FORK, "--check", PARTING, "edits_weight", code=1)
    assert "distdebug:   weights    layers.2.weight\n" in job.err
    assert "net.layers.2.weight differs between rank 0 and rank 1" in job.out
    assert f"stopped at {PARTING.place('step')}" in job.out
    # With two ranks that merely differ, neither is accused.
    assert job.last_line == "distdebug: the job failed: the replicas parted at step 2"


def test_a_script_with_no_optimizer_is_told_that_nothing_was_compared(gloo, run):
    script = gloo("torch.ones(1, requires_grad=True).backward()")
    assert "has compared nothing" in run("-n", 2, *FORK, "--check-replicas", script).err


def test_checksums_see_every_kind_of_change(write, run):
    script = write("""
        import torch
        from distdebug.rank.tensors.checksums import of_tensors
        for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.complex64):
            x = torch.randn(64, 67).to(dtype)
            swapped, last = x[[1, 0, *range(2, 64)]], x.clone()
            last[-1, -1] += 1
            moved = torch.empty(64 * 67 + 1, dtype=dtype)[1:].view(64, 67).copy_(x)
            own, *same = of_tensors([x, moved, x.T.contiguous().T])
            assert same == [own, own] and own not in of_tensors([swapped, last, -x, x[:0]])
        opposite = torch.tensor([[5, 7], [6, 6]], dtype=torch.int32).view(torch.float32)
        print(len(set(of_tensors(list(opposite)))))
    """)
    assert run("-n", 1, script).out == "[rank 0] 2\n"


def test_a_constant_that_is_no_longer_compared_is_named(write, run):
    script = write("""
        import os, torch
        torch.manual_seed(int(os.environ["RANK"]))
        model = torch.nn.Sequential(torch.nn.LayerNorm(4), torch.nn.Linear(4, 4, bias=False))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            model(torch.arange(4.0)).sum().backward()
            optimizer.step()
    """)
    job = run("-n", 2, *FORK, "--check-replicas", script)
    assert job.err.count("differ from their first change: 0.weight, 0.bias\n") == 1
