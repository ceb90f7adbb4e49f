"""Prints, starts a child and, given an argument, reduces a tensor, until the file `go` exists."""

import os
import subprocess
import sys
import time

child = subprocess.Popen(["sleep", "600"])
if uses_torch := bool(sys.argv[1:]):
    import torch
    import torch.distributed as dist
    from on_backend import device, join

    join()
is_done = False
while not is_done:
    is_done = os.path.exists("go")  # @loop
    if uses_torch:
        dist.all_reduce(votes := torch.tensor([float(is_done)], device=device))
        is_done = bool(votes.item())
    print("working " * 8)
    time.sleep(0.01)
if uses_torch:
    dist.destroy_process_group()
child.kill()
child.wait()
