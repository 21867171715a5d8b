"""An activation after one layer or two, however it is written, and the layer after it."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..algebra import ACTIVATION_FORMULAS, Formula, activation_in, variable
from ..assumptions import Obstacle
from ..graph import Block, Known, Node, Value, fuse
from ..patterns import assume, cast_of, maker, match
from ..read.reader import Graph
from ..site import LayerFacts, Site
from .launches import Cut
from .layers import Layers
from .projection import is_bare


def _power(x: Formula, exponent: float) -> Formula:
    return {2: x * x, 3: x * x * x}[exponent]  # type: ignore[index]


def _gelu(x: Formula, approximate: str = "none") -> Formula:
    return ACTIVATION_FORMULAS[{"none": "gelu", "tanh": "gelu_tanh"}[approximate]](x)


_ELEMENTWISE: dict[str, Callable[..., Formula]] = {
    "add": lambda x, other: x + other if isinstance(x, Formula) else other + x,
    "mul": lambda x, other: x * other if isinstance(x, Formula) else other * x,
    "div": lambda x, other: x * (1 / other),
    "pow": _power,
    "square": lambda x: x * x,
    "tanh": lambda x: x.through("tanh"),
    "erf": lambda x: x.through("erf"),
    "sigmoid": lambda x: x.through("sigmoid"),
    "relu": lambda x, inplace=False: ACTIVATION_FORMULAS["relu"](x),
    "silu": lambda x, inplace=False: ACTIVATION_FORMULAS["silu"](x),
    "gelu": _gelu,
}


class Term(NamedTuple):
    """A value as a formula of at most two others, and the settings that were put into it."""

    formula: Formula
    sources: tuple[Value, ...]
    settings: tuple[Known, ...]


def elementwise_terms(nodes: Sequence[Node], sources: Sequence[Value]) -> dict[Value, Term]:
    terms = {x: Term(variable(i), (x,), ()) for i, x in enumerate(sources)}
    for node in nodes:
        given = [terms[value] for value in node.inputs if value in terms]
        known = [value.known for value in node.inputs if value not in terms and value.known]
        if node.op not in _ELEMENTWISE or node.effect or not given:
            continue
        used = tuple(dict.fromkeys(source for term in given for source in term.sources))
        is_plain = all(type(each.value) in (int, float, str, bool) for each in known)
        if len(given) + len(known) < len(node.inputs) or len(used) > 2 or not is_plain:
            continue
        values: Any = [
            terms[x].formula if x in terms else x.known and x.known.value for x in node.inputs
        ]
        keywords = {name: x for name, x in zip(node.keywords, values, strict=False) if name}
        try:
            formula = _ELEMENTWISE[node.op](*values[: len(values) - len(keywords)], **keywords)
        except (Obstacle, TypeError, KeyError, AttributeError, ZeroDivisionError):
            continue
        settings = {
            each.code: each for each in (*known, *(k for term in given for k in term.settings))
        }
        terms[node.output] = Term(formula, used, (*settings.values(),))
    return terms


def gate_in(terms: dict[Value, Term], value: Value) -> tuple[str, tuple[Value, ...]] | None:
    """If the value is `activation(gate)` or `activation(gate) * up`: the name, and those values."""
    term = terms[value]
    for gate, *up in itertools.permutations(term.sources):
        factor = terms[up[0]].formula if up else 1
        if activation := activation_in(term.formula, terms[gate].formula, factor):
            return activation, (gate, *up)
    return None


def halves_of(whole: Value, graph: Graph) -> list[Value]:
    for user in whole.users:
        last = len(user.outputs) == 1 and user.output.only_user
        is_pair = last and last.op == "unpack" and len(last.outputs) == 2 and "*" not in last.code
        if last and is_pair and match("chunk(X, 2, dim=-1)", user.output, graph.seen, X=whole):
            return last.outputs
    return []


class _GateSecond(Layers):
    """The model calls the gate after the other layer, but a launch takes it first."""

    def facts(self, site: Site) -> list[LayerFacts]:
        layers = super().facts(site)
        if layers[0].drops_input and layers[1].drops_input:
            raise Obstacle("its adapters' dropouts would be drawn in another order")
        return layers


def _note_multipliers(block: Block, terms: dict[Value, Term], graph: Graph) -> None:
    """Assumes of each setting that scales a term only whether it is 1.

    Another value prevents a fusion, and that reading must not serve modules where it is 1. The
    value itself is not assumed, since a schedule may change it at every step.
    """
    for node in block.nodes:
        if node.op in ("mul", "div") and any(value in terms for value in node.inputs):
            for known in (value.known for value in node.inputs):
                if known and not known.is_constant:
                    graph.seen.decide(f"type(_t := {known.code}) in (int, float) and _t == 1")


def _find_in(block: Block, graph: Graph) -> None:
    # For each layer's output, and each half of one: its step, its place there and its half.
    sources: dict[Value, tuple[Node, int, int | None]] = {}
    for node in block.nodes:
        if isinstance(node.step, Layers) and not node.step.cut and len(node.outputs) <= 2:
            sources |= {value: (node, i, None) for i, value in enumerate(node.outputs)}
        if is_bare(node):
            sources |= {half: (node, 0, i) for i, half in enumerate(halves_of(node.output, graph))}
    terms = elementwise_terms(block.nodes, list(sources))
    _note_multipliers(block, terms, graph)
    # From the end, so that a gate is found whole.
    for value in reversed(terms):
        if value in sources or not value.node or value.node.block is not block:
            continue
        if (found := gate_in(terms, value)) is None:
            continue
        nodes, places, halves = zip(*(sources[source] for source in found[1]), strict=True)
        node, step = nodes[0], nodes[0].step
        if (
            len(set(nodes)) > 1
            or node.block is not block
            or halves not in ((None,), (None, None), (0, 1), (1, 0))
        ):
            continue
        cut = None if None in halves else Cut((None, None), is_reversed=halves[0] == 1)
        places = places[:1] if cut else places
        if len(places) < len(step.first):
            # Only one of two layers on this input is activated. Its own step is inside theirs.
            continue
        first, names = (tuple(items[i] for i in places) for items in (step.first, step.names))
        kind = _GateSecond if places == (1, 0) else Layers
        if fuse(kind(first, names, cut, found[0]), node.inputs, [value]):
            for known in terms[value].settings:
                assume(known, graph.seen)


def find_hidden_layers(graph: Graph) -> None:
    branches = [block for node in graph.body.each("if") for block in node.blocks]
    for block in (graph.body, *branches):
        _find_in(block, graph)


def _before_cast(value: Value, layer: str) -> Value:
    """Looks through a cast to the layer's dtype, which a step makes anyway. T5's is in an `if`."""
    if choice := maker(value, "if"):
        copies = [node for block in choice.blocks for node in block.nodes if value in node.outputs]
        sides = {_before_cast(node.inputs[0], layer) for node in copies}
        is_idle = not any(node.effect or node.op == "kept" for node in choice.walk())
        return sides.pop() if len(sides) == 1 and is_idle else value
    cast = cast_of(value)
    weight = maker(cast[1], ".weight") if cast and isinstance(cast[1], Value) else None
    return cast[0] if cast and weight and weight.inputs[0].code == layer else value


def join_last_layers(graph: Graph) -> None:
    for node in graph.body.steps(Layers):
        last = node.step
        hidden = _before_cast(node.inputs[0], last.first[0]).node if last.is_lone else None
        if hidden and isinstance(step := hidden.step, Layers) and step.ends_in_activation:
            names, inputs = (*step.names, *last.names), [*hidden.inputs, *node.inputs[1:]]
            mlp = replace(step, last=last.first[0], names=names, has_residual=last.has_residual)
            if hidden.output not in inputs:
                fuse(mlp, inputs, node.outputs)
