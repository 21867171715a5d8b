"""A layer of gated experts as two grouped GEMMs, and its backward as four.

An adapter is a second segment along K of its weight's GEMMs: `[x, low] @ [weight, up].T`, where
`low` is `x @ down.T`. In backward, `up` and `down` change places.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.internals import count_dispatch_modes
from ..._runtime.native import binding
from ..block.nodes import applier, differentiate, is_recorded, needs_composition, totals_of
from ..linear import matmul
from .composed import Adapters, Experts, LowRank, composed_layer
from .gate import Gate
from .grouped import multiply
from .unsorted import run_unsorted, suits_unsorted

# The first GEMM gathers its own rows if the hidden layer is no wider than this, or if the experts
# have this few rows on average, so that reading the weights takes all the time. Otherwise a pass
# copies the rows first, since gathering is slower than TMA and each row meets many tiles.
WIDEST_GATHERING, FEW_ROWS = 1024, 64
# TMA needs this many rows of memory before the pre-activations (`epilogue/group_window.h`), and
# gains from as many after the hidden rows.
_SPARE_ROWS = binding.window_rows() if binding else 0
_ARGUMENTS = (
    "Tensor input, Tensor weights, Tensor first_weight, Tensor last_weight, Tensor? first_bias, "
    "Tensor? last_bias, Tensor? first_up, Tensor? first_down, Tensor? last_up, Tensor? last_down, "
    "Tensor indices, str activation, float? limit, float offset, bool interleaved, "
    "bool is_transposed, str config"
)
# The arguments before `indices` have gradients.
_LEAVES = 10


class _Layer(NamedTuple):
    """The arguments of both operators."""

    input: Tensor
    weights: Tensor
    experts: Experts
    adapters: Adapters
    indices: Tensor
    gate: Gate
    # Whether the weights were given as `[experts, inputs, outputs]`. `experts` has them as usual.
    is_transposed: bool
    config: str

    @staticmethod
    def of(arguments: Sequence[Any]) -> "_Layer":
        indices, *settings, is_transposed, config = arguments[_LEAVES:]
        experts, gate = Experts._make(arguments[2:6]), Gate._make(settings)
        experts = experts.transposed() if is_transposed else experts
        adapters = Adapters.of(*arguments[6:_LEAVES])
        return _Layer(
            arguments[0], arguments[1], experts, adapters, indices, gate, is_transposed, config
        )

    @property
    def gates_in_epilogue(self) -> bool:
        return self.gate.is_plain and not self.is_transposed

    def launch(
        self,
        family: str,
        operands: Sequence[Tensor],
        ends: Tensor,
        outputs: Sequence[Tensor | None],
        *,
        bias: Tensor | None = None,
        picks: Tensor | None = None,
        columns: Sequence[Tensor] = (),
        sources: Sequence[Tensor] = (),
    ) -> list[Tensor]:
        """`operands` are each segment's a and then its bs."""
        activation = "" if family == "grouped" else self.gate.activation
        given = outputs, [bias], columns, sources, activation, self.config
        sums: list[Tensor] = binding.grouped_gemm(family, operands, ends, picks, *given)
        return sums

    def product(self, operands: Sequence[Tensor], ends: Tensor) -> Tensor:
        output = operands[0].new_empty(operands[0].size(0), operands[1].size(1))
        self.launch("grouped", operands, ends, [output])
        return output

    def operands(
        self, rows: Tensor, weight: Tensor, adapter: LowRank | None, low: Any, ends: Tensor
    ) -> list[Tensor]:
        """The operands of one layer's GEMM. With an adapter, it first computes `low` in place."""
        if adapter is None:
            return [rows, weight]
        self.launch("grouped", [rows, adapter.down], ends, [low])
        return [rows, weight, low, adapter.up]

    def backward_operands(
        self, grads: Tensor, weight: Tensor, adapter: LowRank | None, ends: Tensor
    ) -> list[Tensor]:
        """The operands for a layer's input gradient. With an adapter, the third is `low`'s."""
        if adapter is None:
            return [grads, weight.mT]
        return [grads, weight.mT, self.product([grads, adapter.up.mT], ends), adapter.down.mT]

    def split(self, lows: Tensor) -> Sequence[Any]:
        """Each adapter's `low`."""
        return lows.split(self.adapters.ranks(), 1) if any(self.adapters) else (None, None)


def _write_hidden(
    layer: _Layer, hidden: Tensor, pre: Tensor | None, low: Tensor | None, sorting: list[Tensor]
) -> None:
    (ends, slots, _, sources), (count, width) = sorting, hidden.shape
    input, (weight, _, bias, _), adapter = layer.input, layer.experts, layer.adapters.first
    is_fused = bias is None and layer.gates_in_epilogue
    gathers = width <= WIDEST_GATHERING or count <= FEW_ROWS * weight.size(0)
    # An adapter's down reads the rows too.
    picks = sources if gathers and is_fused and adapter is None else None
    rows = binding.spread_tokens(input, slots) if picks is None else input
    operands = layer.operands(rows, weight, adapter, low, ends)
    if not is_fused:
        pre = input.new_empty(count, 2 * width) if pre is None else pre
        layer.launch("grouped", operands, ends, [pre], bias=bias)
        layer.gate.run(pre, hidden)
        return
    layer.launch(
        "grouped_gated" if picks is None else "gathered_gated",
        [part for x in operands for part in (x.chunk(2, 1) if x.dim() == 3 else [x])],
        ends,
        [hidden] if pre is None else [hidden, *pre.chunk(2, 1)],
        picks=picks,
    )


def _empty_kept(layer: _Layer, keeps: bool) -> tuple[Tensor, Tensor]:
    """Empty tensors for the pre-activations, and for the adapters' `low` side by side."""
    count, width = layer.indices.numel(), layer.experts.first_weight.size(1)
    empty = layer.input.new_empty
    return empty(_SPARE_ROWS + count if keeps else 0, width), empty(
        count, sum(layer.adapters.ranks())
    )


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the pre-activations if `keeps` asks for them, and the adapters' `low`."""
    layer, (keeps, *terms) = _Layer.of(arguments[:-3]), arguments[-3:]
    input, weights, experts, adapters, indices, gate, _, config = layer
    (_, features, width), count = experts.last_weight.shape, indices.numel()
    addends = [term for term in terms if term is not None]
    pre, lows = _empty_kept(layer, keeps)
    is_plain = gate.is_plain and not (keeps or config or any(adapters))
    if is_plain and suits_unsorted(indices, *experts[:2]):
        output = run_unsorted(input, weights, *experts, indices, gate.activation)
        return binding.combine_slots(output, None, None, addends) if addends else output, pre, lows
    sorting = ends, slots, _, _ = binding.sort_choices(indices, experts.last_weight.size(0))
    hidden, (first_low, last_low) = input.new_empty(count + _SPARE_ROWS, width), layer.split(lows)
    _write_hidden(layer, hidden[:count], pre[_SPARE_ROWS:] if keeps else None, first_low, sorting)
    rows = input.new_empty(count, features)
    operands = layer.operands(hidden, experts.last_weight, adapters.last, last_low, ends)
    layer.launch("grouped", operands, ends, [rows], bias=experts.last_bias)
    return binding.combine_slots(rows, slots, weights, addends), pre, lows


# The output has the shape and the dtype of the last term that is added to it, if there is one.
_forward_operator = torch.library.custom_op(
    "torchlass::expert_layer",
    _forward,
    mutates_args=(),
    schema=f"({_ARGUMENTS}, bool keeps, Tensor? addend, Tensor? residual) "
    "-> (Tensor, Tensor, Tensor)",
)


@_forward_operator.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    layer, (keeps, *terms) = _Layer.of(arguments[:-3]), arguments[-3:]
    *_, like = (tensor for tensor in (layer.input, *terms) if tensor is not None)
    return like.new_empty(like.shape), *_empty_kept(layer, keeps)


def _through_gate(
    layer: _Layer, operands: list[Tensor], pre: Tensor, by_slot: Tensor, ends: Tensor, wants: bool
) -> tuple[Tensor, Tensor, Any]:
    """The gradients of `pre` and of each slot's weight.

    Also the hidden rows times those weights, if it `wants` them.
    """
    if not layer.gates_in_epilogue:
        hidden = layer.product(operands, ends)
        of_pre, of_slots = layer.gate.run(pre, hidden, by_slot)
        return of_pre, of_slots, hidden
    of_pre = torch.empty_like(pre)
    weighted_hidden = pre.new_empty(pre.size(0), pre.size(1) // 2) if wants else None
    (of_slots,) = layer.launch(
        "grouped_gated_gradient",
        operands,
        ends,
        [*of_pre.chunk(2, 1), weighted_hidden],
        columns=[by_slot],
        sources=pre.chunk(2, 1),
    )
    return of_pre, of_slots, weighted_hidden


def _gradients(
    grad: Tensor,
    pre: Tensor,
    lows: Tensor,
    wanted: list[bool],
    *arguments: Any,
    totals: Sequence[Any] = (),
) -> list[Tensor]:
    """The wanted gradients, in the order of `_ARGUMENTS`. A weight's is added to its total."""
    layer = _Layer.of(arguments)
    input, weights, (first_weight, last_weight, _, last_bias), adapters, indices, *_ = layer
    ends, slots, order, _ = binding.sort_choices(indices, first_weight.size(0))
    by_slot, dtype = weights.flatten()[order].float(), input.dtype
    first_low, last_low = layer.split(lows)
    found: list[Any] = [*totals] or [None] * _LEAVES

    def summed(left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
        shape, sources = (ends.size(0), left.size(1), right.size(1)), [total] * (total is not None)
        sums = left.new_empty(shape) if total is None else total
        binding.grouped_gemm(
            "grouped_depth", [left.t(), right.t()], ends, None, [sums], [], [], sources, "", ""
        )
        return sums

    def of_weight(outputs: Tensor, inputs: Tensor, total: Tensor | None) -> Tensor:
        left, right = (inputs, outputs) if layer.is_transposed else (outputs, inputs)
        return summed(left, right, total)

    # Rows along K are copied, since gathering them anew at every step is slower.
    grads = binding.spread_tokens(grad, slots)
    operands = layer.backward_operands(grads, last_weight, adapters.last, ends)
    of_pre, of_slots, hidden = _through_gate(
        layer, operands, pre[_SPARE_ROWS:], by_slot, ends, wanted[3] or wanted[9]
    )
    if wanted[1]:
        of_weights = of_slots[slots.clamp(min=0)]
        if last_bias is not None:
            of_biases = matmul(grad, last_bias.t(), out_dtype=torch.float32)
            of_weights += of_biases.gather(1, indices.long().clamp(0, last_bias.size(0) - 1))
        found[1] = torch.where(slots >= 0, of_weights, 0).to(weights.dtype)
    if wanted[3]:
        found[3] = of_weight(grads, hidden, found[3])
    if wanted[5]:
        # Each float32 routing weight is split into two 16-bit pieces, which cost no more than one.
        high = by_slot.to(dtype)
        pieces = torch.nn.functional.pad(torch.stack((high, (by_slot - high).to(dtype)), 1), (0, 6))
        found[5] = multiply(pieces.t(), grads, ends, None, torch.float32, "").sum(1).to(dtype)
    if wanted[8]:
        found[8] = summed(grads, (last_low * by_slot.unsqueeze(1)).to(dtype))
    if wanted[9]:
        found[9] = summed(operands[2], hidden)
    del grads, hidden, operands

    if wanted[0] or wanted[7]:
        operands = layer.backward_operands(of_pre, first_weight, adapters.first, ends)
    if wanted[2] or wanted[7]:
        rows = binding.spread_tokens(input, slots)
        found[2] = of_weight(of_pre, rows, found[2]) if wanted[2] else None
        found[7] = summed(operands[2], rows) if wanted[7] else None
        del rows
    if wanted[4]:
        found[4] = summed(input.new_ones(order.size(0), 8), of_pre)[:, 0].contiguous()
    if wanted[6]:
        found[6] = summed(of_pre, first_low)
    if wanted[0]:
        found[0] = binding.combine_slots(layer.product(operands, ends), slots, None, [])
    return [gradient for gradient in found if gradient is not None]


_gradients_operator = torch.library.custom_op(
    "torchlass::expert_layer_gradients",
    _gradients,
    mutates_args=(),
    schema=f"(Tensor grad, Tensor pre, Tensor lows, bool[] wanted, {_ARGUMENTS}) -> Tensor[]",
)


@_gradients_operator.register_fake
def _(grad: Tensor, pre: Tensor, lows: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    return [
        t.new_empty(t.shape) for t, is_wanted in zip(arguments, wanted, strict=False) if is_wanted
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[1:], *inputs[: _LEAVES + 1])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.settings, ctx.kept = inputs[_LEAVES + 1 : -3], inputs[-3]
    ctx.shapes = [None if term is None else term.shape for term in inputs[-2:]]


def _weights_totals(ctx: Any, dtype: torch.dtype) -> list[Tensor | None]:
    """Each argument's `.grad` that backward may add to, or None. Only two weights have one."""
    totals = totals_of(ctx, [dtype if is_wanted else None for is_wanted in ctx.needs_input_grad])
    fitting = [x if x is not None and x.is_contiguous() else None for x in totals[2:4]]
    return [None, None, *(fitting or (None, None)), *[None] * (_LEAVES - 4)]


def _own_gradients(ctx: Any, given: Tensor) -> Sequence[Tensor | None]:
    (pre, lows, *tensors, indices), wanted = ctx.saved_tensors, list(ctx.needs_input_grad[:_LEAVES])
    if not any(wanted):
        return [None] * _LEAVES
    grad = given.reshape(tensors[0].shape).to(tensors[0].dtype)
    # A program that was traced with frozen tensors has kept nothing.
    if needs_composition([grad]) or not ctx.kept:

        def composition(*views: Any) -> list[Tensor]:
            layer = _Layer.of((*views, indices, *ctx.settings))
            input, weights, experts, adapters, _, gate, *_ = layer
            return [composed_layer(input, indices, weights, experts, gate.in_torch, adapters)]

        return differentiate(composition, tensors, wanted, [grad])
    arguments: Any = grad, pre, lows, wanted, *tensors, indices, *ctx.settings
    totals = _weights_totals(ctx, grad.dtype)
    # Nothing is tracing where there is a total, and the operator may not write to one.
    adds = any(total is not None for total in totals)
    found = iter(_gradients(*arguments, totals=totals) if adds else _gradients_operator(*arguments))
    gradients = [next(found) if is_wanted else None for is_wanted in wanted]
    return [x if total is None else None for x, total in zip(gradients, totals, strict=True)]


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad
    if grad is None:
        return (None,) * len(wanted)
    terms = zip(ctx.shapes, wanted[-2:], strict=True)
    # A leaf would take a new view as its `.grad`, and share that memory with the other term's.
    of_terms = [
        (grad if grad.shape == shape else grad.reshape(shape)) if is_wanted else None
        for shape, is_wanted in terms
    ]
    return *_own_gradients(ctx, grad), *[None] * (len(wanted) - _LEAVES - 2), *of_terms


_forward_operator.register_autograd(_backward, setup_context=_save)


class _Node(torch.autograd.Function):
    """A quicker node for eager calls. The operator's own reads its schema for each argument."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        outputs = _forward_operator(*arguments)
        _save(ctx, arguments, outputs)
        return outputs

    backward = staticmethod(_backward)


_apply = applier(_Node)


def fused_layer(
    input: Tensor,
    indices: Tensor,
    weights: Tensor,
    experts: Experts,
    adapters: Adapters,
    gate: Gate,
    is_transposed: bool,
    config: str,
    addends: Sequence[Tensor],
) -> Tensor:
    leaves = input, weights, *experts, *adapters.factors()
    keeps = is_recorded(leaves)
    run: Any = _forward_operator
    if type(input) is Tensor and not (torch.compiler.is_compiling() or count_dispatch_modes()):
        # Decoding is bound by the host, so it skips the operator unless something may be tracing.
        run = _apply if keeps or is_recorded(addends) else _forward
    terms = (None, None, *addends)[-2:]
    arguments = *leaves, indices, *gate, is_transposed, config, keeps, *terms
    output: Tensor = run(*arguments)[0]
    return output
