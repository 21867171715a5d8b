"""Shows that a block mixes tokens only in its attention, and swaps that for one over sequences.

Each value that comes from the block's tokens gets a description. Only the operations below may use
such a value, so the block computes the same however its tokens are laid out in rows.
"""

import inspect
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from ..._ops.sequences import Sequences
from ..assumptions import Assumptions, Obstacle
from ..classes import layer_kinds
from ..graph import Block, Effect, Node, Value
from ..read.reader import Graph, read
from ..registry import Conventions, ask
from ..rules.layers import Layers
from ..rules.norm import Normalize
from ..rules.rope import Rotate
from ..site import require_no_global_hook, require_unhooked
from ..wrapping import class_forward

# A description is one of these, a `Tokens`, or a tuple of descriptions. None is any other value.
BATCH, POSITION = "the batch's size", "the number of positions"
MASK, ANGLE, CACHE = "the mask", "a cosine or a sine", "the cache"

_OF_EACH_ELEMENT = frozenset(
    {"bfloat16", "float", "half", "to", "type_as", "contiguous", "dropout"}
    | {"abs", "add", "clamp", "clip", "div", "mul", "neg", "sub", "pow", "square", "sqrt", "rsqrt"}
    | {"erf", "exp", "gelu", "leaky_relu", "mish", "relu", "sigmoid", "silu", "softplus", "tanh"}
)
_OF_THE_TYPE = frozenset({"is", "is not", "isinstance", ".dtype", ".device", ".ndim", "dim"})


@dataclass(frozen=True)
class Tokens:
    """A tensor, with what each of its dimensions counts."""

    dims: tuple[str | None, ...]


_STATES, _HEADS = Tokens((BATCH, POSITION, None)), Tokens((BATCH, None, POSITION, None))
_HEADS_BY_TOKEN = Tokens((BATCH, POSITION, None, None))


def _store(
    sequences: Sequences, cache: Any, key: Tensor, value: Tensor, /, *args: Any, **kwargs: Any
) -> Any:
    """The cache gets the padded shapes. It was empty, so attention needs nothing back from it."""
    padded = (sequences.packing.unpack(x.transpose(1, 2)).transpose(1, 2) for x in (key, value))
    cache.update(*padded, *args, **kwargs)
    return key, value


class _UnknownError(Exception):
    """A node does something to tokens that no method below describes."""


def _require(condition: object) -> None:
    if not condition:
        raise _UnknownError


class _Proof:
    def __init__(self, graph: Graph, conventions: Conventions) -> None:
        self.graph, self.conventions = graph, conventions
        kinds = {conventions.mask: MASK, conventions.angles: (ANGLE, ANGLE)}
        kinds |= dict.fromkeys(conventions.caches, CACHE)
        self.found: dict[Value, Any] = {
            value: kinds[name]
            for name, value in graph.parameters.items()
            if name in kinds and not value.is_fixed
        }
        self.found[[*graph.parameters.values()][1]] = _STATES

    def block(self, block: Block) -> None:
        for node in list(block.nodes):
            given = [self.found.get(value) for value in node.inputs]
            try:
                if node.op == "if":
                    _require(given[0] in (None, CACHE))
                if node.op == "if" or getattr(node.step, "is_shortcut", False):
                    for inner in node.blocks:
                        self.block(inner)
                elif node.op == "copy":
                    self.join(node, given[0])
                elif any(given) or node.op in ("return", "step"):
                    self.found.update(zip(node.outputs, self.results(node, given), strict=True))
            except _UnknownError:
                raise Obstacle(f"`{node.place.line}` may mix tokens") from None

    def join(self, node: Node, given: Any) -> None:
        """Both sides of an `if` assign to its outputs. None stands for a variable that is unset."""
        if node.inputs[0].code != "None":
            _require(self.found.setdefault(node.output, given) == given)

    def results(self, node: Node, given: list[Any]) -> list[Any]:
        if node.op == "return":
            _require(given == [_STATES])
            return []
        if node.op == "step":
            return self.step(node, given)
        if node.op == "unpack":
            _require(isinstance(given[0], tuple) and len(given[0]) == len(node.outputs))
            _require("*" not in node.code)
            return list(given[0])
        if set(given) <= {None, CACHE}:
            return [CACHE if node.op.startswith(".") else None] * len(node.outputs)
        _require(len(node.outputs) == 1)
        return [self.result(node, given)]

    def step(self, node: Node, given: list[Any]) -> list[Any]:
        step, first = node.step, given[0]
        if isinstance(step, Rotate):
            _require(step.form.new_axis in (1, 2))
            layouts = (_HEADS, _HEADS_BY_TOKEN)[:: 1 if step.form.new_axis == 1 else -1]
            _require(given == [*[layouts[step.is_transposed]] * 2, ANGLE, ANGLE])
            return [layouts[0]] * step.results
        # These work along the last dimension, and any other input is a residual.
        _require(isinstance(step, (Layers, Normalize)) and set(given) == {first})
        _require(first is None or (isinstance(first, Tokens) and first.dims[-1] is None))
        return [first] * len(node.outputs)

    def result(self, node: Node, given: list[Any]) -> Any:
        first, op = given[0], node.op
        if op == "tuple":
            return self.items(node, given)
        if op == "call":
            return self.call(node, given)
        if op == "update" and given[:3] == [CACHE, _HEADS, _HEADS]:
            return self.update(node, given)
        if op in _OF_THE_TYPE:
            _require(MASK not in given)
            return None
        if isinstance(first, tuple) and op == "getitem":
            return first[self.index(node.inputs[1])]
        if op in _OF_EACH_ELEMENT:
            return self.elementwise(node, given)
        _require(isinstance(first, Tokens) and not set(node.keywords) - {None, "*"})
        if op == ".shape" or (op == "size" and len(given) == 1):
            return first.dims
        if op == "size":
            return first.dims[self.index(node.inputs[1])]
        if op == "transpose":
            dims, (i, j) = list(first.dims), map(self.index, node.inputs[1:])
            dims[i], dims[j] = dims[j], dims[i]
            return Tokens(tuple(dims))
        _require(op in ("view", "reshape"))
        sizes = self.items(node, given, 1)
        sizes = sizes[0] if isinstance(sizes[0], tuple) else sizes
        for each in (first.dims, sizes):
            _require(each[:2] == (BATCH, POSITION) and not any(each[2:]))
        return Tokens(sizes)

    def items(self, node: Node, given: list[Any], start: int = 0) -> tuple[Any, ...]:
        items: list[Any] = []
        for star, item in zip(node.keywords[start:], given[start:], strict=True):
            _require(not star or isinstance(item, tuple))
            items += item if star else [item]
        return tuple(items)

    def index(self, value: Value) -> Any:
        if value.node and value.node.op == "slice":
            return slice(*map(self.index, value.node.inputs))
        _require(value.known and value.known.is_constant)
        return value.known and value.known.value

    def elementwise(self, node: Node, given: list[Any]) -> Tokens:
        (tokens, *others) = set(given) - {None}
        _require(isinstance(tokens, Tokens) and not others)
        for value, described in zip(node.inputs, given, strict=True):
            if described or (value.node and value.node.op in _OF_THE_TYPE):
                continue
            # Anything else must be the same for every token.
            known = value.known
            if known is None:
                raise _UnknownError
            rank = self.graph.seen.fix(f"getattr({known.code}, 'ndim', 0)")
            _require(rank <= (tokens.dims[-1] is None))
        found: Tokens = tokens
        return found

    def call(self, node: Node, given: list[Any]) -> Any:
        callee = node.inputs[0]
        if callee.code and callee.known and type(callee.known.value) in layer_kinds():
            _require(given == [None, _STATES])
            return _STATES
        _require(given[:6] == [None, None, _HEADS, _HEADS, _HEADS, MASK] and not any(given[6:]))
        attention = self.conventions.attention(node, self.graph.seen)
        _require(attention and not any(node.keywords[:6]))
        for old, new in zip(node.inputs[:2], (attention, None), strict=True):
            node.replace_input(old, Value(code=self.graph.seen.scope.name_of(new), is_fixed=True))
        node.effect = Effect.ORDERED
        return _HEADS_BY_TOKEN, None

    def update(self, node: Node, given: list[Any]) -> Any:
        _require(not any(given[3:]) and not any(node.keywords[:3]))
        mask, store = (
            self.graph.parameters[self.conventions.mask],
            self.graph.seen.scope.name_of(_store),
        )
        node.code = node.code.replace("{0}.update(", f"{store}({{{len(node.inputs)}}}, {{0}}, ")
        node.inputs.append(mask)
        mask._users.append(node)
        return _HEADS, _HEADS


def _require_all_unhooked(parent: str, seen: Assumptions) -> None:
    if isinstance(seen.modules[parent], nn.ModuleDict):
        # Adapters come and go.
        seen.fix(f"tuple({parent}._modules)")
    for name, child in seen.modules[parent]._modules.items():
        if child is not None:
            variable = seen.child(parent, name)
            if class_forward(type(child)) is not nn.Module.forward:
                require_unhooked(variable, seen)
            _require_all_unhooked(variable, seen)


def _require_only_parameters_to_train(graph: Graph) -> None:
    """A block that recomputes by itself looks for gradients nowhere else."""
    for node in graph.body.walk():
        for known in (value.known for value in node.inputs):
            if not known or not isinstance(known.value, Tensor) or "._parameters[" in known.code:
                continue
            if graph.seen.decide(f"{known.code}.requires_grad"):
                raise Obstacle(f"`{node.place.line}` trains a tensor that is no parameter")


def read_packed(
    function: FunctionType,
    seen: Assumptions,
    renamed: frozenset[str],
    conventions: Conventions,
    has_cache: bool,
) -> Graph:
    """All of a block, as one graph. A hook would expect the padded shapes, so none is allowed."""
    require_no_global_hook(seen)
    if not ask(lambda library: library.hooks_only_gather("self", seen)):
        require_unhooked("self", seen)
    _require_all_unhooked("self", seen)
    parameters = inspect.signature(function).parameters
    if conventions.mask not in parameters:
        raise Obstacle(f"its forward takes no {conventions.mask}")
    absent = {name for name, x in parameters.items() if x.default is None} - conventions.given
    absent |= set() if has_cache else conventions.caches
    wanted = [*seen.modules["self"].modules()]
    return read(function, seen, renamed=renamed, wanted=wanted, absent=absent)


def pack_attention(graph: Graph, conventions: Conventions) -> None:
    """The graph then takes `Sequences` for its mask. It raises `Obstacle` if it cannot."""
    _Proof(graph, conventions).block(graph.body)
    _require_only_parameters_to_train(graph)
    graph.body.drop_unused()
