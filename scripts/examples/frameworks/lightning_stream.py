"""Lightning on a stream that ranks and DataLoader workers split, with no gap and no repeat.

    distdebug run -n 2 scripts/examples/frameworks/lightning_stream.py [fork | spawn | forkserver]

torch.distributed is not initialised in a spawned worker, so the stream asks distdebug for its rank.
"""

import itertools
import sys

import lightning
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import distdebug

ITEMS = 24


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        reader = distdebug.get_rank() * worker.num_workers + worker.id
        readers = distdebug.get_world_size() * worker.num_workers
        return itertools.islice(range(ITEMS), reader, None, readers)  # stops in a worker


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.seen = []

    def training_step(self, batch):
        self.seen += batch.tolist()  # break here
        return self.layer(batch[:, None].float()).square().mean()

    def on_train_end(self):
        everyone = self.all_gather(torch.tensor(self.seen)).flatten().tolist()
        if sorted(everyone) != list(range(ITEMS)):
            raise SystemExit(f"the ranks read {sorted(everyone)}")
        print(f"read {len(self.seen)} of {ITEMS} items, with no gap and no repeat")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)


def main():
    print(f"starting as rank {distdebug.get_rank()} of {distdebug.get_world_size()}")
    start_method = sys.argv[1] if sys.argv[1:] else None
    loader = DataLoader(Stream(), 2, num_workers=2, multiprocessing_context=start_method)
    trainer = lightning.Trainer(devices=2, strategy="ddp", max_epochs=1, barebones=True)
    trainer.fit(Model(), loader)


if __name__ == "__main__":
    main()
