"""PEFT's wrappers, in the states in which each is a layer plus at most one plain adapter."""

import ast
import functools
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from ..._convert.assumptions import Assumptions, Obstacle
from ..._convert.layers import is_layer
from ..._convert.read.source import source_of
from ..._convert.registry import Adapter, Library, Report
from .adapters import adapter_parts

# The assignments in every known forward that may reach its result.
_SHARED_STEPS = {
    "result = self.base_layer(x, *args, **kwargs)",
    "lora_A = self.lora_A[active_adapter]",
    "lora_B = self.lora_B[active_adapter]",
    "dropout = self.lora_dropout[active_adapter]",
    "scaling = self.scaling[active_adapter]",
    "x = self._cast_input_dtype(x, lora_A.weight.dtype)",
}
# All such assignments, by the Python module that defines the forward. `bnb` wraps 4-bit layers.
_STEPS = {
    "peft.tuners.lora.layer": {
        *_SHARED_STEPS,
        "result = result + lora_B(lora_A(dropout(x))) * scaling",
        "result = result.to(torch_result_dtype)",
    },
    "peft.tuners.lora.bnb": {
        *_SHARED_STEPS,
        "result = result.clone()",
        "expected_dtype = result.dtype",
        "output = lora_B(lora_A(dropout(x))) * scaling",
        "output = output.to(expected_dtype)",
        "result = result + output",
        "result = result.to(expected_dtype)",
    },
}
# These are taken only in states that `_unwrap_lora` refuses.
_DETOURS = (
    "result = self._mixed_batch_forward(",
    "result = self.lora_variant[active_adapter].forward(",
)


@functools.cache
def _is_known_forward(forward: Any) -> bool:
    """Whether it is LoRA's, and still computes what an adapter's kernels do."""
    if (steps := _STEPS.get(getattr(forward, "__module__", ""))) is None:
        return False
    try:
        nodes = [node for statement in source_of(forward).body for node in ast.walk(statement)]
    except Obstacle:
        return False
    lines = {ast.unparse(node) for node in nodes if isinstance(node, (ast.Assign, ast.AugAssign))}
    variables = {step.split()[0] for step in steps}
    others = {x for x in lines if x.split()[0] in variables and not x.startswith(_DETOURS)}
    return others == steps


def is_lora(module: Any) -> bool:
    return "lora_A" in module._modules and _is_known_forward(getattr(type(module), "forward", None))


def _is_copied(module: Any) -> bool:
    """Whether it is `modules_to_save`'s wrapper of a layer."""
    kind = getattr(sys.modules.get("peft.utils.other"), "ModulesToSaveWrapper", None)
    return type(module) is kind and is_layer(module.original_module)


def _state(module: str, seen: Assumptions, *attributes: str) -> tuple[Any, ...]:
    """The attributes' values, with a tuple for a list. They are what PEFT's properties read."""
    kind = seen.fix(f"type({module})")
    seen.fix(f"{seen.scope.name_of(kind)}.forward")
    values = []
    for name in attributes:
        if not hasattr(seen.modules[module], name):
            raise Obstacle(f"this release of PEFT gives {seen.label(module)} no {name}")
        value = seen.peek(code := f"{module}.{name}")
        seen.require(f"{code} == {value!r}")
        values.append(tuple(value) if isinstance(value, list) else value)
    return tuple(values)


def _unwrap_lora(module: str, seen: Assumptions) -> tuple[str, Adapter | None]:
    label, base = seen.label(module), seen.child(module, "base_layer")
    is_off, merged, active = _state(
        module, seen, "_disable_adapters", "merged_adapters", "_active_adapter"
    )
    if is_off and merged:
        raise Obstacle(f"{label} has an adapter to unmerge")
    tables = [seen.child(module, name) for name in ("lora_A", "lora_B", "lora_dropout")]
    active = () if is_off or merged else (active,) if isinstance(active, str) else active
    names = [name for name in active if seen.decide(f"{name!r} in {tables[0]}._modules")]
    if not names:
        return base, None
    if len(names) > 1:
        raise Obstacle(f"{label} has several active adapters")
    (name,) = names
    scale = f"{module}.scaling[{name!r}]"
    if seen.decide(f"{name!r} in {module}.lora_variant") or not seen.decide(
        f"type({scale}) in (int, float)"
    ):
        raise Obstacle(f"{label} has a variant of LoRA")
    down, up, dropout = (seen.child(table, name) for table in tables)
    # The plan's code is a template, and an adapter's name is the user's text.
    return base, Adapter(down, up, dropout, f"{module}.scaling[{seen.scope.name_of((name,))}[0]]")


def _unwrap_copy(module: str, seen: Assumptions) -> tuple[str, None]:
    is_off, active = _state(module, seen, "_disable_adapters", "_active_adapter")
    names, copies = (
        (active,) if isinstance(active, str) else active,
        seen.child(module, "modules_to_save"),
    )
    if (
        is_off
        or not names
        or not all(seen.decide(f"{name!r} in {copies}._modules") for name in names)
    ):
        return seen.child(module, "original_module"), None
    return seen.child(copies, names[0]), None


class Peft(Library):
    def wraps_layer(self, module: nn.Module) -> bool:
        return is_lora(module) or _is_copied(module)

    def unwrap_layer(self, module: str, seen: Assumptions) -> tuple[str, Adapter | None] | None:
        wrapper = seen.modules[module]
        if is_lora(wrapper):
            return _unwrap_lora(module, seen)
        return _unwrap_copy(module, seen) if _is_copied(wrapper) else None

    def manages(self, module: nn.Module) -> bool:
        """LoRA layers whose code is not known, which are left as they are."""
        is_adapted = "lora_A" in module._modules and is_layer(module._modules.get("base_layer"))
        return is_adapted and not is_lora(module)

    def report(self, module: nn.Module) -> Report:
        yield "its adapter", "it is a layer of PEFT whose code is not known"

    def own_parts(self, module: nn.Module) -> Iterator[nn.Module]:
        return adapter_parts(module) if is_lora(module) else iter(())
