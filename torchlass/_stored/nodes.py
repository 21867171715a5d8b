"""The operators that each kind of layer and MLP once had, as cases of today's one."""

from typing import Any

from torch import Tensor

from .._ops.block.branch import branch_for
from .._ops.block.nodes import autocast_dtype, define_operator
from .._weights.format import Layer
from .._weights.fp8 import FP8
from .._weights.packed import PackedWeight
from .._weights.packed_format import PACKED
from .._weights.scaled import SCALED, ScaledWeight


def _run(input: Tensor, layers: list[Layer], residual: Any, dtype: Any = None, **parts: Any) -> Any:
    branch = branch_for(dtype or autocast_dtype(input) or input.dtype, **parts)
    return branch.run_as_operator(input, residual, None, None, layers)


def _adapted(tensors: list[Any], scales: list[float]) -> list[Layer]:
    return [Layer._make((*tensors[5 * i : 5 * i + 5], scale)) for i, scale in enumerate(scales)]


def _paired(parameters: list[Any]) -> list[Layer]:
    return list(map(Layer, parameters[::2], parameters[1::2]))


def _mlp(input: Tensor, *arguments: Any) -> Tensor:
    up, gate, down, up_bias, gate_bias, down_bias, residual, activation, recompute = arguments[:9]
    layers = [Layer(gate, gate_bias)] * (gate is not None) + [
        Layer(up, up_bias),
        Layer(down, down_bias),
    ]
    output: Tensor = _run(input, layers, residual, activation=activation, recomputes=recompute)[0]
    return output


_ADAPTED = "Tensor input, Tensor?[] layers, float[] scales, Tensor? residual"
_PAIRED = "Tensor input, Tensor?[] parameters, Tensor? residual"
_FROZEN = "Tensor input, Tensor? bias, Tensor? residual, Tensor values, Tensor scales"
_ENDING = "bool forks, str config) -> Tensor[]"

define_operator(
    "mlp(Tensor input, Tensor up_weight, Tensor? gate_weight, Tensor down_weight, Tensor? up_bias, "
    "Tensor? gate_bias, Tensor? down_bias, Tensor? residual, str activation, bool recompute, "
    "str config='') -> Tensor",
    _mlp,
)
define_operator(
    f"linears({_ADAPTED}, {_ENDING}",
    lambda x, layers, scales, residual, forks, _: _run(
        x, _adapted(layers, scales), residual, x.dtype, forks=forks
    ),
)
define_operator(
    f"feed_forward({_ADAPTED}, str activation, {_ENDING}",
    lambda x, layers, scales, residual, activation, forks, _: _run(
        x, _adapted(layers, scales), residual, x.dtype, activation=activation, forks=forks
    ),
)
define_operator(
    f"fp8_linears({_PAIRED}, ScalarType dtype, {_ENDING}",
    lambda x, parameters, residual, dtype, forks, _: _run(
        x, _paired(parameters), residual, dtype, format=FP8, forks=forks
    ),
)
define_operator(
    f"fp8_mlp({_PAIRED}, str activation, ScalarType dtype, {_ENDING}",
    lambda x, parameters, residual, activation, dtype, forks, _: _run(
        x, _paired(parameters), residual, dtype, format=FP8, activation=activation, forks=forks
    ),
)
define_operator(
    f"packed_linear({_FROZEN}, Tensor? zero_points, int bits, int depth) -> Tensor",
    lambda x, bias, residual, *weight: _run(
        x, [Layer(PackedWeight(*weight), bias)], residual, format=PACKED
    )[0],
)
define_operator(
    f"scaled_linear({_FROZEN}, int scale_rows, Tensor? input_scale) -> Tensor",
    lambda x, bias, residual, values, scales, rows, input_scale: _run(
        x, [Layer(ScaledWeight(values, scales, input_scale, rows), bias)], residual, format=SCALED
    )[0],
)
