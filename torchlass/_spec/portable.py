"""The portable kernel's tiles in 16 bits, and the families that get each."""

from dataclasses import replace

from .dtypes import HALVES
from .family import Family
from .problem import Device
from .staging import Staging
from .tilings import DGRAD, FORWARD, Majors, PortableTiling, Tiling

# What the hardware keeps of an SM's shared memory for each block.
BLOCK_RESERVED_BYTES = 1024

# Two of its blocks fit on an SM of any card.
LARGE = PortableTiling("multistage", (128, 128, 32), (2, 2, 1), 3, most_stages=4)
WIDE = PortableTiling("multistage", (128, 256, 64), (2, 4, 1), 2, most_stages=4, blocks_per_sm=1)
MIDDLE = PortableTiling("multistage", (64, 128, 64), (2, 2, 1), 2, most_stages=4)
SMALL = PortableTiling("multistage", (32, 32, 128), (1, 1, 4), 3, most_stages=4)
FEW_ROWS = PortableTiling("multistage", (16, 64, 128), (1, 4, 1), 2, most_stages=5)


def _both(tiling: PortableTiling, *majors: Majors) -> PortableTiling:
    return replace(tiling, majors=majors)


def _bfloat16(tiling: PortableTiling, *majors: Majors) -> PortableTiling:
    return replace(tiling, majors=majors, dtypes=("bfloat16",))


# Beside LARGE. Only a square tile can sum an operand, as "linear" must for a weight's gradient.
_FURTHER = {
    "linear": (
        _bfloat16(WIDE, FORWARD, DGRAD),
        _bfloat16(MIDDLE, FORWARD, DGRAD),
        _both(SMALL, FORWARD, DGRAD),
        _bfloat16(FEW_ROWS, FORWARD),
    ),
    "linears": (_both(SMALL, FORWARD),),
    "activation": (_both(SMALL, FORWARD),),
    "gated": (_both(SMALL, FORWARD),),
    "grouped": (_bfloat16(FEW_ROWS, FORWARD),),
}


def with_portable_tilings(name: str, family: Family) -> Family:
    """Every family with operands of 16 bits gets LARGE, for the layouts and dtypes that it has."""
    if family.has_scales:
        return family
    dtypes = tuple(dtype for dtype in HALVES if any(dtype in t.dtypes for t in family.tilings))
    large = replace(LARGE, majors=family.majors, dtypes=dtypes)
    tilings = large, *_FURTHER.get(name, ()), *family.tilings
    return replace(family, tilings=tuple(sorted(tilings, key=lambda tiling: tiling.kernel)))


def with_longest_ring(staging: Staging, tiling: Tiling, device: Device) -> Staging:
    """As many stages as leave room for the blocks that should share an SM."""
    if not (isinstance(tiling, PortableTiling) and tiling.most_stages):
        return staging
    room = device.sm_shared_bytes // tiling.blocks_per_sm - BLOCK_RESERVED_BYTES
    stages = min(room // tiling.stage_bytes(HALVES[0]), tiling.most_stages)
    return staging._replace(stages=max(stages, tiling.stages))
