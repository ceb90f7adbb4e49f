"""--cpu gives the answers that CUDA and NCCL give, and owns up to what it cannot do."""

import os
import sys
import types

import pytest

from distdebug.launcher.jobs import gpu_notices

from harness.backends import IS_REAL_GPU, ON_A_GPU
from harness.versions import needs_torch

HEADER = """\
import os
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
dist.barrier()
"""

# Each case starts an operation, and returns its Work, its results, and any inputs that must stay.
COLLECTIVES = """
    import itertools
    import torch.distributed._functional_collectives as functional
    ranks, FLOAT8 = range(size), torch.float8_e4m3fn

    def mine(*shape, dtype=torch.float32, plus=0):
        values = torch.arange(torch.Size(shape).numel()).view(shape) * (rank + 1) + plus - 1
        return values.to(dtype).cuda()

    def blank(*shape, dtype=torch.float32):
        return torch.zeros(shape).to(dtype).cuda()

    def all_reduce(op, dtype, later):
        x = mine(4, dtype=dtype)
        return dist.all_reduce(x, op, async_op=later), [x]

    def all_reduce_coalesced(op, dtype, later):
        both = [mine(2, dtype=dtype), mine(3, dtype=dtype, plus=1)]
        return dist.all_reduce_coalesced(both, op, async_op=later), both

    def reduce(op, dtype, later):
        x = mine(4, dtype=dtype)
        return dist.reduce(x, 1, op, async_op=later), [x] * (rank == 1), [x] * (rank != 1)

    def reduce_scatter_stacked(op, dtype, later):
        out, x = blank(2, dtype=dtype), mine(size, 2, dtype=dtype)
        return dist.reduce_scatter_tensor(output=out, input=x, op=op, async_op=later), [out], [x]

    def reduce_scatter_uneven(op, dtype, later):
        out, parts = blank(rank + 1, dtype=dtype), [mine(r + 1, dtype=dtype) for r in ranks]
        return dist.reduce_scatter(out, parts, op, async_op=later), [out], parts

    def all_gather_uneven(dtype, later):
        parts = [blank(r, 2, dtype=dtype) for r in ranks]
        return dist.all_gather(parts, mine(rank, 2, dtype=dtype), async_op=later), parts

    def all_gather_reshaped(dtype, later):
        parts = [blank(2, 2, dtype=dtype) for r in ranks]
        x = mine(4, dtype=dtype) if rank else mine(2, 2, dtype=dtype)
        return dist.all_gather(parts, x, async_op=later), parts

    def all_gather_stacked(dtype, later):
        whole = blank(size, 2, dtype=dtype)
        return dist.all_gather_into_tensor(whole, mine(2, dtype=dtype), async_op=later), [whole]

    def all_to_all_uneven(dtype, later):  # rank 0's own lists are even
        sent = [mine(1 + rank * r * rank, 2, dtype=dtype, plus=r) for r in ranks]
        parts = [blank(1 + r * rank * r, 2, dtype=dtype) for r in ranks]
        return dist.all_to_all(parts, sent, async_op=later), parts

    def all_to_all_splits(dtype, later):  # rank 0 sends nothing
        out, x = blank(sum(ranks), 2, dtype=dtype), mine(rank * size, 2, dtype=dtype)
        return dist.all_to_all_single(out, x, list(ranks), [rank] * size, async_op=later), [out]

    def broadcast(dtype, later):
        x = mine(3, dtype=dtype)
        return dist.broadcast(x, 1, async_op=later), [x]

    def functional_moves(dtype, later):
        x, world = mine(rank * size, dtype=dtype), dist.group.WORLD
        exchanged = functional.all_to_all_single(x, list(ranks), [rank] * size, world)
        gathered = functional.all_gather_tensor(mine(2, dtype=dtype), 0, world)
        return None, [exchanged.wait(), gathered.wait()]

    def show(name, work, results, inputs=(), factor=1):
        if work is not None:
            work.wait()
        if factor != 1 and os.environ.get("IGNORES_FACTORS"):
            results = [x * factor for x in results]
        print(name, [(x.dtype, x.is_cuda, x.cpu().float().tolist()) for x in (*results, *inputs)])

    scaled = dist._make_nccl_premul_sum
    OPS = {
        "premultiplied": (scaled(0.5), torch.float32, 0.5),
        "by a tensor": (scaled(torch.tensor([3.0], device="cuda")), torch.float32, 3),
        "in half": (scaled(0.25), torch.float16, 0.25),
        "average": (ReduceOp.AVG, torch.int64, 1),
        "any": (ReduceOp.SUM, torch.bool, 1),
    }
    REDUCING = [all_reduce, all_reduce_coalesced, reduce]
    REDUCING += [reduce_scatter_stacked, reduce_scatter_uneven]
    MOVING = [all_gather_uneven, all_gather_reshaped, all_gather_stacked]
    MOVING += [all_to_all_uneven, all_to_all_splits, broadcast, functional_moves]
    for later in (False, True):
        for case, name in itertools.product(REDUCING, OPS):
            op, dtype, factor = OPS[name]
            show((case.__name__, name, later), *case(op, dtype, later), factor=factor)
        for case, dtype in itertools.product(MOVING, (torch.float32, torch.bool, FLOAT8)):
            show((case.__name__, later), *case(dtype, later))

    with torch.inference_mode():
        show("for inference", *all_gather_uneven(torch.int64, True))

    tokens = mine(rank * size).requires_grad_()
    exchange = functional.all_to_all_single_autograd
    exchange(tokens, list(ranks), [rank] * size, dist.group.WORLD).square().sum().backward()
    show("experts", None, [tokens.grad])

    from torch.distributed.fsdp import fully_shard
    layer = torch.nn.Linear(2, size, bias=False).cuda()
    fully_shard(layer, mesh=dist.init_device_mesh("cuda", (size,)))
    layer.set_gradient_divide_factor(8.0)
    layer(mine(2, 2)).sum().backward()
    show("FSDP", None, [layer.weight.grad.full_tensor()], factor=1 / 8)
    dist.destroy_process_group()
"""


@ON_A_GPU
@needs_torch(2, 8, reason="has no set_gradient_divide_factor")
def test_collectives_give_what_nccl_gives(write, run, backend):
    if backend.torch_version < (2, 8):
        pytest.skip("older torch has no set_gradient_divide_factor")
    script = write(COLLECTIVES, header=HEADER)
    # The stand-in takes PREMUL_SUM for SUM, so there the script multiplies the results itself.
    env = {"IGNORES_FACTORS": None if IS_REAL_GPU else "1"}
    on_nccl = sorted(run("-n", 3, script, env=env).out.splitlines())
    without_cuda = {name: None for name in backend.env if name not in ("PATH", "DISTDEBUG_PYTHON")}
    python = os.environ.get("TEST_RANK_PYTHON", sys.executable)
    options = ("--cpu", "--check-collectives", "--python", python)
    assert sorted(run("-n", 3, *options, script, env=without_cuda).out.splitlines()) == on_nccl
    assert len(on_nccl) == 3 * (2 * (5 * 5 + 7 * 3) + 3)


@pytest.mark.full
@needs_torch(2, 6, reason="has no public fully_shard")
def test_shards_of_random_dtensors_differ_and_replicas_agree(write, run):
    script = """
        from torch.distributed import tensor as dtensor
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import Replicate, Shard
        from torch.utils.checkpoint import checkpoint
        mesh = dist.init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))

        def twins(x):  # for each rank, the first rank that has the same values
            parts = [None] * size
            dist.all_gather_object(parts, x.to_local().tolist())
            return [parts.index(part) for part in parts]

        def ones(*placements):
            return dtensor.ones(64, 8, device_mesh=mesh, placements=placements)

        torch.manual_seed(rank)  # the first random operation gives every rank the state of rank 0
        for placements, expected in [
            ((Replicate(), Replicate()), [0, 0, 0, 0]),
            ((Replicate(), Shard(0)), [0, 1, 0, 1]),
            ((Shard(1), Replicate()), [0, 0, 2, 2]),
            ((Shard(0), Shard(0)), [0, 1, 2, 3]),
        ]:
            torch.rand(rank + 1)  # the host's draws are no concern of the GPU's
            assert twins(ones(*placements).normal_()) == expected
            assert twins(torch.nn.functional.dropout(ones(*placements))) == expected
            assert twins(dtensor.rand(8, 8, device_mesh=mesh, placements=placements)) == expected
            torch.manual_seed(0)

        def draw():
            return torch.rand_like(ones(Shard(0), Replicate())).to_local().tolist()

        state, first = torch.cuda.get_rng_state(), draw()
        assert draw() != first
        torch.cuda.set_rng_state(state.clone())
        assert draw() == first
        torch.manual_seed(0)
        assert draw() == first

        x = ones(Shard(0), Shard(1)).requires_grad_()
        kept = checkpoint(lambda x: torch.nn.functional.dropout(x) ** 2, x, use_reentrant=False)
        kept.sum().backward()
        assert torch.equal(x.grad.to_local(), 2 * kept.to_local())

        with torch.device("meta"):
            layer = torch.nn.Linear(4, 7)  # uneven shards must leave the ranks' states equal
        fully_shard(layer, mesh=mesh).to_empty(device="cuda").reset_parameters()
        assert twins(layer.weight) == [0, 1, 0, 1]
        assert layer.weight.full_tensor().unique().numel() == 28
        assert twins(ones(Replicate(), Replicate()).uniform_()) == [0, 0, 0, 0]
        dist.barrier()
    """
    assert "Warning" not in run("-n", 4, "--cpu", write(script, header=HEADER)).err


@pytest.mark.full
@needs_torch(2, 9, reason="has no AuxRequest")
def test_flex_attention_and_capturable_optimizers_train(write, run):
    script = write("""
        import torch
        from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
        from torch.testing import assert_close

        q = torch.randn(1, 2, 128, 16, device="cuda", requires_grad=True)
        slopes = torch.ones(2, device="cuda", requires_grad=True)
        place = torch.arange(128, device="cuda")
        scores = q @ q.mT / 4 + slopes[:, None, None] * (place - place[:, None])
        scores = scores.masked_fill(place > place[:, None], -torch.inf)
        wanted = scores.softmax(-1) @ q
        gradients = torch.autograd.grad(wanted.square().sum(), [q, slopes])
        for wrap in (lambda function: function, torch.compile):
            make = wrap(create_block_mask)
            mask = make(lambda b, h, i, j: place[i] >= j, None, None, 128, 128, device="cuda")
            out, extra = wrap(flex_attention)(
                q, q, q,
                lambda s, b, h, i, j: s + slopes[h] * (j - i) + torch.zeros((), device="cuda"),
                mask.to("cuda"),
                return_aux=AuxRequest(lse=True, max_scores=True),
            )
            assert out.is_cuda
            assert_close([out, *extra], [wanted, scores.logsumexp(-1), scores.amax(-1)])
            got = torch.autograd.grad(out.square().sum(), [q, slopes])
            assert_close(got, gradients, atol=1e-3, rtol=1e-3)

        x = torch.ones(2, device="cuda", requires_grad=True)
        branches = lambda x: x * torch.full((2,), 3.0).to("cuda"), lambda x: x * 2
        torch.cond(x.sum() > 0, *branches, [x]).sum().backward()
        assert x.grad.tolist() == [3, 3]

        with torch.autocast("cuda", torch.float32):
            assert (q.bfloat16() @ q.bfloat16().mT).dtype == torch.float32

        def trained(kind, **options):
            weight = torch.ones(3, device="cuda", requires_grad=True)
            optimizer = getattr(torch.optim, kind)([weight], **options)
            for _ in range(2):
                weight.square().sum().backward()
                optimizer.step()
            return weight

        for kind in "Adadelta Adam AdamW Adamax ASGD NAdam RAdam RMSprop Rprop".split():
            for foreach in (None, True):
                assert_close(trained(kind, capturable=True, foreach=foreach), trained(kind))
        rate = torch.tensor(1e-3, device="cuda")
        assert_close(trained("AdamW", capturable=True, fused=True, lr=rate), trained("AdamW"))
    """)
    run("-n", 1, "--cpu", script)


@pytest.mark.full
@needs_torch(2, 9, reason="its compiler cannot trace the emulation")
def test_compiled_code_names_gpus_and_leaves_out_flex_attention(write, run):
    script = write("""
        import torch
        from torch.nn.attention.flex_attention import flex_attention
        from torch._inductor.codecache import CacheBase

        def without_flex(graph, inputs):  # inductor has no such kernel to train on the CPU
            assert "flex_attention" not in graph.code
            return graph

        CacheBase.get_system()
        q = torch.ones(1, 1, 128, 16, device="cuda", requires_grad=True)
        shift = lambda x: (x + torch.ones(1, device="cuda")).cuda().to("cuda", torch.float64)
        assert torch.compile(shift, backend="eager", fullgraph=True)(q).is_cuda
        torch.compile(flex_attention, backend=without_flex)(q, q, q).sum().backward()
        torch.compiler.reset()
        try:
            torch.compile(flex_attention, fullgraph=True)(q, q, q)
        except Exception as error:
            print(error)
    """)
    assert "--cpu cannot emulate" in run("-n", 1, "--cpu", "--keep-compile", script).out


@pytest.mark.full
@pytest.mark.parametrize(("ranks", "method"), [(1, "spawn"), (2, "forkserver")])
def test_a_ranks_children_have_its_gpu(write, run, ranks, method):
    script = write(f"""
        import os
        import torch
        context = torch.multiprocessing.get_context("{method}")

        class Data:
            def __len__(self):
                return 1

            def __getitem__(self, index):
                return torch.ones(2, device="cuda"), torch.ones(2), torch.cuda.device_count()

        def child(shared):
            assert torch.cuda.is_available() and shared.is_cuda
            shared += torch.ones(1).cuda()

        if __name__ == "__main__" and os.environ["RANK"] == "0":
            shared = torch.zeros(1, device="cuda")
            if {ranks} > 1:
                process = context.Process(target=child, args=[shared])
                process.start()
                process.join()
                assert shared.item() == 1
            loader = torch.utils.data.DataLoader(
                Data(), num_workers=1, multiprocessing_context=context
            )
            ((there, here, count),) = loader
            print(there.device, here.device, count.item())
    """)
    assert run("-n", ranks, "--cpu", script).out == f"[rank 0] cuda:0 cpu {ranks}\n"


@pytest.mark.full
def test_polled_results_arrive_and_errors_name_their_true_cause(write, run):
    script = """
        assert torch.histc(torch.tensor([0, 1, 1]).cuda(), 2, 0, 1).tolist() == [1, 2]
        for is_polled in (False, True):
            parts, out = [torch.zeros(n).cuda() for n in (1, 2)], torch.zeros(1).cuda()
            own_factor = dist._make_nccl_premul_sum(rank + 1.0)
            for work in (
                dist.all_gather(parts, torch.ones(rank + 1).cuda(), async_op=True),
                dist.reduce_scatter_tensor(out, torch.ones(2).cuda(), own_factor, async_op=True),
            ):
                while not (work.is_completed() if is_polled else work.get_future().wait()):
                    pass
            assert torch.cat([*parts, out]).tolist() == [1, 1, 1, 3]

        def said(action):
            try:
                action()
            except Exception as error:
                return str(error)

        class Own(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x.clone())

            @staticmethod
            def backward(context, gradient):
                raise RuntimeError("my layer is not supported on CPU")

        @torch.library.custom_op("test::kernel", mutates_args=(), device_types="cuda")
        def kernel(x: torch.Tensor) -> torch.Tensor:
            return x.clone()

        x = torch.ones(4, device="cuda", requires_grad=True)
        for action in (lambda: kernel(x), lambda: torch.fft.rfft(x.half())):
            assert said(action).startswith("distdebug --cpu cannot emulate")
        for action in (
            lambda: kernel(torch.ones(4)),  # the script has left it on the host
            lambda: x @ x[:3],
            lambda: x.long().softmax(0),
            lambda: Own.apply(x).sum().backward(),
        ):
            assert "--cpu" not in said(action)

        parts = [torch.ones(n, device="cuda") for n in (1 + rank, 3)]
        error = said(lambda: dist.all_gather(parts, parts[rank].clone()))
        assert rank == 0 or "expected 2 elements from the group's rank 0, which gave 1" in error
        dist.barrier()
        raise ValueError("the cuda config needs 8 GPUs")
    """
    job = run("-n", 2, "--cpu", write(script, header=HEADER, name="train_cuda.py"), code=1)
    assert "needs 8 GPUs" in job.last_line and job.err.count("--cpu") == 1


@pytest.mark.parametrize(
    ("error", "is_blamed"),
    [
        ("AssertionError: Torch not compiled with CUDA enabled", True),
        ("AttributeError: module 'torch._C' has no attribute '_cuda_getDevice'", True),
        ("RuntimeError: Tried to instantiate dummy base class _graph_pool_handle", True),
        ("RuntimeError: Backend gloo does not implement startCoalescing", True),
        ("RuntimeError: ProcessGroupGloo does not support alltoall", True),
        ("RuntimeError: q must be on CUDA", True),
        ("RuntimeError: Expected x.is_cuda() to be true, but got false.", True),
        ("ImportError: libcuda.so.1: cannot open shared object file", True),
        ("KeyError: 'cuda'", False),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'nccl.yaml'", False),
        ("ZeroDivisionError: division by zero (raised at gpu.py:3)", False),
        ("AssertionError: the batch must divide by the number of GPUs", False),
        ("AssertionError: tensor([1.], device='cuda:0')", False),
        ("RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer", False),
    ],
)
def test_only_errors_that_emulation_causes_get_its_hint(error, is_blamed):
    assert bool(gpu_notices.advice(types.SimpleNamespace(cpu=True), error)) == is_blamed


@pytest.mark.full
def test_torchtitans_cuda_graphs_are_turned_off(write, run):
    trainer = """
        class Trainer:
            def __init__(self, config):
                print(config.training.disable_cuda_graphs)
    """
    write(trainer, name="torchtitan/trainer.py")
    script = write("""
        from types import SimpleNamespace as Config
        from torchtitan.trainer import Trainer
        Trainer(Config(training=Config(disable_cuda_graphs=False)))
    """)
    job = run("-n", 1, "--cpu", script)
    assert job.out == "[rank 0] True\n" and "disable_cuda_graphs" in job.err
    assert run("-n", 1, script).out == "[rank 0] False\n"
