"""GEMMs outside autograd, in the forms that the formats share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._runtime.native import binding


def gemm(a: Tensor, b: Tensor, config: str) -> Tensor:
    product: Tensor = binding.gemm(a, b, None, None, 1.0, 1.0, False, config, False, False)
    return product


def sum_of_products(
    operands: list[Tensor], bias: Tensor | None, addend: Tensor | None, config: str
) -> Tensor:
    """Sums each `a @ b.T` of `[a0, b0, b1, a1, b2, a2, ...]`. A float32 addend is not rounded."""
    total: Tensor = binding.sum_of_products(operands, bias, addend, config)
    return total


def joined(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat(list(tensors), dim) if len(tensors) > 1 else tensors[0]
