"""The portable kernel's tiles in 16 bits, and the families that get each."""

import math
from dataclasses import replace

from .dtypes import HALVES
from .family import Family
from .problem import Device
from .staging import Staging
from .tilings import DGRAD, FORWARD, Majors, PortableTiling, Tiling, in_bfloat16

# What the hardware keeps of an SM's shared memory for each block.
BLOCK_RESERVED_BYTES = 1024


def _multistage(
    tile: tuple[int, int, int], warps: tuple[int, int, int], stages: tuple[int, int], blocks: int
) -> PortableTiling:
    fewest, most = stages
    return PortableTiling("multistage", tile, warps, fewest, most_stages=most, most_blocks=blocks)


# Two of its blocks fit on an SM of any card.
LARGE = _multistage((128, 128, 32), (2, 2, 1), stages=(3, 6), blocks=2)
WIDE = _multistage((128, 256, 32), (2, 4, 1), stages=(4, 6), blocks=1)
# For some hundreds of tokens, where the number of tiles decides how many SMs are busy.
SHORT = _multistage((96, 128, 64), (2, 2, 1), stages=(3, 5), blocks=2)
SHORT_AND_WIDE = _multistage((96, 192, 64), (2, 4, 1), stages=(2, 4), blocks=1)
MIDDLE = _multistage((64, 128, 64), (2, 2, 1), stages=(3, 6), blocks=3)
SMALL = _multistage((32, 32, 128), (1, 1, 4), stages=(3, 6), blocks=4)
FEW_ROWS = _multistage((16, 32, 128), (1, 2, 2), stages=(4, 6), blocks=4)


def _halves(majors: tuple[Majors, ...], *tilings: PortableTiling) -> tuple[Tiling, ...]:
    return tuple(replace(tiling, majors=majors) for tiling in tilings)


def _bfloat16(majors: tuple[Majors, ...], *tilings: PortableTiling) -> tuple[Tiling, ...]:
    return in_bfloat16(*_halves(majors, *tilings))


_FUSED = (*_bfloat16((FORWARD,), SHORT, MIDDLE), *_halves((FORWARD,), SMALL))
_GRADIENT = _bfloat16((DGRAD,), SHORT, MIDDLE)
# Beside LARGE. Only a square tile can sum an operand, as "linear" must for a weight's gradient.
_FURTHER = {
    "linear": (
        *_bfloat16((FORWARD, DGRAD), WIDE, SHORT, MIDDLE),
        *_bfloat16((FORWARD,), SHORT_AND_WIDE, FEW_ROWS),
        *_halves((FORWARD, DGRAD), SMALL),
    ),
    "linears": _FUSED,
    "activation": _FUSED,
    "gated": _FUSED,
    "products": _GRADIENT,
    "gated_gradient": _GRADIENT,
}


def with_portable_tilings(name: str, family: Family) -> Family:
    """Every family with operands of 16 bits gets LARGE, for the layouts and dtypes that it has."""
    if family.has_scales:
        return family
    dtypes = tuple(dtype for dtype in HALVES if any(dtype in t.dtypes for t in family.tilings))
    large = replace(LARGE, majors=family.majors, dtypes=dtypes)
    tilings = large, *_FURTHER.get(name, ()), *family.tilings
    return replace(family, tilings=tuple(sorted(tilings, key=lambda tiling: tiling.kernel)))


def with_longest_ring(
    staging: Staging, tiling: Tiling | None, waves: float, device: Device
) -> Staging:
    """As many stages as leave room for the blocks that share an SM. `waves` is blocks over SMs."""
    if not (isinstance(tiling, PortableTiling) and tiling.most_stages):
        return staging
    stage = tiling.stage_bytes(HALVES[0])
    that_fit = device.sm_shared_bytes // (tiling.stages * stage + BLOCK_RESERVED_BYTES)
    blocks = max(1, min(math.ceil(waves), tiling.most_blocks, that_fit))
    room = device.sm_shared_bytes // blocks - BLOCK_RESERVED_BYTES
    return staging._replace(stages=min(room // stage, tiling.most_stages))
