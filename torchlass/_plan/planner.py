"""Answers the binding when it meets a problem that is not in its plan cache."""

from typing import Any, NamedTuple

from .._build import custom, finishers
from .._runtime.flags import INVARIANT
from .._runtime.native import binding
from .._runtime.record import note_kernel
from .._runtime.routing import announce_torch_gemm
from .._spec.config import ANY_KERNEL, TORCH, Choice, Config, parse_config
from .._spec.copies import Copy, copies
from .._spec.families import CUSTOM_PREFIX, FAMILIES
from .._spec.portable import with_longest_ring
from .._spec.problem import Device, Problem
from .._spec.retired import successor
from .._spec.staging import Staging
from .._spec.tilings import kernel_name
from . import cost_model, to_torch
from .candidates import (
    cluster_splits,
    find_tiling,
    is_left_out,
    refusal,
    staging_of,
    stream_parts,
    tiling_of,
    workspace_slices,
)
from .device import describe_device
from .invariance import is_invariant
from .tuning import tuned_config, winner_of

# A band's least width, which keeps a wave about square, and the bytes of it that L2 will hold.
BAND = 2048, 12 * 2**20
BAND_BESIDE_SOURCES = 1280, 4 * 2**20
# A prefetch holds up the block's TMA like a load, so only the first few stages pay.
PREFETCH_BYTES = 64 * 2**10
# Drawing tiles from a counter adds about a microsecond. This many K tiles per SM hide it.
DYNAMIC_STEPS = 100


class Caching(NamedTuple):
    prefetch_steps: int = 0
    evict_first: bool = False


class Plan(NamedTuple):
    """A config with the choices that follow from the problem. See gemm::Schedule."""

    config: str
    kernel: str
    copies: tuple[Copy, Copy]
    cluster: tuple[int, int]
    cluster_splits: int
    slices: int
    stream_parts: int
    band: int
    column_bands: bool
    a: Caching
    b: Caching
    admit_next_steps: int
    staging: Staging
    dynamic_tiles: bool


def _band(across: int, side: int, row_bytes: int, has_sources: bool) -> int:
    """Cuts one side of the output into equal bands, whose operand rows stay in L2."""
    least, room = BAND_BESIDE_SOURCES if has_sources else BAND
    width = max(least, room // max(row_bytes, 1))
    return -(-across // max(1, round(across * side / width)))


def lower(config: Config, problem: Problem, device: Device) -> Plan:
    family, tiling, splits = FAMILIES[problem.family], tiling_of(config), cluster_splits(config)
    n, k = problem.n * family.stacked, problem.k
    (tile_m, tile_n, depth), (cluster_m, cluster_n) = config.tile, config.cluster
    size = family.operand_bytes(problem.dtype)
    sides = tile_m * cluster_m, tile_n * cluster_n
    clusters = -(-problem.m // sides[0]), -(-n // sides[1])
    steps = k // (depth * splits * workspace_slices(config))
    waves = problem.batch * clusters[0] * clusters[1] * cluster_m * cluster_n / device.sms
    # Neighbours' plain loads of one tile merge on their way to L2, and multicast ones do not.
    if cluster_m != cluster_n and waves <= 2:
        column_bands = cluster_m > cluster_n
    else:
        column_bands = clusters[1] * sides[1] < clusters[0] * sides[0]
    band = _band(clusters[column_bands], sides[column_bands], size * k, family.usually_has_sources)

    # An operand that only one cluster reads comes from DRAM, and is not needed again.
    streamed = Caching(min(PREFETCH_BYTES // (size * depth * (tile_m + tile_n)), steps // 4), True)
    return Plan(
        config=str(config),
        kernel=kernel_name(problem.family, tiling, problem.dtype, problem.majors),
        copies=copies(config, problem),
        cluster=config.cluster,
        cluster_splits=splits,
        slices=workspace_slices(config),
        stream_parts=stream_parts(config),
        band=band,
        column_bands=column_bands,
        a=streamed if clusters[1] == 1 and problem.m > n else Caching(),
        b=streamed if clusters[0] == 1 and n >= problem.m else Caching(),
        # Admitted late, the next kernel's prefetch is still in L2 when it is needed. But its blocks
        # may then land unevenly, which costs a long kernel more than the prefetch gains.
        admit_next_steps=8 if config.schedule == "streaming" and steps <= 48 else 0,
        staging=with_longest_ring(
            staging_of(config, problem),
            find_tiling(config, problem.family),
            waves * config.split_k,
            device,
        ),
        dynamic_tiles=(
            config.kernel == "hopper"
            and family.ragged != "rows"
            and not family.gathers
            and splits == 1
            and waves > 2
            and waves * steps > DYNAMIC_STEPS
        ),
    )


def _choose(index: int, problem: Problem, device: Device, requested: str, required: bool) -> Choice:
    if requested == TORCH:
        if rule := to_torch.refusal(problem, device):
            raise ValueError(f"torchlass: this GEMM cannot go to torch, since {rule}")
        return TORCH
    if requested == ANY_KERNEL:
        # The same problem has just been planned, and so timed if it is to be.
        winner = winner_of(problem, device)
        return winner if isinstance(winner, Config) else cost_model.choose(problem, device, False)
    may_go_to_torch = not requested
    invariant, requested = requested.startswith(INVARIANT), requested.removeprefix(INVARIANT)
    if requested:
        config = parse_config(requested)
        # The nearest tile may not allow the same cluster, which is no fault of the program's.
        if not find_tiling(config, problem.family) and (nearest := successor(config)):
            config, required = nearest, False
        rule = refusal(config, problem, device)
        if rule is None and invariant and not is_invariant(config, problem, device):
            rule = "batch_invariant=True rules out the order in which it sums k"
        if rule is None:
            return config
        if required and not is_left_out(config, problem):
            raise ValueError(
                f"torchlass: the config '{requested}' cannot run m={problem.m}, n={problem.n}, "
                f"k={problem.k}: {rule}. torchlass.configs(input, other) lists those that can."
            )
    tuned = tuned_config(index, problem, device)
    if isinstance(tuned, Config) and (not invariant or is_invariant(tuned, problem, device)):
        return tuned
    if may_go_to_torch and (tuned == TORCH or to_torch.is_quicker(problem, device)):
        return TORCH
    return cost_model.choose(problem, device, invariant)


def plan(index: int, fields: tuple[Any, ...], requested: str, required: bool) -> Plan | str:
    """A kernel's plan, or the reason for going to torch."""
    problem, device = Problem(*fields), describe_device(index)
    choice = _choose(index, problem, device, requested, required)
    if problem.family.startswith(CUSTOM_PREFIX):
        target = choice.kernel if isinstance(choice, Config) else finishers.TARGET
        custom.load(problem.family, target, problem.dtype)
    if isinstance(choice, Config):
        return lower(choice, problem, device)
    return to_torch.reason(problem, device)


if binding is not None:
    binding.set_planner(plan, note_kernel, announce_torch_gemm)
