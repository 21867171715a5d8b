"""A short function as one expression of its arguments, with its helpers written out.

torch's functions appear under their bare names, and every cast as `cast(tensor, dtype)`.
"""

import ast
import copy
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F

from ..purity import Binding, Unprovable, binding_of, is_literal
from .patterns import fill, match, name_of
from .reading import definition_of, parameters_of

_TORCH = {
    "cat": torch.cat,
    "float32": torch.float32,
    "layer_norm": F.layer_norm,
    "rms_norm": F.rms_norm,
    "rsqrt": torch.rsqrt,
    "stack": torch.stack,
}
_SPELLINGS = {
    "X.float()": "cast(X, float32)",
    "X.to(D)": "cast(X, D)",
    "X.type_as(Y)": "cast(X, Y.dtype)",
    "X.square()": "X.pow(2)",
    "X ** 2": "X.pow(2)",
    "X.rsqrt()": "rsqrt(X)",
    "X[..., 0::2]": "X[..., ::2]",
}
_MAX_DEPTH = 3


@dataclass(frozen=True)
class Premises:
    """What a formula took for granted, besides the code of the function itself."""

    bindings: tuple[Binding, ...]
    methods: tuple[tuple[str, Any], ...]
    # Attributes that chose a branch: the name, whether it was compared with None, and the outcome.
    switches: tuple[tuple[str, bool, bool], ...]

    def hold(self, module: Any = None) -> bool:
        for binding in self.bindings:
            if not binding.holds():
                return False
        for name, function in self.methods:
            if getattr(type(module), name) is not function or name in module.__dict__:
                return False
        for name, is_about_none, outcome in self.switches:
            value = getattr(module, name)
            if (value is not None if is_about_none else bool(value)) != outcome:
                return False
        return True


class _Reader:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.bindings: list[Binding] = []
        self.methods: list[tuple[str, Any]] = []
        self.switches: list[tuple[str, bool, bool]] = []

    def call(self, function: Any, arguments: list[ast.expr], depth: int = 0) -> ast.expr:
        definition = definition_of(function)
        names, defaults = parameters_of(definition), function.__defaults__ or ()
        missing = len(names) - len(arguments)
        if depth > _MAX_DEPTH or not 0 <= missing <= len(defaults) or not is_literal(defaults):
            raise Unprovable(f"{definition.name} has other parameters")
        values = [*arguments, *map(ast.Constant, defaults[len(defaults) - missing :])]
        scope = _Scope(self, function, dict(zip(names, values, strict=True)), depth)
        result = scope.run(definition.body)
        # A value that goes unused may have been computed for a side effect.
        if result is None or scope.unused:
            raise Unprovable(f"{definition.name} is not one formula")
        return result


class _Scope(ast.NodeTransformer):
    def __init__(
        self, reader: _Reader, function: FunctionType, values: dict[str, ast.expr], depth: int
    ) -> None:
        self.reader, self.function, self.values, self.depth = reader, function, values, depth
        self.unused: set[str] = set()

    def run(self, body: list[ast.stmt]) -> ast.expr | None:
        for statement in body:
            if isinstance(statement, ast.Return) and statement.value:
                result: ast.expr = self.visit(statement.value)
                return result
            if isinstance(statement, ast.If):
                if returned := self.run(
                    statement.body if self._decide(statement.test) else statement.orelse
                ):
                    return returned
            elif found := match("TARGET = VALUE", statement):
                self._assign(found["TARGET"], self.visit(found["VALUE"]))
            else:
                raise Unprovable(f"it has `{ast.unparse(statement).splitlines()[0]}`")
        return None

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        if (
            isinstance(target, ast.Tuple)
            and isinstance(value, ast.Tuple)
            and len(target.elts) == len(value.elts)
        ):
            for pair in zip(target.elts, value.elts, strict=True):
                self._assign(*pair)
        elif isinstance(target, ast.Name) and target.id not in self.unused:
            self.values[target.id] = value
            self.unused.add(target.id)
        else:
            raise Unprovable(f"it assigns to `{ast.unparse(target)}`")

    def _decide(self, test: ast.expr) -> bool:
        test = self.visit(test)
        about_none = match("self.A is not None", test)
        if not (found := about_none or match("self.A", test)):
            raise Unprovable(f"it depends on `{ast.unparse(test)}`")
        value = getattr(self.reader.module, found["A"], ...)
        if value is ... or not (about_none or isinstance(value, bool)):
            raise Unprovable(f"it depends on `{ast.unparse(test)}`")
        outcome = value is not None if about_none else value
        self.reader.switches.append((found["A"], bool(about_none), outcome))
        return outcome

    def _outside(self, node: ast.expr) -> Any:
        """What a global such as `torch.cat` is, or None for anything local."""
        attributes: tuple[str, ...] = ()
        while isinstance(node, ast.Attribute):
            attributes, node = (node.attr, *attributes), node.value
        code = self.function.__code__
        if not isinstance(node, ast.Name) or node.id in code.co_varnames:
            return None
        if node.id not in self.function.__globals__ and node.id not in code.co_freevars:
            raise Unprovable(f"it uses `{node.id}`")
        self.reader.bindings.append(binding := binding_of(self.function, node.id, attributes))
        return binding.value

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id not in self.values:
            return self._torch_name(node)
        self.unused.discard(node.id)
        return copy.deepcopy(self.values[node.id])

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        return self.generic_visit(node) if self._outside(node) is None else self._torch_name(node)

    def _torch_name(self, node: ast.expr) -> ast.Name:
        value = self._outside(node)
        for name, known in _TORCH.items():
            if value is known:
                return ast.Name(name, ast.Load())
        raise Unprovable(f"it uses `{ast.unparse(node)}`")

    def visit_Call(self, node: ast.Call) -> Any:
        # These are each the next positional parameter, wherever a known formula has them.
        while node.keywords and node.keywords[0].arg in ("dim", "dtype"):
            node.args.append(node.keywords.pop(0).value)
        helper, bound = self._outside(node.func), []
        if (found := match("self.METHOD", node.func)) and name_of(
            self.values.get("self")
        ) == "self":
            helper, bound = getattr(type(self.reader.module), found["METHOD"], None), [fill("self")]
            self.reader.methods.append((found["METHOD"], helper))
        if helper is None or node.keywords or any(helper is known for known in _TORCH.values()):
            return self.generic_visit(node)
        return self.reader.call(helper, [*bound, *map(self.visit, node.args)], self.depth + 1)

    def generic_visit(self, node: ast.AST) -> Any:
        node = super().generic_visit(node)
        for spelling, canonical in _SPELLINGS.items():
            if found := match(spelling, node):
                return fill(canonical, **{name: part for name, part in found.items() if name})
        return node


def formula_of(function: Any, names: list[str], module: Any = None) -> tuple[ast.expr, Premises]:
    """With these names for its arguments. A method's first is "self", which stands for `module`."""
    reader = _Reader(module)
    formula = reader.call(function, [ast.Name(name, ast.Load()) for name in names])
    found = (
        tuple(dict.fromkeys(items)) for items in (reader.bindings, reader.methods, reader.switches)
    )
    return formula, Premises(*found)  # type: ignore[arg-type]


def without_casts(formula: ast.expr, *tensors: str) -> ast.expr:
    """Drops casts to float32 and to these tensors' dtypes, which change only the rounding."""
    harmless = ["float32", *(f"{name}.dtype" for name in tensors)]

    class Uncast(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> Any:
            found = match("cast(X, D)", node)
            if found and ast.unparse(found["D"]) in harmless:
                return self.visit(found["X"])
            return self.generic_visit(node)

    bare: ast.expr = Uncast().visit(copy.deepcopy(formula))
    return bare


def has_casts(formula: ast.expr) -> bool:
    return any(match("cast(X, D)", node) for node in ast.walk(formula))
