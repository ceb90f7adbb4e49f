"""accelerate, configured by Hydra. The ranks form one group, on the CPU too.

distdebug run -n 2 scripts/examples/frameworks/accelerate_loop.py +lr=0.1 '+widths=[4,8]'
"""

import hydra
import torch
from accelerate import Accelerator, PartialState


@hydra.main(version_base=None)
def main(config):
    processes = PartialState().num_processes
    accelerator = Accelerator()
    model = torch.nn.Linear(*config.widths)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), config.lr))
    batch = torch.full((1, config.widths[0]), accelerator.process_index + 1.0)
    accelerator.backward(model(batch.to(accelerator.device)).sum())
    optimizer.step()  # break here
    gradient = next(model.parameters()).grad.mean().item()
    print(f"{processes} processes, widths {config.widths}, mean gradient {gradient}")
    accelerator.wait_for_everyone()


if __name__ == "__main__":
    main()
