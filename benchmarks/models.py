"""Whole models: stock, compiled, with Liger and torchao if they are installed, and converted.

python -m benchmarks.models [--sides SIDE ...] [--json PATH] [NAME ...]
"""

import argparse
import contextlib
import importlib.util
import json
import multiprocessing
import os
import statistics
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .model_sides import APART, SIDES, Contest, applies, is_compiled
from .model_zoo import DEVICE, MODELS, Entry, shrunk
from .options import parse_with_names

# bfloat16 gradients from two correct implementations differ by a few percent.
LARGEST_DIFFERENCE = 0.1
# Rounding to few bits moves a model of random weights much further. Unrelated values give 1.4.
LARGEST_DIFFERENCES = {"fp8": 0.7, "torchao": 0.7, "int4": 1.0}
# A random router's choices are near ties, and rounding changes some.
WITH_ROUTERS, LARGEST_WITH_ROUTERS = ("deepseek_v3", "gpt_oss"), 0.35
WITH_DROPOUT = "bert", "embedder", "mpnet", "t5", "wav2vec2"
# Each of these processes holds a one-layer model and its logits.
WARMING_PROCESSES = 5


def race(entry: Entry, sides: list[str], rounds: int, steps: int) -> dict[str, dict[str, Any]]:
    torch.compiler.reset()
    contest = Contest(entry)
    contest.apply(sides[0])
    results: dict[str, dict[str, Any]] = {side: {"laps_ms": [], "gib": 0.0} for side in sides}
    for number in range(rounds):
        for side in sides[:: -1 if number % 2 else 1]:
            with contest.side(side) as step:
                if number == 0:
                    results[side]["evidence"] = contest.evidence(step)
                milliseconds, gib = contest.lap(step, steps)
            results[side]["laps_ms"].append(milliseconds)
            results[side]["gib"] = max(results[side]["gib"], gib)
    del contest, step
    torch.cuda.empty_cache()
    return results


def largest_difference(entry: Entry) -> float:
    return LARGEST_WITH_ROUTERS if entry.architecture in WITH_ROUTERS else LARGEST_DIFFERENCE


def difference_of(evidence: np.ndarray, stock: np.ndarray) -> float:
    return float(np.linalg.norm(evidence - stock) / np.linalg.norm(stock))


def summary(entry: Entry, results: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    stock = results["stock"]["evidence"]
    has_dropout = entry.architecture in WITH_DROPOUT or "lora_dropout" in (entry.lora or {})
    for side, result in results.items():
        difference = difference_of(result.pop("evidence"), stock)
        # The compiler draws other masks, and so does an adapter's dropout in another dtype.
        is_comparable = not has_dropout or not (entry.lora or side.endswith("compiled"))
        result |= {
            "ms": statistics.median(result["laps_ms"]),
            "difference": difference if is_comparable else None,
        }
    return results


def _warm(entry: Entry, side: str) -> None:
    contest = Contest(shrunk(entry))
    contest.apply(side)
    with contest.side(side) as step:
        step()
    del contest, step
    torch.cuda.empty_cache()


def warm_compiler(entries: list[Entry], sides: list[str]) -> None:
    """Fills the compiler's cache from several processes at once."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    jobs = [(e, side) for e in entries for side in sides if is_compiled(side) and applies(side, e)]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(WARMING_PROCESSES, context) as pool:
        # A failure shows again when that model's turn comes.
        for job in jobs:
            pool.submit(_warm, *job)


def parse_with_models(parser: argparse.ArgumentParser, known: list[str]) -> argparse.Namespace:
    """Adds the choice of models and of their size, which it gives as `entries`."""
    options = parse_with_names(parser, "model", known)
    options.entries = {
        name: shrunk(MODELS[name], tiny=True) if options.tiny else MODELS[name]
        for name in options.names
    }
    return options


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sides", nargs="+", choices=SIDES, default=SIDES[:-1], help="beside stock"
    )
    parser.add_argument("--compile", action="store_true", help="also time torchlass_compiled")
    parser.add_argument("--json", type=Path, help="where to write the results")
    parser.add_argument("--rounds", type=int, default=2, help="laps for each side")
    parser.add_argument("--steps", type=int, default=3, help="timed steps in a lap")
    options = parse_with_models(parser, list(MODELS))
    if min(options.rounds, options.steps) < 1:
        parser.error("--rounds and --steps must be at least 1")
    wanted = {"stock", *options.sides, *["torchlass_compiled"] * options.compile}
    for side, package in APART.items():
        if DEVICE != "cuda" or importlib.util.find_spec(package) is None:
            wanted.discard(side)
    options.sides = [side for side in SIDES if side in wanted]
    return options


def write(report: dict[str, Any], path: Path | None) -> None:
    if path:
        path.write_text(json.dumps(report, indent=1) + "\n")


def new_report() -> dict[str, Any]:
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    print(f"{device}, torch {torch.__version__}")
    return {"device": device, "torch": torch.__version__, "models": {}}


def exit_if_any(failed: list[str]) -> None:
    if failed:
        raise SystemExit(f"These failed, or disagree with the stock model: {', '.join(failed)}")


def main() -> None:
    options = parse_arguments()
    if not options.tiny:
        warm_compiler(list(options.entries.values()), options.sides)
    report = new_report()
    print("Milliseconds a step (peak GiB)")
    print(" " * 22 + "".join(f"{side:>19}" for side in options.sides))

    failed, laps = [], (options.rounds, options.steps)
    with contextlib.ExitStack() as pools:
        spawn = multiprocessing.get_context("spawn")
        apart = {side: pools.enter_context(ProcessPoolExecutor(1, spawn)) for side in APART}
        for name, entry in options.entries.items():
            sides = [side for side in options.sides if applies(side, entry)]
            try:
                results = race(entry, [side for side in sides if side not in APART], *laps)
                for side in APART.keys() & sides:
                    results |= apart[side].submit(race, entry, [side], *laps).result()
            except Exception:
                traceback.print_exc()
                failed.append(name)
                continue
            row = report["models"][name] = summary(entry, results)
            cells = (
                "{ms:.2f} ({gib:.1f})".format(**row[s]) if s in row else "" for s in options.sides
            )
            print(f"{name:22}" + "".join(f"{cell:>19}" for cell in cells), flush=True)
            failed += [
                f"{name} ({side})"
                for side in row
                if not (row[side]["difference"] or 0)
                <= LARGEST_DIFFERENCES.get(side, largest_difference(entry))
            ]
            write(report, options.json)
    exit_if_any(failed)


if __name__ == "__main__":
    main()
