"""The retired families that a decomposed program may name. `gemm_fused` hands those over to this.

They split an RMSNorm between two GEMMs: the first applies its weight, and the second its factor.
"""

from typing import Any

import torch
from torch import Tensor

from .._ops.block.nodes import define_operator
from .._runtime.activations import torch_activation


def _weighting(
    sums: Tensor, weight: Tensor, residual: Tensor, scalars: list[float], dtype: torch.dtype
) -> list[Tensor]:
    """The residual stream, that times the weight, and each row's mean square plus epsilon."""
    stream = sums + residual
    mean_squares = (stream.square() * scalars[0] + scalars[1]).sum(-1).flatten()
    return [stream.to(residual.dtype), (stream * weight).to(dtype), mean_squares]


def _normed_gated(
    sums: list[Tensor], mean_squares: Tensor, activation: str, dtype: torch.dtype
) -> list[Tensor]:
    """The hidden layer, and its two pre-activations."""
    gate, up = (x * mean_squares.rsqrt().view(*x.shape[:-1], 1) for x in sums)
    return [x.to(dtype) for x in (torch_activation(activation)(gate) * up, gate, up)]


@torch.no_grad()
def _run(family: str, operands: list[Tensor], *arguments: Any) -> list[Tensor]:
    row_vectors, column_vectors, sources, activation, scalars, outputs = arguments
    input, *weights = operands
    sums = [torch.ops.torchlass.gemm(input, weight, float_output=True) for weight in weights]
    if family == "normed_gated":
        return _normed_gated(sums, column_vectors[0], activation, input.dtype)[:outputs]
    return _weighting(sums[0], row_vectors[0], sources[0], scalars, input.dtype)[:outputs]


define_operator(
    "retired_family(str family, Tensor[] operands, Tensor?[] row_vectors, "
    "Tensor?[] column_vectors, Tensor?[] sources, str activation, float[] scalars, int outputs) "
    "-> Tensor[]",
    _run,
)
