"""The kernels whose weight is packed in 4 or 8 bits. Each takes every format."""

from dataclasses import dataclass

from .dtypes import element_bytes
from .family import OPERAND, OUTPUT, Family, Paths
from .tilings import FORWARD, HopperTiling, PortableTiling, Tiling


@dataclass(frozen=True)
class PortablePackedTiling(PortableTiling):
    """A portable kernel whose B has a byte for each value, or less."""

    # Whether it can also write raw sums, to split the K of a lone layer through a workspace.
    can_slice: bool = False

    def stage_bytes(self, dtype: str) -> int:
        m, n, k = self.tile
        return (m * element_bytes(dtype) + n) * k


def _portable(
    tile: tuple[int, int, int], stages: int, blocks: int, can_slice: bool = False
) -> Tiling:
    """Each warp has all of the tile's rows, so that a block decodes each value once."""
    return PortablePackedTiling(
        "unpacking",
        tile,
        (1, 4, 1),
        stages,
        (FORWARD,),
        most_stages=6,
        most_blocks=blocks,
        can_slice=can_slice,
    )


def can_slice(family: Family, tiling: Tiling) -> bool:
    """Whether this kernel can split K through a workspace. Hopper's packed ones use a cluster."""
    return family.can_slice or (isinstance(tiling, PortablePackedTiling) and tiling.can_slice)


def _unpacking(schedule: str, rows: int, *widths: int) -> list[Tiling]:
    """A step is 128 deep, so that it has whole groups, unless that leaves too few stages."""
    return [
        HopperTiling(
            schedule, rows, cols, swap=True, row_bytes=256 if cols <= 128 else 128, is_packed=True
        )
        for cols in widths
    ]


# At 32 rows the products take about as long as the decoding, so one tile serves fewer and more.
_FUSED = _portable((32, 128, 64), stages=4, blocks=3)

PACKED_FAMILIES = {
    "packed": Family(
        "LinearCombination",
        (
            *_unpacking("streaming", 64, 16, 32),
            *_unpacking("cooperative", 128, 64, 128, 192, 256),
            _portable((16, 64, 128), stages=4, blocks=4, can_slice=True),
            _portable((64, 128, 64), stages=3, blocks=2, can_slice=True),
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
        (*_unpacking("streaming", 128, 16), *_unpacking("cooperative", 256, 64), _FUSED),
        row_vectors=(OPERAND, OPERAND),
        outputs=(OUTPUT, OUTPUT, OUTPUT),
        stacked=2,
        is_packed=True,
        cost=1.2,
    ),
    "packed_grouped": Family(
        "Biased",
        (*_unpacking("streaming", 64, 16), *_unpacking("cooperative", 128, 128), _FUSED),
        header="experts",
        row_vectors=(OPERAND,),
        outputs=(OUTPUT,),
        ragged="rows",
        is_packed=True,
        paths=Paths.BARE,
    ),
}
