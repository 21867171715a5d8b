"""accelerate's forwards, for a `device_map` or for mixed precision, and its offloading."""

import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from .._convert.assumptions import Assumptions
from .._convert.registry import Library
from .._convert.wrapping import is_own_forward, rewrapped
from .._nn.packed_module import ATTRIBUTE_OBSERVERS


def _only_moves_inputs(module: Any, owner: Any) -> bool:
    """Whether its hook does nothing but move inputs to where its owner's hook has moved them."""
    hook, outer = module.__dict__.get("_hf_hook"), owner.__dict__.get("_hf_hook")
    forward = module.__dict__["forward"]
    return (
        type(hook) is getattr(sys.modules.get("accelerate.hooks"), "AlignDevicesHook", None)
        and hook is not None
        and not (hook.offload or hook.io_same_device or hook.no_grad)
        and hook.execution_device == getattr(outer, "execution_device", None)
        and type(forward) is functools.partial
        and forward.func.__module__ == "accelerate.hooks"
        and is_own_forward(module._old_forward, module)
    )


def _around(wrapper: Any, old: Any, new: Any) -> Any:
    """Copies of the wrappers around `old`, since a model's deep copy shares those with it."""
    if wrapper is old:
        return new
    inner = _around(wrapper.__wrapped__, old, new)
    is_function = isinstance(wrapper, FunctionType)
    copy = rewrapped(wrapper, inner) if is_function else object.__new__(type(wrapper))
    for name, value in vars(wrapper).items():
        setattr(copy, name, inner if value is wrapper.__wrapped__ else value)
    return copy


class _BySavedName(Mapping[str, Tensor]):
    """Finds `weight_packed` under `weight` too, which is FP8 values' name in a `state_dict`."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors

    def __getitem__(self, name: str) -> Tensor:
        try:
            return self._tensors[name]
        except KeyError:
            return self._tensors[name.removesuffix("_packed")]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def _offload_by_saved_name(attribute: str, value: Any) -> None:
    """accelerate's hook looks each parameter's name up in a `state_dict`."""
    if attribute == "_hf_hook":
        for hook in getattr(value, "hooks", [value]):
            if getattr(hook, "weights_map", None) is not None:
                hook.weights_map = _BySavedName(hook.weights_map)


ATTRIBUTE_OBSERVERS.append(_offload_by_saved_name)


class Accelerate(Library):
    def follow_class(self, module: nn.Module, previous: Any) -> None:
        forward = vars(module).get("forward")
        if "_original_forward" in vars(module) and isinstance(forward, MethodType):
            wrapper = forward.__func__
            if inspect.unwrap(wrapper, stop=lambda inner: inner is previous) is previous:
                module.forward = MethodType(
                    _around(wrapper, previous, type(module).forward), module
                )

    def leaves_forward_alone(self, module: str, seen: Assumptions) -> bool:
        return seen.decide(f"{seen.scope.name_of(_only_moves_inputs)}({module}, self)")
