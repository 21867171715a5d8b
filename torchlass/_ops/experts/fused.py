"""A layer of gated experts as two grouped GEMMs, and its backward as four."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.internals import count_dispatch_modes
from ..._runtime.native import binding
from ..block.nodes import differentiate, is_recorded, needs_composition, totals_of
from ..linear import matmul
from .composed import Experts, composed_layer
from .gate import Gate
from .grouped import multiply
from .unsorted import run_unsorted, suits_unsorted

# Loads that gather are slower than TMA, so rows that meet many tiles of weights are copied first.
# With few rows for each expert, only reading the weights takes time.
WIDEST_GATHERING, FEW_ROWS = 1024, 64
# TMA needs this much room before the pre-activations, and gains from it after the hidden rows.
_LEAD = binding.window_rows() if binding else 0
_ARGUMENTS = (
    "Tensor input, Tensor weights, Tensor first_weight, Tensor last_weight, Tensor? first_bias, "
    "Tensor? last_bias, Tensor indices, str activation, float? limit, float offset, "
    "bool interleaved, bool is_transposed, str config"
)


class _Layer(NamedTuple):
    """The arguments of both operators."""

    input: Tensor
    weights: Tensor
    experts: Experts
    indices: Tensor
    gate: Gate
    # Whether the weights were given as `[experts, inputs, outputs]`. `experts` has them as usual.
    is_transposed: bool
    config: str

    @staticmethod
    def of(arguments: Sequence[Any]) -> "_Layer":
        (input, weights), (indices, *settings, is_transposed, config) = arguments[:2], arguments[6:]
        experts = Experts._make(arguments[2:6])
        experts = experts.transposed() if is_transposed else experts
        return _Layer(input, weights, experts, indices, Gate._make(settings), is_transposed, config)

    @property
    def gates_in_epilogue(self) -> bool:
        return self.gate.is_plain and not self.is_transposed

    def product(self, a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
        return multiply(a, b, ends, None, a.dtype, self.config)

    def write_product(
        self, out: Tensor, rows: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor
    ) -> None:
        binding.grouped_gemm(
            "grouped", rows, [weight], ends, None, [out], [bias], [], [], "", self.config
        )


def _write_hidden(layer: _Layer, hidden: Tensor, pre: Tensor | None, sorting: list[Tensor]) -> None:
    (ends, slots, _, sources), (count, width) = sorting, hidden.shape
    input, (weight, _, bias, _) = layer.input, layer.experts
    if bias is not None or not layer.gates_in_epilogue:
        pre = input.new_empty(count, 2 * width) if pre is None else pre
        layer.write_product(pre, binding.spread_tokens(input, slots), weight, bias, ends)
        layer.gate.run(pre, hidden)
        return
    gathers = width <= WIDEST_GATHERING or count <= FEW_ROWS * weight.size(0)
    binding.grouped_gemm(
        "gathered_gated" if gathers else "grouped_gated",
        input if gathers else binding.spread_tokens(input, slots),
        weight.chunk(2, 1),
        ends,
        sources if gathers else None,
        [hidden] if pre is None else [hidden, *pre.chunk(2, 1)],
        [],
        [],
        [],
        layer.gate.activation,
        layer.config,
    )


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The output, and the pre-activations if `keeps` asks for them."""
    layer, (keeps, *terms) = _Layer.of(arguments[:-3]), arguments[-3:]
    input, weights, experts, indices, gate, _, config = layer
    (_, features, width), count = experts.last_weight.shape, indices.numel()
    addends = [term for term in terms if term is not None]
    pre = input.new_empty((_LEAD + count) * keeps, 2 * width)
    if not (keeps or config) and gate.is_plain and suits_unsorted(indices, *experts[:2]):
        output = run_unsorted(input, weights, *experts, indices, gate.activation)
        return binding.combine_slots(output, None, None, addends) if addends else output, pre
    sorting = ends, slots, _, _ = binding.sort_choices(indices, experts.last_weight.size(0))
    hidden = input.new_empty(count + _LEAD, width)
    _write_hidden(layer, hidden[:count], pre[_LEAD:] if keeps else None, sorting)
    rows = input.new_empty(count, features)
    layer.write_product(rows, hidden, experts.last_weight, experts.last_bias, ends)
    return binding.combine_slots(rows, slots, weights, addends), pre


# The output has the shape and the dtype of the last term that is added to it, if there is one.
_forward_operator = torch.library.custom_op(
    "torchlass::expert_layer",
    _forward,
    mutates_args=(),
    schema=f"({_ARGUMENTS}, bool keeps, Tensor? addend, Tensor? residual) -> (Tensor, Tensor)",
)


@_forward_operator.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    layer, (keeps, *terms) = _Layer.of(arguments[:-3]), arguments[-3:]
    *_, like = (tensor for tensor in (layer.input, *terms) if tensor is not None)
    rows, width = _LEAD + layer.weights.numel() if keeps else 0, layer.experts.first_weight.size(1)
    return like.new_empty(like.shape), layer.input.new_empty(rows, width)


def _through_gate(
    layer: _Layer, grads: Tensor, pre: Tensor, by_slot: Tensor, ends: Tensor, wants_hidden: bool
) -> tuple[Tensor, Tensor, Any]:
    """The gradients of `pre` and of each slot's weight, and the hidden rows times those weights."""
    weight = layer.experts.last_weight
    if not layer.gates_in_epilogue:
        hidden = layer.product(grads, weight, ends)
        of_pre, of_slots = layer.gate.run(pre, hidden, by_slot)
        return of_pre, of_slots, hidden
    of_pre = torch.empty_like(pre)
    weighted_hidden = pre.new_empty(pre.size(0), weight.size(2)) if wants_hidden else None
    (of_slots,) = binding.grouped_gemm(
        "grouped_gated_gradient",
        grads,
        [weight.mT],
        ends,
        None,
        [*of_pre.chunk(2, 1), weighted_hidden],
        [],
        [by_slot],
        pre.chunk(2, 1),
        layer.gate.activation,
        layer.config,
    )
    return of_pre, of_slots, weighted_hidden


def _gradients(
    grad: Tensor, pre: Tensor, wanted: list[bool], *arguments: Any, totals: Sequence[Any] = ()
) -> list[Tensor]:
    """Those that are wanted, in the order of the arguments. A weight's is added to its total."""
    layer = _Layer.of(arguments)
    input, weights, (first_weight, _, _, last_bias), indices, *_ = layer
    ends, slots, order, _ = binding.sort_choices(indices, first_weight.size(0))
    by_slot, dtype = weights.flatten()[order].float(), input.dtype
    found: list[Any] = [*totals] or [None] * 6

    def summed(left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
        shape, sources = (ends.size(0), left.size(1), right.size(1)), [total] * (total is not None)
        sums = left.new_empty(shape) if total is None else total
        binding.grouped_gemm(
            "grouped_depth", left.t(), [right.t()], ends, None, [sums], [], [], sources, "", ""
        )
        return sums

    def of_weight(outputs: Tensor, inputs: Tensor, total: Tensor | None) -> Tensor:
        left, right = (inputs, outputs) if layer.is_transposed else (outputs, inputs)
        return summed(left, right, total)

    # Rows along K are copied, since gathering them anew at every step is slower.
    grads = binding.spread_tokens(grad, slots)
    of_pre, of_slots, hidden = _through_gate(layer, grads, pre[_LEAD:], by_slot, ends, wanted[3])
    if wanted[1]:
        of_weights = of_slots[slots.clamp(min=0)]
        if last_bias is not None:
            of_biases = matmul(grad, last_bias.t(), out_dtype=torch.float32)
            of_weights += of_biases.gather(1, indices.long().clamp(0, last_bias.size(0) - 1))
        found[1] = torch.where(slots >= 0, of_weights, 0).to(weights.dtype)
    if wanted[3]:
        found[3] = of_weight(grads, hidden, found[3])
    if wanted[5]:
        # The weights go in as two pieces, which costs no more than one.
        high = by_slot.to(dtype)
        pieces = torch.nn.functional.pad(torch.stack((high, (by_slot - high).to(dtype)), 1), (0, 6))
        found[5] = multiply(pieces.t(), grads, ends, None, torch.float32, "").sum(1).to(dtype)
    del grads, hidden

    if wanted[2]:
        found[2] = of_weight(of_pre, binding.spread_tokens(input, slots), found[2])
    if wanted[4]:
        found[4] = summed(input.new_ones(order.size(0), 8), of_pre)[:, 0].contiguous()
    if wanted[0]:
        found[0] = binding.combine_slots(layer.product(of_pre, first_weight, ends), slots, None, [])
    return [gradient for gradient in found if gradient is not None]


_gradients_operator = torch.library.custom_op(
    "torchlass::expert_layer_gradients",
    _gradients,
    mutates_args=(),
    schema=f"(Tensor grad, Tensor pre, bool[] wanted, {_ARGUMENTS}) -> Tensor[]",
)


@_gradients_operator.register_fake
def fake_gradients(grad: Tensor, kept: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    return [
        t.new_empty(t.shape) for t, is_wanted in zip(arguments, wanted, strict=False) if is_wanted
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[:7])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.settings, ctx.kept = inputs[7:-3], inputs[-3]
    ctx.shapes = [None if term is None else term.shape for term in inputs[-2:]]


def _weights_totals(ctx: Any, dtype: torch.dtype) -> list[Tensor | None]:
    """For the first six arguments. Only the two weights' GEMMs can add to theirs."""
    totals = totals_of(ctx, [dtype if is_wanted else None for is_wanted in ctx.needs_input_grad])
    fitting = [x if x is not None and x.is_contiguous() else None for x in totals[2:4]]
    return [None, None, *(fitting or (None, None)), None, None]


def _own_gradients(ctx: Any, given: Tensor) -> Sequence[Tensor | None]:
    (pre, *tensors, indices), wanted = ctx.saved_tensors, list(ctx.needs_input_grad[:6])
    if not any(wanted):
        return [None] * 6
    grad = given.reshape(tensors[0].shape).to(tensors[0].dtype)
    # A program that was traced with frozen tensors has kept nothing.
    if needs_composition([grad]) or not ctx.kept:

        def composition(*views: Any) -> list[Tensor]:
            input, weights, experts, _, gate, *_ = _Layer.of((*views, indices, *ctx.settings))
            return [composed_layer(input, indices, weights, experts, gate.in_torch)]

        return differentiate(composition, tensors, wanted, [grad])
    arguments: Any = grad, pre, wanted, *tensors, indices, *ctx.settings
    totals = _weights_totals(ctx, grad.dtype)
    # Nothing is tracing where there is a total, and the operator may not write to one.
    adds = any(total is not None for total in totals)
    found = iter(_gradients(*arguments, totals=totals) if adds else _gradients_operator(*arguments))
    gradients = [next(found) if is_wanted else None for is_wanted in wanted]
    return [x if total is None else None for x, total in zip(gradients, totals, strict=True)]


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad
    if grad is None:
        return (None,) * len(wanted)
    terms = zip(ctx.shapes, wanted[-2:], strict=True)
    # A leaf would take a new view as its `.grad`, and share that memory with the other term's.
    of_terms = [
        (grad if grad.shape == shape else grad.reshape(shape)) if is_wanted else None
        for shape, is_wanted in terms
    ]
    return *_own_gradients(ctx, grad), *[None] * (len(wanted) - 8), *of_terms


_forward_operator.register_autograd(_backward, setup_context=_save)


def fused_layer(
    input: Tensor,
    indices: Tensor,
    weights: Tensor,
    experts: Experts,
    gate: Gate,
    is_transposed: bool,
    config: str,
    addends: Sequence[Tensor],
) -> Tensor:
    keeps = is_recorded((input, weights, *experts))
    # Decode's time is the host's, so it skips the operator unless something may be tracing.
    is_plain = not (
        keeps or is_recorded(addends) or torch.compiler.is_compiling() or count_dispatch_modes()
    )
    run = _forward if is_plain and type(input) is Tensor else _forward_operator
    terms = (None, None, *addends)[-2:]
    arguments = input, weights, *experts, indices, *gate, is_transposed, config, keeps, *terms
    output: Tensor = run(*arguments)[0]
    return output
