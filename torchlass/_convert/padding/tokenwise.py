"""Shows that a block mixes tokens only in its attention, and swaps that for one over sequences.

Each value that comes from the block's tokens gets a description. Only the operations here and in
`tokens.py` may use such a value, so the block computes the same however its tokens are laid out.
"""

import inspect
from dataclasses import replace
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from ..._ops.sequences import Sequences
from ..assumptions import Assumptions, Obstacle
from ..classes import layer_kinds, stock_forward
from ..graph import Block, Effect, Node, Value
from ..layers import is_layer, sizes_of
from ..read.reader import Graph, read
from ..registry import Conventions, ask
from ..rules.experts import Combine
from ..rules.layers import Layers
from ..rules.norm import Normalize
from ..rules.rope import Rotate
from ..rules.router import Scores
from ..rules.saving import aliases_in
from ..site import require_no_global_hook, require_unhooked
from ..wrapping import class_forward
from .tokens import (
    BATCH,
    IN_PLACE,
    OF_THE_TYPE,
    POSITION,
    TOKEN,
    Operations,
    Tokens,
    UnknownError,
    Width,
    broadcast_width,
    items_of,
    require,
    unknown_width,
)

# A description is one of these, a size, a `Tokens`, or a tuple of descriptions. None is any other
# value.
MASK, ANGLE, CACHE = "the mask", "a cosine or a sine", "the cache"
WEIGHTS = "attention's weights, which are not made"

_STATES, _HEADS = Tokens((BATCH, POSITION, None)), Tokens((BATCH, None, POSITION, None))
_HEADS_BY_TOKEN, _ROWS = Tokens((BATCH, POSITION, None, None)), Tokens((TOKEN, None))
# The nodes that these steps replace show that they keep tokens apart.
_BY_NODES = Scores, Combine


def _store(
    sequences: Sequences, cache: Any, key: Tensor, value: Tensor, /, *args: Any, **kwargs: Any
) -> Any:
    """Replaces `cache.update`, and gives the cache padded shapes.

    The cache was empty, so attention needs nothing back from it.
    """
    padded = (sequences.packing.unpack(x.transpose(1, 2)).transpose(1, 2) for x in (key, value))
    cache.update(*padded, *args, **kwargs)
    return key, value


def _either(*widths: Width) -> Width:
    """The width of a value that two branches assign to, which must be the same in both."""

    def width() -> int:
        first, *others = {each() for each in widths}
        require(not others)
        return first

    return width


class _Proof:
    def __init__(self, graph: Graph, conventions: Conventions, input: Tokens | None = None) -> None:
        """With an `input`, the graph is that of a block's part."""
        self.graph, self.conventions = graph, conventions
        self.returned: list[Any] = []
        kinds = {conventions.mask: MASK, conventions.angles: (ANGLE, ANGLE)}
        kinds |= dict.fromkeys(conventions.caches, CACHE)
        self.found: dict[Value, Any] = {
            value: kinds[name]
            for name, value in graph.parameters.items()
            if name in kinds and not (value.is_fixed or input)
        }
        self.found[[*graph.parameters.values()][1]] = input or replace(
            _STATES, width=self.input_width
        )
        self.operations = Operations(self.found, graph.seen)
        # The steps so far, and the layers among them whose inputs are as wide as the block's.
        self.steps: list[Node] = []
        self.first_layers: list[str] = []

    def sizes(self, layer: str) -> tuple[int, int]:
        """Its outputs and inputs."""
        seen = self.graph.seen
        if inner := ask(lambda library: library.unwrap_layer(layer, seen)):
            return self.sizes(inner[0])
        require(is_layer(seen.modules[layer]))
        sizes: tuple[int, int] = seen.fix(f"{seen.scope.name_of(sizes_of)}({layer})")
        return sizes

    def input_width(self) -> int:
        require(self.first_layers)
        return self.sizes(self.first_layers[0])[1]

    def run(self) -> list[tuple[str, Any]]:
        """The line and the description of each `return`."""
        self.block(self.graph.body)
        _require_only_parameters_to_train(self.graph)
        return self.returned

    def block(self, block: Block) -> None:
        for node in list(block.nodes):
            given = [self.found.get(value) for value in node.inputs]
            try:
                if node.op == "if":
                    require(given[0] in (None, CACHE))
                is_plain = getattr(node.step, "is_shortcut", isinstance(node.step, _BY_NODES))
                if node.op == "if" or is_plain:
                    for inner in node.blocks:
                        self.block(inner)
                    self.steps += [node] * is_plain
                elif node.op == "copy":
                    self.join(node, given[0])
                elif any(given) or node.op in ("return", "step"):
                    self.found.update(zip(node.outputs, self.results(node, given), strict=True))
            except UnknownError:
                raise Obstacle(f"`{node.place.line}` may mix tokens") from None

    def join(self, node: Node, given: Any) -> None:
        """Both sides of an `if` assign to its outputs. None stands for a variable that is unset."""
        if node.inputs[0].code != "None":
            require((other := self.found.setdefault(node.output, given)) == given)
            if isinstance(given, Tokens) and other is not given:
                self.found[node.output] = replace(given, width=_either(given.width, other.width))

    def results(self, node: Node, given: list[Any]) -> list[Any]:
        if node.op == "return":
            self.returned.append((node.place.line, given[0]))
            return []
        if node.op == "step":
            return self.step(node, given)
        if node.op == "unpack":
            require(isinstance(given[0], tuple) and len(given[0]) == len(node.outputs))
            require("*" not in node.code)
            return list(given[0])
        if set(given) <= {None, CACHE}:
            return [CACHE if node.op.startswith(".") else None] * len(node.outputs)
        require(len(node.outputs) == 1)
        return [self.result(node, given)]

    def step(self, node: Node, given: list[Any]) -> list[Any]:
        step, first = node.step, given[0]
        if isinstance(step, Rotate):
            require(step.form.new_axis in (1, 2))
            layouts = (_HEADS, _HEADS_BY_TOKEN)[:: 1 if step.form.new_axis == 1 else -1]
            require(given == [*[layouts[step.is_transposed]] * 2, ANGLE, ANGLE])
            return [layouts[0]] * step.results
        # These work along the last dimension, and any other input is a residual.
        require(isinstance(step, (Layers, Normalize)) and set(given) == {first})
        require(first is None or (isinstance(first, Tokens) and first.dims[-1] is None))
        self.steps.append(node)
        if first is None:
            return [None] * len(node.outputs)
        widths = [first.width] * len(node.outputs)
        if isinstance(step, Layers):
            if first.is_vectors and first.width == self.input_width:
                self.first_layers.append(step.first[0])
            count = len(widths) - step.forks
            widths[:count] = [self.output_width(step, i, first) for i in range(count)]
        if residuals := [each.width for each in given[1:]]:
            widths = [broadcast_width([width, *residuals]) for width in widths]
        return [replace(first, width=width) for width in widths]

    def output_width(self, step: Layers, index: int, input: Tokens) -> Width:
        if not input.is_vectors or (step.cut and not step.last):
            return unknown_width
        return lambda: self.sizes(step.last or step.first[index])[0]

    def result(self, node: Node, given: list[Any]) -> Any:
        first, op = given[0], node.op
        if op == "tuple":
            return items_of(node, given)
        if op in ("call", "experts"):
            return self.call(node, given)
        if op == "update" and given[:3] == [CACHE, _HEADS, _HEADS]:
            return self.update(node, given)
        if op in OF_THE_TYPE:
            require(MASK not in given and WEIGHTS not in given)
            return None
        if isinstance(first, tuple) and op == "getitem":
            return first[self.operations.setting(node.inputs[1])]
        if op in IN_PLACE:
            # A step or a block's node may have saved what the stock model has not.
            aliases = set(aliases_in(self.graph).get(node.inputs[0], node.inputs[:1]))
            require(first and all(alias.node for alias in aliases))
            require(all(aliases.isdisjoint(step.inputs) for step in self.steps))
        return self.operations.result(node, given)

    def call(self, node: Node, given: list[Any]) -> Any:
        callee = node.inputs[0]
        if callee.code and callee.known and type(callee.known.value) in layer_kinds():
            require(len(given) == 2 and given[1] in (_STATES, _ROWS))
            layer = callee.code
            return replace(given[1], width=lambda: self.sizes(layer)[0])
        if callee.code and callee.code in self.graph.seen.modules:
            require(not any(node.keywords))
            module = self.conventions.unwrapped(callee.code, self.graph.seen)
            if self.conventions.are_experts(module, self.graph.seen):
                require(given == [None, _ROWS, _ROWS, _ROWS])
                return given[1]
            # The reader has inlined every other module that it can.
            require(module != callee.code and len(given) == 2 and isinstance(given[1], Tokens))
            return self.wrapped_part(module, given[1])
        require(given[:6] == [None, None, _HEADS, _HEADS, _HEADS, MASK] and not any(given[6:]))
        attention = self.conventions.attention(node, self.graph.seen)
        require(attention and not any(node.keywords[:6]))
        for old, new in zip(node.inputs[:2], (attention, None), strict=True):
            node.replace_input(old, Value(code=self.graph.seen.scope.name_of(new), is_fixed=True))
        node.effect = Effect.ORDERED
        return _HEADS_BY_TOKEN, WEIGHTS

    def wrapped_part(self, module: str, input: Tokens) -> Any:
        """Describes a wrapped module's result. Its graph is only checked: the wrapper is called."""
        outer = self.graph.seen
        seen = Assumptions(outer.modules[module])
        try:
            forward = seen.fix(f"{seen.scope.name_of(stock_forward)}(type(self))")
            require(not hasattr(forward, "__wrapped__"))
            graph = read(forward, seen, inlines_all=True)
            (_, found), *others = _Proof(graph, self.conventions, input).run()
        finally:
            outer.require(f"{outer.scope.name_of(seen.guard())}({module})")
        results = found if isinstance(found, tuple) else (found,)
        require(not others and all(isinstance(each, Tokens) for each in results))
        # Their widths would be assumptions that come too late for that guard.
        results = tuple(Tokens(each.dims) for each in results)
        return results if isinstance(found, tuple) else results[0]

    def update(self, node: Node, given: list[Any]) -> Any:
        require(not any(given[3:]) and not any(node.keywords[:3]))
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
    """Refuses other tensors that need gradients, since a block's node returns only parameters'."""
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
    renamed |= conventions.withheld
    wanted = [*seen.modules["self"].modules()]
    return read(function, seen, renamed=renamed, wanted=wanted, absent=absent, inlines_all=True)


def pack_attention(graph: Graph, conventions: Conventions) -> None:
    """The graph then takes `Sequences` for its mask. It raises `Obstacle` if it cannot."""
    for line, found in _Proof(graph, conventions).run():
        if found != _STATES:
            raise Obstacle(f"`{line}` returns more than the hidden states")
    graph.body.drop_unused()
