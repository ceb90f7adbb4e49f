"""Written for CUDA and NCCL. Each part checks itself against one process's work on the host."""

import copy
import io
import os
import sys
import threading

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

RANK, SIZE = int(os.environ["LOCAL_RANK"]), int(os.environ["WORLD_SIZE"])
assert torch.cuda.is_available() and torch.cuda.device_count() >= SIZE
GPU = torch.device("cuda", RANK)
torch.cuda.set_device(GPU)
dist.init_process_group("nccl", device_id=GPU)


def spellings():
    host = torch.ones(2)
    with torch.device("cuda"):
        in_scope = torch.ones(2)
    saved = io.BytesIO()
    torch.save(host, saved)
    saved.seek(0)
    made = [
        *(host.to(device) for device in (GPU, RANK, "cuda", f"cuda:{RANK}", torch.device(RANK))),
        *(torch.ones(2, device=device) for device in (GPU, RANK, "cuda")),
        host.cuda(),
        host.cuda(RANK, non_blocking=True),
        host.to(device="cuda", dtype=torch.float64),
        host.pin_memory().to(GPU, torch.float16, True),
        host.to(in_scope),
        host.type_as(in_scope),
        host.type(torch.cuda.FloatTensor),
        torch.cuda.FloatTensor([1, 1]),
        torch.as_tensor(host, device="cuda"),
        torch.load(saved, map_location="cuda"),
        torch.ones_like(in_scope) * 1,
        nn.Linear(1, 2).to(RANK).requires_grad_(False).bias.fill_(1),
        nn.Linear(1, 2, device=GPU).requires_grad_(False).bias.fill_(1),
        in_scope,
    ]
    for number, tensor in enumerate(made):
        assert (tensor.device, tensor.is_cuda, tensor.tolist()) == (GPU, True, [1, 1]), number
    assert not host.is_cuda and not torch.ones_like(in_scope, device="cpu").is_cuda
    assert torch.cuda.current_device() == in_scope.get_device() == RANK
    if hasattr(torch, "accelerator"):
        assert torch.accelerator.current_accelerator().type == "cuda"
        assert torch.accelerator.device_count() >= SIZE
        torch.accelerator.synchronize()


def moves():
    host = torch.zeros(3)
    there = host.cuda()
    there += 1
    assert host.tolist() == [0, 0, 0]
    assert there.cuda() is there and there.to("cuda") is there and (there * 2)[1:].cuda().is_cuda
    view = there[1:]
    assert view.to(GPU) is view and host.cpu() is host
    for back in (there.cpu(), there.to("cpu")):
        back += 1
        assert not back.is_cuda and there.tolist() == [1, 1, 1]
    assert not host.copy_(there).is_cuda
    layer = nn.Linear(3, 1).cuda()
    layer(there).backward()
    assert layer.weight.grad.cuda() is layer.weight.grad
    assert not layer.to("cpu").weight.is_cuda


def streams_and_memory():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    side, before = torch.cuda.Stream(), torch.cuda.memory_allocated()
    start.record()
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side
        block = torch.ones(1 << 18, device="cuda")
    block.record_stream(side)
    torch.cuda.current_stream().wait_stream(side)
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) > 0
    assert torch.cuda.memory_allocated() - before == 1 << 20
    del block
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() >= 1 << 20
    assert torch.cuda.get_device_properties(0).total_memory == torch.cuda.mem_get_info()[1]
    assert torch.cuda.get_device_name() and torch.cuda.get_device_capability() >= (7, 0)


def random_numbers():
    def draws(device):
        torch.manual_seed(1)
        torch.cuda.manual_seed_all(1)
        return [torch.rand(2).tolist(), torch.rand(2, device=device).tolist()]

    assert draws("cuda") == draws("cpu")
    host_state = torch.get_rng_state()
    torch.cuda.manual_seed(7 + RANK)
    state = torch.cuda.get_rng_state()
    first = torch.randn(3, device="cuda")
    torch.cuda.set_rng_state(state)
    assert torch.equal(first, torch.randn(3, device="cuda"))
    assert torch.equal(host_state, torch.get_rng_state())
    generator = torch.Generator(device="cuda").manual_seed(7 + RANK)
    assert isinstance(generator, torch.Generator)
    assert torch.equal(first, torch.randn(3, device="cuda", generator=generator))
    torch.manual_seed(2)
    states = torch.get_rng_state(), torch.cuda.get_rng_state()
    drawn = torch.rand(1).item(), torch.rand(1, device="cuda").item()
    torch.cuda._lazy_call(lambda: torch.cuda.default_generators[RANK].set_state(states[1]))
    torch.set_rng_state(states[0])
    assert drawn == (torch.rand(1).item(), torch.rand(1, device="cuda").item())
    torch.cuda.manual_seed(3)
    x = torch.ones(64, device="cuda", requires_grad=True)
    kept = checkpoint(lambda x: nn.functional.dropout(x).square(), x, use_reentrant=False)
    kept.sum().backward()
    assert_close(x.grad, 2 * kept)


def autocast():
    layer, x = nn.Linear(4, 4).cuda(), torch.ones(2, 4, device="cuda")
    with torch.autocast("cuda", dtype=torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16 and torch.is_autocast_enabled()
    with torch.autocast("cuda"):
        loss = layer(x).float().sum()
        assert layer(x).dtype == torch.float16
        assert (x.new_ones(512, 256) @ x.new_ones(256, 4)).sum().item() == 512 * 256 * 4
    scaler, optimizer = torch.amp.GradScaler(init_scale=4), torch.optim.SGD(layer.parameters())
    scaler.scale(loss).backward()
    assert layer.bias.grad.tolist() == [8] * 4
    scaler.unscale_(optimizer)
    assert layer.bias.grad.tolist() == [2] * 4


def threads_and_backward():
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return 2 * x

        @staticmethod
        def backward(context, gradient):
            return gradient * torch.full((1,), 2.0, device="cuda")  # @backward

    x = torch.ones(1, device="cuda", requires_grad=True)
    thread = threading.Thread(target=lambda: Twice.apply(x + torch.zeros(1).cuda()).backward())
    thread.start()
    thread.join()
    assert x.grad.item() == 2


def check_training(model, reference, batches, mine, scale=1):
    """`scale` undoes an average over ranks."""
    (model(mine.cuda()).square().sum() * scale).backward()
    reference(batches).square().sum().backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        gradient = ours.grad.full_tensor() if hasattr(ours.grad, "full_tensor") else ours.grad
        assert_close(gradient.cpu(), theirs.grad, atol=1e-3, rtol=1e-3)


def ddp_with_batch_norm():
    reference = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU())
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(reference)).to(RANK)
    model = nn.parallel.DistributedDataParallel(model, device_ids=[RANK], output_device=RANK)
    batches = torch.randn(3 * SIZE, 4)
    check_training(model, reference, batches, batches.chunk(SIZE)[RANK], SIZE)
    assert_close(model.module[1].running_var.cpu(), reference[1].running_var)
    dist.barrier(dist.new_group(backend="nccl"), device_ids=[RANK])


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    reference = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
    model = fully_shard(copy.deepcopy(reference), mesh=init_device_mesh("cuda", (SIZE,)))
    assert next(model.parameters()).is_cuda
    batches = torch.randn(3 * SIZE, 4)
    check_training(model, reference, batches, batches.chunk(SIZE)[RANK], SIZE)


def snapshots_and_stacked_collectives():
    from torch.distributed import fsdp
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
    from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

    host, mesh = torch.zeros(2), init_device_mesh("cuda", (SIZE,))
    for make in (distribute_tensor, DTensor.from_local):
        spread = make(host, mesh, [Replicate()])
        spread += 1
        assert host.tolist() == [0, 0] and spread.full_tensor().is_cuda
    reference = nn.Linear(2, 2)
    model = copy.deepcopy(reference).cuda()
    kept = get_model_state_dict(model, options=StateDictOptions(cpu_offload=True))
    model.requires_grad_(False).weight.zero_()
    assert_close(kept["weight"], reference.weight)
    sharded = fsdp.FullyShardedDataParallel(copy.deepcopy(reference).cuda(), device_id=RANK)
    config = fsdp.FullStateDictConfig(offload_to_cpu=True)
    with sharded.state_dict_type(sharded, fsdp.StateDictType.FULL_STATE_DICT, config):
        assert_close(sharded.state_dict()["weight"], reference.weight)
    stacked = torch.empty(SIZE, 3, device="cuda")
    dist.all_gather_into_tensor(stacked, torch.full((3,), float(RANK), device="cuda"))
    assert stacked[:, 0].tolist() == list(range(SIZE))


def sequence_parallel_attention():
    from torch.distributed.tensor import Shard, parallel

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.qkv, self.out = (
                nn.LayerNorm(4),
                nn.Linear(4, 4 * SIZE),
                nn.Linear(4 * SIZE, 4),
            )

        def forward(self, x):
            heads = self.qkv(self.norm(x)).view(2, -1, 2 * SIZE, 2).transpose(1, 2)
            mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
            return self.out(mixed.transpose(1, 2).flatten(2))

    reference = Attention()
    plan = {
        "norm": parallel.SequenceParallel(),
        "qkv": parallel.ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
        "out": parallel.RowwiseParallel(output_layouts=Shard(1)),
    }
    mesh = init_device_mesh("cuda", (SIZE,))
    model = parallel.parallelize_module(copy.deepcopy(reference).cuda(), mesh, plan)
    batches = torch.randn(2, 3 * SIZE, 4)
    check_training(model, reference, batches, batches.chunk(SIZE, 1)[RANK])


PARTS = [
    spellings,
    moves,
    streams_and_memory,
    random_numbers,
    autocast,
    threads_and_backward,
    ddp_with_batch_norm,
    fsdp2,
    snapshots_and_stacked_collectives,
    sequence_parallel_attention,
]

if __name__ == "__main__":
    for part in PARTS:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            torch.manual_seed(0)
            part()
            print("passed", part.__name__)
    dist.barrier()
