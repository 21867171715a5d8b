"""The `quantization_config` by which transformers and compressed-tensors load a checkpoint."""

import json
import re
from collections import defaultdict
from collections.abc import Container
from typing import Any

from torch import nn

from ..._weights.packed import PackedWeight

METHOD = "compressed-tensors"
_EXPERTS = r".*\.experts\.\d+\..*"
# A config group, without its targets.
Scheme = dict[str, Any]


def stored_config(config: Any) -> dict[str, Any]:
    """The `quantization_config` that transformers would read in a model's config, if any."""
    found = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(decoder=True), "quantization_config", {}
    )
    return dict(found.to_dict() if hasattr(found, "to_dict") else found or {})


def remove_from(config: Any) -> None:
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)


def unpacks_on_loading(skeleton: Any) -> bool:
    """The library unpacks at the model's first call, but `generate` first calls the encoder."""
    return bool(skeleton.config.is_encoder_decoder)


def scheme_of(
    weight: PackedWeight, group_sizes: Container[int] = (), *, in_words: bool = True
) -> Scheme:
    """The scheme that describes a weight. Unless `in_words`, each integer takes a byte.

    A row with one scale counts as a group if its length is in `group_sizes`, so that the layer
    can share a scheme with others.
    """
    is_float, groups = weight.values.is_floating_point(), weight.scales.size(-1)
    is_grouped = groups > 1 or weight.depth in group_sizes
    return {
        "format": "pack-quantized" if in_words and not is_float else "naive-quantized",
        "weights": {
            "type": "float" if is_float else "int",
            "num_bits": weight.bits,
            "symmetric": weight.zero_points is None,
            "strategy": "group" if is_grouped else "channel",
            "group_size": weight.depth // groups if is_grouped else None,
        },
    }


def scheme_in(layer: Any) -> Scheme:
    """The scheme of a layer that compressed-tensors still manages."""
    scheme: Scheme = json.loads(layer.quantization_scheme.model_dump_json(exclude={"targets"}))
    return scheme


def _patterns(names: list[str], skeleton: Any) -> list[str]:
    """Regular expressions that match only these modules, even under another task's head."""
    prefix = f"{skeleton.base_model_prefix}."
    everything = [name for name, _ in skeleton.named_modules(remove_duplicate=False)]
    if len({name.removeprefix(prefix) for name in everything}) < len(everything):
        prefix = ""

    def pattern(name: str, *, any_number: bool) -> str:
        rest = re.escape(name.removeprefix(prefix))
        rest = re.sub(r"\b\d+\b", r"\\d+", rest) if any_number else rest
        return f"({re.escape(prefix)})?{rest}" if prefix else rest

    taken = {pattern(name, any_number=True) for name in set(everything) - set(names)}
    found = (pattern(n, any_number=pattern(n, any_number=True) not in taken) for n in names)
    return list(dict.fromkeys(found))


def config_for(
    skeleton: Any, layers: dict[str, Scheme], experts: Scheme | None, loaded: dict[str, Any]
) -> dict[str, Any]:
    """`loaded` is the model's earlier config, whose rules for the cache and attention stay."""
    # transformers unpacks experts by the first group whose target mentions them.
    names: dict[str, list[str]] = defaultdict(list, {json.dumps(experts): []} if experts else {})
    for name, scheme in layers.items():
        names[json.dumps(scheme)].append(name)
    groups = []
    for text, members in names.items():
        patterns = _patterns(members, skeleton) + [_EXPERTS] * (text == json.dumps(experts))
        groups.append(json.loads(text) | {"targets": [f"re:({'|'.join(patterns)})$"]})
    formats = {group["format"] for group in groups}
    classes = {type(m).__name__ for m in skeleton.modules() if "Attention" in type(m).__name__}
    groups += [
        group
        for group in loaded.get("config_groups", {}).values()
        if not group.get("weights")
        and all(name in classes or "attn$" in name for name in group["targets"])
    ]
    config = loaded | {
        "quant_method": METHOD,
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": [
            name
            for name, module in skeleton.named_modules()
            if isinstance(module, nn.Linear) and name not in layers
        ],
    }
    return config | ({"dequantize": True} if unpacks_on_loading(skeleton) else {})
