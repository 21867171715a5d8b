"""An output layer that is a unit of FSDP2, as accelerate makes it. The loss then runs inside it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .._convert.classes import class_owner, reverted_class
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
    # They may round what they return. Adding none of it still makes backward wait for them.
    return result + seen.flatten()[:0].sum()


class Fsdp(Library):
    def around_hooks(self, layer: nn.Module) -> Callable[..., Any] | None:
        hooks = [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]
        is_converted = reverted_class(layer) is not type(layer)
        is_unit = class_owner(layer) == "FSDP2" and isinstance(layer, nn.Linear) and is_converted
        has_others = layer._backward_hooks or layer._backward_pre_hooks or "forward" in vars(layer)
        return _between_hooks if is_unit and not has_others and all(map(_is_fsdps, hooks)) else None
