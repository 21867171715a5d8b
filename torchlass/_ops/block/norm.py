"""RMSNorm and LayerNorm in one pass, with the residual stream's sums on either side."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..._runtime.native import binding
from ..._runtime.routing import KERNEL_DTYPES, fallback_reason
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

MAX_WIDTH = 8192


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    weight_offset: float
    centers: bool
    dtype: torch.dtype

    def has_kernel(self, input: Tensor, residual: Tensor | None = None) -> bool:
        weight, bias = self.weight, self.bias
        if fallback_reason(input, weight, bias, residual) or not (shape := input.shape):
            return False
        width, device = shape[-1], input.get_device()
        return (
            0 < width <= MAX_WIDTH
            and width % 8 == 0
            and self.dtype in KERNEL_DTYPES
            and (weight is None or fits(weight, (width,), device))
            and (bias is None or fits(bias, (width,), device))
            and (residual is None or fits(residual, shape, device))
        )

    def in_torch(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        wide = input.to(torch.promote_types(input.dtype, torch.float32))
        if self.centers:
            wide = wide - wide.mean(-1, keepdim=True)
        result = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
        if self.weight is not None:
            result = result * (self.weight.to(wide.dtype) + self.weight_offset)
        for addend in (self.bias, residual):
            result = result if addend is None else result + addend
        return result.to(self.dtype)

    def run(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        result: Tensor = (_OPERATOR if is_compiling() else _norm)(input, residual, *self, False)[0]
        return result

    def fork(self, input: Tensor) -> tuple[Tensor, Tensor]:
        """The result, and an alias of the input whose gradient is added in this norm's backward."""
        results = (_OPERATOR if is_compiling() else _norm)(input, None, *self, True)
        return results[0], results[1] if len(results) > 1 else input

    def gradients(
        self, grad: Tensor, input: Tensor, statistics: Tensor, addend: Any, dtypes: Sequence[Any]
    ) -> Gradients:
        """The input's plus `addend`, the weight's, the bias's, and then the result again.

        Each needs a dtype.
        """
        settings = self.weight_offset, self.centers, *dtypes
        results = binding.normalize_backward(grad, input, statistics, *self[:2], addend, *settings)
        return [result if dtype else None for result, dtype in zip(results, dtypes, strict=True)]


def fits(tensor: Tensor, shape: tuple[int, ...], device: int) -> bool:
    return tensor.shape == shape and tensor.dtype in KERNEL_DTYPES and tensor.get_device() == device


class NormNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, residual: Any, *arguments: Any) -> tuple[Tensor, ...]:
        *fields, forks = arguments
        norm = Norm(*fields)
        result, statistics = binding.normalize(input, *norm[:2], residual, *norm[2:], True)
        NormNode.save(ctx, input, norm, statistics)
        return (result, input) if forks else (result,)

    @staticmethod
    def save(ctx: Any, input: Tensor, norm: Norm, statistics: Tensor) -> None:
        tensors = input, norm.weight, norm.bias
        ctx.save_for_backward(*tensors, statistics)
        ctx.set_materialize_grads(False)
        ctx.settings, ctx.dtypes = norm[2:], gradient_dtypes(tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        grad, addend = (*grads, None)[:2]
        input, weight, bias, statistics = ctx.saved_tensors
        wanted = [ctx.needs_input_grad[index] for index in (0, 2, 3)]
        if grad is None:
            found = [addend, None, None]
        elif needs_composition(grads):

            def composition(input: Tensor, *vectors: Any) -> tuple[Tensor, Tensor]:
                return Norm(*vectors, *ctx.settings).in_torch(input), input

            found = differentiate(composition, (input, weight, bias), wanted, (grad, addend))
        else:
            norm = Norm(weight, bias, *ctx.settings)
            found = norm.gradients(grad, input, statistics, addend, [*ctx.dtypes, None])[:3]
        return found[0], grad if ctx.needs_input_grad[1] else None, *found[1:], *[None] * 5


def _norm(input: Tensor, residual: Tensor | None, *arguments: Any) -> Any:
    weight, bias, *settings, forks = arguments
    if is_recorded((input, weight, bias, residual)):
        return _apply(input, residual, *arguments[:-1], forks and input.requires_grad)
    return binding.normalize(input, weight, bias, residual, *settings, False)[:1]


_apply = applier(NormNode)
_OPERATOR = define_operator(
    "norm(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, float eps, "
    "float weight_offset, bool centers, ScalarType dtype, bool forks) -> Tensor[]",
    lambda input, *others: with_alias(_norm(input, *others), 1, input, forks=others[-1]),
)


def norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    kind: str = "rms",
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`normalized(input) * (weight + weight_offset) + bias + residual`, over the last dimension.

    Args:
        kind: "rms" for RMSNorm, or "layer" for LayerNorm, which takes the mean away first.
        weight_offset: Gemma's is 1.
        out_dtype: By default the input's, or the residual's if that is wider.
    """
    if kind not in ("rms", "layer"):
        raise ValueError(f"torchlass: kind must be 'rms' or 'layer', got {kind!r}")
    if input.dim() == 0 or not input.is_floating_point():
        raise RuntimeError(
            "torchlass: a norm's input must be floating point and have a dimension, but it is "
            f"{input.dtype} of shape {list(input.shape)}"
        )
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is not None and vector.shape != input.shape[-1:]:
            raise RuntimeError(
                f"torchlass: the {name} must have shape [{input.size(-1)}], "
                f"but has {list(vector.shape)}"
            )
    dtype = input.dtype if residual is None else torch.promote_types(input.dtype, residual.dtype)
    chosen = Norm(weight, bias, eps, weight_offset, kind == "layer", out_dtype or dtype)
    return (chosen.run if chosen.has_kernel(input, residual) else chosen.in_torch)(input, residual)
