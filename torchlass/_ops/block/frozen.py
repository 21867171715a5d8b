"""Layers whose weights are stored in few bits. The input, bias and residual get gradients.

Such a weight is a named tuple with `decoded(dtype)`, and with `run` and `run_mlp` for calls that
autograd does not record.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..linear import linear
from .layers import Layer
from .nodes import applier, autocast_dtype, define_operator, is_recorded


def decoded_linear(input: Tensor, layer: Any, residual: Tensor | None = None) -> Tensor:
    """It runs anywhere, for any encoded weight."""
    dtype = autocast_dtype(input) or input.dtype
    bias = layer.bias if layer.bias is None else layer.bias.to(dtype)
    return linear(input, layer.weight.decoded(dtype), bias, residual=residual)


def _fits(input: Tensor, layers: Sequence[Layer]) -> bool:
    """Other calls are left to `decoded_linear`, which also names what is wrong with them."""
    if input.dim() == 0 or input.numel() == 0:
        return False
    return all(layer.weight.size(1) == input.size(-1) for layer in layers)


class _FrozenNode(torch.autograd.Function):
    """Backward decodes the weight afresh, so no wide copy of it is kept."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, bias: Any, residual: Any, weight: Any) -> Tensor:
        ctx.weight, ctx.dtype = weight, autocast_dtype(input) or input.dtype
        output: Tensor = weight.run(input, [Layer(weight, bias)], residual)[0]
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wants_input, wants_bias, wants_residual, _ = ctx.needs_input_grad
        return (
            linear(grad.to(ctx.dtype), ctx.weight.decoded(ctx.dtype).t()) if wants_input else None,
            grad.reshape(-1, grad.size(-1)).sum(0) if wants_bias else None,
            grad if wants_residual else None,
            None,
        )


_apply = applier(_FrozenNode)


def _is_recorded(input: Tensor, layers: Sequence[Layer], residual: Tensor | None) -> bool:
    return torch.is_grad_enabled() and is_recorded([input, residual, *(x.bias for x in layers)])


def node_operator(name: str, kind: Any, fields: str) -> Any:
    """The node, for a kind of weight whose fields have this schema."""
    return define_operator(
        f"{name}(Tensor input, Tensor? bias, Tensor? residual, {fields}) -> Tensor",
        lambda input, bias, residual, *weight: _apply(input, bias, residual, kind(*weight)),
    )


def project(input: Tensor, layers: Sequence[Any], residual: Tensor | None, operator: Any) -> Any:
    if not _fits(input, layers):
        return None
    if _is_recorded(input, layers, residual):
        if is_compiling():
            return [operator(input, layer.bias, residual, *layer.weight) for layer in layers]
        return [_apply(input, layer.bias, residual, layer.weight) for layer in layers]
    return layers[0].weight.run(input, layers, residual)


def feed_forward(input: Tensor, layers: Sequence[Any], activation: str, residual: Any) -> Any:
    *first, last = layers
    is_chained = all(layer.weight.size(0) == last.weight.size(1) for layer in first)
    if not (is_chained and _fits(input, first)) or _is_recorded(input, layers, residual):
        return None
    return layers[0].weight.run_mlp(input, layers, activation, residual)
