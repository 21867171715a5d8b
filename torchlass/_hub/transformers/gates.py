"""Finds the activation in the function that gates the experts' first layers."""

from collections.abc import Callable
from typing import Any

from torch.compiler import is_compiling

from ..._convert.assumptions import Assumptions, Obstacle
from ..._convert.patterns import assume
from ..._convert.read.reader import read
from ..._convert.rules.mlp import elementwise_terms, gate_in, halves_of
from ..._convert.site import require_unhooked

# For each gate function and class of activation: its activation's name, and what that rests on.
_gates: dict[tuple[Any, type], tuple[str, Callable[[Any], bool]] | None] = {}


def _read_gate(module: Any, function: Any) -> tuple[str, Callable[[Any], bool]] | None:
    seen = Assumptions(module)
    graph = read(function, seen)
    (*nodes, last), (_, both) = graph.body.nodes, graph.parameters.values()
    halves = halves_of(both, graph)
    terms = elementwise_terms(nodes, halves)
    if any(node.effect for node in nodes) or last.op != "return" or last.inputs[0] not in terms:
        return None
    found = gate_in(terms, last.inputs[0])
    if found is None or list(found[1]) != halves:
        return None
    for known in terms[last.inputs[0]].settings:
        assume(known, seen)
    for child in graph.inlined:
        require_unhooked(child, seen)
    return found[0], seen.guard()


def fused_activation(module: Any) -> str | None:
    """None if its gate has to run between two grouped GEMMs."""
    if not module.has_gate or module.is_transposed or "_apply_gate" in module.__dict__:
        return None
    key = type(module)._apply_gate, type(module._modules.get("act_fn"))
    if key not in _gates and not is_compiling():
        try:
            _gates[key] = _read_gate(module, key[0])
        except (Obstacle, ValueError):
            _gates[key] = None
    gate = _gates.get(key)
    return gate[0] if gate is not None and gate[1](module) else None
