"""Lets PEFT's `target_parameters` find packed weights, which are no parameters."""

import functools
import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from torch import nn

from ..._nn.packed_module import PackedModule
from ..._runtime.import_hook import when_imported
from .experts import adapts_parameter, is_understood


def parametrised_modules(model: nn.Module) -> Iterator[nn.Module]:
    """Those whose weight PEFT replaces for each call, and which therefore cannot be packed."""
    wrapper: Any
    for wrapper in filter(adapts_parameter, model.modules()):
        if not is_understood(wrapper):
            yield wrapper.get_base_layer()


def _show_weights_to(owner: Any, function: str) -> None:
    """Patches a function of PEFT, so that it sees its `model`'s packed weights as parameters."""
    if (stock := getattr(owner, function, None)) is None:
        return

    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        model = inspect.signature(stock).bind(*args, **kwargs).arguments["model"]
        packed = [module for module in model.modules() if isinstance(module, PackedModule)]
        weights = [(module, name) for module in packed for name in module.packed_names]
        try:
            for module, name in weights:
                module._parameters[name] = getattr(module, name)
            result = stock(*args, **kwargs)
        finally:
            for module, name in weights:
                module._parameters.pop(name, None)
        for module in set(packed) & set(parametrised_modules(model)):
            module.unpack()
        return result

    setattr(owner, function, wrapper)


def _extend_injection(source: ModuleType) -> None:
    _show_weights_to(source.BaseTuner, "_inject_parameters")


def _extend_renaming(source: ModuleType) -> None:
    """It turns targets such as "all-linear" into `target_parameters`."""
    _show_weights_to(source, "convert_peft_config_for_transformers")


when_imported("peft.tuners.tuners_utils", _extend_injection)
when_imported("peft.utils.transformers_weight_conversion", _extend_renaming)
