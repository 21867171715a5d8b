"""Up to three layers on one input, such as Q, K and V: one GEMM, and one for its gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..._runtime.flags import config_prefix
from ..._runtime.native import binding
from ..._runtime.ownership import private
from ..._runtime.routing import fallback_reason
from ..linear import linear
from .layers import (
    LAYERS_SCHEMA,
    TENSORS_PER_LAYER,
    Backward,
    Layer,
    forward_operands,
    has_adapter_on_input,
    in_dtype,
    low_rank_of,
    node_dtype,
    scales_of,
    sum_of_products,
    tensors_of,
    unflatten,
    with_copies,
)
from .nodes import (
    applier,
    define_operator,
    differentiate,
    gradient_dtypes,
    is_recorded,
    needs_composition,
    with_alias,
)

MAX_LAYERS = 3


def run_layers(
    operands: list[Tensor], layers: Sequence[Layer], residual: Tensor | None, config: str
) -> list[Tensor]:
    if len(layers) == 1:
        return [sum_of_products(operands, layers[0].bias, residual, config)]
    family = "linears" if len(operands) == 1 + len(layers) else "adapted_linears"
    outputs: list[Tensor] = binding.gemm_fused(
        family, operands, [layer.bias for layer in layers], [], [], "", [], 1, False, config
    )
    return outputs


class _LinearsNode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, settings: Any, input: Tensor, residual: Any, *tensors: Any
    ) -> tuple[Tensor, ...]:
        given, forks, config = settings
        layers, copies = in_dtype(given, input.dtype)
        operands = forward_operands(input, layers, config)
        outputs = run_layers(operands, layers, residual, config)

        ctx.settings, ctx.dtypes = (scales_of(given), forks, config), gradient_dtypes(tensors)
        ctx.shape, ctx.dtype, low = input.shape, input.dtype, low_rank_of(operands, layers)
        keeps_input = any(ctx.dtypes[::TENSORS_PER_LAYER]) or has_adapter_on_input(given)
        ctx.save_for_backward(input if keeps_input else None, low, *tensors, *copies)
        ctx.set_materialize_grads(False)
        return (*outputs, input) if forks else (*outputs,)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        scales, forks, config = ctx.settings
        input, low, *saved = ctx.saved_tensors
        given, copies = saved[: len(ctx.dtypes)], saved[len(ctx.dtypes) :]
        _, wants_input, wants_residual, *wanted = ctx.needs_input_grad
        of_residual = grads[0] if wants_residual else None
        if needs_composition(grads):
            # No gradient depends on an input that was not kept.
            if input is None:
                input = given[0].new_zeros(ctx.shape, dtype=ctx.dtype).requires_grad_()

            def composition(input: Tensor, *tensors: Any) -> list[Tensor]:
                layers = unflatten(tensors, scales)
                return [layer.to(ctx.dtype).composed(input) for layer in layers] + [input] * forks

            of_input, *found = differentiate(
                composition, (input, *given), (wants_input, *wanted), grads
            )
            return None, of_input, of_residual, *found

        of_input = grads[-1] if forks else None
        rounded = [grad if grad is None else grad.to(ctx.dtype) for grad in grads[: len(scales)]]
        backward = Backward(with_copies(given, copies, scales), rounded, config)
        if wants_input and backward.grads:
            of_input = sum_of_products(backward.input_operands(), None, of_input, config)
        return None, of_input, of_residual, *backward.of_layers(input, low, ctx.dtypes)


def _linears(
    input: Tensor, layers: Sequence[Layer], residual: Tensor | None, forks: bool, config: str
) -> Any:
    if torch.is_grad_enabled() and is_recorded(tensors := (input, residual, *tensors_of(layers))):
        return _apply((layers, forks and input.requires_grad, config), *tensors)
    layers, _ = in_dtype(layers, input.dtype)
    return run_layers(forward_operands(input, layers, config), layers, residual, config)


def _from_fields(input: Tensor, tensors: list[Any], scales: list[float], *others: Any) -> Any:
    residual, forks, config = others
    outputs = _linears(input, unflatten(tensors, scales), residual, forks, config)
    return with_alias(outputs, len(scales), input, forks)


_apply = applier(_LinearsNode)
_OPERATOR = define_operator(
    f"linears(Tensor input, {LAYERS_SCHEMA}, Tensor? residual, bool forks, str config) -> Tensor[]",
    _from_fields,
)


def project(
    input: Tensor, layers: Sequence[Layer], residual: Tensor | None = None, forks: bool = False
) -> Any:
    """Each layer's output, for tensors that have kernels. Only a lone layer takes a residual.

    With `forks`, an alias of the input may follow, whose gradient is added in the same GEMM.
    """
    first = layers[0]
    gains = (
        forks or len(layers) > 1 or first.down is not None or first.weight.dtype is torch.float32
    )
    # `linear` has its node in C++, which takes the host less time.
    dtype = node_dtype(input, layers) if gains or not torch.is_grad_enabled() else None
    if dtype is None:
        return [layer.composed(input, residual) for layer in layers]
    if input.dtype is not dtype:
        input, forks = input.to(dtype), False
    elif has_adapter_on_input(layers):
        input = private(input)
    if is_compiling():
        return _OPERATOR(
            input, tensors_of(layers), scales_of(layers), residual, forks, config_prefix()
        )
    return _linears(input, layers, residual, forks, config_prefix())


def linears(
    input: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None] | None = None
) -> tuple[Tensor, ...]:
    """`linear(input, weight, bias)` for each weight, such as Q's, K's and V's, three to a kernel.

    For a packed layer, pass `weight.split(widths)`.
    """
    if isinstance(weights, Tensor):
        raise TypeError("torchlass: weights must be a sequence of tensors, got one tensor")
    biases = [None] * len(weights) if biases is None else biases
    if len(biases) != len(weights):
        raise ValueError(f"torchlass: there are {len(weights)} weights, but {len(biases)} biases")
    layers = [Layer(weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    if fallback_reason(input, *weights, *biases) or any(
        weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1])
        for weight, bias, *_ in layers
    ):
        return tuple(linear(input, *layer[:2]) for layer in layers)
    groups = [layers[first : first + MAX_LAYERS] for first in range(0, len(layers), MAX_LAYERS)]
    return tuple(output for group in groups for output in project(input, group))
