"""The kernels that are built. This list drives both the build and the choice of a config."""

from dataclasses import dataclass, replace

DTYPES = ("float16", "bfloat16")
ELEMENT_BYTES = 2
SM_SHARED_BYTES = 228 * 1024

# Whether A and B are K-major.
Majors = tuple[bool, bool]
FORWARD, DGRAD = (True, True), (True, False)
ALL_MAJORS: tuple[Majors, ...] = (FORWARD, DGRAD, (False, True), (False, False))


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

    def stages(self, family: "Family") -> int:
        """As many as fit beside each warp's two epilogue slots."""
        barriers_and_reserve = 2048
        # Wide subtiles let ping-pong hide its epilogue. Elsewhere, stages matter more.
        wide = family.buffers < 3 or (self.schedule == "pingpong" and family.stacked == 1)
        subtile_cols = min(self.cols & -self.cols, 32 if wide else 16)
        staging = 4 * self.consumers * 2 * family.buffers * 16 * subtile_cols * ELEMENT_BYTES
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


@dataclass(frozen=True, eq=False)
class Family:
    """An output functor and the tilings that are built with it."""

    functor: str
    tilings: tuple[Tiling, ...]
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


def _portable_large(*majors: Majors) -> PortableTiling:
    return PortableTiling("multistage", (128, 128, 32), (2, 2, 1), 4, majors)


def _portable_small(*majors: Majors) -> PortableTiling:
    return PortableTiling("multistage", (32, 32, 128), (1, 1, 4), 4, majors)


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
    _portable_large(*ALL_MAJORS),
    _portable_small(FORWARD, DGRAD),
    PortableTiling("gather", (64, 64, 32), (2, 2, 1), 3),
)
# Only ping-pong can hide an epilogue that waits for its sources.
_GATED_GRADIENT = (*_hopper("pingpong", 128, 128), *_hopper("cooperative", 64, 128))
_GRADIENT = (*_hopper("pingpong", 128, 192), *_GATED_GRADIENT)
_FUSED = (*_hopper("cooperative", 128, 256), *_GRADIENT)
_ACTIVATION = Family(
    "epilogue::BiasActivation",
    (
        *_FUSED,
        *_hopper("cooperative", 128, 96, 160, swap=True),
        *_hopper("streaming", 64, 16, 64, swap=True),
        _portable_large(FORWARD, DGRAD),
        _portable_small(FORWARD),
    ),
    buffers=2,
    cost=1.2,
)

# The binding names a problem's family, and gives it only the majors that are built here.
FAMILIES = {
    "linear": Family("epilogue::LinearCombination", _PLAIN),
    "pair": Family("epilogue::LinearCombination", (*_FUSED, _portable_large(DGRAD)), products=2),
    "activation": _ACTIVATION,
    "activation_gradient": Family(
        "epilogue::ActivationGradient",
        (*_GRADIENT, _portable_large(FORWARD, DGRAD)),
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
        ),
        buffers=3,
        stacked=2,
        cost=1.2,
    ),
    "gated_gradient": Family(
        "epilogue::GatedGradient", (*_GATED_GRADIENT, _portable_large(DGRAD)), buffers=3, cost=4
    ),
}

# A user's Epilogue is named this plus a digest of its code, and has the activation's tilings.
CUSTOM_PREFIX = "custom_"


def custom_family(functor: str, buffers: int) -> Family:
    return replace(_ACTIVATION, functor=functor, buffers=buffers)


def kernel_name(family: str, tiling: Tiling, dtype: str, majors: Majors) -> str:
    parts = [tiling.kernel, family, dtype, "x".join(map(str, tiling.tile)), tiling.schedule]
    if tiling.swap:
        parts.append("swap")
    if isinstance(tiling, PortableTiling):
        parts += ["k" if k_major else "mn" for k_major in majors]
    return "_".join(parts)
