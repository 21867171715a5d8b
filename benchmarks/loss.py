"""The loss suite: linear_cross_entropy and both gradients, beside torch.compile of the formula."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import torchlass
from torchlass._plan.timing import time_calls

from .workloads import Workload


def formula(input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(input, weight).float(), target)


def time_loss(workload: Workload) -> tuple[dict[str, float], float]:
    """Microseconds for the peer, and for torchlass. The logits alone overflow L2."""
    m, n, k = workload.m, workload.n, workload.k
    leaves = workload.normal(m, k), workload.normal(n, k, scale=k**-0.5)
    target = torch.randint(n, (m,), device="cuda")

    def run(function: Callable[..., Tensor], dtype: torch.dtype = leaves[0].dtype) -> list[Tensor]:
        tensors = [leaf.detach().to(dtype).requires_grad_() for leaf in leaves]
        loss = function(*tensors, target)
        return [loss.detach(), *torch.autograd.grad(loss, tensors)]

    exact = run(lambda x, w, target: F.cross_entropy(F.linear(x, w), target), torch.float64)
    for ours, eager, truth in zip(
        run(torchlass.linear_cross_entropy), run(formula), exact, strict=True
    ):
        # The loss is one float32, which eager may get exactly.
        if not (ours - truth).norm() <= 1.5 * (eager - truth).norm() + 2**-22 * truth.norm():
            raise AssertionError("torchlass was less accurate than eager, so it was not timed")
    del exact
    torch.cuda.empty_cache()

    compiled = torch.compile(formula, dynamic=False)
    peer, ours_us = time_calls(
        [lambda _: run(compiled), lambda _: run(torchlass.linear_cross_entropy)], 1
    )
    return {"torch.compile": peer}, ours_us
