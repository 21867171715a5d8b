"""Flop formulas for grouped operators. They count every row, as if each were in a group."""

import math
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


def _register(flop_counter: ModuleType) -> None:
    register, ops = flop_counter.register_flop_formula, torch.ops.torchlass
    register(ops.grouped_mm)(_grouped)
    register(ops.experts)(_forward)
    register(ops.expert_gradients)(_gradients)


def register_formulas() -> None:
    when_imported("torch.utils.flop_counter", _register)
