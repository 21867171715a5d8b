"""`F.cross_entropy` of a layer's output, in a module that is no library's language model."""

from dataclasses import dataclass, replace
from types import FunctionType

from torch import Tensor, nn

from ..assumptions import Obstacle
from ..graph import Block, Effect, Node, Value, wrap
from ..read.reader import Graph
from ..site import Site
from .loss import QUERIES, Flow, Head

# A classifier's logits are too small to repay the fused loss's launches.
FEWEST_CLASSES = 1024


@dataclass(frozen=True)
class OwnHead(Head):
    """A `Head` that defers logits which it need not keep, in evaluation as in training."""

    def defers(self, site: Site) -> bool:
        return not self.keeps_logits


def _is_loss(node: Node) -> bool:
    known = node.inputs[0].known if node.op == "call" else None
    callee = known and known.value
    if isinstance(callee, FunctionType):
        return "cross_entropy" in callee.__code__.co_names
    return node.op == "cross_entropy" or any(
        x is nn.CrossEntropyLoss for x in (callee, type(callee))
    )


def _may_write(node: Node) -> bool:
    """Whether the node may change a head's input or weight. An in-place method ends in "_"."""
    if node.op == "if" or node.effect is not Effect.ANY or node.op == "return" or _is_loss(node):
        return False
    is_method = node.code.startswith(f"{{0}}.{node.op}(") and hasattr(Tensor, node.op)
    return not is_method or node.op.endswith("_") or bool({"out", "**"} & set(node.keywords))


def _chain_of(head: Node) -> list[Node]:
    """The head, and the pure nodes that depend on it, up to the next `if` or effect."""
    chain, made = [head], set(head.outputs)
    for node in head.block.nodes[head.block.nodes.index(head) + 1 :]:
        if node.op == "if" or node.effect:
            break
        if not made.isdisjoint(node.inputs):
            chain.append(node)
            made.update(node.outputs)
    return chain


def _repeat(chain: list[Node], block: Block, index: int) -> None:
    """Inserts copies of the chain at `index`, and has the rest of the block use those."""
    later, copies = block.nodes[index:], dict[Value, Value]()
    for offset, node in enumerate(chain):
        copy = replace(node, inputs=[copies.get(value, value) for value in node.inputs], outputs=[])
        copy.outputs += [Value(copy) for _ in node.outputs]
        copies.update(zip(node.outputs, copy.outputs, strict=True))
        block.add(copy, index + offset)
    for node in later:
        for old, new in copies.items():
            node.replace_input(old, new)


def _sink(head: Node) -> None:
    """If an `if` decides between the loss and the logits, each side gets a head of its own."""
    chain, block = _chain_of(head), head.block
    made = {value for node in chain for value in node.outputs}
    after = block.nodes[block.nodes.index(chain[-1]) + 1 :]
    choice = next((node for node in after if node.op == "if" or node.effect), None)
    if choice is None or choice.op != "if" or not made.isdisjoint(choice.inputs):
        return
    end = block.nodes.index(choice) + 1
    places = [(side, 0) for side in choice.blocks] + [(block, end)]
    is_used = [any(made & {*x.reads()} for x in each.nodes[start:]) for each, start in places]
    for side, uses in zip(choice.blocks, is_used, strict=False):
        goes_on = is_used[2] and not (side.nodes and side.nodes[-1].op == "return")
        # Each way through must still run the head once, and before any other effect.
        if uses == goes_on or (goes_on and any(node.effect for node in side.nodes)):
            return
    if sum(is_used) > 1 and not head.is_pinned:
        head.is_crossed = True
        for (each, start), uses in zip(places, is_used, strict=True):
            if uses:
                _repeat(chain, each, start)
        for node in chain:
            node.discard()
            block.nodes.remove(node)


def _flow_of(head: Node, graph: Graph, is_returned: bool) -> Flow | None:
    flow = Flow(graph.seen)
    try:
        flow.follow(head.output, is_model=is_returned)
    except Obstacle:
        return None
    return flow if flow.reaches_loss and not flow.loss_functions else None


def _may_wait(head: Node, graph: Graph) -> bool:
    """Whether the head's GEMM can be put off: nothing writes before its logits' last use."""
    nodes, made, is_written = [*graph.body.walk()], set(head.outputs), False
    for node in nodes[nodes.index(head) + 1 :]:
        if not made.isdisjoint(node.inputs):
            if is_written:
                return False
            if _is_loss(node) or node.op == "call":
                continue
            if node.op.lstrip(".") not in QUERIES:
                made.update(node.outputs)
        is_written |= _may_write(node)
    return True


def _heads(graph: Graph) -> list[Node]:
    wide = f"getattr({{}}, 'out_features', 0) >= {FEWEST_CLASSES}"
    layers = graph.body.each("layer")
    return [node for node in layers if graph.seen.decide(wide.format(node.inputs[0].code))]


def find_own_losses(graph: Graph) -> None:
    if not any(map(_is_loss, graph.body.walk())):
        return
    for head in _heads(graph):
        _sink(head)
    for head in _heads(graph):
        flow = _flow_of(head, graph, is_returned=False) if _may_wait(head, graph) else None
        keeps_logits = flow is None
        if flow := flow or _flow_of(head, graph, is_returned=True):
            layer = str(head.inputs[0].code)
            step = OwnHead(layer, graph.seen.label(layer), keeps_logits, (), (*flow.loss_modules,))
            head.place = head.place._replace(path=())
            # The labels are not known before the loss, so the input stands in for them.
            wrap(head, step, [head.inputs[1], head.inputs[1]])
