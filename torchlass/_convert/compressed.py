"""Layers that the compressed-tensors library has loaded, and the config that it loads ours by."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from .._nn.quantized import QuantizedLinear
from .._ops.packed.weight import GROUP_SIZES, PackedWeight

_STATE = ("quantization_scheme", "quantization_status")


def is_compressed(layer: nn.Module) -> bool:
    return "quantization_scheme" in vars(layer)


def obstacle(layer: Any) -> str | None:
    """Why one that `is_compressed` keeps the library's code."""
    scheme, tensors = layer.quantization_scheme, layer._parameters
    weights = scheme.weights
    if scheme.input_activations or scheme.output_activations or weights is None:
        return "its scheme quantises activations"
    if (weights.type, weights.num_bits) not in (("int", 4), ("int", 8), ("float", 8)):
        return (
            f"its weights are {weights.num_bits}-bit {getattr(weights.type, 'value', weights.type)}"
        )
    is_grouped = weights.strategy == "group" and weights.group_size in GROUP_SIZES
    if not (
        weights.strategy == "channel"
        or (is_grouped and layer.in_features % weights.group_size == 0)
    ):
        return "its scales are for neither whole outputs nor whole groups of 32, 64 or 128"
    if "weight_g_idx" in tensors:
        return "its groups are in activation order"
    if layer.quantization_status != "compressed":
        return "compressed-tensors has unpacked it; convert before the first forward"
    is_float, values = weights.type == "float", tensors.get("weight_packed", tensors.get("weight"))
    names = (
        {"weight", "weight_scale"}
        if is_float
        else {"weight_packed", "weight_scale", "weight_shape"}
    )
    names |= set() if weights.symmetric or is_float else {"weight_zero_point"}
    if (
        tensors.keys() - {"bias"} != names
        or values.dtype is not (torch.float8_e4m3fn if is_float else torch.int32)
        or tensors["weight_scale"].element_size() == 1
    ):
        return "its tensors are not in the pack-quantized or FP8 layout"
    own = getattr(vars(layer).get("forward"), "__func__", None)
    is_the_librarys = (
        getattr(own, "__globals__", {}).get("__name__", "").startswith("compressed_tensors")
    )
    is_plain = is_the_librarys and type(layer) is nn.Linear
    return None if is_plain else "other code has changed its class or its forward"


def adopt(layer: Any) -> None:
    """Its tensors stay as they are. Without its scheme, the library no longer unpacks it."""
    layer.bits = layer.quantization_scheme.weights.num_bits
    for name in ("forward", *_STATE):
        del vars(layer)[name]
    layer.__class__ = QuantizedLinear


def _unpack(layer: Any, _: object) -> None:
    from compressed_tensors.compressors import decompress_module

    if layer.quantization_status == "compressed":
        # They are kept, since rounding again would not always give the same values.
        weights = {
            name: p.data for name, p in layer._parameters.items() if name.startswith("weight")
        }
        layer._packed_state = weights, layer.quantization_status
        decompress_module(layer)


def _pack(layer: Any, *_: object) -> None:
    if "_packed_state" in vars(layer):
        weights, layer.quantization_status = vars(layer).pop("_packed_state")
        device = layer._parameters.pop("weight").device
        layer._parameters |= {
            name: nn.Parameter(t.to(device), False) for name, t in weights.items()
        }


def take_over_hook(model: nn.Module) -> None:
    """The library's would wrap every module, and have the config say that all is unpacked.

    The layers that it keeps are unpacked when they are called, and packed again to be saved.
    """
    for owner in model.modules():
        if "ct_decompress_hook" in vars(owner) and any(
            isinstance(module, QuantizedLinear) for module in owner.modules()
        ):
            vars(owner).pop("ct_decompress_hook").remove()
            for layer in filter(is_compressed, owner.modules()):
                if isinstance(layer, (nn.Linear, nn.Embedding)):
                    layer.register_forward_pre_hook(_unpack)
                    layer.register_state_dict_pre_hook(_pack)


def _scheme(weight: PackedWeight) -> dict[str, Any]:
    is_float, groups = weight.values.is_floating_point(), weight.scales.size(-1)
    return {
        "format": "naive-quantized" if is_float else "pack-quantized",
        "weights": {
            "type": "float" if is_float else "int",
            "num_bits": weight.bits,
            "symmetric": weight.zero_points is None,
            "strategy": "group" if groups > 1 else "channel",
            "group_size": weight.depth // groups if groups > 1 else None,
        },
    }


def config_for(
    layers: dict[str, PackedWeight], experts: PackedWeight | None, others: list[str]
) -> dict[str, Any]:
    """`others` names the linear layers that are not quantised."""
    names = defaultdict(list)
    for name, weight in layers.items():
        names[repr(_scheme(weight))].append(name)
    # The commonest scheme takes every layer that no other names.
    schemes = sorted(names, key=lambda scheme: -len(names[scheme]))
    groups = [
        _scheme(layers[names[scheme][0]]) | {"targets": names[scheme] if index else ["Linear"]}
        for index, scheme in enumerate(schemes)
    ]
    if experts is not None and repr(_scheme(experts)) not in schemes[:1]:
        groups.append(_scheme(experts) | {"targets": [r"re:.*\.experts\.\d+\..*"]})
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": others,
    }
