"""One model in many layouts, for `diff`. On one rank, every layout is the plain model.

The first argument is the layout. Any others name a planted bug, or a variant such as `bf16`.
"""

import contextlib
import sys

import torch
import torch.distributed as dist
from on_backend import device, join, rank
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

LAYOUT, *WORDS = sys.argv[1:]
WIDTH, BATCH, LENGTH = 32, 8, 12
join()
world = dist.get_world_size()
dp = {"ddp": world, "accumulate": world, "fsdp": world, "fsdp_tp": min(world, 2)}.get(LAYOUT, 1)
tp = world // dp if LAYOUT in ("tp", "sp", "fsdp_tp", "by_hand") else 1


def has(bug):
    return bug in WORDS and world > 1


class Reduce(torch.autograd.Function):
    """An all_reduce in forward, or else in backward."""

    @staticmethod
    def forward(context, x, is_in_forward):
        context.is_in_forward = is_in_forward
        return Reduce.summed(x) if is_in_forward else x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient if context.is_in_forward else Reduce.summed(gradient), None

    @staticmethod
    def summed(x):
        dist.all_reduce(x := x.contiguous().clone())
        return x


class Gated(nn.Module):
    def __init__(self, is_faulty):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(2 * WIDTH, WIDTH, bias=False)
        self.is_faulty = is_faulty
        self.is_fused = LAYOUT == "by_hand"

    def forward(self, x):
        if self.is_fused and not (self.is_faulty and has("no_backward_reduce")):
            x = Reduce.apply(x, False)
        hidden = self.up(x)  # @up
        gate, value = (
            hidden.chunk(2, -1) if self.is_fused else (hidden[..., ::2], hidden[..., 1::2])
        )
        if self.is_faulty and "local_mean" in WORDS:  # a shard's mean is not the whole's
            gate = gate - gate.mean(-1, keepdim=True)
        y = self.down(nn.functional.silu(gate) * value)  # @down
        if self.is_fused and not (self.is_faulty and has("no_forward_reduce")):
            y = Reduce.apply(y, True)
        return y


class Norm(nn.LayerNorm):
    """Computes in float32, since the stand-in has no backward for it in 16 bits."""

    def forward(self, x):
        weights = self.weight.float(), self.bias.float()
        return nn.functional.layer_norm(x.float(), [WIDTH], *weights, self.eps).to(x.dtype)


class Block(nn.Module):
    def __init__(self, is_faulty):
        super().__init__()
        self.norm, self.mlp = Norm(WIDTH), Gated(is_faulty)
        self.drop = nn.Dropout(0.2 if "dropout" in WORDS else 0)

    def forward(self, x):
        x = x.detach() if self.mlp.is_faulty and has("cuts_graph") else x
        return x + self.drop(self.mlp(self.norm(x)))


def keeping_collectives():
    from torch.utils.checkpoint import create_selective_checkpoint_contexts

    kept = [torch.ops._c10d_functional.reduce_scatter_tensor.default]
    return create_selective_checkpoint_contexts(kept)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(is_faulty=index == 2) for index in range(4)))

    def forward(self, x):
        for block in self.blocks:
            if "checkpoint" in WORDS and world > 1:
                x = checkpoint(block, x.requires_grad_(), use_reentrant=True)
            elif "selective" in WORDS:
                x = checkpoint(block, x, use_reentrant=False, context_fn=keeping_collectives)
            else:
                x = block(x)
        return x


def cut_by_hand(net):
    for index, mlp in enumerate(block.mlp for block in net.blocks):
        halves = 1 if index == 2 and has("cut_as_one") else 2
        for name in ("weight", "bias"):
            parts = [half.chunk(tp)[rank] for half in getattr(mlp.up, name).chunk(halves)]
            setattr(mlp.up, name, nn.Parameter(torch.cat(parts)))
        mlp.down.weight = nn.Parameter(mlp.down.weight.chunk(tp, 1)[rank].clone())


def distributed(net):
    mesh = init_device_mesh(device.type, (world // tp, tp), mesh_dim_names=("dp", "tp"))
    if LAYOUT == "by_hand":
        cut_by_hand(net)
    elif tp > 1:
        from torch.distributed.tensor import Replicate, Shard, parallel

        outside = Shard(1) if LAYOUT == "sp" else Replicate()
        for block in net.blocks:
            up = parallel.ColwiseParallel(input_layouts=outside)
            plan = {"up": up, "down": parallel.RowwiseParallel(output_layouts=outside)}
            parallel.parallelize_module(block.mlp, mesh["tp"], plan)
    if "fsdp" in LAYOUT:
        from torch.distributed.fsdp import fully_shard

        for module in (*net.blocks, net):
            fully_shard(module, mesh=mesh["dp"])
    return nn.parallel.DistributedDataParallel(net) if LAYOUT in ("ddp", "accumulate") else net


def batch(step):
    seed = step + 10 * rank * has("own_data")
    whole = torch.randn(2, BATCH, LENGTH, WIDTH, generator=torch.Generator().manual_seed(seed))
    own = whole[:, 0 if has("same_data") else rank // tp % dp :: dp]  # as DistributedSampler does
    return (own.chunk(tp, 2)[rank] if LAYOUT == "sp" else own).to(device, dtype)


def backward(x, target):
    parts = 4 // dp if LAYOUT == "accumulate" else 1
    for index, (rows, wanted) in enumerate(zip(x.chunk(parts), target.chunk(parts), strict=True)):
        with model.no_sync() if index < parts - 1 and world > 1 else contextlib.nullcontext():
            output = (net if has("bypass") else model)(rows)
            loss = (output.float() - wanted).square().mean() / (tp if LAYOUT == "sp" else 1)
            (loss / parts).backward()
    for name, weight in net.named_parameters():
        if LAYOUT == "sp" and ".norm." in name and not (has("unreduced") and "2.norm.w" in name):
            dist.all_reduce(weight.grad)


dtype = torch.bfloat16 if "bf16" in WORDS else torch.float32
torch.manual_seed(world if "seed_by_size" in WORDS else 0)
model = net = Net().to(device, dtype)
if has("own_seed") and rank:
    nn.init.normal_(net.blocks[1].norm.weight)
if LAYOUT == "pipeline" and world > 1:
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    net.blocks = nn.Sequential(*list(net.blocks)[2 * rank : 2 * rank + 2])  # numbered anew
    if has("wrong_epsilon") and rank:
        net.blocks[0].norm.eps = 0.1
    schedule = ScheduleGPipe(PipelineStage(net, rank, 2, device), 2, loss_fn=nn.MSELoss())

    def backward(x, target):
        schedule.step(target=target) if rank else schedule.step(x)
elif world > 1:
    model = distributed(net)
if "inference" in WORDS:
    with torch.inference_mode():
        for step in range(3):
            model(batch(step)[0])
    sys.exit()
rate = 0.01 * (world if has("rate_by_size") else 1)
kind = torch.optim.SGD if "sgd" in WORDS else torch.optim.AdamW
optimizer = None if "no_optimizer" in WORDS else kind(model.parameters(), rate, foreach=False)
for step in range(4):
    backward(*batch(step))
    if optimizer is None:
        with torch.no_grad():
            for weight in model.parameters():
                weight -= rate * weight.grad
    else:
        optimizer.step()  # @step
    model.zero_grad()
    print("finished step", step)
dist.barrier()
dist.destroy_process_group()
