"""The cost model's terms for the portable kernel's aligned 16-bit tiles.

They run on cards that no sweep has seen, so all tiles share a few rates, and none has corrections.
The rates are fitted to an H100's. A slower card is slower in both products and memory, and the
choice depends mostly on their ratio.
"""

from .._spec.config import Config
from .._spec.tilings import PortableTiling
from .candidates import tiling_of

# An SM's, per microsecond.
SHARED_BYTES, OUTPUTS = 560e3, 13.8e3
# In microseconds: a step's barrier, and the pass that adds the parts of a split K.
STEP_LATENCY, SECOND_PASS = 0.107, 2.6
# With no multicast, L2 is a limit this much sooner than it is for TMA.
L2_HANDICAP = 5


def with_multistage_terms(
    terms: dict[str, float], config: Config, multiply: float, functor: float
) -> dict[str, float]:
    """`multiply` is the time of one step's products, and `functor` that of one tile's functor."""
    tiling = tiling_of(config)
    if not (isinstance(tiling, PortableTiling) and tiling.schedule == "multistage"):
        return terms
    (m, n, k), (warps_m, warps_n, _) = tiling.tile, tiling.warps
    # An operand's tile is written once, and read by each warp along the other side.
    shared = 2 * k * (m * (1 + warps_n) + n * (1 + warps_m))
    epilogue = m * n / OUTPUTS + functor
    # Another block's main loop hides each epilogue but the last.
    hidden = epilogue * (tiling.most_blocks > 1)
    return terms | {
        "launch": terms["launch"] + hidden + SECOND_PASS * (config.split_k > 1),
        "step": multiply + shared / SHARED_BYTES,
        "latency": STEP_LATENCY,
        "epilogue": epilogue - hidden,
        "power": 0,
        "l2": L2_HANDICAP * terms["l2"],
        "straddling": L2_HANDICAP * terms["straddling"],
    }
