"""The kernels that are built. This list drives both the build and the choice of a config."""

from dataclasses import dataclass, replace
from typing import TypeGuard

HALVES = ("float16", "bfloat16")
# Both are float32 tensors. The second is for when torch's settings allow TF32.
FLOATS = FLOAT32, TFLOAT32 = ("float32", "tfloat32")
DTYPES = (*HALVES, *FLOATS)
# The float32 schedules that leave the tensor cores alone.
FMA_SCHEDULES = ("fma", "dot")
SM_SHARED_BYTES = 228 * 1024

# Whether A and B are K-major.
Majors = tuple[bool, bool]
FORWARD, DGRAD = (True, True), (True, False)
ALL_MAJORS: tuple[Majors, ...] = (FORWARD, DGRAD, (False, True), (False, False))


def torch_dtype_name(dtype: str) -> str:
    return FLOAT32 if dtype == TFLOAT32 else dtype


def torch_precision(dtype: str) -> str:
    """The argument of `set_float32_matmul_precision` under which a GEMM has this dtype."""
    return "high" if dtype == TFLOAT32 else "highest"


def element_bytes(dtype: str) -> int:
    return 4 if dtype in FLOATS else 2


@dataclass(frozen=True)
class HopperTiling:
    """One Hopper kernel per dtype, which takes operands of either major."""

    schedule: str
    rows: int  # wgmma's side of 64s
    cols: int  # wgmma's side of 8s
    swap: bool = False
    dtypes: tuple[str, ...] = HALVES
    row_bytes: int = 128  # along K, in one stage

    kernel = "hopper"

    @property
    def depth(self) -> int:
        return self.row_bytes // element_bytes(self.dtypes[0])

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
        return self.row_bytes * (self.rows + cols)

    def _warp_staging_bytes(self, family: "Family", dtype: str) -> int:
        if dtype in FLOATS:
            return family.stacked * 16 * min(self.cols & -self.cols, 32) * 4
        # Wide subtiles let ping-pong hide its epilogue. Elsewhere, stages matter more.
        wide = family.buffers < 3 or (self.schedule == "pingpong" and family.stacked == 1)
        subtile_cols = min(self.cols & -self.cols, 32 if wide else 16)
        return 2 * family.buffers * 16 * subtile_cols * 2

    def stages(self, family: "Family", dtype: str) -> int:
        """As many as fit beside the epilogue's buffers."""
        barriers_and_reserve = 2048
        staging = 4 * self.consumers * self._warp_staging_bytes(family, dtype)
        room = SM_SHARED_BYTES // self.blocks_per_sm - barriers_and_reserve - staging
        return min(room // self.stage_bytes(dtype), 12)


@dataclass(frozen=True)
class PortableTiling:
    """One portable kernel per dtype and, if that has 16 bits, per pair of majors."""

    schedule: str
    tile: tuple[int, int, int]
    warps: tuple[int, int, int]
    stages: int
    majors: tuple[Majors, ...] = ALL_MAJORS
    dtypes: tuple[str, ...] = HALVES

    kernel = "portable"
    swap = False
    blocks_per_sm = 2


Tiling = HopperTiling | PortableTiling


@dataclass(frozen=True, eq=False)
class Family:
    """An output functor and the tilings that are built with it."""

    functor: str
    tilings: tuple[Tiling, ...]
    # Full tensors that it always reads.
    sources: int = 0
    # Staging buffers per slot: the larger of the functor's sources and outputs.
    buffers: int = 1
    # Products summed into one accumulator, and products stacked side by side in one tile.
    products: int = 1
    stacked: int = 1
    # What the functor adds to the epilogue of a 128 x 128 tile, in microseconds.
    cost: float = 0

    @property
    def is_linear(self) -> bool:
        """Whether its kernels can write raw sums, as split-K through a workspace needs."""
        return self.functor == "epilogue::LinearCombination"


def _hopper(schedule: str, rows: int, *widths: int, swap: bool = False) -> list[Tiling]:
    return [HopperTiling(schedule, rows, cols, swap) for cols in widths]


def _deep(*widths: int) -> list[Tiling]:
    """For few rows when K may not be split. A step's barriers then set the pace, not its bytes."""
    return [HopperTiling("cooperative", 64, cols, swap=True, row_bytes=512) for cols in widths]


def _floats(rows: int, *widths: int, swap: bool = False) -> list[Tiling]:
    """Pieces need two sets of accumulators, so only TF32 has the widest tile."""
    return [
        HopperTiling("cooperative", rows, cols, swap, FLOATS if cols <= 192 else (TFLOAT32,))
        for cols in widths
    ]


def _fma(tile: tuple[int, int, int], warps: tuple[int, int, int], stages: int) -> PortableTiling:
    return PortableTiling("fma", tile, warps, stages, dtypes=FLOATS)


def _portable_large(*majors: Majors) -> PortableTiling:
    return PortableTiling("multistage", (128, 128, 32), (2, 2, 1), 4, majors)


def _portable_small(*majors: Majors) -> PortableTiling:
    return PortableTiling("multistage", (32, 32, 128), (1, 1, 4), 4, majors)


_PORTABLE_FLOAT = (
    PortableTiling("gather", (128, 128, 32), (2, 4, 1), 3, dtypes=FLOATS),
    _fma((128, 128, 32), (2, 4, 1), 3),
    _fma((32, 32, 128), (2, 1, 4), 3),
)
_FUSED_FLOAT = (*_floats(128, 128, 256), *_floats(128, 16, 128, swap=True), *_PORTABLE_FLOAT)
# TF32's short tiles need their stores hidden, and this takes only K-major operands to do it.
_TF32_PINGPONG = HopperTiling("pingpong", 128, 192, dtypes=(TFLOAT32,))
_DOT = PortableTiling("dot", (4, 8, 64), (1, 1, 16), 0, dtypes=FLOATS)
_PLAIN = (
    *_hopper("cooperative", 192, 128, 192),
    *_hopper("cooperative", 128, 96, 112, 128, 192, 224, 256),
    *_hopper("cooperative", 64, 128, 192),
    *_hopper("pingpong", 128, 128, 160, 192),
    *_hopper("pingpong", 64, 128),
    *_hopper("streaming", 64, 16, 32, 64, 96),
    *_hopper("cooperative", 128, 96, 112, 144, 160, 176, 208, 224, swap=True),
    *_hopper("cooperative", 64, 16, 96, 112, 128, 160, swap=True),
    *_hopper("streaming", 64, 8, 16, 32, 64, 80, swap=True),
    *_hopper("streaming", 128, 8, swap=True),
    *_deep(16, 32),
    _portable_large(*ALL_MAJORS),
    _portable_small(FORWARD, DGRAD),
    PortableTiling("gather", (64, 64, 32), (2, 2, 1), 3),
    *_FUSED_FLOAT,
    *_floats(128, 96, 192),
    *_floats(128, 32, 64, 192, swap=True),
    *_floats(64, 64),
    _TF32_PINGPONG,
    _DOT,
    _fma((64, 64, 32), (4, 2, 1), 3),
    _fma((128, 64, 32), (4, 2, 1), 3),
    _fma((128, 32, 32), (4, 1, 1), 3),
    _fma((32, 64, 32), (2, 2, 1), 3),
    _fma((16, 16, 128), (1, 1, 8), 4),
)
# Only ping-pong can hide an epilogue that waits for its sources.
_GRADIENT = (*_hopper("pingpong", 128, 128, 192), *_hopper("cooperative", 64, 128))
_FUSED = (*_hopper("cooperative", 128, 256), *_GRADIENT)
_ACTIVATION = Family(
    "epilogue::BiasActivation",
    (
        *_FUSED,
        *_hopper("cooperative", 128, 96, 160, swap=True),
        *_hopper("streaming", 64, 16, 64, swap=True),
        *_deep(16),
        _portable_large(FORWARD, DGRAD),
        _portable_small(FORWARD),
        *_FUSED_FLOAT,
        _TF32_PINGPONG,
        _DOT,
    ),
    buffers=2,
    cost=1.2,
)

# The binding names a problem's family, and gives it only the majors that are built here.
FAMILIES = {
    "linear": Family("epilogue::LinearCombination", _PLAIN),
    "pair": Family(
        "epilogue::LinearCombination", (*_FUSED, _portable_large(DGRAD), *_FUSED_FLOAT), products=2
    ),
    "activation": _ACTIVATION,
    "activation_gradient": Family(
        "epilogue::ActivationGradient",
        (*_GRADIENT, _portable_large(FORWARD, DGRAD), *_FUSED_FLOAT),
        sources=1,
        buffers=2,
        cost=2.5,
    ),
    "gated": Family(
        "epilogue::Gated",
        (
            *_FUSED,
            *_hopper("streaming", 128, 16, 32, 64, swap=True),
            _portable_large(FORWARD),
            _portable_small(FORWARD),
            *_floats(128, 128, 256),
            *_floats(256, 16, 64, swap=True),
            *_PORTABLE_FLOAT,
            _DOT,
        ),
        buffers=3,
        stacked=2,
        cost=1.2,
    ),
    "gated_gradient": Family(
        "epilogue::GatedGradient",
        (*_GRADIENT, _portable_large(DGRAD), *_FUSED_FLOAT),
        sources=2,
        buffers=3,
        cost=4,
    ),
}

# A user's Epilogue is named this plus a digest of its code, and has the activation's tilings.
CUSTOM_PREFIX = "custom_"


def custom_family(functor: str, buffers: int) -> Family:
    return replace(_ACTIVATION, functor=functor, buffers=buffers)


def is_built_per_major(tiling: Tiling) -> TypeGuard[PortableTiling]:
    return isinstance(tiling, PortableTiling) and tiling.dtypes == HALVES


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
