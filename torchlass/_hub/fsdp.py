"""An output layer that is a unit of FSDP2, as accelerate makes it. The loss then runs inside it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .._convert.assumptions import Assumptions
from .._convert.classes import Converted, class_owner, encoding_of, reverted_class
from .._convert.registry import Library


def _is_fsdps(hook: Any) -> bool:
    function = inspect.unwrap(hook.func if isinstance(hook, functools.partial) else hook)
    return getattr(function, "__module__", "").startswith("torch.distributed.fsdp._fully_shard")


def _between_hooks(layer: Any, input: Tensor, function: Callable[..., Tensor]) -> Tensor:
    """The hooks gather the weights for forward, and ask for that again before backward."""
    arguments: Any = (input,), {}
    for hook in tuple(layer._forward_pre_hooks.values()):
        arguments = hook(layer, *arguments) or arguments
    result = seen = function(arguments[0][0], layer.weight, layer.bias)
    for hook in tuple(layer._forward_hooks.values()):
        changed = hook(layer, arguments[0], seen)
        seen = seen if changed is None else changed
    # The hooks may cast their result, so ours is returned. Adding an empty sum of theirs makes
    # backward run their nodes first.
    return result + seen.flatten()[:0].sum()


def _is_bare_unit(module: nn.Module) -> bool:
    """Whether it is a unit of FSDP2, and has no other hook."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    has_others = module._backward_hooks or module._backward_pre_hooks or "forward" in vars(module)
    return class_owner(module) == "FSDP2" and not has_others and all(map(_is_fsdps, hooks))


class Fsdp(Library):
    def around_hooks(self, layer: nn.Module) -> Callable[..., Any] | None:
        if isinstance(layer, Converted) and encoding_of(layer):
            # Its `weight` is quantised, and the loss needs a plain one.
            return None
        is_converted = isinstance(layer, nn.Linear) and reverted_class(layer) is not type(layer)
        return _between_hooks if is_converted and _is_bare_unit(layer) else None

    def hooks_only_gather(self, module: str, seen: Assumptions) -> bool:
        is_bare = f"{seen.scope.name_of(_is_bare_unit)}({module})"
        return seen.decide(
            f"{module}._forward_pre_hooks and {module}._compiled_call_impl is None and {is_bare}"
        )
