"""Times the steps of a two-layer transformer of width 512, on 1,024 tokens, under DDP.

With the argument `split`, the ranks share those tokens, and take only two steps. With `write`, each
step also writes as many bytes to a new file as --record does.
"""

import itertools
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

WIDTH, VOCABULARY = 512, 1000
dist.init_process_group("gloo")
torch.manual_seed(0)
torch.set_num_threads(1)
torch.autograd.set_detect_anomaly("anomaly" in sys.argv)
layers = [nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, 0.0, batch_first=True) for _ in range(2)]
net = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY))
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters())
is_split = "split" in sys.argv
filler = b"x" * 175_000_000 if "write" in sys.argv else b""
for step in range(2) if is_split else itertools.count():
    tokens, began = torch.randint(VOCABULARY, (8, 128)), time.perf_counter()
    tokens = tokens.chunk(dist.get_world_size())[dist.get_rank()] if is_split else tokens
    nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
    if filler:
        Path(f"{dist.get_rank()}-{step}").write_bytes(filler)
    if step >= 2 and dist.get_rank() == 0:
        print("took", time.perf_counter() - began, flush=True)
dist.destroy_process_group()
