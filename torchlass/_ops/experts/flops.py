"""Flop formulas for grouped operators. They count every row, as if each were in a group."""

import math
import operator
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch

from ..._runtime.flops import Shape
from ..._runtime.import_hook import when_imported


def _grouped(a: Shape, b: Shape, *_: Any, **__: Any) -> int:
    return 2 * math.prod(a) * b[-1]


def _last_layer(input: Shape, weights: Shape, first: Shape, last: Shape, *_: Any) -> int:
    return 2 * math.prod(weights) * math.prod(last[1:])


def _forward(*arguments: Any, **_: Any) -> int:
    return 3 * _last_layer(*arguments)


def _gradients(grad: Shape, pre: Shape, wanted: Sequence[bool], *arguments: Any, **_: Any) -> int:
    return _last_layer(*arguments) * (1 + 2 * wanted[0] + 2 * wanted[2] + wanted[3])


def _of_half(
    input: Shape, weight: Shape, up: Shape, down: Shape, ends: Shape, slots: Shape, *_: Any
) -> list[int]:
    """One product with each of a half's three matrices."""
    return [2 * math.prod(slots) * math.prod(m[1:]) if m else 0 for m in (weight, up, down)]


def _adapted(*arguments: Any, **_: Any) -> int:
    return sum(_of_half(*arguments))


def _adapted_gradients(
    grad: Shape, low: Shape, wanted: Sequence[bool], *arguments: Any, **_: Any
) -> int:
    uses = wanted[0] + wanted[1], (wanted[0] or wanted[3]) + wanted[2], wanted[0] + wanted[3]
    return sum(map(operator.mul, _of_half(*arguments), uses))


def _register(flop_counter: ModuleType) -> None:
    register, ops = flop_counter.register_flop_formula, torch.ops.torchlass
    register(ops.grouped_mm)(_grouped)
    register(ops.expert_layer)(_forward)
    register(ops.expert_layer_gradients)(_gradients)
    register(ops.adapted_experts)(_adapted)
    register(ops.adapted_expert_gradients)(_adapted_gradients)


def register_formulas() -> None:
    when_imported("torch.utils.flop_counter", _register)
