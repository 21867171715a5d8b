"""A block's MLP. Beyond `mlp`, it takes adapters and float32 weights, and forks its input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..._runtime.flags import config_prefix
from ..._runtime.native import binding, operators
from ..._runtime.ownership import private
from ..activations import torch_activation
from ..mlp import hidden_layer
from .layers import (
    LAYERS_SCHEMA,
    TENSORS_PER_LAYER,
    Backward,
    Layer,
    forward_operands,
    in_dtype,
    low_rank_of,
    node_dtype,
    scales_of,
    sum_of_products,
    tensors_of,
    unflatten,
    with_copies,
)
from .linears import project
from .nodes import (
    Gradients,
    applier,
    define_operator,
    differentiate,
    gradient_dtypes,
    is_recorded,
    needs_composition,
    with_alias,
)


def activated(activation: str, pre: Sequence[Tensor]) -> Tensor:
    first = torch_activation(activation)(pre[0])
    return first * pre[1] if len(pre) > 1 else first


def hidden_of(input: Tensor, first: Sequence[Layer], activation: str) -> Tensor:
    """The last layer's input, for when that layer has to be run by itself."""
    if any(layer.down is not None for layer in first):
        return activated(activation, project(input, first))
    gate = first[0][:2] if len(first) > 1 else (None, None)
    return hidden_layer(input, gate, first[-1][:2], activation)


def _family(is_adapted: bool, first: Sequence[Layer]) -> str:
    return "adapted_" * is_adapted + ("gated" if len(first) > 1 else "activation")


def run_feed_forward(
    input: Tensor,
    layers: Sequence[Layer],
    residual: Tensor | None,
    activation: str,
    config: str,
    keeps_pre: bool,
) -> tuple[Tensor, list[Any]]:
    """The output, and what backward needs: both low-rank products, and the pre-activations."""
    *first, last = layers
    operands = forward_operands(input, first, config)
    low = low_rank_of(operands, first)
    biases, outputs = [layer.bias for layer in first], 1 + keeps_pre * len(first)
    hidden, *pre = binding.gemm_fused(
        _family(low is not None, first),
        operands,
        biases,
        [],
        [],
        activation,
        [],
        outputs,
        True,
        config,
    )
    operands = forward_operands(hidden, [last], config)
    output = sum_of_products(operands, last.bias, residual, config)
    return output, [low, low_rank_of(operands, [last]), *pre]


def composed_feed_forward(input: Tensor, layers: Sequence[Layer], activation: str) -> Tensor:
    *first, last = [layer.to(input.dtype) for layer in layers]
    return last.composed(activated(activation, [layer.composed(input) for layer in first]))


def through_hidden(
    grad: Tensor,
    layers: Sequence[Layer],
    kept: Sequence[Any],
    dtypes: Sequence[Any],
    *settings: str,
) -> tuple[Backward, Gradients]:
    """The first layers' backward, and the last one's gradients, from what forward has kept."""
    (*first, last), (_, low, *pre), (activation, config) = layers, kept, settings
    outer, dtypes = Backward([last], [grad.to(pre[0].dtype)], config), dtypes[-TENSORS_PER_LAYER:]
    family = _family(last.down is not None, first) + "_gradient"
    needs_hidden = bool(dtypes[0] or dtypes[2])
    outputs = binding.gemm_fused(
        family,
        outer.input_operands(),
        [],
        [],
        pre,
        activation,
        [],
        len(pre) + needs_hidden,
        True,
        config,
    )
    of_last = outer.of_layers(outputs.pop() if needs_hidden else None, low, dtypes)
    return Backward(first, outputs, config), of_last


class _FeedForwardNode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, settings: Any, input: Tensor, residual: Any, *tensors: Any
    ) -> tuple[Tensor, ...]:
        given, activation, forks, config = settings
        layers, copies = in_dtype(given, input.dtype)
        output, kept = run_feed_forward(input, layers, residual, activation, config, True)
        ctx.save_for_backward(input, *tensors, *kept, *copies)
        ctx.set_materialize_grads(False)
        ctx.settings = scales_of(given), activation, forks, config
        ctx.dtypes, ctx.adds_input = gradient_dtypes(tensors), residual is input
        return (output, input) if forks else (output,)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        scales, activation, forks, config = ctx.settings
        input, *saved = ctx.saved_tensors
        count, (grad, of_input) = len(ctx.dtypes), (*grads, None)[:2]
        _, wants_input, wants_residual, *wanted = ctx.needs_input_grad
        of_residual = grad if wants_residual else None
        if grad is None:
            return None, of_input, None, *[None] * count
        if needs_composition(grads):

            def composition(input: Tensor, *tensors: Any) -> list[Tensor]:
                output = composed_feed_forward(input, unflatten(tensors, scales), activation)
                return [output] + [input] * forks

            inputs = input, *saved[:count]
            of_input, *found = differentiate(composition, inputs, (wants_input, *wanted), grads)
            return None, of_input, of_residual, *found

        end = count + 1 + len(scales)
        kept, layers = saved[count:end], with_copies(saved[:count], saved[end:], scales)
        inner, of_last = through_hidden(grad, layers, kept, ctx.dtypes, activation, config)
        if wants_input:
            if ctx.adds_input and not forks:
                of_input, of_residual = of_residual, None
            of_input = sum_of_products(inner.input_operands(), None, of_input, config)
        of_first = inner.of_layers(input, kept[0], ctx.dtypes[:-TENSORS_PER_LAYER])
        return None, of_input, of_residual, *of_first, *of_last


def _feed_forward(input: Tensor, layers: Sequence[Layer], *arguments: Any) -> Any:
    residual, activation, forks, config = arguments
    if is_recorded(tensors := (input, residual, *tensors_of(layers))):
        return _apply((layers, activation, forks and input.requires_grad, config), *tensors)
    return run_feed_forward(
        input, in_dtype(layers, input.dtype)[0], residual, activation, config, False
    )[:1]


def _from_fields(input: Tensor, tensors: list[Any], scales: list[float], *others: Any) -> Any:
    *_, forks, _ = others
    return with_alias(_feed_forward(input, unflatten(tensors, scales), *others), 1, input, forks)


_apply = applier(_FeedForwardNode)
_OPERATOR = define_operator(
    f"feed_forward(Tensor input, {LAYERS_SCHEMA}, Tensor? residual, str activation, bool forks, "
    "str config) -> Tensor[]",
    _from_fields,
)


def feed_forward(
    input: Tensor,
    first: Sequence[Layer],
    last: Layer,
    activation: str,
    residual: Tensor | None = None,
    forks: bool = False,
) -> Any:
    """`first` is gate and up, or up alone. See `project` for the rest."""
    layers, weight = [*first, last], first[0].weight
    is_adapted = first[0].down is not None or first[-1].down is not None or last.down is not None
    gains = forks or residual is input or weight.dtype is torch.float32
    if is_adapted or (gains and is_recorded([weight])):
        if dtype := node_dtype(input, layers):
            if is_adapted and input.dtype is dtype:
                input = private(input)
            others = residual, activation, forks and input.dtype is dtype, config_prefix()
            if is_compiling():
                return _OPERATOR(input.to(dtype), tensors_of(layers), scales_of(layers), *others)
            return _feed_forward(input.to(dtype), layers, *others)
        if is_adapted:
            return [last.composed(hidden_of(input, first, activation), residual)]
    up, (gate, gate_bias) = first[-1], first[0][:2] if len(first) > 1 else (None, None)
    weights, biases = (up.weight, gate, last.weight), (up.bias, gate_bias, last.bias)
    return [operators().mlp(input, *weights, *biases, residual, activation, False, config_prefix())]
