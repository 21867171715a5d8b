"""Launches each kernel a few times, for a sanitizer to watch. sanitize.py starts it."""

import itertools
import sys
from dataclasses import replace

import torch

import torchlass
from torchlass._plan.candidates import kernel_key, refusal
from torchlass._plan.device import describe_device
from torchlass._spec.dtypes import DTYPES
from torchlass._spec.families import FAMILIES
from torchlass._spec.problem import Problem
from torchlass._spec.staging import staging
from torchlass._spec.tilings import is_built_per_major

from ..support.checking import base_config
from .launching import decoding_launches, kernels, launches, pass_launches


def exercise(name, tiling, dtype, many_tiles):
    """Edges in every direction, two tiles for a block, clusters, and both kinds of split."""
    config = base_config(tiling)
    (tile_m, tile_n, depth), device = tiling.tile, describe_device(0)
    edges = tile_m + 8, tile_n + 8, 2 * depth + 8
    # The block's last message then reuses the stage that announced its tile.
    stages = staging(FAMILIES[name], tiling, dtype, 1, 0).stages
    two_laps = 2 * max(stages, 1) * depth
    cases = [
        (config, (8, 8, two_laps), False),
        (config, edges, True),
        (config, (tile_m + 3, tile_n + 5, depth + 1), True),
        *[(config, ((2 * device.sms + 1) * tile_m, 8, k), False) for k in (8, depth + 8)]
        * many_tiles,
        (replace(config, cluster=(2, 1)), (2 * tile_m + 8, tile_n, two_laps), False),
        (replace(config, split_k=2, reduction="cluster"), edges, True),
        (replace(config, split_k=2), edges, True),
        (replace(config, split_k=3, reduction="stream"), edges, True),
    ]
    layouts = itertools.cycle(x for x in FAMILIES[name].majors if x in tiling.majors)
    launched = 0
    for variant, size, with_inputs in cases:
        for majors in tiling.majors if is_built_per_major(tiling) else [next(layouts)]:
            problem = Problem(DTYPES.index(dtype), 1, *size, *majors, family=name)
            problem = problem._replace(out_aligned=problem.n % 8 == 0)
            if refusal(variant, problem, device):
                problem = problem._replace(a_k_major=True, b_k_major=FAMILIES[name].majors[0][1])
            if refusal(variant, problem, device) is None:
                for launch in launches(problem, variant, with_inputs):
                    launch()
                launched += 1
    assert launched, f"{name} {dtype} {config} was never launched"


def main():
    tool, only, *numbers = sys.argv[1:]
    shard, shards = map(int, numbers)
    # racecheck follows every access to shared memory, so it gets few of the large cases.
    is_slow = tool == "racecheck"
    torchlass.set_flags(strict=True)
    chosen = [kernel for kernel in kernels() if only in ("all", kernel[1].kernel)]
    if is_slow:
        # It orders a read before a release only for the lane that arrives, even across a
        # __syncwarp. In these kernels every lane reads its own scales, and uses them first.
        chosen = [kernel for kernel in chosen if not FAMILIES[kernel[0]].scale_rows]
    # Neighbours on the menu share a module, which the sanitizer then patches only once.
    share = chosen[len(chosen) * shard // shards : len(chosen) * (shard + 1) // shards]
    for index, kernel in enumerate(share):
        exercise(*kernel, many_tiles=not is_slow or index == 0)
        torch.cuda.synchronize()
        print(f"{tool}: {kernel[0]} {kernel[2]} {kernel_key(kernel[1])}", flush=True)
    if shard == 0 and not is_slow and only != "portable":
        # Large enough that blocks draw their tiles from a counter.
        x = torch.empty(4096, 4096, device="cuda", dtype=torch.bfloat16)
        torchlass.linear(x, x)
        for launch in pass_launches().values():
            launch()
    if shard == 0 and is_slow and only != "portable":
        for launch in decoding_launches().values():
            launch()
    torch.cuda.synchronize()
    print(f"ran {len(share)} of {len(chosen)} tilings")


if __name__ == "__main__":
    main()
