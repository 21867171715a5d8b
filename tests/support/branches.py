"""Short ways to the node of layers and MLPs, and to the primitives beneath it."""

from typing import Any, NamedTuple

import torch

from torchlass._ops.block.branch import branch_for
from torchlass._weights.dense import DENSE
from torchlass._weights.format import Layer
from torchlass._weights.packed_format import PACKED, packed_gemm


def run_branch(x, layers, residual=None, weight=None, bias=None, **parts):
    format = DENSE if isinstance(layers[0].weight, torch.Tensor) else PACKED
    branch = branch_for(x.dtype, **{"format": format} | parts)
    return branch.run(x, residual, weight, bias, layers)


def packed_product(x, weight):
    """By whichever kernel its rows call for."""
    return run_branch(x, [Layer(weight)])[0]


def multiply(family, x, layers):
    return packed_gemm(family, x, layers, "")


class Ending(NamedTuple):
    """The last arguments of decoding's primitives."""

    activation: str = ""
    residual: Any = None
    cos: Any = None
    sin: Any = None
    interleaved: bool = False
    head_width: int = 0


def rotating(rotation):
    return Ending("", None, rotation.cos, rotation.sin, rotation.interleaved, rotation.cos.size(-1))


def few_rows(x, norm, layers, ending):
    weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
    rest = biases, *((norm.weight, norm.eps, norm.weight_offset) if norm else (None, None, 0.0))
    if isinstance(weights[0], torch.Tensor):
        return torch.ops.torchlass.few_rows(x, weights, *rest, *ending)
    values, scales, zero_points, bits, _ = zip(*weights, strict=True)
    operands = values, [scale.to(x.dtype) for scale in scales], zero_points, bits[0]
    return torch.ops.torchlass.packed_few_rows(x, *operands, *rest, *ending)
