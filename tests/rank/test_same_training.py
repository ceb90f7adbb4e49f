"""Differential tests with torch: a job computes and compiles what it does under torchrun."""

import shutil
import sys

import pytest

from harness import DEADLINE, GALLERY, Script
from harness.backends import ON_A_GPU, STAND_IN_ONLY
from harness.job import ISOLATED, can_isolate
from harness.versions import needs_torch

pytestmark = [pytest.mark.full, needs_torch(2, 13, reason="lacks or cannot train some cases")]
CASES = 12
LONG = 3 * DEADLINE  # for one job that trains or compiles all the cases

COMPILING = """
import datetime, importlib
from torch._dynamo.utils import counters
store = dist.HashStore()
store.set("key", "value")
weight = torch.ones(4, requires_grad=True)
def set_timeout(x):
    dist.BroadcastOptions().timeout = datetime.timedelta(seconds=5)
calls = {  # @start
    "all_reduce": lambda x: dist.all_reduce(x),
    "wait": lambda x: dist.all_reduce(x, async_op=True).wait(),
    "broadcast": lambda x: dist.broadcast(x, 0),
    "gather": lambda x: dist.gather(x, None if rank else [torch.empty(4), torch.empty(4)]),
    "transfer": lambda x: dist.send(x, 0) if rank else dist.recv(x, 1),
    "barrier": lambda x: dist.barrier(),
    "store": lambda x: store.get("key"),
    "grad": lambda x: torch.autograd.grad((weight * x).sum(), weight),
    "compile": lambda x: torch.compile(torch.sin, backend="eager")(x),
    "options": set_timeout,
    "import": lambda x: importlib.import_module("colorsys"),
}
def step(x):
    x = x + 1
    call(x)
    return x * 2
def note(graph, inputs):
    graphs.append([str(node.target) for node in graph.graph.nodes if node.op == "call_method"])
    graphs.append(len(graph.graph.nodes))
    return graph.forward
for name, call in calls.items():
    torch._dynamo.reset()
    counters.clear()
    graphs, compiled = [], torch.compile(step, backend=note)
    values = [compiled(torch.ones(4)).sum().item() for _ in range(3)]
    with open(f"result-{rank}", "a") as file:
        print(name, values, graphs, dict(counters["frames"]), file=file)
dist.barrier()
"""


@pytest.fixture
def results(tmp_path):
    """Take the lines that the two ranks have written."""

    def results():
        files = [tmp_path / f"result-{rank}" for rank in range(2)]
        lines = [line for file in files for line in file.read_text().splitlines()]
        for file in files:
            file.unlink()
        return lines

    return results


@pytest.fixture
def under_torchrun(start, results):
    if not can_isolate():
        pytest.skip("needs unshare and ip, since torchrun listens on every interface")

    def under_torchrun(script, **env):
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, script]
        assert start(*command, program=ISOLATED, env=env).wait(LONG) == 0
        return results()

    return under_torchrun


@pytest.fixture
def training(tmp_path):
    shutil.copy(GALLERY / "on_backend.py", tmp_path)
    return Script(shutil.copy(GALLERY / "training.py", tmp_path))


def test_a_plain_run_gives_torchruns_weights(training, under_torchrun, run, results):
    expected = under_torchrun(training)
    run("-n", 2, training, deadline=LONG)
    assert results() == expected and len(expected) == 2 * CASES


def test_debugged_checked_and_recorded_runs_give_the_weights_of_an_eager_torchrun(
    training, under_torchrun, at_prompt, run, results
):
    expected = under_torchrun(training, TEST_EAGER="1")
    # The breakpoint stays, so the whole run is traced.
    commands = [f"b {training.line('start')}", "c", "c"]
    job = at_prompt(commands, "-n", 2, "--debug-rank", "all", training, deadline=LONG)
    assert f"ranks 0-1 stopped at {training.place('start')}" in job.out
    assert results() == expected and len(expected) == 2 * CASES
    job = run("-n", 2, "--check", training, deadline=LONG)
    assert results() == expected and job.err.count("distdebug: ") == 1
    assert "--check-nan sees every operator; --keep-compile turns that off" in job.err
    run("-n", 2, "--record", "recording", "--record-steps", "0-99", training, deadline=LONG)
    assert results() == expected


@ON_A_GPU
@STAND_IN_ONLY  # a real GPU rounds differently
def test_cpu_emulation_gives_the_stand_ins_losses(backend, training, run, results):
    # Dropout is left out, because the stand-in does not model a GPU's random numbers.
    cases = [
        "ddp",
        "fsdp2",
        "tensor_parallel",
        "pipeline",
        "compiled_ddp",
        "cond",
        "flex_attention",
    ]
    if backend.torch_version >= (2, 8):  # torch 2.7 has no backward for scan
        cases.append("scan")
    run("-n", 2, training, *cases, env={"TEST_ROUNDED": "1"}, deadline=LONG)
    expected = results()
    no_gpu = dict.fromkeys(backend.env) | {"TEST_BACKEND": "nccl", "CUDA_VISIBLE_DEVICES": ""}
    del no_gpu["PATH"]
    run("-n", 2, "--cpu", training, *cases, env={**no_gpu, "TEST_ROUNDED": "1"}, deadline=LONG)
    assert results() == expected and len(expected) == 2 * len(cases)


def test_the_compiler_sees_none_of_our_code(gloo, under_torchrun, run, at_prompt, results):
    script = gloo(COMPILING)
    expected = under_torchrun(script)
    run("-n", 2, script, deadline=LONG)
    assert results() == expected and len(expected) == 22
    options = ["--debug-rank", "all", "--keep-compile", "--check-collectives"]
    commands = [f"b {script.line('start')}", "c"] + ["c"] * 20
    at_prompt(commands, "-n", 2, *options, script, deadline=LONG)
    assert results() == expected


@pytest.mark.parametrize("options", [[], ["--cpu"]])
def test_patched_functions_keep_their_signatures_and_can_be_pickled(write, run, options):
    script = write("""
        import inspect, pdb, pickle, types, torch
        from distdebug.rank.core.patching import patches
        def signature(function):
            try:
                return inspect.signature(function)
            except ValueError:
                return None
        checked = 0
        for (owner, name), patch in list(patches.items()):
            function = getattr(owner, name, None)
            if type(function) is types.FunctionType and inspect.isroutine(patch.original):
                checked += 1
                assert signature(function) == signature(patch.original), name
                if isinstance(owner, types.ModuleType):
                    assert pickle.loads(pickle.dumps(function)) is function, name
        print(checked > 50)
    """)
    assert run("-n", 1, *options, script).out == "[rank 0] True\n"


def test_eager_mode_leaves_flex_attention_and_aot_compile_alone(write, at_prompt):
    script = write("""
        import torch
        from torch.nn.attention.flex_attention import flex_attention
        def backend(graph, inputs):
            print("compiled")
            return graph.forward
        q = torch.ones(1, 1, 4, 16)
        torch.compile(lambda x: x + 1, backend=backend)(q)
        print("then")
        torch.compile(flex_attention, backend=backend)(q, q, q)
        def double(x):
            return x * 2
        ahead = torch.compile(double, fullgraph=True, backend="aot_eager").aot_compile(((q,), {}))
        assert ahead(q).sum() == 128
    """)
    assert at_prompt(["c"], "-n", 1, script).out.endswith(
        "torch\n[rank 0] then\n[rank 0] compiled\n"
    )
