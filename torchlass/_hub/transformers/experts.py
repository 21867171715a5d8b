"""How `convert` selects the experts implementation "torchlass", and how it runs plain weights."""

import copy
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._convert.registry import Report
from ..._convert.wrapping import class_forward
from ..._ops.block.nodes import autocast_dtype, is_recorded
from ..._ops.experts.composed import Adapters, Experts, composed_layer
from ..._ops.experts.layer import gated_layer
from ..._runtime.recomputation import as_in_forward
from ..._runtime.routing import fallback_reason
from . import packed_experts
from .fp8_layers import FP8_SOURCE
from .gates import gate_of

NAME = "torchlass"
SOURCE = "transformers.integrations.moe"
_TABLES = (SOURCE, "ALL_EXPERTS_FUNCTIONS"), (FP8_SOURCE, "ALL_FP8_EXPERTS_FUNCTIONS")
# What we read of transformers' experts.
_ATTRIBUTES = ("has_gate", "has_bias", "is_transposed", "is_concatenated", "_apply_gate")
# A selected module's attributes: the model's own config, and what that named at the time.
_SHARED = "_config_before_torchlass"
_PREVIOUS = "_experts_implementation_before_torchlass"


def has_experts(module: nn.Module) -> bool:
    """Whether it is transformers' module of experts, even of a release that we cannot run."""
    source = getattr(class_forward(type(module)), "__globals__", {}).get("__name__")
    return source == SOURCE or (source == FP8_SOURCE and "down_proj" in module._parameters)


def table_of(module: nn.Module) -> Any:
    """The table of implementations that its forward asks, if that is one of transformers'."""
    forward = class_forward(type(module))
    if getattr(forward, "__globals__", {}).get("__name__") != SOURCE:
        return None
    tables = [getattr(sys.modules.get(source), name, None) for source, name in _TABLES]
    cells = [cell.cell_contents for cell in forward.__closure__ or ()]
    return next((table for table in tables if table and any(c is table for c in cells)), None)


def version_obstacle(module: Any) -> str | None:
    """Why this release of transformers keeps its own code for them, if it does."""
    table = table_of(module)
    if not hasattr(table, "get_interface") or NAME not in table:
        return "this release of transformers takes no implementation for these experts"
    missing = [name for name in _ATTRIBUTES if not hasattr(module, name)]
    return f"this release of transformers gives its experts no {missing[0]}" if missing else None


def _models_choice(module: Any) -> str | None:
    """What the model's own config names."""
    name: str | None = module.__dict__.get(_SHARED, module.config)._experts_implementation
    return name


def is_switched_off(module: Any) -> bool:
    """Whether the user has chosen another implementation since ours was selected."""
    choice, previous = _models_choice(module), module.__dict__.get(_PREVIOUS)
    # On a GPU, `generate` itself changes "grouped_mm" to "batched_mm".
    return choice not in (NAME, previous) and (previous, choice) != ("grouped_mm", "batched_mm")


def previous_forward(module: Any, table: Any) -> Any:
    choice = _models_choice(module)
    name = (module.__dict__.get(_PREVIOUS) if choice == NAME else choice) or "eager"
    return table.get_interface(name, type(module).forward.__wrapped__)


def select(modules: list[Any]) -> None:
    """Gives them a copy of their config that names ours.

    The config itself stays as it is, since other models may be built from it.
    """
    copies: dict[int, Any] = {}
    for module in modules:
        packed_experts.upgrade(module)
        if version_obstacle(module):
            continue
        gate_of(module)
        shared = vars(module).get(_SHARED, module.config)
        if (choice := shared._experts_implementation) == NAME:
            continue
        if id(shared) not in copies:
            copies[id(shared)] = copy.copy(shared)
            copies[id(shared)]._experts_implementation_internal = NAME
        vars(module).update({_SHARED: shared, _PREVIOUS: choice, "config": copies[id(shared)]})


def restore(module: Any) -> bool:
    """Undoes `select`. Returns whether the module had been selected."""
    attributes = vars(module)
    if _PREVIOUS not in attributes:
        return False
    if _SHARED in attributes:
        module.config = attributes[_SHARED]
    elif module.config._experts_implementation == NAME:
        # Older pickles name ours in the model's own config.
        module.config._experts_implementation_internal = attributes[_PREVIOUS]
    attributes.pop(_SHARED, None)
    del attributes[_PREVIOUS]
    return True


def experts_of(module: Any) -> Experts:
    first = "gate_up_proj" if module.has_gate else "up_proj"
    names = first, "down_proj", f"{first}_bias", "down_proj_bias"
    tensors = [getattr(module, name) for name in names[: 2 + 2 * module.has_bias]]
    return Experts._make((*tensors, None, None)[:4])


def has_kernels(module: Any, input: Tensor, experts: Experts) -> bool:
    if getattr(module, "has_post_expert_norm", False) or fallback_reason(input, *experts):
        return False
    cast = autocast_dtype(input)
    return (cast or input.dtype) is not torch.float32 and (
        cast is not None or experts.first_weight.dtype is input.dtype
    )


def _copy_if(tensor: Tensor, is_needed: bool) -> Tensor:
    """Copies what backward saves. Stock code saves a copy too, so callers may write to theirs."""
    return tensor.clone() if is_needed else tensor


def experts_forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, adapters: Adapters
) -> Tensor:
    experts, factors = experts_of(self), adapters.tensors()
    if not (factors or has_kernels(self, hidden_states, experts)):
        forward = previous_forward(self, sys.modules[SOURCE].ALL_EXPERTS_FUNCTIONS)
        output: Tensor = forward(self, hidden_states, top_k_index, top_k_weights)
        return output.to(hidden_states.dtype)
    saves = is_recorded((hidden_states, top_k_weights, *experts, *factors))
    given = _copy_if(hidden_states, saves), top_k_index, _copy_if(top_k_weights, saves)
    if (gate := as_in_forward(self, gate_of(self))) is not None:
        output = gated_layer(*given, experts, gate, self.is_transposed, adapters=adapters)
    else:
        experts = experts.transposed() if self.is_transposed else experts
        between = self._apply_gate if self.has_gate else self.act_fn
        output = composed_layer(*given, experts, between, adapters)
    return output.to(hidden_states.dtype)


def takes_addends(module: Any) -> bool:
    """Whether calling it would run one operator on its parameters, given a fitting input."""
    return (
        _PREVIOUS in module.__dict__
        and not (obstacle(module) or packed_experts.is_packed(module))
        and "down_proj" in module._parameters
        and gate_of(module) is not None
    )


def with_addends(
    module: Any,
    input: Tensor,
    indices: Tensor,
    weights: Tensor,
    addends: Sequence[Tensor],
    copies_input: bool,
) -> Tensor | None:
    experts, gate = experts_of(module), gate_of(module)
    if gate is None or not has_kernels(module, input, experts):
        return None
    saves = is_recorded((input, weights, *experts))
    given = _copy_if(input, saves and copies_input), indices, _copy_if(weights, saves)
    return gated_layer(*given, experts, gate, module.is_transposed, addends)


def obstacle(module: Any) -> str | None:
    if module.config._experts_implementation != NAME or is_switched_off(module):
        return f"the experts implementation is {_models_choice(module)!r}"
    has_norm = getattr(module, "has_post_expert_norm", False)
    return "each expert's output has a norm" if has_norm else None


def report(module: Any) -> Report:
    if why := version_obstacle(module) or obstacle(module):
        yield "experts", why
    elif (gate := gate_of(module)) is not None:
        yield f"experts with {'clamped ' * (gate.limit is not None)}{gate.activation}", None
    else:
        yield "grouped GEMMs around the experts' own activation", None
