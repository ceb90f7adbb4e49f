"""A two-layer MLP, split across the ranks by hand, and checked against the unsharded model.

    distdebug run -n 4 --debug-rank all scripts/examples/tensor_parallel.py

Each rank holds some columns of the first layer and the matching rows of the second, so its output
is a partial sum. One all_reduce completes it.
"""

import os

import torch
import torch.distributed as dist

WIDTH, HIDDEN, BATCH = 8, 48, 2


def forward(x, up_shard, down_shard):
    hidden = torch.relu(x @ up_shard)
    output = hidden @ down_shard
    dist.all_reduce(output)  # break here: `output` is still this rank's part
    return output


def main():
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    on_gpus = torch.cuda.device_count() >= world_size
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")

    torch.manual_seed(0)  # the same full weights on every rank
    x = torch.randn(BATCH, WIDTH).to(device)
    up = torch.randn(WIDTH, HIDDEN).to(device)
    down = torch.randn(HIDDEN, WIDTH).to(device)

    up_shard = up.tensor_split(world_size, dim=1)[rank]
    down_shard = down.tensor_split(world_size, dim=0)[rank]
    output = forward(x, up_shard, down_shard)

    error = (output - torch.relu(x @ up) @ down).abs().max().item()
    if not error < 1e-3:
        raise SystemExit(f"the output is {error} away from the unsharded model's")
    print(f"shard {tuple(up_shard.shape)} on {device}: output matches the unsharded model")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
