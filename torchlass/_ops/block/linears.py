"""Layers on one input, such as Q, K and V: one GEMM for up to three, and one for its gradient."""

from collections.abc import Sequence

from torch import Tensor

from ..._runtime.routing import fallback_reason
from ..._weights.format import MAX_LAYERS, Layer, WeightFormat
from ..linear import linear
from .branch import branch_for
from .nodes import autocast_dtype, fit_each_other


def frozen_linear(input: Tensor, format: WeightFormat, layer: Layer) -> Tensor:
    """`linear` for a quantised weight. It is decoded for an input that no kernel takes."""
    weight, bias, dtype = layer.weight, layer.bias, autocast_dtype(input) or input.dtype
    if (
        fallback_reason(input, weight[0], bias)
        or input.dim() == 0
        or input.numel() * weight.size(0) == 0
        or input.size(-1) != weight.size(1)
    ):
        # If the shapes do not match, `linear` raises the error.
        return linear(input, weight.decoded(dtype), bias if bias is None else bias.to(dtype))
    return branch_for(dtype, format=format).run(input, None, None, None, [layer])[0]


def linears(
    input: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None] | None = None
) -> tuple[Tensor, ...]:
    """`linear(input, weight, bias)` for each weight, such as Q's, K's and V's, three to a kernel.

    For a packed layer, pass `weight.split(widths)`.
    """
    if isinstance(weights, Tensor):
        raise TypeError("torchlass: weights must be a sequence of tensors, got one tensor")
    biases = [None] * len(weights) if biases is None else biases
    if len(biases) != len(weights):
        raise ValueError(f"torchlass: there are {len(weights)} weights, but {len(biases)} biases")
    layers = [Layer(weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    if not fallback_reason(input, *weights, *biases) and fit_each_other(input, layers):
        branch = branch_for(autocast_dtype(input) or input.dtype)
        if branch.is_half:
            groups = [layers[i : i + MAX_LAYERS] for i in range(0, len(layers), MAX_LAYERS)]
            return tuple(y for rows in groups for y in branch.run(input, None, None, None, rows))
    return tuple(linear(input, *layer[:2]) for layer in layers)
