"""The cost model's terms for the portable kernel's aligned 16-bit tiles.

They run on cards that no sweep has seen, so they have a few physical rates and no corrections.
"""

from .._spec.config import Config
from .._spec.problem import Device
from .._spec.tilings import PortableTiling
from .candidates import tiling_of

# An H100's SM, per microsecond: mma.sync, and shared memory.
MMA_FLOPS, SHARED_BYTES = 4.2e6, 230e3


def with_multistage_terms(
    terms: dict[str, float], config: Config, device: Device
) -> dict[str, float]:
    tiling = tiling_of(config)
    if not (isinstance(tiling, PortableTiling) and tiling.schedule == "multistage"):
        return terms
    (m, n, k), warps = tiling.tile, tiling.warps
    multiply = 2 * m * n * k / (MMA_FLOPS * device.tensor_core_rate)
    # A tile is written once, and read by each warp along the other side.
    feed = 2 * k * (m * (1 + warps[1]) + n * (1 + warps[0])) / SHARED_BYTES
    return terms | {"step": max(multiply, feed), "latency": 0.05}
