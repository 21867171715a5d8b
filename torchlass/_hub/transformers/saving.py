"""Has transformers' `save_pretrained` write a `Checkpoint` for a model with packed weights.

It wraps that method. A registered quantiser would have to be put on the outermost model, which
`quantize(model.model)` never sees, and stock transformers could not load a config that named it.
"""

import copy
import functools
import inspect
import operator
import sys
import warnings
from types import ModuleType
from typing import Any

from torch import nn

from ..._nn.packed_module import WAS_PACKED, PackedModule
from ..._runtime.import_hook import when_imported
from ..compressed_tensors import config as compressed_config
from ..compressed_tensors import layers as compressed
from . import packed_experts
from .checkpoint import Checkpoint

_SOURCE = "transformers.modeling_utils"


def _was_packed(module: nn.Module) -> bool:
    return WAS_PACKED in vars(module) or packed_experts.is_packed(module)


def _is_ours_to_save(model: Any) -> bool:
    modules = list(model.modules())
    if getattr(model, "_hf_peft_config_loaded", False) or not any(map(_was_packed, modules)):
        return False
    # If only the library holds layers and no config names them, another tool is quantising it.
    return (
        any(isinstance(m, PackedModule) or packed_experts.is_packed(m) for m in modules)
        or not any(map(compressed.is_compressed, modules))
        or bool(compressed_config.stored_config(model.config))
    )


def _twin_for(model: Any, checkpoint: Checkpoint) -> Any:
    """A model with the same modules, which describes the checkpoint."""
    twin = object.__new__(type(model))
    config = copy.deepcopy(model.config)
    if checkpoint.quantization_config is not None:
        compressed_config.remove_from(config)
    if checkpoint.quantization_config:
        config.quantization_config = checkpoint.quantization_config
    vars(twin).update(vars(model), config=config, _weight_conversions=checkpoint.rules)
    # A quantiser has `save_pretrained` ask the model again, whatever state it was given.
    vars(twin)["state_dict"] = lambda *_, **__: dict(checkpoint.state)
    # Some rules ask the model for a weight's shape.
    vars(twin)["get_parameter"] = lambda name: operator.attrgetter(name)(model)
    return twin


def _wrap_save_pretrained(source: ModuleType) -> None:
    stock = source.PreTrainedModel.save_pretrained

    @functools.wraps(stock)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_ours_to_save(self):
            return stock(self, *args, **kwargs)
        for module in self.modules():
            packed_experts.upgrade(module)
        call = inspect.signature(stock).bind(self, *args, **kwargs)
        state = call.arguments.pop("state_dict", None)
        # Ranks that write nothing may be given no tensors.
        if state is not None and not state:
            return stock(self, *args, **kwargs)
        checkpoint = Checkpoint(self, state or self.state_dict())
        for why, names in checkpoint.decoded.items():
            more = f" and {len(names) - 1} more" * (len(names) > 1)
            warnings.warn(f"torchlass: saving {names[0]}{more} decoded, as {why}", stacklevel=2)
        call.arguments["self"] = _twin_for(self, checkpoint)
        return stock(*call.args, **call.kwargs)

    source.PreTrainedModel.save_pretrained = save_pretrained


def forget_quantization(model: nn.Module) -> None:
    """Has each transformers model that we have unpacked whole say that it is not quantised."""
    kind = getattr(sys.modules.get(_SOURCE), "PreTrainedModel", ())
    owner: Any
    for owner in model.modules():
        if not isinstance(owner, kind):
            continue
        modules = list(owner.modules())
        if any(map(compressed.is_compressed, modules)):
            return
        method = compressed_config.stored_config(owner.config).get("quant_method")
        if method == compressed_config.METHOD and any(map(_was_packed, modules)):
            if quantizer := getattr(owner, "hf_quantizer", None):
                quantizer.remove_quantization_config(owner)
            compressed_config.remove_from(owner.config)


when_imported(_SOURCE, _wrap_save_pretrained)
