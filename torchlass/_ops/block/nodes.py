"""What the block's autograd nodes share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.internals import is_batched, is_legacy_batched

Gradients = list[Tensor | None]
_library = torch.library.Library("torchlass", "FRAGMENT")


def define_operator(schema: str, function: Callable[..., Any]) -> Any:
    """For compilers, which see one operator and trace the node inside it. Eager calls skip it."""
    name = _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, function, "CompositeImplicitAutograd")
    return getattr(torch.ops.torchlass, name).default


def with_alias(outputs: Sequence[Tensor], count: int, input: Tensor, forks: bool) -> list[Tensor]:
    """An operator's `count` outputs, and with `forks` an alias of its input.

    A node returns the alias only if it needs it. A program that was traced in one grad mode may run
    in another, so an operator always does.
    """
    return [*outputs, input.view_as(input)] if forks and len(outputs) == count else list(outputs)


def applier(node: Any) -> Callable[..., Any]:
    """`node.apply`, without its slow preparations for torch.func, under which no node runs."""
    return super(torch.autograd.Function, node).apply  # type: ignore[no-any-return]


def is_recorded(tensors: Iterable[Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    device = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def gradient_dtypes(tensors: Iterable[Tensor | None]) -> list[torch.dtype | None]:
    """None for each that takes no gradient."""
    return [
        None
        if t is None or not t.requires_grad
        else torch.float32
        if t.is_leaf and t.grad_dtype is torch.float32
        else t.dtype
        for t in tensors
    ]


def needs_composition(grads: Iterable[Tensor | None]) -> bool:
    """Whether this backward is differentiated again, or runs under a vmap."""
    return torch.is_grad_enabled() or any(
        grad is not None and (is_legacy_batched(grad) or is_batched(grad)) for grad in grads
    )


def differentiate(
    composition: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    wanted: Sequence[bool],
    grads: Sequence[Tensor | None],
) -> Gradients:
    """A node's backward, by way of the same function made of differentiable steps."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Through views, since one of the tensors may have been computed from another.
        views: list[Any] = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        outputs = composition(*views)
    pairs = [
        (y, g) for y, g in zip(outputs, grads, strict=True) if g is not None and y.requires_grad
    ]
    leaves = [view for view, is_wanted in zip(views, wanted, strict=False) if is_wanted]
    if not pairs or not leaves:
        return [None] * len(inputs)
    used, given = zip(*pairs, strict=True)
    found = iter(
        torch.autograd.grad(used, leaves, given, create_graph=create_graph, allow_unused=True)
    )
    return [next(found) if is_wanted else None for is_wanted in wanted[: len(inputs)]]
