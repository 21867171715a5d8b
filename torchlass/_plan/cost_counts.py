"""How much of each kind of work a config does on a problem. Nothing here is fitted."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._spec.config import Config
from .._spec.copies import Copy, copies
from .._spec.dtypes import HALVES
from .._spec.families import FAMILIES
from .._spec.problem import Device, Problem
from .candidates import cluster_size, stream_parts, tiling_of, workspace_slices

# An aligning pass's launch, as the number of elements that take as long to copy.
ALIGN_LAUNCH_ELEMENTS = 1e6
LINE_BYTES = 128
# scheduler::StreamK's.
HAND_OVER_STEPS = 7


def geometry(config: Config, problem: Problem, device: Device) -> dict[str, float]:
    copy_a, copy_b = copies(config, problem)
    blocks_per_sm = tiling_of(config).blocks_per_sm
    by_size = device.resident_clusters[blocks_per_sm - 1]
    (tile_m, tile_n, depth), (cluster_m, cluster_n) = config.tile, config.cluster
    return {
        "unit_m": tile_m * cluster_m,
        "unit_n": tile_n * cluster_n,
        "share_of_a": tile_m * cluster_m / (tile_m * cluster_m + tile_n * cluster_n),
        "step_k": depth * config.split_k // stream_parts(config),
        "parts_of_k": config.split_k // stream_parts(config),
        "slices": workspace_slices(config),
        "stream_parts": stream_parts(config),
        # Two blocks on one SM take turns, so they count as two waves.
        "per_wave": by_size[cluster_size(config) - 1] / blocks_per_sm,
        "blocks_per_sm": blocks_per_sm,
        "waits_for_sources": config.schedule != "pingpong",
        "repacks_a": copy_a >= Copy.FLOAT_ROWS,
        "repacks_b": copy_b >= Copy.FLOAT_ROWS,
    }


def _last_wave(tiles: Any, steps: Any, clusters: Any, most_parts: Any) -> tuple[Any, Any]:
    """The steps of its longest piece, and the pieces of a tile, as scheduler::StreamK cuts it."""
    mains = np.clip(clusters // tiles, 1, most_parts)
    spare = clusters - mains * tiles
    has_helpers = (mains < most_parts) & (spare >= 1)
    turns = mains * np.ceil(tiles / np.maximum(spare, 1))
    tail = np.maximum(steps - turns * HAND_OVER_STEPS, 0) // (turns + 1) * has_helpers
    return np.ceil((steps - tail) / mains), mains + (tail > 0)


def count_work(c: Mapping[str, Any], problem: Problem) -> dict[str, Any]:
    """For columns of `geometry`. Each count has a term of the same name."""
    family = FAMILIES[problem.family]
    size = family.operand_bytes(problem.dtype)
    batch, m, n, k = problem.batch, problem.m, problem.n * family.stacked, problem.k
    along_m = np.ceil(m / c["unit_m"])
    along_n = sum(np.ceil(width * family.stacked / c["unit_n"]) for width in problem.widths)
    units, steps = along_m * along_n * c["slices"] * batch, np.ceil(k / c["step_k"])
    waves = np.ceil(units / c["per_wave"])
    in_last_wave = np.maximum(units - (waves - 1) * c["per_wave"], 1)
    last_steps, pieces = _last_wave(in_last_wave, steps, c["per_wave"], c["stream_parts"])

    a, b, outputs = float(batch * m * k), float(batch * n * k), float(batch * m * problem.n)
    tensors = max(problem.outputs, 1) + problem.sources
    widening = 1 + (problem.dtype in HALVES and problem.float_output)
    unaligned = straddling = narrow = copied = 0.0
    for extent, k_major, is_aligned, share, readers in (
        (m, problem.a_k_major, problem.a_aligned, c["share_of_a"], along_n),
        (n, problem.b_k_major, problem.b_aligned, 1 - c["share_of_a"], along_m),
    ):
        row_bytes = size * max(k if k_major else extent, 1)
        if not is_aligned:
            unaligned += share
            copied += float(batch * extent * k) + ALIGN_LAUNCH_ELEMENTS
        elif row_bytes > LINE_BYTES and row_bytes % LINE_BYTES:
            straddling += share
        # Each row of a narrow operand is a request, and all of a step's go to a few lines of L2.
        if not k_major and row_bytes < LINE_BYTES:
            narrow += readers * (LINE_BYTES / max(row_bytes, 16) - 1) * k / c["parts_of_k"]
    own_steps = (waves - 1) * steps + last_steps
    rounds = np.ceil(waves / c["blocks_per_sm"])
    # A cluster that splits K ends with its tile, so each further round waits for new blocks.
    restarts = (rounds - 1) * (c["parts_of_k"] > c["slices"])
    return {
        "step": own_steps,
        "unaligned": own_steps * unaligned,
        "latency": rounds * steps,
        "epilogue": waves * (1 + problem.sources * c["waits_for_sources"]),
        "hand_over": (pieces > 1) + (pieces - 1) + 2 * restarts,
        "power": units * steps,
        "l2": units * steps,
        "straddling": units * steps * straddling,
        "narrow": narrow,
        "read": a + b,
        # An operand that several clusters want at once streams more slowly.
        "reread": a + b - a / along_n - b / along_m,
        "write": outputs * tensors * widening,
        "workspace": outputs,
        "align": copied + a * c["repacks_a"] + b * c["repacks_b"],
    }
