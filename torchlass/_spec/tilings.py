"""How a kernel divides a GEMM among blocks and warps."""

from dataclasses import dataclass, replace
from typing import TypeGuard

from .dtypes import FLOAT32, HALVES, element_bytes

# The float32 schedules that leave the tensor cores alone.
FMA_SCHEDULES = ("fma", "dot")

# Whether A and B are K-major.
Majors = tuple[bool, bool]
FORWARD, DGRAD, WGRAD = (True, True), (True, False), (False, False)
ALL_MAJORS: tuple[Majors, ...] = (FORWARD, DGRAD, (False, True), WGRAD)


@dataclass(frozen=True)
class HopperTiling:
    """One Hopper kernel per dtype, which takes those of its family's layouts that it lists."""

    schedule: str
    rows: int  # along wgmma's M, a multiple of 64
    cols: int  # along wgmma's N, a multiple of 8
    swap: bool = False
    dtypes: tuple[str, ...] = HALVES
    row_bytes: int = 128  # along K, in one stage
    # For FP8 operands, whatever the dtype: the room that a stage has for their scales.
    scale_bytes: int | None = None
    # Whether wgmma's A has a byte for each value, or less.
    is_packed: bool = False
    majors: tuple[Majors, ...] = ALL_MAJORS
    # A lean kernel stages only outputs and sources that TMA can address, and compiles a quarter
    # sooner for it.
    is_lean: bool = False

    kernel = "hopper"

    @property
    def depth(self) -> int:
        return self.row_bytes // (element_bytes(self.dtypes[0]) if self.scale_bytes is None else 1)

    @property
    def tile(self) -> tuple[int, int, int]:
        m, n = (self.cols, self.rows) if self.swap else (self.rows, self.cols)
        return m, n, self.depth

    @property
    def consumers(self) -> int:
        if self.schedule == "cooperative":
            return 2 if self.rows % 128 == 0 else self.rows // 64
        return 2 if self.schedule == "pingpong" else 1

    @property
    def blocks_per_sm(self) -> int:
        # Half an SM leaves room for the next kernel to start prefetching.
        return 2 if self.schedule == "streaming" else 1

    def stage_bytes(self, dtype: str) -> int:
        # Three bfloat16 pieces take half as much room again as a float.
        cols = 3 * self.cols // 2 if dtype == FLOAT32 else self.cols
        rows = self.rows // 2 if self.is_packed else self.rows
        return self.row_bytes * (rows + cols) + (self.scale_bytes or 0)

    @property
    def accumulators(self) -> int:
        """In each thread of a consumer."""
        return (
            self.rows * self.cols // (128 * (1 if self.schedule == "pingpong" else self.consumers))
        )

    def is_through_registers(self, dtype: str) -> bool:
        """Whether wgmma reads A from registers. TF32's ping-pong need not, being K-major."""
        return dtype not in HALVES and self.schedule != "pingpong"


@dataclass(frozen=True)
class PortableTiling:
    """One portable kernel per dtype and, unless it serves float32, per pair of majors."""

    schedule: str
    tile: tuple[int, int, int]
    warps: tuple[int, int, int]
    stages: int  # the fewest, which fit on any card
    majors: tuple[Majors, ...] = ALL_MAJORS
    dtypes: tuple[str, ...] = HALVES
    # For "multistage", whose ring grows into the shared memory that an SM's other blocks leave.
    most_stages: int = 0
    most_blocks: int = 2

    kernel = "portable"
    swap = False

    @property
    def blocks_per_sm(self) -> int:
        """As the cost model counts them."""
        return min(self.most_blocks, 2)

    def stage_bytes(self, dtype: str) -> int:
        m, n, k = self.tile
        return (m + n) * k * element_bytes(dtype)


Tiling = HopperTiling | PortableTiling


def in_bfloat16(*tilings: Tiling) -> tuple[Tiling, ...]:
    """float16 has a shorter menu, since every kernel lengthens the build."""
    return tuple(replace(tiling, dtypes=("bfloat16",)) for tiling in tilings)


def general(*tilings: Tiling) -> tuple[Tiling, ...]:
    """These Hopper tilings, for any output."""
    return tuple(replace(t, is_lean=False) if isinstance(t, HopperTiling) else t for t in tilings)


def is_built_per_major(tiling: Tiling) -> TypeGuard[PortableTiling]:
    return isinstance(tiling, PortableTiling) and FLOAT32 not in tiling.dtypes


def kernel_dtype(tiling: Tiling, dtype: str) -> str:
    """FMA units have no TF32, so one kernel serves both precisions."""
    return FLOAT32 if tiling.schedule in FMA_SCHEDULES else dtype


def kernel_name(family: str, tiling: Tiling, dtype: str, majors: Majors) -> str:
    dtype = kernel_dtype(tiling, dtype)
    parts = [tiling.kernel, family, dtype, "x".join(map(str, tiling.tile)), tiling.schedule]
    if tiling.swap:
        parts.append("swap")
    if is_built_per_major(tiling):
        parts += ["k" if k_major else "mn" for k_major in majors]
    return "_".join(parts)
