"""DDP with a planted hang: the data does not divide evenly, so rank 0 has one batch more.

distdebug run -n 3 scripts/examples/uneven_batches.py
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()  # hangs here
        optimizer.step()


def main():
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    batches = torch.randn(3 * world_size + 1, 4, 8)
    train(model, batches[rank::world_size])
    dist.barrier()
    print("finished")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
