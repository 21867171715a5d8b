"""Three ways to the losses of an output layer, which differ in what they leave to backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.library import CustomOpDef  # type: ignore[attr-defined]

from ..._runtime.import_hook import when_imported
from ..block.nodes import totals_of
from ..linear import linear
from .flops import register_formulas
from .gradients import Factored, scaled_rows
from .head import Head
from .objective import SETTINGS_SCHEMA, Objective, Settings, counted_first
from .stored import NO_SETTINGS_GRADIENT, save_for_backward

Gradients = list[Tensor | None]
_ARGUMENTS = f"Tensor input, Tensor weight, Tensor? bias, {SETTINGS_SCHEMA}"
_FOUR = "(Tensor, Tensor, Tensor, Tensor)"


def _operator(name: str, schema: str) -> Callable[[Callable[..., Any]], CustomOpDef]:
    return torch.library.custom_op(f"torchlass::{name}", mutates_args=(), schema=schema)


def _head_and_objective(arguments: tuple[Any, ...]) -> tuple[Head, Objective]:
    head = Head(*arguments[:3])
    return head, Objective.of(Settings(*arguments[3:]), head.weight.size(0))


def _per_token(input: Tensor) -> Tensor:
    return input.new_empty(input.size(0), dtype=torch.float32)


@_operator("head_losses", f"({_ARGUMENTS}) -> Tensor")
def _head_losses(*arguments: Any) -> Tensor:
    """It keeps nothing, so backward makes the logits again."""
    head, objective = _head_and_objective(arguments)
    return torch.cat([head.part(rows).losses(objective.part(rows)) for rows in head.chunks()])


@_head_losses.register_fake
def _(input: Tensor, *_: Any) -> Tensor:
    return _per_token(input)


@_operator("head_gradients", f"(Tensor grad, bool[] wanted, {_ARGUMENTS}) -> {_FOUR}")
def _head_gradients(grad: Tensor, wanted: list[bool], *arguments: Any) -> tuple[Tensor, ...]:
    head, objective = _head_and_objective(arguments)
    return tuple(head.sweep(objective, grad, wanted, head.input.dtype))


@_head_gradients.register_fake
def _(grad: Tensor, wanted: list[bool], *arguments: Any) -> tuple[Tensor, ...]:
    return tuple(Head(*arguments[:3]).empty_results(wanted, arguments[0].dtype))


def _recompute(
    head: Head, settings: Settings, grad: Tensor, wanted: list[bool], _: Tensor | None
) -> Gradients:
    return list(_head_gradients(grad, wanted, *head, *settings)[1:])


@_operator("head_losses_and_exponentials", f"({_ARGUMENTS}) -> {_FOUR}")
def _with_exponentials(*arguments: Any) -> tuple[Tensor, ...]:
    """For tokens that fit in one chunk. Backward is then two GEMMs, whatever its gradient."""
    head, objective = _head_and_objective(arguments)
    losses, gradient = head.losses_and_exponentials(objective)
    return losses, gradient.stored, gradient.lone, gradient.factors


@_with_exponentials.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    head = Head(*arguments[:3])
    losses, lone, factors = (_per_token(head.input) for _ in range(3))
    return losses, head.empty_logits(), lone, factors


def _multiply(
    head: Head,
    settings: Settings,
    grad: Tensor,
    wanted: list[bool],
    total: Tensor | None,
    *kept: Tensor,
) -> Gradients:
    """The backward of `_with_exponentials`."""
    stored, lone, factors = kept
    is_counted = settings.target != settings.ignore_index
    factors, target = (
        factors * torch.where(is_counted, grad, 0),
        settings.target.clamp(0, stored.size(1) - 1),
    )
    gradient = Factored(stored, lone, factors, target, head.leading_tokens(is_counted))
    of_input = gradient.of_input(head.weight, head.input.dtype) if wanted[0] else None
    of_weight = None
    if total is not None and total.is_contiguous() and total.data_ptr() % 16 == 0:
        gradient.add_for_weight(head.input, total, is_first=False)
    elif wanted[1]:
        of_weight = gradient.of_weight(head.input)
    return [of_input, of_weight, gradient.of_bias() if wanted[2] else None]


@_operator("head_loss_and_gradients", f"(bool[] wanted, {_ARGUMENTS}) -> {_FOUR}")
def _with_gradients(wanted: list[bool], *arguments: Any) -> tuple[Tensor, ...]:
    """The losses' sum. Backward's gradient is one number, so all the rest can be done now."""
    head, objective = _head_and_objective(arguments)
    ones = _per_token(head.input).fill_(1)
    losses, *gradients = head.sweep(objective, ones, wanted, torch.float32)
    return losses.sum(), *gradients


@_with_gradients.register_fake
def _(wanted: list[bool], *arguments: Any) -> tuple[Tensor, ...]:
    losses, *gradients = Head(*arguments[:3]).empty_results(wanted, torch.float32)
    return losses.sum(), *gradients


def _scale(
    head: Head,
    settings: Settings,
    grad: Tensor,
    wanted: list[bool],
    total: Tensor | None,
    *kept: Tensor,
) -> Gradients:
    """The backward of `_with_gradients`, which only has to scale what that computed."""
    # A program that was traced with a frozen tensor may be run with a trained one.
    if any(is_wanted and not part.numel() for is_wanted, part in zip(wanted, kept, strict=True)):
        return _recompute(head, settings, grad.expand(head.input.size(0)), wanted, total)
    return [
        scaled_rows(torch.atleast_2d(part), grad, head.input.dtype).view(part.shape)
        if is_wanted
        else None
        for is_wanted, part in zip(wanted, kept, strict=True)
    ]


def _differentiably(head: Head, settings: Settings, grad: Tensor, wanted: list[bool]) -> Gradients:
    # Through views, since one of the tensors may have been computed from another.
    views: list[Any] = [None if tensor is None else tensor.view_as(tensor) for tensor in head]
    loss = settings.in_torch(linear(*views), "none" if grad.dim() else "sum")
    leaves = [view for view, is_wanted in zip(views, wanted, strict=True) if is_wanted]
    found = iter(torch.autograd.grad(loss, leaves, grad, create_graph=True))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _register_backward(
    operator: CustomOpDef, formula: Callable[..., Gradients], first: int = 0
) -> None:
    """`first` is the input's place among the arguments. Autograd rounds a float32 gradient.

    A formula is also given the weight's `.grad`, if it may add to that.
    """

    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        *kept, input, weight, bias, target, class_weights = ctx.saved_tensors
        head, settings = Head(input, weight, bias), Settings(target, class_weights, *ctx.numbers)
        wanted = list(ctx.needs_input_grad[first : first + 3])
        found: Gradients = [None] * 3
        if grad is not None and torch.is_grad_enabled():
            found = _differentiably(head, settings, grad, wanted)
        elif grad is not None:
            totals = totals_of(ctx, [input.dtype if each else None for each in wanted])
            found = formula(head, settings, grad, wanted, totals[1] if totals else None, *kept)
        found = [part if is_wanted else None for part, is_wanted in zip(found, wanted, strict=True)]
        return *[None] * first, *found, *NO_SETTINGS_GRADIENT

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        save_for_backward(ctx, inputs[first:], output)

    operator.register_autograd(backward, setup_context=save)


_register_backward(_head_losses, _recompute)
_register_backward(_with_exponentials, _multiply)
_register_backward(_with_gradients, _scale, first=1)
when_imported("torch.utils.flop_counter", register_formulas)


def _loss(head: Head, settings: Settings, reduction: str) -> Tensor:
    """Picks an operator. `_head_losses` comes last, since its backward takes a fourth GEMM."""
    is_recording = torch.is_grad_enabled()
    wanted = [is_recording and tensor is not None and tensor.requires_grad for tensor in head]
    if any(wanted):
        fits = head.fits_whole(trains_weight=wanted[1])
        if head.stores_exponentials(settings.smoothing > 0, settings.cap) and fits:
            return settings.reduce(_with_exponentials(*head, *settings)[0], reduction)
        if reduction != "none" and head.can_hold_float_gradient():
            total: Tensor = _with_gradients(wanted, *head, *settings)[0]
            return settings.mean(total) if reduction == "mean" else total
    return settings.reduce(_head_losses(*head, *settings), reduction)


def head_loss(head: Head, settings: Settings, reduction: str) -> Tensor:
    """The GEMMs stop at the last token that counts, so those go first."""
    if not (
        head.can_skip_tokens() and head.stores_exponentials(settings.smoothing > 0, settings.cap)
    ):
        return _loss(head, settings, reduction)
    input, settings, places = counted_first(head.input, settings)
    loss = _loss(head._replace(input=input), settings, reduction)
    return loss.index_select(0, places) if reduction == "none" else loss
