"""PEFT's adapters on experts, which it would add to every expert's weight on each call.

Its wrapper hands them to our experts implementation instead, as one more argument. The wrappers and
the experts are still called, and no state is kept.
"""

import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..._convert.registry import Library, Report
from ..._convert.site import HOOKS, has_global_hook
from ..._convert.wrapping import is_own_forward
from ..._ops.block.nodes import autocast_dtype
from ..._ops.experts.composed import NO_ADAPTERS, Experts
from ..._runtime.import_hook import when_imported
from ..._runtime.recomputation import as_in_forward
from ..transformers import expert_formats, experts, packed_experts
from .adapters import adapter_parts
from .factors import active_names, check_release, joined, low_rank

# PEFT's `ParamWrapper`, once `check_release` has passed it.
_known: list[type] = []
_NO_KERNELS = "the experts have no kernels for this dtype or device"


def adapts_parameter(module: nn.Module) -> bool:
    """Whether it is a wrapper for `target_parameters`, of any release."""
    return "parameter_name" in vars(module) and "lora_A" in module._modules


def _adapts_experts(wrapper: Any) -> bool:
    base = wrapper.get_base_layer()
    has_names = experts.has_experts(base) and hasattr(base, "has_gate")
    return has_names and wrapper.parameter_name in packed_experts.names_of(base)


def is_understood(module: nn.Module) -> bool:
    return type(module) in _known and _adapts_experts(module)


def _is_encoded(base: nn.Module) -> bool:
    return packed_experts.is_packed(base) or expert_formats.is_in_fp8(base)


def _is_hooked(module: Any) -> bool:
    """Whether it has a hook or a replaced forward, besides accelerate's, which moves tensors."""
    if any(getattr(module, f"_{name}") for name in HOOKS):
        return True
    forward = vars(module).get("_old_forward" if "_hf_hook" in vars(module) else "forward")
    return forward is not None and not is_own_forward(forward, module)


def _would_underflow(wrapper: Any, input: Tensor) -> bool:
    """Whether the adapters are wider than a float16 model that has no autocast."""
    return (input.dtype is torch.float16 and autocast_dtype(input) is None) and any(
        wrapper.lora_A[name].weight.dtype is not torch.float16 for name in active_names(wrapper)
    )


def _obstacle(wrapper: Any, input: Tensor) -> str | None:
    """Why the adapters have to be added to the weight, if they do.

    Quantised experts do not read that sum, so they take the adapters even if they are hooked.
    """
    base = wrapper.get_base_layer()
    if (why := expert_formats.obstacle(base)) or _is_encoded(base):
        return why
    # A hook may read the weight, and expect the adapters in it.
    if has_global_hook():
        return "every module is hooked"
    inner = wrapper
    while inner is not base:
        inner = inner.base_layer
        if _is_hooked(inner):
            return "its experts are hooked"
    if _would_underflow(wrapper, input):
        return "a float32 adapter's gradients would underflow in float16"
    return None


def _lacks_kernels(base: nn.Module, input: Tensor) -> bool:
    return not (_is_encoded(base) or experts.has_kernels(base, input, experts.experts_of(base)))


def _hand_over(wrapper: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    dtype = autocast_dtype(input) or input.dtype
    dtype = torch.float32 if _would_underflow(wrapper, input) else dtype
    field = "last" if wrapper.parameter_name == "down_proj" else "first"
    # The wrappers of a module's weights are nested.
    adapters = kwargs.pop("adapters", NO_ADAPTERS)
    own = [low_rank(wrapper, name, dtype) for name in active_names(wrapper)]
    earlier = getattr(adapters, field)
    adapters = adapters._replace(**{field: joined(own if earlier is None else [earlier, *own])})
    return wrapper.base_layer(input, *args, **kwargs, adapters=adapters)


def _run_on_sum(wrapper: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Runs packed experts in another implementation, on the decoded weight plus the adapters.

    PEFT's own forward cannot, since they have no parameter to parametrise.
    """
    attributes, name = vars(wrapper.get_base_layer()), wrapper.parameter_name
    deltas = map(wrapper.get_delta_weight, active_names(wrapper))
    attributes[name] = sum(deltas, wrapper.get_param())
    try:
        return wrapper.base_layer(input, *args, **kwargs)
    finally:
        attributes.pop(name, None)


def _wrap_forward(source: ModuleType) -> None:
    # Release 0.16 has none.
    if (kind := getattr(source, "ParamWrapper", None)) is None:
        return
    check_release(kind)
    stock = kind.forward

    @functools.wraps(stock)
    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        run = stock
        if is_understood(self) and "adapter_names" not in kwargs and active_names(self):
            base = self.get_base_layer()
            if not as_in_forward(self, bool(_obstacle(self, x)) or _lacks_kernels(base, x)):
                run = _hand_over
            elif packed_experts.is_packed(base):
                run = _run_on_sum
        return run(self, x, *args, **kwargs)

    kind.forward = forward
    _known.append(kind)


def _present_obstacle(wrapper: Any) -> str | None:
    """The obstacle that `explain` reports, for an input of the weight's dtype and device."""
    if not is_understood(wrapper):
        return "it is a layer of PEFT whose code is not known"
    base, weight = wrapper.get_base_layer(), wrapper.get_param()
    # FSDP2 may cast float32 shards as it gathers them, as mixed precision has it do.
    is_cast = type(weight).__name__ == "DTensor" and weight.dtype is torch.float32
    like = torch.empty(0, dtype=torch.bfloat16 if is_cast else weight.dtype, device=weight.device)
    if (why := _obstacle(wrapper, like)) or _is_encoded(base):
        return why
    return None if experts.has_kernels(base, like, Experts(like, like, None, None)) else _NO_KERNELS


class ExpertAdapters(Library):
    def manages(self, module: nn.Module) -> bool:
        return adapts_parameter(module)

    def report(self, module: Any) -> Report:
        if _adapts_experts(module) and active_names(module):
            part = f"low-rank grouped GEMMs for {module.parameter_name}"
            yield part, _present_obstacle(module)

    def own_parts(self, module: nn.Module) -> Iterator[nn.Module]:
        return adapter_parts(module) if adapts_parameter(module) else iter(())


when_imported("peft.tuners.lora.layer", _wrap_forward)
