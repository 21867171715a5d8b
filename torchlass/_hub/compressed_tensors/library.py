"""`convert` adopts the layers that the library has loaded, and keeps them packed."""

from torch import nn

from ..._convert.layers import is_layer
from ..._convert.registry import Library
from . import layers


class CompressedTensors(Library):
    def manages(self, module: nn.Module) -> bool:
        return layers.is_compressed(module) and is_layer(module)

    def layer_obstacle(self, layer: nn.Module) -> str | None:
        return layers.obstacle(layer)

    def convert_layer(self, layer: nn.Module) -> bool:
        if is_managed := self.manages(layer):
            layers.adopt(layer)
        return is_managed

    def convert(self, model: nn.Module, fuses: bool) -> None:
        layers.take_over_hook(model)
