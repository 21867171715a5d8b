"""A forward as a graph: nodes in the order in which they run, each value assigned once.

The graph is a program that does what the source does. A rule puts some of its nodes inside a step,
which runs them as fewer launches. The step keeps those nodes, for the calls that it cannot take.
"""

import enum
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Effect(enum.IntEnum):
    # It may be moved, or dropped if nothing uses it.
    NONE = 0
    # It may draw random numbers, as a layer with an adapter does, but changes no tensor.
    ORDERED = 1
    # Code that is not understood. Nothing moves across it.
    ANY = 2


class Known(NamedTuple):
    """What a value is for the module that is being read, and code that looks it up again."""

    value: Any
    code: str
    # Whether it is the same for every module and call, so that using it assumes nothing.
    is_constant: bool = False


@dataclass(eq=False, repr=False)
class Value:
    # Parameters, constants and modules have no node, and `code` names them.
    node: "Node | None" = None
    code: str | None = None
    known: Known | None = None
    # Whether it is a constant or a module, which any generated function can name.
    is_fixed: bool = False
    _users: list["Node"] = field(default_factory=list)

    @property
    def users(self) -> list["Node"]:
        """The nodes that read it. A step is listed in the place of the nodes inside it."""
        return list(dict.fromkeys(node.outermost for node in self._users))

    @property
    def only_user(self) -> "Node | None":
        users = self.users
        return users[0] if len(users) == 1 else None


class Place(NamedTuple):
    """Where a node comes from."""

    # The names that lead from the plan's module to the one whose code this is.
    path: tuple[str, ...]
    line: str


@dataclass(eq=False, repr=False)
class Node:
    # One name for all spellings: `torch.pow(x, 2)`, `x.pow(2)` and `x ** 2` are all "pow".
    op: str
    inputs: list[Value]
    # Python as the source spells it, with `{0}`, `{1}` and so on for the inputs. It is an
    # expression, unless the node has no output or the code assigns to `{outputs[0]}` and so on.
    code: str
    effect: Effect
    place: Place
    # For each input of a call: its keyword, "*" or "**", or None if it is positional.
    keywords: Sequence[str | None] = ()
    outputs: list[Value] = field(default_factory=list)
    # The two branches of an "if", or the nodes that a "step" replaces.
    blocks: tuple["Block", ...] = ()
    step: Any = None
    block: Any = None
    # How many nodes of unknown effect come before it. Any of them could have changed a tensor.
    era: int = 0
    # Whether it has to run even if nothing uses its result.
    must_run: bool = False
    # For a layer, whose hooks could change what other nodes read: whether a rule has moved a node
    # across it, and whether no rule may.
    is_crossed: bool = False
    is_pinned: bool = False

    def __post_init__(self) -> None:
        for value in self.inputs:
            value._users.append(self)

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def outermost(self) -> "Node":
        node = self
        while (owner := node.block.owner) is not None and owner.step is not None:
            node = owner
        return node

    def walk(self) -> Iterator["Node"]:
        """It, and all the nodes inside it."""
        yield self
        for block in self.blocks:
            yield from block.walk()

    def reads(self) -> Iterator[Value]:
        return (value for node in self.walk() for value in node.inputs)

    def replace_input(self, old: Value, new: Value) -> None:
        for node in self.walk():
            for index, value in enumerate(node.inputs):
                if value is old:
                    node.inputs[index] = new
                    old._users.remove(node)
                    new._users.append(node)

    def discard(self) -> None:
        for node in self.walk():
            for value in node.inputs:
                value._users.remove(node)


@dataclass(eq=False, repr=False)
class Block:
    nodes: list[Node] = field(default_factory=list)
    owner: Node | None = None

    def add(self, node: Node, index: int | None = None) -> Node:
        node.block = self
        self.nodes.insert(len(self.nodes) if index is None else index, node)
        return node

    def walk(self) -> Iterator[Node]:
        """Its nodes, and all the nodes inside them."""
        for node in self.nodes:
            yield from node.walk()

    def each(self, *ops: str) -> Iterator[Node]:
        """Its nodes and its branches' that no step has taken yet. Rules may fuse as they go."""
        for node in list(self.nodes):
            if node.block is self and node.op == "if":
                for branch in node.blocks:
                    yield from branch.each(*ops)
            if node.block is self and (node.op in ops or not ops):
                yield node

    def formulas(self) -> Iterator[Node]:
        """From the end, the pure nodes with one computed result that no step has taken yet."""
        for node in reversed(list(self.each())):
            is_free = node.outermost is node and not node.effect
            if is_free and len(node.outputs) == 1 and not node.output.known:
                yield node

    def steps(self, kind: type) -> Iterator[Node]:
        return (node for node in self.each("step") if isinstance(node.step, kind))

    def holder_of(self, node: Node) -> Node | None:
        """The node of this block that is `node`, or that contains it at any depth."""
        inner: Node | None = node
        while inner is not None and inner.block is not self:
            inner = inner.block.owner
        return inner

    def drop_unused(self) -> None:
        for node in reversed(list(self.nodes)):
            for branch in node.blocks if node.op == "if" else ():
                branch.drop_unused()
            is_needed = node.effect or any(inner.must_run for inner in node.walk())
            if not is_needed and not any(value._users for value in node.outputs):
                node.discard()
                self.nodes.remove(node)


_QUERIES = ".dtype", ".shape", ".device", "size"


def _between(inputs: Sequence[Value], outputs: Sequence[Value]) -> list[Node] | None:
    """In order, the nodes from the inputs to the outputs, and pure ones that only feed those."""
    makers = [value.node for value in outputs if value.node is not None]
    block: Block = makers[0].block
    readers = [block.holder_of(user) for value in inputs for user in value._users]
    order = {node: place for place, node in enumerate(block.nodes)}
    places = [order[node] for node in readers if node is not None]
    if any(node.block is not block for node in makers) or not places:
        return None
    start = min(places)
    while start > 0 and block.nodes[start - 1].effect is Effect.NONE:
        start -= 1
    span = block.nodes[start : max(map(block.nodes.index, makers)) + 1]

    derived = set(inputs)
    for node in span:
        # A query of an input's shape or dtype can stay outside, if other code needs it too.
        asks_input = node.op in _QUERIES and node.inputs[0] in inputs
        if not (asks_input or derived.isdisjoint(node.reads())):
            derived.update(node.outputs)
    needed, inside = set(outputs), dict[Node, None]()
    for node in reversed(span):
        if needed.isdisjoint(node.outputs) or not set(inputs).isdisjoint(node.outputs):
            continue
        users = (block.holder_of(user) for value in node.outputs for user in value._users)
        is_feeder = node.effect is Effect.NONE and all(user in inside for user in users)
        if is_feeder or not derived.isdisjoint(node.outputs):
            inside[node] = None
            needed.update(node.reads())
    return list(reversed(inside))


def _crossed_layers(old: list[Node], new: list[Node]) -> list[Node]:
    """The layers' calls that have other nodes before them in the new order than in the old."""
    places, found, latest = {node: place for place, node in enumerate(old)}, list[Node](), -1
    for place, node in enumerate(new):
        if places[node] != place or latest >= place:
            found += [inner for inner in node.walk() if inner.op == "layer"]
        latest = max(latest, places[node])
    return found


def fuse(step: object, inputs: Sequence[Value], outputs: Sequence[Value]) -> Node | None:
    """Puts `step` in the place of the nodes that make `outputs` from `inputs`.

    It changes nothing and returns None if other code uses a value in between, or if the nodes could
    only come together by crossing code that is not understood or a pinned layer, or by reordering
    random draws.
    """
    nodes = _between(inputs, outputs)
    if not nodes or any(value.node not in nodes for value in outputs):
        return None
    block: Block = nodes[0].block
    inside, made = set(nodes), [value for node in nodes for value in node.outputs]
    for value in made:
        if value not in outputs and any(block.holder_of(u) not in inside for u in value._users):
            return None

    start, end = block.nodes.index(nodes[0]), block.nodes.index(nodes[-1]) + 1
    # The nodes in between that are not part of the step move to one side of it.
    before: list[Node] = []
    after: list[Node] = []
    late, postponed = set(made), set[Value]()
    # Once the step or a node after it may have drawn, no later draw can move ahead.
    has_drawn = False
    # Nor can anything move ahead of a check that may raise.
    is_checked = False
    for node in block.nodes[start:end]:
        draws = node.effect is Effect.ORDERED
        if node.effect is Effect.ANY:
            return None
        if node in inside:
            if not postponed.isdisjoint(node.reads()) or (draws and any(x.effect for x in after)):
                return None
            has_drawn |= draws
        elif late.isdisjoint(node.reads()) and not (draws and has_drawn) and not is_checked:
            before.append(node)
        else:
            after.append(node)
            has_drawn |= draws
            is_checked |= any(inner.op == "kept" for inner in node.walk())
            late.update(node.outputs)
            postponed.update(node.outputs)

    crossed = _crossed_layers(block.nodes[start:end], [*before, *nodes, *after])
    if any(layer.is_pinned for layer in crossed):
        return None
    for layer in crossed:
        layer.is_crossed = True
    fused = enclose(step, inputs, outputs, nodes)
    block.nodes[start:end] = [*before, fused, *after]
    return fused


def enclose(
    step: object, inputs: Sequence[Value], outputs: Sequence[Value], nodes: list[Node]
) -> Node:
    """Makes a step's node with `nodes` inside. The caller puts it where they were."""
    effect, block = max(node.effect for node in nodes), nodes[0].block
    fused = Node("step", list(inputs), "", effect, nodes[-1].place, (), list(outputs), (), step)
    fused.block, fused.blocks = block, (Block(nodes, fused),)
    for node in nodes:
        node.block = fused.blocks[0]
    for value in outputs:
        value.node = fused
    return fused


def wrap(node: Node, step: object, inputs: Sequence[Value], *added: Node) -> Node:
    """Puts a step around one node, and around new nodes that follow it."""
    block, nodes = node.block, [node, *added]
    index = block.nodes.index(node)
    outputs = [value for each in nodes for value in each.outputs]
    fused: Node = enclose(step, inputs, outputs, nodes)
    block.nodes[index] = fused
    return fused


def new_node(op: str, code: str, inputs: Iterable[Value], beside: Node) -> Node:
    """Makes a pure node with one output, which is in no block yet."""
    node = Node(op, list(inputs), code, Effect.NONE, beside.place)
    node.outputs.append(Value(node))
    return node


def call_arguments(keywords: Sequence[str | None], first: int = 0) -> tuple[str, ...]:
    """Code that passes a node's inputs with these keywords, from the `first` on."""
    prefixes = ("" if k is None else k if "*" in k else f"{k}=" for k in keywords)
    return tuple(f"{prefix}{{{index}}}" for index, prefix in enumerate(prefixes, first))
