"""The method of docs/performance.md."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchlass._timing import Call, Stopwatch

GRAPH_MICROSECONDS = 2000


def time_calls(
    calls: Sequence[Call], sets: int, *, settle: int = 20, rounds: int = 60
) -> list[float]:
    """Microseconds per call, for contestants that each rotate over `sets` sets of inputs."""
    stopwatch = Stopwatch()
    for call in calls:
        call(0)
    trial = stopwatch.race([stopwatch.capture(call, range(sets)) for call in calls], 1, 1)
    counts = [sets * max(1, round(GRAPH_MICROSECONDS / lap)) for lap in trial]
    graphs = [
        stopwatch.capture(call, range(count)) for call, count in zip(calls, counts, strict=True)
    ]
    return [
        lap / count
        for lap, count in zip(stopwatch.race(graphs, settle, rounds), counts, strict=True)
    ]


def check_product(actual: Tensor, a: Tensor, b: Tensor) -> None:
    """Every element is within one rounding, plus fp32's accumulation error, of float64's."""
    # TF32 also rounds both operands.
    tf32 = a.dtype == torch.float32 and torch.get_float32_matmul_precision() != "highest"
    a, b = a.double(), b.double()
    exact = a @ b
    limits = torch.finfo(actual.dtype)
    allowed = limits.eps / 2 * exact.abs().clamp_(min=limits.smallest_normal)
    allowed += (32 * 2**-23 + tf32 * 2**-10) * (a.abs_() @ b.abs_())
    if not ((actual - exact).abs_() <= allowed).all():
        raise AssertionError("torchlass gave a wrong result, so it was not timed")
