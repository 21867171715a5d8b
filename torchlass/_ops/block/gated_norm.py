"""`norm(input) * activation(gate)` in one pass each way."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..._runtime.activations import torch_activation
from ..._runtime.native import binding
from .nodes import (
    applier,
    define_operator,
    differentiate,
    gradient_dtypes,
    is_recorded,
    needs_composition,
)
from .norm import Norm


class _GatedNormNode(torch.autograd.Function):
    """Its arguments are the input, the gate, the fields of a `Norm`, and the activation."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        result, statistics = binding.normalize_gated(*arguments, True)
        tensors, ctx.settings = arguments[:4], arguments[4:]
        ctx.save_for_backward(statistics, *tensors)
        ctx.dtypes = gradient_dtypes(tensors, ctx.needs_input_grad)
        return result  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (statistics, *tensors), dtypes = ctx.saved_tensors, ctx.dtypes
        eps, offset, centers, dtype, activation = ctx.settings

        def composition(input: Tensor, gate: Tensor, weight: Any, bias: Any) -> list[Tensor]:
            normed = Norm(weight, bias, eps, offset, centers, torch.float32).in_torch(input)
            return [(normed * torch_activation(activation)(gate.float())).to(dtype)]

        if needs_composition([grad]):
            found = differentiate(composition, tensors, ctx.needs_input_grad[:4], [grad])
        else:
            options = offset, centers, activation, *dtypes
            results = binding.normalize_gated_backward(grad, statistics, *tensors, *options)
            found = [x if wanted else None for x, wanted in zip(results, dtypes, strict=True)]
        return *found, *[None] * len(ctx.settings)


def _gated_norm(*arguments: Any) -> Any:
    if is_recorded(arguments[:4]):
        return _apply(*arguments)
    return binding.normalize_gated(*arguments, False)[0]


def gated_norm(input: Tensor, gate: Tensor, norm: Norm, activation: str) -> Tensor:
    """It has no fallback, so the caller must check that the kernel takes these tensors."""
    result: Tensor = (_OPERATOR if is_compiling() else _gated_norm)(input, gate, *norm, activation)
    return result


_apply = applier(_GatedNormNode)
_OPERATOR = define_operator(
    "gated_norm(Tensor input, Tensor gate, Tensor? weight, Tensor? bias, float eps, "
    "float weight_offset, bool centers, ScalarType dtype, str activation) -> Tensor",
    _gated_norm,
)
