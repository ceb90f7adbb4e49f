"""Times the steps of a two-layer transformer of width 512, on 1,024 tokens, under DDP.

With the argument `split`, the ranks share those tokens, and take only two steps.
"""

import json
import statistics
import sys
import time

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
times = []
is_split = "split" in sys.argv
for _ in range(2 if is_split else 12):
    tokens, began = torch.randint(VOCABULARY, (8, 128)), time.perf_counter()
    tokens = tokens.chunk(dist.get_world_size())[dist.get_rank()] if is_split else tokens
    nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
    times.append(time.perf_counter() - began)
if dist.get_rank() == 0 and not is_split:
    print(json.dumps({"step": statistics.median(times[2:])}))
dist.destroy_process_group()
