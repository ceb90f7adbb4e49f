"""Looking at tensors on a GPU, whose streams can be waiting for a rank that is paused."""

import re

from harness import data_viewer
from harness.backends import ON_A_GPU, ON_NCCL, STAND_IN_ONLY

WAITS_FOR_THE_GPU = [
    "host.to(device)",
    "host.cuda()",
    "torch.tensor([1.0], device=device)",
    "torch.ones(2, device=device).sum().item()",
    "old[[0, 1]]",
    "old.tolist()",
    "torch.save(old, io.BytesIO())",
    "torch.cuda.synchronize()",
    "torch.cuda.current_stream().synchronize()",
    "torch.cuda.empty_cache()",
]


@ON_NCCL
def test_no_expression_waits_for_a_stream_that_waits_for_a_paused_rank(distributed, debug):
    script = distributed("""
        import io
        host, old, x = torch.ones(2), torch.arange(4.0, device=device), torch.ones(4, device=device)
        if rank == 1:
            x += 1  # @behind
        dist.all_reduce(x)
        if rank == 0:
            pass  # @ahead
        print("sum", x[0].item())
    """)
    job, editor = debug(script, "behind", "ahead", ranks="all")
    editor.stops([0, 1])
    assert editor.values(0)["x"].endswith("pending (the GPU is busy)")
    for expression in WAITS_FOR_THE_GPU:
        assert "pending" in editor.refusal(0, expression), expression
    assert editor.evaluate(0, "host.sum().item(), x.shape") == "(2.0, torch.Size([4]))"

    for _ in range(2):
        editor.step(1)
    assert editor.evaluate(1, "compare x").startswith("same")
    for expression in WAITS_FOR_THE_GPU:
        editor.evaluate(0, expression)
    editor.resume()
    assert job.wait() == 0
    assert job.out.count("sum 3.0") == 2


@ON_NCCL
def test_a_receive_that_is_posted_early_leaves_other_tensors_readable(distributed, debug):
    """A kernel's first launch would wait for that receive, so looking must launch none."""
    script = distributed("""
        connect(pairs=[(1, 0)])
        flag, y = torch.zeros(1, device=device), torch.arange(6.0, device=device).reshape(2, 3)
        column, huge = y[:, 1], torch.empty(1 << 27, device=device)
        if rank == 0:
            work = dist.irecv(flag, 1)
        print("read", y.tolist())  # @look
        dist.send(flag, 0) if rank else work.wait()
        dist.destroy_process_group()
    """)
    job, editor = debug(script, "look", ranks="all", env={"STAND_IN_LAZY_LOADING": "1"})
    editor.stops([0, 1])
    shown = editor.values(0)
    assert shown["y"].endswith("[[0.0, 1.0, 2.0], [3.0, 4.0, 5.0]]")
    heading, rows = data_viewer.array(editor, 0, "y", 0, 1, 2, 2, pattern="%d")
    assert (heading["min"], heading["max"], rows) == ("0.0", "5.0", [["1", "2"], ["4", "5"]])
    assert shown["column"].endswith("[1.0, 4.0]")
    assert re.search(r"cuda:\d+: \[\[0.0, 3.0\]", editor.evaluate(0, "(y * 3).t()[:, :2] / 3"))
    assert editor.evaluate(0, "y.pow(2).sum().item(), column.tolist()") == "(55.0, [1.0, 4.0])"
    assert "3.0, 4.0" in editor.evaluate(0, "str(y)")
    assert editor.evaluate(0, "compare column").startswith("same")
    assert "over 256 MiB" in editor.refusal(0, "huge.sum()")
    assert "pending" in editor.refusal(0, "torch.cuda.synchronize()")
    assert "rank 0: pending" in editor.evaluate(0, "all: RANK or work.wait()")
    assert (
        editor.evaluate(0, "(y.t() * 1).stride(), y.clone().t_().tolist()[0]")
        == "((1, 3), [0.0, 3.0])"
    )
    assert editor.evaluate(0, "__import__('copy').deepcopy(y).sum().item()") == "15.0"
    editor.evaluate(0, "y.sub_(1)")
    editor.resume()
    assert job.wait() == 0
    assert "[rank 0] read [[-1.0, 0.0, 1.0], [2.0, 3.0, 4.0]]" in job.out


@ON_A_GPU
@STAND_IN_ONLY
def test_a_waiting_rank_is_read_on_its_own_gpu_and_stream(distributed, debug):
    script = distributed("""
        x = torch.ones(2, device=device)
        with torch.cuda.stream(torch.cuda.Stream()):
            dist.all_reduce(x)  # @reduce
            x.tolist()
        print("contexts", [n for n in range(4) if torch._C._cuda_hasPrimaryContext(n)])
    """)
    job, editor = debug(script, "reduce")
    editor.stop(0)
    editor.wait_for_name(r"rank 1 \(waiting in all_reduce.*")
    assert editor.values(1)["x"] == "float32[2] cuda:1: pending (the GPU is busy)"
    assert editor.evaluate(1, "torch.cuda.current_device()") == "1"
    assert "cuda:1 is busy" in editor.refusal(1, "torch.ones(1, device='cuda')")
    for expression in (
        "x.to(1)",
        "torch.ones(1, device='cuda:1')",
        "torch.tensor(1, device=1)",
        "torch.cuda.synchronize(1)",
    ):
        assert "cuda:1 is not this rank's GPU" in editor.refusal(0, expression)
    editor.resume()
    assert job.wait() == 0
    assert sorted(job.out.splitlines()) == ["[rank 0] contexts [0]", "[rank 1] contexts [1]"]


@ON_A_GPU
def test_a_stop_inside_a_graphs_capture_does_not_spoil_it(distributed, debug):
    script = distributed("""
        x, graph = torch.ones(2, device=device), torch.cuda.CUDAGraph()
        time.sleep(1.5)  # as torch advises, so that its watchdog has nothing left to query
        with torch.cuda.graph(graph):
            dist.all_reduce(x)
            y = x + 1  # @inside
        graph.replay()
        print("result", y.tolist())
    """)
    job, editor = debug(script, "inside", ranks="all")
    editor.stops([0, 1])
    assert "pending" in editor.values(0)["x"]
    assert "pending" in editor.refusal(0, "x.sum()")
    assert "pending" in editor.refusal(0, "torch.cuda.synchronize()")
    editor.resume()
    assert job.wait() == 0
    assert job.out.count("result [3.0, 3.0]") == 2
