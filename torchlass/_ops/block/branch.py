"""Layers and MLPs, in every format of weight: the one way to their GEMMs.

    residual + last(activation(first(norm(input))))

`first` is one to three layers, and everything else may be left out. Without an activation there is
no last layer, and each of the first has an output.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from ..._runtime.flags import config_prefix
from ..._runtime.internals import any_requires_grad
from ..._runtime.native import binding
from ..._weights import codebook, fp8, packed_format, scaled  # noqa: F401
from ..._weights.dense import DENSE
from ..._weights.dense_backward import may_join
from ..._weights.few_rows import MAX_ROWS
from ..._weights.format import FORMATS, Keep, Layer, Rotating, WeightFormat, as_layer
from .branch_node import THE_INPUT, Parts, apply_node
from .nodes import define_operator, outside_transforms

_NO_ROTATION = Rotating()
_plain = outside_transforms(binding and binding.branch)


@dataclass(frozen=True, kw_only=True)
class Branch(Parts):
    """It checks nothing: the caller must know that kernels take its tensors, and shapes match."""

    def run(
        self,
        input: Tensor,
        residual: Any,
        weight: Any,
        bias: Any,
        rows: Sequence[Any],
        *,
        in_operator: bool = False,
    ) -> Sequence[Tensor]:
        """`weight` and `bias` are the norm's, and each row has the fields of a `Layer`."""
        is_traced = is_dynamo_compiling() or (type(input) is not Tensor and is_compiling())
        if is_traced and not in_operator:
            return _call_operator(self, input, residual, weight, bias, rows)
        has_gradients, own = torch.is_grad_enabled(), self.norm
        is_plain = self.format is DENSE and not (self.recomputes or self.is_output_unread)
        if is_plain and own and not (own[2] or (has_gradients and input.requires_grad)):
            # A few rows go on to `few_rows`. `is True` avoids a guard on a symbolic size.
            is_plain = (input.numel() > MAX_ROWS * input.shape[-1]) is True
        if is_plain:
            # In C++, which takes the host less time.
            first = rows[:-1] if self.activation else rows
            joins = has_gradients and len(first) > 1 and self.is_half and may_join(first)
            parts = own, self.activation, self.dtype, self.config, self.forks
            outputs: Sequence[Tensor] = _plain(input, residual, weight, bias, rows, parts, joins)
            if outputs:
                return outputs

        layers = list(map(as_layer, rows))
        if has_gradients:
            tensors = sum(rows, (input, residual, weight, bias))
            if any_requires_grad(*tensors):
                addend = THE_INPUT if residual is input else residual
                outputs = apply_node(self, layers, input, addend, *tensors[2:])
                return (*outputs, input) if self.forks and not input.requires_grad else outputs

        format, is_mlp = self.format, bool(self.activation)
        layers, _ = format.load(layers, self)  # type: ignore[assignment]
        first, norm = layers[:-1] if is_mlp else layers, self.norm and (weight, bias, *self.norm)
        found = None
        if norm and bias is None and (len(first) == 2 if is_mlp else residual is None):
            found = self.few_rows(input, weight, first)
        if found is None:
            operand, _, _ = format.read(input, norm, self, False)
            if is_mlp:
                found = format.activate(operand, first, layers[-1], self, Keep.NOTHING)[:1]
            else:
                found, _ = format.project(operand, first, residual, self)
        if is_mlp:
            found, _ = format.project(found[0], layers[-1:], residual, self)
        return (*found, input) if self.forks else found

    def run_as_operator(self, input: Tensor, *arguments: Any) -> list[Tensor]:
        """`run`, with a view in the input's place, since an operator may not return an argument."""
        outputs = self.run(input, *arguments, in_operator=True)
        return [input.view_as(input) if output is input else output for output in outputs]

    def few_rows(
        self, input: Tensor, weight: Any, layers: Sequence[Layer], rotating: Rotating = _NO_ROTATION
    ) -> Sequence[Tensor] | None:
        """The norm and the first layers in decoding's one launch, if that can take them.

        float16 is left out, since its rows could overflow before they are divided.
        """
        norm, dtype = self.norm, torch.bfloat16
        if (
            norm is None
            or norm[2]
            or not (self.dtype is input.dtype is dtype)
            or (weight is not None and weight.dtype is not dtype)
        ):
            return None
        return self.format.few_rows(input, (weight, None, *norm), layers, self.activation, rotating)


def branch_for(dtype: torch.dtype, format: WeightFormat = DENSE, **parts: Any) -> Branch:
    """A `Branch` whose config follows the current flags."""
    return Branch(dtype=dtype, format=format, config=config_prefix(), **parts)


def _call_operator(
    branch: Branch, input: Tensor, residual: Any, weight: Any, bias: Any, rows: Sequence[Any]
) -> Sequence[Tensor]:
    tensors: list[Any] = []
    sizes: list[int] = []
    for row in rows:
        of_weight, own_sizes = branch.format.flatten(row[0])
        tensors += [*of_weight, *row[1:-1]]
        sizes += own_sizes
    layers = tensors, sizes, [row[-1] for row in rows], branch.format.name
    norm = weight, bias, *(branch.norm or (None, 0.0, False))
    options = branch.activation, branch.forks, branch.recomputes, branch.dtype, branch.config
    outputs: list[Tensor] = _OPERATOR(input, residual, *layers, *norm, *options)
    return outputs


def _from_operator(
    input: Tensor,
    residual: Tensor | None,
    tensors: list[Any],
    sizes: list[int],
    scales: list[float],
    name: str,
    *others: Any,
) -> list[Tensor]:
    weight, bias, eps, offset, centers, activation, forks, recomputes, dtype, config = others
    format, rows = FORMATS[name], []
    each, sizes_each = len(tensors) // len(scales), len(sizes) // len(scales)
    for i, scale in enumerate(scales):
        *of_weight, layer_bias, down, up, dropped = tensors[i * each : (i + 1) * each]
        own = format.unflatten(of_weight, sizes[i * sizes_each : (i + 1) * sizes_each])
        rows.append((own, layer_bias, down, up, dropped, scale))
    norm = None if eps is None else (eps, offset, centers)
    parts = {"activation": activation, "forks": forks, "recomputes": recomputes}
    branch = Branch(dtype=dtype, format=format, config=config, norm=norm, **parts)
    return branch.run_as_operator(input, residual, weight, bias, rows)


_OPERATOR = define_operator(
    "branch(Tensor input, Tensor? residual, Tensor?[] layers, int[] sizes, float[] scales, "
    "str format, Tensor? weight, Tensor? bias, float? eps, float weight_offset, bool centers, "
    "str activation, bool forks, bool recomputes, ScalarType dtype, str config) -> Tensor[]",
    _from_operator,
)
