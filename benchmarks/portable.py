"""The portable kernels beside Triton's on the same instructions: python -m benchmarks.portable

With --packed, the ways to multiply by a packed weight that a GPU other than Hopper has.
"""

import argparse
import functools
import itertools
import statistics
from typing import Any

import torch

import torchlass
from torchlass._plan import cost_model
from torchlass._plan.device import describe_device
from torchlass._plan.timing import time_calls
from torchlass._runtime.native import binding
from torchlass._spec.problem import Problem
from torchlass._weights.packed_format import packed_gemm

from . import packed_sweep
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
PACKED_LAYERS, PACKED_TOKENS = [(4096, 4096), (14336, 4096), (4096, 14336)], [16, 64, 256, 1024]
# Of the packed configs, in the order of their estimates.
PACKED_CONFIGS = 5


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


def race_packed(m: int, n: int, k: int, bits: int) -> None:
    """Prints a row of microseconds. Every side but the last uses only portable kernels."""
    device = describe_device(torch.cuda.current_device())._replace(is_hopper=False)
    x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
    packed, plain = packed_sweep.weight_sets(n, k, bits), packed_sweep.weight_sets(n, k, 16)
    problem = Problem(*binding.matmul_problem(x, plain[0][0].T))
    linear = functools.partial(torchlass.linear, x, config=cost_model.choose(problem, device))
    configs = cost_model.ranked(problem._replace(family="packed"), device)[:PACKED_CONFIGS]

    sides: dict[str, Any] = {
        text: (functools.partial(packed_gemm, "packed", x, config=text), packed)
        for text in map(str, configs)
    }
    decoded = packed[0][0].weight.decoded(x.dtype)
    for side, _ in sides.values():
        check_product(side(packed[0])[0][-16:], x[-16:], decoded.T)
    sides["written out"] = lambda layers: linear(layers[0].weight.decoded(x.dtype)), packed
    sides["16 bits"] = lambda weights: linear(weights[0]), plain
    sides["own plan"] = functools.partial(packed_gemm, "packed", x, config=""), packed
    *ours, written_out, wide, own = packed_sweep.race(sides).values()
    figures = "".join(f"{time:12.1f}" for time in (ours[0], written_out, wide, own))
    each = (
        f"{c.tile[0]}x{c.tile[1]}/{c.split_k} {t:.1f}" for c, t in zip(configs, ours, strict=True)
    )
    print(f"{f'int{bits} {m} x {n} x {k}':26}{figures}  {', '.join(each)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--packed", action="store_true", help="time packed weights instead")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    print(f"bfloat16 on {torch.cuda.get_device_name()}")
    if options.packed:
        columns = "".join(
            f"{name:>12}" for name in ("packed", "written out", "16 bits", "own plan")
        )
        print(f"{'us':26}{columns}  tile/parts of K, from the chosen one on")
        for bits, (n, k), m in itertools.product([4, 8], PACKED_LAYERS, PACKED_TOKENS):
            race_packed(m, n, k, bits)
        return
    print(f"{'':22}{'Triton us':>10} {'tile':12}{'torchlass us':>12}{'speed-up':>10}  config")
    ratios = [race(*shape) for shape in SHAPES]
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")


if __name__ == "__main__":
    main()
