"""Takes small DDP steps with a barrier and a broadcast for ever, and prints a step's time."""

import itertools
import time

import torch
import torch.distributed as dist

WARM_UP, STEPS = 2, 25  # batches, and the steps in a batch


def main():
    dist.init_process_group("gloo")
    layers = [torch.nn.Linear(256, 256) for _ in range(4)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    batch = torch.randn(128, 256)
    for number in itertools.count():
        started = time.perf_counter()
        for _ in range(STEPS):
            dist.broadcast(batch, 0)
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            dist.barrier()
        if number >= WARM_UP and dist.get_rank() == 0:
            print("took", (time.perf_counter() - started) / STEPS, flush=True)


if __name__ == "__main__":
    main()
