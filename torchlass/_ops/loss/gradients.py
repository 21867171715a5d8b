"""The two forms of the logits' gradient, and the layer's gradients that follow from each."""

from typing import NamedTuple

import torch
from torch import Tensor


@torch.library.custom_op("torchlass::rounded_product", mutates_args=())
def rounded_product(tensor: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """With one rounding, and no float32 copy on the way."""
    return torch.mul(tensor, factor, out=tensor.new_empty(tensor.shape, dtype=dtype))


@rounded_product.register_fake
def _(tensor: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.new_empty(tensor.shape, dtype=dtype)


def _gemm(a: Tensor, b: Tensor, float_output: bool = True) -> Tensor:
    product: Tensor = torch.ops.torchlass.gemm.default(a, b, float_output=float_output)
    return product


def _add_product(a: Tensor, b: Tensor, total: Tensor, is_first: bool) -> None:
    torch.ops.torchlass.gemm_into(total, a, b, source=None if is_first else total)


class Plain(NamedTuple):
    """`stored` is the gradient, measured in `unit` if there is one. So are the last two results."""

    stored: Tensor
    unit: Tensor | None

    def of_input(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        if self.unit is None:
            return _gemm(self.stored, weight.t(), dtype == torch.float32)
        result: Tensor = rounded_product(_gemm(self.stored, weight.t()), self.unit, dtype)
        return result

    def add_for_weight(self, input: Tensor, total: Tensor, is_first: bool) -> None:
        _add_product(self.stored.t(), input.t(), total, is_first)

    def of_bias(self) -> Tensor:
        return _gemm(self.stored.new_ones(1, self.stored.size(0)), self.stored.t())[0]


class Factored(NamedTuple):
    """The gradient is `stored`, plus `lone` in the targets' columns, times a factor for each row.

    The factors go into a rounded copy of the input. That rounding would show in a class that is the
    target of one token alone, since its gradient is little but that token. Such an entry is in
    `lone` instead, and the rest of `lone` is zero, so adding it to a row has no order.
    """

    stored: Tensor
    lone: Tensor
    factors: Tensor
    target: Tensor

    def of_input(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        sums = _gemm(self.stored, weight.t()).addcmul_(weight[self.target], self.lone[:, None])
        result: Tensor = rounded_product(sums, self.factors[:, None], dtype)
        return result

    def _scaled(self, input: Tensor) -> Tensor:
        result: Tensor = rounded_product(input, self.factors[:, None], input.dtype)
        return result

    def _add_lone(self, input: Tensor, total: Tensor) -> Tensor:
        rows = rounded_product(input, (self.lone * self.factors)[:, None], total.dtype)
        return total.index_add_(0, self.target, rows)

    def of_weight(self, input: Tensor) -> Tensor:
        product = _gemm(self.stored.t(), self._scaled(input).t(), float_output=False)
        return self._add_lone(input, product)

    def add_for_weight(self, input: Tensor, total: Tensor, is_first: bool) -> None:
        _add_product(self.stored.t(), self._scaled(input).t(), total, is_first)
        self._add_lone(input, total)

    def of_bias(self) -> Tensor:
        """The factors go in as two pieces, which costs no more than one."""
        high = self.factors.to(self.stored.dtype)
        pieces = torch.stack((high, (self.factors - high).to(high.dtype)))
        sums = _gemm(pieces, self.stored.t()).sum(0)
        return sums.index_add_(0, self.target, self.lone * self.factors)
