"""Attention's last layer and the MLP after it as one node, with their RMSNorm in the epilogues."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..._runtime.flags import config_prefix
from ..._runtime.native import binding
from .decoding import may_choose
from .feed_forward import composed_feed_forward
from .layers import Layer, copies_or_originals, node_dtype, sum_of_products, weight_gradient
from .nodes import (
    applier,
    define_operator,
    differentiate,
    gradient_dtypes,
    is_recorded,
    needs_composition,
)
from .norm import Norm

# These GEMMs have one tiling. It must fill several waves with whole tiles, and in a wider model it
# loses as much to the best tiling as the pass costs.
FEWEST_ELEMENTS, TILE_WIDTH, MAX_WIDTH = 2**23, 128, 1024
DTYPE = torch.bfloat16


def folding_pays(stream: Tensor) -> bool:
    width, is_large = stream.shape[-1], may_choose(stream.numel() >= FEWEST_ELEMENTS)
    return is_large and width <= MAX_WIDTH and width % TILE_WIDTH == 0


def is_bare(layer: Layer) -> bool:
    return isinstance(layer.weight, Tensor) and layer.bias is None and layer.down is None


def can_fold_norm(input: Tensor, residual: Tensor, norm: Norm, layers: Sequence[Layer]) -> bool:
    """The norm has a kernel, and the layers are attention's last, gate, up and down."""
    return (
        not norm.centers
        and norm.bias is None
        and norm.weight_offset == 0
        and norm.weight is not None
        and norm.weight.dtype is residual.dtype
        and all([is_bare(layer) for layer in layers])
        and layers[-1].weight.shape[0] == residual.shape[-1]
        and node_dtype(input, layers) is DTYPE
    )


def _family(name: str, stream: Tensor) -> str:
    return name + "_float" * (stream.dtype is torch.float32)


def _run(tensors: Sequence[Tensor], settings: Any, keeps_pre: bool) -> list[Any]:
    """The stream and the output, and then what else backward needs."""
    (input, residual, scale, *weights), (eps, activation, config) = tensors, settings
    copies, width = binding.weight_copies(weights, DTYPE), residual.shape[-1]
    out, gate, up, down = copies_or_originals(weights, copies)
    family, scalars = _family("weighting", residual), [1 / width, eps / width]
    stream, weighted, squares = binding.gemm_fused(
        family, [input, out], [scale], [], [residual], "", scalars, 3, False, config
    )
    operands, count = [weighted, gate, up], 3 if keeps_pre else 1
    hidden, *pre = binding.gemm_fused(
        "normed_gated", operands, [], [squares], [], activation, [], count, True, config
    )
    output = sum_of_products([hidden, down], None, stream, config)
    return [stream, output, weighted, squares, *pre, *copies]


class _FoldedNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Any, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        stream, output, weighted, *kept = _run(tensors, settings, True)
        ctx.settings, ctx.dtypes = settings, gradient_dtypes(tensors[3:])
        # A saved output would be in a cycle with the node, if a checkpoint stopped early here.
        ctx.save_for_backward(
            *tensors, stream.detach(), weighted if any(ctx.dtypes[1:3]) else None, *kept
        )
        ctx.set_materialize_grads(False)
        return stream, output

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        (eps, activation, config), saved, (of_stream, grad) = ctx.settings, ctx.saved_tensors, grads
        if grad is None or needs_composition(grads):

            def composition(input: Tensor, residual: Tensor, scale: Tensor, *weights: Any) -> Any:
                out, *mlp = [Layer(weight.to(DTYPE)) for weight in weights]
                stream = out.composed(input, residual)
                normed = Norm(scale, None, eps, 0.0, False, DTYPE).in_torch(stream)
                return stream, stream + composed_feed_forward(normed, mlp, activation)

            return None, *differentiate(composition, saved[:7], ctx.needs_input_grad[1:], grads)

        (input, _, scale, *weights), (stream, weighted, squares, *pre) = saved[:7], saved[7:12]
        out, gate, up, down = copies_or_originals(weights, saved[12:])
        rounded, family = grad.to(DTYPE), "normed_gated_gradient"
        of_gate, of_up, hidden, tilt = binding.gemm_fused(
            family, [rounded, down.t()], [], [squares], pre, activation, [], 4, True, config
        )
        of_down = weight_gradient(rounded, hidden, ctx.dtypes[3], down)
        del hidden, rounded

        family, operands = _family("weighting_gradient", stream), [of_gate, gate.t(), up.t(), of_up]
        sources = [stream, grad if of_stream is None else grad + of_stream]
        scalars, count = [1 / stream.shape[-1]], 2 if stream.dtype is DTYPE else 3
        *of_streams, of_scale = binding.gemm_fused(
            family, operands, [scale], [tilt], sources, "", scalars, count, False, config
        )
        of_gate = weight_gradient(of_gate, weighted, ctx.dtypes[1], gate)
        of_up = weight_gradient(of_up, weighted, ctx.dtypes[2], up)
        rounded, wants_input = of_streams[-1], ctx.needs_input_grad[1]
        of_input = sum_of_products([rounded, out.t()], None, None, config) if wants_input else None
        of_out = weight_gradient(rounded, input, ctx.dtypes[0], out)
        return None, of_input, of_streams[0], of_scale, of_out, of_gate, of_up, of_down


def _folded(tensors: Sequence[Tensor], *settings: Any) -> Any:
    if is_recorded(tensors):
        return _apply(settings, *tensors)
    return _run(tensors, settings, False)[:2]


_apply = applier(_FoldedNode)
_OPERATOR = define_operator(
    "folded(Tensor[] tensors, float eps, str activation, str config) -> Tensor[]", _folded
)


def folded(
    input: Tensor, residual: Tensor, norm: Norm, layers: Sequence[Layer], activation: str
) -> Any:
    """`stream = residual + first(input)`, and `stream + mlp(norm(stream))`."""
    weights: list[Any] = [norm.weight, *[layer.weight for layer in layers]]
    run = _OPERATOR if is_compiling() else _folded
    rounded = input if input.dtype is DTYPE else input.to(DTYPE)
    return run([rounded, residual, *weights], norm.eps, activation, config_prefix())
