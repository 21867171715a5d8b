"""The portable kernels beside Triton's on the same instructions: python -m benchmarks.portable"""

import functools
import statistics

import torch

import torchlass
from torchlass._plan import cost_model
from torchlass._plan.device import describe_device
from torchlass._plan.timing import time_calls
from torchlass._runtime.native import binding
from torchlass._spec.problem import Problem

from .checking import check_product
from .triton_gemm import TRITON_TILES, triton_linear
from .workloads import Workload

# Tokens, outputs and inputs.
SHAPES = [
    (4096, 4096, 4096),
    (8192, 14336, 4096),
    (16384, 3072, 768),
    (830, 11008, 2048),
    (830, 2048, 11008),
    (300, 4096, 4096),
    (1500, 1536, 1536),
    (64, 14336, 4096),
    (8, 14336, 4096),
]


def race(m: int, n: int, k: int) -> float:
    """Prints a row, and returns the speed-up of the planner's choice over Triton's best."""
    pairs = Workload("portable", "", "linear", "bf16", m, n, k).operand_sets()
    device = describe_device(torch.cuda.current_device())._replace(is_hopper=False)
    config = cost_model.choose(Problem(*binding.matmul_problem(*pairs[0])), device)
    sides = [functools.partial(torchlass.linear, config=config)]
    sides += [functools.partial(triton_linear, tile=tile) for tile in TRITON_TILES]

    sets = [(x, other.T) for x, other in pairs]
    for side in sides:
        check_product(side(*sets[0])[-256:], pairs[0][0][-256:], pairs[0][1])
    calls = [lambda i, side=side: side(*sets[i % len(sets)]) for side in sides]
    ours, *others = time_calls(calls, len(sets), settle=3, rounds=10)
    theirs, tile = min(zip(others, TRITON_TILES, strict=True))
    figures = f"{theirs:10.1f} {tile!s:12}{ours:12.1f}{theirs / ours:10.2f}"
    print(f"{f'{m} x {n} x {k}':22}{figures}  {config}")
    return theirs / ours


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    print(f"bfloat16 on {torch.cuda.get_device_name()}")
    print(f"{'':22}{'Triton us':>10} {'tile':12}{'torchlass us':>12}{'speed-up':>10}  config")
    ratios = [race(*shape) for shape in SHAPES]
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")


if __name__ == "__main__":
    main()
