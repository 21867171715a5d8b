"""Compares a value of the graph with a pattern.

A pattern is a Python expression over the graph's names for operations, so `pow(X, 2)` also matches
`x.pow(2)` and `x ** 2`. A name in capitals stands for any value, and for the same one wherever it
recurs. `+` and `*` match either way round, and an argument that the pattern names may be given by
its place or by that name.
"""

import ast
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .assumptions import Assumptions
from .graph import Effect, Known, Node, Value
from .read.operations import OPERATORS

Found = dict[str, Any]
# The key under which a match notes the settings that it has compared with numbers.
_SETTINGS = ""
_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}


def maker(value: Value, *ops: str) -> Node | None:
    """The node that computes the value, if its operation is one of `ops`."""
    return value.node if value.node is not None and value.node.op in ops else None


def followers(value: Value, most: int) -> Iterator[Node]:
    """A chain of up to `most` pure nodes from the value, each the first user of the one before."""
    for _ in range(most):
        node = next(iter(value.users), None)
        if node is None or node.effect or node.blocks or len(node.outputs) != 1:
            return
        yield node
        value = node.output


def is_same(a: Value, b: Value) -> bool:
    """Whether they are one value, or were computed alike."""
    if a is b or (a.code is not None and a.code == b.code):
        return True
    x, y = a.node, b.node
    return (
        x is not None
        and y is not None
        and x.effect is y.effect is Effect.NONE
        and x.era == y.era
        and not x.blocks
        and (x.op, x.code, x.outputs.index(a)) == (y.op, y.code, y.outputs.index(b))
        and (len(x.outputs) == len(y.outputs) == 1 or x.op == "unpack")
        and all(map(is_same, x.inputs, y.inputs))
    )


def without_list(value: Value) -> Value:
    """The tuple of a list's items, unless the list has a second use, which could change it."""
    return node.inputs[0] if (node := maker(value, "list")) and len(value._users) == 1 else value


def item_of(value: Value, count: int) -> tuple[Value, int] | None:
    """If the value is unpacked or indexed from `count` items: their sequence, and its index."""
    if (node := maker(value, "unpack")) and len(node.outputs) == count and "*" not in node.code:
        return node.inputs[0], node.outputs.index(value)
    index = (node := maker(value, "getitem")) and node.inputs[1].known
    if node and index and index.is_constant and type(index.value) is int:
        return (node.inputs[0], index.value) if 0 <= index.value < count else None
    return None


def cast_of(value: Value) -> tuple[Value, Value | torch.dtype] | None:
    """If it is a cast: its source, and the dtype or the tensor whose dtype that is."""
    node = maker(value, "to", "type", "type_as", *_CASTS)
    if node is None or not node.code.startswith("{0}."):
        return None
    source, *others = node.inputs
    if node.op in _CASTS:
        return None if others else (source, _CASTS[node.op])
    if len(others) != 1 or node.keywords[1] not in (None, "dtype"):
        return None
    if node.op == "type_as":
        return source, others[0]
    if query := maker(others[0], ".dtype"):
        return source, query.inputs[0]
    known = others[0].known
    is_torchs = (
        known
        and isinstance(known.value, torch.dtype)
        and maker(others[0], f".{str(known.value)[6:]}")
    )
    return (source, known.value) if known and is_torchs else None


@functools.cache
def _parse(pattern: str) -> ast.expr:
    return ast.parse(pattern, mode="eval").body


class _Matcher:
    def __init__(self, skip: Callable[[Value], Value]) -> None:
        self.skip = skip

    def all(self, parts: Sequence[Any], values: Sequence[Value], found: Found) -> Iterator[Found]:
        if len(parts) != len(values):
            return
        if not parts:
            yield found
            return
        for more in self.one(parts[0], values[0], found):
            yield from self.all(parts[1:], values[1:], more)

    def one(self, pattern: Any, value: Value, found: Found) -> Iterator[Found]:
        value = self.skip(value)
        node = value.node
        op, inputs = (node.op, node.inputs) if node else ("", [])
        match pattern:
            case ast.Name(name):
                if name not in found or is_same(found[name], value):
                    yield {name: value} | found
            case None | ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant()):
                wanted, known = pattern and ast.literal_eval(pattern), value.known
                is_number = known and type(known.value) in (int, float)
                if known and (known.value is wanted or (is_number and known.value == wanted)):
                    yield found | {_SETTINGS: (*found[_SETTINGS], known)}
            case ast.UnaryOp(operator, operand) if op == OPERATORS[type(operator)][0]:
                yield from self.all([operand], inputs, found)
            case ast.BinOp(left, operator, right) if op == OPERATORS[type(operator)][0]:
                yield from self.all([left, right], inputs, found)
                if op in ("add", "mul"):
                    yield from self.all([right, left], inputs, found)
            case ast.Attribute(owner, name) if op == f".{name}":
                yield from self.all([owner], inputs, found)
            case ast.Subscript(owner, index) if op == "getitem":
                yield from self.all([owner, index], inputs, found)
            case ast.Slice(lower, upper, step) if op == "slice":
                yield from self.all([lower, upper, step], inputs, found)
            case ast.Tuple(parts) if node is None and value.known and value.known.is_constant:
                if isinstance(items := value.known.value, tuple):
                    constants = [Value(known=Known(item, repr(item), True)) for item in items]
                    yield from self.all(parts, constants, found)
            case ast.Starred(part):
                yield from self.one(part, value, found)
            case ast.Tuple() if without_list(value) is not value:
                yield from self.one(pattern, without_list(value), found)
            case ast.Tuple(parts) if node and op == "tuple" and not any(node.keywords):
                yield from self.all(parts, inputs, found)
            case ast.Call(ast.Name(name), positional, named) if node and op == name:
                given = list(node.keywords) or [None] * len(inputs)
                stars = [i for i, part in enumerate(positional) if isinstance(part, ast.Starred)]
                if stars != [i for i, keyword in enumerate(given) if keyword == "*"]:
                    return
                given = [None if keyword == "*" else keyword for keyword in given]
                count, names = given.count(None), [keyword.arg for keyword in named]
                places = [*[None] * len(positional), *names]
                if count >= len(positional) and set(given[count:]) == set(places[count:]):
                    ordered = [*inputs[:count], *(inputs[given.index(n)] for n in places[count:])]
                    yield from self.all([*positional, *(k.value for k in named)], ordered, found)


def match(
    patterns: str | Sequence[str],
    value: Value,
    seen: Assumptions,
    skip: Callable[[Value], Value] = lambda value: value,
    **bound: Value,
) -> Found | None:
    """What the capitals of the first pattern that fits stand for. `skip` looks through a value."""
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        for found in _Matcher(skip).one(_parse(pattern), value, {_SETTINGS: (), **bound}):
            for known in found[_SETTINGS]:
                assume(known, seen)
            return found
    return None


def assume(known: Known, seen: Assumptions) -> Any:
    """Returns a known value, and assumes from here on that it stays so."""
    if not known.is_constant:
        seen.require_value(known.code, known.value)
    return known.value


def number(value: Value, seen: Assumptions) -> Any:
    """The value as a number, which is then assumed. None unless it is a known int or float."""
    known = value.known
    return assume(known, seen) if known and type(known.value) in (int, float) else None
