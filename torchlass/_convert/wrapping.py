"""Forwards that other libraries put on a single module, and the one that we put on a class."""

import functools
import sys
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import jit, nn


def class_forward(kind: type[nn.Module]) -> Any:
    """None for a TorchScript class, whose Python code, if it has any, need not be what runs."""
    return None if issubclass(kind, jit.ScriptModule) else kind.forward


def _is_own_forward(value: Any, module: nn.Module) -> bool:
    return (
        isinstance(value, MethodType)
        and value.__self__ is module
        and value.__func__ is type(module).forward
    )


def _cells_in(function: Any, seen: set[int]) -> Iterator[CellType]:
    """Those of its closure, and of the functions in that."""
    if isinstance(function, FunctionType) and id(function) not in seen:
        seen.add(id(function))
        for cell in function.__closure__ or ():
            if cell != CellType():
                yield cell
                yield from _cells_in(cell.cell_contents, seen)


def forward_setters(module: nn.Module) -> list[Callable[[MethodType], None]]:
    """One for each place where a wrapper keeps the class's forward.

    That is an attribute for accelerate, and a closure for transformers' parallelism.
    """
    attributes = vars(module)
    setters: list[Callable[[MethodType], None]] = [
        functools.partial(attributes.__setitem__, name)
        for name, value in attributes.items()
        if _is_own_forward(value, module)
    ]
    seen: set[int] = set()
    return setters + [
        functools.partial(setattr, cell, "cell_contents")
        for name in ("forward", "_old_forward")
        for cell in _cells_in(attributes.get(name), seen)
        if _is_own_forward(cell.cell_contents, module)
    ]


def replacing_library(module: nn.Module) -> str | None:
    """The one that gave the module a forward of its own, if that does not lead to its class's."""
    forward = vars(module).get("forward")
    if forward is None or forward_setters(module):
        return None
    library = getattr(getattr(forward, "func", forward), "__module__", None) or "other code"
    return library.partition(".")[0]


def replacement_of_forward(module: nn.Module) -> str | None:
    """Words for that."""
    return (library := replacing_library(module)) and f"{library} has replaced its forward"


def wrapper_is_idle(module: Any) -> bool:
    """Whether its own forward adds nothing, for an input on the device of its weights.

    accelerate leaves one when it removes a hook, and a resident module's hook only moves inputs.
    """
    forward, hook = module.__dict__["forward"], module.__dict__.get("_hf_hook")
    if hook is None:
        return _is_own_forward(forward, module)
    return (
        type(hook) is getattr(sys.modules.get("accelerate.hooks"), "AlignDevicesHook", None)
        and not (hook.offload or hook.io_same_device or hook.no_grad)
        and type(forward) is functools.partial
        and forward.func.__module__ == "accelerate.hooks"
        and _is_own_forward(module._old_forward, module)
    )


def moves(module: Any, input: Any) -> bool:
    """Whether accelerate's hook may have work to do, as where a block lies on two devices."""
    device = getattr(input, "device", None)
    return any(weight.device != device for weight in module.parameters())


def in_place_of(stock: Any) -> Callable[[Any], Callable[..., Any]]:
    """`functools.wraps`, and TorchScript then compiles the stock method.

    It takes the source from the wrapped function, but looks its names up in the wrapper's globals.
    """

    def decorate(method: Any) -> Any:
        code, own = method.__code__, method.__globals__
        used = {name: own[name] for name in ("__name__", *code.co_names) if name in own}
        scope = getattr(stock, "__globals__", {}) | used
        return functools.wraps(stock)(FunctionType(code, scope, closure=method.__closure__))

    return decorate
