"""Where CUDA and NCCL block the host. On a GPU, these check that the stand-in's rules are true."""

from harness.backends import ON_A_GPU, ON_NCCL

# Rank 1 makes each call only once rank 0 has returned from it, or has been in it for two seconds.
BLOCKING = """
import threading
def blocks(name, call):
    returned = f"returned from {name}"
    if rank == 0:
        timer = threading.Timer(2, lambda: open(returned, "w").close())
        timer.start()
        call()
        print(name, "blocks" if os.path.exists(returned) else "returns")
        timer.cancel()
        open(returned, "w").close()
    else:
        while not os.path.exists(returned):
            time.sleep(0.01)
        call()
    torch.cuda.synchronize()

x, fresh = torch.ones(4, device=device), dist.new_group()
transfer = lambda: dist.recv(x, 1) if rank == 0 else dist.send(x, 0)
blocks("a first collective", lambda: dist.all_reduce(x, group=fresh))
blocks("a later collective", lambda: dist.all_reduce(x, group=fresh))
blocks("reading its result", lambda: (dist.all_reduce(x), x.tolist()))
blocks("a first recv", transfer)
blocks("a later recv", transfer)
send = lambda: (dist.send(x, 1) if rank == 0 else dist.recv(x, 0), x.tolist())
blocks("a first send", send)
blocks("a later small send", send)
blocks("a barrier", dist.barrier)
print("sum", x[0].item())
blocks("destroy", dist.destroy_process_group)
"""


@ON_NCCL
def test_which_calls_block_the_host(distributed, run):
    lines = run("-n", 2, distributed(BLOCKING)).out.splitlines()
    assert [line.removeprefix("[rank 0] ") for line in lines if "[rank 0]" in line] == [
        "a first collective blocks",
        "a later collective returns",
        "reading its result blocks",
        "a first recv blocks",
        "a later recv returns",
        "a first send blocks",
        "a later small send returns",
        "a barrier blocks",
        "sum 8.0",
        "destroy blocks",
    ]


@ON_A_GPU
def test_values_follow_the_stream_and_match_the_cpus(distributed, run):
    script = distributed("""
        import copy, threading
        on_cpu = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
        on_gpu, batch = copy.deepcopy(on_cpu).to(device), torch.randn(3, 2, 8)
        on_gpu.linear1.weight.register_hook(lambda _: print(threading.current_thread().name))
        on_cpu(batch).square().sum().backward()
        on_gpu(batch.to(device)).square().sum().backward()
        for ours, theirs in zip(on_gpu.parameters(), on_cpu.parameters()):
            torch.testing.assert_close(ours.grad.cpu(), theirs.grad, atol=1e-3, rtol=1e-3)

        x, side = torch.zeros(1, device=device), torch.cuda.Stream()
        x.add(1).item()
        x += 0
        busy(2)
        x += 1
        with torch.cuda.stream(side):
            early = x.item()
        print(early, x.item())
    """)
    thread, values = run("-n", 1, script).out.splitlines()
    assert "MainThread" not in thread
    assert values == "[rank 0] 0.0 1.0"
