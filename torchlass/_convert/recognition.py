"""Finds the MLP in what a module's forward computes."""

import inspect
import itertools
from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from .algebra import Formula, activation_in
from .fusion import Fusion, Mlp, Projection
from .guards import Child, Trace
from .layers import base_of, is_fusable_layer
from .purity import Unprovable
from .symbolic import INPUT, ChildCall, Tracer, half

_SOMETIMES_IDLE = (nn.Dropout, nn.Identity)


@dataclass(frozen=True)
class _Hidden:
    """An activated layer, gated or not, and the calls that make it."""

    gate: Projection | None
    up: Projection
    activation: str
    calls: tuple[ChildCall, ...]


def _input_name(forward: Any) -> str:
    """Raises `Unprovable` unless `forward` can be called with one tensor."""
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    if not parameters or any(
        other.default is other.empty and other.kind not in variadic for other in parameters[1:]
    ):
        raise Unprovable("its forward does not take just one tensor")
    return parameters[0].name


def recognise_mlp(module: nn.Module, forward: Any) -> Mlp:
    """The fusions that equal `forward`, in training or evaluation. Raises if there is none."""
    input_name = _input_name(forward)
    fusions: list[Fusion] = []
    failure = ""
    for training in (True, False):
        try:
            fusion = _match(module, Tracer(module, forward, training=training))
        except Unprovable as error:
            failure = str(error)
        except Exception as error:
            failure = f"its forward cannot be traced ({type(error).__name__})"
        else:
            if fusion not in fusions:
                fusions.append(fusion)
    if not fusions:
        raise Unprovable(failure)
    return Mlp(tuple(fusions), input_name)


def _child(module: nn.Module, name: str) -> Child:
    kind = type(module.get_submodule(name))
    return Child(name, kind, kind.forward)


def _width(module: nn.Module, name: str) -> int:
    layer = base_of(module.get_submodule(name))
    # Not from the weight, which FSDP1 keeps flat between steps.
    return int(layer.out_features if isinstance(layer, nn.Linear) else layer.nf)


def _hidden_layers(module: nn.Module, tracer: Tracer, value: Formula) -> Iterator[_Hidden]:
    layers = [call for call in tracer.calls if is_fusable_layer(module.get_submodule(call.name))]
    for call in layers:
        if activation := activation_in(value, call.result, 1):
            yield _Hidden(None, Projection(call.name), activation, (call,))
        for gate, up in [(0, 1), (1, 0)] if _width(module, call.name) % 2 == 0 else []:
            if activation := activation_in(value, half(call.result, gate), half(call.result, up)):
                halves = Projection(call.name, gate), Projection(call.name, up)
                yield _Hidden(*halves, activation, (call,))
    for first, second in itertools.permutations(layers, 2):
        if (
            first.argument == second.argument
            and _width(module, first.name) == _width(module, second.name)
            and (activation := activation_in(value, first.result, second.result))
        ):
            pair = Projection(first.name), Projection(second.name)
            yield _Hidden(*pair, activation, (first, second))


def _unwind(tracer: Tracer, value: Formula) -> list[ChildCall]:
    """The longest run of children, each called on the last one's result, that ends in `value`."""
    chain: list[ChildCall] = []
    for call in reversed(tracer.calls):
        if call.result == value and call.argument != value:
            chain.insert(0, call)
            value = call.argument
    return chain


def _match(module: nn.Module, tracer: Tracer) -> Fusion:
    chain = _unwind(tracer, tracer.output)
    for start, value in enumerate([*(call.argument for call in chain), tracer.output]):
        for hidden in _hidden_layers(module, tracer, value):
            source = hidden.calls[0].argument
            before, after = _unwind(tracer, source), chain[start:]
            # A child whose result is dropped may have been called for its side effects.
            kept = {*before, *hidden.calls, *after}
            if (before[0].argument if before else source) == INPUT and all(
                call.is_inlined or call in kept for call in tracer.calls
            ):
                return _stack(module, tracer, before, hidden, after)
    raise Unprovable("its forward is no MLP of converted layers and a known activation")


def _stack(
    module: nn.Module,
    tracer: Tracer,
    before: list[ChildCall],
    hidden: _Hidden,
    after: list[ChildCall],
) -> Fusion:
    """Each further layer with an activation as its next child starts a stage of its own."""
    hiddens: list[_Hidden] = [hidden]
    afters: list[list[ChildCall]] = [[]]
    for previous, call in zip([None, *after], after, strict=False):
        name = previous.name if previous and afters[-1] and call.is_inlined else None
        is_layer = name is not None and is_fusable_layer(module.get_submodule(name))
        if previous and is_layer and (activation := activation_in(call.result, previous.result, 1)):
            hiddens.append(
                _Hidden(None, Projection(previous.name), activation, (afters[-1].pop(),))
            )
            afters.append([])
        else:
            afters[-1].append(call)
    called = {call.name for call in itertools.chain(before, *afters)}
    replaced = {call.name for each in hiddens for call in each.calls}
    trace = trace_of(module, tracer, called, replaced)
    first, *later = (_fusion(module, *stage, trace) for stage in zip(hiddens, afters, strict=True))
    return replace(first, before=tuple(call.name for call in before), later=tuple(later))


def _fusion(module: nn.Module, hidden: _Hidden, after: list[ChildCall], trace: Trace) -> Fusion:
    later = [_child(module, call.name) for call in after]
    between = list(itertools.takewhile(lambda child: child.kind in _SOMETIMES_IDLE, later))
    rest = later[len(between) :]
    has_down = rest and is_fusable_layer(module.get_submodule(rest[0].name))
    down = rest[0].name if has_down else None

    return Fusion(
        before=(),
        gate=hidden.gate,
        up=hidden.up,
        activation=hidden.activation,
        after=tuple(call.name for call in after),
        between=tuple(child.name for child in between) if down else (),
        down=down,
        trace=trace,
    )


def trace_of(
    module: nn.Module,
    tracer: Tracer,
    called: Set[str] = frozenset(),
    replaced: Set[str] = frozenset(),
) -> Trace:
    """The fused forward still calls some children, and checks those that it replaces by itself."""
    unchanged = {call.name for call in tracer.calls if call.is_inlined}
    same_dtype = []
    if tracer.inspects_tensors:
        for name in sorted(
            ({call.name for call in tracer.calls} | tracer.children_read) - unchanged
        ):
            child = module.get_submodule(name)
            if is_fusable_layer(child):
                same_dtype.append(name)
            elif type(child) not in _SOMETIMES_IDLE:
                raise Unprovable(f"it may depend on the type of what {name} returns")
            unchanged.add(name)

    return Trace(
        constants=tuple(tracer.constants.items()),
        bindings=tracer.bindings,
        unchanged=tuple(_child(module, name) for name in sorted(unchanged)),
        present=tuple(sorted((tracer.children_read | called) - unchanged - replaced)),
        order=tuple(module._modules) if tracer.iterates_children else None,
        same_dtype=tuple(same_dtype),
    )
