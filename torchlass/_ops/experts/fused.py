"""A layer of gated experts as two grouped GEMMs, and its backward as four."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime.activations import torch_activation
from ..._runtime.internals import count_dispatch_modes
from ..._runtime.native import binding
from ..block.nodes import differentiate, is_recorded, needs_composition
from ..linear import matmul
from .composed import Experts, composed_layer
from .grouped import multiply
from .unsorted import run_unsorted, suits_unsorted

# Loads that gather are slower than TMA, so rows that meet many tiles of weights are copied first.
# With few rows for each expert, only reading the weights takes time.
WIDEST_GATHERING, FEW_ROWS = 1024, 64
# TMA needs this much room before the pre-activations, and gains from it after the hidden rows.
_LEAD = binding.window_rows() if binding else 0
_ARGUMENTS = (
    "Tensor input, Tensor weights, Tensor first_weight, Tensor last_weight, Tensor? first_bias, "
    "Tensor? last_bias, Tensor indices, str activation, str config"
)


def gate_of(activation: str) -> Any:
    def gate(pre: Tensor) -> Tensor:
        gates, ups = pre.chunk(2, -1)
        return torch_activation(activation)(gates) * ups

    return gate


def _forward(input: Tensor, weights: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    """The output, and the pre-activations if the last argument asks for them."""
    first_weight, last_weight, first_bias, last_bias, indices, activation, config, keeps = arguments
    (experts, features, width), count = last_weight.shape, indices.numel()
    if not (keeps or config) and suits_unsorted(indices, first_weight, last_weight):
        return run_unsorted(input, weights, *arguments[:6]), input.new_empty(0, 2 * width)
    ends, slots, _, sources = binding.sort_choices(indices, experts)
    hidden = input.new_empty(count + _LEAD, width)
    pre = input.new_empty((_LEAD + count) * keeps, 2 * width)
    gathers = width <= WIDEST_GATHERING or count <= FEW_ROWS * experts
    binding.grouped_gemm(
        ("gathered_gated" if gathers else "grouped_gated") + "_biased" * (first_bias is not None),
        input if gathers else binding.spread_tokens(input, slots),
        first_weight.chunk(2, 1),
        ends,
        sources if gathers else None,
        [hidden[:count], *pre[_LEAD:].chunk(2, 1)] if keeps else [hidden[:count]],
        [] if first_bias is None else first_bias.chunk(2, 1),
        [],
        [],
        activation,
        config,
    )
    rows = input.new_empty(count, features)
    binding.grouped_gemm(
        "grouped", hidden, [last_weight], ends, None, [rows], [last_bias], [], [], "", config
    )
    return binding.combine_slots(rows, slots, weights), pre


_forward_operator = torch.library.custom_op(
    "torchlass::experts",
    _forward,
    mutates_args=(),
    schema=f"({_ARGUMENTS}, bool keeps) -> (Tensor, Tensor)",
)


@_forward_operator.register_fake
def _(input: Tensor, weights: Tensor, first_weight: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    rows = _LEAD + weights.numel() if others[-1] else 0
    return input.new_empty(input.shape), input.new_empty(rows, first_weight.size(1))


@torch.library.custom_op(
    "torchlass::expert_gradients",
    mutates_args=(),
    schema=f"(Tensor grad, Tensor pre, bool[] wanted, {_ARGUMENTS}) -> Tensor[]",
)
def _gradients(grad: Tensor, pre: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    """Those that are wanted, in the order of the arguments."""
    input, weights, first_weight, last_weight, _, last_bias, indices, activation, config = arguments
    ends, slots, order, _ = binding.sort_choices(indices, first_weight.size(0))
    by_slot, dtype = weights.flatten()[order].float(), input.dtype
    found: list[Any] = [None] * 6

    def summed(left: Tensor, right: Tensor) -> Tensor:
        sums = left.new_empty(ends.size(0), left.size(1), right.size(1))
        binding.grouped_gemm(
            "grouped_depth", left.t(), [right.t()], ends, None, [sums], [], [], [], "", ""
        )
        return sums

    # Rows along K are copied, since gathering them anew at every step is slower.
    grads, of_pre = binding.spread_tokens(grad, slots), torch.empty_like(pre[_LEAD:])
    weighted_hidden = input.new_empty(order.size(0), last_weight.size(2)) if wanted[3] else None
    (of_slots,) = binding.grouped_gemm(
        "grouped_gated_gradient",
        grads,
        [last_weight.mT],
        ends,
        None,
        [*of_pre.chunk(2, 1), weighted_hidden],
        [],
        [by_slot],
        pre[_LEAD:].chunk(2, 1),
        activation,
        config,
    )
    if wanted[1]:
        of_weights = of_slots[slots.clamp(min=0)]
        if last_bias is not None:
            of_biases = matmul(grad, last_bias.t(), out_dtype=torch.float32)
            of_weights += of_biases.gather(1, indices.long().clamp(0, last_bias.size(0) - 1))
        found[1] = torch.where(slots >= 0, of_weights, 0).to(weights.dtype)
    if weighted_hidden is not None:
        found[3] = summed(grads, weighted_hidden)
    if wanted[5]:
        # The weights go in as two pieces, which costs no more than one.
        high = by_slot.to(dtype)
        pieces = torch.nn.functional.pad(torch.stack((high, (by_slot - high).to(dtype)), 1), (0, 6))
        found[5] = multiply(pieces.t(), grads, ends, None, torch.float32, "").sum(1).to(dtype)
    del grads, weighted_hidden

    if wanted[2]:
        found[2] = summed(of_pre, binding.spread_tokens(input, slots))
    if wanted[4]:
        found[4] = summed(input.new_ones(order.size(0), 8), of_pre)[:, 0].contiguous()
    if wanted[0]:
        found[0] = binding.combine_slots(
            multiply(of_pre, first_weight, ends, None, dtype, config), slots, None
        )
    return [gradient for gradient in found if gradient is not None]


@_gradients.register_fake
def fake_gradients(grad: Tensor, kept: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    return [
        t.new_empty(t.shape) for t, is_wanted in zip(arguments, wanted, strict=False) if is_wanted
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[:7])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.settings, ctx.kept = inputs[7:9], inputs[9]


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    (pre, *tensors, indices), wanted = ctx.saved_tensors, list(ctx.needs_input_grad[:6])
    if grad is None:
        return (None,) * 10
    # A program that was traced with frozen tensors has kept nothing.
    if needs_composition([grad]) or not ctx.kept:

        def composition(input: Tensor, weights: Tensor, *experts: Any) -> list[Tensor]:
            return [
                composed_layer(input, indices, weights, Experts(*experts), gate_of(ctx.settings[0]))
            ]

        return *differentiate(composition, tensors, wanted, [grad]), *[None] * 4
    found = iter(_gradients(grad, pre, wanted, *tensors, indices, *ctx.settings))
    return *(next(found) if is_wanted else None for is_wanted in wanted), *[None] * 4


_forward_operator.register_autograd(_backward, setup_context=_save)


def fused_layer(
    input: Tensor, indices: Tensor, weights: Tensor, experts: Experts, activation: str, config: str
) -> Tensor:
    keeps = is_recorded((input, weights, *experts))
    # Decode's time is the host's, so it skips the operator unless something may be tracing.
    is_plain = not (keeps or torch.compiler.is_compiling() or count_dispatch_modes())
    run = _forward if is_plain and type(input) is Tensor else _forward_operator
    output: Tensor = run(input, weights, *experts, indices, activation, config, keeps)[0]
    return output
