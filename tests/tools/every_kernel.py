"""Launches each kernel a few times, for a sanitizer to watch. sanitize.py starts it."""

import itertools
import sys
from dataclasses import replace

import torch

import torchlass
from torchlass import Config
from torchlass._candidates import kernel_key, refusal
from torchlass._menu import (
    ALL_MAJORS,
    DTYPES,
    FAMILIES,
    is_built_per_major,
    kernel_dtype,
    torch_dtype_name,
    torch_precision,
)
from torchlass._planner import describe_device
from torchlass._problem import Problem

FAMILY_MAJORS = {"linear": ALL_MAJORS, "pair": ALL_MAJORS[1:2], "gated_gradient": ALL_MAJORS[1:2]}


def launch(problem, config, with_inputs):
    family, (m, n, k) = FAMILIES[problem.family], problem[2:5]
    dtype = getattr(torch, torch_dtype_name(problem.dtype))
    torch.set_float32_matmul_precision(torch_precision(problem.dtype))

    def new(*shape, transposed=False):
        tensor = torch.empty(shape[::-1] if transposed else shape, device="cuda", dtype=dtype)
        return tensor.T if transposed else tensor

    a, b = new(m, k, transposed=not problem.a_k_major), new(n, k, transposed=not problem.b_k_major)
    ops, text = torch.ops.torchlass, str(config)
    if problem.family == "linear":
        ops.gemm(a, b, *([new(n), new(m, n)] if with_inputs else []), config=text)
        ops.gemm(a, b, float_output=True, config=text)
        if problem.majors == (False, False) and dtype != torch.float32:
            ops.gemm_with_sums(a.T, b.T, with_inputs, 1, False, False, text)
        return
    operands = [a, b, b, a][: 2 * family.products + family.stacked - 1]
    sources = [new(m, n)] * (family.sources or (with_inputs and family.stacked == 1))
    biases = [new(n)] * (not family.sources) * family.stacked
    ops.gemm_fused(
        problem.family,
        operands,
        biases,
        [],
        sources,
        "gelu",
        [],
        family.buffers,
        False,
        False,
        text,
    )


def exercise(name, tiling, dtype, many_tiles):
    """Edges in every direction, two tiles for a block, clusters, and both kinds of split."""
    config = Config(
        kernel=tiling.kernel, tile=tiling.tile, schedule=tiling.schedule, swap=tiling.swap
    )
    (tile_m, tile_n, depth), device = tiling.tile, describe_device(0)
    edges = tile_m + 8, tile_n + 8, 2 * depth + 8
    # The block's last message then reuses the stage that announced its tile.
    stages = tiling.stages(FAMILIES[name], dtype) if tiling.kernel == "hopper" else tiling.stages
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
    ]
    layouts = itertools.cycle(FAMILY_MAJORS.get(name, ALL_MAJORS[:1]))
    launched = 0
    for variant, size, with_inputs in cases:
        for majors in tiling.majors if is_built_per_major(tiling) else [next(layouts)]:
            problem = Problem(DTYPES.index(dtype), 1, *size, *majors, family=name)
            if refusal(variant, problem, device):
                problem = problem._replace(a_k_major=True, b_k_major=name in ("linear", "gated"))
            if refusal(variant, problem, device) is None:
                launch(problem, variant, with_inputs)
                launched += 1
    assert launched, f"{name} {dtype} {config} was never launched"


def main():
    tool, only, *numbers = sys.argv[1:]
    shard, shards = map(int, numbers)
    # racecheck follows every access to shared memory, so it gets few of the large cases.
    is_slow = tool == "racecheck"
    torchlass.set_flags(strict=True)
    kernels = [
        (name, tiling, dtype)
        for dtype in DTYPES
        for name, family in FAMILIES.items()
        for tiling in family.tilings
        if dtype in tiling.dtypes and kernel_dtype(tiling, dtype) == dtype
        if tiling.kernel == "portable" or describe_device(0).is_hopper
        if only in ("all", tiling.kernel)
    ]
    # Neighbours on the menu share a module, which the sanitizer then patches only once.
    share = kernels[len(kernels) * shard // shards : len(kernels) * (shard + 1) // shards]
    for index, kernel in enumerate(share):
        exercise(*kernel, many_tiles=not is_slow or index == 0)
        torch.cuda.synchronize()
        print(f"{tool}: {kernel[0]} {kernel[2]} {kernel_key(kernel[1])}", flush=True)
    if shard == 0 and not is_slow and only != "portable":
        # Large enough that blocks draw their tiles from a counter.
        x = torch.empty(4096, 4096, device="cuda", dtype=torch.bfloat16)
        torchlass.linear(x, x)
    torch.cuda.synchronize()
    print(f"ran {len(share)} of {len(kernels)} tilings")


if __name__ == "__main__":
    main()
