"""Shows from bytecode that a function reads and changes nothing but its arguments.

A trace follows one path. It stands for every call only if no outside state can pick another.
"""

import builtins
import dis
import functools
import inspect
import itertools
import math
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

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


def is_literal(value: object) -> bool:
    if type(value) is tuple:
        return all(map(is_literal, value))
    return value is None or type(value) in (bool, int, float, str, torch.dtype)


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    own = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    nested = [_instructions(inner) for inner in code.co_consts if isinstance(inner, CodeType)]
    return [*own, *itertools.chain(*nested)]


def _outside_values(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The globals, closure cells and mutable defaults that it names, such as `torch.tanh`."""
    code = function.__code__
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    steps = _instructions(code)
    for position, step in enumerate(steps):
        name = step.argval
        if step.opname in _FORBIDDEN_INSTRUCTIONS:
            raise Unprovable(f"{code.co_name} {_FORBIDDEN_INSTRUCTIONS[step.opname]}")
        # A trace's stand-ins cannot intercept `is`, and are never the objects they stand for.
        if step.opname == "IS_OP" and steps[position - 1].opname != "LOAD_CONST":
            raise Unprovable(f"{code.co_name} compares objects by identity")
        if step.opname == "LOAD_GLOBAL":
            value = function.__globals__.get(name, getattr(builtins, name, None))
        elif step.opname in ("LOAD_DEREF", "STORE_DEREF") and name in cells:
            value = cells[name].cell_contents
        else:
            continue
        for access in steps[position + 1 :]:
            if access.opname not in ("LOAD_ATTR", "LOAD_METHOD") or type(value) is not ModuleType:
                break
            name, value = f"{name}.{access.argval}", getattr(value, access.argval, None)
        yield name, value
    for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
        if not is_literal(default):
            yield "a default argument", default


def require_pure(function: Any, seen: set[Any], name: str = "forward") -> None:
    """Raises `Unprovable` otherwise. `seen` gains everything that the function can reach."""
    if not (callable(function) or type(function) in (float, torch.dtype)):
        raise Unprovable(f"its forward refers to `{name}`, which cannot be traced")
    if function in seen:
        return
    seen.add(function)
    if (
        any(function is harmless for harmless in _HARMLESS)
        or (isinstance(function, torch.dtype) and name.startswith("torch."))
        or (isinstance(function, type) and issubclass(function, Exception))
        # These hand their arguments to the trace, which judges them.
        or function in torch.overrides.get_testing_overrides()
    ):
        return
    if not isinstance(function, FunctionType):
        raise Unprovable(f"its forward refers to `{name}`, which cannot be traced")
    for inner_name, value in _outside_values(function):
        require_pure(value, seen, inner_name)
