"""The autograd node of a `Branch`. It decides what to save, and leaves the GEMMs to the format.

Most branches of plain weights have a quicker one, in `csrc/torch/branch.h`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ..._runtime.native import binding
from ..._weights.dense import DENSE
from ..._weights.format import (
    MAX_LAYERS,
    Gradients,
    Keep,
    Layer,
    Saved,
    Settings,
    WeightFormat,
    as_layer,
)
from .composed import composed_hidden, composed_layer
from .nodes import applier, differentiate, gradient_dtypes, needs_composition, totals_of
from .norm import Norm

# The node's arguments are the input, the residual, the norm's weight and bias, and then the fields
# of each layer.
_OWN, _FIELDS = 4, len(Layer._fields)
_WEIGHTS, _SCALES = slice(_OWN, None, _FIELDS), slice(_OWN + _FIELDS - 1, None, _FIELDS)
_NO_TOTALS = [Layer(None)] * MAX_LAYERS

# Stands for a residual that is the input itself. Passing that tensor twice would give it two edges,
# and compiled autograd needs a gradient along each.
THE_INPUT = object()


@dataclass(frozen=True, kw_only=True)
class Parts(Settings):
    format: WeightFormat
    # Epsilon, the offset of the weight, and whether it takes the mean away.
    norm: tuple[float, float, bool] | None = None
    # Whether an alias of the input follows the outputs. Its gradient is added in this node's own
    # kernels, where autograd would take a pass to add it.
    forks: bool = False
    # Whether backward runs an MLP's first layers again, so that no hidden tensor is kept.
    recomputes: bool = False
    # Whether the node is recorded only for its backward, so that its last GEMM is left out.
    is_output_unread: bool = False


class _Unpacked(NamedTuple):
    """What forward has saved."""

    # The input is None or a stand-in unless `ctx.has_input`, and the residual is None.
    arguments: list[Any]
    statistics: Any
    copies: Saved
    of_input: Saved
    of_first: Saved
    of_last: Saved

    @property
    def layers(self) -> list[Layer]:
        return _layers_in(self.arguments)


def _layers_in(arguments: Sequence[Any]) -> list[Layer]:
    return [as_layer(arguments[i : i + _FIELDS]) for i in range(_OWN, len(arguments), _FIELDS)]


class _StandIn(torch.autograd.Function):
    """It takes no memory, and passes its gradient on to a tensor that need not be kept."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.new_empty_strided(tensor.shape, [0] * tensor.dim())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _BranchNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Parts, given: list[Layer], *arguments: Any) -> tuple[Tensor, ...]:
        input, residual, weight, bias = arguments[:_OWN]
        ctx.adds_input = residual is THE_INPUT
        residual = input if ctx.adds_input else residual
        format, is_mlp, wants = parts.format, bool(parts.activation), ctx.needs_input_grad[2:]
        norm, end = parts.norm and (weight, bias, *parts.norm), len(wants) - _FIELDS * is_mlp

        reads_input = any(wants[_OWN:end:_FIELDS])
        for _, _, down, _, dropped, _ in given[: len(given) - is_mlp]:
            reads_input = reads_input or (down is not None and dropped is None)
        if wants[0] or any(wants[2:end]):
            keep = Keep.PRE_ACTIVATIONS
        else:
            keep = Keep.HIDDEN if any(wants[end:]) else Keep.NOTHING
        recomputes = parts.recomputes and keep is not Keep.NOTHING
        # The norm's backward can write its result again. An MLP keeps far more than that anyway.
        renormalizes = reads_input and bool(norm) and format.saves_plain_input and not is_mlp
        has_input = bool(norm) or recomputes or (reads_input and format.saves_plain_input)

        # A second derivative has to reach the graph through whatever is saved for the input.
        source = input
        if has_input and not norm and format.saves_plain_input and input.dtype is not parts.dtype:
            with torch.enable_grad():
                source = input.to(parts.dtype)
        layers, copies = format.load(given, parts)
        saves = reads_input and not (renormalizes or recomputes)
        operand, statistics, of_input = format.read(source, norm, parts, saves)
        of_first: Saved = ()
        if is_mlp:
            now = Keep.NOTHING if recomputes else keep
            operand, of_first = format.activate(operand, layers[:-1], layers[-1], parts, now)
        last = layers[-1:] if is_mlp else layers
        if parts.is_output_unread:
            dtype = torch.promote_types(parts.dtype, residual.dtype)
            outputs: Sequence[Tensor] = [torch.empty_like(residual, dtype=dtype)]
            of_last = format.saved_by_project(operand, last, parts)
        else:
            outputs, of_last = format.project(operand, last, residual, parts)

        if not has_input:
            source = None
            if is_mlp and wants[0] and format.has_second_derivative:
                with torch.enable_grad():
                    source = _stand_in(input)
        elif of_input[0] is source:
            of_input = ()
        # The scales and a frozen format's weights are not tensors, so they go on `ctx` itself.
        tensors, nothing = [source, None, *arguments[2:]], [None] * len(given)
        ctx.scales, tensors[_SCALES] = arguments[_SCALES], nothing
        ctx.weights = None if isinstance(given[0].weight, Tensor) else arguments[_WEIGHTS]
        if ctx.weights:
            tensors[_WEIGHTS] = nothing
        ctx.to_save = statistics, *tensors, *copies, *of_input, *of_first, *of_last
        ctx.materialize_grads = False
        ctx.sizes = len(tensors), len(copies), len(of_input), len(of_first), len(of_last)
        ctx.parts, ctx.dtypes, ctx.shape = parts, gradient_dtypes(arguments, wants), input.shape
        ctx.keep, ctx.reads_input, ctx.has_input = keep, reads_input, has_input
        ctx.renormalizes, ctx.recomputes = renormalizes, recomputes
        if len(outputs) > 1 and not any(wants[:_OWN]):
            # A frozen layer's output depends on nothing that is trained.
            trained = map(any, _layers_in(wants))
            ctx.mark_non_differentiable(
                *(y for y, x in zip(outputs, trained, strict=True) if not x)
            )
        return (*outputs, input) if parts.forks and wants[0] else (*outputs,)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        statistics, *tensors = ctx.saved_tensors
        groups, start = [], 0
        for size in ctx.sizes:
            groups.append(tensors[start : (start := start + size)])
        saved = _Unpacked([*groups[0]], statistics, *groups[1:])
        saved.arguments[_SCALES] = ctx.scales
        if ctx.weights:
            saved.arguments[_WEIGHTS] = ctx.weights

        is_composed, addend = needs_composition(grads), None
        grad_residual = grads[0] if ctx.dtypes[1] else None
        if ctx.parts.forks and ctx.dtypes[0]:
            grads, addend = grads[:-1], grads[-1]
        if ctx.adds_input and ctx.dtypes[0] and grads[0] is not None:
            addend = grads[0] if addend is None else addend + grads[0]
        if grads[0] is None and all(grad is None for grad in grads):
            return None, None, addend, *[None] * (len(saved.arguments) - 1)
        backward = _composed_backward if is_composed else _backward
        grad_input, *others = backward(ctx, saved, grads, addend)
        return None, None, grad_input, grad_residual, *others


def _backward(ctx: Any, saved: _Unpacked, grads: Sequence[Any], addend: Any) -> Gradients:
    """The gradients of the input, of the norm's two tensors, and of the layers' fields."""
    parts: Parts = ctx.parts
    dtypes, (input, _, weight, bias) = ctx.dtypes, saved.arguments[:_OWN]
    format, wants_input = parts.format, bool(dtypes[0] or dtypes[2] or dtypes[3])
    layers, wanted = format.reload(saved.layers, saved.copies, parts), _layers_in(dtypes)
    of_input, of_first = saved.of_input or (input,), saved.of_first
    totals = _layers_in(totals_of(ctx, dtypes)) or _NO_TOTALS
    if ctx.recomputes:
        loaded, _ = format.load(saved.layers, parts)
        given = parts.norm and (weight, bias, *parts.norm)
        operand, _, of_input = format.read(input, given, parts, ctx.reads_input)
        of_first = format.activate(operand, loaded[:-1], loaded[-1], parts, ctx.keep)[1]
        del operand

    found: Gradients = [None] * 3
    grad_last: list[Layer] = []
    if parts.activation:
        reaches_first = ctx.keep is Keep.PRE_ACTIVATIONS
        last = format.backward(layers[-1:], grads, wanted[-1:], reaches_first, parts)
        first = None
        hidden: Saved = (None,)
        if ctx.keep is not Keep.NOTHING:
            first, hidden = last.through_activation(layers[:-1], wanted[:-1], wants_input, of_first)
        grad_last = last.grad_layers(hidden, saved.of_last, totals[-1:])
        del last, hidden
        if first is None:
            return [*found, *[None] * (_FIELDS * (len(layers) - 1)), *grad_last[0]]
    else:
        first, of_first = format.backward(layers, grads, wanted, wants_input, parts), saved.of_last

    if parts.norm:
        norm = Norm(weight, bias, *parts.norm, parts.dtype)
        if wants_input:
            needed = dtypes[0], *dtypes[2:_OWN], parts.dtype if ctx.renormalizes else None
            grad_normed = first.grad_input(parts.dtype, None)
            *found, normed = norm.gradients(grad_normed, input, saved.statistics, addend, needed)
            del grad_normed
        if ctx.renormalizes:
            of_input = (normed if wants_input else norm.run(input),)
    elif wants_input:
        found[0] = first.grad_input(dtypes[0], addend)
    for layer in (*first.grad_layers(of_input, of_first, totals), *grad_last):
        found += layer
    return found


def _composed(
    parts: Parts, arguments: Sequence[Any], layers: Sequence[Layer], kept: Saved | None = None
) -> list[Tensor]:
    """Forward with no residual, in steps that can be differentiated again.

    If the input is a stand-in, that gives the derivatives, and what an MLP `kept` gives the values.
    """
    (x, _, weight, bias), dtype = arguments[:_OWN], parts.dtype
    x = Norm(weight, bias, *parts.norm, dtype).in_torch(x) if parts.norm else x.to(dtype)
    layers = [Layer(parts.format.decoded(w, dtype), *rest) for w, *rest in layers]
    if not parts.activation:
        return [composed_layer(x, layer) for layer in layers]
    pre, hidden = [composed_layer(x, layer) for layer in layers[:-1]], None
    if kept:
        hidden, values = kept[1], cast(Sequence[Tensor], kept[2:])
        pre = [value + (y - y.detach()) for value, y in zip(values, pre, strict=False)]
    if hidden is None:
        hidden = composed_hidden(parts.activation, pre)
    return [composed_layer(hidden, layers[-1])]


def _composed_backward(ctx: Any, saved: _Unpacked, grads: Sequence[Any], addend: Any) -> Gradients:
    """`_backward`, for a backward that is differentiated again or runs under a vmap."""
    parts: Parts = ctx.parts
    arguments, dtype = saved.arguments, parts.dtype
    if not parts.format.has_second_derivative:
        raise RuntimeError(
            "torchlass: with fp8=True, backward cannot be differentiated or batched, since the "
            "input is kept only in FP8"
        )
    if not ctx.has_input and arguments[0] is None:
        # The first layers are frozen and linear, so no gradient depends on the input's values.
        device = next(grad for grad in grads if grad is not None).device
        arguments[0] = torch.zeros(ctx.shape, dtype=dtype, device=device, requires_grad=True)
    elif not ctx.has_input:
        arguments[0].data.zero_()

    def composition(*arguments: Any) -> list[Tensor]:
        is_stand_in = parts.activation and not ctx.has_input and ctx.keep is not Keep.NOTHING
        kept = saved.of_first if is_stand_in else None
        return _composed(parts, arguments, _layers_in(arguments), kept)

    wanted = [each is not None and index != 1 for index, each in enumerate(ctx.dtypes)]
    grad_input, _, *others = differentiate(composition, arguments, wanted, grads)
    if addend is not None:
        grad_input = addend if grad_input is None else addend + grad_input
    return [grad_input, *others]


def _composed_gradients(
    tensors: list[Any], wanted: list[bool], grads: Any, norm: Any, activation: str, dtype: Any
) -> Gradients:
    """What the node in C++ calls in the place of `_composed_backward`."""
    parts = Parts(dtype=dtype, activation=activation, format=DENSE, norm=norm)

    def composition(*tensors: Any) -> list[Tensor]:
        layers = [Layer(*tensors[i : i + 2]) for i in range(_OWN, len(tensors), 2)]
        return _composed(parts, tensors, layers)

    return differentiate(composition, tensors, wanted, grads)


if binding:
    binding.set_composed_gradients(_composed_gradients)
apply_node, _stand_in = applier(_BranchNode), applier(_StandIn)
