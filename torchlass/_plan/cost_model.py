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
from .._spec.copies import Copy, copies
from .._spec.dtypes import FLOAT32, FLOATS
from .._spec.families import FAMILIES
from .._spec.problem import Device, Problem
from .candidates import (
    MIN_DEPTH_IN_PIECES,
    all_configs,
    cluster_size,
    keeps_float_promises,
    refusal,
    tiling_of,
    workspace_slices,
)
from .cost_terms import DRAM_BYTES, features, functor_terms, physical_terms
from .invariance import is_invariant

WEIGHTS_FILE = Path(__file__).with_name("cost_model.json")
# An aligning pass's launch, as the number of elements that take as long to copy.
ALIGN_LAUNCH_ELEMENTS = 1e6
# Behind a different kernel, half-SM blocks may crowd into part of the chip, which slows a long
# read. A sweep repeats one kernel, so the fit cannot see that.
LONG_READ_ELEMENTS = 30e6
CROWDING = 0.5 / DRAM_BYTES


def geometry(config: Config, problem: Problem, device: Device) -> dict[str, float]:
    copy_a, copy_b = copies(config, problem)
    blocks_per_sm = tiling_of(config).blocks_per_sm
    by_size = device.resident_clusters[blocks_per_sm - 1]
    return {
        "unit_m": config.tile[0] * config.cluster[0],
        "unit_n": config.tile[1] * config.cluster[1],
        "step_k": config.tile[2] * config.split_k,
        "slices": workspace_slices(config),
        # Two blocks on one SM take turns, so they count as two waves.
        "per_wave": by_size[cluster_size(config) - 1] / blocks_per_sm,
        "repacks_a": copy_a >= Copy.FLOAT_ROWS,
        "repacks_b": copy_b >= Copy.FLOAT_ROWS,
    }


def sizes(problem: Problem) -> dict[str, float]:
    family = FAMILIES[problem.family]
    batch, m, n, k = (
        problem.batch,
        problem.m,
        problem.n * family.stacked,
        problem.k * family.segments_k,
    )
    unaligned = ((m, problem.a_aligned), (n, problem.b_aligned))
    return {
        "batch": batch,
        "m": m,
        "n": n,
        "k": k,
        "a": batch * m * k,
        "b": batch * n * k,
        "inputs": batch * (m + n) * k,
        "outputs": batch * m * n,
        "copied": sum(batch * rows * k + ALIGN_LAUNCH_ELEMENTS for rows, ok in unaligned if not ok),
    }


def estimate(c: Mapping[str, Any], size: Mapping[str, Any], ceil: Any = np.ceil) -> Any:
    """Microseconds, for columns of `geometry` and terms: numpy's here, and torch's in the fit."""
    along_m, along_n = ceil(size["m"] / c["unit_m"]), ceil(size["n"] / c["unit_n"])
    units = along_m * along_n * c["slices"] * size["batch"]
    steps = ceil(size["k"] / c["step_k"])
    busiest_sm = ceil(units / c["per_wave"]) * (steps * c["step"] + c["epilogue"])
    whole_chip = units * steps * (c["power"] + c["l2"])
    # An operand that several clusters want at once streams more slowly than one with one reader.
    contended = size["inputs"] - size["a"] / along_n - size["b"] / along_m
    dram = size["inputs"] * c["read"] + contended * c["reread"] + size["outputs"] * c["write"]
    # A soft maximum: limits that are near each other also slow each other.
    slowest = (busiest_sm * busiest_sm**2 + whole_chip * whole_chip**2 + dram * dram**2) ** (1 / 3)
    copied = size["copied"] + size["a"] * c["repacks_a"] + size["b"] * c["repacks_b"]
    return c["launch"] + slowest + size["outputs"] * c["workspace"] + copied * c["align"]


def _kind_of(problem: Problem) -> Problem:
    """The problem without what the columns do not depend on. Any size of output suits it."""
    dtype_index = problem.dtype_index if problem.dtype in FLOATS else 0
    is_short = problem.dtype == FLOAT32 and problem.k < MIN_DEPTH_IN_PIECES
    depth = (MIN_DEPTH_IN_PIECES - 1 if is_short else 2**20) * (problem.k > 0)
    majors, aligned = problem.majors, (True, True, problem.out_aligned)
    return Problem(dtype_index, 1, 1, 1, depth, *majors, *aligned, False, problem.family)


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
    columns = {name: np.array([row[name] for row in rows], np.float32) for name in rows[0]}
    for term, correction in zip(fitted["terms"], corrections.T, strict=True):
        columns[term] *= correction
    for term, extra in zip(
        ("launch", "epilogue"),
        np.array([functor_terms(c, FAMILIES[kind.family]) for c in configs]).T,
        strict=True,
    ):
        columns[term] += extra
    columns["crowding"] = np.array(
        [CROWDING * (c.schedule == "streaming") for c in configs], np.float32
    )
    return configs, columns


def _best_first(problem: Problem, device: Device, invariant: bool) -> Iterator[Config]:
    configs, columns = _table(device, _kind_of(problem), invariant)
    size = sizes(problem)
    times = estimate(columns, size)
    if size["inputs"] > LONG_READ_ELEMENTS:
        times += (size["inputs"] - LONG_READ_ELEMENTS) * columns["crowding"]
    # Usually only the first is wanted, so nothing is sorted.
    for _ in configs:
        best = times.argmin()
        times[best] = np.inf
        config = configs[best]
        # Scratch depends on m, so it cannot have a say in an invariant choice.
        suits = invariant or keeps_float_promises(config, problem)
        if suits and refusal(config, problem, device) is None:
            yield config


def ranked(problem: Problem, device: Device, invariant: bool = False) -> list[Config]:
    """Every config that can run the problem, best estimate first."""
    return list(_best_first(problem, device, invariant))


def choose(problem: Problem, device: Device, invariant: bool = False) -> Config:
    return next(_best_first(problem, device, invariant))
