"""The kernels whose operands are FP8."""

from dataclasses import replace

from .dtypes import FLOAT32
from .family import OUTPUT, Family, Paths
from .tilings import HopperTiling, Tiling, in_bfloat16

SCALE_BLOCK = 128


def _tilings(strips: int, *shapes: tuple[str, int, int]) -> tuple[Tiling, ...]:
    """`strips` operands have scales of 1x128, which a stage holds. Streaming tiles are swapped."""
    return tuple(
        HopperTiling(*shape, swap=shape[0] == "streaming", scale_bytes=1024 * strips)
        for shape in shapes
    )


def _in_float32(family: Family, *shapes: tuple[str, int, int]) -> Family:
    """With float32 outputs. No tensor is then in 16 bits, so one kernel serves both dtypes."""
    strips = {0: 0, SCALE_BLOCK: 1, 1: 2}[family.scale_rows or 0]
    return replace(
        family,
        tilings=in_bfloat16(*_tilings(strips, *shapes)),
        row_vectors=(FLOAT32,) * len(family.row_vectors),
        sources=(FLOAT32,) * len(family.sources),
        outputs=(FLOAT32,),
    )


_TALL, _MEDIUM = ("cooperative", 256, 128), ("cooperative", 128, 128)
# Of its three consumers, two keep the tensor cores busy while the third promotes its sums.
_TRIPLE = "cooperative", 192, 128
_FEW_ROWS, _SOME_ROWS = ("streaming", 64, 16), ("streaming", 64, 64)

# Scales by tensor or by row.
_ROWS = Family(
    "Scaled",
    _tilings(0, _TRIPLE, _FEW_ROWS) + in_bfloat16(*_tilings(0, _MEDIUM, _SOME_ROWS)),
    header="scaled",
    row_vectors=(OUTPUT, FLOAT32),
    column_vectors=(FLOAT32,),
    outputs=(OUTPUT,),
    scale_rows=0,
    promotes=True,
    paths=Paths.VECTORS,
)
# Scales of 1x128 in A, and 128x128 in B.
_SQUARES = Family(
    "LinearCombination",
    _tilings(1, _MEDIUM, _FEW_ROWS) + in_bfloat16(*_tilings(1, _TALL, _SOME_ROWS)),
    row_vectors=(OUTPUT,),
    sources=(OUTPUT,),
    outputs=(OUTPUT,),
    segments_n=3,
    scale_rows=SCALE_BLOCK,
    promotes=True,
    paths=Paths.BARE | Paths.SOURCES,
)
# Scales of 1x128 in both.
_STRIPS = replace(
    _SQUARES,
    tilings=_tilings(2, _MEDIUM) + in_bfloat16(*_tilings(2, _FEW_ROWS)),
    segments_n=1,
    scale_rows=1,
    paths=Paths.BARE,
)

FLOAT8_FAMILIES = {
    "fp8_rows": _ROWS,
    "fp8_rows_float": _in_float32(_ROWS, _MEDIUM, _FEW_ROWS),
    "fp8_fast": replace(
        _ROWS,
        tilings=_tilings(0, ("pingpong", 128, 192))
        + in_bfloat16(*_tilings(0, ("pingpong", 128, 128))),
        promotes=False,
    ),
    "fp8_squares": _SQUARES,
    "fp8_squares_float": _in_float32(_SQUARES, _TALL, _FEW_ROWS),
    "fp8_strips": _STRIPS,
    "fp8_strips_float": _in_float32(_STRIPS, _MEDIUM),
    "fp8_grouped": replace(
        _SQUARES,
        functor="Biased",
        header="experts",
        tilings=_tilings(1, _MEDIUM, _FEW_ROWS),
        sources=(),
        segments_n=1,
        ragged="rows",
        paths=Paths.BARE,
    ),
}
