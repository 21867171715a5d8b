"""The cost model's per-config constants: a physical estimate, times a fitted correction."""

import math

from ._candidates import cluster_size, cluster_splits, tiling_of
from ._config import Config
from ._menu import ELEMENT_BYTES, Family, HopperTiling, Majors
from ._problem import Device

# An H100's rates, per microsecond.
SM_CLOCKS = 1800
DRAM_BYTES = 3e6
SM_FLOPS = {"multistage": 2.8e6, "gather": 0.4e6}
SM_LOAD_BYTES = 60e3
SHORTEST_STEP = 0.12


def physical_terms(config: Config, device: Device) -> dict[str, float]:
    """Microseconds per unit of each kind of work. `_cost_model.estimate` counts the units."""
    tiling = tiling_of(config)
    (tile_m, tile_n, depth), (cluster_m, cluster_n) = config.tile, config.cluster
    if isinstance(tiling, HopperTiling):
        # Shared memory moves a 128-byte row per clock, whether wgmma reads it or TMA writes it.
        rows_moved = tiling.rows // 64 * (64 + tiling.cols) + tiling.rows + tiling.cols
        multiply, feed = tile_m * tile_n / 32 / SM_CLOCKS, rows_moved / SM_CLOCKS
    else:
        multiply = 2 * tile_m * tile_n * depth / SM_FLOPS[config.schedule]
        feed = ELEMENT_BYTES * (tile_m + tile_n) * depth / SM_LOAD_BYTES
    share_of_chip = cluster_size(config) / device.sms
    slices = config.split_k // cluster_splits(config)
    return {
        "launch": 2,
        "step": max(multiply, feed, SHORTEST_STEP),
        "epilogue": tile_m * tile_n / 50e3,
        "power": share_of_chip * multiply,
        "l2": share_of_chip * (tile_m / cluster_n + tile_n / cluster_m) * depth / 300e3,
        "read": ELEMENT_BYTES / DRAM_BYTES,
        "reread": 0.3 * ELEMENT_BYTES / DRAM_BYTES,
        "write": ELEMENT_BYTES / DRAM_BYTES,
        "workspace": (slices > 1) * slices * 4 / DRAM_BYTES,
        "align": (config.schedule != "gather") * 2 * ELEMENT_BYTES / DRAM_BYTES,
    }


def functor_terms(config: Config, family: Family) -> tuple[float, float]:
    """What a fused functor adds to a launch and to each tile. Ping-pong hides most but the last."""
    time = family.cost * config.tile[0] * config.tile[1] / 128**2
    hidden = 0.85 if config.schedule == "pingpong" else 0
    return time * hidden, time * (1 - hidden)


def features(config: Config, majors: Majors, out_aligned: bool) -> dict[str, float]:
    """What a correction may depend on. Its logarithm is linear in these."""
    (tile_m, tile_n, _), (cluster_m, cluster_n) = config.tile, config.cluster
    area = tile_m * tile_n / 128**2
    found = {
        "all": 1,
        f"kernel {tile_m}x{tile_n} {config.schedule}{' swap' * config.swap}": 1,
        config.schedule: 1,
        "swap": config.swap,
        "log area": math.log(area),
        f"multicast {cluster_m * cluster_n}": 1,
        f"multicast {cluster_m}x{cluster_n}": 1,
        "log loads": math.log((tile_m / cluster_n + tile_n / cluster_m) / (tile_m + tile_n)),
    }
    if config.split_k > 1:
        found[config.reduction] = 1
        found[f"{config.reduction} log parts"] = math.log(config.split_k)
        found[f"{config.reduction} area"] = area
    for extent, k_major in zip((tile_m, tile_n), majors, strict=True):
        if not k_major:
            name = f"boxes of {min(extent & -extent, 64)}"
            found[name] = found.get(name, 0) + extent / (tile_m + tile_n)
    if not out_aligned:
        found["ragged swap" if config.swap else "ragged"] = 1
    return found
