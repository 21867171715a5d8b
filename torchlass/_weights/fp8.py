"""Training in FP8: plain weights of any kernel dtype, which are rounded on every call.

Each GEMM's left operand has a scale for each strip of 1x128, and its right one for each square of
128x128. Backward keeps the input, transposed, and an MLP's pre-activations in FP8. It rounds the
weights again, since a saved copy would stay in memory after FSDP has freed the gathered weight.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .blocks import (
    SQUARES,
    STRIPS,
    Blocks,
    Copies,
    add_product,
    copies_of,
    hidden_to_fp8,
    products,
    starts_of,
    sum_dtype,
    to_fp8,
)
from .dense import Dense
from .format import Backward, Keep, Layer, NormArguments, Rotating, Saved, Settings, registered


def _needs(wanted: Sequence[Layer], wants_input: bool) -> tuple[bool, bool, bool]:
    """Whether backward needs the outputs' gradient as it is, transposed, and summed over rows."""
    return wants_input, any(x.weight for x in wanted), any(x.bias for x in wanted)


class Fp8Backward:
    def __init__(
        self,
        layers: Sequence[Layer],
        grads: Any,
        wanted: Sequence[Layer],
        wants_input: bool,
        settings: Settings,
    ) -> None:
        """`grads` is each output's gradient, or the `Copies` of them all in FP8."""
        self.count, self.settings, self.given = len(layers), settings, grads
        self.used = [
            i for i in range(self.count) if isinstance(grads, Copies) or grads[i] is not None
        ]
        self.weights = [layers[i].weight for i in self.used]
        self.wanted = [wanted[i] for i in self.used]
        self.needs = _needs(self.wanted, wants_input)

    @functools.cached_property
    def grad(self) -> Copies:
        if isinstance(self.given, Copies):
            return self.given
        plain, transposed, sums = self.needs
        grads = [self.given[i] for i in self.used]
        return to_fp8(grads, STRIPS * plain, STRIPS * transposed, sums=sums)

    def grad_input(self, dtype: torch.dtype, addend: Tensor | None) -> Tensor:
        joined = to_fp8(self.weights, 0, SQUARES, stacks=True).transposed
        weight = joined.rows(0, self.weights[0].size(1))
        return products(self.grad.plain, [weight], dtype, (), addend, self.settings.config)[0]

    def grad_layers(self, input: Saved, saved: Saved, totals: Sequence[Layer]) -> list[Layer]:
        widths = [weight.size(0) for weight in self.weights]
        spans, dtypes = (
            list(zip(starts_of(widths), widths, strict=True)),
            {x.weight for x in self.wanted},
        )

        def operands(first: int, count: int) -> tuple[Blocks, Blocks]:
            values: Any = input
            right = Blocks(values[0], values[1], SQUARES).rows(0, self.weights[0].size(1))
            return self.grad.transposed.rows(first, count), right

        def grad_weight(first: int, count: int, dtype: torch.dtype) -> Tensor:
            left, right = operands(first, count)
            return products(left, [right], dtype, config="")[0]

        given = {i: totals[i].weight for i in self.used}
        fitting = {i: x for i, x in given.items() if x is not None and x.is_contiguous()}
        # With totals, a GEMM that adds to each takes fewer launches than one GEMM and then sums.
        is_one_gemm = len(spans) > 1 and len(dtypes) == 1 and self.needs[1] and not fitting
        joined: Any = grad_weight(0, sum(spans[-1]), dtypes.pop()) if is_one_gemm else None
        sums: Any = self.grad.sums.sum(0) if self.needs[2] else None
        found = [Layer(None, scale=None)] * self.count
        for i, wanted, (first, count) in zip(self.used, self.wanted, spans, strict=True):
            if i in fitting:
                add_product(fitting[i], *operands(first, count))
                weight = None
            elif is_one_gemm:
                weight = joined[first : first + count]
            else:
                weight = wanted.weight and grad_weight(first, count, wanted.weight)
            found[i] = Layer(weight, wanted.bias and sums[first : first + count], scale=None)
        return found

    def through_activation(
        self, first: Sequence[Layer], wanted: Sequence[Layer], wants_input: bool, saved: Saved
    ) -> tuple[Backward | None, Saved]:
        settings = self.settings
        grad_hidden = self.grad_input(settings.dtype, None) if self.needs[0] else None
        *results, hidden, hidden_scales = torch.ops.torchlass.hidden_gradients_to_fp8.default(
            grad_hidden, saved, settings.activation, *_needs(wanted, wants_input), self.needs[1]
        )
        grads = copies_of(results, STRIPS, STRIPS)
        inner = Fp8Backward(first, grads, wanted, wants_input, settings) if self.needs[0] else None
        return inner, (hidden, hidden_scales)


class Fp8(Dense):
    name = "fp8"
    # The input is kept only in FP8, and an adapter stays in 16 bits.
    has_second_derivative = saves_plain_input = takes_adapters = False
    has_few_rows = False

    def load(self, layers: Sequence[Layer], settings: Settings) -> tuple[Sequence[Layer], Saved]:
        return layers, ()

    def read(
        self, input: Tensor, norm: NormArguments | None, settings: Settings, saves: bool
    ) -> tuple[Any, Tensor | None, Saved]:
        transposed, statistics = SQUARES * saves, None
        if norm is None:
            copies = to_fp8([input], STRIPS, transposed)
        else:
            operator = torch.ops.torchlass.normed_to_fp8.default
            *results, statistics = operator(input, *norm, settings.dtype, transposed)
            copies = copies_of(results, STRIPS, transposed)
        return copies.plain, statistics, copies.transposed[:2]

    def project(
        self, operand: Any, layers: Sequence[Layer], residual: Tensor | None, settings: Settings
    ) -> tuple[Sequence[Tensor], Saved]:
        weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
        rounded = to_fp8(weights, SQUARES, stacks=True).plain.parts([w.size(0) for w in weights])
        dtype = sum_dtype(settings.dtype, residual)
        return products(operand, rounded, dtype, biases, residual, settings.config), ()

    def activate(
        self, operand: Any, layers: Sequence[Layer], last: Layer, settings: Settings, keep: Keep
    ) -> tuple[Any, Saved]:
        pre, _ = self.project(operand, layers, None, settings)
        hidden, kept = hidden_to_fp8(pre, settings.activation, keep is not Keep.NOTHING)
        return hidden, tuple(kept)

    def few_rows(
        self,
        input: Tensor,
        norm: NormArguments,
        layers: Sequence[Layer],
        activation: str,
        rotating: Rotating,
    ) -> Sequence[Tensor] | None:
        return None

    def backward(
        self,
        layers: Sequence[Layer],
        grads: Sequence[Tensor | None],
        wanted: Sequence[Layer],
        wants_input: bool,
        settings: Settings,
    ) -> Backward:
        return Fp8Backward(layers, grads, wanted, wants_input, settings)


FP8 = registered(Fp8())
