"""Runs jobs with a fault each. None may hang, leave anything, show our frames, or end wrongly.

The seed fixes each trial's fault and delays, though not the scheduler.
"""

import argparse
import contextlib
import io
import os
import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import faults
import psutil

from harness import GALLERY, Job, Script
from harness.backends import Backend

SHARE_WITH_TORCH = 0.08
SHARE_ON_NCCL = 0.4  # of the trials with torch
QUICK_TRIALS = 5  # of each quick fault, for one of each fault that trains a model


class Trial:
    script = Script(Path(__file__).with_name("work.py"))
    training = Script(Path(__file__).with_name("training.py"))

    def __init__(self, seed, folder):
        self.random = random.Random(seed)
        self.folder = folder
        self.ranks = self.random.randint(1, 3)
        self.arguments = ["torch"] * (self.random.random() < SHARE_WITH_TORCH)
        self.backend = "nccl" if self.random.random() < SHARE_ON_NCCL else "gloo"
        self.victim = self.random.randrange(self.ranks)
        self.jobs = []

    def start(self, *args, env=None, **options):
        backend = Backend(self.backend if self.arguments else "gloo", self.folder)
        path = os.pathsep.join([str(GALLERY), os.environ["PYTHONPATH"]])
        env = {"DISTDEBUG_COLD": None, "PYTHONPATH": path, **backend.env, **(env or {})}
        self.jobs.append(Job(args, self.folder, env=env, **options))
        return self.jobs[-1]

    def run(self, *options, **how):
        return self.start("run", "-n", self.ranks, *options, self.script, *self.arguments, **how)

    def execute(self, *options):
        """Start the ranks from a shell's loop, which fails if any of them does."""
        rank = f"RANK=$r LOCAL_RANK=$r {sys.executable} {self.script.path}"
        loop = f"for r in $(seq 0 {self.ranks - 1}); do WORLD_SIZE={self.ranks} {rank} & done"
        self.arguments = []
        wait = f"for r in $(seq {self.ranks}); do wait -n || exit; done"
        return self.start("exec", *options, "--", "bash", "-c", f"{loop}; {wait}")

    def train(self, *options, arguments=(), ranks=2):
        self.ranks, self.arguments = ranks, ["torch"]
        forks = ["--fork"] * (self.random.random() < 0.7)  # which saves time
        return self.start("run", "-n", ranks, "--cold", *forks, *options, self.training, *arguments)

    def dawdle(self, longest=1.0):
        """Short waits are the likelier, since most changes of state come early."""
        time.sleep(self.random.random() ** 2 * longest * (8 if self.arguments else 1))

    def any_rank(self, job):
        rank = job.rank_process(self.victim)
        self.dawdle()
        return rank

    def has_begun(self, job):
        """Python itself prints a traceback for Ctrl-C while it starts. click loads _datetime."""
        maps = psutil.Process(job.process.pid).memory_maps()
        return any("_datetime" in found.path or "_socket" in found.path for found in maps)

    def finish(self, job, after=None):
        if after is not None:
            after.wait()
        (self.folder / "go").touch()
        return {job: [0]}

    def check(self, fault):
        for job, codes in fault(self).items():
            assert (code := job.wait()) in codes, f"exit code {code}, and not {codes[0]}"
        for job in self.jobs:
            job.assert_nothing_left(10)
            assert "distdebug: warning" not in job.err
        assert not (left := list(self.folder.glob("runtime/*/*"))), f"{left} is left"


def try_once(number, seed, names):
    mix = [*faults.QUICK * QUICK_TRIALS, *faults.TRAINING]
    chosen = [fault for fault in mix if fault.__name__ in names]
    fault, record = chosen[number % len(chosen)], io.StringIO()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(record):
        trial = Trial(f"{seed} {number}", Path(folder))
        try:
            with contextlib.ExitStack() as cleanup:
                try:
                    trial.check(fault)
                finally:
                    for job in trial.jobs:
                        cleanup.callback(job.close)
        except Exception:
            lines = record.getvalue().splitlines()
            lines = [line for line in lines if "working" not in line and line[:2] != "<-"]
            return fault.__name__, "\n".join([*lines[-40:], traceback.format_exc(limit=-1)])
    return fault.__name__, None


def main():
    known = [fault.__name__ for fault in [*faults.QUICK, *faults.TRAINING]]
    parser = argparse.ArgumentParser("scripts/soak", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="FAULT", help=f"any of {', '.join(known)}")
    parser.add_argument("--trials", type=int, default=330)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--at-once", type=int, default=3)
    options = parser.parse_args()
    if set(options.names) - set(known) or min(options.trials, options.at_once) < 1:
        parser.error(f"give numbers above 0, and faults from {', '.join(known)}")
    failures = Counter()
    with ProcessPoolExecutor(options.at_once) as pool:
        arguments = (options.seed, options.names or known)
        trials = [pool.submit(try_once, number, *arguments) for number in range(options.trials)]
        for number, trial in enumerate(trials):
            name, report = trial.result()
            if report:
                failures[name] += 1
                print(f"=== trial {number}, {name}\n{report}", flush=True)
    print(f"{failures.total()} of {options.trials} trials failed", *failures.most_common())
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
