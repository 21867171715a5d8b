"""The weights of an FP8 checkpoint, which are multiplied in FP8 with their own scales.

A GPU without FP8 GEMMs takes them as packed weights, and leaves its input in 16 bits.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .blocks import (
    SQUARES,
    STRIPS,
    Blocks,
    blocks_in,
    has_fp8_kernels,
    hidden_to_fp8,
    products,
    sum_dtype,
    to_fp8,
)
from .format import Keep, Layer, Saved, Settings, registered
from .frozen import Frozen
from .packed_format import PACKED

_LARGEST = torch.finfo(torch.float8_e4m3fn).max


class ScaledWeight(NamedTuple):
    """The fields of `Blocks`, and the scale of the input if the checkpoint fixes that."""

    values: Tensor
    scales: Tensor
    input_scale: Tensor | None
    scale_rows: int

    @property
    def blocks(self) -> Blocks:
        return Blocks(self.values, self.scales, self.scale_rows)

    def size(self, dim: int) -> int:
        return self.values.size(dim)

    def split(self, widths: Sequence[int]) -> list["ScaledWeight"]:
        whole, parts, first = self.blocks, [], 0
        if any(width % self.scale_rows for width in widths[:-1]):
            whole = Blocks(self.values, self.scales.repeat_interleave(self.scale_rows, 0), STRIPS)
        for width in widths:
            values, scales, scale_rows = whole.rows(first, width)
            parts.append(ScaledWeight(values, scales, self.input_scale, scale_rows))
            first += width
        return parts

    def decoded(self, dtype: torch.dtype) -> Tensor:
        return self.blocks.decoded(dtype)

    def rounded(self, input: Tensor) -> Blocks:
        if self.input_scale is None:
            return to_fp8([input], STRIPS).plain
        values = (input / self.input_scale.reshape(1)).clamp(-_LARGEST, _LARGEST)
        scales = self.input_scale.expand(input.numel() // self.size(1), blocks_in(self.size(1)))
        return Blocks(values.to(torch.float8_e4m3fn), scales, STRIPS)


def _can_share_a_launch(layers: Sequence[Layer]) -> bool:
    return all(
        layer.weight.input_scale is None and layer.weight.scale_rows == SQUARES for layer in layers
    )


class Scaled(Frozen):
    name, weight_class, tensor_count = "scaled", ScaledWeight, 3

    def has_kernels(self, input: Any, settings: Settings) -> bool:
        return isinstance(input, Blocks) or has_fp8_kernels(input)

    def _as_packed(
        self, input: Any, layers: Sequence[Layer], settings: Settings
    ) -> list[Layer] | None:
        if self.has_kernels(input, settings):
            return None
        if not all([layer.weight.blocks.can_pack(settings.dtype) for layer in layers]):
            return None
        return [Layer(layer.weight.blocks.packed(), *layer[1:]) for layer in layers]

    def project(
        self, operand: Any, layers: Sequence[Layer], residual: Tensor | None, settings: Settings
    ) -> tuple[Sequence[Tensor], Saved]:
        if packed := self._as_packed(operand, layers, settings):
            return PACKED.project(operand, packed, residual, settings)
        return super().project(operand, layers, residual, settings)

    def multiply(
        self, input: Any, layers: Sequence[Layer], residual: Tensor | None, settings: Settings
    ) -> Sequence[Tensor]:
        if len(layers) > 1 and not _can_share_a_launch(layers):
            return [self.multiply(input, [layer], None, settings)[0] for layer in layers]
        weight = layers[0].weight
        rounded = input if isinstance(input, Blocks) else weight.rounded(input)
        # The rounded input has whole blocks, and a stored weight may not.
        if rounded.values.size(-1) != weight.size(1):
            rounded = rounded._replace(values=rounded.values[..., : weight.size(1)])
        weights, biases = [x.weight.blocks for x in layers], [x.bias for x in layers]
        dtype = sum_dtype(settings.dtype, residual)
        return products(rounded, weights, dtype, biases, residual, settings.config)

    def activate(
        self, operand: Any, layers: Sequence[Layer], last: Layer, settings: Settings, keep: Keep
    ) -> tuple[Any, Saved]:
        if packed := self._as_packed(operand, layers, settings):
            return PACKED.activate(operand, packed, last, settings, keep)
        is_rounded_here = keep is Keep.NOTHING and last.down is None and _can_share_a_launch([last])
        if not (is_rounded_here and self.has_kernels(operand, settings)):
            return super().activate(operand, layers, last, settings, keep)
        pre, _ = self.project(operand, layers, None, settings)
        return hidden_to_fp8(pre, settings.activation)[0], ()


SCALED = registered(Scaled())
