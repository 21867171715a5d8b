"""Differentiable operators that only older exported programs hold, over the public functions."""

from typing import Any

import torch
from torch import Tensor

from .._ops.block.linears import linears
from .._ops.block.nodes import define_operator
from .._ops.block.norm import norm
from .._ops.block.rope import rope
from .._ops.linear import linear
from .._ops.mlp import gated_mlp


def _folded(tensors: list[Tensor], eps: float, activation: str, _: str) -> list[Tensor]:
    """The residual stream after attention's last layer, and after the normed MLP that follows."""
    input, residual, scale, *weights = tensors
    out, gate, up, down = (weight.to(input.dtype) for weight in weights)
    with torch.autocast(input.device.type, enabled=False):
        stream = linear(input, out, residual=residual)
        normed = norm(stream, scale, eps=eps, out_dtype=input.dtype)
        return [stream, gated_mlp(normed, gate, up, down, activation=activation, residual=stream)]


def _rotated(input: Tensor, layers: list[Any], *fields: Any) -> list[Tensor]:
    """A norm, Q, K and V, and RoPE. Programs exported with gradients also read the input last."""
    weight, bias, eps, offset, centers, dtype = fields[:6]
    cos, sin, query_weight, key_weight, head_eps, head_offset = fields[6:12]
    kind = "layer" if centers else "rms"
    normed = norm(input, weight, bias, kind=kind, eps=eps, weight_offset=offset, out_dtype=dtype)
    # Each layer has five places, of which the first two hold its weight and bias.
    layers = [tensor if tensor is None else tensor.to(dtype) for tensor in layers]
    with torch.autocast(input.device.type, enabled=False):
        *unrotated, value = linears(normed, layers[::5], layers[1::5])
    query, key = (x.unflatten(-1, (-1, cos.size(-1))).transpose(1, 2) for x in unrotated)
    norms = {"query_weight": query_weight, "key_weight": key_weight}
    heads = rope(query, key, cos, sin, **norms, eps=head_eps, weight_offset=head_offset)
    return [*heads, value, input.view_as(input)]


def _experts(*arguments: Any) -> Any:
    """With a plain gate, and nothing to add."""
    *leaves, indices, activation, config, keeps = arguments
    adapters, gate = [None] * 4, (activation, None, 0.0, False)
    layer = torch.ops.torchlass.expert_layer.default
    return layer(*leaves, *adapters, indices, *gate, False, config, keeps, None, None)[:2]


define_operator(
    "experts(Tensor input, Tensor weights, Tensor first_weight, Tensor last_weight, "
    "Tensor? first_bias, Tensor? last_bias, Tensor indices, str activation, str config, "
    "bool keeps) -> (Tensor, Tensor)",
    _experts,
)
define_operator(
    "folded(Tensor[] tensors, float eps, str activation, str config) -> Tensor[]", _folded
)
define_operator(
    "rotated(Tensor input, Tensor?[] layers, Tensor? weight, Tensor? bias, float eps, "
    "float weight_offset, bool centers, ScalarType dtype, Tensor cos, Tensor sin, "
    "Tensor? query_weight, Tensor? key_weight, float head_eps, float head_offset, "
    "bool interleaved, ScalarType head_dtype, str config) -> Tensor[]",
    _rotated,
)
