"""Whether the user froze a weight during the time that it was packed.

Packed parameters never require a gradient, so freezing leaves no sign on them. It shows on the
plain parameters around them, or in the adapters that came with it.
"""

from typing import NamedTuple

from torch import nn

from ..._nn.packed_module import PackedModule
from .adapters import added_modules

# An attribute with a module's `Surroundings` when it was packed, as a plain tuple.
BEFORE = "_surroundings_when_packed"


class Surroundings(NamedTuple):
    # Whether any of the nearest plain parameters requires a gradient. None if there are none.
    are_trainable: bool | None
    have_adapters: bool


def surroundings_in(model: nn.Module) -> dict[nn.Module, Surroundings]:
    added, found = set(added_modules(model)), {}

    def plain_parameters(module: nn.Module) -> list[nn.Parameter]:
        return [
            parameter
            for owner in module.modules()
            if owner not in added
            for name, parameter in owner.named_parameters(recurse=False)
            if not (isinstance(owner, PackedModule) and name.startswith(owner.packed_names))
        ]

    def visit(module: nn.Module, are_trainable: bool | None) -> None:
        if parameters := plain_parameters(module):
            are_trainable = any(parameter.requires_grad for parameter in parameters)
        found[module] = Surroundings(are_trainable, bool(added))
        for child in module.children():
            visit(child, are_trainable)

    visit(model, None)
    return found


def trainable_names(module: PackedModule, now: Surroundings) -> tuple[str, ...]:
    before = Surroundings(*vars(module).get(BEFORE, (True, False)))
    was_frozen = before.are_trainable and now.are_trainable is False
    got_adapters = now.have_adapters and not before.have_adapters
    return () if was_frozen or got_adapters else module.was_trainable
