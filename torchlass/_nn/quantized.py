"""The linear layer with a packed weight. Pickles name this module."""

from torch import Tensor, nn

from .._ops.block.linears import frozen_linear
from .._weights.format import Layer
from .._weights.packed import PackedWeight
from .._weights.packed_format import PACKED
from .linear import Linear
from .packed_module import PackedModule, stored


class QuantizedLinear(PackedModule, nn.Linear):
    """What `quantize` and `convert` make of an `nn.Linear`."""

    packed_names = ("weight",)
    _unpacked_class = Linear

    def depth_of(self, name: str) -> int:
        return self.in_features

    def packed(self) -> PackedWeight:
        return stored(self._parameters, "weight", self.bits, self.in_features)

    def forward(self, input: Tensor) -> Tensor:
        return frozen_linear(input, PACKED, Layer(self.packed(), self._parameters["bias"]))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {describe(self.packed())}"


def describe(weight: PackedWeight) -> str:
    kind = "fp8" if weight.values.is_floating_point() else f"int{weight.bits}"
    groups = weight.scales.size(-1)
    scales = f"groups of {weight.depth // groups}" if groups > 1 else "a scale for each output"
    return f"{kind} with {scales}" + " and zero points" * (weight.zero_points is not None)
