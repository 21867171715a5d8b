"""Weights of 4 bits that index a table of values, NF4 or FP4, in the layout of bitsandbytes."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .dense import DENSE
from .few_rows import may_choose
from .format import Layer, Saved, Settings, registered
from .frozen import Frozen, this_thread

TABLES = ("fp4", "nf4")
# How many quantised scales share a scale of their own.
SCALES_IN_BLOCK = 256
_FEW_ROWS = 16


class CodebookWeight(NamedTuple):
    """Some rows of `table[values] * scales`, whose blocks run on from one row into the next.

    With double quantisation, the scales are bytes that stand for
    `scale_table[scales] * outer_scales + scale_offset`.
    """

    # Two to a byte, whatever the dtype says.
    values: Tensor
    scales: Tensor
    outer_scales: Tensor | None
    scale_table: Tensor | None
    scale_offset: Tensor | None
    # Its place in `TABLES`.
    table: int
    block: int
    depth: int
    first_row: int
    rows: int

    def size(self, dim: int) -> int:
        return self.depth if dim else self.rows

    def split(self, widths: Sequence[int]) -> list["CodebookWeight"]:
        ends = zip(itertools.accumulate(widths), widths, strict=True)
        return [CodebookWeight(*self[:-2], self.first_row + end - n, n) for end, n in ends]

    def decoded(self, dtype: torch.dtype) -> Tensor:
        if self.first_row * self.depth % self.block == 0:
            return _decode(self, dtype)
        # Decoding cannot start inside a block.
        from_top = CodebookWeight(*self[:-2], 0, self.first_row + self.rows)
        return _decode(from_top, dtype)[self.first_row :]


def _stored(weight: CodebookWeight) -> tuple[Tensor, Tensor]:
    """The bytes and the float32 scales of its rows, which have to start a block."""
    scales, block = weight.scales, weight.block
    if weight.outer_scales is not None:
        coding = weight.outer_scales, weight.scale_table, SCALES_IN_BLOCK, torch.float32
        decode = torch.ops.bitsandbytes.dequantize_blockwise.default
        scales = decode(scales, *coding) + weight.scale_offset
    start = weight.first_row * weight.depth
    end = start + weight.rows * weight.depth
    values = weight.values.flatten().view(torch.uint8)[start // 2 : -(-end // 2), None]
    return values, scales[start // block : -(-end // block)]


def _decode(weight: CodebookWeight, dtype: torch.dtype) -> Tensor:
    """By the library's operators, which launch on the current stream and never wait for it."""
    found: Tensor = torch.ops.bitsandbytes.dequantize_4bit.default(
        *_stored(weight), weight.block, TABLES[weight.table], (weight.rows, weight.depth), dtype
    )
    return found


class Codebook(Frozen):
    name, weight_class, tensor_count = "codebook", CodebookWeight, 5

    def has_kernels(self, input: Tensor, settings: Settings) -> bool:
        """The library's GEMM, which decodes in registers. Scratch would take most of the time."""
        return (
            may_choose(input.numel() <= _FEW_ROWS * input.shape[-1])
            and not this_thread.is_before_backward
            and hasattr(torch.ops.bitsandbytes, "gemm_4bit")
        )

    def multiply(
        self, input: Tensor, layers: Sequence[Layer], residual: Tensor | None, settings: Settings
    ) -> Sequence[Tensor]:
        outputs: list[Tensor] = []
        for weight, bias, *_ in layers:
            if weight.depth % weight.block:
                dense = Layer(weight.decoded(settings.dtype), bias)
                outputs += DENSE.project(input, [dense], residual, settings)[0]
                continue
            (values, scales), shape = _stored(weight), (weight.rows, weight.depth)
            output = torch.ops.bitsandbytes.gemm_4bit.default(
                input, values, shape, scales, weight.block, TABLES[weight.table], bias
            )
            outputs.append(output if residual is None else output + residual)
        return outputs

    def load(self, layers: Sequence[Layer], settings: Settings) -> tuple[Sequence[Layer], Saved]:
        layers, _ = super().load(layers, settings)
        if not this_thread.is_before_backward:
            return layers, ()
        layers = self._dense(layers, settings)
        return layers, tuple(layer.weight for layer in layers)

    def reload(self, layers: Sequence[Layer], saved: Saved, settings: Settings) -> Sequence[Layer]:
        layers = super().reload(layers, (), settings)
        if not saved:
            return layers
        return [Layer(weight, *layer[1:]) for weight, layer in zip(saved, layers, strict=True)]


CODEBOOK = registered(Codebook())
