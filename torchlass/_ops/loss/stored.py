"""Cross-entropy of logits that are in memory. They are read once, and once more for backward."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime.native import binding
from .objective import SETTINGS_SCHEMA, Objective, Settings, Statistics


def padded_matrix(like: Tensor, rows: int, cols: int) -> Tensor:
    """An empty matrix whose row stride is padded, so that TMA can read and write any width."""
    return like.new_empty(rows, cols + -cols % 64 if cols % 8 else cols)[:, :cols]


def statistics_of(products: Tensor, objective: Objective) -> Statistics:
    at_target = objective.logits(products.gather(1, objective.target[:, None])[:, 0].float())
    sums = binding.logit_statistics(products, *objective.for_passes())
    return Statistics(at_target, *sums.unbind(1))


def with_dense_rows(logits: Tensor) -> Tensor:
    return logits if logits.stride(1) == 1 else logits.contiguous()


@torch.library.custom_op(
    "torchlass::token_losses",
    mutates_args=(),
    schema=f"(Tensor logits, {SETTINGS_SCHEMA}) -> (Tensor, Tensor)",
)
def token_losses(logits: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    objective = Objective.of(Settings(*settings), logits.size(1))
    statistics = statistics_of(with_dense_rows(logits), objective)
    losses = objective.losses(statistics)
    return losses, objective.token_gradients(statistics, torch.ones_like(losses))


@token_losses.register_fake
def _(logits: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    losses = logits.new_empty(logits.size(0), dtype=torch.float32)
    return losses, losses.new_empty(logits.size(0), 4)


@torch.library.custom_op(
    "torchlass::logit_gradient",
    mutates_args=(),
    schema=f"(Tensor grad, Tensor per_unit, Tensor logits, {SETTINGS_SCHEMA}) -> Tensor",
)
def _logit_gradient(grad: Tensor, per_unit: Tensor, logits: Tensor, *settings: Any) -> Tensor:
    # The GPU is idle until this launches, so it skips `Objective.of`. Forward checked the targets.
    given = Settings(*settings)
    target, is_counted = given.counted_targets()
    tokens = per_unit.clone(memory_format=torch.contiguous_format)
    tokens[:, 1:].mul_(torch.where(is_counted, grad, 0)[:, None])
    result, weights = padded_matrix(logits, *logits.shape), given.smoothing_weights(logits.size(1))
    binding.logit_gradient_into(
        result, tokens, with_dense_rows(logits), target, weights, *given[-2:]
    )
    return result


@_logit_gradient.register_fake
def _(grad: Tensor, per_unit: Tensor, logits: Tensor, *settings: Any) -> Tensor:
    return padded_matrix(logits, *logits.shape)


def save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """For an operator whose outputs after the first are for its backward."""
    _, *extras = output if isinstance(output, (tuple, list)) else [output]
    ctx.save_for_backward(*extras, *inputs[:-4])
    ctx.mark_non_differentiable(*extras)
    ctx.set_materialize_grads(False)
    ctx.numbers = inputs[-4:]


NO_SETTINGS_GRADIENT = (None,) * len(Settings._fields)


def gradient_of_logits(
    grad: Tensor, per_unit: Tensor, logits: Tensor, settings: Settings
) -> Tensor:
    if torch.is_grad_enabled():
        losses = settings.in_torch(logits, "none")
        return torch.autograd.grad(losses, logits, grad, create_graph=True)[0]
    found: Tensor = _logit_gradient(grad, per_unit, logits, *settings)
    return found


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    per_unit, logits, *tensors = ctx.saved_tensors
    settings = Settings(*tensors, *ctx.numbers)
    found = None if grad is None else gradient_of_logits(grad, per_unit, logits, settings)
    return found, *NO_SETTINGS_GRADIENT


token_losses.register_autograd(_backward, setup_context=save_for_backward)


def cross_entropy(logits: Tensor, settings: Settings, reduction: str) -> Tensor:
    """A float32 loss. The logits must be a matrix that the kernels take, and not empty."""
    return settings.reduce(token_losses(logits, *settings)[0], reduction)
