"""The kernels that are built. This list drives both the build and the choice of a config."""

from dataclasses import dataclass

DTYPES = ("float16", "bfloat16")
ELEMENT_BYTES = 2
SM_SHARED_BYTES = 228 * 1024

# Whether A and B are K-major.
Majors = tuple[bool, bool]
ALL_MAJORS: tuple[Majors, ...] = ((True, True), (True, False), (False, True), (False, False))


@dataclass(frozen=True)
class HopperTiling:
    """One Hopper kernel per dtype, which takes operands of either major."""

    schedule: str
    rows: int  # wgmma's side of 64s
    cols: int  # wgmma's side of 8s
    swap: bool = False

    kernel = "hopper"
    depth = 64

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

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.cols) * self.depth * ELEMENT_BYTES

    @property
    def stages(self) -> int:
        barriers_and_reserve = 2048
        staging = 4 * self.consumers * 2 * 16 * min(self.cols & -self.cols, 32) * ELEMENT_BYTES
        room = SM_SHARED_BYTES // self.blocks_per_sm - barriers_and_reserve - staging
        return min(room // self.stage_bytes, 12)


@dataclass(frozen=True)
class PortableTiling:
    """One portable kernel per dtype and pair of majors."""

    schedule: str
    tile: tuple[int, int, int]
    warps: tuple[int, int, int]
    stages: int
    majors: tuple[Majors, ...] = ALL_MAJORS

    kernel = "portable"
    swap = False
    blocks_per_sm = 2


Tiling = HopperTiling | PortableTiling


def _hopper(schedule: str, rows: int, *widths: int, swap: bool = False) -> list[Tiling]:
    return [HopperTiling(schedule, rows, cols, swap) for cols in widths]


TILINGS: tuple[Tiling, ...] = (
    *_hopper("cooperative", 256, 160),
    *_hopper("cooperative", 192, 128, 192),
    *_hopper("cooperative", 128, 64, 96, 112, 128, 192, 224, 256),
    *_hopper("cooperative", 64, 64, 112, 128, 192),
    *_hopper("pingpong", 128, 128, 160, 192),
    *_hopper("pingpong", 64, 128, 192, 256),
    *_hopper("streaming", 64, 16, 32, 64, 96),
    *_hopper("cooperative", 256, 144, swap=True),
    *_hopper("cooperative", 128, 64, 80, 96, 112, 144, 160, 176, 192, 208, 224, swap=True),
    *_hopper("cooperative", 64, 16, 32, 96, 112, 128, 160, swap=True),
    *_hopper("streaming", 64, 8, 16, 32, 48, 64, 80, swap=True),
    *_hopper("streaming", 128, 8, 16, swap=True),
    PortableTiling("multistage", (128, 128, 32), (2, 2, 1), 4),
    PortableTiling("multistage", (32, 32, 128), (1, 1, 4), 4, ALL_MAJORS[:2]),
    PortableTiling("gather", (64, 64, 32), (2, 2, 1), 3),
)


def kernel_name(tiling: Tiling, dtype: str, majors: Majors) -> str:
    parts = [tiling.kernel, dtype, "x".join(map(str, tiling.tile)), tiling.schedule]
    if tiling.swap:
        parts.append("swap")
    if isinstance(tiling, PortableTiling):
        parts += ["k" if k_major else "mn" for k_major in majors]
    return "_".join(parts)
