"""Layers that the compressed-tensors library has loaded."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._nn.packed_module import WAS_PACKED, PackedModule, parameters_for, transform
from ..._nn.quantized import QuantizedLinear
from ..._weights.packed import GROUP_SIZES, PackedWeight

# What the library puts on a layer.
_STATE = ("forward", "quantization_scheme", "quantization_status")
# The tensors that a layer had before we let the library unpack it.
_PACKED_STATE = "_packed_state"
_UNPACKED = (
    "compressed-tensors has unpacked it; load with dequantize=False, "
    "and convert before the first forward"
)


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
        return _UNPACKED
    is_float, is_narrow = weights.type == "float", "weight" in tensors
    values = tensors.get("weight" if is_narrow else "weight_packed")
    names = {"weight_scale", *(["weight"] if is_narrow else ["weight_packed", "weight_shape"])}
    names |= set() if weights.symmetric or is_float else {"weight_zero_point"}
    dtype = torch.float8_e4m3fn if is_float else torch.int8 if is_narrow else torch.int32
    if (
        tensors.keys() - {"bias"} != names
        or values.dtype is not dtype
        or tensors["weight_scale"].element_size() == 1
    ):
        return "its tensors are not in the pack-quantized or naive-quantized layout"
    return _forward_obstacle(layer)


def _forward_obstacle(layer: Any) -> str | None:
    own = getattr(vars(layer).get("forward"), "__func__", None)
    library = getattr(own, "__globals__", {}).get("__name__", "").partition(".")[0]
    is_plain = library == "compressed_tensors" and type(layer) is nn.Linear
    return None if is_plain else "other code has changed its class or its forward"


def adopt(layer: Any) -> None:
    """Makes it a `QuantizedLinear`, and removes its scheme so that the library leaves it packed.

    Its tensors stay as they are, except that integers of a byte each are packed into words.
    """
    bits, tensors = layer.quantization_scheme.weights.num_bits, dict(layer._parameters)
    values = tensors.pop("weight", None)
    if values is not None and values.is_floating_point():
        tensors["weight_packed"] = values
    elif values is not None:
        scales, zeros = tensors["weight_scale"], tensors.get("weight_zero_point")
        weight = PackedWeight.from_signed(values, scales, zeros, bits)
        shape = torch.tensor(values.shape, device=values.device)
        tensors |= parameters_for("weight", weight, shape)
    for name in tensors.keys() - {"bias"}:
        tensors[name].requires_grad_(False)
    attributes = dict.fromkeys(_STATE) | {"bits": bits, WAS_PACKED: True}
    transform(layer, QuantizedLinear, tensors, attributes)


def is_still_packed(layer: nn.Module) -> bool:
    is_layer = isinstance(layer, (nn.Linear, nn.Embedding)) and is_compressed(layer)
    return is_layer and layer.quantization_status == "compressed"


def release_obstacle(layer: Any) -> str | None:
    """Why a layer that the library has unpacked cannot be made a plain one."""
    if _PACKED_STATE in vars(layer):
        return "compressed-tensors has quantised it"
    if len(_devices_of(layer)) > 1:
        return "its weight is offloaded"
    return _forward_obstacle(layer)


def _devices_of(module: Any) -> set[torch.device]:
    """Where the library keeps and runs it. When it unpacks a model, it wraps every module so."""
    names = "offload_device", "onload_device"
    found = [getattr(module._parameters, name, None) for name in names]
    return {torch.device("meta" if d == "disk" else d) for d in found if d is not None}


def holding_obstacle(module: nn.Module) -> str | None:
    """Why the parameters of a module that is no layer cannot be replaced."""
    return _UNPACKED if _devices_of(module) else None


def unwrap(modules: list[nn.Module]) -> None:
    """Removes the library's offloading wrappers, if they all name one device."""
    if len(set().union(*map(_devices_of, modules))) != 1:
        return
    from compressed_tensors.offload.module import remove_module_offload

    for module in filter(_devices_of, modules):
        remove_module_offload(module)
        if getattr(vars(module).get("forward"), "__func__", None) is type(module).forward:
            del module.forward


def release(layer: Any) -> None:
    """Makes a layer that the library has unpacked a plain one."""
    unwrap([layer])
    tensors = {name: layer._parameters[name] for name in ("weight", "bias")}
    transform(layer, nn.Linear, tensors, dict.fromkeys(_STATE) | {WAS_PACKED: True})


def _unpack(layer: Any, *_: object) -> None:
    from compressed_tensors.compressors import decompress_module

    if layer.quantization_status == "compressed":
        # They are kept, since rounding again would not always give the same values.
        weights = {
            name: p.data.cpu() for name, p in layer._parameters.items() if name.startswith("weight")
        }
        vars(layer)[_PACKED_STATE] = weights, layer.quantization_status
        decompress_module(layer)


# Older pickles name both as hooks.
_pack = _unpack


def take_over_hook(model: nn.Module) -> None:
    """Removes the library's hook from a model with packed modules, and unpacks the others.

    That hook would wrap every module, and have the config say that all is unpacked.
    """
    for owner in model.modules():
        if "ct_decompress_hook" in vars(owner) and any(
            isinstance(module, PackedModule) for module in owner.modules()
        ):
            for layer in filter(is_still_packed, owner.modules()):
                _unpack(layer)
            vars(owner).pop("ct_decompress_hook").remove()


def packed_tensors(layer: Any, weight: Tensor) -> dict[str, Tensor] | None:
    """What a layer was unpacked from, if that still stands for this weight."""
    from compressed_tensors.compressors import decompress_module

    if _PACKED_STATE not in vars(layer):
        return None
    tensors: dict[str, Tensor] = vars(layer)[_PACKED_STATE][0]
    twin: Any = nn.Module()
    twin.quantization_scheme = layer.quantization_scheme
    twin._parameters |= {name: nn.Parameter(t, False) for name, t in tensors.items()}
    decompress_module(twin)
    return tensors if torch.equal(twin.weight.to(weight), weight) else None
