"""The tilings that the families of 16-bit and float32 kernels choose from."""

from .dtypes import FLOAT32, FLOATS, TFLOAT32
from .tilings import (
    DGRAD,
    FORWARD,
    WGRAD,
    HopperTiling,
    PortableTiling,
    Tiling,
    general,
    in_bfloat16,
)


def hopper(schedule: str, rows: int, *widths: int, swap: bool = False) -> list[Tiling]:
    return [HopperTiling(schedule, rows, cols, swap, is_lean=True) for cols in widths]


def prefill(rows: int, *widths: int) -> list[Tiling]:
    """For some hundreds of tokens. They leave out the loops and sums of a weight's gradient."""
    return [
        HopperTiling("cooperative", rows, cols, swap=True, majors=(FORWARD, DGRAD), is_lean=True)
        for cols in widths
    ]


def deep(*widths: int) -> list[Tiling]:
    """For few rows when K may not be split. A step's barriers then set the pace, not its bytes."""
    return [
        HopperTiling("cooperative", 64, cols, swap=True, row_bytes=512, is_lean=True)
        for cols in widths
    ]


def floats(rows: int, *widths: int, swap: bool = False) -> list[Tiling]:
    """Pieces need two sets of accumulators, so only TF32 has the widest tile."""
    return [
        HopperTiling(
            "cooperative", rows, cols, swap, FLOATS if cols <= 192 else (TFLOAT32,), is_lean=True
        )
        for cols in widths
    ]


def _fma(tile: tuple[int, int, int], warps: tuple[int, int, int], stages: int) -> PortableTiling:
    return PortableTiling("fma", tile, warps, stages, dtypes=FLOATS)


PORTABLE_FLOAT = (
    PortableTiling("gather", (128, 128, 32), (2, 4, 1), 3, dtypes=FLOATS),
    _fma((128, 128, 32), (2, 4, 1), 3),
    _fma((32, 32, 128), (2, 1, 4), 3),
)
FUSED_FLOAT = (
    *general(*floats(128, 128, 256), *floats(128, 16, swap=True)),
    *floats(128, 128, swap=True),
    *PORTABLE_FLOAT,
)
# Backward seldom has few rows.
FLOAT_GRADIENT = (
    HopperTiling("cooperative", 128, 128, dtypes=(FLOAT32,)),
    *general(*floats(128, 256)),
    *floats(128, 128, swap=True),
    *PORTABLE_FLOAT,
)
# TF32's short tiles need their stores hidden, and this takes only K-major operands to do it.
TF32_PINGPONG = HopperTiling("pingpong", 128, 192, dtypes=(TFLOAT32,), is_lean=True)
DOT = PortableTiling("dot", (4, 8, 64), (1, 1, 16), 0, dtypes=FLOATS)
PLAIN = (
    *hopper("cooperative", 192, 96),
    *hopper("cooperative", 128, 96),
    *general(*hopper("cooperative", 128, 256)),
    *hopper("cooperative", 64, 64),
    *general(*hopper("pingpong", 128, 128, 192)),
    *hopper("pingpong", 64, 128),
    *general(*hopper("streaming", 64, 16, 64)),
    *hopper("streaming", 64, 32, swap=True),
    *prefill(128, 160),
    *prefill(64, 96),
    *general(*deep(16)),
    *in_bfloat16(
        *hopper("cooperative", 192, 128, 192),
        *hopper("cooperative", 128, 128, 224),
        # A weight of 2560 x 2048 is then one wave.
        HopperTiling("cooperative", 256, 160, majors=(WGRAD,), is_lean=True),
        *hopper("cooperative", 64, 128, 192),
        *hopper("pingpong", 128, 160),
        *hopper("streaming", 64, 32),
        *hopper("streaming", 64, 16, 64, swap=True),
        *prefill(256, 112),
        *prefill(192, 144),
        *prefill(128, 96, 112, 208, 224),
        *prefill(64, 128, 160),
        *deep(32),
        # Twice the depth halves the producer's steps, which set the pace of tiles this small.
        HopperTiling("cooperative", 64, 32, swap=True, row_bytes=256, is_lean=True),
        HopperTiling("cooperative", 64, 64, row_bytes=256, is_lean=True),
    ),
    PortableTiling("gather", (64, 64, 32), (2, 2, 1), 2),
    PortableTiling("gather", (64, 64, 64), (4, 2, 1), 2),
    PortableTiling("thin", (8, 16, 256), (1, 1, 8), 0, (FORWARD,)),
    *FUSED_FLOAT,
    *floats(128, 96, 192),
    *floats(128, 32, 64, 192, swap=True),
    *floats(64, 64),
    TF32_PINGPONG,
    PortableTiling("gather", (64, 32, 32), (4, 1, 1), 3, dtypes=(TFLOAT32,)),
    PortableTiling("gather", (64, 64, 16), (2, 2, 1), 4, dtypes=(TFLOAT32,)),
    DOT,
    _fma((64, 64, 32), (4, 2, 1), 3),
    _fma((128, 64, 32), (4, 2, 1), 3),
    _fma((128, 32, 32), (4, 1, 1), 3),
    _fma((32, 64, 32), (2, 2, 1), 3),
    _fma((16, 16, 128), (1, 1, 8), 4),
)
LARGE, SMALL = hopper("pingpong", 128, 192), hopper("cooperative", 64, 128)
MEDIUM, WIDE = general(*hopper("pingpong", 128, 128)), hopper("cooperative", 128, 256)
# Each dtype needs a large tile for unaligned outputs. This one serves where MEDIUM is left out.
GENERAL_LARGE = general(*LARGE)
# Only ping-pong can hide an epilogue that waits for its sources.
GRADIENT = (*LARGE, *MEDIUM, *SMALL)
FUSED = (*GRADIENT, *in_bfloat16(*WIDE))
FEW_ROWS = general(*hopper("streaming", 64, 16, swap=True))
SOME_ROWS = hopper("streaming", 64, 64, swap=True)
FEW_GATED = general(*hopper("streaming", 128, 16, swap=True))
SOME_GATED = hopper("streaming", 128, 64, swap=True)
# For an output as wide as the ranks of some adapters.
NARROW = general(*hopper("streaming", 64, 64))
