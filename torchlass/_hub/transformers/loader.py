"""What transformers does to a model as it loads a compressed-tensors checkpoint."""

import copy
import re
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ..._convert import classes
from ..compressed_tensors import config as compressed_config


def skeleton_of(model: Any) -> Any:
    """The model that transformers would build to load it into, on the meta device."""
    from transformers.quantizers import base

    config = copy.deepcopy(model.config)
    compressed_config.remove_from(config)
    replacements = getattr(base, "MODULES_TO_PATCH_FOR_QUANTIZATION", {})
    with torch.device("meta"), torch.random.fork_rng([]):
        skeleton = classes.reverted_class(model)(config)
        for name, module in list(skeleton.named_modules()):
            if entry := replacements.get(type(module).__name__):
                skeleton.set_submodule(name, entry["module_name"](config.get_text_config()))
    return skeleton


def can_load(model: Any, plain_keys: set[str]) -> bool:
    """Whether any quantised checkpoint of this family works, with these keys left unquantised."""
    from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer

    # CTRL's forward changes a buffer's dtype, which the library's hold on every module undoes.
    if model.config.model_type == "ctrl":
        return False
    if not hasattr(CompressedTensorsHfQuantizer, "serialized_names"):
        return True
    # Releases with `serialized_names` fail on a rule that splits a weight into plain ones.
    is_dense = compressed_config.unpacks_on_loading(model)
    return not any(
        is_dense or matches(rule.reverse_transform(), plain_keys)
        for rule in filter(reshapes, default_rules(model))
        if len(rule.target_patterns) > 1
        and all(source.endswith(".weight") for source in rule.source_patterns)
    )


def image_encoders(skeleton: Any) -> set[nn.Module]:
    """The modules that `generate` may call before the model, whose first call unpacks it."""
    is_early = getattr(skeleton, "_supports_mm_encoder_outputs", lambda: False)()
    if not is_early or compressed_config.unpacks_on_loading(skeleton):
        return set()
    later = {*skeleton.get_decoder().modules(), skeleton.get_output_embeddings()}
    return set(skeleton.modules()) - later


def tied_layers(skeleton: Any) -> set[str]:
    ties = getattr(skeleton, "all_tied_weights_keys", {})
    names = {key.removesuffix(".weight") for key in (*ties, *ties.values())}
    first_names: dict[int, str] = {}
    for key, parameter in skeleton.named_parameters(remove_duplicate=False):
        if (first := first_names.setdefault(id(parameter), key)) != key:
            names |= {key.removesuffix(".weight"), first.removesuffix(".weight")}
    return names


def widens_scales(skeleton: Any, name: str, dtype: torch.dtype) -> bool:
    """Whether a name that the family keeps in float32 is found in `weight_scale` by accident."""
    patterns = list(getattr(skeleton, "_keep_in_fp32_modules_strict", None) or ())
    patterns += (skeleton._keep_in_fp32_modules or ()) if dtype is torch.float16 else ()
    return dtype is not torch.float32 and any(
        re.search(pattern, f"{name}.weight_scale") and not re.search(pattern, f"{name}.weight")
        for pattern in patterns
    )


def initialised_layers(skeleton: Any, names: Iterable[str]) -> tuple[set[str], set[str]]:
    """The layers whose `weight` the family's `_init_weights` reads, and those that it changes.

    It runs after loading. A layer of packed words has no `weight`, so asking for it raises.
    """
    for tensor in (*skeleton.parameters(), *skeleton.buffers()):
        tensor._is_hf_initialized = True
    layers: dict[nn.Module, str] = {skeleton.get_submodule(name): name for name in names}
    weights: dict[Any, Any] = {layer: layer._parameters.pop("weight") for layer in layers}
    versions = {}
    while True:
        try:
            with torch.device("meta"), torch.random.fork_rng([]):
                skeleton.initialize_weights()
            break
        except AttributeError as error:
            layer: Any = error.obj
            if error.name != "weight" or layer not in weights or layer in versions:
                raise
            layer.weight, versions[layer] = weights[layer], weights[layer]._version
    changed = [layer for layer, version in versions.items() if weights[layer]._version != version]
    return {layers[layer] for layer in versions}, {layers[layer] for layer in changed}


def default_rules(model: Any) -> list[Any]:
    """transformers' rules for renaming and reshaping a checkpoint's tensors. Version 4 has none."""
    if "transformers.core_model_loading" not in sys.modules:
        return []
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(model, add_legacy=False)
    return [rule for rule in rules if type(rule).__name__ != "PrefixChange"]


def unpacks(rule: Any) -> bool:
    """Whether the rule decompresses a quantised checkpoint. It then cannot be reversed."""
    kinds = {type(operation).__name__ for operation in getattr(rule, "operations", ())}
    return bool(kinds & {"DecompressExperts", "CompressedTensorsDequantize"})


def joins_experts(rule: Any) -> bool:
    """Whether the rule stacks the experts' separate weights.

    For a compressed-tensors checkpoint, transformers makes such a rule take only packed ones.
    """
    sources = rule.source_patterns
    is_of_experts = all("experts" in name for name in sources)
    return reshapes(rule) and is_of_experts and any(name.endswith(".weight") for name in sources)


def reshapes(rule: Any) -> bool:
    return hasattr(rule, "operations")


def saving_rules(model: Any) -> list[Any]:
    """The rules that `save_pretrained` would reverse if the model had plain weights."""
    used = getattr(model, "_weight_conversions", None)
    if used is None:
        return default_rules(model)
    rules = [rule for rule in used if not unpacks(rule)]
    if len(rules) < len(used):
        rules += filter(joins_experts, default_rules(model))
    return rules


def matches(rule: Any, keys: Iterable[str]) -> set[str]:
    """The keys that a rule takes."""
    return {key for key in keys if rule.rename_source_key(key)[1] is not None}
