"""A norm, Q, K and V as one node, with RoPE and the heads' norms in the GEMM's epilogue."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..._runtime.flags import config_prefix
from ..._runtime.native import binding
from .decoding import may_choose
from .layers import Layer, in_dtype, node_dtype, tensors_of
from .nodes import (
    applier,
    define_operator,
    differentiate,
    gradient_dtypes,
    is_recorded,
    needs_composition,
    with_alias,
)
from .norm import Norm, fits
from .normed import composed_layers, layers_of_tensors, through_layers
from .rope import Rotation, weights_dtype

# The GEMM has one large tile, which must fill most of a wave.
FEWEST_OUTPUTS = 2**21
# The widths of a head that a tile holds whole, and those for float32 angles and no norm.
WIDTHS, WIDTHS_FOR_FLOATS = (64, 128, 256), (64, 128)


def rotating_pays(input: Tensor, layers: Sequence[Layer]) -> bool:
    cols = sum([layer.weight.size(0) for layer in layers])
    return may_choose(input.numel() * cols >= FEWEST_OUTPUTS * input.shape[-1])


def can_rotate_outputs(
    input: Tensor, norm: Norm, layers: Sequence[Layer], rotation: Rotation, head_width: int
) -> bool:
    """The norm has a kernel, the layers have no adapter, and the input has three dimensions."""
    cos, sin, *weights = rotation[:4]
    device, dtype = input.get_device(), cos.dtype
    shape = 1 if cos.shape[0] == 1 else input.shape[0], input.shape[1], head_width
    has_floats = dtype is torch.float32 and weights[0] is None
    widths = WIDTHS if dtype is norm.dtype else WIDTHS_FOR_FLOATS * has_floats
    multiples = head_width, head_width, 8
    return (
        head_width in widths
        and not rotation.interleaved
        and all([isinstance(layer.weight, Tensor) for layer in layers])
        and node_dtype(input, layers) is norm.dtype is rotation.dtype
        and not any([x.weight.shape[0] % m for x, m in zip(layers, multiples, strict=True)])
        and fits(cos, shape, device)
        and fits(sin, shape, device)
        and sin.dtype is dtype
        and all([w is None or (w.dtype is dtype and fits(w, shape[2:], device)) for w in weights])
        and not is_recorded((cos, sin))
    )


def _run(
    input: Tensor, norm: Norm, given: Sequence[Layer], rotation: Any, config: str, keeps: bool
) -> tuple[list[Tensor], Tensor, Sequence[Any]]:
    """The primitive's results, the norm's statistics, and the weights' copies."""
    normed, statistics = binding.normalize(input, *norm[:2], None, *norm[2:], keeps)
    layers, copies = in_dtype(given, norm.dtype)
    weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
    keeps_heads = keeps and rotation.query_weight is not None
    outputs = binding.rotated_linears(normed, weights, biases, *rotation[:6], keeps_heads, config)
    return outputs, statistics, copies


class _RotatedNode(torch.autograd.Function):
    """The norm's backward gives its result again, so forward keeps less."""

    @staticmethod
    def forward(ctx: Any, settings: Any, *tensors: Any) -> tuple[Tensor, ...]:
        """The tensors are the rotation's four, the input, the norm's two, and then the layers'."""
        input, (norm, layers, rotation, config) = tensors[4], settings
        outputs, statistics, copies = _run(input, norm, layers, rotation, config, True)
        ctx.settings, ctx.dtypes = (norm[2:], rotation[4:], config), gradient_dtypes(tensors)
        ctx.save_for_backward(statistics, *(outputs[3:] or (None, None)), *tensors, *copies)
        return (*outputs[:3], input) if input.requires_grad else (*outputs[:3],)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (of_norm, of_rotation, config), (statistics, *saved) = ctx.settings, ctx.saved_tensors
        end = 2 + len(ctx.dtypes)
        heads, given, copies, dtypes = saved[:2], saved[2:end], saved[end:], ctx.dtypes
        if needs_composition(grads):

            def composition(*tensors: Any) -> list[Tensor]:
                rotation, input = Rotation(*tensors[:4], *of_rotation), tensors[4]
                *both, value = composed_layers(of_norm, *tensors[4:])
                both = [x.unflatten(-1, (-1, rotation.cos.shape[-1])).transpose(1, 2) for x in both]
                return [*rotation.in_torch(*both), value, input][: len(grads)]

            return None, *differentiate(composition, given, ctx.needs_input_grad[1:], grads)

        found = binding.rotate_backward(
            *grads[:2], *heads, *given[:4], *of_rotation, weights_dtype(dtypes[2:4])
        )
        of_outputs = [*(grad.transpose(1, 2).flatten(2) for grad in found[:2]), *grads[2:]]
        of_weights = [grad if dtypes[i] else None for i, grad in enumerate(found[2:], 2)]
        rest = through_layers(
            of_outputs, given[4:], copies, statistics, dtypes[4:], of_norm, config
        )
        return None, None, None, *of_weights, *rest


def _rotated(input: Tensor, norm: Norm, layers: Any, rotation: Rotation, config: str) -> Any:
    tensors = *rotation[:4], input, *norm[:2], *tensors_of(layers)
    if is_recorded(tensors):
        return _apply((norm, layers, rotation, config), *tensors)
    return _run(input, norm, layers, rotation, config, False)[0]


def _from_fields(input: Tensor, tensors: list[Any], *fields: Any) -> Any:
    norm, rotation = Norm(*fields[:6]), Rotation(*fields[6:-1])
    outputs = _rotated(input, norm, layers_of_tensors(tensors), rotation, fields[-1])
    return with_alias(outputs, 3, input, forks=True)


_apply = applier(_RotatedNode)
_OPERATOR = define_operator(
    "rotated(Tensor input, Tensor?[] layers, Tensor? weight, Tensor? bias, float eps, "
    "float weight_offset, bool centers, ScalarType dtype, Tensor cos, Tensor sin, "
    "Tensor? query_weight, Tensor? key_weight, float head_eps, float head_offset, "
    "bool interleaved, ScalarType head_dtype, str config) -> Tensor[]",
    _from_fields,
)


def rotated(input: Tensor, norm: Norm, layers: Sequence[Layer], rotation: Rotation) -> Any:
    """Queries and keys as `rope` gives them, and the values. An alias of the input may follow."""
    if is_compiling():
        return _OPERATOR(input, tensors_of(layers), *norm, *rotation, config_prefix())
    return _rotated(input, norm, layers, rotation, config_prefix())
