"""Weights of 4 bits that index a table of values, NF4 or FP4, in the layout of bitsandbytes."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import record
from .._runtime.routing import KERNEL_DTYPES
from .few_rows import fits_few_bits, note_call
from .format import Layer, NormArguments, Rotating, Saved, Settings, registered
from .frozen import Frozen, this_thread

TABLES = ("fp4", "nf4")
# How many quantised scales share a scale of their own.
SCALES_IN_BLOCK = 256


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

    def has_exact_sizes(self) -> bool:
        """Whether its tensors have just the sizes that its rows need, and the right dtypes."""
        values, count = self.values, self.rows * self.depth
        blocks, device = -(-count // self.block), values.device
        expected: list[tuple[Any, torch.dtype, int]] = [(self.scales, torch.float32, blocks)]
        if (offset := self.scale_offset) is not None:
            expected = [
                (self.scales, torch.uint8, blocks),
                (self.outer_scales, torch.float32, -(-blocks // SCALES_IN_BLOCK)),
                (self.scale_table, torch.float32, 256),
                # Some releases load this one in the model's dtype.
                (offset, offset.dtype if offset.dtype in KERNEL_DTYPES else torch.float32, 1),
            ]
        for tensor, dtype, size in expected:
            if tensor.dtype is not dtype or tensor.numel() != size or tensor.device != device:
                return False
        return values.shape[1:] == (1,) and values.numel() * values.element_size() == -(-count // 2)

    def split(self, widths: Sequence[int]) -> list["CodebookWeight"]:
        ends = zip(itertools.accumulate(widths), widths, strict=True)
        return [CodebookWeight(*self[:-2], self.first_row + end - n, n) for end, n in ends]

    def decoded(self, dtype: torch.dtype) -> Tensor:
        found: Tensor = torch.ops.torchlass.decode_codebook.default(
            *_operator_arguments([self]), dtype
        )
        return found


def _operator_arguments(weights: Sequence[CodebookWeight]) -> tuple[list[Any], list[Any]]:
    """Their tensors, and their sizes, as `csrc/torch/codebook.h` reads them."""
    flat = [CODEBOOK.flatten(weight) for weight in weights]
    return [x for tensors, _ in flat for x in tensors], [x for _, sizes in flat for x in sizes]


def _can_share_a_launch(input: Tensor, layers: Sequence[Layer]) -> bool:
    table = layers[0].weight.table
    return fits_few_bits(input, layers) and all([x.weight.table == table for x in layers])


def _few_rows(
    input: Tensor,
    layers: Sequence[Layer],
    norm: Sequence[Any] = (None, None, 0.0),
    activation: str = "",
    residual: Tensor | None = None,
    rotating: Sequence[Any] = Rotating(),
) -> list[Tensor]:
    if record.active:
        note_call(input, layers, activation)
    weights, biases = (
        _operator_arguments([layer.weight for layer in layers]),
        [x.bias for x in layers],
    )
    outputs: list[Tensor] = torch.ops.torchlass.codebook_few_rows.default(
        input, *weights, biases, *norm, activation, residual, *rotating
    )
    return outputs


class Codebook(Frozen):
    name, weight_class, tensor_count = (
        "codebook",
        CodebookWeight,
        CodebookWeight._fields.index("table"),
    )
    has_few_rows = True

    def has_kernels(self, input: Tensor, settings: Settings) -> bool:
        return settings.is_half and not this_thread.is_before_backward and fits_few_bits(input, ())

    def launch(
        self, input: Tensor, layers: Sequence[Layer], residual: Tensor | None, settings: Settings
    ) -> Sequence[Tensor] | None:
        if not _can_share_a_launch(input, layers):
            return None
        return _few_rows(input, layers, residual=residual)

    def few_rows(
        self,
        input: Tensor,
        norm: NormArguments,
        layers: Sequence[Layer],
        activation: str,
        rotating: Rotating,
    ) -> Sequence[Tensor] | None:
        if any([x.down is not None for x in layers]) or not _can_share_a_launch(input, layers):
            return None
        return _few_rows(input, layers, (norm[0], *norm[2:4]), activation, None, rotating)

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
