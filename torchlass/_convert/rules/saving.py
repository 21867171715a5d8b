"""A step that saves its input for backward gets a copy, if other code could still change that.

The model's own code may not save that tensor: a norm keeps a float32 copy, and so does an adapter.
The model, or its caller, is then free to write `x += block(x)`.
"""

from dataclasses import replace

from ..graph import Effect, Node, Value
from ..read.operations import SIZE_QUERIES, VIEWS
from ..read.reader import Graph
from .layers import Layers

_HOLDING = {"copy", "tuple", "list", "dict", "unpack", "pop", "dropout"}


def _shared_inputs(node: Node) -> list[Value]:
    """The node's inputs that its outputs may share memory with."""
    if node.op in _HOLDING:
        return node.inputs
    if node.op.startswith("."):
        return [] if node.op[1:] in (*SIZE_QUERIES, "dtype") else node.inputs
    if node.op in VIEWS or node.op.endswith("_"):
        return node.inputs[:1]
    # Unknown code that is given one tensor may return a view of it, as `rearrange` does.
    given = [value for value in node.inputs if not value.known]
    return given if node.effect is Effect.ANY and not node.blocks and len(given) == 1 else []


def aliases_in(graph: Graph) -> dict[Value, list[Value]]:
    """Maps a value to the list of all values that may share memory with it, itself included."""
    groups: dict[Value, list[Value]] = {}
    for node in graph.body.walk():
        for given in _shared_inputs(node):
            for output in node.outputs if not (given.known and given.known.is_constant) else ():
                first, second = (groups.setdefault(value, [value]) for value in (given, output))
                if first is not second:
                    first += second
                    groups |= dict.fromkeys(second, first)
    return groups


def copy_what_may_change(graph: Graph) -> None:
    nodes = [*graph.body.walk()]
    places, groups = {node: place for place, node in enumerate(nodes)}, aliases_in(graph)

    def may_change(value: Value, after: int) -> bool:
        for alias in groups.get(value, [value]):
            users = (user for user in alias._users if user.effect is Effect.ANY and not user.blocks)
            if alias.node is None or any(places[user] > after for user in users):
                return True
        return False

    for node in nodes:
        if hasattr(node.step, "copies_input"):
            saved = node.inputs[: getattr(node.step, "saved_inputs", 1)]
            if any(may_change(value, places[node]) for value in saved):
                node.step = replace(node.step, copies_input=True)


def skip_unread_output(graph: Graph) -> None:
    """Lets the last step skip its last GEMM, since recomputation needs only what steps save."""
    (value,) = graph.body.nodes[-1].inputs
    while (node := value.node) and len(value.users) == 1:
        if (
            isinstance(step := node.step, Layers)
            and step.has_residual
            and not step.ends_in_activation
        ):
            node.step = replace(step, is_output_unread=value is node.outputs[0])
        if node.op != "copy":
            return
        (value,) = node.inputs
