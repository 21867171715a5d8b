"""A layer of experts whose weights are packed, or FP8 with a scale for each 128x128."""

from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from ..._runtime.flags import config_prefix
from ..._runtime.routing import fallback_reason
from ..._weights.blocks import STRIPS, Blocks, has_fp8_kernels, hidden_to_fp8, to_fp8
from ..._weights.format import Layer
from ..._weights.packed import PackedWeight
from ..._weights.packed_format import packed_gemm
from ..block.nodes import is_recorded
from .composed import Adapters, Experts, LowRank, composed_layer, with_adapter
from .gate import Gate
from .layer import gated_layer
from .sorting import combine_slots, rows_by_expert

Between = Gate | Callable[[Tensor], Tensor]


def _in_fp8(
    rows: Tensor, ends: Tensor, first: Blocks, last: Blocks, between: Between, adapters: Adapters
) -> Tensor:
    def grouped(a: Blocks, b: Blocks) -> Any:
        operands = a.values[:, : b.values.size(2)], a.scales, [b.values], [b.scales]
        return torch.ops.torchlass.scaled_gemm.default(
            "fp8_grouped", *operands, [], None, ends, rows.dtype, config_prefix()
        )[0]

    pre = with_adapter(grouped(to_fp8([rows], STRIPS).plain, first), adapters.first, rows, ends)
    if isinstance(between, Gate) and between.is_plain and adapters.last is None:
        output: Tensor = grouped(hidden_to_fp8(pre.chunk(2, 1), between.activation)[0], last)
        return output
    hidden = _function(between)(pre)
    return with_adapter(grouped(to_fp8([hidden], STRIPS).plain, last), adapters.last, hidden, ends)


def _packed(
    rows: Tensor, ends: Tensor, first: Any, last: Any, between: Between, adapters: Adapters
) -> Tensor:
    def grouped(rows: Tensor, weight: PackedWeight, adapter: LowRank | None) -> Tensor:
        (outputs,) = packed_gemm(
            "packed_grouped", rows, [Layer(weight)], config_prefix(), ends=ends
        )
        return with_adapter(outputs, adapter, rows, ends)

    return grouped(_function(between)(grouped(rows, first, adapters.first)), last, adapters.last)


def _function(between: Between) -> Any:
    return between.in_torch if isinstance(between, Gate) else between


def encoded_layer(
    input: Tensor,
    indices: Tensor,
    weights: Tensor,
    first: Any,
    last: Any,
    between: Between,
    adapters: Adapters,
) -> Tensor:
    """A choice that names no expert gets an uninitialised row, which never reaches the output."""
    is_packed, factors = isinstance(first, PackedWeight), adapters.tensors()

    def decoded(input: Tensor, weights: Tensor) -> Tensor:
        experts = Experts(first.decoded(input.dtype), last.decoded(input.dtype), None, None)
        if isinstance(between, Gate):
            return gated_layer(input, indices, weights, experts, between, adapters=adapters)
        return composed_layer(input, indices, weights, experts, between, adapters)

    if is_recorded((input, weights, *factors)):
        # Backward decodes the weights again, so that no wide copy of them is kept.
        output: Tensor = torch.utils.checkpoint.checkpoint(
            decoded, input, weights, use_reentrant=False
        )
        return output
    can_pack = not is_packed and first.can_pack(input.dtype) and last.can_pack(input.dtype)
    if can_pack and not has_fp8_kernels(input):
        first, last, is_packed = first.packed(), last.packed(), True
    if (
        fallback_reason(input, first.values, last.values, indices, weights)
        or input.dtype is torch.float32
        or input.size(1) % 8
        or indices.numel() == 0
        or not (is_packed or has_fp8_kernels(input))
    ):
        return decoded(input, weights)
    rows, ends, slots = rows_by_expert(input, indices, first.values.size(0))
    outputs = (_packed if is_packed else _in_fp8)(rows, ends, first, last, between, adapters)
    output = combine_slots(outputs, slots, weights)
    return output
