"""Liger, which replaces the same forwards."""

from collections.abc import Iterator

from torch import nn

from .._convert.registry import Library
from .._convert.wrapping import replacing_library


class Liger(Library):
    def advice(self, model: nn.Module) -> Iterator[str]:
        if "liger_kernel" in map(replacing_library, model.modules()):
            yield "patched by Liger, whose code runs instead of the fusions; use only one of them"
