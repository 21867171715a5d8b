"""What the block's autograd nodes share."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.internals import (
    are_transforms_active,
    is_batched,
    is_legacy_batched,
    running_node,
    without_transforms,
)
from ..._runtime.native import binding
from ..._weights.format import Gradients, Layer

_FLOAT = torch.float32
_library = torch.library.Library("torchlass", "FRAGMENT")


def define_operator(schema: str, function: Callable[..., Any]) -> Any:
    """Defines `function` as an operator, which compilers see as one call and then trace into."""
    name = _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, function, "CompositeImplicitAutograd")
    return getattr(torch.ops.torchlass, name).default


def outside_transforms(record: Any) -> Callable[..., Any]:
    """Wraps a function to run with torch.func's transforms off, which would refuse its node."""

    def apply(*arguments: Any) -> Any:
        if not are_transforms_active():
            return record(*arguments)
        # Only a checkpoint's recomputation gets here, and its tensors are outside the transforms.
        with without_transforms():
            return record(*arguments)

    return apply


def applier(node: Any) -> Callable[..., Any]:
    """`node.apply`, without its slow preparations for torch.func."""
    return outside_transforms(super(torch.autograd.Function, node).apply)


@contextlib.contextmanager
def uncached_casts() -> Iterator[None]:
    """Autocast neither keeps the casts that it makes, nor uses those that it has."""
    caches = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(caches)


def is_recorded(tensors: Iterable[Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    device = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def fit_each_other(input: Tensor, layers: Sequence[Layer]) -> bool:
    """Whether these plain layers can read the input, and nothing is empty."""
    if input.dim() == 0 or input.numel() == 0:
        return False
    is_cast = autocast_dtype(input) is not None
    for weight, bias, *_ in layers:
        if weight.dim() != 2 or weight.size(1) != input.size(-1) or weight.size(0) == 0:
            return False
        if bias is not None and bias.shape != weight.shape[:1]:
            return False
        for dtype in (weight.dtype, input.dtype if bias is None else bias.dtype):
            if dtype is not input.dtype and (not is_cast or dtype is torch.float64):
                return False
    return True


def gradient_dtypes(tensors: Iterable[Any], wanted: Iterable[bool]) -> list[torch.dtype | None]:
    """The dtype to compute each tensor's gradient in, or None if it is not wanted."""
    dtypes: list[torch.dtype | None] = []
    for tensor, is_wanted in zip(tensors, wanted, strict=False):
        dtype = tensor.dtype if is_wanted else None
        if is_wanted and dtype is not _FLOAT and tensor.is_leaf and tensor.grad_dtype is _FLOAT:
            dtype = _FLOAT
        dtypes.append(dtype)
    return dtypes


def totals_of(ctx: Any, dtypes: Sequence[torch.dtype | None]) -> Gradients:
    """For each argument, the `.grad` that backward may add to by itself. Empty if there is none."""
    return binding.running_totals(dtypes) if running_node() is ctx else []


def needs_composition(grads: Iterable[Tensor | None]) -> bool:
    """Whether this backward is differentiated again, or runs under a vmap."""
    for grad in grads:
        if grad is not None and (is_legacy_batched(grad) or is_batched(grad)):
            return True
    return torch.is_grad_enabled()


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
        views: list[Any] = [x.view_as(x) if isinstance(x, Tensor) else x for x in inputs]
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
