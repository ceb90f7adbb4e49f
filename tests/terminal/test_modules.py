"""Stopping and stepping by modules at the prompt, and where each stop says that it is."""

import sys

import pytest

from distdebug.diagnosis.status_text import in_short

pytestmark = pytest.mark.full

MODEL = """
from torch import nn
from torch.utils.checkpoint import checkpoint
class Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1
    @staticmethod
    def backward(ctx, grad):
        return grad  # @backward
class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.wo = nn.Linear(4, 4)
    def forward(self, x, scale=2):
        "Its first line is reached again in each round of the loop."
        for _ in range(scale):  # @attention
            x = self.wo(Copy.apply(x))
        return x
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn = Attention()
        self.attn.register_forward_pre_hook(lambda module, given: None)
    def forward(self, x):
        h = self.attn(x)  # @block
        return h.sin()  # @after
class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(3))
    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.training else block(x)  # @model
        return x
teacher, student = GPT().to(device).eval(), GPT().to(device)
model = nn.parallel.DistributedDataParallel(student)
optimizers = [torch.optim.SGD(block.parameters(), lr=0.1) for block in student.blocks]
x = torch.ones(2, 4, device=device)  # @built
for step in range(3):
    teacher(x)  # @teacher
    for microbatch in range(2):
        model(x).sum().backward()  # @train
    for optimizer in optimizers:
        optimizer.step()
print("weights", sum(p.sum().item() for p in model.parameters()))  # @end
"""


def stops(job):
    return [line for line in job.out.splitlines() if " stopped at " in line][2:]


def test_a_breakpoint_stops_in_one_instance_and_says_where_it_is(distributed, run, typed):
    script = distributed(MODEL)
    job = run(
        *("-n", 2, "--terminal", script),
        stdin=typed(
            f"tbreak {script.line('built')} ;; c",
            *("b model.blocks[9]", "b blocks.1.mlp", "b student.blocks", "b optimizers"),
            "b model.blocks[1].attn ;; c",
            "p self.wo.forward(x).shape, self(x).shape",  # neither we nor checkpoint count these
            "c ;; c ;; ignore 2 1 ;; c",
            f"cl ;; b {script.line('backward')} ;; c",
            f"cl ;; b {script.line('end')} ;; c",
        ),
    )
    at = f"ranks 0-1 stopped at {script.place('attention')} in forward (breakpoint 2)"
    assert stops(job) == [
        f"{at} [blocks.1.attn, forward, step 0, call 1]",
        f"{at} [blocks.1.attn, recompute, step 0, call 1]",
        f"{at} [blocks.1.attn, forward, step 0, call 2]",
        f"{at} [blocks.1.attn, forward, step 1, call 1]",
        f"ranks 0-1 stopped at {script.place('backward')} in backward (breakpoint 3) "
        "[blocks.2.attn, backward, step 1, call 1]",
        f"ranks 0-1 stopped at {script.place('end')} in <module> (breakpoint 4) [step 3]",
    ]
    assert [line for line in job.out.splitlines() if line.startswith("***")] == [
        "*** there is no module model.blocks.9; model.blocks holds 0 to 2",
        "*** there is no module blocks.1.mlp; blocks.1 holds attn",
        "*** student.blocks has no forward in Python; it holds 0 to 2",
        "*** optimizers is no module, and no function with a source file, but of type list",
    ]
    assert "warning" not in job.err


@pytest.mark.parametrize("backend", ["gloo"], indirect=True)
def test_steps_go_from_forward_to_forward(distributed, run, typed):
    script = distributed(MODEL)
    one_call = [
        f"tbreak {script.line('block')}, not self.training",
        "c",
        "s",
        "args",
        "r",
        "retval",
        "n",
    ]
    job = run(
        *("-n", 2, "--terminal", script),
        stdin=typed(
            f"tbreak {script.line('built')} ;; c",
            *one_call,
            "libraries on",
            *one_call,
            f"tbreak {script.line('train')} ;; c ;; s ;; w",
            "libraries off",
            "b student.blocks[2].attn.wo ;; c ;; w ;; restart ;; q",
        ),
        code=143,
    )
    places = [line.split()[4] for line in stops(job)]
    markers = [*["block", "attention", "block", "after"] * 2, "train"]
    assert places[:9] == [script.place(marker) for marker in markers]
    assert stops(job)[9].endswith("in forward [GPT, forward, step 0, call 1]")
    assert f"ranks 0-1\n  {script.place('train')} in <module>\n  train.py:" in job.out
    assert job.out.count("forward returned:") == 4 and "scale = ranks 0-1: 2" in job.out
    assert "torch.nn.modules.linear now counts as your code" in job.out
    # After the restart, the module is known by its path, which the teacher's has too.
    assert (
        "torch/nn/modules/linear.py" in stops(job)[10] and "[blocks.2.attn.wo, " in stops(job)[11]
    )
    assert f"  {script.place('block')} in forward [blocks.2]\n" in job.out
    assert "_call_impl" not in job.out and "launch.json" not in job.out + job.err


def test_ranks_on_one_line_in_different_calls_are_shown_apart(gloo, run, typed):
    script = gloo("""
        class Layer(torch.nn.Module):
            def forward(self, x):
                return x + 1  # @layer
        model = torch.nn.Sequential(Layer(), Layer())
        def stage(own):
            dist.barrier()  # @stage
        model(torch.zeros(1))
        stage(7) if rank == 0 else dist.barrier()
    """)
    job = run(
        *("-n", 2, "--terminal", script),
        stdin=typed(
            f"b {script.line('layer')}, x == RANK ;; c",
            "compare x",
            f"cl ;; b {script.line('stage')} ;; c ;; p own ;; compare own",
        ),
    )
    at = f"stopped at {script.place('layer')} in forward (breakpoint 1)"
    assert f"rank 0 {at} [0, forward, step 0, call 1]" in job.out
    assert f"rank 1 {at} [1, forward, step 0, call 1]" in job.out
    assert (
        "\nthe ranks are in different places: rank 0 [0, forward, step 0, call 1]; "
        "rank 1 [1, forward, step 0, call 1]\ndiffers"
    ) in job.out
    assert "rank 0: 7\n(rank 1 has no own, being in another function)\n" in job.out
    assert "no other rank is stopped here; rank 1: " in job.out and "debug all" not in job.out


def test_a_job_without_a_debugger_says_where_its_ranks_are(gloo, launch, status):
    script = gloo("""
        class Layer(torch.nn.Module):
            def forward(self, x):
                if step == 2 and self is model[rank]:
                    dist.recv(x, 1 - rank)
                return x
        model = torch.nn.Sequential(Layer(), Layer(), torch.nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        print("counts calls:", torch.nn.Module._compiled_call_impl is not None)
        for step in range(3):
            model(torch.ones(1)).backward()
            optimizer.step()
    """)
    job = launch("-n", 2, script)
    job.expect("counts calls: False")
    found = status(
        lambda s: [r["position"]["step"] for r in s["ranks"] if r["collective"]] == [2, 2]
    )
    assert [rank["position"]["module"] for rank in found["ranks"]] == ["0", "1"]
    assert found["ranks"][0]["position"]["call"] is None
    assert "[1, forward, step 2]" in "".join(in_short(found))
    job.process.terminate()
    assert job.wait() == 143


def test_counting_changes_neither_what_is_compiled_nor_what_is_scripted(gloo, run, start, typed):
    script = gloo("""
        import copy, pickle, warnings
        warnings.filterwarnings("error", ".*global hooks")
        graphs = []
        def compiler(graph, inputs):
            graphs.append(len(graph.graph.nodes))
            return graph
        class Twice(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
            backward = staticmethod(lambda ctx, grad: grad * 2)
        class Model(torch.nn.Sequential):
            def forward(self, x):
                return self[1].__call__(Twice.apply(self[0](x)))
        torch.manual_seed(0)
        model = Model(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        compiled = torch.compile(model, backend=compiler, fullgraph=True)
        update = torch.compile(lambda: optimizer.step(), backend=compiler)
        for _ in range(3):
            compiled(torch.ones(2)).backward()
            update()
        model[0].compile(backend=compiler)
        model[0](torch.ones(2))
        traced = torch.fx.symbolic_trace(pickle.loads(pickle.dumps(copy.deepcopy(model[0]))))
        print(graphs, torch.jit.script(model[0])(torch.ones(2)).tolist(), len(traced.graph.nodes))
    """)
    alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    under_python = start(
        script, program=[sys.executable], env={**alone, "GLOO_SOCKET_IFNAME": "lo"}
    )
    job = run("-n", 1, "--terminal", "--keep-compile", script, stdin=typed("c"))
    assert under_python.wait() == 0 and under_python.out.startswith("[")
    assert f"[rank 0] {under_python.out}" in job.out
    assert "distdebug: warning" not in job.err


def test_a_breakpoint_takes_the_class_name_that_stops_show(write, run, typed):
    script = write("""
        import torch
        class FSDPNet(torch.nn.Sequential):  # as fully_shard renames a class
            pass
        class Layer(torch.nn.Module):
            def forward(self, x):
                return x  # @forward
        model = FSDPNet(Layer(), Layer())
        model(1)  # @call
    """)
    keys = typed(f"b {script.line('call')}", "c", "b Net.1", "c", "c")
    job = run("-n", 1, "--terminal", script, stdin=keys)
    assert f"stopped at {script.place('forward')} in forward (breakpoint 2) [1, " in job.out


def test_a_breakpoint_takes_a_method_after_a_modules_path(write, run, typed):
    script = write("""
        from torch import nn
        class Layer(nn.Module):
            def route(self):
                return None  # @route
            @staticmethod
            def scale():
                return None  # @scale
            @classmethod
            def kind(cls):
                return None  # @kind
            def forward(self):
                return self.route()
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.ModuleList(Layer() for _ in range(3))
            def forward(self):
                return [layer() for layer in self.layers]
        net = Net()
        net()  # @built
    """)
    points = [f"b layers.1.{method}" for method in ("route", "scale", "kind")]
    commands = typed(f"tbreak {script.line('built')} ;; c", *points, "c", "c")
    job = run("-n", 1, "--terminal", script, stdin=commands)
    assert script.place("scale") in job.out and script.place("kind") in job.out
    assert stops(job) == [
        f"rank 0 stopped at {script.place('route')} in route (breakpoint 2) "
        "[layers.1, forward, step 0, call 1]"
    ]
