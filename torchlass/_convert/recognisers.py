"""Which fusion a module gets, and the class that carries it."""

import inspect
from typing import Any

from torch import nn

from .._runtime import internals
from . import classes, compressed
from .block.rewrite import block_method, recognise_block
from .block.routers import may_be_a_router
from .block.summary import Block
from .block.wrappers import is_checkpointing
from .experts import has_experts
from .fusion import mlp_forward
from .guards import fusion_of
from .layers import base_of, is_layer
from .lora import is_lora
from .loss.forward import forward_with_loss, head_of, recognise_loss
from .norms import NormFusion, may_be_a_norm, norm_forward, recognise_norm
from .purity import Unprovable
from .recognition import recognise_mlp
from .sealing import own_code_writes, sealed_forward
from .wrapping import class_forward, replacement_of_forward

_COPYING_METHODS = ("__reduce__", "__reduce_ex__", "__copy__", "__deepcopy__")


def _class_obstacle(module: nn.Module) -> str | None:
    if owner := classes.class_owner(module):
        return f"its class belongs to {owner}; convert the model before that"
    return replacement_of_forward(module)


def conversion_obstacle(layer: nn.Module) -> str | None:
    if compressed.is_compressed(layer):
        return compressed.obstacle(layer)
    if obstacle := _class_obstacle(layer):
        return obstacle
    if type(layer) not in classes.layer_classes():
        return f"{type(layer).__name__} is a subclass, which may compute something else"
    return None


def own_layers(module: nn.Module) -> int:
    """Any library's wrapper counts, so that an explanation says why its MLP is not fused."""
    return sum(
        is_layer(base_of(child)) or hasattr(child, "in_features") for child in module.children()
    )


def is_candidate(module: nn.Module) -> bool:
    if (
        class_forward(type(module)) in (None, nn.Module.forward)
        or is_layer(module)
        or is_lora(module)
        or has_experts(module)
    ):
        return False
    return bool(module._modules) or may_be_a_norm(module) or may_be_a_router(module)


def _resized_head(model: Any, head: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """transformers makes a new `nn.Linear` when the vocabulary changes."""
    resized = model._stock_class._get_resized_lm_head(model, head, *args, **kwargs)
    if classes.is_converted_layer(head) and type(resized) is nn.Linear:
        classes.change_class(resized, classes.layer_class(nn.Linear))
    return resized


def _subclass_obstacle(module: nn.Module) -> str | None:
    stock = classes.stock_class(type(module))
    own = [
        f"it has its own {method}"
        for method in _COPYING_METHODS
        if getattr(stock, method, None) is not getattr(nn.Module, method, None)
    ]
    return internals.obstacle or _class_obstacle(module) or next(iter(own), None)


def _names_of(stock: type) -> dict[str, Any]:
    """Other libraries look a module's source up by these."""
    return {"__module__": stock.__module__, "__qualname__": stock.__qualname__}


def _may_save_input(module: nn.Module) -> bool:
    if isinstance(module, nn.ModuleList):
        return any(map(_may_save_input, module))
    fusion = fusion_of(module)
    return isinstance(fusion, Block) or (
        isinstance(fusion, NormFusion) and not isinstance(module, nn.LayerNorm)
    )


def sealed_class_of(module: nn.Module) -> type[nn.Module] | None:
    """For a candidate that has no fusion, if its children would otherwise copy their inputs."""
    stock = classes.stock_class(type(module))
    if not any(map(_may_save_input, module.children())) or is_checkpointing(stock.forward):
        return None
    if _subclass_obstacle(module) or own_code_writes(module):
        return None
    return classes.fused_class(stock, sealed_forward, None, **_names_of(stock))


def fused_class_of(module: nn.Module, keep_logits: bool = True) -> type[nn.Module]:
    """For a candidate. It changes nothing, and raises `Unprovable` if there is no such class."""
    stock = classes.stock_class(type(module))
    if obstacle := _subclass_obstacle(module):
        raise Unprovable(obstacle)
    members = _names_of(stock)

    if may_be_a_norm(module):
        return classes.fused_class(
            stock, norm_forward, recognise_norm(module, stock.forward), **members
        )
    if head_of(module) is not None:
        members["_convert_options"] = {"keep_logits": keep_logits}
        members["_get_resized_lm_head"] = _resized_head
        return classes.fused_class(
            stock, forward_with_loss, recognise_loss(module, keep_logits), **members
        )
    why_no_mlp = None
    if own_layers(module):
        try:
            return classes.fused_class(stock, mlp_forward, recognise_mlp(module, stock.forward))
        except Unprovable as reason:
            # That is the better reason only for what looks like an MLP.
            why_no_mlp = reason if len(inspect.signature(stock.forward).parameters) == 2 else None
    try:
        block = recognise_block(module, stock)
    except Unprovable as reason:
        raise why_no_mlp or reason from None
    members |= {
        name: block_method(stock, block, name) for name in block.methods if name != "forward"
    }
    return classes.fused_class(stock, block_method, block, **members)
