"""Which configs exist, and which of them can run a problem."""

import functools
from collections.abc import Iterator

from .._spec.config import Config
from .._spec.copies import Copy, copies, repacked_bytes
from .._spec.dtypes import FLOAT32, FLOATS, HALVES
from .._spec.families import FAMILIES
from .._spec.family import Family
from .._spec.packed_families import can_slice
from .._spec.problem import Device, Problem
from .._spec.staging import Staging, staging
from .._spec.tilings import FMA_SCHEDULES, HopperTiling, Tiling

MAX_CLUSTER_SIZE, MAX_STREAM_PARTS = 8, 255
MAX_WORKSPACE_BYTES = 64 * 10**6
# Stream-K's workspace has two tiles for each SM, of which no Hopper card has more than 132.
STREAM_TILES = 2 * 132
# What float32 may take in scratch, as a multiple of its operands.
MAX_FLOAT_SCRATCH = 1.5
# Below this, a plain sum rounds so seldom that the tensor cores' truncation would stand out.
MIN_DEPTH_IN_PIECES = 96
# The run-time choices worth considering: cluster, split_k and reduction.
VARIANTS = (
    *((cluster, 1, "workspace") for cluster in [(1, 1), (2, 1), (1, 2), (4, 1), (1, 4), (2, 2)]),
    *(((1, 1), parts, "cluster") for parts in (2, 3, 4, 5, 6, 8)),
    *((cluster, parts, "cluster") for cluster in [(2, 1), (1, 2)] for parts in (2, 4)),
    *(((1, 1), parts, "workspace") for parts in (2, 3, 4, 5, 7, 11, 16, 32, 64)),
    *((cluster, parts, "stream") for cluster in [(1, 1), (2, 1), (1, 2)] for parts in (2, 3, 5)),
)


def kernel_key(item: Config | Tiling) -> tuple[object, ...]:
    """What tells one compiled kernel of a family from another."""
    return item.kernel, item.tile, item.schedule, item.swap


_TILINGS = {kernel_key(t): t for family in FAMILIES.values() for t in family.tilings}


@functools.cache
def _tilings_of(family: str) -> dict[tuple[object, ...], Tiling]:
    return {kernel_key(tiling): tiling for tiling in FAMILIES[family].tilings}


def find_tiling(config: Config, family: str) -> Tiling | None:
    """The family's own tiling, since a portable one may be built for fewer majors."""
    return _tilings_of(family).get(kernel_key(config))


def tiling_of(config: Config) -> Tiling:
    """Any family's. Those that share its key agree in their schedule and shape."""
    return _TILINGS[kernel_key(config)]


def is_on_menu(config: Config) -> bool:
    return kernel_key(config) in _TILINGS


def cluster_splits(config: Config) -> int:
    return config.split_k if config.reduction == "cluster" else 1


def workspace_slices(config: Config) -> int:
    return config.split_k if config.reduction == "workspace" else 1


def stream_parts(config: Config) -> int:
    return config.split_k if config.reduction == "stream" else 1


def cluster_size(config: Config) -> int:
    return config.cluster[0] * config.cluster[1] * cluster_splits(config)


def _goes_direct(config: Config, problem: Problem) -> bool:
    """The float32 outputs of 16-bit operands are not staged."""
    has_float_output = problem.float_output and FAMILIES[problem.family].has_float_output
    return problem.dtype in HALVES and (has_float_output or workspace_slices(config) > 1)


def _needs_iterators(config: Config, problem: Problem) -> bool:
    """Whether it stages a tensor that TMA cannot address. A workspace's rows are padded."""
    is_sliced = workspace_slices(config) > 1
    return not (problem.out_aligned or is_sliced or _goes_direct(config, problem))


def staging_of(config: Config, problem: Problem) -> Staging:
    family, tiling = FAMILIES[problem.family], _tilings_of(problem.family)[kernel_key(config)]
    launch = problem.outputs, problem.sources
    if _goes_direct(config, problem):
        launch = 0, 0
    elif workspace_slices(config) > 1:
        launch = 1, 0
    return staging(family, tiling, problem.dtype, *launch)


def _variants(family: Family, tiling: Tiling) -> Iterator[Config]:
    for cluster, split_k, reduction in VARIANTS:
        can_split = (
            family.streams_k(tiling) if reduction == "stream" else tiling.schedule != "pingpong"
        )
        if split_k > 1 and not can_split:
            continue
        # float32 loads too little per product for wider multicast to pay.
        if cluster[0] * cluster[1] > 2 and tiling.dtypes[0] not in HALVES:
            continue
        # Nor does a tile of few rows beside a packed weight.
        if family.is_packed and cluster[0] * cluster[1] > 1 + (tiling.tile[0] >= 128):
            continue
        # Only the plain GEMM has been timed with both operands shared.
        if min(cluster) > 1 and family is not FAMILIES["linear"]:
            continue
        # A plan for segments along M counts on their being padded to two tiles at most.
        if family.segments_m > 1 and cluster[0] > 2:
            continue
        yield Config(
            kernel=tiling.kernel,
            tile=tiling.tile,
            schedule=tiling.schedule,
            swap=tiling.swap,
            cluster=cluster,
            split_k=split_k,
            reduction=reduction,
        )


@functools.cache
def all_configs(name: str = "linear") -> tuple[Config, ...]:
    family = FAMILIES[name]
    return tuple(config for tiling in family.tilings for config in _variants(family, tiling))


def _hopper_refusal(config: Config, tiling: HopperTiling, problem: Problem) -> str | None:
    if problem.k == 0:
        return "the Hopper kernel needs k > 0"
    if problem.dtype == FLOAT32 and problem.k >= 2**29:
        return "float32 in pieces needs k < 2**29"
    if tiling.is_lean and _needs_iterators(config, problem):
        return "that tile needs the output's rows, and the addend's, to start on eight elements"
    family, sharers = FAMILIES[problem.family], config.cluster[::-1]
    if family.gathers and sharers[0] > 1:
        return "blocks cannot share a gathered operand"
    if family.is_packed and sharers[1] > 1:
        return "blocks cannot share a packed weight"
    extents = config.tile[0], config.tile[1] // family.stacked
    for extent, k_major, copy, blocks in zip(
        extents, problem.majors, copies(config, problem), sharers, strict=True
    ):
        k_major |= copy >= Copy.FLOAT_ROWS
        if not k_major and extent % 16:
            return f"a tile side of {extent} needs an operand that is contiguous along k"
        rows = extent if k_major else tiling.depth
        if rows % (8 * blocks):
            return f"{blocks} blocks cannot share {rows} rows in multiples of 8"
    splits = cluster_splits(config)
    if splits > 1:
        if tiling.schedule == "pingpong":
            return "ping-pong cannot split k in a cluster"
        warps = 4 * tiling.consumers
        warp_bytes = 4 * tiling.rows * tiling.cols // warps
        ring_bytes = staging_of(config, problem).stages * tiling.stage_bytes(problem.dtype)
        if -(-warps // splits) * (splits - 1) * warp_bytes > ring_bytes:
            return f"the sums of {splits} parts do not fit in this tile's shared memory"
    return None


def _workspace_bytes(config: Config, problem: Problem) -> int:
    if stream_parts(config) > 1:
        return STREAM_TILES * 4 * config.tile[0] * config.tile[1]
    slices = workspace_slices(config)
    return (slices > 1) * 4 * slices * problem.batch * problem.m * (problem.n + -problem.n % 4)


def refusal(config: Config, problem: Problem, device: Device) -> str | None:
    """The rule that keeps `config` from running `problem`, if there is one."""
    tiling = find_tiling(config, problem.family)
    if tiling is None:
        return f"no kernel with that tile and schedule is built with the {problem.family} epilogue"
    if problem.dtype not in tiling.dtypes:
        return f"that tile is not built for {problem.dtype}"
    if problem.majors not in tiling.majors:
        return "this tile is not built for these operand layouts"
    if problem.segments > FAMILIES[problem.family].most_segments_k(tiling, problem.dtype):
        return f"that kernel cannot add {problem.segments} products"
    if config.reduction not in ("cluster", "workspace", "stream"):
        return "reduction must be 'cluster', 'workspace' or 'stream'"
    if stream_parts(config) > 1 and not FAMILIES[problem.family].streams_k(tiling):
        return "that kernel has no stream-K"
    if stream_parts(config) > MAX_STREAM_PARTS:
        return f"stream-K cuts a tile into at most {MAX_STREAM_PARTS} parts"
    size = cluster_size(config)
    if config.split_k < 1 or not 1 <= size <= MAX_CLUSTER_SIZE:
        return f"split_k must be positive, and a cluster has 1 to {MAX_CLUSTER_SIZE} blocks"

    if isinstance(tiling, HopperTiling):
        if not device.is_hopper:
            return f"{device.name} lacks compute capability 9.0, or this build lacks its kernels"
        if device.resident_clusters[tiling.blocks_per_sm - 1][size - 1] == 0:
            return f"{device.name} has no room for a cluster of {size}"
        if rule := _hopper_refusal(config, tiling, problem):
            return rule
    elif size > 1:
        return "the portable kernel has no clusters"

    if config.split_k > 1 and FAMILIES[problem.family].ragged:
        return "a grouped GEMM cannot split k"
    if cluster_splits(config) > 1 and FAMILIES[problem.family].leading:
        return "a GEMM whose length the device decides cannot split k in a cluster"
    if config.split_k > max(1, -(-problem.k // config.tile[2])):
        return f"each of {config.split_k} parts needs at least one tile of depth {config.tile[2]}"
    if workspace_slices(config) > 1 and not can_slice(FAMILIES[problem.family], tiling):
        return "a fused epilogue cannot split k through a workspace"
    if workspace_slices(config) > 1 and problem.second_n:
        return "layers that share a launch cannot split k through a workspace"
    if (workspace := _workspace_bytes(config, problem)) > MAX_WORKSPACE_BYTES:
        return f"its workspace of {workspace} bytes is over the limit of {MAX_WORKSPACE_BYTES}"
    return None


def is_left_out(config: Config, problem: Problem) -> bool:
    """Whether its tile lacks this dtype, layout or kind of output, to keep the build short."""
    tiling = find_tiling(config, problem.family)
    if not isinstance(tiling, HopperTiling):
        return False
    if problem.dtype not in tiling.dtypes:
        return {problem.dtype, *tiling.dtypes} <= {*HALVES}
    is_too_lean = tiling.is_lean and _needs_iterators(config, problem)
    return is_too_lean or problem.majors not in tiling.majors


def keeps_float_promises(config: Config, problem: Problem) -> bool:
    """Whether it has float32's documented accuracy and scratch. Other configs must be forced."""
    if problem.dtype not in FLOATS:
        return True
    in_pieces = problem.dtype == FLOAT32 and config.schedule not in FMA_SCHEDULES
    if in_pieces and problem.k < MIN_DEPTH_IN_PIECES:
        return False
    rows = problem.m, problem.n * FAMILIES[problem.family].stacked
    repacked = sum(
        count * repacked_bytes(copy, problem.k)
        for count, copy in zip(rows, copies(config, problem), strict=True)
    )
    scratch = problem.batch * repacked + _workspace_bytes(config, problem)
    return scratch <= MAX_FLOAT_SCRATCH * 4 * problem.batch * sum(rows) * problem.k
