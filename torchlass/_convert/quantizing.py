"""quantize, and its undoing."""

import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from tqdm import tqdm

from .._nn.quantized import QuantizedLinear, store, unpack
from .._ops.packed.rounding import FORMATS, round_to_nearest
from .._ops.packed.weight import GROUP_SIZES
from .._runtime.routing import KERNEL_DTYPES, is_plain
from . import classes, compressed, expert_saving, experts, packed_experts
from .explanation import NOT_QUANTIZED, check_filter, check_model
from .fp8 import unmark
from .heads import heads_of, routers_of
from .layers import is_layer
from .lora import is_lora
from .recognisers import conversion_obstacle

Model = TypeVar("Model", bound=nn.Module)


def _weight_obstacle(weight: Any, group_size: int | None, users: Counter[int]) -> str | None:
    if not is_plain(weight) or weight.is_meta or weight.numel() == 0:
        return "its weight is sharded, offloaded, computed or empty"
    if weight.dtype not in KERNEL_DTYPES:
        return f"its weight is {weight.dtype}"
    if users[id(weight)] > 1:
        return "another module shares its weight"
    if weight.size(-1) % (group_size or 1):
        return f"groups of {group_size} do not divide its {weight.size(-1)} inputs"
    return (
        None if all(bound.isfinite() for bound in weight.aminmax()) else "its weight is not finite"
    )


def _obstacle(module: Any, group_size: int | None, users: Counter[int]) -> str | None:
    if experts.has_experts(module):
        weights = [module._parameters.get(name) for name in packed_experts.names_of(module)]
        obstacles = (_weight_obstacle(weight, group_size, users) for weight in weights)
        if obstacle := packed_experts.obstacle(module) or next(filter(None, obstacles), None):
            return obstacle
        # save_pretrained would drop the last dimension of their scales.
        has_one = group_size is None or any(weight.size(-1) == group_size for weight in weights)
        return "experts need more than one group for each output" if has_one else None
    if not classes.is_converted_layer(module) and (obstacle := conversion_obstacle(module)):
        return obstacle
    if (stock := classes.stock_class(type(module))) is not nn.Linear:
        return f"compressed-tensors has no layout for {stock.__name__}"
    return _weight_obstacle(module._parameters.get("weight"), group_size, users)


def _candidates(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """An adapter's own layers are trained, so they are none."""
    adapters = tuple(f"{name}.lora_" for name, m in model.named_modules() if is_lora(m))
    for name, module in model.named_modules():
        is_done = isinstance(module, QuantizedLinear) or packed_experts.is_packed(module)
        has_weights = is_layer(module) or experts.has_experts(module)
        if has_weights and not is_done and not name.startswith(adapters):
            yield name, module


def _spared(model: nn.Module) -> dict[nn.Module, str]:
    """What is left whole unless a filter asks for it, and why."""
    spared = dict.fromkeys(heads_of(model), "it is the output head")
    spared |= dict.fromkeys(routers_of(model), "it is a router")
    owner, stacks = _owner_of(model), list(filter(experts.has_experts, model.modules()))
    if stacks and owner is not None and not expert_saving.cutting_rules(owner):
        spared |= dict.fromkeys(stacks, "transformers could not load this family's packed experts")
    return spared


def quantize(
    model: Model,
    dtype: str,
    *,
    group_size: int | None = 128,
    module_filter_fn: Callable[[nn.Module, str], bool] | None = None,
) -> Model:
    """Rounds the weights of linear layers and experts to nearest, in place, and returns the model.

    `explain` names what is left whole. A transformers model then saves as compressed-tensors does.

    Args:
        dtype: "int4", "int8" or "fp8".
        group_size: How many of an output's weights share a scale: 32, 64, 128, or None for all.
        module_filter_fn: Given each layer or module of experts and its name, says whether to
            quantise it. By default all are, but for the output head and routers.
    """
    check_model("quantize", model)
    check_filter(module_filter_fn)
    if not isinstance(dtype, str) or dtype not in FORMATS:
        raise ValueError(f"torchlass: dtype must be 'int4', 'int8' or 'fp8', got {dtype!r}")
    if group_size not in (*GROUP_SIZES, None):
        raise ValueError(f"torchlass: group_size must be 32, 64, 128 or None, got {group_size!r}")

    if any(map(compressed.is_compressed, model.modules())):
        raise ValueError(
            "torchlass: compressed-tensors holds some of this model's layers, and its config could "
            "not describe more. Convert it first, or load it with dequantize=True."
        )

    spared = _spared(model)
    users = Counter(id(p) for module in model.modules() for p in module._parameters.values())
    # All are judged first, so that a filter that raises leaves the model as it was.
    reasons = {}
    for name, module in _candidates(model):
        refusal = spared.get(module)
        if module_filter_fn is not None:
            refusal = None if module_filter_fn(module, name) else "module_filter_fn refused it"
        reasons[module] = refusal or _obstacle(module, group_size, users)
    chosen = [module for module, reason in reasons.items() if reason is None]
    if not chosen:
        why = f", mostly as {Counter(reasons.values()).most_common(1)[0][0]}" if reasons else ""
        warnings.warn(f"torchlass: quantize found no layer that it can take{why}", stacklevel=2)
    for module, reason in reasons.items():
        vars(module)[NOT_QUANTIZED] = reason
    try:
        for module in tqdm(chosen, "torchlass: quantising", unit=" layers", disable=not chosen):
            quantize_module = packed_experts.quantize if experts.has_experts(module) else _quantize
            quantize_module(module, dtype, group_size)
    finally:
        experts.select(list(filter(packed_experts.is_packed, model.modules())))
        if chosen:
            update_configs(model)
    return model


def _quantize(layer: Any, dtype: str, group_size: int | None) -> None:
    weight = round_to_nearest(layer.weight, dtype, group_size)
    store(layer, "weight", weight, torch.tensor(layer.weight.shape, device=weight.values.device))
    layer.bits = weight.bits
    unmark(layer)
    classes.change_class(layer, QuantizedLinear)


def restore(module: Any) -> bool:
    """Gives it its decoded weights, and says whether it had packed ones. Its class stays."""
    vars(module).pop(NOT_QUANTIZED, None)
    if isinstance(module, QuantizedLinear):
        unpack(module, "weight", module.packed())
        del module.bits
        return True
    return packed_experts.restore(module)


def _owner_of(model: nn.Module) -> Any:
    """The outermost transformers model, if there is one."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return next((module for module in model.modules() if isinstance(module, base)), None)


def update_configs(model: nn.Module) -> None:
    """Has its owner say how the weights are stored now."""
    if (owner := _owner_of(model)) is None:
        return
    modules = {name.removesuffix(".base_layer"): m for name, m in owner.named_modules()}
    layers = {name: m.packed() for name, m in modules.items() if isinstance(m, QuantizedLinear)}
    packed = [
        packed_experts.weights_of(m)[0] for m in modules.values() if packed_experts.is_packed(m)
    ]
    if any(map(experts.has_experts, modules.values())):
        expert_saving.add_cutting_rules(owner)
    others = [
        name.removesuffix(".base_layer")
        for name, module in _candidates(owner)
        if isinstance(module, nn.Linear) and not compressed.is_compressed(module)
    ]
    if any(map(compressed.is_compressed, owner.modules())):
        owner.config.quantization_config.quantization_config.ignore = others
    elif layers or packed:
        config = compressed.config_for(layers, next(iter(packed), None), others)
        owner.config.quantization_config = config
    else:
        vars(owner.config).pop("quantization_config", None)
        for name in ("hf_quantizer", "is_quantized", "quantization_method"):
            vars(owner).pop(name, None)
