"""ColossalAI's column- and row-parallel layers, checked against the unsharded model.

distdebug run -n 2 --cpu --python ENVIRONMENT scripts/examples/frameworks/colossalai_layers.py
"""

import copy

import colossalai
import torch
from colossalai.accelerator import get_accelerator
from colossalai.shardformer.layer import Linear1D_Col, Linear1D_Row
from torch import nn


def main():
    colossalai.launch_from_torch()
    device = get_accelerator().get_current_device()
    whole = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)).to(device)
    model = copy.deepcopy(whole)
    model[0] = Linear1D_Col.from_native_module(model[0], process_group=None)
    model[2] = Linear1D_Row.from_native_module(model[2], process_group=None)
    x = torch.randn(4, 8).to(device)
    output, expected = model(x), whole(x)  # step here
    (output.sum() + expected.sum()).backward()  # break here
    torch.testing.assert_close(output, expected)
    shard = whole[0].weight.grad.chunk(torch.distributed.get_world_size())
    torch.testing.assert_close(model[0].weight.grad, shard[torch.distributed.get_rank()])
    print("matches the unsharded model")


if __name__ == "__main__":
    main()
