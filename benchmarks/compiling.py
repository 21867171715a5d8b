"""What torch.compile does to a converted model's training step.

python -m benchmarks.compiling [NAME ...]
"""

import argparse
import statistics

import torch

from .model_builders import blocks_of
from .model_sides import Contest, applies
from .model_zoo import MODELS, Entry
from .models import parse_with_models, warm_compiler

SIDE = "torchlass_compiled"
NAMES = [name for name, entry in MODELS.items() if applies(SIDE, entry)]


def race(entry: Entry, pairs: int) -> tuple[list[float], list[float]]:
    """Eager and compiled steps in turn, since the chip's clock drifts by more than they differ."""
    torch.compiler.reset()
    contest = Contest(entry)
    times: dict[bool, list[float]] = {False: [], True: []}
    with contest.side(SIDE) as step:
        calls = {block: block._compiled_call_impl for block in blocks_of(contest.model)}
        for number in range(pairs):
            for is_compiled in [True, False][:: -1 if number % 2 else 1]:
                for block, call in calls.items():
                    block._compiled_call_impl = call if is_compiled else None
                times[is_compiled].append(contest.lap(step, 2)[0])
    return times[False], times[True]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=20, help="laps of two steps for each side")
    options = parse_with_models(parser, NAMES)
    if options.pairs < 2:
        parser.error("--pairs must be at least 2")

    if not options.tiny:
        warm_compiler(list(options.entries.values()), [SIDE])
    print(f"{'':22}{'eager ms':>10}{'compiled':>10}  change, and its standard error")
    for name, entry in options.entries.items():
        eager, compiled = race(entry, options.pairs)
        changes = [after / before - 1 for before, after in zip(eager, compiled, strict=True)]
        error = statistics.stdev(changes) / len(changes) ** 0.5
        print(
            f"{name:22}{statistics.mean(eager):10.1f}{statistics.mean(compiled):10.1f}"
            f"  {statistics.mean(changes):+.2%} +- {error:.2%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
