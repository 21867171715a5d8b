"""Divides a block's shared memory between the ring's stages and the epilogue's slots.

C++ lays out what is chosen here, and only checks that it fits.
"""

import functools
import math
from typing import NamedTuple

from .dtypes import element_bytes
from .family import Family, resolve
from .tilings import HopperTiling, Tiling

SM_SHARED_BYTES = 228 * 1024
# What the hardware keeps for each block, and the kernel's barriers.
RESERVED_BYTES = 2048
MAX_STAGES, MAX_SLOTS = 12, 4
STRIP_ROWS = 16


class Staging(NamedTuple):
    stages: int
    store_slots: int
    source_slots: int


def _partitions_k(tiling: Tiling) -> bool:
    """Such a tile is too small to gain from staging, and takes the direct epilogue."""
    return not isinstance(tiling, HopperTiling) and tiling.warps[2] > 1


def _element_bytes(family: Family, dtype: str) -> int:
    """Each buffer has room for the widest tensor."""
    tiles = (*family.sources, *family.outputs)
    return max((element_bytes(resolve(kind, dtype)) for kind in tiles), default=2)


def _fewest_store_slots(tensors: int) -> int:
    return 2 if tensors == 1 else 1


def _divide(
    tiling: Tiling, dtype: str, buffer: int, outputs: int, sources: int, stores: int
) -> Staging | None:
    """As many stages as fit beside the fewest slots that will do, and then as many slots."""
    loads = 2 if tiling.schedule == "pingpong" else 1
    if isinstance(tiling, HopperTiling):
        warps, stage = 4 * tiling.consumers, tiling.stage_bytes(dtype)
        room = SM_SHARED_BYTES // tiling.blocks_per_sm - RESERVED_BYTES
        needed = warps * buffer * (stores * outputs + loads * sources)
        stages = min((room - needed) // stage, MAX_STAGES)
        room -= stages * stage
    else:
        # The epilogue takes over the ring.
        warps, stages = tiling.warps[0] * tiling.warps[1], tiling.stages
        room = stages * tiling.stage_bytes(dtype)
    buffers = room // (warps * buffer)
    if stores * outputs + loads * sources > buffers:
        return None
    for more in [(1, 2), (2, 2), (2, 3), (2, 4), (4, 4)]:
        grown = max(stores, more[0]), max(loads, more[1])
        if grown[0] * outputs + grown[1] * sources <= buffers:
            stores, loads = grown
    return Staging(stages, stores, loads)


@functools.cache
def subtile_cols(family: Family, tiling: Tiling, dtype: str) -> int:
    """What a warp stages at a time is as wide as registers allow, if that loses no stage."""
    if _partitions_k(tiling):
        return 0
    size = _element_bytes(family, dtype)
    if isinstance(tiling, HopperTiling):
        cols = tiling.cols // (1 if tiling.swap else family.stacked)
        row_bytes = 64 if tiling.accumulators > 128 else 128
        # A long functor already takes most of the other consumer's main loop. Whole lines halve
        # the hand-overs to TMA on top of that, which is worth more than a stage.
        is_busy = tiling.accumulators > 128 and size == 2 and not family.is_linear
        if is_busy and len(family.sources + family.outputs) <= 3:
            return math.gcd(cols, 64 // family.stacked)
    else:
        cols, row_bytes = tiling.tile[1] // (tiling.warps[1] * family.stacked), 128
    widest = math.gcd(cols, max(row_bytes // (size * family.stacked), 16))
    # Wide subtiles let ping-pong hide its epilogue. Elsewhere, stages matter more.
    is_wide = len(family.outputs) < 3 or (tiling.schedule == "pingpong" and family.stacked == 1)
    narrowest = min(widest, 32 if is_wide and size == 2 else 16)
    # Sources count only for a family that usually has them, but a portable ring cannot shrink.
    is_portable = tiling.kernel == "portable"
    sources = len(family.sources) * (family.usually_has_sources or is_portable)

    def stages(width: int) -> int:
        buffer, launches = STRIP_ROWS * width * size, {1, len(family.outputs)}
        found = [
            _divide(tiling, dtype, buffer, count, sources, _fewest_store_slots(count + sources))
            for count in launches
        ]
        return sum(staging.stages if staging else -MAX_STAGES for staging in found)

    return max((width for width in (64, 32, 16, 8) if narrowest <= width <= widest), key=stages)


@functools.cache
def staging(family: Family, tiling: Tiling, dtype: str, outputs: int, sources: int) -> Staging:
    """For a launch that stages this many outputs and sources."""
    if _partitions_k(tiling):
        return Staging(0, 0, 0)
    size = _element_bytes(family, dtype)
    buffer = STRIP_ROWS * subtile_cols(family, tiling, dtype) * size
    stores = _fewest_store_slots(outputs + sources)
    if tiling.schedule == "pingpong" and not family.is_linear:
        stores = 1  # A slot empties while the functor computes the next subtile.
    found = _divide(tiling, dtype, buffer, outputs, sources, stores)
    assert found, f"{family.functor} does not fit in the shared memory of {tiling}"
    return found
