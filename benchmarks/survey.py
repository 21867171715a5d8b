"""Popular models, stock and converted: training and inference, at a small and a large batch.

python -m benchmarks.survey [--compile] [--cases CASE ...] [--json PATH] [NAME ...]
"""

import argparse
import time
import traceback
from pathlib import Path

import torch

from .model_sides import Contest, is_compiled
from .model_zoo import POPULAR, Entry
from .models import (
    WITH_DROPOUT,
    difference_of,
    exit_if_any,
    largest_difference,
    new_report,
    parse_with_models,
    warm_compiler,
    write,
)

# Each is a stock side and its converted one.
EAGER, COMPILED = ("stock", "torchlass"), ("compiled", "torchlass_compiled")
CASES = [f"{work}_{size}" for work in ("train", "forward") for size in ("small", "large")]
Results = dict[str, dict[str, float]]


def entry_for(entry: Entry, case: str) -> Entry:
    work, size = case.split("_")
    rows = entry.fewest_rows if size == "small" else entry.batch[0]
    return entry._replace(work=work, batch=(rows, *entry.batch[1:]))


def survey(entry: Entry, sides: tuple[str, str], cases: list[str], laps: int) -> Results:
    """For each case, both sides' milliseconds in their best lap, and how far they differ."""
    contest, evidence = Contest(entry), {}
    inputs = contest.inputs
    results: Results = {case: {} for case in cases}
    for side in sides:
        with contest.side(side):
            for case in cases:
                if is_compiled(side):
                    # The cases together would pass the compiler's limit of graphs for one function.
                    torch.compiler.reset()
                own = entry_for(entry, case)
                step = contest.turn_to(own.work, inputs, own.batch[0])
                evidence[side, case] = contest.evidence(step)
                # A small batch's time is the host's, which varies more.
                steps = 4 if case.endswith("small") else 2
                results[case][side] = min(contest.lap(step, steps)[0] for _ in range(laps))
    for case in cases:
        # The compiler draws other masks.
        drops = entry.architecture in WITH_DROPOUT and case.startswith("train")
        if not (drops and sides == COMPILED):
            stock, ours = (evidence[side, case] for side in sides)
            results[case]["difference"] = difference_of(ours, stock)
    return results


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="compile both sides' blocks")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--json", type=Path, help="where to write the results")
    parser.add_argument("--laps", type=int, default=2, help="for each case and side")
    options = parse_with_models(parser, list(POPULAR))
    if options.laps < 1:
        parser.error("--laps must be at least 1")
    return options


def main() -> None:
    options = parse_arguments()
    stock, ours = sides = COMPILED if options.compile else EAGER
    if options.compile and not options.tiny:
        entries = [entry_for(x, case) for x in options.entries.values() for case in options.cases]
        warm_compiler(entries, list(sides))
    report = new_report()
    print("Milliseconds a step: stock, converted, and their ratio")
    print(" " * 10 + "".join(f"{case:>24}" for case in options.cases))

    failed = []
    for name, entry in options.entries.items():
        start = time.perf_counter()
        try:
            row = report["models"][name] = survey(entry, sides, options.cases, options.laps)
        except Exception:
            traceback.print_exc()
            failed.append(name)
            continue
        cells = (f"{x[stock]:.2f} {x[ours]:.2f} {x[stock] / x[ours]:.2f}x" for x in row.values())
        took = f"  ({time.perf_counter() - start:.1f} s)"
        print(f"{name:10}" + "".join(f"{cell:>24}" for cell in cells) + took, flush=True)
        failed += [
            f"{name} ({case}, by {result['difference']:.2f})"
            for case, result in row.items()
            if not result.get("difference", 0) <= largest_difference(entry)
        ]
        write(report, options.json)
    exit_if_any(failed)


if __name__ == "__main__":
    main()
