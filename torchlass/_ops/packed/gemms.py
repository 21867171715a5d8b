"""Which kernel multiplies by a packed weight, by the number of rows. All is outside autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._plan.planner import has_every_family
from ..._runtime.flags import config_prefix
from ..._runtime.native import operators
from ..block.decoding import NO_NORM, Ending, may_choose, note_call
from ..block.feed_forward import hidden_of
from ..block.frozen import decoded_linear
from ..block.layers import Layer
from ..block.nodes import autocast_dtype

HALVES = (torch.float16, torch.bfloat16)
# Decoding's kernel keeps the input in shared memory, in whole steps, with two blocks on an SM.
_STEP, _MOST_INPUTS = 2048, 40 * 1024
# It reads one row after another, which pays for more than these only if a norm comes along.
_FEW_ROWS = 2
# The gated kernel has a tile of this many rows.
_GATED_ROWS = 64
# From here on, writing the weight out in 16 bits costs less than decoding it for every tile.
_MANY_ROWS = 3072


def has_packed_kernels(input: Tensor) -> bool:
    """For a tensor that has torchlass's other kernels."""
    dtype = autocast_dtype(input) or input.dtype
    return dtype in HALVES and has_every_family(input.get_device())


def _can_share_a_launch(layers: Sequence[Layer]) -> bool:
    first = layers[0].weight
    for other, *_ in layers[1:]:
        if (
            first.bits != other.bits
            or first.values.dtype is not other.values.dtype
            or first.scales.size(-1) != other.scales.size(-1)
        ):
            return False
    return True


def _has_many_rows(input: Tensor) -> bool:
    return may_choose(input.numel() >= _MANY_ROWS * input.size(-1))


def takes_few_rows(input: Tensor, layers: Sequence[Layer], most: int = _FEW_ROWS) -> bool:
    depth = layers[0].weight.depth
    most_rows = min(most, _MOST_INPUTS // (depth + -depth % _STEP))
    if depth % 32 or input.size(-1) != depth or not may_choose(input.numel() <= most_rows * depth):
        return False
    for layer in layers:
        if (rows := layer.weight.values.size(0)) == 0 or rows % 2:
            return False
    return _can_share_a_launch(layers)


def _operands(input: Tensor, layers: Sequence[Layer]) -> tuple[Any, ...]:
    dtype = autocast_dtype(input) or input.dtype
    values, scales, zero_points, biases = [], [], [], []
    for weight, bias, *_ in layers:
        values.append(weight.values)
        scales.append(weight.scales if weight.scales.dtype is dtype else weight.scales.to(dtype))
        zero_points.append(weight.zero_points)
        biases.append(bias if bias is None else bias.to(dtype))
    input = input if input.dtype is dtype else input.to(dtype)
    return input, values, scales, zero_points, weight.bits, biases


def multiply(
    family: str,
    input: Tensor,
    layers: Sequence[Layer],
    residual: Tensor | None = None,
    ends: Tensor | None = None,
    activation: str = "",
) -> list[Tensor]:
    outputs: list[Tensor] = torch.ops.torchlass.packed_gemm.default(
        family, *_operands(input, layers), residual, ends, activation, config_prefix()
    )
    return outputs


def multiply_few_rows(
    input: Tensor, layers: Sequence[Layer], ending: Ending, norm: tuple[Any, ...] = NO_NORM
) -> list[Tensor]:
    operands = _operands(input, layers)
    note_call(operands[0], layers, ending.activation)
    outputs: list[Tensor] = operators().packed_few_rows(*operands, *norm, *ending)
    return outputs


def run(input: Tensor, layers: Sequence[Layer], residual: Tensor | None) -> list[Tensor]:
    if not has_packed_kernels(input) or _has_many_rows(input):
        return [decoded_linear(input, layer, residual) for layer in layers]
    if residual is not None and residual.dtype is torch.float32:
        return [run(input, layers, None)[0] + residual]
    if takes_few_rows(input, layers):
        return multiply_few_rows(input, layers, Ending(residual=residual))
    if _can_share_a_launch(layers):
        return multiply("packed", input, layers, residual)
    return [run(input, [layer], None)[0] for layer in layers]


def gated_hidden(input: Tensor, layers: Sequence[Layer], activation: str) -> Tensor | None:
    """None if the layers are better run as any others."""
    if len(layers) != 2 or not has_packed_kernels(input):
        return None
    if _has_many_rows(input):
        input, *_, biases = _operands(input, layers)
        weights = [layer.weight.decoded(input.dtype) for layer in layers]
        return hidden_of(input, list(map(Layer, weights, biases)), activation)
    if takes_few_rows(input, layers):
        return multiply_few_rows(input, layers, Ending(activation))[0]
    if not _can_share_a_launch(layers) or may_choose(input.numel() > _GATED_ROWS * input.size(-1)):
        return None
    return multiply("packed_gated", input, layers, activation=activation)[0]
