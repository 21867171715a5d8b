"""What torch's operations make of a tensor of tokens, if they treat each token by itself."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from ..assumptions import Assumptions
from ..graph import Known, Node, Value
from ..patterns import assume, item_of, maker, match, number

# What a dimension counts, or a size is. None stands for any other.
BATCH, POSITION, TOKEN = "the batch's size", "the number of positions", "their product"
# Returns the number of elements that each token has. It is lazy, since few graphs need it and each
# answer is an assumption.
Width = Callable[[], int]

OF_THE_TYPE = frozenset({"is", "is not", "isinstance", ".dtype", ".device", ".ndim", "dim"})
IN_PLACE = frozenset({"add_", "sub_", "mul_", "div_", "scatter_"})
# Casts, which take no more than a dtype and a device from their other inputs.
_CASTS = frozenset({"bfloat16", "bool", "float", "half", "to", "type", "type_as"})
_OF_EACH_ELEMENT = frozenset(
    {"clone", "contiguous", "dropout", "zeros_like", "masked_fill", "invert"}
    | {"abs", "add", "clamp", "clip", "div", "mul", "neg", "sub", "pow", "square", "sqrt", "rsqrt"}
    | {"erf", "exp", "gelu", "leaky_relu", "mish", "relu", "sigmoid", "silu", "softplus", "tanh"}
    | {"expm1", "gt", "ge", "lt", "le", "add_", "sub_", "mul_", "div_"}
)
# The place of each one's `dim` among its inputs.
_ALONG = {"softmax": 1, "sum": 1, "mean": 1, "gather": 1, "scatter_": 1, "topk": 2, "chunk": 2}


class UnknownError(Exception):
    """A node does something to tokens that is not described."""


def require(condition: object) -> None:
    if not condition:
        raise UnknownError


def unknown_width() -> int:
    raise UnknownError


@dataclass(frozen=True)
class Tokens:
    """A tensor, with what each of its dimensions counts."""

    dims: tuple[str | None, ...]
    width: Width = field(default=unknown_width, compare=False)

    @property
    def is_vectors(self) -> bool:
        """Whether each token has just the last dimension."""
        return self.dims[-1] is None and all(self.dims[:-1])


def broadcast_width(widths: list[Width]) -> Width:
    """The width of vectors that are broadcast together."""
    return widths[0] if len(set(widths)) == 1 else lambda: max(width() for width in widths)


def items_of(node: Node, given: list[Any], start: int = 0) -> tuple[Any, ...]:
    items: list[Any] = []
    for star, item in zip(node.keywords[start:], given[start:], strict=True):
        require(not star or isinstance(item, tuple))
        items += item if star else [item]
    return tuple(items)


def _argument(node: Node, place: int, name: str) -> Value | None:
    if name in node.keywords:
        return node.inputs[node.keywords.index(name)]
    return node.inputs[place] if [*node.keywords[place : place + 1]] == [None] else None


class Operations:
    """`found` has the description of each value that comes from tokens."""

    def __init__(self, found: dict[Value, Any], seen: Assumptions) -> None:
        self.found, self.seen = found, seen

    def result(self, node: Node, given: list[Any]) -> Any:
        first, op = given[0], node.op
        if op == "mul" and set(given) == {BATCH, POSITION}:
            return TOKEN
        require({"out", "**"}.isdisjoint(node.keywords) and not any(node.keywords[:1]))
        if op in _CASTS:
            require(all(x is None or isinstance(x, Tokens) for x in given))
            return first
        if op in _OF_EACH_ELEMENT or self.has_elementwise_form(node):
            return self.elementwise(node, given)
        require(isinstance(first, Tokens))
        if op in ("view", "reshape"):
            return self.reshaped(node, given)
        require("*" not in node.keywords)
        if op in _ALONG:
            return self.along(node, given)
        require(not any(given[1:]))
        if op == "linear":
            return self.linear(node, first)
        require(not any(node.keywords))
        if op == ".shape" or (op == "size" and len(given) == 1):
            return first.dims
        if op == "size":
            return first.dims[self.setting(node.inputs[1])]
        if op == "expand":
            return self.expanded(node, first)
        dims = list(first.dims)
        if op == "unsqueeze":
            dims.insert(self.setting(node.inputs[1]) % (len(dims) + 1), None)
        else:
            require(op == "transpose")
            i, j = map(self.setting, node.inputs[1:])
            dims[i], dims[j] = dims[j], dims[i]
        return replace(first, dims=tuple(dims))

    def setting(self, value: Value | None) -> Any:
        if value and value.node and value.node.op == "slice":
            return slice(*map(self.setting, value.node.inputs))
        if not (value and value.known) or type(value.known.value) not in (int, bool, type(None)):
            raise UnknownError
        return assume(value.known, self.seen)

    def sources(self, value: Value) -> list[Known]:
        """The module's tensors and settings that it is made of, element by element.

        Any other value, such as the positions, may differ from token to token.
        """
        node = value.node
        if value.known:
            return [value.known]
        if node is None or self.found.get(value):
            raise UnknownError
        if node.op in OF_THE_TYPE:
            return []
        require(node.op in _CASTS or node.op in _OF_EACH_ELEMENT)
        inputs = node.inputs[:1] if node.op in _CASTS else node.inputs
        return [known for each in inputs for known in self.sources(each)]

    def rank(self, known: Known) -> int:
        rank: int = self.seen.fix(f"getattr({known.code}, 'ndim', 0)")
        return rank

    def rows(self, known: Known) -> Width:
        return lambda: int(self.seen.fix(f"{known.code}.shape[0]"))

    def has_elementwise_form(self, node: Node) -> bool:
        """Whether `min`, `max` or `where` has the arguments that make it elementwise."""
        if node.op in ("min", "max") and len(node.inputs) == 2:
            other = node.inputs[1]
            is_known = other.known and isinstance(other.known.value, Tensor)
            return bool(is_known or self.found.get(other))
        return node.op == "where" and len(node.inputs) == 3

    def elementwise(self, node: Node, given: list[Any]) -> Tokens:
        (tokens, *others) = set(given) - {None}
        require(isinstance(tokens, Tokens) and not others)
        widths = [each.width for each in given if each]
        for value, described in zip(node.inputs, given, strict=True):
            for known in () if described else self.sources(value):
                if rank := self.rank(known):
                    require(rank == 1 and tokens.dims[-1] is None)
                    widths.append(self.rows(known))
        is_known = tokens.is_vectors or len(widths) == 1
        return Tokens(tokens.dims, broadcast_width(widths) if is_known else unknown_width)

    def linear(self, node: Node, tokens: Tokens) -> Tokens:
        weights, *biases = map(self.sources, node.inputs[1:])
        require(tokens.is_vectors and [*map(self.rank, weights)] == [2])
        require(all(self.rank(known) <= 1 for bias in biases for known in bias))
        return Tokens(tokens.dims, self.rows(weights[0]))

    def along(self, node: Node, given: list[Any]) -> Any:
        """Describes an operation along a dimension, which must be within each token."""
        first, op, named = given[0], node.op, _argument(node, _ALONG[node.op], "dim")
        dim = -1 if op == "topk" and named is None else self.setting(named)
        require(type(dim) is int and first.dims[dim] is None and set(given) <= {None, first})
        if op in ("gather", "scatter_"):
            # Indices and values that are not the tokens' own would go by place in the batch.
            for value, described in zip(node.inputs, given, strict=True):
                require(described or number(value, self.seen) is not None)
        if op in ("softmax", "scatter_"):
            return first
        dims = list(first.dims)
        keeps = op not in ("sum", "mean") or (
            (flag := _argument(node, 2, "keepdim")) and self.setting(flag)
        )
        if not keeps:
            del dims[dim]
        if op == "chunk":
            return (Tokens(first.dims),) * self.setting(_argument(node, 1, "chunks"))
        return (Tokens(first.dims),) * 2 if op == "topk" else Tokens(tuple(dims))

    def size(self, value: Value) -> int:
        """A setting, or the length of some tokens' vectors."""
        if value.known:
            return int(self.setting(value))
        found = match(("X.shape[-1]", "size(X, -1)"), value, self.seen)
        tensor = found and found["X"]
        if (item := item_of(value, 3)) and item[1] == 2:
            tensor = (query := maker(item[0], ".shape", "size")) and query.inputs[0]
        tokens = self.found.get(tensor) if tensor else None
        if not (isinstance(tokens, Tokens) and tokens.is_vectors):
            raise UnknownError
        return tokens.width()

    def expanded(self, node: Node, tokens: Tokens) -> Tokens:
        sizes = [self.size(value) for value in node.inputs[1:]]
        require(len(sizes) == len(tokens.dims))
        require([size == -1 for size in sizes] == [dim is not None for dim in tokens.dims])
        return Tokens(tokens.dims, lambda: abs(math.prod(sizes)))

    def reshaped(self, node: Node, given: list[Any]) -> Tokens:
        require(set(node.keywords) <= {None, "*"})
        tokens, dims = given[0], items_of(node, given, 1)
        dims = dims[0] if isinstance(dims[0], tuple) else dims
        place = int(dims[0] == BATCH)
        if not any(dims[place:]):
            # A -1 counts tokens only if the sizes after it hold exactly one.
            require(not any(node.keywords) and len(node.inputs) == len(dims) + 1)
            sizes = [self.size(value) for value in node.inputs[1 + place :]]
            require(sizes[:1] == [-1] and math.prod(sizes[1:]) == tokens.width())
            dims = *((BATCH, POSITION) if place else (TOKEN,)), *dims[place + 1 :]
        for each in (tokens.dims, dims):
            count = sum(map(bool, each))
            require(each[:count] in ((BATCH, POSITION), (TOKEN,)))
        return Tokens(dims, tokens.width)
