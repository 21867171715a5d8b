"""The backward GEMMs of layers that share an input, for every format that has 16-bit gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.native import binding
from .adapters import AdapterBackward
from .format import Backward, Layer, Saved, Settings, as_layer
from .products import sum_of_products

# A weight's gradient of no more elements has too few tiles for the chip, so it shares a launch.
MOST_OF_SMALLEST = 2**21
# That launch cannot split K finely enough for fewer in all, nor even out the waves of more.
FEWEST_TOGETHER, MOST_TOGETHER = 2**19, 2**23
_NOTHING, _NO_ADAPTER = Layer(None, scale=None), (None, None, None)


def _is_transposed(weight: Tensor) -> bool:
    return weight.stride(1) != 1 and weight.stride(0) == 1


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
        """Their products add up to the input's gradient."""
        operands = []
        for i, grad in self.grads.items():
            operands += [self.layers[i].weight.t(), grad]
        return [operands[1], operands[0], *operands[2:], *self.to_input]

    def grad_input(self, dtype: torch.dtype, addend: Tensor | None) -> Tensor:
        operands, config = self._input_operands(), self.settings.config
        is_float = dtype is torch.float32 or (addend is not None and addend.dtype is torch.float32)
        if len(operands) == 2:
            if addend is not None and is_float:
                addend = addend.float()
            options = 1.0, 1.0, is_float, config, False, False
            total: Tensor = binding.gemm(*operands, None, addend, *options)
            return total
        if self.settings.has_every_family and not is_float:
            return sum_of_products(operands, None, addend, config)
        if len(self.grads) == 2 and not self.to_input:
            # Two segments run on every GPU.
            total = torch.ops.torchlass.gemm_fused.default(
                "products", operands, [], [], [], "", [], 1, is_float, False, config
            )[0]
        else:
            total = sum_of_products(operands, None, None, config)
        return total if addend is None else addend + total

    def _weights_together(self, input: Tensor) -> list[Tensor] | None:
        """All their gradients from one launch, if that pays. It sums no bias's on its way."""
        is_whole = 1 < len(self.layers) == len(self.grads) and self.wanted[0].weight
        if not (is_whole and self.settings.has_every_family):
            return None
        weights, dtypes = [x.weight for x in self.layers], {x.weight for x in self.wanted}
        if len(dtypes) > 1 or any(wanted.bias for wanted in self.wanted):
            return None
        sizes = [weight.numel() for weight in weights]
        if (
            min(sizes) > MOST_OF_SMALLEST
            or not FEWEST_TOGETHER <= sum(sizes) <= MOST_TOGETHER
            or any(map(_is_transposed, weights))
        ):
            return None
        grads, as_float = [*self.grads.values()], torch.float32 in dtypes
        found: list[Tensor] = binding.weight_gradients(grads, input, as_float)
        return found

    def grad_layers(self, input: Saved, saved: Saved, totals: Sequence[Layer]) -> list[Layer]:
        rows: Any = input[0]
        low: Any = saved[0]
        together = self._weights_together(rows)
        adapters = self.adapters.gradients(rows, low, self.wanted, totals) if self.adapters else {}
        found = [_NOTHING] * len(self.layers)
        for i, grad in self.grads.items():
            wanted, weight, bias = self.wanted[i], None, None
            if together:
                weight = together[i]
            elif wanted.weight or wanted.bias:
                # A float32 gradient is given unrounded, so that the bias's sum can use all of it.
                weight, bias = binding.layer_gradients(
                    self.unrounded[i] if wanted.bias else grad,
                    grad if rows is None else rows,
                    wanted.weight,
                    wanted.bias,
                    bool(wanted.weight) and _is_transposed(self.layers[i].weight),
                    totals[i].weight,
                )
            found[i] = as_layer((weight, bias, *adapters.get(i, _NO_ADAPTER), None))
        return found

    def through_activation(
        self, first: Sequence[Layer], wanted: Sequence[Layer], wants_input: bool, saved: Saved
    ) -> tuple[Backward | None, Saved]:
        _, hidden, *pre = saved
        if not pre:
            return None, (hidden,)
        settings, (last,) = self.settings, self.wanted
        family = "gated" if len(pre) > 1 else "activation"
        # The hidden layer was not kept. This GEMM writes it again, if a gradient reads it.
        count = len(pre) + bool(last.weight or last.down)
        operands = self._input_operands()
        outputs = binding.gemm_fused(
            f"{family}_gradient",
            operands,
            [],
            [],
            pre,
            settings.activation,
            [],
            count,
            True,
            settings.config,
        )
        hidden = outputs.pop() if count > len(pre) else None
        return DenseBackward(first, outputs, wanted, settings), (hidden,)
