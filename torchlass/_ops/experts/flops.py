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


def _products(input: Shape, weights: Shape, *tensors: Any) -> list[int]:
    """One product with each of the two weights, and then with each adapter's up and down."""
    matrices = *tensors[:2], *tensors[4:8]
    return [2 * math.prod(weights) * math.prod(each[1:]) if each else 0 for each in matrices]


def _forward(*arguments: Any, **_: Any) -> int:
    return sum(_products(*arguments))


def _gradients(
    grad: Shape, pre: Shape, lows: Shape, wanted: Sequence[bool], *arguments: Any, **_: Any
) -> int:
    # Each matrix may carry a gradient back, and may get its own.
    carries = wanted[0], True, wanted[0] or wanted[7], wanted[0], True, True
    uses = map(operator.add, carries, (*wanted[2:4], *wanted[6:]))
    return sum(map(operator.mul, _products(*arguments), uses))


def _register(flop_counter: ModuleType) -> None:
    register, ops = flop_counter.register_flop_formula, torch.ops.torchlass
    register(ops.grouped_mm)(_grouped)
    register(ops.expert_layer)(_forward)
    register(ops.expert_layer_gradients)(_gradients)


def register_formulas() -> None:
    when_imported("torch.utils.flop_counter", _register)
