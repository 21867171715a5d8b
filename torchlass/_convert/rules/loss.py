"""A model's logits, if they go nowhere but to its cross-entropy and to its caller.

They may be scaled, capped and flattened on the way. The head then gives a stand-in, on which the
model's own code runs up to `F.cross_entropy`. Any other use could tell that from a tensor.
"""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ..._ops.linear import linear
from ..._ops.loss.restored import Origin
from ..._runtime.routing import fallback_reason
from ..._weights.dense import DENSE
from ..assumptions import Assumptions, Obstacle
from ..classes import reverted_class
from ..graph import Node, Value, wrap
from ..layers import is_wrapper
from ..padding.current import most_counted_by
from ..patterns import assume, cast_of
from ..read.operations import SIZE_QUERIES
from ..read.reader import Graph, read
from ..registry import ask
from ..site import Launch, Site, require_unhooked
from .logits import Deferred, criterion, stored

# What a stand-in answers about itself.
QUERIES = (SIZE_QUERIES - {"dim", "ndim", "numel"}) | {"dtype"}


def head_of(module: nn.Module) -> nn.Module | None:
    return ask(lambda library: library.head_of(module))


def wanted_modules(model: nn.Module) -> list[nn.Module]:
    """The modules between the model and its head, which must be inlined to reach the head."""
    head = head_of(model)
    path = next((name for name, module in model.named_modules() if module is head), "").split(".")
    return [model.get_submodule(".".join(path[:depth])) for depth in range(1, len(path))]


def _in_plain_head(head: Any, input: Tensor, function: Callable[..., Tensor]) -> Tensor:
    return function(input, head.weight, head.bias)


def _origin(source: Tensor, head: Any) -> Origin | None:
    def remake(source: Tensor) -> Tensor:
        weight, bias = head.weight.to(source.dtype), head.bias
        return linear(source, weight, bias if bias is None else bias.to(source.dtype))

    return None if is_compiling() else Origin(source, remake)


@dataclass(frozen=True)
class Head:
    """Runs the output layer, and returns a stand-in. Its inputs are the layer's and the labels."""

    layer: str
    name: str
    keeps_logits: bool
    # The model's attributes that compute the loss, each with the functions that it may hold.
    loss_functions: tuple[tuple[str, tuple[Any, ...]], ...]
    # Modules that are given the logits.
    loss_modules: tuple[str, ...]

    def __str__(self) -> str:
        return f"cross_entropy({self.name})" + ", without its logits" * (not self.keeps_logits)

    def defers(self, site: Site) -> bool:
        """Whether the logits are never made."""
        return not self.keeps_logits and site.seen.decide("self.training")

    def _plain_layer(self, site: Site) -> tuple[str, Callable[..., Tensor]]:
        """The layer that runs now, and what runs a function in its place."""
        layer, seen = self.layer, site.seen
        while is_wrapper(seen.modules[layer]):
            require_unhooked(layer, seen)
            layer, adapter = ask(lambda library: library.unwrap_layer(layer, seen))  # type: ignore[misc]  # noqa: B023
            if adapter is not None:
                raise Obstacle(f"{self.name} has an adapter")
        if around := ask(lambda library: library.around_hooks(seen.modules[layer])):
            seen.fix(f"type({layer})")
            seen.fix(f"(len({layer}._forward_hooks), len({layer}._forward_pre_hooks))")
            # The hooks decide the dtype, so that is left to the call.
            site.require_kernels(site.autocast or torch.bfloat16)
            return layer, around
        facts = site.layer(layer)
        if facts.format is not DENSE or not isinstance(seen.modules[layer], nn.Linear):
            raise Obstacle(f"{self.name} is no plain `nn.Linear`")
        site.require_kernels(site.autocast or facts.dtype or site.usual_dtype)
        return layer, _in_plain_head

    def resolve(self, site: Site) -> Launch:
        layer, in_head = self._plain_layer(site)
        for module in self.loss_modules:
            require_unhooked(module, site.seen)
        autocast, loss_functions = site.autocast, self.loss_functions
        defers = self.defers(site)

        def run(input: Any, labels: Any, model: Any, head: Any) -> Any:
            if labels is None or fallback_reason(input) or input.numel() == 0:
                return None
            # The attributes are read only now, since reading them logs a warning for some models.
            for name, known in loss_functions:
                if not any(getattr(model, name) is function for function in known):
                    if defers:
                        warn_of_kept_logits(f"its {name} has been replaced")
                    return None
            if input.device != head.weight.device:
                return None
            if defers:
                in_own_head, dtype = functools.partial(in_head, head), autocast or input.dtype
                counted = most_counted_by(model)
                return (Deferred(input, in_own_head, head.weight.size(0), dtype, counted),)
            # Cast here, so that the head and the loss save one tensor.
            source = input.to(autocast or input.dtype)
            return (stored(head(source), _origin(source, head)),)

        return Launch(run, ["{0}", "{1}", "self", layer], str(self))


def warn_of_kept_logits(why: str, stacklevel: int = 2) -> None:
    if not is_compiling():
        warnings.warn(
            f"torchlass: keep_logits=False has no effect, as {why}", stacklevel=stacklevel
        )


@dataclass
class Flow:
    """Follows the logits from use to use. Raises `Obstacle` at one that a stand-in cannot take."""

    seen: Assumptions
    loss_functions: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    loss_modules: list[str] = field(default_factory=list)
    reaches_loss: bool = False
    # The functions that the logits are inside of.
    entered: list[Any] = field(default_factory=list)

    def refuse(self, node: Node) -> None:
        raise Obstacle(f"its logits are also used by `{node.place.line}`")

    def follow(self, logits: Value, is_model: bool) -> None:
        """`is_model` is for a forward that may return the logits, as opposed to a loss function."""
        # The loss skips a float32 copy, so it would not depend on one that the model returns.
        passing = {"copy", "view", "reshape", "flatten", "contiguous", "tanh", "div"}
        passing |= set() if is_model else {"getitem"}
        for node in logits.users:
            place = node.inputs.index(logits)
            if node.inputs.count(logits) > 1:
                self.refuse(node)
            elif not is_model and node.outputs and cast_of(node.output) == (logits, torch.float32):
                self.follow(node.output, is_model)
            elif node.op == "mul" or (node.op in passing and place == 0 and not any(node.keywords)):
                if node.op in ("mul", "div") and node.code.startswith("{0}."):
                    self.refuse(node)
                self.follow(node.output, is_model)
            elif node.op == "cross_entropy" and place == 0 and not node.keywords[0]:
                self.reaches_loss = True
            elif node.op == "call" and place > 0:
                self.follow_into_call(node, logits, node.keywords[place] or place - 1, is_model)
            elif node.op == "tuple" and is_model and not node.keywords[place]:
                self.leave(node)
            elif node.op.lstrip(".") not in QUERIES:
                self.refuse(node)

    def leave(self, holder: Node) -> None:
        """Checks that a tuple or an output that holds the logits is only extended and returned."""
        holders = list(holder.outputs)
        for value in holders:
            for node in value.users:
                if node.op in ("add", "copy"):
                    holders += node.outputs
                elif node.op != "return":
                    self.refuse(node)

    def follow_into_call(self, node: Node, logits: Value, place: int | str, is_model: bool) -> None:
        callee, seen = node.inputs[0], self.seen
        known, maker = callee.known, callee.node
        made_by = maker and maker.op == "call" and len(callee.users) == 1 and maker.inputs[0].known
        if place in ("*", "**") or (isinstance(place, int) and any(node.keywords[: place + 1])):
            self.refuse(node)
        elif (
            known
            and is_model
            and place == "logits"
            and ask(lambda each: each.is_output_class(known.value))
        ):
            assume(known, seen)
            self.leave(node)
        elif known and isinstance(known.value, FunctionType):
            self.follow_into(assume(known, seen), place, node)
        elif (made_by and assume(made_by, seen) is nn.CrossEntropyLoss) or (
            known and callee.code and type(known.value) is nn.CrossEntropyLoss
        ):
            if maker and made_by:
                maker.code = maker.code.replace("{0}", seen.scope.name_of(criterion))
            self.loss_modules += [callee.code] if callee.code else []
            forward = seen.fix(f"{seen.scope.name_of(nn.CrossEntropyLoss)}.forward")
            self.follow_into(forward, place + 1 if isinstance(place, int) else place, node)
        elif maker and maker.op.startswith(".") and maker.inputs[0].code == "self":
            name = maker.op[1:]
            self.loss_functions[name] = ask(lambda library: library.loss_functions(name)) or ()
            if not self.loss_functions[name]:
                self.refuse(node)
            for function in self.loss_functions[name]:
                self.follow_into(function, place, node)
        else:
            self.refuse(node)

    def follow_into(self, function: Any, place: int | str, call: Node) -> None:
        if hasattr(function, "__wrapped__") or function in self.entered:
            self.refuse(call)
        code = function.__code__
        name = (
            place
            if isinstance(place, str)
            else (*code.co_varnames[: code.co_argcount], "")[min(place, code.co_argcount)]
        )
        parameters = read(function, self.seen, is_method=False).parameters
        if name not in parameters:
            self.refuse(call)
        self.entered.append(function)
        self.follow(parameters[name], is_model=False)
        self.entered.pop()


def find_loss(graph: Graph, keeps_logits: bool) -> str | None:
    """Puts a `Head` in the place of the model's output layer, or returns why it cannot."""
    seen, head = graph.seen, head_of(graph.seen.modules["self"])
    calls = [
        node
        for node in graph.body.each("layer", "call")
        if node.inputs[0].known and node.inputs[0].known.value is head
    ]
    if len(calls) != 1 or "labels" not in graph.parameters:
        return "its forward does not call the head exactly once"
    (node,), flow = calls, Flow(seen)
    # FSDP2 may have put its class on top of a converted one.
    is_converted = head is not None and reverted_class(head) is not type(head)
    if node.op != "layer" and not (is_converted and [*node.keywords] == [None, None]):
        return "its head is not a converted layer"
    try:
        flow.follow(node.output, is_model=True)
    except Obstacle as obstacle:
        return str(obstacle)
    if not flow.reaches_loss:
        return "its logits reach no cross-entropy"
    layer, functions = str(node.inputs[0].code), tuple(flow.loss_functions.items())
    step = Head(layer, seen.label(layer), keeps_logits, functions, tuple(flow.loss_modules))
    # The step is the model's own, however deep its head lies.
    node.place = node.place._replace(path=())
    wrap(node, step, [node.inputs[1], graph.parameters["labels"]])
    return None
