"""Joins tensors along their last dimension, and cuts one there, whatever their strides.

torch's `cat` moves a strided tensor an element at a time, and its result is always contiguous.
These move 16 bytes at a time, into the layout that the next step reads.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .nodes import applier, needs_composition

# A copy between views of this dtype moves 16 bytes at a time.
_WIDE = torch.complex128


def _can_widen(tensor: Tensor) -> bool:
    if type(tensor) is not Tensor or tensor.stride(-1) != 1 or tensor.is_neg():
        return False
    counts = tensor.size(-1), tensor.storage_offset(), *tensor.stride()[:-1]
    sizes = tensor.data_ptr(), *(count * tensor.itemsize for count in counts)
    return all(size % _WIDE.itemsize == 0 for size in sizes)


def _fill(whole: Tensor, parts: Sequence[Tensor | None], widths: Sequence[int]) -> Tensor:
    for place, part in zip(whole.split(widths, -1), parts, strict=True):
        if part is None:
            place.zero_()
        elif _can_widen(place) and _can_widen(part):
            place.view(_WIDE).copy_(part.view(_WIDE))
        else:
            place.copy_(part)
    return whole


def _empty(like: Tensor, shape: Sequence[int], is_by_token: bool) -> Tensor:
    """If `is_by_token`, `[batch, heads, positions, width]` has each token's heads adjacent."""
    order = (0, 2, 1, 3) if is_by_token else range(len(shape))
    return torch.empty_permuted(shape, [*order], dtype=like.dtype, device=like.device)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, is_by_token: bool, *parts: Tensor) -> Tensor:
        ctx.widths = [part.size(-1) for part in parts]
        shape = *parts[0].shape[:-1], sum(ctx.widths)
        return _fill(_empty(parts[0], shape, is_by_token), parts, ctx.widths)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *grad.split(ctx.widths, -1)


class _Cut(torch.autograd.Function):
    """Cuts a tensor into views. Backward joins their gradients in its layout, to save a copy."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, cut: Callable[[Tensor], Any]) -> tuple[Tensor, ...]:
        parts: tuple[Tensor, ...] = cut(whole)
        ctx.set_materialize_grads(False)
        ctx.shape, ctx.widths = whole.shape, [part.size(-1) for part in parts]
        ctx.is_by_token = whole.dim() == 4 and whole.stride(1) < whole.stride(2)
        return parts

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, None]:
        given = next((grad for grad in grads if grad is not None), None)
        if given is None:
            return None, None
        if not needs_composition(grads):
            return _fill(_empty(given, ctx.shape, ctx.is_by_token), grads, ctx.widths), None
        parts = [
            given.new_zeros(*ctx.shape[:-1], width) if grad is None else grad
            for grad, width in zip(grads, ctx.widths, strict=True)
        ]
        return torch.cat(parts, -1), None


join, cut = applier(_Join), applier(_Cut)
