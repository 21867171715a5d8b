"""A norm whose result is multiplied by an activation of another tensor, as after a recurrence."""

from dataclasses import dataclass
from typing import Any

import torch

from ..._ops.block.gated_norm import gated_norm
from ..._ops.block.norm import MAX_FUSED_WIDTH, Norm
from ..._runtime.routing import KERNEL_DTYPES, fallback_reason
from ..graph import Node, Value, fuse
from ..patterns import assume, followers, match
from ..read.reader import Graph
from ..site import Launch, Site
from .dtypes import AUTOCAST, Sources, Typing, widest, without_cast, without_own_cast
from .mlp import Term, elementwise_terms, gate_in
from .norm import Normalize, NormForm

# The most nodes after the norm: the product, with a cast before and after.
_MOST_STEPS = 3


@dataclass(frozen=True)
class GateNorm:
    """Its inputs are the norm's input and the gate."""

    form: NormForm
    activation: str
    sources: Sources
    copies_input: bool = False
    saved_inputs = 2
    is_shortcut = True

    def __str__(self) -> str:
        return f"the {self.activation} gate inside that {self.form}"

    def resolve(self, site: Site) -> Launch:
        facts, settings = self.form.facts(site), self.form.settings
        site.require_kernels(site.autocast or site.usual_dtype)
        activation, copies = self.activation, self.copies_input
        dtypes = {
            (given, gate): widest(self.sources, dict(X=given, N=normed, G=gate))
            for given, normed in facts.dtypes.items()
            for gate in KERNEL_DTYPES
        }

        def run(input: Any, gate: Any, weight: Any, bias: Any) -> Any:
            if fallback_reason(input, gate) or not (dtype := dtypes.get((input.dtype, gate.dtype))):
                return None
            norm = Norm(weight, bias, *settings, dtype)
            fits = norm.fits(input, gate, MAX_FUSED_WIDTH)
            if not fits or not facts.has_width_of(input):
                return None
            if copies and torch.is_grad_enabled():
                input = input if input.dtype in facts.saved_dtypes else input.clone()
                gate = gate.clone()
            return (gated_norm(input, gate, norm, activation),)

        return Launch(run, ["{0}", "{1}", *facts.arguments], str(self))


def _activation_of(value: Value) -> tuple[str, Term] | None:
    """The activation's name and its term, if the value is an activation of one other value."""
    nodes = value.node.block.nodes if value.node else []
    source = value
    # Walks back through computed inputs. Any of them leads to the activation's argument.
    while source.node and not source.node.effect and not source.node.blocks:
        given = [each for each in source.node.inputs if not each.known]
        if not given:
            break
        source = given[0]
        terms = elementwise_terms(nodes, [source])
        if value in terms and (found := gate_in(terms, value)):
            return found[0], terms[value]
    return None


def _take(node: Node, norm: Node, graph: Graph) -> bool:
    found = match("N * A", node.output, graph.seen, without_cast, N=norm.output)
    if found is None or (activated := _activation_of(found["A"])) is None:
        return False
    (activation, term), (input,) = activated, norm.inputs
    gate = without_own_cast(node.output, term.sources[0])
    if gate is norm.output:
        return False
    typing = Typing({"X": input, "N": norm.output, "G": gate}, graph.seen)
    step = GateNorm(norm.step.form, activation, typing.sources_of(node.output))
    # Autocast would widen a gate that has a power in it.
    if AUTOCAST in step.sources:
        return False
    if not (typing.is_understood and fuse(step, [input, gate], [node.output])):
        return False
    for known in term.settings:
        assume(known, graph.seen)
    return True


def join_gates(graph: Graph) -> None:
    for norm in graph.body.steps(Normalize):
        if not (norm.step.has_residual or norm.step.forks):
            # From the end, so that it takes in the last cast.
            any(_take(x, norm, graph) for x in reversed([*followers(norm.output, _MOST_STEPS)]))
