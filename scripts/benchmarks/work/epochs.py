"""Times the start of an epoch, up to its first batch, under two of multiprocessing's methods."""

import json
import statistics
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
    epochs = {"fork": 60, "spawn": 3}
    medians = {m: statistics.median(start_seconds(m) for _ in range(n)) for m, n in epochs.items()}
    print(json.dumps(medians))
