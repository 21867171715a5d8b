"""The wrappers that transformers puts around a forward or a function, and what is known of each."""

import inspect
from types import CellType, FunctionType
from typing import Any

from ..guards import is_hooked
from ..purity import Unprovable

# By source and name. These two rename keywords, and choose the kernel hub's functions.
_TRANSPARENT = {("transformers.utils.deprecation", "wrapped_func"), ("kernels", "new_forward")}
_CHECKPOINTING = "transformers.modeling_layers", "forward_with_checkpointing"
_HUB_FUNCTION = "kernels", "forward"


def _identity(function: Any) -> tuple[str, str] | None:
    if not isinstance(function, FunctionType):
        return None
    source = function.__globals__.get("__name__", "")
    return "kernels" if source.startswith("kernels.") else source, function.__code__.co_name


def is_checkpointing(function: Any) -> bool:
    """Such a wrapper acts only while it is the class's own forward."""
    return _identity(function) == _CHECKPOINTING


def unwrapped(function: Any) -> Any:
    while hasattr(function, "__wrapped__"):
        if _identity(function) not in _TRANSPARENT and not is_checkpointing(function):
            raise Unprovable("its forward is wrapped")
        function = function.__wrapped__
    return function


def rewrapped(wrapper: Any, inner: Any) -> FunctionType:
    """A copy of one wrapper, around another function."""
    itself = CellType()
    replaced = {id(wrapper.__wrapped__): CellType(inner), id(wrapper): itself}
    cells = tuple(replaced.get(id(cell.cell_contents), cell) for cell in wrapper.__closure__)
    copy = itself.cell_contents = FunctionType(wrapper.__code__, wrapper.__globals__, closure=cells)
    return copy


def with_wrappers_of(original: Any, function: FunctionType) -> FunctionType:
    """All but checkpointing, which has to come last."""
    if not hasattr(original, "__wrapped__"):
        return function
    inner = with_wrappers_of(original.__wrapped__, function)
    return inner if is_checkpointing(original) else rewrapped(original, inner)


def plain_function(function: Any) -> Any:
    """The kernel hub turns a function into a module, which calls it until `kernelize` is used."""
    forward = getattr(type(function), "forward", None)
    if forward is None or _identity(forward) != _HUB_FUNCTION:
        return function
    return inspect.getclosurevars(forward).nonlocals.get("func", function)


def is_kernelized(owner: Any, function: Any) -> bool:
    """For a function that `plain_function` unwraps. Each model has its own copy of the module."""
    copies = owner.__dict__.get("_kernel_funcs", {}).values()
    return any(is_hooked(module) for module in (function, *copies))
