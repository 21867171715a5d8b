"""A layer of experts with low-rank adapters, which are never added to the weights.

It is two halves with the gate between them. The first takes tokens to sorted rows, and the last
takes those back to tokens. So the backward of each is the other's forward, with transposed weights.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.flags import config_prefix
from ..._runtime.native import binding
from ..._runtime.routing import fallback_reason
from ..block.nodes import autocast_dtype, differentiate, needs_composition
from .composed import (
    Adapters,
    Experts,
    LowRank,
    composed_layer,
    rows_by_token,
    sorted_rows,
    with_adapter,
)
from .fused import fake_gradients
from .grouped import grouped_mm, has_grouped_kernels, multiply
from .sorting import Sorting, sort_choices

_ARGUMENTS = (
    "Tensor input, Tensor weight, Tensor? up, Tensor? down, Tensor ends, Tensor slots, "
    "Tensor order, str half, str config"
)


class _Tokens:
    """A matrix with a row for each token. The `composed_` methods can be differentiated."""

    def length(self, sorting: Sorting) -> int:
        return sorting.slots.size(0)

    def read(self, matrix: Tensor, sorting: Sorting) -> Tensor:
        rows: Tensor = binding.spread_tokens(matrix, sorting.slots)
        return rows

    def total(self, terms: list[Tensor], sorting: Sorting) -> Tensor:
        """Adding them as sorted rows would move `top_k` times as much."""
        sums: list[Tensor] = [
            binding.combine_slots(term, sorting.slots, None, []) for term in terms
        ]
        return functools.reduce(Tensor.add_, sums)

    def composed_read(self, matrix: Tensor, sorting: Sorting) -> Tensor:
        return sorted_rows(matrix, sorting.order, sorting.slots.size(1))

    def composed_total(self, rows: Tensor, sorting: Sorting) -> Tensor:
        return rows_by_token(rows, sorting.order, *sorting.slots.shape).sum(1)


class _Rows:
    """A matrix with a row for each choice, in the order of the experts."""

    def length(self, sorting: Sorting) -> int:
        return sorting.slots.numel()

    def read(self, matrix: Tensor, sorting: Sorting) -> Tensor:
        return matrix.contiguous()

    def total(self, terms: list[Tensor], sorting: Sorting) -> Tensor:
        """The gate also reads the rows of choices that name no expert."""
        rows = functools.reduce(Tensor.add_, terms)
        binding.zero_rows_past(rows, sorting.ends)
        return rows

    def composed_read(self, matrix: Tensor, sorting: Sorting) -> Tensor:
        return matrix

    def composed_total(self, rows: Tensor, sorting: Sorting) -> Tensor:
        return rows


# Each half's input and output.
_SIDES: dict[str, tuple[_Tokens | _Rows, _Tokens | _Rows]] = {
    "first": (_Tokens(), _Rows()),
    "last": (_Rows(), _Tokens()),
}


class _Half(NamedTuple):
    """The arguments of both operators."""

    input: Tensor
    weight: Tensor
    up: Any
    down: Any
    ends: Tensor
    slots: Tensor
    order: Tensor
    name: str
    config: str

    def sorting(self) -> Sorting:
        return Sorting(self.ends, self.slots, self.order)

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        return multiply(a, b, self.ends, None, a.dtype, self.config if b.dim() == 3 else "")

    def composed(self) -> Tensor:
        (source, target), sorting = _SIDES[self.name], self.sorting()
        rows = source.composed_read(self.input, sorting)
        adapter = None if self.up is None else LowRank(self.up, self.down)
        outputs = grouped_mm(rows, self.weight.mT, offs=self.ends)
        return target.composed_total(with_adapter(outputs, adapter, rows, self.ends), sorting)


@torch.library.custom_op(
    "torchlass::adapted_experts", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)"
)
def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The half's output, and that of its adapter's down."""
    half = _Half(*arguments)
    (source, target), sorting = _SIDES[half.name], half.sorting()
    rows = source.read(half.input, sorting)
    terms, low = [half.product(rows, half.weight.mT)], rows.new_empty(rows.size(0), 0)
    if half.up is not None:
        low = half.product(rows, half.down.mT)
        terms.append(half.product(low, half.up.mT))
    return target.total(terms, sorting), low


@_forward.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    half = _Half(*arguments)
    length, rank = _SIDES[half.name][1].length(half.sorting()), 0
    if half.up is not None:
        rank = half.up.size(2)
    empty = half.input.new_empty
    return empty(length, half.weight.size(1)), empty(half.slots.numel(), rank)


@torch.library.custom_op(
    "torchlass::adapted_expert_gradients",
    mutates_args=(),
    schema=f"(Tensor grad, Tensor low, bool[] wanted, {_ARGUMENTS}) -> Tensor[]",
)
def _gradients(grad: Tensor, low: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    """Those that are wanted, in the order of the arguments."""
    half, (wants_input, wants_weight, _, wants_down) = _Half(*arguments), wanted
    (source, target), sorting = _SIDES[half.name], half.sorting()
    grads, found = target.read(grad, sorting), []
    needs_low = half.up is not None and (wants_input or wants_down)
    of_low: Any = half.product(grads, half.up) if needs_low else None
    if wants_input:
        pairs = [(grads, half.weight), (of_low, half.down)][: 1 + needs_low]
        found.append(source.total([half.product(*pair) for pair in pairs], sorting))
    rows: Any = source.read(half.input, sorting) if wants_weight or wants_down else None
    factors = (grads, rows), (grads, low), (of_low, rows)
    for (left, right), is_wanted in zip(factors, wanted[1:], strict=True):
        if is_wanted:
            found.append(half.product(left.t(), right))
    return found


_gradients.register_fake(fake_gradients)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[:7])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.settings = inputs[7:]


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    (low, *tensors), wanted = ctx.saved_tensors, list(ctx.needs_input_grad[:4])
    if grad is None:
        return (None,) * 9
    if needs_composition([grad]):

        def composition(*factors: Any) -> list[Tensor]:
            return [_Half._make((*factors, *tensors[4:], *ctx.settings)).composed()]

        return *differentiate(composition, tensors[:4], wanted, [grad]), *[None] * 5
    found = iter(_gradients(grad, low, wanted, *tensors, *ctx.settings))
    return *(next(found) if is_wanted else None for is_wanted in wanted), *[None] * 5


_forward.register_autograd(_backward, setup_context=_save)


def adapted_layer(
    input: Tensor,
    indices: Tensor,
    weights: Tensor,
    experts: Experts,
    between: Callable[[Tensor], Tensor],
    adapters: Adapters,
) -> Tensor:
    """`composed_layer`, in fewer launches where there are kernels for that."""
    dtype, factors = autocast_dtype(input) or input.dtype, adapters.tensors()
    cast = input.to(dtype)
    if (
        fallback_reason(cast, indices, weights, *experts, *factors)
        or not has_grouped_kernels(cast)
        or any(factor.dtype is not dtype for factor in factors)
        or experts.first_bias is not None
        or input.size(1) % 8
        or indices.numel() * experts.last_weight.numel() == 0
    ):
        return composed_layer(input, indices, weights, experts, between, adapters)
    sorting = Sorting(*sort_choices(indices, experts.first_weight.size(0)))

    def run(name: str, input: Tensor, weight: Tensor, adapter: LowRank | None) -> Tensor:
        up, down = (None, None) if adapter is None else adapter
        output: Tensor = _forward(
            input, weight.to(dtype), up, down, *sorting, name, config_prefix()
        )[0]
        return output

    hidden = between(run("first", cast, experts.first_weight, adapters.first))
    # The routing weights go in here, where the rows are narrower than the outputs.
    weighted = hidden * weights.flatten().gather(0, sorting.order).unsqueeze(1)
    return run("last", weighted.to(dtype), experts.last_weight, adapters.last)
