"""Runs each benchmark's contenders in turn, and prints medians, spreads and ratios to the peer."""

import argparse
import collections
import contextlib
import statistics

import jobs
import measures


def run(benchmark, rounds, turns):
    """In a round, each contender has some turns. The round's figure is their mean."""
    with contextlib.ExitStack() as jobs.running_on:
        contenders = benchmark()
        names = list(contenders)
        results = {name: [] for name in names}
        order = collections.deque(names)
        for _ in range(rounds):
            taken = {name: [] for name in names}
            for _ in range(turns or measures.TURNS.get(benchmark, 1)):
                for name in order:
                    taken[name].append(contenders[name]())
                order.rotate()  # so that none always goes first
            for name, each in taken.items():
                means = {key: statistics.mean(turn[key] for turn in each) for key in each[0]}
                results[name].append(means)
    print(f"\n{benchmark.__name__}: {benchmark.__doc__}")
    for figure in results[names[0]][0]:
        print(f"  {figure:26}{'median (quartiles)':30}ratio to {names[0]}")
        peer = [result[figure] for result in results[names[0]]]
        for name in names:
            values = [result[figure] for result in results[name]]
            ratios = [value / theirs for value, theirs in zip(values, peer, strict=True)]
            print(
                f"    {name:24}{spread(values):30}{spread(ratios) * (name != names[0])}", flush=True
            )


def spread(values):
    low, middle, high = statistics.quantiles(
        values * 2 if len(values) < 2 else values, method="inclusive"
    )
    digits = 0 if middle >= 100 else 1 if middle >= 10 else 2 if middle >= 0.2 else 3
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def main():
    known = {benchmark.__name__: benchmark for benchmark in measures.ALL}
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--turns", type=int, help="in each round; more narrow the quartiles")
    options = parser.parse_args()
    if set(options.names) - set(known) or min(options.rounds, options.turns or 1) < 1:
        parser.error(f"give at least one round and turn, and names from {', '.join(known)}")
    for name in sorted(options.names or known, key=list(known).index):
        run(known[name], options.rounds, options.turns)


if __name__ == "__main__":
    main()
