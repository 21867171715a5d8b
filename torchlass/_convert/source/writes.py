"""Whether a function may change, in place, a tensor that other code can see.

A wrong yes costs a copy, so whatever is not known counts as one.
"""

import ast
import functools
import inspect
import re
from collections.abc import Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any

from ..purity import Unprovable
from .patterns import name_of
from .reading import definition_of, parameters_of

# Functions and methods whose result shares no memory with their arguments.
_MAKERS = re.compile(
    r"(new_)?(empty|full|ones|zeros)(_like)?|arange|cat|clone|div|gather|len|linear|matmul|max|mean"
    r"|min|range|sigmoid|size|softmax|stack|sum|topk|where"
)
_METADATA = frozenset({"shape", "dtype", "device", "ndim"})
# Beyond the file that is being read, their functions write only where a name or keyword says so.
_LIBRARIES = frozenset({"torch", "torchlass", "transformers", "kernels"})
_AUGMENTING = frozenset({"iadd", "isub", "imul", "itruediv", "ipow", "setitem"})
ALWAYS = "True"


def _constant(node: ast.AST) -> Any:
    return node.value if isinstance(node, ast.Constant) else None


def _last_name(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _is_in_place(call: ast.Call) -> bool:
    name = _last_name(call.func)
    if name.startswith("__"):
        name = name.strip("_")
    return name.endswith("_") or name in _AUGMENTING


def _names(node: ast.AST, context: type = ast.expr_context) -> set[str]:
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, context)}


class _Scan:
    """Goes through a function's statements, and knows which variables hold a fresh tensor.

    That is one that the function has made, and has not yet given another name or passed on.
    """

    def __init__(self, definition: ast.FunctionDef, function: FunctionType) -> None:
        self._modules = {
            name for name, value in function.__globals__.items() if isinstance(value, ModuleType)
        } - _names(definition, ast.Store)
        self._has_self = parameters_of(definition)[:1] == ["self"]
        self._containers = {
            name_of(node.targets[0])
            for node in ast.walk(definition)
            if isinstance(node, ast.Assign) and isinstance(node.value, (ast.Dict, ast.List))
        } - {None}

    def _roots(self, node: ast.AST) -> set[str]:
        """The variables with which its value may share memory."""
        if isinstance(node, ast.Name):
            return {node.id} - self._modules
        if isinstance(node, (ast.BinOp, ast.UnaryOp, ast.Compare)):
            return set()
        if isinstance(node, (ast.Attribute, ast.Subscript)):
            return set() if _last_name(node) in _METADATA else self._roots(node.value)
        is_childs = isinstance(node, ast.Call) and "self" in self._roots(node.func)
        if (
            isinstance(node, ast.Call)
            and not is_childs
            and _MAKERS.fullmatch(_last_name(node.func))
        ):
            return set()
        return set[str]().union(*map(self._roots, ast.iter_child_nodes(node)))

    def _written(self, node: ast.AST) -> Iterator[ast.AST]:
        """The expressions whose values this node may write to."""
        if isinstance(node, ast.AugAssign) and not isinstance(node.value, (ast.Tuple, ast.List)):
            yield node.target
        elif isinstance(node, ast.Assign) and not isinstance(_constant(node.value), bool):
            for item in (part for target in node.targets for part in ast.walk(target)):
                if isinstance(item, ast.Subscript) and isinstance(item.ctx, ast.Store):
                    is_key = isinstance(_constant(item.slice), str)
                    yield from [item] * (not is_key and name_of(item.value) not in self._containers)
        elif isinstance(node, ast.Call):
            if _is_in_place(node):
                is_method = isinstance(node.func, ast.Attribute) and self._roots(node.func)
                yield from [node.func] if is_method else node.args[:1]
            for keyword in node.keywords:
                if keyword.arg == "out":
                    yield keyword.value
                elif keyword.arg == "inplace" and _constant(keyword.value) is not False:
                    yield from node.args[:1]

    def _step(self, part: ast.AST, fresh: set[str]) -> bool:
        """Updates `fresh`, and says whether this part writes to anything else."""
        nodes = list(ast.walk(part))
        for node in nodes:
            if isinstance(node, ast.Call) and not _is_in_place(node):
                fresh -= self._roots(node)
            elif isinstance(node, (ast.Assign, ast.NamedExpr)):
                fresh -= self._roots(node.value)
        writes = any(self._roots(target) - fresh for n in nodes for target in self._written(n))
        if not isinstance(part, ast.AugAssign):
            fresh -= _names(part, ast.Store)
        if isinstance(part, ast.Assign) and len(part.targets) == 1 and not self._roots(part.value):
            fresh |= _names(part, ast.Store) - self._containers
        return writes

    def _is_setting(self, test: ast.expr) -> bool:
        has_call = any(isinstance(node, ast.Call) for node in ast.walk(test))
        return self._has_self and _names(test) == {"self"} and not has_call

    def conditions(self, body: list[ast.stmt], fresh: set[str]) -> Iterator[str]:
        """For each write, an expression of `self` that must hold for it to happen."""
        for statement in body:
            if isinstance(statement, ast.If):
                yield from [ALWAYS] * self._step(statement.test, fresh)
                otherwise, test = set(fresh), ast.unparse(statement.test)
                for inner in self.conditions(statement.body, fresh):
                    yield f"({test}) and {inner}" if self._is_setting(statement.test) else inner
                yield from self.conditions(statement.orelse, otherwise)
                fresh &= otherwise
            elif isinstance(statement, ast.With):
                yield from [ALWAYS for item in statement.items if self._step(item, fresh)]
                yield from self.conditions(statement.body, fresh)
            elif isinstance(statement, ast.For):
                yield from [ALWAYS] * self._step(statement.iter, fresh)
                # The second round starts from what the first has passed on.
                for block in (statement.body, statement.body, statement.orelse):
                    inside = fresh - _names(statement.target)
                    yield from self.conditions(block, inside)
                    fresh &= inside
            else:
                # Anything else that holds statements may run them in any order.
                if hasattr(statement, "body") or hasattr(statement, "cases"):
                    fresh -= _names(statement, ast.Store)
                yield from [ALWAYS] * self._step(statement, fresh)


def _is_followed(function: FunctionType, caller: FunctionType) -> bool:
    package = function.__globals__.get("__name__", "").partition(".")[0]
    is_beside = function.__globals__ is caller.__globals__
    return package not in _LIBRARIES or (is_beside and package != "torch")


def _callees(
    definition: ast.FunctionDef, function: FunctionType, kind: type
) -> Iterator[FunctionType]:
    """The methods, of any base, and the functions that it names."""
    scope = function.__globals__ | {
        name: cell.cell_contents
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        )
        if cell != CellType()
    }
    for node in ast.walk(definition):
        found: list[Any] = []
        if isinstance(node, ast.Name):
            found = [scope.get(node.id)]
        elif isinstance(node, ast.Attribute):
            owner = scope.get(getattr(node.value, "id", ""))
            owners = [owner] if isinstance(owner, (ModuleType, type)) else kind.__mro__
            found = [vars(each).get(node.attr) for each in owners]
        for value in found:
            if isinstance(value, (FunctionType, staticmethod, classmethod)):
                callee = inspect.unwrap(value)  # type: ignore[arg-type]
                if isinstance(callee, FunctionType) and _is_followed(callee, function):
                    yield callee


@functools.cache
def write_conditions(forward: Any, kind: type) -> frozenset[str]:
    """Of a method of this class and all that it calls, but for its children. See `conditions`."""
    pending, seen, found = [inspect.unwrap(forward)], set(), set[str]()
    while pending:
        if (function := pending.pop()) in seen:
            continue
        seen.add(function)
        try:
            definition = definition_of(function)
        except Unprovable:
            return frozenset([ALWAYS])
        found.update(_Scan(definition, function).conditions(definition.body, set()))
        pending += _callees(definition, function, kind)
    return frozenset(found)
