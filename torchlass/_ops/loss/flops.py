"""Flop formulas for the loss's operators, whose GEMMs a counter cannot see."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch

from ..._runtime.flops import Shape


def _forward(input: Shape, weight: Shape, *_: Any, **__: Any) -> int:
    return 2 * input[0] * math.prod(weight)


def _with_gradients(wanted: Sequence[bool], *head: Any, **_: Any) -> int:
    return _forward(*head) * (1 + sum(wanted[:2]))


def _recomputed(grad: Shape, *arguments: Any, **_: Any) -> int:
    return _with_gradients(*arguments)


def _product(out: Shape, a: Shape, *_: Any, **__: Any) -> int:
    return 2 * math.prod(out) * a[1]


def register_formulas(flop_counter: ModuleType) -> None:
    register, ops = flop_counter.register_flop_formula, torch.ops.torchlass
    register([ops.head_losses, ops.head_losses_and_exponentials])(_forward)
    register(ops.head_loss_and_gradients)(_with_gradients)
    register(ops.head_gradients)(_recomputed)
    register(ops.leading_product)(_product)
