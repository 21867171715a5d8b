"""The backward GEMMs of layers that share an input, for every format that has 16-bit gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.native import binding
from .adapters import AdapterBackward
from .format import Backward, Layer, Saved, Settings, as_layer

# Weights' gradients share a launch if the smallest has at most this many elements, since alone it
# has too few tiles to fill the GPU.
MOST_OF_SMALLEST = 2**21
# Their total must be in this range. Below it, that launch cannot split K finely enough. Above it,
# the launch cannot even out its waves.
FEWEST_TOGETHER, MOST_TOGETHER = 2**19, 2**23
_NO_ADAPTER = None, None, None


def _is_transposed(weight: Tensor) -> bool:
    return weight.stride(1) != 1 and weight.stride(0) == 1


def may_join(layers: Sequence[Sequence[Any]]) -> bool:
    """Whether it pays to compute all their weights' gradients in one launch."""
    sizes = [layer[0].numel() for layer in layers]
    return bool(min(sizes) <= MOST_OF_SMALLEST and FEWEST_TOGETHER <= sum(sizes) <= MOST_TOGETHER)


class DenseBackward:
    def __init__(
        self,
        layers: Sequence[Layer],
        grads: Sequence[Tensor | None],
        wanted: Sequence[Layer],
        settings: Settings,
    ) -> None:
        self.layers, self.wanted, self.settings, self.unrounded = layers, wanted, settings, grads
        dtype = settings.dtype
        # By the layer's index. An output that nothing used has none.
        self.grads = {
            i: grad if grad.dtype is dtype else grad.to(dtype)
            for i, grad in enumerate(grads)
            if grad is not None
        }
        adapted = {i: layer for i, layer in enumerate(layers) if layer.up is not None}
        self.adapters, self.to_input = None, []
        if adapted and not adapted.keys().isdisjoint(self.grads):
            self.adapters = AdapterBackward(adapted, self.grads, settings)
            self.to_input = self.adapters.to_input

    def _input_operands(self) -> list[Tensor]:
        """The input's gradient as a sum of products, in the order that `sum_of_products` takes."""
        operands = []
        for i, grad in self.grads.items():
            operands += [self.layers[i].weight.t(), grad]
        return [operands[1], operands[0], *operands[2:], *self.to_input]

    def grad_input(self, dtype: torch.dtype, addend: Tensor | None) -> Tensor:
        total: Tensor = binding.input_gradient(
            self._input_operands(), bool(self.to_input), dtype, addend, self.settings.config
        )
        return total

    def _own_gradients(self, input: Any, totals: Sequence[Layer]) -> list[tuple[Any, Any]]:
        """The gradients of each layer's weight and bias."""
        if not any([wanted.weight or wanted.bias for wanted in self.wanted]):
            return [(None, None)] * len(self.layers)
        layers = []
        for i, (of_weight, of_bias, *_) in enumerate(self.wanted):
            grads = self.grads.get(i), self.unrounded[i]
            is_transposed = bool(of_weight) and _is_transposed(self.layers[i].weight)
            layers.append((*grads, of_weight, of_bias, is_transposed, totals[i].weight))
        is_several = len(layers) > 1 and self.wanted[0].weight is not None
        joins = is_several and self.settings.is_half and may_join(self.layers)
        found: list[tuple[Any, Any]] = binding.layer_gradients(layers, input, joins)
        return found

    def grad_layers(self, input: Saved, saved: Saved, totals: Sequence[Layer]) -> list[Layer]:
        rows: Any = input[0]
        low: Any = saved[0]
        adapters = self.adapters.gradients(rows, low, self.wanted, totals) if self.adapters else {}
        return [
            as_layer((*own, *adapters.get(i, _NO_ADAPTER), None))
            for i, own in enumerate(self._own_gradients(rows, totals))
        ]

    def through_activation(
        self, first: Sequence[Layer], wanted: Sequence[Layer], wants_input: bool, saved: Saved
    ) -> tuple[Backward | None, Saved]:
        _, hidden, *pre = saved
        if not pre:
            return None, (hidden,)
        settings, (last,) = self.settings, self.wanted
        wants_hidden = bool(last.weight or last.down)
        outputs = binding.through_activation(
            self._input_operands(), pre, settings.activation, wants_hidden, settings.config
        )
        hidden = outputs.pop() if wants_hidden else None
        return DenseBackward(first, outputs, wanted, settings), (hidden,)
