"""A family of kernels: a functor, the tensors around it, and the tilings that it is built with."""

import enum
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from .dtypes import FLOAT32, HALVES, element_bytes, torch_dtype_name
from .tilings import FORWARD, HopperTiling, Majors, Tiling

# A tensor's type is one of these two, or "float32", "int32_t" or "int64_t". The second is the
# operands' too, unless the call asks for float32 outputs.
OPERAND, OUTPUT = "operand", "output"


def resolve(kind: str, dtype: str, float_output: bool = False) -> str:
    if kind == OUTPUT and float_output:
        return FLOAT32
    return torch_dtype_name(dtype) if kind in (OPERAND, OUTPUT) else kind


class Reduction(NamedTuple):
    """One float32 result for each row of the output, or for each column."""

    of_rows: bool
    combine: str = "Sum"  # or "Max"


class Paths(enum.IntFlag):
    """The loads for which the staged epilogue is unrolled. Others take its loop."""

    BARE = 1
    VECTORS = 2
    SOURCES = 4
    ALL_SOURCES = 8


@dataclass(frozen=True, eq=False)
class Family:
    functor: str
    tilings: tuple[Tiling, ...]
    _: KW_ONLY
    # The file in the epilogue folder that defines the functor.
    header: str = "functors"
    # An operand that lies in another way is copied.
    majors: tuple[Majors, ...] = (FORWARD,)

    # The functor takes its sums and then these, in this order.
    row_vectors: tuple[str, ...] = ()
    column_vectors: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    # It returns these.
    outputs: tuple[str, ...] = ()
    reductions: tuple[Reduction, ...] = ()
    # Whether 16-bit kernels can also write float32.
    has_float_output: bool = False

    # Products that lie side by side in one tile, for a functor with that many sums.
    stacked: int = 1
    # At most this many products are added up, and this many outputs share a launch and A, or B.
    segments_k: int = 1
    segments_n: int = 1
    segments_m: int = 1
    # In the place of `segments_k`, for float32 and for operands that are not aligned.
    general_segments_k: int = 1
    # Whether it can sum an operand along K on the way.
    sums_operand: bool = False
    # "rows" or "depth", if a count in device memory can say that only the start of that is wanted.
    leading: str = ""
    # "rows" or "depth", if that comes in groups whose sizes only the device knows.
    ragged: str = ""
    # Whether A's rows are picked from a matrix by index.
    gathers: bool = False
    # For FP8 operands: the rows of B that share a block's scale, or 0 if there are no blocks. The
    # dtype is then that of the outputs.
    scale_rows: int | None = None
    # Whether their sums leave the tensor cores for fp32 on the way.
    promotes: bool = False
    # Whether B is a weight of 4 or 8 bits.
    is_packed: bool = False

    paths: Paths = Paths(0)  # noqa: RUF009
    # What the functor adds to the epilogue of a 128 x 128 tile, in microseconds.
    cost: float = 0

    def __post_init__(self) -> None:
        assert not self.gathers or self.segments_k == 1, "a gathered A has only one segment"

    @property
    def is_linear(self) -> bool:
        return self.functor in ("LinearCombination", "Biased", "Scaled")

    @property
    def can_slice(self) -> bool:
        """Whether its kernels can write raw sums, as split-K through a workspace needs."""
        return self.is_linear and self.has_float_output and self.segments_m == 1

    @property
    def usually_has_sources(self) -> bool:
        return self.paths in (Paths.SOURCES, Paths.ALL_SOURCES)

    @property
    def has_scales(self) -> bool:
        return self.is_packed or self.scale_rows is not None

    def operand_bytes(self, dtype: str) -> int:
        return 1 if self.has_scales else element_bytes(dtype)

    def most_segments_k(self, tiling: Tiling, dtype: str) -> int:
        has_all = dtype in HALVES and tiling.schedule not in ("gather", "thin")
        return self.segments_k if has_all else self.general_segments_k

    def streams_k(self, tiling: Tiling) -> bool:
        """Smaller tiles lose more in handing their sums over than an even last wave gains."""
        is_dense = not (self.ragged or self.leading or self.segments_n * self.segments_m > 1)
        is_large = isinstance(tiling, HopperTiling) and tiling.rows == 128 <= tiling.cols
        return is_dense and is_large and not self.has_scales

    def k_majors(self, is_b: bool) -> set[bool]:
        return {majors[is_b] for majors in self.majors}
