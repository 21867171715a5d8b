"""Shows from bytecode that a function reads and changes nothing but its arguments.

A trace follows one path. It stands for every call only if no outside state can pick another.
"""

import dis
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any, NoReturn

import torch


class Unprovable(Exception):
    """Why a forward cannot be shown to equal a fused one."""


_HARMLESS = (
    *(abs, bool, float, int, isinstance, len, max, min, range, tuple, zip),
    *(inspect.signature, torch.Tensor),
    *(value for name, value in vars(math).items() if not name.startswith("_")),
)
_FORBIDDEN_INSTRUCTIONS = {
    "STORE_GLOBAL": "sets a global",
    "DELETE_GLOBAL": "deletes a global",
    "STORE_ATTR": "sets an attribute",
    "IMPORT_NAME": "imports a module",
    "POP_EXCEPT": "has a try or with block",
}


def _is_harmless(value: object) -> bool:
    return any(value is harmless for harmless in _HARMLESS)


def is_literal(value: object) -> bool:
    if type(value) is tuple:
        return all(map(is_literal, value))
    return value is None or type(value) in (bool, int, float, str, torch.dtype)


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    own = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    nested = [_instructions(inner) for inner in code.co_consts if isinstance(inner, CodeType)]
    return [*own, *itertools.chain(*nested)]


def _reader(function: FunctionType, name: str) -> Callable[[], Any]:
    """`lambda: name`, in the scope of `function`.

    torch.compile follows this, but fails on a function whose cells have been read directly.
    """
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if name in cells:
        reads_a_cell = (lambda: name).__code__
        return FunctionType(reads_a_cell, function.__globals__, closure=(cells[name],))
    reads_a_global = (lambda: object).__code__
    return FunctionType(reads_a_global.replace(co_names=(name,)), function.__globals__)


@dataclass(frozen=True)
class Binding:
    """What a name from outside a function, such as `F.gelu`, meant when it was traced."""

    function: FunctionType
    name: str
    attributes: tuple[str, ...]
    value: Any
    read: Callable[[], Any] = field(compare=False)

    def __str__(self) -> str:
        return ".".join((self.name, *self.attributes))

    def holds(self) -> bool:
        value = self.read()
        for attribute in self.attributes:
            value = getattr(value, attribute, None)
        return value is self.value


def binding_of(function: FunctionType, name: str, attributes: tuple[str, ...]) -> Binding:
    read = _reader(function, name)
    value = functools.reduce(lambda owner, name: getattr(owner, name, None), attributes, read())
    return Binding(function, name, attributes, value, read)


# Each function or value that a forward can reach, with the names in it to check on each call.
Reached = dict[Any, tuple[Binding, ...]]


def _bindings(function: FunctionType) -> Iterator[Binding]:
    """The globals and closure cells that it names. Raises at an instruction that is not pure."""
    code = function.__code__
    steps = _instructions(code)
    for position, step in enumerate(steps):
        is_free = step.opcode in dis.hasfree and step.argval in code.co_freevars
        if step.opname in _FORBIDDEN_INSTRUCTIONS:
            raise Unprovable(f"{code.co_name} {_FORBIDDEN_INSTRUCTIONS[step.opname]}")
        if step.opname == "STORE_DEREF" and is_free:
            raise Unprovable(f"{code.co_name} sets a nonlocal")
        # A trace's stand-ins cannot intercept `is`, and are never the objects they stand for.
        if step.opname == "IS_OP" and steps[position - 1].opname != "LOAD_CONST":
            raise Unprovable(f"{code.co_name} compares objects by identity")
        if step.opname != "LOAD_GLOBAL" and not (step.opname == "LOAD_DEREF" and is_free):
            continue
        read = _reader(function, step.argval)
        try:
            value, attributes = read(), []
        except NameError:
            continue  # A trace that gets there fails by itself.
        for access in steps[position + 1 :]:
            if access.opname not in ("LOAD_ATTR", "LOAD_METHOD") or type(value) is not ModuleType:
                break
            attributes.append(access.argval)
            value = getattr(value, access.argval, None)
        yield Binding(function, step.argval, tuple(attributes), value, read)


def require_pure(
    function: Any, reached: Reached, name: str = "forward", unused: Container[str] = ()
) -> None:
    """Raises `Unprovable` otherwise. `reached` gains everything that the function can reach."""
    if not (callable(function) or type(function) in (bool, float, torch.dtype)):
        raise Unprovable(f"its forward refers to `{name}`, which cannot be traced")
    if function in reached:
        return
    reached[function] = ()
    if (
        _is_harmless(function)
        or type(function) is bool
        or (isinstance(function, torch.dtype) and name.startswith("torch."))
        or (isinstance(function, type) and issubclass(function, Exception))
        # These hand their arguments to the trace, which judges them.
        or function in torch.overrides.get_testing_overrides()
    ):
        return
    if not isinstance(function, FunctionType):
        raise Unprovable(f"its forward refers to `{name}`, which cannot be traced")
    bindings = tuple(_bindings(function))
    # torch's compilers put their own versions in place of some harmless ones.
    reached[function] = tuple(binding for binding in bindings if not _is_harmless(binding.value))
    for binding in bindings:
        if binding.name not in unused:
            require_pure(binding.value, reached, str(binding))
    for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
        if not is_literal(default):
            require_pure(default, reached, "a default argument")


def _refusal(name: str) -> Any:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise Unprovable(f"its forward calls `{name}`, which cannot be traced")

    return type("Refusal", (), dict.fromkeys(["__call__", "__getattribute__", "__eq__"], refuse))()


def _is_impure_global(binding: Binding) -> bool:
    is_global = not binding.attributes and binding.name not in binding.function.__code__.co_freevars
    try:
        if is_global and isinstance(binding.value, FunctionType):
            require_pure(binding.value, {})
    except Unprovable:
        return True
    return False


def traceable(forward: Any, reached: Reached) -> Any:
    """`require_pure`, but it may name impure functions, as a warning for an old argument does.

    In the copy that is returned, a call of one ends the trace.
    """
    bindings = _bindings(forward) if isinstance(forward, FunctionType) else ()
    refusals = {b.name: _refusal(b.name) for b in bindings if _is_impure_global(b)}
    require_pure(forward, reached, unused=refusals.keys())
    if not refusals:
        return forward
    scope = forward.__globals__ | refusals
    copy = FunctionType(forward.__code__, scope, None, forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy
