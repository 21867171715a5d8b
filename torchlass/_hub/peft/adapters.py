"""What PEFT trains, and so must have in 16 or 32 bits."""

import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from torch import nn

from ..._nn.packed_module import PackedModule
from ..._runtime.import_hook import when_imported

# The children in which its wrappers keep what they wrap.
_WRAPPED = ("base_layer", "original_module", "model")


def _is_pefts(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def added_modules(model: nn.Module) -> Iterator[nn.Module]:
    """Adapters of any kind, prompt encoders, and the copies of `modules_to_save`."""
    for owner in filter(_is_pefts, model.modules()):
        for name, child in owner.named_children():
            if name not in _WRAPPED and isinstance(child, (nn.ModuleDict, nn.ParameterDict)):
                yield from child.modules()


def adapter_parts(wrapper: nn.Module) -> Iterator[nn.Module]:
    """The modules of one wrapper's LoRA adapters."""
    for name, child in wrapper._modules.items():
        if child is not None and name.startswith("lora_"):
            yield from child.modules()


def _unpack_modules_to_save(source: ModuleType) -> None:
    """PEFT copies such a module and trains the copy's parameters, whatever they hold."""
    kind = source.ModulesToSaveWrapper
    stock = kind.update

    @functools.wraps(stock)
    def update(self: Any, *args: Any, **kwargs: Any) -> Any:
        for module in self.original_module.modules():
            if isinstance(module, PackedModule):
                module.unpack()
        return stock(self, *args, **kwargs)

    kind.update = update


when_imported("peft.utils.other", _unpack_modules_to_save)
