"""A block as one autograd node, which runs it again in backward.

`torch.utils.checkpoint` records the first pass too, and calls Python for each tensor that either
pass saves. That takes the host about as long as the launches do.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._ops.block.nodes import applier, autocast_dtype
from ..._runtime.internals import running_node
from ..._runtime.native import binding


@contextlib.contextmanager
def _drawing_from(generator: torch.Generator, state: Tensor) -> Iterator[None]:
    present = generator.get_state()
    generator.set_state(state)
    try:
        yield
    finally:
        generator.set_state(present)


@contextlib.contextmanager
def _without_hooks(parameters: Sequence[Tensor]) -> Iterator[None]:
    """They run when the outer backward gets these gradients, and must not run twice."""
    held = [(hooks, dict(hooks)) for x in parameters if (hooks := x._backward_hooks)]
    for hooks, _ in held:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, own in held:
            hooks.update(own)


class _Checkpoint(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, run: Any, list_parameters: Any, hidden: Tensor, *parameters: Tensor
    ) -> Tensor:
        generators = torch.cuda.default_generators
        ctx.generator = (
            generators[hidden.get_device()] if hidden.is_cuda else torch.default_generator
        )
        ctx.state, ctx.autocast = ctx.generator.get_state(), autocast_dtype(hidden)
        ctx.run, ctx.list_parameters, ctx.parameters = run, list_parameters, parameters
        ctx.save_for_backward(hidden)
        # Autocast would cache casts that have no gradient, and give them to later calls.
        caches = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            output: Tensor = run(hidden)
        finally:
            torch.set_autocast_cache_enabled(caches)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (hidden,), wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        if not set(map(id, ctx.list_parameters())).issuperset(map(id, ctx.parameters)):
            raise RuntimeError(
                "torchlass: a block's parameters were replaced between forward and backward"
            )
        create_graph, dtype = torch.is_grad_enabled(), ctx.autocast
        autocast = torch.autocast(hidden.device.type, dtype, dtype is not None, cache_enabled=False)
        with torch.enable_grad(), autocast, _drawing_from(ctx.generator, ctx.state):
            hidden = (
                hidden.view_as(hidden)
                if create_graph
                else hidden.detach().requires_grad_(wanted[0])
            )
            output = ctx.run(hidden)
        leaves = [
            x for x, is_wanted in zip((hidden, *ctx.parameters), wanted, strict=True) if is_wanted
        ]
        is_plain = output.requires_grad and not create_graph and running_node() is ctx
        if is_plain and binding.accumulates_unseen(1):
            # The inner nodes can then add to each `.grad` by themselves.
            torch.autograd.backward(output, grad, inputs=leaves)
            return None, None, hidden.grad, *[None] * len(ctx.parameters)
        with _without_hooks(ctx.parameters):
            found = iter(
                torch.autograd.grad(
                    output, leaves, grad, create_graph=create_graph, allow_unused=True
                )
                if output.requires_grad
                else ()
            )
        return None, None, *[next(found, None) if is_wanted else None for is_wanted in wanted]


_apply = applier(_Checkpoint)


def checkpointed(
    run: Callable[[Tensor], Tensor], list_parameters: Callable[[], Sequence[Any]], hidden: Tensor
) -> Tensor:
    """`run(hidden)`, in which nothing but its argument and those parameters may take a gradient."""
    trained = [x for x in list_parameters() if x is not None and x.requires_grad]
    output: Tensor = _apply(run, list_parameters, hidden, *trained)
    return output
