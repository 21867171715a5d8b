"""Draws a benchmark's JSON, with matplotlib: python -m benchmarks.plot FILE PICTURE"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

SIDES = {"stock": "0.75", "liger": "C1", "compiled": "0.35", "torchlass": "C0"}
NAMES = {"liger": "Liger", "compiled": "torch.compile", "torchlass": "torchlass.convert, eager"}
# For each section of a report of jobs: the peer's side, torchlass's, and the peer's description.
PEERS = {
    "jobs": (
        "compiled_flat",
        "skip_padding",
        "Fine-tuning, beside compiled blocks with no padding",
    ),
    "generation": ("static", "converted", "Generating, beside the static cache and torch.compile"),
}
TITLES = {
    "qwen2_3b_lora": "Qwen2.5 3B, LoRA",
    "qwen2_3b_qlora": "Qwen2.5 3B, QLoRA",
    "llama_3b_dropout": "Llama 3B, LoRA, dropout",
    "llama_8b_lora": "8 layers of Llama 8B, LoRA",
    "qwen2_3b": "Qwen2.5 3B",
    "qwen3": "Qwen3 0.6B",
    "llama_1b": "Llama 1B",
    "gemma3_1b": "Gemma 3 1B",
}


def draw_jobs(report: dict[str, Any], figure: Any) -> None:
    """A row that lacks its peer's time is left out."""
    sections = {
        title: sorted(
            (row[ours]["ms"] / row[peer]["ms"], row[peer]["ms"], TITLES.get(name, name))
            for name, row in report.get(section, {}).items()
            if peer in row and ours in row
        )
        for section, (peer, ours, title) in PEERS.items()
    }
    sections = {title: rows for title, rows in sections.items() if rows}
    heights = [len(rows) for rows in sections.values()]
    grid = figure.subplots(len(sections), sharex=True, squeeze=False, height_ratios=heights)
    for axes, (title, rows) in zip(grid[:, 0], sections.items(), strict=True):
        shares, times, names = zip(*rows, strict=True)
        places = range(len(rows))
        peers = axes.barh([y - 0.2 for y in places], 1, 0.4, color="0.75", label="the peer")
        bars = axes.barh([y + 0.2 for y in places], shares, 0.4, label="torchlass.convert")
        axes.bar_label(peers, [f"{ms:.0f} ms" for ms in times], fontsize=8, padding=3)
        labels = [f"{share * ms:.0f} ms, {1 / share:.1f}x as fast" for share, ms, _ in rows]
        axes.bar_label(bars, labels, fontsize=8, padding=3, color="C0")
        axes.set_yticks(places, names)
        axes.invert_yaxis()
        axes.set_title(title, loc="left", fontsize=11)
        axes.set_xticks([])
        axes.margins(x=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.set_xlabel(f"Time, so shorter is better. {report['device']}, torch {report['torch']}")
    figure.legend(handles=[peers, bars], loc="outside lower center", ncols=2, frameon=False)


def draw_models(report: dict[str, Any], figure: Any) -> None:
    axes = figure.subplots()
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


def draw_suites(report: dict[str, Any], figure: Any) -> None:
    axes = figure.subplots()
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
    parser.add_argument("file", type=Path, help="from gemm, models, jobs or generation")
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    report = json.loads(options.file.read_bytes())
    draw = draw_models if "models" in report else draw_suites if "rows" in report else draw_jobs
    figure = plt.figure(figsize=(8, 8 if draw is draw_models else 5), layout="constrained")
    draw(report, figure)
    figure.savefig(options.picture, dpi=110)


if __name__ == "__main__":
    main()
