"""A block as one autograd node, whose forward and backward can each come from a tape.

`torch.utils.checkpoint` records the first pass too, and calls Python for each tensor that either
pass saves. That takes the host about as long as the launches do.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..._ops.block.nodes import applier, autocast_dtype, uncached_casts
from ..._runtime.internals import keeps_graph, running_node
from ..._runtime.native import binding
from ..._weights.frozen import before_backward
from .listing import Lister
from .tapes import Inputs, Results, Tapes, inputs_of

# A block's input, as a leaf unless there is a second derivative, and its output.
AutogradGraph = tuple[Tensor, Tensor]


@dataclass
class BlockCall:
    block: nn.Module
    forward: Callable[..., Tensor]
    kwargs: dict[str, Any]
    list_parameters: Lister
    list_values: Lister
    tapes: Tapes

    def run(self, hidden: Tensor) -> Tensor:
        return self.forward(self.block, hidden, **self.kwargs)

    def inputs(self, hidden: Tensor) -> Inputs:
        return inputs_of(hidden, *self.kwargs.values(), self.list_values(self.block))

    def output(self, hidden: Tensor) -> Tensor:
        """For a call that autograd does not record."""
        # A tape needs each cast, and later calls must not get casts that have no gradient.
        with uncached_casts():
            output: Tensor = self.tapes.run(self.inputs(hidden), lambda: [self.run(hidden)])[0]
        return output


@contextlib.contextmanager
def _without_hooks(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Suspends the parameters' hooks, which run when the outer backward gets these gradients."""
    held = [(hooks, dict(hooks)) for x in parameters if (hooks := x._backward_hooks)]
    for hooks, _ in held:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, own in held:
            hooks.update(own)


def _note_call(ctx: Any, call: BlockCall, hidden: Tensor, parameters: Sequence[Tensor]) -> None:
    generators = torch.cuda.default_generators
    ctx.generator = generators[hidden.get_device()] if hidden.is_cuda else torch.default_generator
    ctx.state, ctx.autocast = ctx.generator.get_state(), autocast_dtype(hidden)
    ctx.call, ctx.parameters = call, parameters


def _graph(ctx: Any, hidden: Tensor) -> AutogradGraph:
    has_second_derivative, dtype = torch.is_grad_enabled(), ctx.autocast
    autocast = torch.autocast(hidden.device.type, dtype, dtype is not None, cache_enabled=False)
    with torch.enable_grad(), autocast:
        if has_second_derivative:
            hidden = hidden.view_as(hidden)
        else:
            hidden = hidden.detach().requires_grad_(hidden.requires_grad)
        return hidden, ctx.call.run(hidden)


@contextlib.contextmanager
def _as_in_forward(ctx: Any) -> Iterator[None]:
    """Restores forward's random state, so that running the block again draws the same numbers."""
    if not set(map(id, ctx.call.list_parameters(ctx.call.block))).issuperset(
        map(id, ctx.parameters)
    ):
        raise RuntimeError(
            "torchlass: a block's parameters were replaced between forward and backward"
        )
    present = ctx.generator.get_state()
    ctx.generator.set_state(ctx.state)
    try:
        yield
    finally:
        ctx.generator.set_state(present)


def _totals(ctx: Any) -> tuple[Tensor | None, ...] | None:
    """The parameters' `.grad`, if nothing could tell that backward adds to those by itself."""
    is_unseen = running_node() is ctx and not torch.is_grad_enabled()
    if is_unseen and binding.accumulates_unseen(1):
        return tuple([parameter.grad for parameter in ctx.parameters])
    return None


def _gradients(ctx: Any, graph: AutogradGraph, grad: Tensor, totals: Any, retains: bool) -> Results:
    """The gradients of the input and the parameters, with None for those added to a total."""
    hidden, output = graph
    if not output.requires_grad:
        return [None] * (1 + len(ctx.parameters))
    skipped = [] if hidden.requires_grad else [None]
    leaves = [hidden, *ctx.parameters][len(skipped) :]
    if totals is None:
        create_graph = torch.is_grad_enabled()
        with _without_hooks(ctx.parameters):
            options = create_graph or retains, create_graph
            return [
                *skipped,
                *torch.autograd.grad(output, leaves, grad, *options, allow_unused=True),
            ]
    torch.autograd.backward(output, grad, retains, inputs=leaves)
    # A tape assigns to nothing, so each new gradient is returned.
    found: Results = []
    for leaf, total in zip((hidden, *ctx.parameters), (None, *totals), strict=True):
        found.append(leaf.grad if total is None else None)
        if total is None:
            leaf.grad = None
    return found


class _Checkpoint(torch.autograd.Function):
    """It saves its input alone, and runs the block again in backward."""

    @staticmethod
    def forward(ctx: Any, call: BlockCall, hidden: Tensor, *parameters: Tensor) -> Tensor:
        _note_call(ctx, call, hidden, parameters)
        ctx.save_for_backward(hidden)
        return call.output(hidden)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (hidden,), call, totals = ctx.saved_tensors, ctx.call, _totals(ctx)

        def gradients() -> Results:
            # The graph of a second derivative outlives this call.
            with contextlib.nullcontext() if torch.is_grad_enabled() else before_backward():
                graph = _graph(ctx, hidden)
            return _gradients(ctx, graph, grad, totals, False)

        with _as_in_forward(ctx):
            if torch.is_grad_enabled():
                return None, *gradients()
            inputs = call.inputs(hidden).joined(grad, totals, len(ctx.parameters))
            return None, *call.tapes.run(inputs, gradients)


class _Saving(torch.autograd.Function):
    """It saves what the block's own nodes would.

    A block that ran in Python has those nodes too. They make the tape for the others' backward.
    """

    @staticmethod
    def forward(
        ctx: Any, call: BlockCall, is_last: bool, hidden: Tensor, *parameters: Tensor
    ) -> Tensor:
        _note_call(ctx, call, hidden, parameters)
        inputs, ctx.graph = call.inputs(hidden), None
        results = None if is_last else call.tapes.replay(inputs)
        output, *kept = results or _Saving.record(ctx, hidden, inputs)
        # Saving the inputs has autograd check that nothing writes to them.
        ctx.save_for_backward(*inputs.tensors, *kept)
        ctx.key, ctx.others, ctx.count = inputs.key, inputs.others, len(inputs.tensors)
        return output  # type: ignore[no-any-return]

    @staticmethod
    def record(ctx: Any, hidden: Tensor, inputs: Inputs) -> Results:
        def forward() -> Results:
            ctx.graph = _graph(ctx, hidden)
            return [ctx.graph[1].detach()]

        return ctx.call.tapes.record(inputs, forward, keeps=True)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, tapes, totals = ctx.saved_tensors, ctx.call.tapes, _totals(ctx)
        given, kept = Inputs([*saved[: ctx.count]], ctx.key, ctx.others), saved[ctx.count :]
        inputs, retains = given.joined(grad, totals, *kept), keeps_graph()
        found = None if torch.is_grad_enabled() else tapes.replay(inputs)
        if found is None and (ctx.graph is None or torch.is_grad_enabled()):
            if ctx.call.inputs(saved[0]).key != ctx.key:
                raise RuntimeError("torchlass: a block changed between forward and backward")
            with _as_in_forward(ctx):
                if torch.is_grad_enabled():
                    return None, None, *_gradients(ctx, _graph(ctx, saved[0]), grad, None, True)
                inputs = given.joined(grad, totals, *_Saving.record(ctx, saved[0], given)[1:])
        graph, ctx.graph = ctx.graph, ctx.graph if retains else None
        found = found or tapes.record(inputs, lambda: _gradients(ctx, graph, grad, totals, retains))
        return None, None, *found


checkpoint, save = applier(_Checkpoint), applier(_Saving)
