"""The benchmark's work: small DDP steps with a barrier and a broadcast, which we wrap."""

import itertools
import json
import os
import sys
import time

import torch
import torch.distributed as dist

WARM_UP, STEPS = 50, 400


def main():
    dist.init_process_group("gloo")
    layers = [torch.nn.Linear(256, 256) for _ in range(4)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    batch = torch.randn(128, 256)
    is_endless = "--for-ever" in sys.argv
    for step in itertools.count() if is_endless else range(WARM_UP + STEPS):
        if is_endless and step % 25 == 0 and dist.get_rank() == 0:
            print(f"step {step} at {time.perf_counter()}")
        if step == WARM_UP:
            started = time.perf_counter()
        dist.broadcast(batch, 0)
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        dist.barrier()
    passed = time.perf_counter() - started
    if dist.get_rank() == 0:
        print(json.dumps({"step": passed / STEPS}), flush=True)
    dist.barrier()
    os._exit(0)  # gloo's teardown can hang once DDP has used it


if __name__ == "__main__":
    main()
