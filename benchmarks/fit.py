"""Fits the cost model to sweeps, with no GPU: python -m benchmarks.fit FILE ... [--write]"""

import argparse
import collections
import json
import lzma
import re
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from torchlass._plan.candidates import find_tiling, kernel_key
from torchlass._plan.cost_counts import count_work, geometry
from torchlass._plan.cost_model import WEIGHTS_FILE, estimate
from torchlass._plan.cost_terms import features, physical_terms
from torchlass._spec.config import parse_config
from torchlass._spec.problem import Device, Problem

ITERATIONS = 600
# Pulls corrections back to where they start, one kernel's own more than the shared ones, and
# new ones least.
RIDGE, KERNEL_RIDGE = 0.1, 0.5


class Sweep:
    """One sample for each shape and config that was timed."""

    def __init__(self, shapes: list[dict[str, Any]]) -> None:
        columns: dict[str, list[Any]] = collections.defaultdict(list)
        counts: dict[str, list[Any]] = collections.defaultdict(list)
        described, self.configs, self.shapes = [], [], 0
        for shape in shapes:
            device, problem = Device(*shape["device"]), Problem(*shape["problem"])
            times = {parse_config(text): time for text, time in shape["us"].items()}
            # "multistage" has no corrections, and is not chosen on the GPUs that were swept.
            configs = [
                c for c in times if find_tiling(c, problem.family) and c.schedule != "multistage"
            ]
            rows = [
                {"shape": self.shapes, "time": times[config]}
                | geometry(config, problem, device)
                | (terms := physical_terms(config, problem, device))
                for config in configs
            ]
            if not rows:
                continue
            own = {name: np.array([row[name] for row in rows], float) for name in rows[0]}
            for name, column in own.items():
                columns[name].append(column)
            for name, count in count_work(own, problem).items():
                counts[name].append(np.broadcast_to(count, len(rows)))
            described += [features(config, problem) for config in configs]
            self.configs += configs
            self.shapes += 1
        self.terms = list(terms)
        self.columns, self.counts = (
            {name: torch.tensor(np.concatenate(parts)).float() for name, parts in table.items()}
            for table in (columns, counts)
        )
        self.names = sorted({name for found in described for name in found})
        places = {name: place for place, name in enumerate(self.names)}
        present = [
            (row, places[n], v) for row, found in enumerate(described) for n, v in found.items()
        ]
        *indices, values = zip(*present, strict=True)
        self.features = torch.zeros(len(described), len(self.names))
        self.features[tuple(map(torch.tensor, indices))] = torch.tensor(values).float()
        self.shape, self.log_time = self.columns["shape"].long(), self.columns["time"].log()
        self.behind_best = self.log_time - self.per_shape(self.log_time, "amin")[self.shape]

    def per_shape(self, values: Tensor, reduce: str) -> Tensor:
        return values.new_zeros(self.shapes).scatter_reduce(
            0, self.shape, values, reduce, include_self=False
        )

    def weighted_mean(self, values: Tensor, weights: Tensor) -> Tensor:
        return self.per_shape(values * weights, "sum") / self.per_shape(weights, "sum")

    def corrections(self, stored: dict[str, list[float]]) -> Tensor:
        """By feature and term, and zero for a feature that has none stored."""
        return torch.tensor([stored.get(name, [0.0] * len(self.terms)) for name in self.names])

    def may_correct(self) -> Tensor:
        """By feature and term."""

        def may(name: str, term: str) -> bool:
            # A functor, or an output that is not aligned, leaves the main loop alone.
            if name.startswith(("with ", "ragged")):
                return term in ("launch", "epilogue", "write")
            # No tile or cluster changes the pass that aligns an operand.
            return term != "align" or name.split()[0] == "all"

        return torch.tensor([[may(name, term) for term in self.terms] for name in self.names])

    def log_estimate(self, weights: Tensor) -> Tensor:
        corrections = (self.features @ weights).exp().T
        corrected = {
            term: self.columns[term] * c for term, c in zip(self.terms, corrections, strict=True)
        }
        return estimate(corrected, self.counts).log()

    def regret(self, weights: Tensor) -> Tensor:
        """For each shape, the log of the chosen config's time over the best one's."""
        predicted = self.log_estimate(weights)
        chosen = predicted == self.per_shape(predicted, "amin")[self.shape]
        return self.per_shape(self.behind_best * chosen, "amax")


def open_sweep(path: Path, mode: str) -> IO[Any]:
    return lzma.open(path, mode) if path.suffix == ".xz" else path.open(mode)


def read_sweeps(paths: list[Path]) -> list[dict[str, Any]]:
    shapes: list[dict[str, Any]] = []
    for path in paths:
        with open_sweep(path, "rb") as file:
            shapes += map(json.loads, file.read().splitlines())
    return shapes


def stored_weights() -> dict[str, list[float]]:
    weights: dict[str, list[float]] = json.loads(WEIGHTS_FILE.read_bytes())["weights"]
    return weights


def fit(sweep: Sweep, training: Tensor, only: str) -> Tensor:
    """Only the order of one shape's configs matters, and mostly that of the good ones.

    It starts from the stored corrections, so that a small sweep adds to the earlier ones.
    """
    stored = stored_weights()
    start = sweep.corrections(stored)
    is_free = torch.tensor([[bool(re.match(only, name))] for name in sweep.names])
    kept = sweep.may_correct() | ~is_free
    change = torch.zeros_like(start, requires_grad=True)
    ridge = torch.tensor(
        [
            (KERNEL_RIDGE if name.startswith("kernel") else RIDGE) * (1 if name in stored else 0.1)
            for name in sweep.names
        ]
    )
    optimizer = torch.optim.Adam([change], 0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, ITERATIONS)
    importance = (-sweep.behind_best / 0.2).exp()
    for _ in range(ITERATIONS):
        predicted = sweep.log_estimate((start + change * is_free) * kept)
        error = predicted - sweep.log_time
        offset = sweep.weighted_mean(error, importance)
        spread = torch.hypot(error - offset[sweep.shape], torch.tensor(0.02))
        lead = predicted - sweep.per_shape(predicted.detach(), "amin")[sweep.shape]
        soft_regret = sweep.weighted_mean(sweep.behind_best, (-lead / 0.02).exp())
        losses = sweep.weighted_mean(spread, importance) + 0.2 * offset.abs() + soft_regret
        optimizer.zero_grad()
        (losses[training].sum() + ridge @ change.square().sum(1)).backward()
        optimizer.step()
        schedule.step()
    return (start + change.detach()) * kept


def write_weights(sweep: Sweep, weights: Tensor) -> None:
    """Corrections that this sweep says nothing about, such as another dtype's, are kept."""
    merged = stored_weights() | dict(zip(sweep.names, weights.tolist(), strict=True))
    rows = [
        f"  {json.dumps(name)}: {json.dumps([round(weight, 3) for weight in row])}"
        for name, row in sorted(merged.items())
    ]
    lines = [
        "{",
        f' "terms": {json.dumps(sweep.terms)},',
        ' "weights": {',
        ",\n".join(rows),
        " }",
        "}",
    ]
    WEIGHTS_FILE.write_text("\n".join(lines) + "\n")


def report_wins(sweep: Sweep) -> None:
    wins = collections.Counter[Any]()
    for config, behind in zip(sweep.configs, sweep.behind_best.tolist(), strict=True):
        wins[kernel_key(config)] += behind == 0
    for (_, tile, schedule, swap), count in wins.most_common():
        print(f"{count:4} wins  {'x'.join(map(str, tile))} {schedule}{' swap' * swap}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="written by benchmarks.sweep")
    parser.add_argument("--folds", type=int, default=4, help="for the held-out error; 0 skips it")
    parser.add_argument(
        "--only",
        default="",
        metavar="PATTERN",
        help="how the names of the corrections to fit begin",
    )
    parser.add_argument(
        "--write", action="store_true", help=f"fit all shapes, into {WEIGHTS_FILE.name}"
    )
    options = parser.parse_args()
    sweep = Sweep(read_sweeps(options.files))
    report_wins(sweep)

    if options.folds:
        folds = [
            torch.arange(sweep.shapes) % options.folds == fold for fold in range(options.folds)
        ]
        regret = torch.cat([sweep.regret(fit(sweep, ~fold, options.only))[fold] for fold in folds])
        print(
            f"On {sweep.shapes} shapes, each held out of its fit, the choice is "
            f"{regret.mean().expm1():.2%} "
            f"behind the best (geometric mean), and {regret.max().expm1():.0%} at worst."
        )
    if options.write:
        write_weights(sweep, fit(sweep, torch.ones(sweep.shapes, dtype=torch.bool), options.only))


if __name__ == "__main__":
    main()
