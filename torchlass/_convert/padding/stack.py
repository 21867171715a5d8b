"""Runs a stack's blocks on the real tokens, if that is the same. Otherwise its own loop runs."""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..._ops.block.nodes import autocast_dtype
from ..._runtime.internals import innermost_saving_hooks, is_tracing
from ..._runtime.recomputation import as_in_forward
from ..._runtime.routing import fallback_reason
from ..assumptions import Obstacle
from ..plan import untraced
from ..registry import Conventions, ask
from .arguments import packed_calls, parameters_of
from .blocks import packed_plan, run_blocks
from .current import ModelCall, current_call
from .loop import Call, with_detour

_MOST_IN_IDLE_MASK = 2**26
# Why each stack's latest call kept its padding, if it did.
latest_obstacles: weakref.WeakKeyDictionary[nn.Module, str | None] = weakref.WeakKeyDictionary()


def conventions_of(module: nn.Module) -> Conventions | None:
    return ask(lambda library: library.conventions(module))


def require_sixteen_bits(dtype: torch.dtype) -> None:
    if dtype not in (torch.bfloat16, torch.float16):
        raise Obstacle("variable-length attention needs 16 bits, or autocast")


def _run(stack: nn.Module, hidden: Tensor, calls: list[Call], model: ModelCall) -> Tensor | None:
    conventions, route = model.conventions, None
    try:
        require_sixteen_bits(autocast_dtype(hidden) or hidden.dtype)
        plans = [packed_plan(call, i, conventions) for i, call in enumerate(calls)]
        route = plans, *packed_calls(hidden, calls, model)
        latest_obstacles[stack] = None
    except Obstacle as obstacle:
        latest_obstacles[stack] = str(obstacle)
        if stack.training:
            warn_of_padding(str(obstacle))
    # A checkpoint around the whole stack runs it again without the model's labels.
    if (in_forward := as_in_forward(stack, route)) is None:
        return None
    plans, packing, calls = route or in_forward
    model.packing, hidden = packing, packing.pack(hidden)
    for each in model.outwards():
        each.most_counted = packing.needed
    return packing.unpack(run_blocks(calls, plans, hidden, conventions))


def expects_packing(hidden: Tensor) -> bool:
    """Whether to make the stack's mask at once, without asking the device if it hides anything.

    That question would be a second wait for the device, beside the stack's own. A mask that turns
    out to hide nothing changes no result.
    """
    model = current_call.get()
    if model is None or latest_obstacles.get(model.model, "") is not None:
        return False
    # A checkpoint around the stack must be given the same mask both times.
    is_training = torch.is_grad_enabled() and innermost_saving_hooks(True) is None
    return is_training and hidden.size(0) * hidden.size(1) ** 2 <= _MOST_IN_IDLE_MASK


def offer(stack: nn.Module, hidden: Any, list_calls: Callable[[], list[Call]]) -> Tensor | None:
    """Runs the blocks on packed tokens, or returns None to leave them to the model's own loop.

    It declines for one token, and wherever the host cannot wait for the device.
    """
    model = current_call.get()
    if model is None or type(hidden) is not Tensor or is_tracing() or fallback_reason(hidden):
        return None
    if hidden.dim() != 3 or hidden.size(1) < 2 or hidden.numel() == 0:
        return None
    if hidden.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    return untraced(_run)(stack, hidden, calls, model) if (calls := list_calls()) else None


def call_skipping(module: Any, planned: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls a stack that skips padding, or a model around one."""
    original = module._stock_class.forward
    try:
        forward: Callable[..., Any] = with_detour(original, offer)
    except Obstacle:
        forward = planned
    if (conventions := conventions_of(module)) is None:
        return forward(module, *args, **kwargs)

    arguments = dict(zip(parameters_of(original), args, strict=False)) | kwargs
    loss = functools.partial(conventions.counted_positions, module, arguments)
    model = ModelCall(module, conventions, loss, current_call.get())
    token = current_call.set(model)
    try:
        output = forward(module, *args, **kwargs)
    finally:
        current_call.reset(token)
    packing = model.packing
    if packing is None or len(packing.places) == packing.shape[0] * packing.shape[1]:
        return output
    # A final norm's bias has reached the padding.
    return conventions.with_hidden_states(output, packing.cleared)


def warn_of_padding(why: str, stacklevel: int = 2) -> None:
    warnings.warn(f"torchlass: skip_padding=True has no effect, as {why}", stacklevel=stacklevel)
