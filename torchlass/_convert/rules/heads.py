"""Brings a model's heads and angles into the layout that the rotation's kernel takes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._runtime.routing import PLAIN_TYPES
from .pairs import Angles, RotationForm


def is_usual(form: RotationForm) -> bool:
    """Whether heads are `[batch, heads, positions, width]`, and angles have all but the heads."""
    return (
        form.new_axis == 1
        and form.interleaved == form.reads_interleaved
        and form.angles is not Angles.COMPLEX
        and form.rotated is None
        and form.rank in (None, 4)
    )


def for_each_column(form: RotationForm, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Turns the model's angles into the kernel's: a cosine and a sine for each rotated column."""
    if form.angles is Angles.COMPLEX:
        cos, sin = cos.real, sin.imag
    elif form.angles is Angles.FIRST_HALF:
        cos, sin = (x[..., : x.size(-1) // 2] for x in (cos, sin))
    if form.is_clockwise:
        sin = -sin
    if form.angles is Angles.COLUMNS:
        return cos, sin
    if form.interleaved:
        return cos.repeat_interleave(2, -1), sin.repeat_interleave(2, -1)
    return torch.cat((cos, cos), -1), torch.cat((sin, sin), -1)


def _in_four_dimensions(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 4 else tensor[(None,) * (4 - tensor.dim())]


def _fits(form: RotationForm, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> bool:
    rank, axis = query.dim(), form.new_axis
    if rank not in (3, 4) or key.dim() != rank or form.rank not in (None, rank):
        return False
    if cos.shape != sin.shape or cos.is_complex() != (form.angles is Angles.COMPLEX):
        return False
    if axis is None:
        return 0 < cos.dim() <= rank
    return 0 < cos.dim() < rank and -cos.dim() - 1 <= axis < cos.dim()


def in_any_layout(
    run: Callable[..., Any], form: RotationForm, is_transposed: bool, count: int
) -> Callable[..., Any]:
    """Wraps a rotation so that it takes heads in any layout, and returns `count` results.

    The heads' dimension is the one along which the angles are broadcast.
    """

    def launch(query: Any, key: Any, cos: Any, sin: Any, *weights: Any) -> Any:
        if not _fits(form, query, key, cos, sin) or (is_transposed and query.dim() != 4):
            return None
        if is_transposed:
            query, key = query.transpose(1, 2), key.transpose(1, 2)
        if form.new_axis is not None:
            cos, sin = cos.unsqueeze(form.new_axis), sin.unsqueeze(form.new_axis)
        rank = query.dim()
        query, key, cos, sin = map(_in_four_dimensions, (query, key, cos, sin))
        is_by_token = cos.size(1) != 1 or not cos.size(2) == query.size(2) == key.size(2)
        if is_by_token:
            query, key, cos, sin = (x.transpose(1, 2) for x in (query, key, cos, sin))
        if cos.size(1) != 1:
            return None
        cos, sin = for_each_column(form, cos.squeeze(1), sin.squeeze(1))
        if form.rotated not in (None, cos.size(2)):
            return None
        if form.interleaved != form.reads_interleaved:
            if form.is_partial or query.size(3) % 2 or key.size(3) % 2:
                return None
            query, key = (x.unflatten(3, (-1, 2)).mT.flatten(3) for x in (query, key))
        if count == 1:
            # The kernel needs at least one head of keys, so it gets a dummy.
            key = query[:, :1].detach()
        if (results := run(query, key, cos, sin, *weights)) is None:
            return None
        results = [x.transpose(1, 2) if is_by_token else x for x in results[:count]]
        return results if rank == 4 else [x.squeeze(0) for x in results]

    return launch


def as_torch_would(
    run: Callable[..., Any], form: RotationForm, is_transposed: bool
) -> Callable[..., Any]:
    """Wraps a rotation so that its results have the strides and `requires_grad` of torch's.

    The kernel keeps each token's heads together, and both its results share an autograd node.
    """

    def finished(result: Tensor, heads: Tensor, weight: Tensor | None) -> Tensor:
        if not (heads.requires_grad or (weight is not None and weight.requires_grad)):
            result = result.detach()
        is_in_order = (heads.stride(-3) >= heads.stride(-2)) != is_transposed
        return result.contiguous() if is_in_order or not form.keeps_strides else result

    def launch(query: Any, key: Any, cos: Any, sin: Any, *weights: Any) -> Any:
        results = run(query, key, cos, sin, *weights)
        return results and [*map(finished, results, (query, key), weights)]

    return launch


def for_plain_tensors(run: Callable[..., Any]) -> Callable[..., Any]:
    """Refuses subclasses and nested tensors, before `in_any_layout` asks them for their sizes."""

    def launch(query: Any, key: Any, cos: Any, sin: Any, *weights: Any) -> Any:
        for tensor in (query, key, cos, sin):
            if type(tensor) not in PLAIN_TYPES or tensor.is_nested:
                return None
        return run(query, key, cos, sin, *weights)

    return launch
