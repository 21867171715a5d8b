"""Modules that hold packed weights, under the names that compressed-tensors gives them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._ops.block.encoded import run_layer
from .._ops.block.layers import Layer
from .._ops.packed.weight import PackedWeight

SUFFIXES = ("", "_packed", "_scale", "_zero_point", "_shape")


def store(module: nn.Module, name: str, weight: PackedWeight, shape: Tensor) -> None:
    """In the place of the parameter `name`. FP8 values keep that name, and need no shape."""
    is_float = weight.values.is_floating_point()
    tensors = {name + "_packed" * (not is_float): weight.values, f"{name}_scale": weight.scales}
    tensors |= {} if is_float else {f"{name}_shape": shape}
    del module._parameters[name]
    module._parameters.update({key: nn.Parameter(t, False) for key, t in tensors.items()})


def stored(module: nn.Module, name: str, bits: int, depth: int) -> PackedWeight:
    tensors: dict[str, Any] = module._parameters
    values = tensors.get(f"{name}_packed")
    if values is None:
        # A cast of the model widens FP8, exactly.
        values = tensors[name].to(torch.float8_e4m3fn)
    return PackedWeight(
        values, tensors[f"{name}_scale"], tensors.get(f"{name}_zero_point"), bits, depth
    )


def unpack(module: nn.Module, name: str, weight: PackedWeight) -> None:
    """Undoes `store`, but for the rounding."""
    decoded = nn.Parameter(weight.decoded(weight.scales.dtype).contiguous())
    for suffix in SUFFIXES:
        module._parameters.pop(name + suffix, None)
    others = dict(module._parameters)
    module._parameters.clear()
    module._parameters.update({name: decoded, **others})


class _Decoded(Tensor):
    """It is a temporary, so whatever was written to it would be lost."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def _refuse(self, _: Tensor) -> None:
        raise RuntimeError(
            "torchlass: a quantised weight cannot be changed, as merging an adapter would. Call "
            "torchlass.revert(model) first."
        )

    data = property(Tensor.detach, _refuse)


class QuantizedLinear(nn.Linear):
    """What `quantize` and `convert` make of an `nn.Linear`."""

    bits: int

    def packed(self) -> PackedWeight:
        return stored(self, "weight", self.bits, self.in_features)

    def __getattr__(self, name: str) -> Any:
        """Other libraries ask a layer's weight for its dtype, device and shape."""
        if name == "weight" and "weight_packed" in self._parameters:
            weight = self.packed()
            return weight.decoded(weight.scales.dtype).as_subclass(_Decoded)
        return super().__getattr__(name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        if "weight" in self._parameters:
            self.weight.data = self.packed().values
        return self

    def forward(self, input: Tensor) -> Tensor:
        return run_layer(input, Layer(self.packed(), self._parameters["bias"]))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {describe(self.packed())}"


def describe(weight: PackedWeight) -> str:
    kind = "fp8" if weight.values.is_floating_point() else f"int{weight.bits}"
    groups = weight.scales.size(-1)
    scales = f"groups of {weight.depth // groups}" if groups > 1 else "a scale for each output"
    return f"{kind} with {scales}" + " and zero points" * (weight.zero_points is not None)
