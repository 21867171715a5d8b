"""Draws a benchmark's JSON, with matplotlib: python -m benchmarks.plot FILE PICTURE"""

import argparse
import json
import statistics
from pathlib import Path

import matplotlib.pyplot as plt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    report = json.loads(options.file.read_bytes())
    suites: dict[str, list[float]] = {}
    for row in report["rows"]:
        suites.setdefault(row["suite"], []).append(row["ratio"])

    figure, axes = plt.subplots(figsize=(8, 4.2), layout="constrained")
    labels = []
    for place, (suite, ratios) in enumerate(suites.items()):
        mean = statistics.geometric_mean(ratios)
        heights = [place - 0.25 + 0.5 * (i + 0.5) / len(ratios) for i in range(len(ratios))]
        axes.scatter(ratios, heights, s=14, c=["C0" if ratio >= 1 else "C3" for ratio in ratios])
        axes.vlines(mean, place - 0.35, place + 0.35, color="black")
        labels.append(f"{suite}  {mean:.2f}")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log")
    ticks = [0.6, 0.8, 1, 1.2, 1.5, 2, 3, 4, 5]
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.set_yticks(range(len(suites)), labels)
    axes.invert_yaxis()
    axes.set_xlabel("torch's time over torchlass's: a dot per shape, a bar at the geometric mean")
    axes.set_title(f"{report['gpu']}, torch {report['torch']}")
    figure.savefig(options.picture, dpi=110)


if __name__ == "__main__":
    main()
