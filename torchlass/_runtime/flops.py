"""Flop formulas for the primitive operators, counted as torch counts `aten.mm`."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch

from .._spec.families import FAMILIES
from .._spec.retired import MERGED_FAMILIES, RETIRED_FAMILIES
from .import_hook import when_imported
from .native import binding

Shape = Sequence[int]


def _gemm(a: Shape, *_: Any, out_shape: Shape, **__: Any) -> int:
    return 2 * math.prod(out_shape) * a[-1]


def _gemm_into(out: Shape, a: Shape, *_: Any, **__: Any) -> int:
    return _gemm(a, out_shape=out)


def _gemm_with_sums(left: Shape, right: Shape, *_: Any, **__: Any) -> int:
    return 2 * math.prod(left) * right[1]


def _gemm_fused(family: str, operands: Sequence[Shape], *_: Any, **__: Any) -> int:
    if family in RETIRED_FAMILIES:
        return _linears(operands[0], operands[1:])
    spec, (a, *others) = FAMILIES[MERGED_FAMILIES.get(family, family)], operands
    if spec.segments_m > 1:
        return _linears(others[0], [a, *others[1:]])
    # Further segments along K come as their weights and then their a.
    each = 1 + spec.stacked
    if spec.segments_n > 1:
        each = len(operands) // (1 + (len(operands) > 1 + spec.segments_n))
    weights = [
        other for index, other in enumerate(others) if index < each - 1 or (index + 2) % each
    ]
    return 2 * math.prod(a[:-1]) * sum(map(math.prod, weights))


def _linears(input: Shape, weights: Sequence[Shape], *_: Any, **__: Any) -> int:
    return 2 * math.prod(input) * sum(shape[-2] for shape in weights)


def _scaled_gemm(_: str, a: Shape, *__: Any, out_shape: Sequence[Shape], **___: Any) -> int:
    return sum(_gemm(a, out_shape=shape) for shape in out_shape)


def _packed_gemm(_: str, input: Shape, values: Sequence[Shape], *__: Any, **___: Any) -> int:
    return _linears(input, values)


def _register(flop_counter: ModuleType) -> None:
    flop_counter.register_flop_formula(torch.ops.torchlass.gemm)(_gemm)
    flop_counter.register_flop_formula(torch.ops.torchlass.gemm_into)(_gemm_into)
    flop_counter.register_flop_formula(torch.ops.torchlass.gemm_with_sums)(_gemm_with_sums)
    flop_counter.register_flop_formula(torch.ops.torchlass.gemm_fused)(_gemm_fused)
    flop_counter.register_flop_formula(torch.ops.torchlass.scaled_gemm)(_scaled_gemm)
    flop_counter.register_flop_formula(torch.ops.torchlass.packed_gemm)(_packed_gemm)


# The counter imports Triton, which takes longer than all of torchlass.
if binding is not None:
    when_imported("torch.utils.flop_counter", _register)
