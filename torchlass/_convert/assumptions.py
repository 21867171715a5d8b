"""The one kind of guard: conditions on a module, written as Python and checked in one function.

Whoever looks at a module to make a plan does so through `Assumptions`, which notes what was seen.
The conditions name the module `self`, so one plan serves every module for which they hold.
"""

import itertools
import linecache
import math
import re
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from .._runtime.native import binding

_MODULE = re.compile(r"\b_m\d+\b")
# The names that generated code gives to constants, submodules, values and a temporary.
RESERVED = re.compile(r"_c\d+_\w*|_[mv]\d+|_t")
_file_numbers = itertools.count()
# Maps each condition to its subject: code for the module or tensor that it is about, if
# `csrc/torch/quick_guard.h` can check it in C++. Otherwise the subject is None.
Conditions = Mapping[str, str | None]


class Obstacle(Exception):
    """Why something is not fused, in words that follow "as"."""


def is_literal(value: object) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(map(is_literal, value))  # type: ignore[call-overload]
    return value is None or value is ... or type(value) in (bool, int, float, str, torch.dtype)


@dataclass
class Scope:
    """The names by which generated code reaches constants and submodules. It holds no module."""

    constants: dict[str, Any] = field(default_factory=dict)
    # Each submodule's variable, with its parent's and its name there.
    children: dict[str, tuple[str, str]] = field(default_factory=dict)

    def copy(self) -> "Scope":
        return Scope(dict(self.constants), dict(self.children))

    def name_of(self, value: object) -> str:
        """Code for a constant: a literal if it has one, or else a variable."""
        if value is None or value is ... or type(value) in (bool, str):
            return "..." if value is ... else repr(value)
        if type(value) in (int, float) and math.isfinite(value):  # type: ignore[arg-type]
            return f"({value!r})"
        return self.variable_of(value)

    def variable_of(self, value: object) -> str:
        """The variable that holds a constant, even one that has a literal."""
        for name, known in self.constants.items():
            is_plain = type(value) in (tuple, torch.device) and type(known) is type(value)
            if known is value or (is_plain and repr(known) == repr(value) and known == value):
                return name
        label = getattr(value, "__name__", None) if callable(value) else None
        name = f"_c{len(self.constants)}_{re.sub(r'[^a-zA-Z0-9]', '_', str(label or ''))}"
        self.constants[name] = value
        return name

    def path_of(self, module: str) -> tuple[str, ...]:
        if module not in self.children:
            return ()
        parent, name = self.children[module]
        return *self.path_of(parent), name

    def lookups(self, lines: Iterable[str]) -> list[str]:
        """The statements that find the submodules that these lines use."""
        used = set(_MODULE.findall("\n".join(lines)))
        for module, (parent, _) in reversed(self.children.items()):
            if module in used:
                used.add(parent)
        return [
            f"{module} = {parent}._modules[{name!r}]"
            for module, (parent, name) in self.children.items()
            if module in used
        ]

    def function(self, name: str, parameters: str, body: list[str]) -> FunctionType:
        """Compiles a function in this scope. Tracebacks and `inspect.getsource` show its source."""
        lines = [f"def {name}({parameters}):\n", *(f"    {line}\n" for line in body)]
        file = f"<torchlass {name} {next(_file_numbers)}>"
        linecache.cache[file] = sum(map(len, lines)), None, lines, file
        namespace = dict(self.constants)
        exec(compile("".join(lines), file, "exec"), namespace)
        function: FunctionType = namespace[name]
        # The code outlives the function wherever another is made from it.
        weakref.finalize(function.__code__, linecache.cache.pop, file, None)
        return function


class Assumptions:
    """What a plan assumes of one module. Only `scope` and `conditions` outlive the planning."""

    def __init__(
        self, module: nn.Module, scope: Scope | None = None, conditions: Conditions | None = None
    ) -> None:
        self.scope = scope.copy() if scope else Scope()
        self.conditions = dict(conditions or {})
        self.modules: dict[str, Any] = {"self": module}
        self._variables = {place: variable for variable, place in self.scope.children.items()}
        for variable, (parent, name) in self.scope.children.items():
            self.modules[variable] = getattr(self.modules[parent], "_modules", {}).get(name)

    def child(self, parent: str, name: str) -> str:
        """The variable of a submodule."""
        if (parent, name) not in self._variables:
            variable = self._variables[parent, name] = f"_m{len(self._variables)}"
            self.scope.children[variable] = parent, name
            self.modules[variable] = self.modules[parent]._modules[name]
        return self._variables[parent, name]

    def label(self, module: str) -> str:
        return ".".join(self.scope.path_of(module)) or "it"

    def peek(self, code: str) -> Any:
        """Evaluates the code now, and assumes nothing of its value."""
        return eval(code, dict(self.scope.constants), self.modules)

    def require(self, condition: str, subject: str | None = None) -> None:
        """Adds a condition that is known to hold now. See `Conditions` for `subject`."""
        self.conditions[condition] = subject

    def decide(self, code: str) -> bool:
        """Evaluates the code as a bool, and assumes that answer from here on."""
        outcome = bool(self.peek(code))
        self.require(code if outcome else f"not ({code})")
        return outcome

    def fix(self, code: str) -> Any:
        """Evaluates the code, and assumes that value from here on."""
        value = self.peek(code)
        self.require_value(code, value)
        return value

    def require_value(self, code: str, value: object) -> None:
        name = self.scope.name_of(value)
        if type(value) in (int, float, str):
            # A tensor could equal a number too.
            self.require(f"type({code}) is {type(value).__name__} and {code} == {name}")
        elif isinstance(value, (tuple, torch.device)):
            self.require(f"{code} == {name}")
        else:
            self.require(f"{code} is {name}")

    def _quick_check(self, subjects: list[str]) -> str:
        """Code that is true only if the conditions on these modules and tensors hold."""
        modules = [code for code in subjects if code in self.modules]
        tensors = [code for code in subjects if code not in self.modules]
        holds = self.scope.variable_of(binding.QuickGuard([*map(self.peek, tensors)]).holds)
        lists = ("".join(f"{code}, " for code in codes) for codes in (modules, tensors))
        return "{}(({}), ({}))".format(holds, *lists)

    def guard(self) -> Callable[[nn.Module], bool]:
        """Generates the function that says whether all the conditions hold for a module."""
        checks, usual, subjects = list[str](), list[str](), list[str]()
        for condition, subject in self.conditions.items():
            (usual if subject and binding else checks).append(f"if not ({condition}): return False")
            subjects += [subject] if subject else []
        if usual:
            # The compiler has to trace the conditions themselves.
            compiles = self.scope.name_of(is_dynamo_compiling)
            checks += [
                f"if not {compiles}() and {self._quick_check(subjects)}: return True",
                *usual,
            ]
        body = [f"    {line}" for line in (*self.scope.lookups(checks), *checks, "return True")]
        # A child or an attribute may be gone, or a setting may now be a zero to divide by.
        ending = ["except Exception:", "    return False"]
        return self.scope.function("holds", "self", ["try:", *body, *ending])
