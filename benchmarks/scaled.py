"""The fp8 suite, beside torch._scaled_mm, and the suites of packed weights, beside cuBLAS."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import torchlass
from torchlass._plan.timing import ROTATION_BYTES, time_calls
from torchlass._weights.blocks import SQUARES, STRIPS, Blocks

from .checking import check_product
from .experts import require_as_accurate
from .workloads import Workload


def fp8_operands(workload: Workload) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Laid out as torch wants them."""
    m, n, k = workload.m, workload.n, workload.k
    a, b = (torch.randn(rows, k, device="cuda").to(torch.float8_e4m3fn) for rows in (m, n))

    def scales(*shape: int) -> Tensor:
        return torch.rand(shape, device="cuda") + 0.5

    if workload.op != "fp8_block":
        return a, b.T, scales(m, 1), scales(1, n) * k**-0.5
    return a, b.T, scales(k // 128, m).T, scales(n // 128, k // 128).T * k**-0.5


def _rotating(sides: list[Callable[..., Any]], sets: list[Any]) -> list[float]:
    calls = [partial(lambda side, i: side(*sets[i % len(sets)]), side) for side in sides]
    return time_calls(calls, len(sets))


def time_fp8(workload: Workload) -> tuple[dict[str, float], float]:
    count = math.ceil(ROTATION_BYTES / ((workload.m + workload.n) * workload.k))
    sets = [fp8_operands(workload) for _ in range(count)]
    options: Any = {"out_dtype": torch.bfloat16, "use_fast_accum": workload.op.endswith("fast")}
    sides = [partial(function, **options) for function in (torch._scaled_mm, torchlass.scaled_mm)]
    a, b, of_a, of_b = sets[0]
    if workload.op == "fp8_block":
        left, right = Blocks(a, of_a, STRIPS), Blocks(b.T, of_b.T, SQUARES)
        exact = left.decoded(torch.float64) @ right.decoded(torch.float64).T
    else:
        exact = a.double() @ b.double() * of_a * of_b
    require_as_accurate([sides[1](*sets[0])], [sides[0](*sets[0])], [exact])
    peer, ours = _rotating([*sides], sets)
    return {"scaled_mm": peer}, ours


def packed_layers(workload: Workload) -> list[nn.Module]:
    """Enough of them to overflow L2 as they are packed."""
    n, k = workload.n, workload.k
    layers = []
    for _ in range(math.ceil(ROTATION_BYTES / (n * k * int(workload.op[-1]) / 8))):
        layer = nn.Linear(k, n, bias=False, device="meta")
        layer.weight = nn.Parameter(workload.normal(n, k, scale=k**-0.5))
        layers.append(layer)
    return list(torchlass.quantize(nn.ModuleList(layers), workload.op))


@torch.no_grad()
def time_packed(workload: Workload) -> tuple[dict[str, float], float]:
    sets = [
        (workload.normal(workload.m, workload.k), layer, layer.weight.clone())
        for layer in packed_layers(workload)
    ]
    x, layer, weight = sets[0]
    check_product(layer(x), x, weight.T)
    peer, ours = _rotating([lambda x, _, weight: x @ weight.T, lambda x, layer, _: layer(x)], sets)
    return {"cuBLAS": peer}, ours
