"""Times configs against each other on one problem. `tune` and the cost model's sweep share it."""

import collections
import math
import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ._candidates import kernel_key
from ._config import Config
from ._menu import FAMILIES, torch_dtype_name
from ._native import binding
from ._problem import Problem
from ._timing import ROTATION_BYTES, Call, Stopwatch

MAX_SETS = 48
GRAPH_MICROSECONDS = 200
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


def stand_ins(problem: Problem) -> list[list[Tensor]]:
    """Sets of random tensors that lie like the problem's: its operands, then its sources."""
    # Its own generator leaves the user's random numbers alone.
    generator = torch.Generator("cuda")
    dtype = getattr(torch, torch_dtype_name(problem.dtype))

    def normal(rows: int, cols: int) -> Tensor:
        return torch.randn(
            problem.batch, rows, cols, dtype=dtype, device="cuda", generator=generator
        )

    def operand(extent: int, k_major: bool, aligned: bool) -> Tensor:
        rows, cols = (extent, problem.k) if k_major else (problem.k, extent)
        pitch = cols + -cols % 8 if aligned else cols + (cols % 8 == 0)
        stored = normal(rows, pitch)
        return stored[..., :cols] if k_major else stored[..., :cols].mT

    def one_set() -> list[Tensor]:
        family = FAMILIES[problem.family]
        a = [
            operand(problem.m, problem.a_k_major, problem.a_aligned) for _ in range(family.products)
        ]
        b = [
            operand(problem.n, problem.b_k_major, problem.b_aligned)
            for _ in range(family.products * family.stacked)
        ]
        sources = [normal(problem.m, problem.n) for _ in range(family.sources)]
        return [a[0], *b, *a[1:], *sources]

    first = one_set()
    set_bytes = max(1, sum(tensor.nbytes for tensor in first))
    return [
        first,
        *(one_set() for _ in range(1, min(MAX_SETS, math.ceil(ROTATION_BYTES / set_bytes)))),
    ]


def _run(problem: Problem, tensors: list[Tensor], config: str) -> object:
    if problem.family == "linear":
        out_dtype = torch.float32 if problem.float_output else None
        return binding.matmul(tensors[0], tensors[1].mT, out_dtype, config)
    matrices = [tensor[0] for tensor in tensors]
    family = FAMILIES[problem.family]
    count = len(tensors) - family.sources
    # In training, which is where gradients have sources, every output is wanted.
    outputs = family.buffers if family.sources else 1
    return torch.ops.torchlass.gemm_fused(
        problem.family,
        matrices[:count],
        [],
        [],
        matrices[count:],
        "silu",
        [],
        outputs,
        problem.float_output,
        False,
        config,
    )


def run_contest(
    problem: Problem,
    configs: Sequence[Config],
    rival: Callable[[Tensor, Tensor], object] | None = None,
    final_rounds: int = 8,
) -> list[float]:
    """Microseconds for each config on the current device, and then for `rival(a, b)` if given."""
    sets = stand_ins(problem)

    def call_with(config: Config) -> Call:
        text = str(config)
        return lambda i: _run(problem, sets[i % len(sets)], text)

    stopwatch = Stopwatch()
    (lap,) = stopwatch.race([stopwatch.capture(call_with(configs[0]), range(len(sets)))], 1, 1)
    numbers = range(len(sets) * math.ceil(GRAPH_MICROSECONDS / lap))
    graphs = [stopwatch.capture(call_with(config), numbers) for config in configs]
    laps = stopwatch.race(graphs, 1, 2)

    # The leaders, and the first config, race again for longer. The rest are scaled to that race.
    finalists = sorted({0, *sorted(range(len(configs)), key=laps.__getitem__)[:FINALISTS]})
    final_graphs = [graphs[i] for i in finalists]
    if rival:
        rival(*sets[0])
        final_graphs.append(stopwatch.capture(lambda i: rival(*sets[i % len(sets)]), numbers))
    final_laps = stopwatch.race(final_graphs, 1 + final_rounds // 3, final_rounds)
    finals = dict(zip(finalists, final_laps, strict=False))
    drift = statistics.median(final / laps[i] for i, final in finals.items())
    laps = [finals.get(i, drift * lap) for i, lap in enumerate(laps)] + final_laps[len(finalists) :]
    return [lap / len(numbers) for lap in laps]
