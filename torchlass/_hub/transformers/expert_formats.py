"""Registers the experts implementation "torchlass", which takes plain, packed and FP8 weights."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..._convert.assumptions import Assumptions
from ..._convert.registry import Library, Report
from ..._nn.quantized import describe
from ..._ops.block.nodes import autocast_dtype
from ..._ops.experts.composed import NO_ADAPTERS, Adapters
from ..._ops.experts.encoded import encoded_layer
from ..._runtime.import_hook import when_imported
from ..._runtime.recomputation import as_in_forward
from ..._weights.blocks import SQUARES, Blocks, blocks_in
from . import experts, packed_experts
from .fp8_layers import FP8_SOURCE
from .gates import gate_of


def is_in_fp8(module: nn.Module) -> bool:
    return hasattr(module, "down_proj_scale_inv")


def _fp8_weights(module: Any) -> list[Blocks]:
    return [
        Blocks(getattr(module, name), getattr(module, f"{name}_scale_inv"), SQUARES)
        for name in packed_experts.names_of(module)
    ]


def _fp8_obstacle(module: Any) -> str | None:
    if module.activation_scheme != "dynamic":
        return "its inputs have fixed scales"
    if parametrize.is_parametrized(module):
        return "its weights are parametrised"
    for values, scales, _ in _fp8_weights(module):
        if values.dtype is not torch.float8_e4m3fn:
            return f"its weights are {values.dtype}"
        count, rows, cols = values.shape
        is_in_squares = tuple(module.block_size or ()) == (SQUARES, SQUARES)
        if not is_in_squares or scales.shape != (count, blocks_in(rows), blocks_in(cols)):
            return "its scales are not for blocks of 128x128"
    return packed_experts.obstacle(module)


def _run(
    module: Any, weights: list[Any], adapters: Adapters, input: Tensor, *routing: Tensor
) -> Tensor:
    own = module._apply_gate if module.has_gate else module.act_fn
    between = as_in_forward(module, gate_of(module)) or own
    cast = input.to(autocast_dtype(input) or input.dtype)
    output = encoded_layer(cast, routing[0], routing[1], weights[0], weights[1], between, adapters)
    return output.to(input.dtype)


def _stock(module: Any, table: Any, *arguments: Tensor) -> Tensor:
    output: Tensor = experts.previous_forward(module, table)(module, *arguments)
    return output


def forward(
    self: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    adapters: Adapters = NO_ADAPTERS,
) -> Tensor:
    """Only a module without an `obstacle` may be given adapters."""
    arguments = hidden_states, top_k_index, top_k_weights
    if experts.is_switched_off(self):
        return _stock(self, sys.modules[experts.SOURCE].ALL_EXPERTS_FUNCTIONS, *arguments)
    if packed_experts.is_packed(self):
        return _run(self, packed_experts.weights_of(self), adapters, *arguments)
    return experts.experts_forward(self, *arguments, adapters)


def fp8_forward(
    self: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    adapters: Adapters = NO_ADAPTERS,
) -> Tensor:
    arguments = hidden_states, top_k_index, top_k_weights
    if experts.is_switched_off(self) or _fp8_obstacle(self):
        return _stock(self, sys.modules[FP8_SOURCE].ALL_FP8_EXPERTS_FUNCTIONS, *arguments)
    weights = [Blocks(v.detach(), s.detach().float(), SQUARES) for v, s, _ in _fp8_weights(self)]
    return _run(self, weights, adapters, *arguments)


def obstacle(module: Any) -> str | None:
    """Why these forwards would not run it themselves, whatever its input."""
    return experts.obstacle(module) or (_fp8_obstacle(module) if is_in_fp8(module) else None)


def _report(module: Any) -> Report:
    """`experts.report`, with the weights' format added."""
    for part, why in experts.report(module):
        if packed_experts.is_packed(module):
            yield f"{part}, in {describe(packed_experts.weights_of(module)[0])}", why
        elif is_in_fp8(module):
            yield f"{part}, in FP8", why or _fp8_obstacle(module)
        else:
            yield part, why


class TransformersExperts(Library):
    def manages(self, module: nn.Module) -> bool:
        return experts.has_experts(module)

    def experts_in(self, module: str, seen: Assumptions) -> Callable[..., Any] | None:
        found, name_of = seen.modules[module], seen.scope.name_of
        if not self.manages(found) or is_in_fp8(found) or experts.version_obstacle(found):
            return None
        seen.require_value(f"type({module}).forward", type(found).forward)
        takes_addends = seen.decide(f"{name_of(experts.takes_addends)}({module})")
        return experts.with_addends if takes_addends else None

    def convert(self, model: nn.Module, fuses: bool) -> None:
        experts.select([module for module in model.modules() if fuses and self.manages(module)])

    def revert(self, model: nn.Module) -> list[nn.Module]:
        return list(filter(experts.restore, model.modules()))

    def report(self, module: nn.Module) -> Report:
        return _report(module)


def _register(source: ModuleType) -> None:
    source.ExpertsInterface.register(experts.NAME, forward)


def _register_fp8(source: ModuleType) -> None:
    # Every model imports this module, and only those with FP8 experts miss the interface.
    if hasattr(source, "FP8ExpertsInterface"):
        source.FP8ExpertsInterface.register(experts.NAME, fp8_forward)


# Where a release lacks the interface, its experts keep their own code, and `explain` says why.
when_imported(experts.SOURCE, _register)
when_imported(FP8_SOURCE, _register_fp8)
