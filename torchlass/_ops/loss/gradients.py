"""The two forms of the logits' gradient, and the layer's gradients that follow from each."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.native import binding
from .stored import with_dense_rows


@torch.library.custom_op("torchlass::scaled_rows", mutates_args=())
def scaled_rows(
    matrix: Tensor,
    factors: Tensor,
    dtype: torch.dtype,
    table: Tensor | None = None,
    index: Tensor | None = None,
    table_factors: Tensor | None = None,
) -> Tensor:
    """`matrix * factors + table[index] * table_factors`. One factor may serve all rows.

    A row of `matrix` whose factor is zero may hold anything.
    """
    result = matrix.new_empty(matrix.shape, dtype=dtype)
    if result.numel():
        table = None if table is None else with_dense_rows(table)
        binding.add_rows_into(
            result, with_dense_rows(matrix), None, factors, table, index, table_factors
        )
    return result


@scaled_rows.register_fake
def _(matrix: Tensor, factors: Tensor, dtype: torch.dtype, *_: Tensor | None) -> Tensor:
    return matrix.new_empty(matrix.shape, dtype=dtype)


@torch.library.custom_op("torchlass::add_to_rows", mutates_args=["total"])
def _add_to_rows(total: Tensor, index: Tensor, rows: Tensor, factors: Tensor) -> None:
    """`total[index] += rows * factors`. Rows whose factor is not zero must not share an index."""
    if rows.numel():
        binding.add_rows_into(total, total, index, None, with_dense_rows(rows), None, factors)


@torch.library.custom_op("torchlass::leading_product", mutates_args=["out"])
def _leading_product(
    out: Tensor, a: Tensor, b: Tensor, count: Tensor, along_k: bool, adds: bool
) -> None:
    binding.leading_gemm(out, a, b, count, along_k, adds)


def _gemm(a: Tensor, b: Tensor, float_output: bool = True) -> Tensor:
    product: Tensor = torch.ops.torchlass.gemm.default(a, b, float_output=float_output)
    return product


def _add_product(a: Tensor, b: Tensor, total: Tensor, is_first: bool) -> None:
    torch.ops.torchlass.gemm_into(total, a, b, source=None if is_first else total)


class Plain(NamedTuple):
    """The gradient is `stored`, times `unit` if there is one.

    Only `of_input` applies `unit`. The caller does so for the weight's and the bias's gradients.
    """

    stored: Tensor
    unit: Tensor | None

    def of_input(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        if self.unit is None:
            return _gemm(self.stored, weight.t(), dtype == torch.float32)
        result: Tensor = scaled_rows(_gemm(self.stored, weight.t()), self.unit, dtype)
        return result

    def add_for_weight(self, input: Tensor, total: Tensor, is_first: bool) -> None:
        _add_product(self.stored.t(), input.t(), total, is_first)

    def of_bias(self) -> Tensor:
        return _gemm(self.stored.new_ones(1, self.stored.size(0)), self.stored.t())[0]


class Factored(NamedTuple):
    """The gradient is `stored`, plus `lone` in the targets' columns, times a factor for each row.

    The factors go into a rounded copy of the input. That rounding would show in a class that is the
    target of one token alone, since its gradient is little but that token. Such an entry is in
    `lone` instead. The rest of `lone` is zero, so no class gets two and the sum is deterministic.
    """

    stored: Tensor
    lone: Tensor
    factors: Tensor
    target: Tensor
    # If this count is given, later rows of `stored` hold anything, and their factors are zero.
    leading: Tensor | None

    def _times(self, weight: Tensor) -> Tensor:
        if self.leading is None:
            return _gemm(self.stored, weight.t())
        sums = weight.new_empty(len(self.stored), weight.size(1), dtype=torch.float32)
        _leading_product(sums, self.stored, weight.t(), self.leading, False, False)
        return sums

    def _sum_over_tokens(self, rows: Tensor, total: Tensor, is_first: bool) -> Tensor:
        if self.leading is None:
            _add_product(self.stored.t(), rows.t(), total, is_first)
        else:
            _leading_product(total, self.stored.t(), rows.t(), self.leading, True, not is_first)
        return total

    def of_input(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        sums, lone = self._times(weight), self.lone * self.factors
        result: Tensor = scaled_rows(sums, self.factors, dtype, weight, self.target, lone)
        return result

    def of_weight(self, input: Tensor) -> Tensor:
        total = input.new_empty(self.stored.size(1), input.size(1))
        self.add_for_weight(input, total, is_first=True)
        return total

    def add_for_weight(self, input: Tensor, total: Tensor, is_first: bool) -> None:
        self._sum_over_tokens(scaled_rows(input, self.factors, input.dtype), total, is_first)
        _add_to_rows(total, self.target, input, self.lone * self.factors)

    def of_bias(self) -> Tensor:
        """Each float32 factor is split into two 16-bit pieces, which cost no more than one."""
        high = self.factors.to(self.stored.dtype)
        pieces = torch.stack((high, (self.factors - high).to(high.dtype)), 1)
        sums = self._sum_over_tokens(pieces, self.factors.new_empty(self.stored.size(1), 2), True)
        return sums.sum(1).index_add_(0, self.target, self.lone * self.factors)
