"""PEFT's LoRA layer, in the states in which it is its base layer plus at most one plain adapter."""

import ast
import functools
from typing import Any

from torch import Tensor, nn

from .._nn.linear import Linear
from .._ops.block.layers import Layer, adapter_dtype
from .._runtime.routing import is_plain
from .guards import is_hooked, is_idle
from .purity import Unprovable
from .source.reading import definition_of

_UPDATE = "result = result + lora_B(lora_A(dropout(x))) * scaling"
# The other assignments in its forward that may reach the update.
_STEPS = {
    "result = self.base_layer(x, *args, **kwargs)",
    "result = result.to(torch_result_dtype)",
    "lora_A = self.lora_A[active_adapter]",
    "lora_B = self.lora_B[active_adapter]",
    "dropout = self.lora_dropout[active_adapter]",
    "scaling = self.scaling[active_adapter]",
    "x = self._cast_input_dtype(x, lora_A.weight.dtype)",
}
# These are taken only in states that `obstacle` refuses.
_DETOURS = (
    "result = self._mixed_batch_forward(",
    "result = self.lora_variant[active_adapter].forward(",
)


@functools.cache
def _is_known_forward(forward: Any) -> bool:
    if getattr(forward, "__module__", None) != "peft.tuners.lora.layer":
        return False
    try:
        definition = definition_of(forward)
    except Unprovable:
        return False
    lines = {
        ast.unparse(node)
        for node in ast.walk(definition)
        if isinstance(node, (ast.Assign, ast.AugAssign))
    }
    variables = {step.split()[0] for step in _STEPS}
    others = {
        line for line in lines if line.split()[0] in variables and not line.startswith(_DETOURS)
    }
    return others == {_UPDATE, *_STEPS}


def _is_lora_class(kind: Any) -> bool:
    return _is_known_forward(getattr(kind, "forward", None))


_is_lora_class._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_lora(module: Any) -> bool:
    return _is_lora_class(type(module))


def _active(wrapper: Any) -> list[str]:
    if wrapper.disable_adapters or wrapper.merged:
        return []
    return [name for name in wrapper.active_adapters if name in wrapper.lora_A]


def obstacle(wrapper: Any) -> str | None:
    """Why PEFT's own code has to run, apart from the wrapper's hooks and its base layer."""
    if wrapper.disable_adapters and wrapper.merged:
        return "has an adapter to unmerge"
    names = _active(wrapper)
    if len(names) != 1:
        return "has several active adapters" if names else None
    name = names[0]
    if name in wrapper.lora_variant or not isinstance(wrapper.scaling[name], (int, float)):
        return "has a variant of LoRA"
    for part in (wrapper.lora_A[name], wrapper.lora_B[name]):
        weight = part._parameters.get("weight")
        if type(part) not in (nn.Linear, Linear) or not is_plain(weight) or is_hooked(part):
            return "has a wrapped or hooked adapter"
        if part.bias is not None:
            return "has an adapter with a bias"
    return None


def drops_input(wrapper: Any) -> bool:
    return any(not is_idle(wrapper.lora_dropout[name]) for name in _active(wrapper))


def adapted(wrapper: Any, base: Layer, input: Tensor) -> Layer:
    for name in _active(wrapper):
        dropout = wrapper.lora_dropout[name]
        down, up = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight
        dropped = None if is_idle(dropout) else dropout(input.to(adapter_dtype(input, down)))
        return Layer(base.weight, base.bias, down, up, dropped, float(wrapper.scaling[name]))
    return base
