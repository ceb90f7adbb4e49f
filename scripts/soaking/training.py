"""Trains with DDP until the file `go` exists. The file `bug` names a mistake, and the rank for it.

With the argument `workers`, batches come from DataLoader workers.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from on_backend import device, join, rank


class Batches(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            yield torch.randn(4, 4)  # @batch


join()
print("rank", rank, "has pid", os.getpid())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
workers = 2 * ("workers" in sys.argv)
for batch in torch.utils.data.DataLoader(Batches(), batch_size=None, num_workers=workers):
    bug = Path("bug").read_text() if Path("bug").exists() else ""  # @loop
    batch = batch.to(device)
    if bug == f"nan {rank}":
        batch = batch.sub(100).sqrt()  # @nan
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    if bug == f"drift {rank}":
        model.module.weight.grad += 1
    optimizer.step()
    votes = torch.full((2 if bug == f"mismatch {rank}" else 1,), float(Path("go").exists()))
    dist.all_reduce(votes := votes.to(device))  # @mismatch
    print("working")
    if votes.sum().item():
        break
dist.destroy_process_group()
