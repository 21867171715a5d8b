"""Popular models, stock and converted: training and inference, at a small and a large batch.

python -m benchmarks.survey [--json PATH] [NAME ...]
"""

import argparse
import itertools
import time
import traceback
from pathlib import Path

from .model_sides import Contest
from .model_zoo import POPULAR, Entry
from .models import (
    difference_of,
    exit_if_any,
    largest_difference,
    new_report,
    parse_with_models,
    write,
)

SIDES = "stock", "torchlass"
CASES = [*itertools.product(("train", "forward"), ("small", "large"))]
# A small batch's time is the host's, which varies more.
STEPS = {"small": 4, "large": 2}


def survey(entry: Entry, laps: int) -> dict[str, dict[str, float]]:
    """For each case, both sides' milliseconds in their best lap, and how far they differ."""
    contest, evidence = Contest(entry), {}
    inputs, rows = contest.inputs, {"small": entry.fewest_rows, "large": entry.batch[0]}
    results: dict[str, dict[str, float]] = {" ".join(case): {} for case in CASES}
    for side in SIDES:
        with contest.side(side):
            for work, size in CASES:
                step, result = contest.turn_to(work, inputs, rows[size]), results[f"{work} {size}"]
                evidence[side, work, size] = contest.evidence(step)
                result[side] = min(contest.lap(step, STEPS[size])[0] for _ in range(laps))
    for case in CASES:
        stock, ours = (evidence[(side, *case)] for side in SIDES)
        results[" ".join(case)]["difference"] = difference_of(ours, stock)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="where to write the results")
    parser.add_argument("--laps", type=int, default=2, help="for each case and side")
    options = parse_with_models(parser, list(POPULAR))
    if options.laps < 1:
        parser.error("--laps must be at least 1")
    report = new_report()
    print("Milliseconds a step: stock, converted, and their ratio")
    print(" " * 10 + "".join(f"{' '.join(case):>24}" for case in CASES))

    failed = []
    for name, entry in options.entries.items():
        start = time.perf_counter()
        try:
            row = report["models"][name] = survey(entry, options.laps)
        except Exception:
            traceback.print_exc()
            failed.append(name)
            continue
        cells = (
            f"{x['stock']:.2f} {x['torchlass']:.2f} {x['stock'] / x['torchlass']:.2f}x"
            for x in row.values()
        )
        took = f"  ({time.perf_counter() - start:.1f} s)"
        print(f"{name:10}" + "".join(f"{cell:>24}" for cell in cells) + took, flush=True)
        failed += [
            f"{name} ({case}, by {result['difference']:.2f})"
            for case, result in row.items()
            if not result["difference"] <= largest_difference(entry)
        ]
        write(report, options.json)
    exit_if_any(failed)


if __name__ == "__main__":
    main()
