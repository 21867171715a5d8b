"""Which kernel multiplies by a packed weight, by the sizes of the call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._plan.packed_ways import few_rows_are_quicker, limits_at, rows_to_unpack
from .._runtime import record
from .._runtime.native import operators
from .few_rows import fits_few_bits, may_choose, note_call
from .format import Keep, Layer, NormArguments, Rotating, Saved, Settings, registered
from .frozen import Frozen
from .packed import PackedWeight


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


def _takes_few_rows(input: Tensor, layers: Sequence[Layer], passes: int = 0) -> bool:
    """Whether to use the kernel for a few rows. `passes` counts the launches that it saves."""
    is_bare = all([layer.down is None for layer in layers])
    if not (is_bare and fits_few_bits(input, layers) and _can_share_a_launch(layers)):
        return False
    weight, outputs = layers[0].weight, sum([layer.weight.size(0) for layer in layers])
    sizes = input.numel() // weight.depth, outputs, weight.depth, weight.bits
    return may_choose(few_rows_are_quicker(*sizes, passes, limits_at(input.get_device())))


def _operands(input: Tensor, layers: Sequence[Layer]) -> tuple[Any, ...]:
    dtype, values, scales, zero_points, biases = input.dtype, [], [], [], []
    for weight, bias, *_ in layers:
        values.append(weight.values)
        scales.append(weight.scales if weight.scales.dtype is dtype else weight.scales.to(dtype))
        zero_points.append(weight.zero_points)
        biases.append(bias)
    return input, values, scales, zero_points, weight.bits, biases


def packed_gemm(
    family: str,
    input: Tensor,
    layers: Sequence[Layer],
    config: str,
    residual: Tensor | None = None,
    ends: Tensor | None = None,
    activation: str = "",
) -> list[Tensor]:
    outputs: list[Tensor] = torch.ops.torchlass.packed_gemm.default(
        family, *_operands(input, layers), residual, ends, activation, config
    )
    return outputs


def few_rows_gemm(
    input: Tensor,
    layers: Sequence[Layer],
    activation: str = "",
    residual: Tensor | None = None,
    norm: Sequence[Any] = (None, None, 0.0),
    rotating: Sequence[Any] = Rotating(),
) -> list[Tensor]:
    if record.active:
        note_call(input, layers, activation)
    outputs: list[Tensor] = operators().packed_few_rows(
        *_operands(input, layers), *norm, activation, residual, *rotating
    )
    return outputs


class Packed(Frozen):
    name, weight_class, tensor_count = "packed", PackedWeight, 3
    has_few_rows = True

    def has_kernels(self, input: Tensor, settings: Settings) -> bool:
        depth, limits = input.shape[-1], limits_at(input.get_device())
        has_many_rows = may_choose(input.numel() >= rows_to_unpack(depth, limits) * depth)
        return settings.is_half and not has_many_rows

    def launch(
        self, input: Tensor, layers: Sequence[Layer], residual: Tensor | None, settings: Settings
    ) -> Sequence[Tensor] | None:
        if _takes_few_rows(input, layers):
            return few_rows_gemm(input, layers, residual=residual)
        if not _can_share_a_launch(layers):
            return None
        return packed_gemm("packed", input, layers, settings.config, residual)

    def activate(
        self, operand: Any, layers: Sequence[Layer], last: Layer, settings: Settings, keep: Keep
    ) -> tuple[Any, Saved]:
        is_bare = len(layers) == 2 and layers[0].down is None and layers[1].down is None
        if is_bare and keep is Keep.NOTHING and self.has_kernels(operand, settings):
            activation, config = settings.activation, settings.config
            if _takes_few_rows(operand, layers):
                return few_rows_gemm(operand, layers, activation)[0], ()
            most_rows = limits_at(operand.get_device()).gated_rows
            is_tall = may_choose(operand.numel() > most_rows * operand.shape[-1])
            if _can_share_a_launch(layers) and not is_tall:
                family = "packed_gated"
                return packed_gemm(family, operand, layers, config, activation=activation)[0], ()
        return super().activate(operand, layers, last, settings, keep)

    def few_rows(
        self,
        input: Tensor,
        norm: NormArguments,
        layers: Sequence[Layer],
        activation: str,
        rotating: Rotating,
    ) -> Sequence[Tensor] | None:
        if not _takes_few_rows(input, layers, passes=1 + (rotating.cos is not None)):
            return None
        return few_rows_gemm(input, layers, activation, None, (norm[0], *norm[2:4]), rotating)


PACKED = registered(Packed())
