"""Draws a benchmark's JSON, with matplotlib: python -m benchmarks.plot FILE PICTURE"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

SIDES = {"stock": "0.75", "liger": "C1", "compiled": "0.35", "torchlass": "C0"}
NAMES = {"liger": "Liger", "compiled": "torch.compile", "torchlass": "torchlass.convert, eager"}


def draw_models(report: dict[str, Any], axes: Any) -> None:
    models = {name: row for name, row in report["models"].items() if "compiled" in row}
    height = 0.85 / len(SIDES)
    for number, (side, colour) in enumerate(SIDES.items()):
        rows = {place: row for place, row in enumerate(models.values()) if side in row}
        places = [place + (number - (len(SIDES) - 1) / 2) * height for place in rows]
        speeds = [row["stock"]["ms"] / row[side]["ms"] for row in rows.values()]
        bars = axes.barh(places, speeds, height, color=colour, label=NAMES.get(side, side))
        axes.bar_label(bars, fmt="%.2f", fontsize=7, padding=2)
    axes.set_yticks(range(len(models)), models)
    axes.invert_yaxis()
    axes.legend()
    axes.set_xlabel("speed of a training step (for flux, of a forward), over the stock model's")
    axes.set_title(f"{report['device']}, torch {report['torch']}")


def draw_suites(report: dict[str, Any], axes: Any) -> None:
    suites: dict[str, list[float]] = {}
    for row in report["rows"]:
        suites.setdefault(row["suite"], []).append(row["ratio"])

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="from benchmarks.gemm or benchmarks.models")
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    report = json.loads(options.file.read_bytes())
    draw, height = (draw_models, 8) if "models" in report else (draw_suites, 5)
    figure, axes = plt.subplots(figsize=(8, height), layout="constrained")
    draw(report, axes)
    figure.savefig(options.picture, dpi=110)


if __name__ == "__main__":
    main()
