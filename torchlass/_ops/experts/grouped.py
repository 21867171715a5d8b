"""grouped_mm: one launch for many products, whose sizes only the device knows."""

import itertools
from typing import Any

import torch
from torch import Tensor

from ..._runtime.flags import config_prefix
from ..._runtime.native import binding
from ..._runtime.routing import announce_fallback, fallback_reason
from ..block.nodes import autocast_dtype
from ..linear import matmul

_HALVES = (torch.float16, torch.bfloat16)


def _result_shape(a: Tensor, b: Tensor, ends: Tensor) -> tuple[int, ...]:
    return (a.size(0), b.size(2)) if b.dim() == 3 else (ends.size(0), a.size(0), b.size(1))


def multiply(
    a: Tensor, b: Tensor, ends: Tensor, bias: Tensor | None, dtype: torch.dtype, config: str
) -> Tensor:
    """`[m, k] @ [groups, k, n]` or `[m, k] @ [k, n]`. Rows past the last group hold anything."""
    result = a.new_empty(_result_shape(a, b, ends), dtype=dtype)
    family = ("grouped" if b.dim() == 3 else "grouped_depth") + "_float" * (dtype is torch.float32)
    binding.grouped_gemm(family, [a, b.mT], ends, None, [result], [bias], [], [], "", config)
    return result


def _one_by_one(
    a: Tensor, b: Tensor, ends: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """One `matmul` for each group. It waits for the device, to learn their sizes."""
    size = a.size(0 if b.dim() == 3 else 1)
    bounds = list(itertools.accumulate((min(end, size) for end in ends.tolist()), max, initial=0))
    wide = (
        torch.float32
        if a.dtype in _HALVES and (bias is not None or dtype is torch.float32)
        else None
    )
    parts = []
    for group, (start, end) in enumerate(itertools.pairwise(bounds)):
        left, right = (a[start:end], b[group]) if b.dim() == 3 else (a[:, start:end], b[start:end])
        product = matmul(left, right, out_dtype=wide)
        parts.append((product if bias is None else product + bias[group]).to(dtype))
    if b.dim() == 2:
        return torch.stack(parts)
    return torch.cat([*parts, parts[0].new_zeros(size - bounds[-1], b.size(2))])


@torch.library.custom_op("torchlass::grouped_mm", mutates_args=())
def _grouped(
    a: Tensor, b: Tensor, ends: Tensor, bias: Tensor | None, dtype: torch.dtype, config: str
) -> Tensor:
    """Only ragged rows take a bias, of `[groups, n]`."""
    if a.dtype is torch.float32 or a.numel() == 0 or b.numel() == 0:
        return (
            _one_by_one(a, b, ends, bias, dtype)
            if a.numel()
            else _of_nothing(a, b, ends, bias, dtype)
        )
    if b.dim() == 2:
        # A group of K reads only its own end and the one before, so they must not decrease.
        ends = ends.cummax(0).values
    result = multiply(a, b, ends, bias, dtype, config)
    if b.dim() == 3:
        binding.zero_rows_past(result, ends)
    return result


def _of_nothing(
    a: Tensor, b: Tensor, ends: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    zeros = a.new_zeros(_result_shape(a, b, ends), dtype=dtype)
    if bias is None or zeros.numel() == 0:
        return zeros
    ones = a.new_ones(a.size(0), 1)
    result: Tensor = _grouped(ones, bias.unsqueeze(1), ends, None, dtype, "")
    return result


@_grouped.register_fake
def _(
    a: Tensor, b: Tensor, ends: Tensor, bias: Tensor | None, dtype: torch.dtype, config: str
) -> Tensor:
    return a.new_empty(_result_shape(a, b, ends), dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, ends, _, _, ctx.config = inputs
    wants_a, wants_b = ctx.needs_input_grad[:2]
    ctx.save_for_backward(a if wants_b else None, b if wants_a else None, ends)
    ctx.dtype, ctx.of_rows, ctx.b_is_transposed = a.dtype, b.dim() == 3, b.stride(-1) != 1


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b, ends), grad = ctx.saved_tensors, grad.to(ctx.dtype)
    wants_a, wants_b, _, wants_bias, *_ = ctx.needs_input_grad

    def product(left: Tensor, right: Tensor) -> Tensor:
        result: Tensor = _grouped(left, right, ends, None, ctx.dtype, ctx.config)
        return result

    of_a = of_b = of_bias = None
    if wants_a:
        of_a = product(grad, b.mT) if ctx.of_rows else product(b, grad.mT).t()
    # A weight's gradient gets the weight's layout, or accumulating it would cost a transpose.
    if wants_b and ctx.of_rows:
        of_b = product(grad.t(), a).mT if ctx.b_is_transposed else product(a.t(), grad)
    elif wants_b:
        of_b = product(a.t(), grad)
    if wants_bias:
        of_bias = product(grad.new_ones(grad.size(0), 8).t(), grad)[:, 0]
    return of_a, of_b, None, of_bias, None, None


_grouped.register_autograd(_backward, setup_context=_save)


def _check(a: Tensor, b: Tensor, offs: Tensor | None, bias: Tensor | None) -> int:
    """Returns the number of groups."""
    shapes = f"mat_a has shape {list(a.shape)} and mat_b {list(b.shape)}"
    if a.dim() not in (2, 3) or b.dim() not in (2, 3) or a.size(-1) != b.size(-2):
        raise RuntimeError(
            f"torchlass: both need 2 or 3 dimensions, and the same inner one, but {shapes}"
        )
    if (offs is None) != (a.dim() == b.dim() == 3):
        raise RuntimeError(
            f"torchlass: offs is needed if, and only if, an operand is a matrix; {shapes}"
        )
    if offs is not None and (offs.dim() != 1 or offs.dtype != torch.int32 or offs.size(0) == 0):
        raise RuntimeError(
            "torchlass: offs must be an int32 vector that is not empty, got "
            f"{offs.dtype} of shape {list(offs.shape)}"
        )
    groups = (a if offs is None else offs).size(0)
    if any(operand.dim() == 3 and operand.size(0) != groups for operand in (a, b)):
        raise RuntimeError(f"torchlass: there are {groups} groups, but {shapes}")
    for name, tensor in (("mat_b", b), ("offs", offs), ("bias", bias)):
        if tensor is not None and tensor.device != a.device:
            raise RuntimeError(
                f"torchlass: mat_a is on {a.device}, but {name} is on {tensor.device}"
            )
        if tensor is not None and tensor is not offs and tensor.dtype != a.dtype:
            raise RuntimeError(f"torchlass: mat_a is {a.dtype}, but {name} is {tensor.dtype}")
    if bias is not None and a.dim() > b.dim():
        raise RuntimeError("torchlass: groups of columns take no bias")
    if bias is not None and bias.shape not in ((groups, b.size(-1)), (b.size(-1),)):
        raise RuntimeError(
            f"torchlass: the bias must have shape [{groups}, {b.size(-1)}] or [{b.size(-1)}], "
            f"but has {list(bias.shape)}"
        )
    return groups


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Each group's `mat_a @ mat_b + bias`, in the forms of `torch.nn.functional.grouped_mm`.

    Args:
        offs: Where each group ends, as int32. It divides the rows of a 2-D `mat_a`, the columns of
            a 2-D `mat_b`, or K if both are 2-D. What lies past the last group gives zeros.
        bias: `[groups, n]`, or `[n]` for all.
        out_dtype: `torch.float32` returns the results of 16-bit inputs unrounded.
    """
    if (cast := autocast_dtype(mat_a)) and mat_a.dtype is not torch.float64:
        mat_a, mat_b, bias = mat_a.to(cast), mat_b.to(cast), None if bias is None else bias.to(cast)
    groups, dtype = _check(mat_a, mat_b, offs, bias), out_dtype or mat_a.dtype
    if dtype != mat_a.dtype and (dtype != torch.float32 or mat_a.dtype not in _HALVES):
        raise RuntimeError(
            f"torchlass: out_dtype must be float32 or the input's dtype {mat_a.dtype}, got {dtype}"
        )
    bias = None if bias is None else bias.expand(groups, -1)
    # Only ragged rows add their bias in the kernel.
    is_added_later = bias is not None and mat_a.dim() == mat_b.dim()
    wide = torch.promote_types(dtype, torch.float32) if is_added_later else dtype

    if offs is None:
        product = matmul(mat_a, mat_b, out_dtype=None if wide == mat_a.dtype else wide)
    else:
        by_columns = mat_a.dim() == 3
        a, b = (mat_b.t(), mat_a.mT) if by_columns else (mat_a, mat_b)
        arguments = a, b, offs, None if is_added_later else bias, wide
        if reason := fallback_reason(a, b, offs, bias):
            announce_fallback(reason, a, b)
        product = _one_by_one(*arguments) if reason else _grouped(*arguments, config_prefix())
        product = product.t().contiguous() if by_columns else product
    return (
        (product + bias.unsqueeze(1)).to(dtype) if bias is not None and is_added_later else product
    )
