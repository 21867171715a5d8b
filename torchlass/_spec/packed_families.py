"""The kernels whose weight is packed in 4 or 8 bits. Each takes every format."""

from .family import OPERAND, OUTPUT, Family, Paths
from .tilings import HopperTiling, Tiling


def _unpacking(schedule: str, rows: int, *widths: int) -> list[Tiling]:
    """A step is 128 deep, so that it has whole groups, unless that leaves too few stages."""
    return [
        HopperTiling(
            schedule, rows, cols, swap=True, row_bytes=256 if cols <= 128 else 128, is_packed=True
        )
        for cols in widths
    ]


PACKED_FAMILIES = {
    "packed": Family(
        "LinearCombination",
        (
            *_unpacking("streaming", 64, 16, 32),
            *_unpacking("cooperative", 128, 64, 128, 192, 256),
        ),
        row_vectors=(OPERAND,),
        sources=(OUTPUT,),
        outputs=(OUTPUT,),
        segments_n=3,
        is_packed=True,
        paths=Paths.BARE,
    ),
    "packed_gated": Family(
        "Gated",
        (*_unpacking("streaming", 128, 16), *_unpacking("cooperative", 256, 64)),
        row_vectors=(OPERAND, OPERAND),
        outputs=(OUTPUT, OUTPUT, OUTPUT),
        stacked=2,
        is_packed=True,
        cost=1.2,
    ),
    "packed_grouped": Family(
        "Biased",
        (*_unpacking("streaming", 64, 16), *_unpacking("cooperative", 128, 128)),
        header="experts",
        row_vectors=(OPERAND,),
        outputs=(OUTPUT,),
        ragged="rows",
        is_packed=True,
        paths=Paths.BARE,
    ),
}
