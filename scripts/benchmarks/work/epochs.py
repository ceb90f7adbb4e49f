"""For each line of input, times an epoch up to its first batch, with fork and with spawn."""

import json
import statistics
import sys
import time

from torch.utils.data import DataLoader


def start_seconds(method):
    began = time.perf_counter()
    batches = iter(DataLoader(range(2), num_workers=2, multiprocessing_context=method))
    next(batches)
    seconds = time.perf_counter() - began
    list(batches)
    return seconds


if __name__ == "__main__":
    for _ in sys.stdin:
        forked = statistics.median(start_seconds("fork") for _ in range(15))
        print(json.dumps({"fork": forked, "spawn": start_seconds("spawn")}))
