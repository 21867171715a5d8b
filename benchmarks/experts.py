"""The grouped and moe suites, beside torch._grouped_mm and transformers' compiled layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import torchlass
from torchlass._plan.timing import ROTATION_BYTES, time_calls

from .workloads import Workload


def choices(workload: Workload, experts: int, top_k: int) -> Tensor:
    """By a popularity that is uniform in 0.25 to 1.25. Skewed, one expert gets half the tokens."""
    popularity = (torch.rand(experts, device="cuda") + 0.25).repeat(workload.m, 1)
    if workload.suite == "skewed":
        popularity[:, experts // 2] = 1e9 * (torch.rand(workload.m, device="cuda") < 0.5)
    return torch.multinomial(popularity, top_k)


def require_as_accurate(ours: list[Tensor], peers: list[Tensor], exact: list[Tensor]) -> None:
    for found, peer, truth in zip(ours, peers, exact, strict=True):
        if not (found - truth).norm() <= 1.5 * (peer - truth).norm():
            raise AssertionError("torchlass was less accurate than its peer, so it was not timed")


def time_grouped(workload: Workload, experts: int) -> tuple[dict[str, float], float]:
    """The weights alone overflow L2."""
    m, n, k = workload.m, workload.n, workload.k
    x, weights = workload.normal(m, k), workload.normal(experts, n, k, scale=k**-0.5).mT
    counts = choices(workload, experts, 1).flatten().bincount(minlength=experts)
    ends = counts.cumsum(0, dtype=torch.int32)
    calls: list[Callable[[int], Any]] = [
        lambda _: torch._grouped_mm(x, weights, ends),
        lambda _: torchlass.grouped_mm(x, weights, offs=ends),
    ]
    parts = zip(x.split(counts.tolist()), weights, strict=True)
    exact = torch.cat([rows.double() @ weight.double() for rows, weight in parts])
    require_as_accurate([calls[1](0)], [calls[0](0)], [exact])
    peer, ours = time_calls(calls, 1)
    return {"grouped_mm": peer}, ours


def time_moe(
    workload: Workload, experts: int, top_k: int, trains: bool
) -> tuple[dict[str, float], float]:
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    m, n, k = workload.m, workload.n, workload.k
    config = Qwen3MoeConfig(hidden_size=k, moe_intermediate_size=n, num_experts=experts)
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        layer = Qwen3MoeExperts(config)
    layer.gate_up_proj = torch.nn.Parameter(workload.normal(experts, 2 * n, k, scale=k**-0.5))
    layer.down_proj = torch.nn.Parameter(workload.normal(experts, k, n, scale=n**-0.5))
    x, grad = workload.normal(m, k), workload.normal(m, k)
    weights = workload.normal(m, top_k).softmax(1)
    # At decode, other routings keep the chosen experts' weights out of L2.
    routings = [
        choices(workload, experts, top_k)
        for _ in range(1 if trains else 4 * -int(-ROTATION_BYTES // (6 * top_k * n * k)))
    ]

    def run(
        function: Callable[..., Tensor], number: int, dtype: torch.dtype = x.dtype
    ) -> list[Tensor]:
        leaves = [tensor.detach().to(dtype).requires_grad_(trains) for tensor in (x, weights)]
        with torch.set_grad_enabled(trains):
            output = function(leaves[0], routings[number % len(routings)], leaves[1])
        gradients = (
            torch.autograd.grad(output, [*leaves, *layer.parameters()], grad.to(dtype))
            if trains
            else ()
        )
        return [output.detach(), *gradients]

    def ours(*arguments: Tensor) -> Tensor:
        input, indices, weights = arguments
        return torchlass.moe(input, indices, weights, layer.gate_up_proj, layer.down_proj)

    found, eager = run(ours, 0), run(layer, 0)
    layer.float().config._experts_implementation = "eager"
    require_as_accurate(found, eager, run(layer, 0, torch.float32))
    layer.to(x.dtype).config._experts_implementation = "grouped_mm"
    del found, eager
    torch.cuda.empty_cache()

    torch.compiler.reset()
    compiled = torch.compile(layer, dynamic=False)
    peer, ours_us = time_calls(
        [lambda i: run(compiled, i), lambda i: run(ours, i)], len(routings), settle=5, rounds=20
    )
    return {"torch.compile": peer}, ours_us


def time_experts(workload: Workload) -> tuple[dict[str, float], float]:
    """Microseconds for the peer, and for torchlass. An op is `grouped:E`, or `moe[_train]:E:K`."""
    torch.manual_seed(0)
    name, *sizes = workload.op.split(":")
    if name == "grouped":
        return time_grouped(workload, int(sizes[0]))
    return time_moe(workload, int(sizes[0]), int(sizes[1]), name == "moe_train")
