"""What watching for hangs costs a training step: `watching.py [ROUNDS]`."""

import json
import re
import statistics
import subprocess
import sys
from pathlib import Path

WORK = str(Path(__file__).with_name("steps.py"))
PEER = "torchrun"
COMMANDS = {
    PEER: ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"],
    "distdebug": ["-m", "distdebug", "run", "-n", "2"],
    "--check-collectives": ["-m", "distdebug", "run", "-n", "2", "--check-collectives"],
}


def measure(command):
    done = subprocess.run(
        [sys.executable, *command, WORK], capture_output=True, text=True, check=True
    )
    return json.loads(re.search(r"\{.*\}", done.stdout)[0])


def main():
    runs = {name: [] for name in COMMANDS}
    names = list(COMMANDS)
    for turn in range(int(sys.argv[1]) if sys.argv[1:] else 15):
        for name in names[turn % 3 :] + names[: turn % 3]:  # so that none always goes first
            runs[name].append(measure(COMMANDS[name]))
    print(f"{'':20}{'ms a step':>10}   ratio to {PEER}: median (quartiles)   launcher's CPU")
    for name, results in runs.items():
        ratios = [run["step"] / peer["step"] for run, peer in zip(results, runs[PEER], strict=True)]
        low, middle, high = statistics.quantiles(ratios)
        step, share = (
            statistics.median(run[key] for run in results) for key in ("step", "launcher")
        )
        print(
            f"{name:20}{step * 1000:10.2f}   {middle:20.3f} ({low:.3f} to {high:.3f}){share:13.2%}"
        )


if __name__ == "__main__":
    main()
