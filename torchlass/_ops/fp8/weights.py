"""FP8's two encoded weights: one that is rounded on every call, and a checkpoint's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..block import frozen
from ..block.layers import Layer
from ..block.nodes import autocast_dtype
from ..block.norm import Norm
from .blocks import (
    SQUARES,
    STRIPS,
    Blocks,
    blocks_in,
    has_fp8_kernels,
    hidden_to_fp8,
    products,
    sum_dtype,
    to_fp8,
)
from .normed import normed_fp8_linears, normed_fp8_mlp
from .training import fp8_linears, fp8_mlp, suits_fp8

_LARGEST = torch.finfo(torch.float8_e4m3fn).max


def _parameters_of(layers: Sequence[Any]) -> list[Tensor | None]:
    return [tensor for layer in layers for tensor in (layer.weight.tensor, layer.bias)]


class RoundedWeight(NamedTuple):
    tensor: Tensor

    @property
    def requires_grad(self) -> bool:
        return self.tensor.requires_grad

    def size(self, dim: int) -> int:
        return self.tensor.size(dim)

    def split(self, widths: Sequence[int]) -> list["RoundedWeight"]:
        return [RoundedWeight(part) for part in self.tensor.split(widths)]

    def decoded(self, dtype: torch.dtype) -> Tensor:
        return self.tensor.to(dtype)

    def project(self, input: Tensor, layers: Sequence[Layer], residual: Any, forks: bool) -> Any:
        parameters = _parameters_of(layers)
        suits = suits_fp8(input, parameters)
        return fp8_linears(input, parameters, residual, forks) if suits else None

    def feed_forward(self, input: Tensor, layers: Sequence[Layer], *settings: Any) -> Any:
        parameters = _parameters_of(layers)
        suits = suits_fp8(input, parameters[:-2], parameters[-2:])
        return fp8_mlp(input, parameters, *settings) if suits else None

    def project_normed(self, input: Tensor, norm: Norm, layers: Sequence[Layer]) -> Any:
        parameters = _parameters_of(layers)
        return normed_fp8_linears(input, norm, parameters) if suits_fp8(input, parameters) else None

    def feed_forward_normed(
        self, input: Tensor, norm: Norm, layers: Sequence[Layer], *settings: Any
    ) -> Any:
        parameters = _parameters_of(layers)
        suits = suits_fp8(input, parameters[:-2], parameters[-2:])
        return normed_fp8_mlp(input, norm, parameters, *settings) if suits else None


class ScaledWeight(NamedTuple):
    """The fields of `Blocks`, and the scale of the input if the checkpoint fixes that."""

    values: Tensor
    scales: Tensor
    scale_rows: int
    input_scale: Tensor | None

    @property
    def requires_grad(self) -> bool:
        return False

    @property
    def blocks(self) -> Blocks:
        return Blocks(self.values, self.scales, self.scale_rows)

    def size(self, dim: int) -> int:
        return self.values.size(dim)

    def split(self, widths: Sequence[int]) -> list["ScaledWeight"]:
        whole, parts, first = self.blocks, [], 0
        if any(width % self.scale_rows for width in widths[:-1]):
            whole = Blocks(self.values, self.scales.repeat_interleave(self.scale_rows, 0), STRIPS)
        for width in widths:
            parts.append(ScaledWeight(*whole.rows(first, width), self.input_scale))
            first += width
        return parts

    def decoded(self, dtype: torch.dtype) -> Tensor:
        return self.blocks.decoded(dtype)

    def _rounded(self, input: Tensor) -> Blocks:
        if self.input_scale is None:
            return to_fp8([input], STRIPS).plain
        values = (input / self.input_scale.reshape(1)).clamp(-_LARGEST, _LARGEST)
        scales = self.input_scale.expand(input.numel() // self.size(1), blocks_in(self.size(1)))
        return Blocks(values.to(torch.float8_e4m3fn), scales, STRIPS)

    def run(self, input: Tensor, layers: Sequence[Any], residual: Any) -> list[Tensor]:
        """Outside autograd."""
        dtype = autocast_dtype(input) or input.dtype
        if not has_fp8_kernels(input):
            return [frozen.decoded_linear(input, layer, residual) for layer in layers]
        if len(layers) > 1 and not _share_a_launch(layers):
            return [layer.weight.run(input, [layer], None)[0] for layer in layers]
        return _products(self._rounded(input), layers, sum_dtype(dtype, residual), residual)

    def run_mlp(self, input: Tensor, layers: Sequence[Any], activation: str, residual: Any) -> Any:
        """Outside autograd. None if the layers have to run one by one."""
        if not _share_a_launch(layers[-1:]) or not has_fp8_kernels(input):
            return None
        pre = self.run(input, layers[:-1], None)
        dtype = sum_dtype(pre[0].dtype, residual)
        return _products(hidden_to_fp8(pre, activation)[0], layers[-1:], dtype, residual)

    def project(self, input: Tensor, layers: Sequence[Layer], residual: Any, forks: bool) -> Any:
        return frozen.project(input, layers, residual, _OPERATOR)

    def feed_forward(self, input: Tensor, layers: Sequence[Layer], *settings: Any) -> Any:
        return frozen.feed_forward(input, layers, *settings[:2])


_OPERATOR = frozen.node_operator(
    "scaled_linear",
    ScaledWeight,
    "Tensor values, Tensor scales, int scale_rows, Tensor? input_scale",
)


def _share_a_launch(layers: Sequence[Any]) -> bool:
    return all(
        layer.weight.input_scale is None and layer.weight.scale_rows == SQUARES for layer in layers
    )


def _products(
    input: Blocks, layers: Sequence[Any], dtype: torch.dtype, residual: Any
) -> list[Tensor]:
    # The rounded input has whole blocks, and a stored weight may not.
    if input.values.size(-1) != (depth := layers[0].weight.size(1)):
        input = input._replace(values=input.values[..., :depth])
    weights = [layer.weight.blocks for layer in layers]
    return products(input, weights, dtype, [layer.bias for layer in layers], residual)
