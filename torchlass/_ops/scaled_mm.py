"""scaled_mm: the product of two FP8 matrices and their scales."""

import torch
from torch import Tensor

from .._runtime.flags import config_prefix
from .._runtime.routing import KERNEL_DTYPES, announce_fallback, fallback_reason
from .._weights.blocks import (
    FP8_DTYPES,
    SQUARES,
    STRIPS,
    Blocks,
    blocks_in,
    family_of,
    has_fp8_kernels,
)
from .linear import matmul

# Up to this many rows the GEMM is bound by memory, so `use_fast_accum` would gain nothing.
_FEW_ROWS = 128


def _check(a: Tensor, b: Tensor, scales: list[Tensor], bias: Tensor | None, dtype: object) -> None:
    if a.dim() != 2 or b.dim() != 2 or a.size(1) != b.size(0):
        raise RuntimeError(
            "torchlass: mat_a and mat_b must be matrices whose inner dimensions match, but have "
            f"shapes {list(a.shape)} and {list(b.shape)}"
        )
    if a.dtype not in FP8_DTYPES or b.dtype not in FP8_DTYPES:
        raise RuntimeError(
            "torchlass: mat_a and mat_b must be float8_e4m3fn or float8_e5m2, but are "
            f"{a.dtype} and {b.dtype}"
        )
    if any(scale.dtype is not torch.float32 for scale in scales):
        raise RuntimeError(
            f"torchlass: scales must be float32, but are {scales[0].dtype} and {scales[1].dtype}"
        )
    if dtype not in KERNEL_DTYPES:
        raise RuntimeError(
            f"torchlass: out_dtype must be float16, bfloat16 or float32, got {dtype}"
        )
    if bias is not None and (bias.shape != b.shape[1:] or bias.dtype not in KERNEL_DTYPES):
        raise RuntimeError(
            f"torchlass: the bias must be floating point and have shape [{b.size(1)}], but is "
            f"{bias.dtype} of shape {list(bias.shape)}"
        )
    for tensor in (b, *scales, bias):
        if tensor is not None and tensor.device != a.device:
            raise RuntimeError(
                f"torchlass: mat_a is on {a.device}, but another tensor is on {tensor.device}"
            )


def _scale_rows(m: int, n: int, k: int, scale_a: Tensor, scale_b: Tensor) -> int | None:
    """How many columns of mat_b share a block's scale. None if the scales serve all of K."""
    steps, of_a, of_b = blocks_in(k), scale_a.shape, scale_b.shape
    if (scale_a.numel() == 1 or of_a == (m, 1)) and (scale_b.numel() == 1 or of_b == (1, n)):
        return None
    if of_a == (m, steps) and of_b == (steps, blocks_in(n)):
        return SQUARES
    if of_a == (m, steps) and of_b == (steps, n):
        return STRIPS
    raise RuntimeError(
        f"torchlass: scales of shapes {list(of_a)} and {list(of_b)} do not suit a product of "
        f"[{m}, {k}] and [{k}, {n}]. They may be: one value each; [{m}, 1] and [1, {n}], for rows; "
        f"[{m}, {steps}] and [{steps}, {blocks_in(n)}], for blocks of 1x128 and 128x128; or "
        f"[{m}, {steps}] and [{steps}, {n}], for blocks of 1x128 in both"
    )


def _decoded_product(
    a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor, scale_rows: int | None, dtype: torch.dtype
) -> Tensor:
    """The float32 product without FP8 kernels, from operands that are decoded to `dtype`."""
    if scale_rows is None:
        left, right = a.to(dtype), b.to(dtype)
    else:
        left = Blocks(a, of_a, STRIPS).decoded(dtype)
        right = Blocks(b, of_b, scale_rows).decoded(dtype)
    with torch.autocast(a.device.type, enabled=False):
        is_wide = dtype is torch.float32
        product = left @ right.t() if is_wide else matmul(left, right.t(), out_dtype=torch.float32)
    return product * (of_a[:, None] * of_b) if scale_rows is None else product


def scaled_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    use_fast_accum: bool = False,
) -> Tensor:
    """`(mat_a * scale_a) @ (mat_b * scale_b) + bias` for FP8 matrices. It has no gradient.

    Args:
        mat_a, mat_b: `[m, k]` and `[k, n]`. One that is not contiguous along k is copied.
        scale_a, scale_b: float32. One value each; `[m, 1]` and `[1, n]`; or `[m, k / 128]` with
            `[k / 128, n / 128]` or `[k / 128, n]`, rounded up.
        use_fast_accum: Lets the tensor cores keep the sums, in about 14 bits. Blocks ignore it.
    """
    _check(mat_a, mat_b, [scale_a, scale_b], bias, out_dtype)
    (m, k), n = mat_a.shape, mat_b.size(1)
    scale_rows = _scale_rows(m, n, k, scale_a, scale_b)
    if scale_rows is None:
        of_a, of_b = scale_a.flatten().expand(m), scale_b.flatten().expand(n)
    else:
        of_a, of_b = scale_a, scale_b.t()

    # `fallback_reason` checks its first tensor's dtype, so that is a bfloat16 stand-in.
    reason = fallback_reason(scale_a.new_empty(0, dtype=torch.bfloat16), mat_a, mat_b, of_a, of_b)
    if reason or not has_fp8_kernels(mat_a):
        if reason:
            announce_fallback(reason, mat_a, mat_b)
        dtype = torch.float32 if reason else torch.bfloat16
        product = _decoded_product(mat_a, mat_b.t(), of_a, of_b, scale_rows, dtype)
        return (product if bias is None else product + bias).to(out_dtype)

    # A bias of another dtype would be rounded before it is added.
    dtype = out_dtype if bias is None or bias.dtype is out_dtype else torch.float32
    is_fast = use_fast_accum and scale_rows is None and dtype is not torch.float32
    config = config_prefix()
    family = family_of(scale_rows, dtype)
    output: Tensor = torch.ops.torchlass.scaled_gemm.default(
        "fp8_fast" if is_fast and not config and m > _FEW_ROWS else family,
        mat_a,
        of_a,
        [mat_b.t()],
        [of_b],
        [] if bias is None else [bias.to(dtype)],
        None,
        None,
        dtype,
        config,
    )[0]
    return output.to(out_dtype)
