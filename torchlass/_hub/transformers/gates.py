"""Finds what the function that gates the experts' first layers computes."""

from collections.abc import Callable
from typing import Any

from torch.compiler import is_compiling

from ..._convert.algebra import activation_in
from ..._convert.assumptions import Assumptions, Obstacle
from ..._convert.graph import Value
from ..._convert.patterns import assume, match
from ..._convert.read.reader import Graph, read
from ..._convert.rules.mlp import elementwise_terms, halves_of
from ..._convert.site import require_unhooked
from ..._ops.experts.gate import Gate

# Layers may differ in their limits. Beyond this many, a schedule is changing one.
_MOST_READINGS = 16
# For each gate function and class of activation: what it was found to be, and what that rests on.
_gates: dict[tuple[Any, type], list[tuple[Gate | None, Callable[[Any], bool]]]] = {}


def _every_other(whole: Value, graph: Graph) -> list[Value]:
    parts = [user.output for user in whole.users if user.op == "getitem"]
    even, odd = (
        [part for part in parts if match(patterns, part, graph.seen, X=whole)]
        for patterns in (["X[..., ::2]", "X[..., 0::2]"], "X[..., 1::2]")
    )
    return even + odd if len(even) == len(odd) == 1 else []


def _bound(value: Value, seen: Assumptions) -> Any:
    if value.known is None or type(value.known.value) not in (int, float, type(None)):
        raise Obstacle("a bound is not a number")
    return assume(value.known, seen)


def _clamped(value: Value, seen: Assumptions) -> tuple[Value, Any, Any]:
    """The value after its clamp, if that is its only use, and the lower and upper bounds."""
    node = value.only_user
    if node is None or node.op not in ("clamp", "clip") or node.inputs[0] is not value:
        return value, None, None
    given = zip(("min", "max"), node.keywords[1:], node.inputs[1:], strict=False)
    bounds = {keyword or place: _bound(bound, seen) for place, keyword, bound in given}
    return node.output, bounds.get("min"), bounds.get("max")


def _read_gate(function: Any, seen: Assumptions) -> Gate | None:
    graph = read(function, seen)
    (*nodes, last), (_, both) = graph.body.nodes, graph.parameters.values()
    halves = halves_of(both, graph)
    (gate, *gates_bounds), (up, *bounds) = (
        _clamped(part, seen) for part in halves or _every_other(both, graph)
    )
    limit = bounds[1]
    if gates_bounds != [None, limit] or bounds[0] != (limit and -limit):
        return None
    terms = elementwise_terms(nodes, [gate, up])
    if any(node.effect for node in nodes) or last.op != "return" or last.inputs[0] not in terms:
        return None
    result, factor = terms[last.inputs[0]], terms[up].formula
    for known in result.settings:
        assume(known, seen)
    for child in graph.inlined:
        require_unhooked(child, seen)
    for offset, shifted in ((0.0, factor), (1.0, factor + 1)):
        activation = activation_in(result.formula, terms[gate].formula, shifted)
        if activation and (limit is None or limit > 0):
            return Gate(activation, limit and float(limit), offset, not halves)
    return None


def gate_of(module: Any) -> Gate | None:
    """The `Gate` that it computes. If None, its own function runs between two grouped GEMMs."""
    if not module.has_gate or "_apply_gate" in module.__dict__:
        return None
    key = type(module)._apply_gate, type(module._modules.get("act_fn"))
    for gate, holds in _gates.get(key, ()):
        if holds(module):
            return gate
    if is_compiling() or len(_gates.get(key, ())) >= _MOST_READINGS:
        return None
    seen = Assumptions(module)
    try:
        gate = _read_gate(key[0], seen)
    except (Obstacle, ValueError):
        gate = None
    _gates.setdefault(key, []).append((gate, seen.guard()))
    return gate
