"""Host time per eager call on tiny tensors: python -m benchmarks.host_time"""

import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

import torchlass

from .model_sides import synchronise

CALLS, ROUNDS = 200, 25


def microseconds(
    *calls: Callable[[], object], count: int = CALLS, rounds: int = ROUNDS, waits: bool = False
) -> list[float]:
    """The median round of each call. Rounds are short enough that the launch queue never fills.

    Only the host's time counts, unless each round `waits` for the GPU to finish.
    """
    laps: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, times in zip(calls, laps, strict=True):
            synchronise()
            start = time.perf_counter()
            for _ in range(count):
                call()
            if waits:
                synchronise()
            times.append((time.perf_counter() - start) * 1e6 / count)
    return [statistics.median(times) for times in laps]


def first_call_extra(weight: torch.Tensor) -> float:
    """The median of what a token count's first call costs over its second."""
    tokens = weight.new_ones(1000, weight.size(1))
    extras = []
    for count in range(100, 1000):
        x = tokens[:count]
        torch.cuda.synchronize()
        marks = [time.perf_counter()]
        for _ in range(2):
            torchlass.linear(x, weight)
            marks.append(time.perf_counter())
        extras.append((2 * marks[1] - marks[0] - marks[2]) * 1e6)
    return statistics.median(extras)


def main() -> None:
    torchlass.set_flags(strict=True)
    tensors = [
        torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for shape in [(64, 256), (256, 256), (256,)]
    ]
    grad = torch.randn_like(tensors[0])

    def report(label: str, run: Callable[[Callable[..., torch.Tensor]], object]) -> None:
        theirs, ours = microseconds(lambda: run(F.linear), lambda: run(torchlass.linear))
        print(
            f"{label:22} F.linear {theirs:6.1f} us   torchlass {ours:6.1f} us   "
            f"{ours / theirs:.2f} of it"
        )

    with torch.no_grad():
        report("no grad", lambda linear: linear(*tensors))
    report(
        "forward and backward", lambda linear: torch.autograd.grad(linear(*tensors), tensors, grad)
    )
    print(f"a new shape costs {first_call_extra(tensors[1].detach()):.0f} us more")


if __name__ == "__main__":
    main()
