"""The fused suite: torchlass beside the best of eager, torch.compile and cuBLASLt's epilogue."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import torchlass
from torchlass._plan.timing import ROTATION_BYTES, time_calls

from .workloads import Workload


def gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


class FusedOp(NamedTuple):
    # One letter per dimension of each tensor.
    shapes: Sequence[str]
    ours: Callable[..., Tensor]
    eager: Callable[..., Tensor]


OPS = {
    "linear_gelu": FusedOp(
        ["mk", "nk", "n"],
        functools.partial(torchlass.linear, activation="gelu_tanh"),
        lambda x, weight, bias: gelu(F.linear(x, weight, bias)),
    ),
    "linear_residual": FusedOp(
        ["mk", "nk", "n", "mn"],
        lambda x, weight, bias, residual: torchlass.linear(x, weight, bias, residual=residual),
        lambda x, weight, bias, residual: F.linear(x, weight, bias) + residual,
    ),
    "mlp": FusedOp(
        ["mk", "nk", "kn", "n", "k"],
        functools.partial(torchlass.mlp, activation="gelu_tanh"),
        lambda x, up, down, up_bias, down_bias: F.linear(
            gelu(F.linear(x, up, up_bias)), down, down_bias
        ),
    ),
    "gated_mlp": FusedOp(
        ["mk", "nk", "nk", "kn"],
        torchlass.gated_mlp,
        lambda x, gate, up, down: F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down),
    ),
}


def time_fused(workload: Workload) -> tuple[dict[str, float], float]:
    """Microseconds for each peer, and for torchlass."""
    op, trains = OPS[workload.op.removesuffix("_train")], workload.op.endswith("_train")

    def new(letters: str) -> Tensor:
        shape = [getattr(workload, letter) for letter in letters]
        is_weight = letters in ("nk", "kn")
        return workload.normal(*shape, scale=shape[-1] ** -0.5 if is_weight else 1).requires_grad_(
            trains
        )

    sets = [[new(letters) for letters in op.shapes]]
    count = math.ceil(ROTATION_BYTES / sum(tensor.nbytes for tensor in sets[0]))
    sets += [[new(letters) for letters in op.shapes] for _ in range(1, count)]
    grad = workload.normal(workload.m, workload.k)

    def run(function: Callable[..., Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
        output = function(*tensors)
        grads = torch.autograd.grad(output, tensors, grad.to(output.dtype)) if trains else []
        return [output.detach(), *grads]

    exact = run(op.eager, [tensor.detach().double().requires_grad_(trains) for tensor in sets[0]])
    for ours, eager, truth in zip(
        run(op.ours, sets[0]), run(op.eager, sets[0]), exact, strict=True
    ):
        if not (ours - truth).norm() <= 1.5 * (eager - truth).norm():
            raise AssertionError("torchlass was less accurate than eager, so it was not timed")

    peers = {"eager": op.eager, "torch.compile": torch.compile(op.eager, dynamic=False)}
    if workload.op == "linear_gelu":
        peers["cuBLASLt"] = lambda x, weight, bias: torch._addmm_activation(
            bias, x, weight.T, use_gelu=True
        )
    calls = [
        lambda i, function=function: run(function, sets[i % count])
        for function in (*peers.values(), op.ours)
    ]
    *peer_times, our_time = time_calls(calls, count)
    return dict(zip(peers, peer_times, strict=True)), our_time
