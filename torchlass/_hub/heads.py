"""Finds output heads and routers. Their outputs pick classes or experts, so they stay precise."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from .._convert.layers import is_layer, sizes_of


def task_heads_of(model: nn.Module) -> Iterator[nn.Module]:
    """What a transformers model has beside its base model, such as a classifier."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    for owner in model.modules():
        if isinstance(owner, kind) and getattr(owner, "base_model", owner) is not owner:
            for child in owner.children():
                parts = list(child.modules())
                if child is not owner.base_model and not any(isinstance(m, kind) for m in parts):
                    yield from parts


def heads_of(model: nn.Module) -> Iterator[nn.Module]:
    """The output head that transformers or timm names, or a last layer shaped as an embedding."""
    modules = list(model.modules())
    for module in modules:
        for name in ("get_output_embeddings", "get_classifier"):
            head = getattr(module, name)() if hasattr(type(module), name) else None
            yield from head.modules() if isinstance(head, nn.Module) else ()
    tables = {(m.num_embeddings, m.embedding_dim) for m in modules if isinstance(m, nn.Embedding)}
    yield from (layer for layer in [*filter(is_layer, modules)][-1:] if sizes_of(layer) in tables)


def routers_of(model: nn.Module) -> Iterator[nn.Module]:
    """Layers beside a block's experts that have at most one output for each expert."""
    for block in model.modules():
        experts: Any = block._modules.get("experts")
        if experts is not None:
            count = getattr(experts, "num_experts", len(experts._modules))
            others = (
                m for child in block.children() if child is not experts for m in child.modules()
            )
            yield from (m for m in others if is_layer(m) and sizes_of(m)[0] <= count)
