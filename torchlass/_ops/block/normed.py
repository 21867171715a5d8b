"""A norm and the layers after it as one node. Backward repeats the norm, to keep less."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.flags import config_prefix
from ..._runtime.native import binding
from .layers import (
    TENSORS_PER_LAYER,
    Backward,
    Layer,
    forward_operands,
    in_dtype,
    sum_of_products,
    tensors_of,
    with_copies,
)
from .linears import project, run_layers
from .nodes import applier, differentiate, gradient_dtypes, is_recorded, needs_composition
from .norm import Norm


def _layers(tensors: Sequence[Any], copies: Sequence[Any] = ()) -> list[Layer]:
    return with_copies(tensors, copies, [1.0] * (len(tensors) // TENSORS_PER_LAYER))


class _NormedLinearsNode(torch.autograd.Function):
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
        input, norm = given[0], Norm(given[1], given[2], *settings)
        if needs_composition(grads):

            def composition(input: Tensor, weight: Any, bias: Any, *tensors: Any) -> list[Tensor]:
                normed = Norm(weight, bias, *settings).in_torch(input)
                outputs = [layer.to(norm.dtype).composed(normed) for layer in _layers(tensors)]
                return [*outputs, input][: len(grads)]

            return None, *differentiate(composition, given, ctx.needs_input_grad[1:], grads)

        layers, dtypes = _layers(given[3:], copies), ctx.dtypes[3:]
        backward = Backward(layers, grads[: len(layers)], config)
        of_norm = [grads[-1] if len(grads) > len(layers) else None, None, None]
        if any(ctx.dtypes[:3]) and backward.grads:
            of_normed = sum_of_products(backward.input_operands(), None, None, config)
            of_norm = norm.gradients(of_normed, input, statistics, of_norm[0], ctx.dtypes[:3])
            del of_normed
        normed = norm.run(input) if any(dtypes[::TENSORS_PER_LAYER]) else None
        return None, *of_norm, *backward.of_layers(normed, None, dtypes)


_apply = applier(_NormedLinearsNode)


def project_normed(input: Tensor, norm: Norm, layers: Sequence[Layer]) -> Any:
    """`project` with `forks`, in eager mode. The norm has the layers' `node_dtype`."""
    if is_recorded(tensors := (input, norm.weight, norm.bias, *tensors_of(layers))):
        return _apply((norm, layers, config_prefix()), *tensors)
    return project(norm.run(input), layers)
