"""quantize, and its undoing."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from tqdm import tqdm

from .._convert import classes
from .._convert.candidates import conversion_obstacle
from .._convert.explanation import check_filter, check_model
from .._convert.fp8 import unmark
from .._convert.layers import is_layer
from .._convert.registry import Library
from .._nn.packed_module import (
    NOT_QUANTIZED,
    WAS_PACKED,
    PackedModule,
    parameters_for,
    stack_class,
    transform,
)
from .._nn.quantized import QuantizedLinear
from .._runtime.routing import KERNEL_DTYPES, is_plain
from .._weights.packed import GROUP_SIZES, PackedWeight
from .._weights.rounding import QUANTIZED_DTYPES, round_to_nearest
from .compressed_tensors import layers as compressed
from .heads import heads_of, routers_of, task_heads_of
from .peft import freezing
from .peft.adapters import added_modules
from .peft.targets import parametrised_modules
from .transformers import expert_loading, experts, packed_experts, saving

Model = TypeVar("Model", bound=nn.Module)
_PARAMETRISED = "PEFT's target_parameters adapts its weight"

PackedModule.change_class = staticmethod(classes.change_class)


def _weights_of(module: Any) -> dict[str, Any]:
    names = packed_experts.names_of(module) if experts.has_experts(module) else ("weight",)
    return {name: module._parameters.get(name) for name in names}


def _class_obstacle(module: Any) -> str | None:
    if experts.has_experts(module):
        if owner := classes.class_owner(module):
            return f"its class belongs to {owner}"
        return experts.version_obstacle(module) or packed_experts.obstacle(module)
    if compressed.is_compressed(module):
        return compressed.release_obstacle(module)
    if not classes.is_converted_layer(module) and (obstacle := conversion_obstacle(module)):
        return obstacle
    stock = classes.stock_class(type(module))
    return None if stock is nn.Linear else f"compressed-tensors has no layout for {stock.__name__}"


def _users(model: nn.Module) -> Counter[int]:
    return Counter(id(p) for module in model.modules() for p in module._parameters.values())


def _weight_obstacle(weight: Any, users: Counter[int]) -> str | None:
    if not is_plain(weight) or weight.is_meta or weight.numel() == 0:
        return "its weight is sharded, offloaded, computed or empty"
    if weight.dtype not in KERNEL_DTYPES:
        return f"its weight is {weight.dtype}"
    if users[id(weight)] > 1:
        return "another module shares its weight"
    is_finite = all(bound.isfinite() for bound in weight.detach().aminmax())
    return None if is_finite else "its weight is not finite"


def _obstacle(module: Any, users: Counter[int]) -> str | None:
    """Why it cannot be quantised at any group size, if it cannot."""
    if obstacle := _class_obstacle(module):
        return obstacle
    obstacles = (_weight_obstacle(weight, users) for weight in _weights_of(module).values())
    return next(filter(None, obstacles), None)


def _candidates(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    added = set(added_modules(model))
    for name, module in model.named_modules():
        is_done = isinstance(module, PackedModule) or packed_experts.is_packed(module)
        if (is_layer(module) or experts.has_experts(module)) and not (is_done or module in added):
            yield name, module


def _misfits(modules: list[nn.Module], group_size: int | None) -> dict[nn.Module, int]:
    """Those whose inputs the groups do not divide, with the number of those inputs."""
    return {
        module: weight.size(-1)
        for module in modules
        for weight in _weights_of(module).values()
        if weight.size(-1) % (group_size or 1)
    }


def _judge(
    model: nn.Module, group_size: int | None, wants: Callable[[nn.Module, str], bool] | None
) -> dict[nn.Module, str | None]:
    """Why each candidate is left whole, if it is. Warns if the user may not expect that."""
    spared = dict.fromkeys(task_heads_of(model), "it is part of a task's head")
    spared |= dict.fromkeys(heads_of(model), "it is the output head")
    spared |= dict.fromkeys(routers_of(model), "it is a router")
    users, parametrised, reasons = _users(model), set(parametrised_modules(model)), {}
    for name, module in _candidates(model):
        refusal = spared.get(module)
        if wants is not None:
            refusal = None if wants(module, name) else "module_filter_fn refused it"
        if module in parametrised:
            refusal = _PARAMETRISED
        reasons[module] = refusal or _obstacle(module, users)

    able = [module for module, reason in reasons.items() if reason is None]
    misfits = _misfits(able, group_size)
    for module, inputs in misfits.items():
        reasons[module] = f"groups of {group_size} do not divide its {inputs} inputs"
    if misfits:
        fitting = max((size for size in GROUP_SIZES if not _misfits(able, size)), default=None)
        warnings.warn(
            f"torchlass: quantize leaves {len(misfits)} of {len(able)} layers whole, as groups of "
            f"{group_size} do not divide their inputs. group_size={fitting} fits them all.",
            stacklevel=3,
        )
    elif not able:
        why = f", mostly as {Counter(reasons.values()).most_common(1)[0][0]}" if reasons else ""
        warnings.warn(f"torchlass: quantize found no layer that it can take{why}", stacklevel=3)
    return reasons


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
            quantise it. By default all are, but for output and task heads and routers.
    """
    check_model("quantize", model)
    check_filter(module_filter_fn)
    if not isinstance(dtype, str) or dtype not in QUANTIZED_DTYPES:
        raise ValueError(f"torchlass: dtype must be 'int4', 'int8' or 'fp8', got {dtype!r}")
    if group_size not in (*GROUP_SIZES, None):
        raise ValueError(f"torchlass: group_size must be 32, 64, 128 or None, got {group_size!r}")
    if any(map(compressed.is_still_packed, model.modules())):
        raise ValueError(
            "torchlass: compressed-tensors holds this model's layers packed. To run them as they "
            "are, call torchlass.convert. To round them afresh, load the model with "
            "quantization_config=transformers.CompressedTensorsConfig(dequantize=True)."
        )

    compressed.unwrap(list(model.modules()))
    # All are judged first, so that a filter that raises leaves the model as it was.
    reasons = _judge(model, group_size, module_filter_fn)
    chosen = [module for module, reason in reasons.items() if reason is None]
    for module, reason in reasons.items():
        vars(module)[NOT_QUANTIZED] = reason
    experts.select(list(filter(experts.has_experts, chosen)))
    try:
        for module in tqdm(chosen, "torchlass: quantising", unit=" layers", disable=not chosen):
            weights = _weights_of(module).items()
            _pack(module, {name: round_to_nearest(w, dtype, group_size) for name, w in weights})
    finally:
        surroundings = freezing.surroundings_in(model)
        for module in chosen:
            vars(module)[freezing.BEFORE] = tuple(surroundings[module])
    return model


def _pack(module: Any, packed_weights: dict[str, PackedWeight]) -> None:
    weights: dict[str, Tensor] = _weights_of(module)
    is_stack = experts.has_experts(module)
    parameters: dict[str, Any] = {}
    for name, weight in weights.items():
        packed = packed_weights[name]
        shape = torch.tensor(weight.shape, device=weight.device)
        parameters |= parameters_for(
            name, packed, packed_experts.shape_of(name, packed) if is_stack else shape
        )
    if compressed.is_compressed(module):
        compressed.release(module)
    parameters |= {name: p for name, p in module._parameters.items() if name not in weights}
    trainable = tuple(name for name, weight in weights.items() if weight.requires_grad)
    attributes = {"bits": packed.bits, "was_trainable": trainable, WAS_PACKED: True}
    if is_stack:
        attributes[expert_loading.LOADED] = None
        attributes["packed_names"] = tuple(weights)
        attributes["packed_depths"] = tuple(weight.size(-1) for weight in weights.values())
    unmark(module)
    transform(
        module,
        stack_class(module.__class__) if is_stack else QuantizedLinear,
        parameters,
        attributes,
    )


def _pack_as_loaded(module: nn.Module, loaded: dict[str, Any]) -> str | None:
    """Packs experts with their checkpoint's own scales. Returns why not, if it cannot."""
    weights = {
        name: expert_loading.packed_again(weight, *loaded[name]) if name in loaded else None
        for name, weight in _weights_of(module).items()
    }
    found = {name: weight for name, weight in weights.items() if weight is not None}
    if len(found) < len(weights) or len({weight.bits for weight in found.values()}) > 1:
        return "its checkpoint's scheme is not supported, or its weights have changed since"
    _pack(module, found)
    return None


def _pack_loaded_experts(model: nn.Module) -> None:
    """Packs the experts again that transformers unpacked as it loaded a checkpoint."""
    modules = [module for module in model.modules() if expert_loading.LOADED in vars(module)]
    if not modules:
        return
    users, parametrised = _users(model), set(parametrised_modules(model))
    for module in modules:
        loaded = vars(module).pop(expert_loading.LOADED)
        if experts.has_experts(module):
            why = _PARAMETRISED if module in parametrised else compressed.holding_obstacle(module)
            why = why or _obstacle(module, users) or _pack_as_loaded(module, loaded)
            vars(module)[NOT_QUANTIZED] = why


def restore(model: nn.Module) -> None:
    """Gives every packed module its decoded weights. A layer becomes a `torchlass.Linear`."""
    for module in model.modules():
        packed_experts.upgrade(module)
    packed = {name: m for name, m in model.named_modules() if isinstance(m, PackedModule)}
    for name, module in packed.items():
        if obstacle := module.unpacking_obstacle():
            raise RuntimeError(f"torchlass: revert cannot decode {name or 'it'}, as {obstacle}")
    surroundings = freezing.surroundings_in(model) if packed else {}
    for module in packed.values():
        module.unpack(freezing.trainable_names(module, surroundings[module]))
    for module in model.modules():
        for name in (NOT_QUANTIZED, freezing.BEFORE, expert_loading.LOADED):
            vars(module).pop(name, None)
    saving.forget_quantization(model)


class Quantization(Library):
    def convert(self, model: nn.Module, fuses: bool) -> None:
        if fuses:
            _pack_loaded_experts(model)

    def revert(self, model: nn.Module) -> list[nn.Module]:
        restore(model)
        return []

    def output_layers(self, model: nn.Module) -> Iterator[nn.Module]:
        return heads_of(model)
