"""Times configs against each other on one problem. `tune` and the cost model's sweep share it."""

import collections
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._spec.config import Choice, Config
from .._spec.dtypes import HALVES, torch_dtype_name
from .._spec.families import FAMILIES
from .._spec.family import resolve
from .._spec.float8_families import SCALE_BLOCK
from .._spec.problem import Problem
from .candidates import kernel_key
from .timing import ROTATION_BYTES, Call, Stopwatch

MAX_SETS = 48
LAP_MICROSECONDS = 200
FINALISTS = 12


def entrants(ranked: Sequence[Config], per_kernel: int, limit: int) -> list[Config]:
    """The best estimates, with a cap per kernel so that an underrated kernel still takes part."""
    taken: collections.Counter[object] = collections.Counter()
    chosen = []
    for config in ranked:
        taken[kernel_key(config)] += 1
        if taken[kernel_key(config)] <= per_kernel:
            chosen.append(config)
    return chosen[:limit]


def _fp8_dtype(problem: Problem) -> torch.dtype:
    name = resolve(FAMILIES[problem.family].outputs[0], problem.dtype)
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def stand_ins(problem: Problem) -> list[list[Tensor]]:
    """Sets of random tensors that lie like the problem's: its operands, then its sources."""
    # Its own generator leaves the user's random numbers alone.
    generator = torch.Generator("cuda")
    dtype = getattr(torch, torch_dtype_name(problem.dtype))

    def normal(rows: int, cols: int, is_shared: bool = False, dtype: torch.dtype = dtype) -> Tensor:
        shape = 1 if is_shared else problem.batch, rows, cols
        stored = torch.randn(shape, dtype=dtype, device="cuda", generator=generator)
        return stored.expand(problem.batch, -1, -1)

    def operand(extent: int, k_major: bool, aligned: bool, is_shared: bool) -> Tensor:
        depth = -(-problem.k // problem.segments)
        rows, cols = (extent, depth) if k_major else (depth, extent)
        pitch = cols + -cols % 8 if aligned else cols + (cols % 8 == 0)
        stored = normal(rows, pitch, is_shared)
        return stored[..., :cols] if k_major else stored[..., :cols].mT

    def one_set() -> list[Tensor]:
        p, family = problem, FAMILIES[problem.family]
        a = [operand(p.m, p.a_k_major, p.a_aligned, p.a_broadcast) for _ in range(p.segments)]
        # For each segment along K: the stacked weights, or those along N.
        b = [
            [operand(n, p.b_k_major, p.b_aligned, p.b_broadcast) for n in p.widths * family.stacked]
            for _ in a
        ]
        output_dtype = torch.float32 if p.float_output or "float32" in family.sources else dtype
        sources = [normal(p.m, p.n, dtype=output_dtype) for _ in range(p.sources)]
        further = [[*b[i], a[i]] for i in range(1, len(a))]
        tensors = [a[0], *b[0], *itertools.chain(*further), *sources]
        return tensors if p.family == "linear" else [tensor[0] for tensor in tensors]

    def one_set_in_fp8() -> list[Tensor]:
        scale_rows, steps = FAMILIES[problem.family].scale_rows, -(-problem.k // SCALE_BLOCK)
        tensors = []
        for rows, sharing in ((problem.m, 1), (problem.n, scale_rows)):
            values = normal(rows, problem.k + -problem.k % 16)[0].to(torch.float8_e4m3fn)
            count = -(-rows // (4 * sharing)) * 4 if sharing and scale_rows else rows
            scales = normal(steps, count, dtype=torch.float32)[0].t()
            tensors += [values[:, : problem.k], scales if scale_rows else scales[:, 0]]
        outputs = [_fp8_dtype(problem)] * problem.sources
        return tensors + [normal(problem.m, problem.n, dtype=dtype)[0] for dtype in outputs]

    new_set = one_set if FAMILIES[problem.family].scale_rows is None else one_set_in_fp8
    first = new_set()
    set_bytes = max(1, sum(tensor.untyped_storage().nbytes() for tensor in first))
    return [
        first,
        *(new_set() for _ in range(1, min(MAX_SETS, math.ceil(ROTATION_BYTES / set_bytes)))),
    ]


def _run(problem: Problem, tensors: list[Tensor], config: str) -> object:
    """Through the primitives, which autocast leaves alone."""
    count = len(tensors) - problem.sources
    operands, sources = tensors[:count], tensors[count:]
    if problem.family == "linear":
        source = sources[0] if sources else None
        return torch.ops.torchlass.gemm.default(
            *operands, None, source, 1, 1, problem.float_output, config
        )
    family = FAMILIES[problem.family]
    if family.scale_rows is not None:
        a, of_a, b, of_b = operands
        others: Any = [], sources[0] if sources else None, None, _fp8_dtype(problem), config
        return torch.ops.torchlass.scaled_gemm.default(
            problem.family, a, of_a, [b], [of_b], *others
        )
    stores = len(family.outputs)
    unused_stores = 2**stores - 2**problem.outputs
    results = stores + len(family.reductions)
    float_output = problem.float_output and family.has_float_output
    options = results, float_output, problem.out_aligned, config, unused_stores
    return torch.ops.torchlass.gemm_fused.default(
        problem.family, operands, [], [], sources, problem.activation, [], *options
    )


def run_contest(
    problem: Problem,
    configs: Sequence[Choice],
    stopwatch: Stopwatch[Any],
    rival: Callable[[Tensor, Tensor], object] | None = None,
    final_rounds: int = 8,
) -> list[float]:
    """Microseconds for each config on the current device, and then for `rival(a, b)` if given."""
    # An aligned output of a ragged width has padded rows, which a stand-in gets by being wider.
    if problem.out_aligned and problem.dtype in HALVES:
        problem = problem._replace(n=problem.n + -problem.n % 8)
    sets = stand_ins(problem)

    def call_with(config: Choice) -> Call:
        text = str(config)
        return lambda i: _run(problem, sets[i % len(sets)], text)

    (lap,) = stopwatch.race([stopwatch.lap(call_with(configs[0]), range(len(sets)))], 1, 1)
    numbers = range(len(sets) * math.ceil(LAP_MICROSECONDS / lap))
    laps = [stopwatch.lap(call_with(config), numbers) for config in configs]
    times = stopwatch.race(laps, 1, 2)

    # The leaders, and the first config, race again for longer. The rest are scaled to that race.
    finalists = sorted({0, *sorted(range(len(configs)), key=times.__getitem__)[:FINALISTS]})
    final_laps = [laps[i] for i in finalists]
    if rival:
        rival(*sets[0])
        final_laps.append(stopwatch.lap(lambda i: rival(*sets[i % len(sets)]), numbers))
    final_times = stopwatch.race(final_laps, 1 + final_rounds // 3, final_rounds)
    finals = dict(zip(finalists, final_times, strict=False))
    drift = statistics.median(final / times[i] for i, final in finals.items())
    times = [finals.get(i, drift * lap) for i, lap in enumerate(times)] + final_times[
        len(finalists) :
    ]
    return [lap / len(numbers) for lap in times]
