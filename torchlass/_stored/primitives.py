"""Primitives that only older exported programs hold, over today's.

A decomposed program takes views of their results, so those keep the strides that they had.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from .._ops.block.nodes import define_operator

_ops = torch.ops.torchlass


def _rotated_linears(
    input: Tensor, weights: list[Tensor], biases: list[Tensor | None], cos: Tensor, *rest: Any
) -> list[Tensor]:
    """Rotated queries and keys, the values, and if asked the queries and keys as they were."""
    *rotation, keeps_unrotated, _ = rest
    *outputs, value = (_ops.gemm(input, *layer) for layer in zip(weights, biases, strict=True))
    heads = [x.unflatten(-1, (-1, cos.size(-1))).transpose(1, 2) for x in outputs]
    rotated = _ops.rotate(*heads, cos, *rotation, False, input.dtype)
    return [*rotated, value, *heads * keeps_unrotated]


def _with_later_norms(name: str, *arguments: Any) -> list[Tensor]:
    """Runs the primitive `name`, and then as passes the norms and any rotation that it cannot."""
    *layers, residual, weights, eps, offset, cos, sin, interleaved, head_width = arguments
    few_rows = getattr(_ops, name)
    if not weights and (cos is None or cos.size(-1) == head_width):
        return list(few_rows(*layers, residual, cos, sin, interleaved, head_width))

    outputs = list(few_rows(*layers, None, None, None, False, 0))
    dtype, head_weights = outputs[0].dtype, [None, None]
    for i, weight in enumerate(weights):
        if cos is not None and weight.numel() == head_width:
            head_weights[i] = weight
        else:
            settings = eps, offset, False, dtype, False
            outputs[i], _ = _ops.normalize(outputs[i], weight, None, residual, *settings)
    if cos is not None:
        # Each row is a batch of one position.
        angles = [angle.reshape(-1, 1, angle.size(-1)) for angle in (cos, sin)]
        heads = [x.view(angles[0].size(0), -1, 1, head_width) for x in outputs[:2]]
        rotated = _ops.rotate(*heads, *angles, *head_weights, eps, offset, interleaved, dtype)
        outputs[:2] = [x.view_as(like) for x, like in zip(rotated, outputs, strict=False)]
    return outputs


_AFTER_THE_WEIGHTS = (
    "Tensor?[] biases, Tensor? norm_weight, float? epsilon, float weight_offset, str activation, "
    "Tensor? residual, Tensor[] later_weights, float later_epsilon, float later_offset, "
    "Tensor? cos, Tensor? sin, bool interleaved, int head_width"
)
define_operator(
    f"normed_linears(Tensor input, Tensor[] weights, {_AFTER_THE_WEIGHTS}) -> Tensor[]",
    functools.partial(_with_later_norms, "few_rows"),
)
define_operator(
    "packed_rows(Tensor input, Tensor[] values, Tensor[] scales, Tensor?[] zero_points, int bits, "
    f"{_AFTER_THE_WEIGHTS}) -> Tensor[]",
    functools.partial(_with_later_norms, "packed_few_rows"),
)
define_operator(
    "rotated_linears(Tensor input, Tensor[] weights, Tensor?[] biases, Tensor cos, Tensor sin, "
    "Tensor? query_weight, Tensor? key_weight, float epsilon, float weight_offset, "
    "bool keeps_unrotated, str config) -> Tensor[]",
    _rotated_linears,
)
