"""Estimates each config's time from the problem's shape, with no GPU."""

from ._candidates import all_configs, cluster_size, cluster_splits, refusal, tiling_of
from ._config import Config
from ._problem import Device, Problem

# An H100's rates, per microsecond.
SM_FLOPS = {
    "cooperative": 6.6e6,
    "pingpong": 6.5e6,
    "streaming": 6e6,
    "multistage": 3e6,
    "gather": 0.5e6,
}
CHIP_FLOPS = 720e6
SM_LOAD_BYTES = 100e3
L2_BYTES = 6.5e6
DRAM_BYTES = 3e6


def estimate(config: Config, problem: Problem, device: Device) -> float:
    """Microseconds: a fixed cost, plus the slowest of the SMs, the power limit, L2 and DRAM."""
    (tile_m, tile_n, depth), (cluster_m, cluster_n) = config.tile, config.cluster
    _, batch, m, n, k, *_ = problem
    size, per_sm = cluster_size(config), tiling_of(config).blocks_per_sm
    slices = config.split_k // cluster_splits(config)
    units = -(-m // (tile_m * cluster_m)) * -(-n // (tile_n * cluster_n)) * batch * slices
    resident = device.resident_clusters[per_sm - 1][size - 1] / per_sm
    waves = -(-units // resident)
    span = -(-k // (depth * config.split_k)) * depth

    flops = 2 * tile_m * tile_n * span
    main_loop = max(flops / SM_FLOPS[config.schedule], 2 * (tile_m + tile_n) * span / SM_LOAD_BYTES)
    epilogues = 1 if config.schedule == "pingpong" else waves
    sm = waves * main_loop + epilogues * (0.2 + tile_m * tile_n / 25e3)
    l2 = units * size * 2 * (tile_m / cluster_n + tile_n / cluster_m) * span / L2_BYTES
    power = units * size * flops / CHIP_FLOPS + 0.15 * l2
    dram = 2 * batch * (m * k + n * k + m * n) / DRAM_BYTES

    fixed = 1.5 + 0.1 * size
    if slices > 1:
        fixed += 2 + 16 * slices * batch * m * n / L2_BYTES
    elif config.split_k > 1:
        fixed += 0.5 + tile_m * tile_n / 15e3
    if config.schedule != "gather":
        fixed += sum(
            1.5 + 4 * batch * rows * k / DRAM_BYTES
            for rows, aligned in ((m, problem.a_aligned), (n, problem.b_aligned))
            if not aligned
        )
    return float(fixed + (sm**6 + power**6 + l2**6 + dram**6) ** (1 / 6))


def ranked(problem: Problem, device: Device) -> list[Config]:
    """Every config that can run the problem, best estimate first."""
    able = [config for config in all_configs() if refusal(config, problem, device) is None]
    return sorted(able, key=lambda config: estimate(config, problem, device))


def choose(problem: Problem, device: Device) -> Config:
    return ranked(problem, device)[0]
