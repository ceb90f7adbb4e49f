"""Breakpoints meet DataLoader workers, autograd's threads and torch.compile."""

import pytest

LOADERS = """
import torch
def augment(index):
    return index * 2  # @augment
class Numbers(torch.utils.data.Dataset):
    def __len__(self):
        return 4
    def __getitem__(self, index):
        if index == 0:
            breakpoint()
        return augment(index)
if __name__ == "__main__":
    data = torch.utils.data.Subset(Numbers(), range(4))
    for method in ("fork", "spawn", "forkserver"):
        loader = torch.utils.data.DataLoader(data, num_workers=1, multiprocessing_context=method)
        print(method, sum(batch.item() for batch in loader))
    done = True  # @done
"""
BACKWARD = """
import threading
def on_main():
    return threading.current_thread() is threading.main_thread()

class Nested(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, depth):
        ctx.depth = depth
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        depth = ctx.depth
        with torch.enable_grad():
            x = torch.ones(1, requires_grad=True)  # @backward
            if depth:
                Nested.apply(x, depth - 1).backward()
        return grad, None

def tensor_hook(grad):
    return grad  # @hook

def comm_hook(state, bucket):
    def finish(future):
        return future.value()[0]  # @callback
    if rank == 1:
        wait_for_rank_0()
    future = dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(finish)
    open("attached", "w").close()
    return future

def wait_for_rank_0():  # so that the callback runs on gloo's thread, not inline
    while not os.path.exists("attached"):
        time.sleep(0.01)

x = torch.ones(1, requires_grad=True)
x.register_hook(tensor_hook)
Nested.apply(x, 70).backward()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
model.register_comm_hook(None, comm_hook)
model(torch.ones(2)).sum().backward()
print("trained")
dist.barrier()
os._exit(0)  # freeing a DDP model at exit can deadlock inside torch
"""
COMPILED = """
import torch
class Model(torch.nn.Linear):
    def forward(self, x):
        return x + (1 if torch.compiler.is_compiling() else 0)  # @inside
model = torch.compile(Model(1, 1), backend="eager", fullgraph=True)
torch.compile(Model(1, 1), backend="eager")
print("compiled", model(torch.zeros(1)).item(), list(model.state_dict())[0])
"""


@pytest.mark.full
def test_skipped_workers_never_hang_and_the_user_is_told_once(plain, debug):
    script = plain(LOADERS)
    job, editor = debug(script, "augment", "done", n=1, options=["--skip-workers"])
    editor.stop(0)
    assert editor.line(0) == script.line("done")
    editor.resume()
    assert job.wait() == 0
    assert job.out == "[rank 0] fork 12\n[rank 0] spawn 12\n[rank 0] forkserver 12\n"
    assert job.err.count(f"the breakpoint at {script.place('augment')} is in code that") == 1


def test_a_forked_child_runs_free_even_during_a_step_into_the_fork(plain, debug):
    script = plain("""
        import threading
        def work():
            print("worked")  # @work
        pid = os.fork()  # @fork
        if pid == 0:
            thread = threading.Thread(target=work)
            thread.start()
            thread.join()
            sys.exit(0)
        print("child", os.waitpid(pid, 0)[1])
        done = True  # @done
    """)
    job, editor = debug(script, "work", "fork", "done", n=1, justMyCode=False)
    editor.stop(0)
    editor.step(0, "stepIn")
    editor.resume()
    editor.stop(0)
    assert editor.line(0) == script.line("done")
    job.expect("worked\n.* child 0")


def test_breakpoints_hit_in_backward_and_hooks_on_native_threads(gloo, debug):
    script = gloo(BACKWARD)
    job, editor = debug(script, ("backward", {"condition": "depth in (70, 0)"}), "hook", "callback")
    for marker, on_main in [
        ("backward", True),
        ("backward", False),
        ("hook", True),
        ("callback", False),
    ]:
        thread = editor.event("stopped")["threadId"]
        frame = editor.request("stackTrace", threadId=thread)["stackFrames"][0]
        assert frame["line"] == script.line(marker)
        assert editor.request("evaluate", expression="on_main()", frameId=frame["id"])[
            "result"
        ] == str(on_main)
        editor.request("continue", threadId=thread)
    assert job.wait() == 0
    assert job.out.count("trained") == 2


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.full
def test_torch_compile_runs_eagerly_on_all_ranks(plain, debug, keep):
    job, editor = debug(
        plain(COMPILED), "inside", n=1 if keep else 2, options=["--keep-compile"] * keep
    )
    if not keep:
        editor.stop(0)
        editor.resume()
    assert job.wait() == 0
    assert job.out.count(f"compiled {float(keep)} _orig_mod.weight") == (1 if keep else 2)
    assert job.err.count("torch.compile runs eagerly") == (0 if keep else 1)
