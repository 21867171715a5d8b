"""FP8 layers after a norm, which the pass that rounds their input applies."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime.flags import config_prefix
from ..block.nodes import applier, is_recorded
from ..block.norm import Norm, NormNode
from .blocks import STRIPS, Copies, copies_of
from .training import Parameters, run_linears, run_mlp, transposed_for


def _stand_in(input: Tensor, dtype: torch.dtype) -> Tensor:
    """It takes the gradient of the norm's result, and has no values."""
    return input.new_empty_strided(input.shape, [0] * input.dim(), dtype=dtype)


class _StandInNode(NormNode):
    @staticmethod
    def forward(ctx: Any, input: Tensor, residual: Any, *arguments: Any) -> tuple[Tensor, ...]:
        *fields, statistics = arguments
        norm = Norm(*fields)
        NormNode.save(ctx, input, norm, statistics)
        result = _stand_in(input, norm.dtype)
        return (result, input) if input.requires_grad else (result,)


_apply = applier(_StandInNode)


def _rounded(input: Tensor, norm: Norm, first: Parameters) -> tuple[Tensor, Copies, Tensor]:
    """The result's stand-in and its copies, and an alias of the input as from `Norm.fork`."""
    transposed = transposed_for(first)
    with torch.no_grad():
        *results, statistics = torch.ops.torchlass.normed_to_fp8.default(input, *norm, transposed)
    copies = copies_of(results, STRIPS, transposed)
    if not is_recorded((input, norm.weight, norm.bias)):
        return _stand_in(input, norm.dtype), copies, input
    stand_in, *alias = _apply(input, None, *norm, statistics)
    return stand_in, copies, alias[0] if alias else input


def normed_fp8_linears(input: Tensor, norm: Norm, parameters: Parameters) -> list[Tensor]:
    """The layers' outputs, in the norm's dtype, and then an alias of the input."""
    stand_in, copies, alias = _rounded(input, norm, parameters)
    outputs = run_linears(stand_in, copies, parameters, None, norm.dtype, False, config_prefix())
    return [*outputs, alias]


def normed_fp8_mlp(
    input: Tensor, norm: Norm, parameters: Parameters, activation: str, adds_input: bool
) -> list[Tensor]:
    """The MLP's output, and then an alias of the input."""
    stand_in, copies, alias = _rounded(input, norm, parameters[:-2])
    settings = activation, norm.dtype, False, config_prefix()
    return [*run_mlp(stand_in, copies, parameters, alias if adds_input else None, *settings), alias]
