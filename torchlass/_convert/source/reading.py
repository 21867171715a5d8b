"""A function's syntax tree, shown to be that of the code that runs."""

import ast
import copy
import functools
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from ..purity import Unprovable
from ..wrapping import class_forward


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes_in(inner)


@functools.lru_cache(maxsize=8)
def _definitions(source: str) -> dict[CodeType, ast.FunctionDef]:
    tree = ast.parse(source)
    by_place = {
        (node.name, min([node.lineno, *(part.lineno for part in node.decorator_list)])): node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
    }
    codes = _codes_in(compile(tree, "", "exec", dont_inherit=True))
    places = {code: (code.co_name, code.co_firstlineno) for code in codes}
    return {code: by_place[place] for code, place in places.items() if place in by_place}


def definition_of(function: Any) -> ast.FunctionDef:
    """A copy, with no docstring and no annotated assignments."""
    if not isinstance(function, FunctionType):
        raise Unprovable(f"{getattr(function, '__name__', 'what it calls')} is no plain function")
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    try:
        definition = copy.deepcopy(_definitions(source)[code])
    except (KeyError, SyntaxError):
        raise Unprovable(f"the source of {function.__qualname__} cannot be read") from None
    if ast.get_docstring(definition) is not None:
        del definition.body[0]
    plain: ast.FunctionDef = _Unannotate().visit(definition)
    return plain


class _Unannotate(ast.NodeTransformer):
    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        plain = ast.Assign([node.target], node.value) if node.value else ast.Pass()
        return ast.copy_location(plain, node)


def parameters_of(definition: ast.FunctionDef) -> list[str]:
    return [argument.arg for argument in (*definition.args.posonlyargs, *definition.args.args)]


def names_used_by(module: Any) -> tuple[str, ...]:
    """The globals and attributes in its stock forward. Quick, since it reads no source."""
    kind = type(module)
    forward = getattr(kind, "_stock_forward", class_forward(kind))
    return getattr(getattr(forward, "__code__", None), "co_names", ())
