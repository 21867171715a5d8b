"""Conversions between a DTensor and a rank's shard, differentiable any number of times.

In torch 2.11 the backward of `to_local` and of `redistribute` cuts the graph, which silently drops
second-order terms. Here each step's backward is another of these steps.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function
from torch.distributed.tensor import DTensor, Placement, Replicate


class Layout(NamedTuple):
    mesh: Any
    shape: torch.Size
    placements: tuple[Placement, ...]
    grad_placements: tuple[Placement, ...]

    @staticmethod
    def of(mesh: Any, shape: torch.Size, pairs: Sequence[tuple[Placement, Placement]]) -> "Layout":
        return Layout(mesh, shape, tuple(p for p, _ in pairs), tuple(grad for _, grad in pairs))

    def of_gradient(self) -> "Layout":
        return Layout(self.mesh, self.shape, self.grad_placements, self.placements)


def _without_sums(placements: Sequence[Placement]) -> tuple[Placement, ...]:
    return tuple(Replicate() if placement.is_partial() else placement for placement in placements)


class _Redistribute(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Any, placements: tuple[Placement, ...]) -> Any:
        ctx.placements = _without_sums(tensor.placements)
        return tensor.redistribute(placements=placements)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return _redistribute(grad, ctx.placements), None


def _redistribute(tensor: Any, placements: tuple[Placement, ...]) -> Any:
    is_in_place = tuple(tensor.placements) == placements
    return tensor if is_in_place else _Redistribute.apply(tensor, placements)


class _ToLocal(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Any, layout: Layout) -> Any:
        ctx.layout = layout
        local = tensor.to_local()
        # To make a Partial, rank 0 keeps the value and the others get zeros. Dividing would round.
        for dim, placement in enumerate(layout.placements):
            if placement.is_partial() and layout.mesh.get_local_rank(dim) > 0:
                return torch.zeros_like(local)
        return local.view_as(local)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return from_local(grad, ctx.layout.of_gradient()), None


class _FromLocal(Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, layout: Layout) -> Any:
        ctx.layout = layout
        strides = [1]
        for size in reversed(layout.shape[1:]):
            strides.insert(0, strides[0] * size)
        return DTensor.from_local(
            local.contiguous(),
            layout.mesh,
            layout.placements,
            shape=layout.shape,
            stride=tuple(strides),
        )

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return to_local(grad, ctx.layout.of_gradient()), None


def to_local(tensor: Any, layout: Layout) -> Tensor:
    local: Tensor = _ToLocal.apply(_redistribute(tensor, _without_sums(layout.placements)), layout)
    return local


def from_local(local: Tensor, layout: Layout) -> Tensor:
    tensor: Tensor = _FromLocal.apply(local, layout)
    return tensor
