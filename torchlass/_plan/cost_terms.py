"""The cost model's per-config constants: a physical estimate, times a fitted correction."""

import math
import re

from .._spec.config import Config
from .._spec.copies import Copy, copies
from .._spec.dtypes import FLOAT32, FLOATS, HALVES, TFLOAT32, element_bytes
from .._spec.families import FAMILIES
from .._spec.problem import Device, Problem
from .._spec.tilings import FMA_SCHEDULES, HopperTiling
from .candidates import cluster_size, find_tiling, workspace_slices
from .multistage_costs import with_multistage_terms

# An H100's rates, per microsecond.
SM_CLOCKS = 1800
DRAM_BYTES = 3e6
SM_FLOPS = {"multistage": 6.8e6, "gather": 1.2e6, "thin": 0.3e6, "fma": 0.26e6, "dot": 0.1e6}
SM_FLOPS["unpacking"] = SM_FLOPS["multistage"]
FLOAT_GATHER_FLOPS = {FLOAT32: 0.36e6, TFLOAT32: 0.63e6}
SM_LOAD_BYTES = 60e3
SHORTEST_STEP = 0.12
# What an SM writes to L2, or reads back, when it hands sums over.
SM_HAND_OVER_BYTES = 50e3
# Requests for one line of L2, and the time that a load from DRAM takes.
LINE_REQUESTS, LATENCY = 37e3, 0.7
# What a float32 consumer does between its products, for each strip of 64 rows, in clocks.
FLOAT_STRIP_CLOCKS = {FLOAT32: 500, TFLOAT32: 250}
# To decode 64 values of each of a strip's rows.
UNPACKING_CLOCKS = 175
# Longer than any GEMM, so that Hopper keeps to its own kernels for packed weights.
LAST_RESORT = 1e12
# Against their FMA units, a consumer card's tensor cores are this much slower.
CONSUMER_HANDICAP = {FLOAT32: 4, TFLOAT32: 2}


def tensor_core_rate(name: str) -> float:
    """No device attribute gives it. An H20 has 148 TFLOP/s in 16 bits, from 78 SMs at 1.98 GHz."""
    return 0.25 if re.search(r"\bH20\b", name) else 1


def _dram_bytes(device: Device) -> float:
    """An H200 has an H100's SMs, and 4.8 TB/s of memory where that has 3.35."""
    return DRAM_BYTES * (1.43 if "H200" in device.name else 1)


def _step_limits(config: Config, problem: Problem, device: Device) -> tuple[float, float]:
    """Microseconds to multiply one tile of K, and to feed it."""
    tiling, dtype = find_tiling(config, problem.family), problem.dtype
    tile_m, tile_n, depth = config.tile
    if isinstance(tiling, HopperTiling):
        multiply = tile_m * tile_n / 32 * (3 if dtype == FLOAT32 else 1) / device.tensor_core_rate
        # Shared memory moves a 128-byte row per clock, whether wgmma reads it or TMA writes it.
        feed: float = tiling.rows // 64 * (64 + tiling.cols) + tiling.rows + tiling.cols
        if dtype in FLOATS and config.schedule != "pingpong":
            serial = multiply + tiling.rows // 64 * FLOAT_STRIP_CLOCKS[dtype]
            feed = max(feed, serial / tiling.consumers)
        if tiling.is_packed:
            feed = tiling.rows // 64 * (UNPACKING_CLOCKS + tiling.cols / 2)
        microseconds = tiling.row_bytes / 128 / SM_CLOCKS
        return multiply * microseconds, feed * microseconds
    rate = SM_FLOPS[config.schedule]
    if dtype in FLOATS and config.schedule == "gather":
        rate = FLOAT_GATHER_FLOPS[dtype]
        rate /= 1 if device.fast_tensor_cores else CONSUMER_HANDICAP[dtype]
    if config.schedule not in FMA_SCHEDULES:
        rate *= device.tensor_core_rate
    loaded = element_bytes(dtype) * (tile_m + tile_n) * depth
    return 2 * tile_m * tile_n * depth / rate, loaded / SM_LOAD_BYTES


def physical_terms(config: Config, problem: Problem, device: Device) -> dict[str, float]:
    """Microseconds per unit of each kind of work. `count_work` counts the units."""
    (tile_m, tile_n, depth), (cluster_m, cluster_n) = config.tile, config.cluster
    multiply, feed = _step_limits(config, problem, device)
    family, needed = FAMILIES[problem.family], copies(config, problem)
    size, output_size = family.operand_bytes(problem.dtype), element_bytes(problem.dtype)
    share_of_chip = cluster_size(config) / device.sms
    slices, dram = workspace_slices(config), _dram_bytes(device)
    # These read any strides, and wait for each step's loads.
    gathers = config.schedule in ("gather", "thin", *FMA_SCHEDULES)
    waits = gathers and problem.dtype in HALVES
    l2 = share_of_chip * (tile_m / cluster_n + tile_n / cluster_m) * size * depth / 600e3
    functor = family.cost * tile_m * tile_n / 128**2
    # Ping-pong hides most of a functor, but for the last tile's.
    hidden = 0.85 * functor * (config.schedule == "pingpong")
    terms = {
        "launch": 2
        + (max(needed) >= Copy.FLOAT_ROWS) * 1.5
        + (problem.dtype in FLOATS and slices > 1) * 2
        + (config.reduction == "stream") * 0.2
        + (config.schedule == "unpacking" and device.is_hopper) * LAST_RESORT
        + hidden,
        "step": max(multiply, feed, SHORTEST_STEP * (config.schedule not in ("dot", "thin"))),
        "unaligned": waits * feed,
        "latency": waits * LATENCY / 2,
        "epilogue": output_size * tile_m * tile_n / 100e3 + functor - hidden,
        "hand_over": 4 * tile_m * tile_n / SM_HAND_OVER_BYTES,
        "power": share_of_chip * multiply,
        "l2": l2,
        "straddling": l2 / 2,
        "narrow": (config.kernel == "hopper") / LINE_REQUESTS,
        "read": size / dram,
        "reread": 0.3 * size / dram,
        "write": output_size / dram,
        "workspace": (slices > 1) * slices * 4 / dram,
        "align": (not gathers) * 2 * size / dram,
    }
    return with_multistage_terms(terms, config, multiply, functor)


def features(config: Config, problem: Problem) -> dict[str, float]:
    """What a correction may depend on. Its logarithm is linear in these."""
    if FAMILIES[problem.family].is_packed or config.schedule == "multistage":
        return {}  # No sweep has these kernels, and the others' corrections mislead.
    (tile_m, tile_n, depth), (cluster_m, cluster_n) = config.tile, config.cluster
    area = tile_m * tile_n / 128**2
    found = {
        "all": 1,
        f"kernel {tile_m}x{tile_n}x{depth} {config.schedule}{' swap' * config.swap}": 1,
        config.schedule: 1,
        "swap": config.swap,
        "log area": math.log(area),
        f"multicast {cluster_m * cluster_n}": 1,
        f"multicast {cluster_m}x{cluster_n}": 1,
        "log loads": math.log((tile_m / cluster_n + tile_n / cluster_m) / (tile_m + tile_n)),
    }
    if config.reduction == "stream":
        found["stream"] = found[f"stream {config.schedule}"] = 1
    elif config.split_k > 1:
        found[f"{config.reduction} swap"] = config.swap
        found[config.reduction] = 1
        found[f"{config.reduction} log parts"] = math.log(config.split_k)
        found[f"{config.reduction} area"] = area
    for extent, k_major in zip((tile_m, tile_n), problem.majors, strict=True):
        if not k_major:
            name = f"boxes of {min(extent & -extent, 64)}"
            found[name] = found.get(name, 0) + extent / (tile_m + tile_n)
    if not problem.out_aligned:
        found["ragged swap" if config.swap else "ragged"] = 1
        found[f"ragged {config.schedule}"] = 1
        found["ragged log area"] = found["log area"]
    if problem.family != "linear":
        functor = FAMILIES[problem.family].functor
        found |= {
            f"with {functor} {config.schedule}": 1,
            f"with {functor} log area": found["log area"],
        }
    if problem.dtype in FLOATS:
        group = (
            config.schedule
            if config.schedule in FMA_SCHEDULES
            else f"{config.kernel} {problem.dtype}"
        )
    elif problem.family == "linear":
        # Its many shapes would outvote the few that the other families have been timed on.
        group = "linear"
    else:
        return found
    return {f"{name} of {group}": value for name, value in found.items()}
