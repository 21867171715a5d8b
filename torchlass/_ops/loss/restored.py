"""Cross-entropy of logits that a model also returns, so that its caller may change them in place.

transformers' loss saves a float32 copy. This one saves the logits themselves, and if they have been
changed by the time of backward, it makes them again from the head's input.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..block.nodes import applier
from .objective import Settings
from .stored import NO_SETTINGS_GRADIENT, cross_entropy, gradient_of_logits, token_losses


class Origin(NamedTuple):
    """The logits equal `remake(source)`."""

    source: Tensor
    remake: Callable[[Tensor], Tensor]

    def then(self, step: Callable[[Tensor], Tensor]) -> "Origin":
        remake = self.remake
        return Origin(self.source, lambda source: step(remake(source)))


class _Watch:
    """Sees whether a tensor is changed in place, without keeping its memory."""

    def __init__(self, tensor: Tensor) -> None:
        self._counter, self._version = tensor.detach(), tensor._version
        self._counter.data = tensor.new_empty(0)

    def has_changed(self) -> bool:
        return self._counter._version != self._version


class _Unchecked(torch.autograd.Function):
    """An alias with a version of its own, which autograd therefore never finds changed."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.data

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return grads[0]


class _LossNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, source: Tensor, recipe: Any, *settings: Any) -> Tensor:
        losses: Tensor
        losses, per_unit = token_losses(logits, *settings)
        ctx.save_for_backward(per_unit, logits, source, *settings[:2])
        ctx.recipe, ctx.numbers = recipe, settings[2:]
        return losses

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        per_unit, logits, source, *tensors = ctx.saved_tensors
        remake, of_logits, of_source = ctx.recipe
        if of_logits.has_changed():
            if of_source.has_changed():
                raise RuntimeError(
                    "torchlass: the loss's backward needs the logits or the last hidden states, "
                    "but both have been changed in place; clone one of them first"
                )
            with torch.no_grad():
                logits.data = remake(source)
        found = gradient_of_logits(grads[0], per_unit, logits, Settings(*tensors, *ctx.numbers))
        return found, None, None, *NO_SETTINGS_GRADIENT


_unchecked, _apply = applier(_Unchecked), applier(_LossNode)


def restoring_cross_entropy(
    logits: Tensor, origin: Origin | None, settings: Settings, reduction: str
) -> Tensor:
    """A float32 loss. The logits must be a matrix that the kernels take, and not empty."""
    if origin is None or not logits.requires_grad:
        return cross_entropy(logits, settings, reduction)
    recipe = origin.remake, _Watch(logits), _Watch(origin.source)
    losses = _apply(_unchecked(logits), origin.source.data, recipe, *settings)
    return settings.reduce(losses, reduction)
