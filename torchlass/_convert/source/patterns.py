"""Compares syntax trees with patterns, and makes trees from them.

A pattern is Python. A name in capitals stands for any expression, or after a dot for any attribute,
and means the same wherever it recurs. `+` and `*` match either way round, and lists match tuples.
"""

import ast
import copy
import functools
from collections.abc import Iterator
from typing import Any

Found = dict[str, Any]
_IGNORED_FIELDS = ("ctx", "kind", "type_comment")


@functools.cache
def _parse(pattern: str) -> ast.AST:
    (statement,) = ast.parse(pattern).body
    return statement.value if isinstance(statement, ast.Expr) else statement


def _bind(name: str, value: Any, found: Found) -> Iterator[Found]:
    text = ast.unparse if isinstance(value, ast.AST) else str
    if name not in found:
        yield found | {name: value}
    elif text(found[name]) == text(value):
        yield found


def _all_match(patterns: list[Any], nodes: list[Any], found: Found) -> Iterator[Found]:
    if not patterns:
        yield found
        return
    for more in _matches(patterns[0], nodes[0], found):
        yield from _all_match(patterns[1:], nodes[1:], more)


def _matches(pattern: Any, node: Any, found: Found) -> Iterator[Found]:
    if isinstance(pattern, ast.Name) and pattern.id.isupper():
        if isinstance(node, ast.expr) and not isinstance(node, ast.Starred):
            yield from _bind(pattern.id, node, found)
    elif isinstance(pattern, str) and pattern.isupper():
        yield from _bind(pattern, node, found)
    elif isinstance(pattern, (ast.Tuple, ast.List)) and isinstance(node, (ast.Tuple, ast.List)):
        yield from _matches(pattern.elts, node.elts, found)
    elif isinstance(pattern, list):
        if len(pattern) == len(node):
            yield from _all_match(pattern, node, found)
    elif not isinstance(pattern, ast.AST):
        if pattern == node:
            yield found
    elif type(pattern) is type(node):
        fields = [name for name in pattern._fields if name not in _IGNORED_FIELDS]
        ours, theirs = ([getattr(x, name, None) for name in fields] for x in (pattern, node))
        yield from _all_match(ours, theirs, found)
        if isinstance(pattern, ast.BinOp) and isinstance(pattern.op, (ast.Add, ast.Mult)):
            yield from _all_match(ours, theirs[::-1], found)


def match(pattern: str, node: ast.AST | None, **known: Any) -> Found | None:
    """What the capitals stand for. It is never empty, so it can be tested for truth."""
    return next(_matches(_parse(pattern), node, {"": None, **known}), None)


def fill(pattern: str, **parts: ast.AST | str) -> Any:
    """The pattern's tree, with these in the place of its capitals. Text is a variable's name."""

    class Fill(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            part = parts.get(node.id, node)
            return ast.Name(part, node.ctx) if isinstance(part, str) else part

    tree = copy.deepcopy(_parse(pattern))
    # It then takes its line from the statement that it is put in.
    for node in ast.walk(tree):
        for name in node._attributes:
            delattr(node, name)
    return Fill().visit(tree)


def name_of(node: ast.AST | None) -> str | None:
    return node.id if isinstance(node, ast.Name) else None
