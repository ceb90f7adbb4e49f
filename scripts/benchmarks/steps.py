"""The benchmark's work: small DDP steps with a barrier and a broadcast, which we wrap."""

import json
import os
import time

import psutil
import torch
import torch.distributed as dist

WARM_UP, STEPS = 50, 600


def launcher_cpu_seconds():
    launcher = psutil.Process().parent()
    if "DISTDEBUG_RUN_ID" in os.environ:  # the parent is the guardian
        launcher = launcher.parent()
    return sum(launcher.cpu_times()[:2])


def main():
    dist.init_process_group("gloo")
    layers = [torch.nn.Linear(256, 256) for _ in range(4)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    batch = torch.randn(128, 256)
    for step in range(WARM_UP + STEPS):
        if step == WARM_UP:
            started, launcher = time.perf_counter(), launcher_cpu_seconds()
        dist.broadcast(batch, 0)
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        dist.barrier()
    passed = time.perf_counter() - started
    if dist.get_rank() == 0:
        share = (launcher_cpu_seconds() - launcher) / passed
        print(json.dumps({"step": passed / STEPS, "launcher": share}), flush=True)
    dist.barrier()
    os._exit(0)  # gloo's teardown can hang once DDP has used it


if __name__ == "__main__":
    main()
