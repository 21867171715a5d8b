"""Estimates the time of the kernels for packed weights, which mostly go at their decoding's pace.

`python -m benchmarks.packed_sweep --fit` fits each Hopper kernel's constants in packed_costs.json.
The portable ones run on cards that no sweep has seen, so they go by the card's rates.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._spec.config import Config
from .._spec.families import FAMILIES
from .._spec.problem import Device, Problem
from .candidates import cluster_size, tiling_of
from .sm_rates import CLOCKS_PER_MICROSECOND, DECODING_CLOCKS, sm_rates

COSTS_FILE = Path(__file__).with_suffix(".json")
# What the busiest SM does, and the two limits of the whole chip.
_STEPS = "step", "shared_step", "multicast_step"
_OF_AN_SM = "launch", *_STEPS, "tile", "shared_tile", "hand_over", "part", "restart"
_OF_THE_CHIP = ("power", "unshared"), ("read",)
TERMS = (*_OF_AN_SM, *(term for limit in _OF_THE_CHIP for term in limit))
# The portable kernel's, in clocks: the wait at a step's barrier, a tile's start and end, and the
# pass that adds the parts of a split K.
_STEP_LATENCY, _TILE_LATENCY, _SECOND_PASS = 150, 1500, 4000
# What an SM moves to or from L2 in a clock.
_L2_BYTES = 16


def covers(problem: Problem) -> bool:
    """Only the device knows how many tiles a grouped GEMM has."""
    family = FAMILIES[problem.family]
    return family.is_packed and not family.ragged


def kernel_of(config: Config) -> str:
    return "x".join(map(str, config.tile))


def count_work(config: Config, problem: Problem, device: Device) -> list[float]:
    """For each of the terms."""
    (tile_m, tile_n, depth), (cluster_m, cluster_n) = config.tile, config.cluster
    widths = [width * FAMILIES[problem.family].stacked for width in problem.widths]
    along_n = sum(-(-width // (tile_n * cluster_n)) for width in widths)
    clusters = problem.batch * -(-problem.m // (tile_m * cluster_m)) * along_n
    steps, size = -(-problem.k // (depth * config.split_k)), cluster_size(config)
    alone = device.resident_clusters[0][size - 1]
    resident = device.resident_clusters[tiling_of(config).blocks_per_sm - 1][size - 1]
    waves = -(-clusters // resident)
    # Two blocks on one SM take longer than one, but less than twice as long.
    shared = (resident > alone) * (waves - (clusters - (waves - 1) * resident <= alone))
    is_multicast, is_split = cluster_m * cluster_n > 1, config.split_k > 1
    mean_steps = clusters * size * steps / device.sms
    return [
        1,
        (waves - shared) * steps,
        shared * steps,
        is_multicast * waves * steps,
        waves,
        shared,
        is_split * waves,
        (config.split_k - 1) * waves,
        # A cluster that splits K ends with its tile, so a further wave waits for new blocks.
        is_split * (waves - 1),
        mean_steps,
        mean_steps * (not is_multicast),
        problem.batch * sum(widths) * problem.k / 1e6,
    ]


def estimate(costs: Any, counts: Any) -> Any:
    """Microseconds, for rows of terms: numpy's here, and torch's in the fit."""
    times = dict(zip(TERMS, (costs * counts).T, strict=True))
    limits = [sum(times[term] for term in limit) for limit in (_OF_AN_SM, *_OF_THE_CHIP)]
    # A soft maximum: limits that are near each other also slow each other.
    return sum(limit**6 for limit in limits) ** (1 / 6)


@functools.cache
def stored_costs() -> Mapping[str, Sequence[float]]:
    costs: Mapping[str, Sequence[float]] = json.loads(COSTS_FILE.read_bytes())["kernels"]
    return costs


def _portable_time(config: Config, problem: Problem, device: Device) -> float:
    (tile_m, tile_n, depth), rates = config.tile, sm_rates(device)
    widths = [width * FAMILIES[problem.family].stacked for width in problem.widths]
    tiles = -(-problem.m // tile_m) * sum(-(-width // tile_n) for width in widths)
    blocks = -(-tiles * config.split_k // device.sms)
    steps = -(-problem.k // (depth * config.split_k))
    step = tile_n * depth * (2 * tile_m / rates.flops + DECODING_CLOCKS)
    # Blocks that share an SM wait at the same time.
    rounds = -(-blocks // tiling_of(config).blocks_per_sm)
    busiest = blocks * steps * step + rounds * (steps * _STEP_LATENCY + _TILE_LATENCY)
    # A problem does not say how many bits its weight has, so this is for four.
    reading = sum(widths) * problem.k / 2 / (rates.dram_bytes * device.sms)
    clocks: float = (busiest**6 + reading**6) ** (1 / 6)
    if config.split_k > 1:
        moved = 2 * 4 * config.split_k * problem.m * problem.n
        clocks += _SECOND_PASS + moved / (_L2_BYTES * device.sms)
    return clocks / CLOCKS_PER_MICROSECOND


def _hopper_times(configs: Sequence[Config], problem: Problem, device: Device) -> Any:
    costs = np.array([stored_costs()[kernel_of(config)] for config in configs])
    return estimate(costs, np.array([count_work(c, problem, device) for c in configs], float))


def times_of(configs: Sequence[Config], problem: Problem, device: Device) -> Any:
    """Microseconds, but that the portable kernels come after all of Hopper's."""
    times, is_hoppers = np.zeros(len(configs)), np.array([c.kernel == "hopper" for c in configs])
    if hoppers := [config for config in configs if config.kernel == "hopper"]:
        times[is_hoppers] = _hopper_times(hoppers, problem, device)
    others = [_portable_time(c, problem, device) for c in configs if c.kernel != "hopper"]
    times[~is_hoppers] = times.max() + np.array(others)
    return times
