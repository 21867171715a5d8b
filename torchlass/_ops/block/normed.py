"""A norm and the layers after it as one node, for eager mode and layers with no adapter."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.flags import config_prefix
from ..._runtime.native import binding
from .feed_forward import composed_feed_forward, run_feed_forward, through_hidden
from .layers import (
    TENSORS_PER_LAYER,
    Backward,
    Layer,
    forward_operands,
    in_dtype,
    node_dtype,
    sum_of_products,
    tensors_of,
    with_copies,
)
from .linears import run_layers
from .nodes import (
    Gradients,
    applier,
    differentiate,
    gradient_dtypes,
    is_recorded,
    needs_composition,
)
from .norm import Norm


def layers_of_tensors(tensors: Sequence[Any], copies: Sequence[Any] = ()) -> list[Layer]:
    return with_copies(tensors, copies, [1.0] * (len(tensors) // TENSORS_PER_LAYER))


def composed_layers(
    settings: Sequence[Any], input: Tensor, weight: Any, bias: Any, *tensors: Any
) -> list[Tensor]:
    """The layers' outputs after their norm, by steps that can be differentiated again."""
    normed = Norm(weight, bias, *settings).in_torch(input)
    return [layer.to(normed.dtype).composed(normed) for layer in layers_of_tensors(tensors)]


def _through_norm(
    layers: Backward, norm: Norm, input: Tensor, statistics: Tensor, addend: Any, dtypes: Any
) -> Gradients:
    """See `Norm.gradients`, which takes the dtypes."""
    if not (any(dtypes[:3]) and layers.grads):
        return [addend if dtypes[0] else None, None, None, dtypes[3] and norm.run(input)]
    of_normed = sum_of_products(layers.input_operands(), None, None, layers.config)
    return norm.gradients(of_normed, input, statistics, addend, dtypes)


def through_layers(
    grads: Sequence[Any],
    given: Sequence[Any],
    copies: Sequence[Any],
    statistics: Tensor,
    dtypes: Sequence[Any],
    settings: Sequence[Any],
    config: str,
) -> Gradients:
    """For the input, the norm's two tensors and the layers'. A last gradient may be an alias's."""
    input, norm = given[0], Norm(given[1], given[2], *settings)
    layers = layers_of_tensors(given[3:], copies)
    backward = Backward(layers, grads[: len(layers)], config)
    addend = grads[-1] if len(grads) > len(layers) else None
    wanted = *dtypes[:3], norm.dtype if any(dtypes[3::TENSORS_PER_LAYER]) else None
    *of_norm, normed = _through_norm(backward, norm, input, statistics, addend, wanted)
    return [*of_norm, *backward.of_layers(normed, None, dtypes[3:])]


class _NormedLinearsNode(torch.autograd.Function):
    """The norm's backward gives its result again, so forward keeps less."""

    @staticmethod
    def forward(ctx: Any, settings: Any, input: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
        """The tensors are the norm's two, and then the layers'."""
        norm, given, config = settings
        normed, statistics = binding.normalize(input, *norm[:2], None, *norm[2:], True)
        layers, copies = in_dtype(given, norm.dtype)
        outputs = run_layers(forward_operands(normed, layers, config), layers, None, config)
        ctx.settings, ctx.dtypes = (norm[2:], config), gradient_dtypes((input, *tensors))
        ctx.save_for_backward(statistics, input, *tensors, *copies)
        ctx.set_materialize_grads(False)
        return (*outputs, input) if input.requires_grad else (*outputs,)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (settings, config), (statistics, *saved) = ctx.settings, ctx.saved_tensors
        given, copies = saved[: len(ctx.dtypes)], saved[len(ctx.dtypes) :]
        if needs_composition(grads):

            def composition(input: Tensor, *tensors: Any) -> list[Tensor]:
                return [*composed_layers(settings, input, *tensors), input][: len(grads)]

            return None, *differentiate(composition, given, ctx.needs_input_grad[1:], grads)

        return None, *through_layers(grads, given, copies, statistics, ctx.dtypes, settings, config)


class _NormedMlpNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Any, input: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
        norm, given, activation, adds_input, config = settings
        normed, statistics = binding.normalize(input, *norm[:2], None, *norm[2:], True)
        layers, copies = in_dtype(given, norm.dtype)
        residual = input if adds_input else None
        output, kept = run_feed_forward(normed, layers, residual, activation, config, True)
        ctx.settings = norm[2:], activation, adds_input, config
        ctx.dtypes = gradient_dtypes((input, *tensors))
        keeps_normed = any(ctx.dtypes[3:-TENSORS_PER_LAYER:TENSORS_PER_LAYER])
        ctx.save_for_backward(
            statistics, normed if keeps_normed else None, input, *tensors, *kept, *copies
        )
        ctx.set_materialize_grads(False)
        return (output, input) if input.requires_grad and not adds_input else (output,)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        settings, activation, adds_input, config = ctx.settings
        (statistics, normed, *saved), count = ctx.saved_tensors, len(ctx.dtypes)
        given, (grad, addend) = saved[:count], (*grads, None)[:2]
        input, norm = given[0], Norm(given[1], given[2], *settings)
        if grad is None:
            return None, addend, *[None] * (count - 1)
        if needs_composition(grads):

            def composition(input: Tensor, weight: Any, bias: Any, *tensors: Any) -> list[Tensor]:
                normed = Norm(weight, bias, *settings).in_torch(input)
                output = composed_feed_forward(normed, layers_of_tensors(tensors), activation)
                return [output + input if adds_input else output, input][: len(grads)]

            return None, *differentiate(composition, given, ctx.needs_input_grad[1:], grads)

        end = count + 1 + count // TENSORS_PER_LAYER
        kept, layers = saved[count:end], layers_of_tensors(given[3:], saved[end:])
        inner, of_last = through_hidden(grad, layers, kept, ctx.dtypes, activation, config)
        addend, wanted = grad if adds_input else addend, (*ctx.dtypes[:3], None)
        of_norm = _through_norm(inner, norm, input, statistics, addend, wanted)[:3]
        of_first = inner.of_layers(normed, None, ctx.dtypes[3:-TENSORS_PER_LAYER])
        return None, *of_norm, *of_first, *of_last


_apply_linears, _apply_mlp = applier(_NormedLinearsNode), applier(_NormedMlpNode)


def _run(apply: Any, input: Tensor, norm: Norm, layers: Sequence[Layer], *settings: Any) -> Any:
    tensors = input, norm.weight, norm.bias, *tensors_of(layers)
    if is_recorded(tensors) and node_dtype(input, layers):
        return apply((norm, layers, *settings, config_prefix()), *tensors)
    return None


# Each takes the arguments of its namesake in `encoded`, and gives None if there is to be no node.
project_normed = functools.partial(_run, _apply_linears)
feed_forward_normed = functools.partial(_run, _apply_mlp)
