"""RMSNorm and LayerNorm in one pass, with the residual stream's sums on either side."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..._runtime.native import binding
from ..._runtime.routing import KERNEL_DTYPES, fallback_reason
from ..._weights.format import Gradients
from .nodes import define_operator, outside_transforms

MAX_WIDTH = 8192
# For a norm whose pass also adds a branch, or applies a gate.
MAX_FUSED_WIDTH = 4096


def as_vector_for(input: Tensor, tensor: Tensor) -> Tensor | None:
    """A tensor that broadcasts to the input, as the row kernels take it. It is None if they cannot.

    They take one row, or one for each index of the input's first few dimensions.
    """
    shape, missing = tensor.shape, input.dim() - tensor.dim()
    if missing < 0 or shape[-1:] != input.shape[-1:] or tensor.device != input.device:
        return None
    if len(shape) == 1:
        return tensor
    is_shared = True
    for size, whole in zip(((1,) * missing + shape)[-2::-1], input.shape[-2::-1], strict=True):
        is_shared = is_shared and size == 1
        if not is_shared and size != whole:
            return None
    return tensor[(None,) * missing] if missing else tensor


def has_rows(input: Tensor, most_width: int = MAX_WIDTH) -> bool:
    """Whether the row kernels take the width of its last dimension."""
    shape = input.shape
    return len(shape) > 0 and 0 < shape[-1] <= most_width and shape[-1] % 8 == 0


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    weight_offset: float
    centers: bool
    dtype: torch.dtype

    def fits(
        self, input: Tensor, residual: Tensor | None = None, most_width: int = MAX_WIDTH
    ) -> bool:
        """Whether the kernel takes these tensors, if it takes their device."""
        if not has_rows(input, most_width):
            return False
        shape, device = input.shape, input.device
        row = shape[-1:]
        for tensor, needed in ((self.weight, row), (self.bias, row), (residual, shape)):
            if tensor is not None and (
                tensor.shape != needed
                or tensor.dtype not in KERNEL_DTYPES
                or tensor.device != device
            ):
                return False
        return self.dtype in KERNEL_DTYPES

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
        """The gradients of the input (plus `addend`), weight and bias, then the norm's result.

        Each is computed only if its entry in `dtypes` is not None.
        """
        settings = self.weight_offset, self.centers, *dtypes
        results = binding.normalize_backward(grad, input, statistics, *self[:2], addend, *settings)
        return [result if dtype else None for result, dtype in zip(results, dtypes, strict=True)]


def _from_operator(input: Tensor, *arguments: Any) -> list[Tensor]:
    """Its outputs are the same in every grad mode, since a program may run in any of them."""
    result, *alias = _norm(input, *arguments)
    return [result, *(alias or [input.view_as(input)] * arguments[-1])]


_norm = outside_transforms(binding and binding.norm)
_OPERATOR = define_operator(
    "norm(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, float eps, "
    "float weight_offset, bool centers, ScalarType dtype, bool forks) -> Tensor[]",
    _from_operator,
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
    has_kernel = not fallback_reason(input, weight, bias, residual) and chosen.fits(input, residual)
    return (chosen.run if has_kernel else chosen.in_torch)(input, residual)
