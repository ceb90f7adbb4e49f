"""The transformers Trainer. The ranks form one group, on the CPU too.

distdebug run -n 2 scripts/examples/frameworks/transformers_trainer.py
"""

import tempfile

import torch
from transformers import Trainer, TrainingArguments


class Model(torch.nn.Linear):
    def forward(self, x, labels):
        prediction = super().forward(x)
        return {"loss": (prediction - labels).square().mean()}  # break here


def main():
    data = [{"x": torch.full((2,), n / 16), "labels": torch.ones(1)} for n in range(16)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=2,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        steps = Trainer(Model(2, 1), arguments, train_dataset=data).train().global_step
    print(f"{arguments.world_size} processes took {steps} steps")


if __name__ == "__main__":
    main()
