"""Estimates every config's time from the problem's shape, with no GPU.

`python -m benchmarks.fit` fits the corrections in cost_model.json to a sweep.
"""

import functools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .._spec.config import Config
from .._spec.dtypes import DTYPES, FLOAT32, FLOATS
from .._spec.families import FAMILIES
from .._spec.problem import Device, Problem
from . import packed_costs
from .candidates import MIN_DEPTH_IN_PIECES, all_configs, keeps_float_promises, refusal
from .cost_counts import count_work, geometry
from .cost_terms import DRAM_BYTES, features, physical_terms
from .invariance import is_invariant

WEIGHTS_FILE = Path(__file__).with_name("cost_model.json")
# Behind a different kernel, half-SM blocks may crowd into part of the chip, which slows a long
# read. A sweep repeats one kernel, so the fit cannot see that. Packed weights are not bound by it.
LONG_READ_ELEMENTS = 30e6
CROWDING = 0.5 / DRAM_BYTES
# What evening out the waves must gain. At the power limit idle SMs give the others a higher clock,
# which a sweep's races are too short to show.
EVENING_MARGIN = 0.02
# The microseconds that splitting K must gain off Hopper, where it always takes a second launch.
# Sweeps run in a graph, so they do not see what that costs the host.
SECOND_LAUNCH_MARGIN = 2


def estimate(terms: Mapping[str, Any], counts: Mapping[str, Any]) -> Any:
    """Microseconds, for columns: numpy's here, and torch's in the fit."""

    def time(*names: str) -> Any:
        return sum(terms[name] * counts[name] for name in names)

    limits = (
        time("step", "unaligned", "latency", "epilogue", "hand_over"),  # the busiest SM
        time("power", "l2", "straddling"),  # the whole chip
        time("narrow"),  # one slice of L2
        time("read", "reread", "write"),  # DRAM
    )
    # A soft maximum: limits that are near each other also slow each other.
    slowest = sum(limit * limit * limit for limit in limits) ** (1 / 3)
    return terms["launch"] + slowest + time("workspace", "align")


def _kind_of(problem: Problem) -> Problem:
    """The problem without what the columns do not depend on. Any size of output suits it."""
    # Every 16-bit tile is built for bfloat16.
    dtype_index = DTYPES.index(problem.dtype if problem.dtype in FLOATS else "bfloat16")
    is_short = problem.dtype == FLOAT32 and problem.k < MIN_DEPTH_IN_PIECES
    depth = (MIN_DEPTH_IN_PIECES - 1 if is_short else 2**20) * (problem.k > 0)
    majors, aligned = problem.majors, (True, True, problem.out_aligned)
    kind = Problem(dtype_index, 1, 1, 1, depth, *majors, *aligned, False, problem.family)
    return kind._replace(segments=problem.segments)


@functools.cache
def _table(device: Device, kind: Problem, invariant: bool) -> tuple[list[Config], dict[str, Any]]:
    """The configs that suit a kind of problem, and their constants as columns."""
    configs = [c for c in all_configs(kind.family) if refusal(c, kind, device) is None]
    if invariant:
        configs = [config for config in configs if is_invariant(config, kind, device)]
    if not configs:
        raise ValueError(f"torchlass: {kind.family} has no {kind.dtype} kernel for {device.name}")
    fitted = json.loads(WEIGHTS_FILE.read_bytes())
    names = {name: i for i, name in enumerate(fitted["weights"])}
    present = np.zeros((len(configs), len(names)))
    for row, config in enumerate(configs):
        for name, value in features(config, kind).items():
            if name in names:
                present[row, names[name]] = value
    corrections = np.exp(present @ np.array(list(fitted["weights"].values())))

    rows = [
        geometry(config, kind, device) | physical_terms(config, kind, device) for config in configs
    ]
    columns = {name: np.array([row[name] for row in rows], float) for name in rows[0]}
    for term, correction in zip(fitted["terms"], corrections.T, strict=True):
        columns[term] *= correction
    crowding = CROWDING * (not FAMILIES[kind.family].is_packed)
    columns["crowding"] = np.array([crowding * (c.schedule == "streaming") for c in configs])
    columns["margin"] = SECOND_LAUNCH_MARGIN * (columns["slices"] > 1) * (not device.is_hopper)
    columns["is_multistage"] = np.array([c.schedule == "multistage" for c in configs])
    return configs, columns


def _times_of(columns: Mapping[str, Any], problem: Problem) -> Any:
    counts = count_work(columns, problem)
    times = estimate(columns, counts)
    times += max(counts["read"] - LONG_READ_ELEMENTS, 0) * columns["crowding"]
    # Stream-K that finds nothing to cut is the plain config with a workspace.
    times *= np.where(counts["hand_over"], 1 + EVENING_MARGIN, 1 + (columns["stream_parts"] > 1))
    return times + columns["margin"]


def _best_first(problem: Problem, device: Device, invariant: bool) -> Iterator[Config]:
    configs, columns = _table(device, _kind_of(problem), invariant)
    if packed_costs.covers(problem):
        times = packed_costs.times_of(configs, problem, device)
    else:
        times = _times_of(columns, problem)
    # No sweep has shown "multistage" to win on Hopper, so there it comes first only if it is alone.
    handicap = columns["is_multistage"] * device.is_hopper * times.max()
    # Usually only the first is wanted, so nothing is sorted.
    for _ in configs:
        best = (times + handicap).argmin()
        times[best] = np.inf
        config = configs[best]
        # Scratch depends on m, so it cannot have a say in an invariant choice.
        suits = invariant or keeps_float_promises(config, problem)
        if suits and refusal(config, problem, device) is None:
            handicap = 0
            yield config


def ranked(problem: Problem, device: Device, invariant: bool = False) -> list[Config]:
    """Every config that can run the problem, best estimate first."""
    return list(_best_first(problem, device, invariant))


def choose(problem: Problem, device: Device, invariant: bool = False) -> Config:
    return next(_best_first(problem, device, invariant))
