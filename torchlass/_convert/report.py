"""What a plan runs and what it leaves, read from the plan itself."""

from collections.abc import Iterator

from .graph import Block, Node, Place, Value
from .plan import Plan, Reading
from .read.operations import ARITHMETIC, SIZE_QUERIES
from .registry import Report


def _report(block: Block, plan: Plan, said: frozenset[str]) -> Report:
    """Lists the steps. One that cannot run is followed by the smaller ones that run instead."""
    for node in block.each("step"):
        launch, obstacle = plan.launches.get(node), plan.obstacles.get(node)
        is_shortcut = getattr(node.step, "is_shortcut", False)
        if launch is None and obstacle is None:
            continue
        if launch is None or is_shortcut:
            # An outer step's obstacle is not repeated. A shortcut's is given only if nothing at all
            # is fused.
            is_news = obstacle and obstacle not in said and not (is_shortcut and plan.launches)
            if is_news:
                yield str(getattr(node.step, "layers", node.step)), obstacle
            yield from _report(node.blocks[0], plan, said | {str(obstacle)} if is_news else said)
        if launch is not None and launch.description:
            yield launch.description, None


def report_of(plan: Plan) -> Report:
    return _report(plan.reading.body, plan, frozenset()) if plan.reading.body else iter(())


def passes_left(reading: Reading) -> Iterator[Node]:
    """The nodes that make a pass over a tensor, and that no step has taken."""
    sizes: set[Value] = set()
    for node in reading.body.each() if reading.body else ():
        given = [value for value in node.inputs if value not in sizes and not value.is_fixed]
        is_of_sizes = node.op.lstrip(".") in SIZE_QUERIES or not (given or node.effect)
        # Logits that are never made cost no pass either.
        if is_of_sizes or not getattr(node.step, "keeps_logits", True):
            sizes.update(node.outputs)
        elif node.op.rstrip("_") in ARITHMETIC and not any(
            x.node and x.node.op == "tuple" for x in given[: 2 * (node.op == "add")]
        ):
            yield node


def arithmetic_left(reading: Reading) -> list[Place]:
    return list(dict.fromkeys(node.place for node in passes_left(reading)))
