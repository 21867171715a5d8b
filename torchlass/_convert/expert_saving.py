"""Has `save_pretrained` cut packed experts up, since it can load them only one by one."""

from typing import Any

from .._nn.quantized import SUFFIXES

_RULES, _MARK = "_weight_conversions", "_cuts_packed_experts"


def _default_rules(model: Any) -> list[Any]:
    """As `save_pretrained` has them for a model that was not loaded."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(model, add_legacy=False)
    return [rule for rule in rules if type(rule).__name__ != "PrefixChange"]


def cutting_rules(model: Any) -> list[Any]:
    """Those for plain weights. A family that stores its experts whole has none."""
    return [
        rule
        for rule in _default_rules(model)
        if hasattr(rule, "operations")
        and all(".*." in name and name.endswith(".weight") for name in rule.source_patterns)
    ]


def _with_suffix(rule: Any, suffix: str) -> Any:
    sides = rule.source_patterns, rule.target_patterns
    copy = type(rule)(*([name + suffix for name in side] for side in sides), rule.operations)
    copy.scope_prefix, copy.base_model_prefix = rule.scope_prefix, rule.base_model_prefix
    return copy


def add_cutting_rules(model: Any) -> None:
    """They stay after `revert`, since those that unpacked a checkpoint cannot be reversed."""
    attributes = vars(model)
    if _MARK in attributes:
        return
    stock = _default_rules(model) if attributes.get(_RULES) is None else attributes[_RULES]
    ours = [_with_suffix(rule, suffix) for rule in cutting_rules(model) for suffix in SUFFIXES]
    taken = [rule.target_patterns for rule in ours]
    # Saving tries the last rule first.
    attributes[_RULES] = [rule for rule in stock if rule.target_patterns not in taken] + ours
    attributes[_MARK] = True
