"""Stops and steps inside backward, which on a GPU runs on a thread of autograd's."""

import pytest

from harness.backends import FORK, ON_NCCL

pytestmark = pytest.mark.full

IN_BACKWARD = "[backward, step 0, call 1]"
HOOKS = """
class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2  # @function

def hook(grad):
    if rank == 1:  # @branch
        grad = grad + 1
    dist.all_reduce(grad)
    size = grad.norm().item()  # @read
    return grad  # @return

def train():
    x = torch.ones(3, device=device, requires_grad=True)
    x.register_hook(hook)
    for step in range(3):
        loss = Twice.apply(x).sum()
        loss.backward()  # @backward
        print("gradient", x.grad.tolist())  # @after
train()  # @train
dist.destroy_process_group()
"""


def places(editor, rank):
    return [(frame["name"], frame["line"]) for frame in editor.stack(rank)]


def leave_hook(editor, script, command):
    """Python 3.11 stops once more on the line of backward(), as that call returns."""
    line = editor.step(0, command)
    return editor.step(0) if line == script.line("backward") else line


def test_a_hook_and_its_caller_are_one_stack_on_one_thread(distributed, debug):
    script = distributed(HOOKS)
    job, editor = debug(script, "branch", ranks="all")
    editor.stops([0, 1])
    assert editor.names() == ["rank 0", "rank 1"]
    assert places(editor, 1) == [
        (f"hook {IN_BACKWARD}", script.line("branch")),
        ("train", script.line("backward")),
        ("<module>", script.line("train")),
    ]
    caller = editor.stack(0)[1]["id"]
    answer = editor.request("evaluate", expression="all: step", frameId=caller, context="repl")
    assert answer["result"] == "ranks 0-1: 0"

    assert script.line("return") in [editor.step(0) for _ in range(3)]
    editor.expect_console("rank 0 waits in all_reduce: advancing rank 1")
    assert editor.evaluate(0, "grad.tolist()") == "[5.0, 5.0, 5.0]"
    assert leave_hook(editor, script, "next") == script.line("after")

    editor.set_breakpoints(script, ("return", {"condition": "RANK == 0"}))
    editor.resume()
    editor.stop(0)
    editor.set_breakpoints(script, ("backward", {"condition": "RANK == 0"}))
    assert leave_hook(editor, script, "stepOut") == script.line("after")
    assert "Frame skipped" not in editor.console + job.err

    editor.resume()
    editor.stop(0)
    assert editor.step(0, "stepIn") == script.line("function")
    editor.resume()
    assert job.wait() == 0
    assert job.out.count("gradient [15.0, 15.0, 15.0]") == 2
    assert "warning" not in job.err


def test_a_hook_is_reached_when_the_loss_is_on_the_cpu_and_by_pause(distributed, debug, tmp_path):
    script = distributed("""
        def hook(grad):
            print("in the hook")  # @hook
            while not os.path.exists("go"): time.sleep(0.01)  # @loop
        w = torch.ones(3, device=device, requires_grad=True)
        w.register_hook(hook)
        (w * w).cpu().sum().backward()  # @backward
    """)
    job, editor = debug(script, "hook", n=1)
    editor.stop(0)
    assert places(editor, 0)[0] == (f"hook {IN_BACKWARD}", script.line("hook"))
    editor.resume()
    job.expect("in the hook")
    editor.request("pause", threadId=editor.thread(0))
    editor.stop(0)
    assert places(editor, 0) == [
        (f"hook {IN_BACKWARD}", script.line("loop")),
        ("<module>", script.line("backward")),
    ]
    (tmp_path / "go").touch()
    editor.resume()
    assert job.wait() == 0


@ON_NCCL
def test_a_mismatch_in_ddps_backward_stops_on_the_line_of_backward(distributed, debug):
    script = distributed("""
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2, device=device))
        loss = model(torch.ones(4, device=device)).sum()
        dist.barrier()
        if rank == 0:
            while not os.path.exists("ahead"):
                time.sleep(0.01)
            time.sleep(0.1)  # for rank 1's call to arrive
            loss.backward()  # @backward
        open("ahead", "w").close()
        dist.barrier()  # @barrier
    """)
    job, editor = debug(script, ranks="all", options=["--check-collectives"])
    editor.expect_console(f"rank 0 called all_reduce.* at {script.place('backward')}")
    editor.stop(0)
    assert editor.line(0) == script.line("backward")
    editor.resume()
    assert job.wait() == 1


def test_one_rank_of_four_steps_through_tensor_parallel_forward_and_backward(distributed, debug):
    script = distributed("""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import parallel
        class Mlp(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.up, self.down = torch.nn.Linear(8, 16), torch.nn.Linear(16, 8)
            def forward(self, x):
                hidden = self.up(x).relu()  # @forward
                hidden.register_hook(look)
                output = self.down(hidden)
                return output + x  # @output
        def look(grad):
            return grad  # @look
        torch.manual_seed(0)
        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        mesh = init_device_mesh(device.type, (4,))
        model = parallel.parallelize_module(Mlp().to(device), mesh, plan)
        x = torch.ones(2, 8, device=device, requires_grad=True)
        model(x).sum().backward()  # @backward
        print("gradient", x.grad.sum().item())  # @after
        if device.type == "cuda":  # on gloo, torch 2.4 can hang in this call
            dist.destroy_process_group()
    """)
    job, editor = debug(script, "forward", "look", n=4, options=FORK)
    editor.stop(0)
    assert [editor.step(0) for _ in range(3)][-1] == script.line("output")
    assert editor.evaluate(0, "hidden.shape") == "torch.Size([2, 4])"
    editor.resume()
    editor.stop(0)
    assert places(editor, 0) == [
        (f"look {IN_BACKWARD}", script.line("look")),
        ("<module>", script.line("backward")),
    ]
    assert leave_hook(editor, script, "next") == script.line("after")
    editor.resume()
    assert job.wait() == 0
    assert len({line.split()[-1] for line in job.out.splitlines()}) == 1
    assert job.out.count("gradient") == 4
