"""Forwards that other libraries put on a single module, and the one that we put on a class."""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import jit, nn

from .assumptions import Obstacle
from .registry import Decorator, ask


def class_forward(kind: type[nn.Module]) -> Any:
    """The class's forward. None for TorchScript, whose Python code need not be what runs."""
    return None if issubclass(kind, jit.ScriptModule) else kind.forward


def is_own_forward(value: Any, module: nn.Module) -> bool:
    """Whether the value is the class's forward, bound to this module.

    A stock class's forward counts without its decorators too, since accelerate takes them off.
    """
    if not isinstance(value, MethodType) or value.__self__ is not module:
        return False
    kind, function = type(module), value.__func__
    return function is kind.forward or (
        not hasattr(kind, "_stock_class") and function is inspect.unwrap(kind.forward)
    )


def _cells_in(function: Any, seen: set[int]) -> Iterator[CellType]:
    """The filled cells of a function's closure, and of the functions in those cells."""
    if isinstance(function, FunctionType) and id(function) not in seen:
        seen.add(id(function))
        for cell in function.__closure__ or ():
            if cell != CellType():
                yield cell
                yield from _cells_in(cell.cell_contents, seen)


def forward_setters(module: nn.Module) -> list[Callable[[MethodType], None]]:
    """A setter for each place where a wrapper on this module keeps the class's forward.

    That is an attribute for accelerate, and a closure for transformers' parallelism.
    """
    attributes = vars(module)
    setters: list[Callable[[MethodType], None]] = [
        functools.partial(attributes.__setitem__, name)
        for name, value in attributes.items()
        if is_own_forward(value, module)
    ]
    seen: set[int] = set()
    return setters + [
        functools.partial(setattr, cell, "cell_contents")
        for name in ("forward", "_old_forward")
        for cell in _cells_in(attributes.get(name), seen)
        if is_own_forward(cell.cell_contents, module)
    ]


def replacing_library(module: nn.Module) -> str | None:
    """The library that has put a forward on the module, unless that calls the class's own."""
    forward = vars(module).get("forward")
    if forward is None or is_own_forward(inspect.unwrap(forward), module):
        return None
    # accelerate wraps whatever forward it finds, and keeps that here.
    inner = vars(module).get("_original_forward") or vars(module).get("_old_forward") or forward
    if is_own_forward(inner, module) or (inner is forward and forward_setters(module)):
        return None
    inner = getattr(inner, "func", inner)
    library = getattr(inner, "__globals__", {}).get("__name__") or inner.__module__
    return (library or "other code").partition(".")[0]


def replacement_of_forward(module: nn.Module) -> str | None:
    """`replacing_library`, worded as an obstacle."""
    return (library := replacing_library(module)) and f"{library} has replaced its forward"


def undecorated(function: Any) -> tuple[Any, list[Decorator]]:
    """The function inside, and its decorators from the outermost on, which must all be known."""
    decorators = []
    while hasattr(function, "__wrapped__"):
        decorator = ask(lambda library, function=function: library.decorator(function))  # type: ignore[misc]
        if decorator is None:
            home = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
            raise Obstacle(f"{function.__name__} has a decorator from {home}")
        decorators.append(decorator)
        function = function.__wrapped__
    return function, decorators


def rewrapped(wrapper: Any, inner: Any) -> FunctionType:
    """A copy of one decorator's wrapper, around another function."""
    itself = CellType()
    replaced = {id(wrapper.__wrapped__): CellType(inner), id(wrapper): itself}
    cells = tuple(replaced.get(id(cell.cell_contents), cell) for cell in wrapper.__closure__)
    copy = itself.cell_contents = FunctionType(wrapper.__code__, wrapper.__globals__, closure=cells)
    return copy


def is_outermost(function: Any) -> bool:
    decorator = ask(lambda library: library.decorator(function))
    return decorator is not None and decorator.is_outermost


def with_decorators_of(original: Any, function: FunctionType) -> FunctionType:
    """Puts copies of the original's decorators around the function, but for outermost ones."""
    if not hasattr(original, "__wrapped__"):
        return function
    inner = with_decorators_of(original.__wrapped__, function)
    return inner if is_outermost(original) else rewrapped(original, inner)


def in_place_of(stock: Any) -> Callable[[Any], Callable[..., Any]]:
    """Like `functools.wraps(stock)`, but TorchScript can then compile the stock method.

    TorchScript takes the source from the wrapped function, but looks its names up in the wrapper's
    globals. So the wrapper gets the stock method's globals too.
    """

    def decorate(method: Any) -> Any:
        code, own = method.__code__, method.__globals__
        used = {name: own[name] for name in ("__name__", *code.co_names) if name in own}
        scope = getattr(stock, "__globals__", {}) | used
        return functools.wraps(stock)(FunctionType(code, scope, closure=method.__closure__))

    return decorate
