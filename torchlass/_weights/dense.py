"""Weights that are plain tensors. An adapter is one more segment of its layer's GEMM, along K."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime import record
from .._runtime.native import binding, operators
from .adapters import adapter_operands
from .dense_backward import DenseBackward
from .few_rows import SIXTEEN_BITS, note_call
from .format import (
    ABSENT,
    Backward,
    Keep,
    Layer,
    NormArguments,
    Rotating,
    Saved,
    Settings,
    as_layer,
    registered,
)


class Dense:
    name = "dense"
    has_second_derivative = saves_plain_input = takes_adapters = has_few_rows = True

    def decoded(self, weight: Any, dtype: torch.dtype) -> Tensor:
        cast: Tensor = weight.to(dtype)
        return cast

    def flatten(self, weight: Any) -> tuple[Sequence[Tensor | None], Sequence[int]]:
        return [weight], []

    def unflatten(self, tensors: Sequence[Tensor | None], sizes: Sequence[int]) -> Any:
        return tensors[0]

    def load(self, layers: Sequence[Layer], settings: Settings) -> tuple[Sequence[Layer], Saved]:
        """Casts to the GEMMs' dtype: float32 tensors in one launch. Autocast caches the copies."""
        dtype = settings.dtype
        for weight, bias, _, _, dropped, _ in layers:
            if (
                weight.dtype is not dtype
                or (bias is not None and bias.dtype is not dtype)
                or (dropped is not None and dropped.dtype is not dtype)
            ):
                tensors = [tensor for x in layers for tensor in (x.weight, x.bias, x.dropped)]
                copies = tuple(binding.weight_copies(tensors, dtype))
                return self.reload(layers, copies, settings), copies
        return layers, ()

    def reload(self, layers: Sequence[Layer], saved: Saved, settings: Settings) -> Sequence[Layer]:
        if not saved:
            return layers
        loaded = []
        for index, (weight, bias, down, up, dropped, scale) in enumerate(layers):
            # A tensor that needed no cast has no copy.
            copies = saved[3 * index : 3 * index + 3]
            weight = weight if copies[0] is None else copies[0]
            bias = bias if copies[1] is None else copies[1]
            dropped = dropped if copies[2] is None else copies[2]
            loaded.append(as_layer((weight, bias, down, up, dropped, scale)))
        return loaded

    def read(
        self, input: Tensor, norm: NormArguments | None, settings: Settings, saves: bool
    ) -> tuple[Any, Tensor | None, Saved]:
        statistics = None
        if norm is not None:
            input, statistics = binding.normalize(
                input, *norm[:2], None, *norm[2:], settings.dtype, True
            )
        elif input.dtype is not settings.dtype:
            input = input.to(settings.dtype)
        return input, statistics, (input if saves else None,)

    def project(
        self, operand: Any, layers: Sequence[Layer], residual: Tensor | None, settings: Settings
    ) -> tuple[Sequence[Tensor], Saved]:
        weights, biases, downs, _, _, _ = zip(*layers, strict=True)
        operands, low = [operand, *weights], None
        if set(map(type, downs)) != ABSENT:
            operands += adapter_operands(operand, layers, settings)
            low = operands[-1]
        return binding.project(operands, biases, residual, settings.config), (low,)

    def saved_by_project(self, operand: Any, layers: Sequence[Layer], settings: Settings) -> Saved:
        is_adapted = any(layer.down is not None for layer in layers)
        return (adapter_operands(operand, layers, settings)[-1] if is_adapted else None,)

    def activate(
        self, operand: Any, layers: Sequence[Layer], last: Layer, settings: Settings, keep: Keep
    ) -> tuple[Any, Saved]:
        weights, biases, downs, _, _, _ = zip(*layers, strict=True)
        operands, low = [operand, *weights], None
        if set(map(type, downs)) != ABSENT:
            operands += adapter_operands(operand, layers, settings)
            low = operands[-1]
        hidden, *pre = binding.activate(
            operands, biases, settings.activation, keep is Keep.PRE_ACTIVATIONS, settings.config
        )
        return hidden, (low, hidden if keep is Keep.HIDDEN else None, *pre)

    def few_rows(
        self,
        input: Tensor,
        norm: NormArguments,
        layers: Sequence[Layer],
        activation: str,
        rotating: Rotating,
    ) -> Sequence[Tensor] | None:
        if not SIXTEEN_BITS.holds(input):
            return None
        weights, biases, downs, _, _, _ = zip(*layers, strict=True)
        for weight, down in zip(weights, downs, strict=True):
            if down is not None or weight.shape[0] % 2 or weight.stride(1) != 1:
                return None
        if record.active:
            note_call(input, layers, activation)
        outputs: list[Tensor] = operators().few_rows(
            input, weights, biases, norm[0], *norm[2:4], activation, None, *rotating
        )
        return outputs

    def backward(
        self,
        layers: Sequence[Layer],
        grads: Sequence[Tensor | None],
        wanted: Sequence[Layer],
        wants_input: bool,
        settings: Settings,
    ) -> Backward:
        return DenseBackward(layers, grads, wanted, settings)


DENSE = registered(Dense())
