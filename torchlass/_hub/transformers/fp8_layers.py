"""The layers of an FP8 checkpoint, and how to read their weights."""

import sys
from typing import Any

import torch

from ..._convert.registry import Encoding, LayerKind
from ..._weights.blocks import SQUARES, STRIPS, blocks_in
from ..._weights.scaled import SCALED, ScaledWeight

FP8_SOURCE = "transformers.integrations.finegrained_fp8"


def fp8_layer_class() -> Any:
    return getattr(sys.modules.get(FP8_SOURCE), "FP8Linear", None)


def _fp8_obstacle(layer: Any) -> str | None:
    for name in ("weight_scale_inv", "block_size", "activation_scale"):
        if not hasattr(layer, name):
            return f"this release of transformers gives it no {name}"
    weight, scales, block = layer.weight, layer.weight_scale_inv, layer.block_size
    if weight.dtype is not torch.float8_e4m3fn:
        return f"its weight is {weight.dtype}"
    if block is None:
        return None if scales.numel() == 1 else "it has several scales but no blocks"
    if block[0] not in (STRIPS, SQUARES) or block[1] != SQUARES:
        return f"its blocks are {block[0]}x{block[1]}, and not 128x128 or 1x128"
    shape = -(-weight.size(0) // block[0]), blocks_in(weight.size(1))
    return None if scales.shape == shape else "its scales do not match its weight"


def _fp8_weight(layer: Any) -> ScaledWeight:
    weight, scales, block = layer.weight, layer.weight_scale_inv, layer.block_size
    input_scale = layer.activation_scale
    if block is None:
        scales = scales.reshape(1, 1).expand(blocks_in(weight.size(0)), blocks_in(weight.size(1)))
    return ScaledWeight(
        weight.detach(),
        scales.detach().float(),
        input_scale if input_scale is None else input_scale.detach().float(),
        SQUARES if block is None else block[0],
    )


FP8_KIND = LayerKind(
    encoding=Encoding(SCALED, _fp8_weight, lambda _: "FP8 with its own scales", _fp8_obstacle)
)
