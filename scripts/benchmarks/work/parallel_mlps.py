"""Trains four small tensor-parallel MLPs for ever. Prints the CPU time of its start and steps."""

import time

import torch
import torch.distributed as dist

STEPS = 30


class ParallelMlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up = torch.nn.Linear(128, 256)
        self.down = torch.nn.Linear(256, 128)

    def forward(self, x):
        output = self.down(torch.relu(self.up(x)))
        dist.all_reduce(output.detach())
        return output


def never_called():
    return None  # @unreached


def main():
    torch.set_num_threads(1)  # idle OpenMP threads spin, which counts as CPU time
    dist.init_process_group("gloo")
    model = torch.nn.Sequential(*(ParallelMlp() for _ in range(4)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    batch = torch.randn(32, 128)
    print("started in", time.process_time(), flush=True)
    while True:
        started = time.process_time()  # @loop
        for _ in range(STEPS):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        print("took", (time.process_time() - started) / STEPS, flush=True)


if __name__ == "__main__":
    main()
