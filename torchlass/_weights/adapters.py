"""The LoRA adapters of layers that share an input, run as one adapter that has all their ranks.

One launch rounds them to 16 bits and joins them (`csrc/torch/adapters.h`). Backward does that
again, so no copy is saved. `down` and `up` are LoRA's A and B. `low` is `input @ down.T` of the
joined adapter, in which each one has a slot of columns: its rank, rounded up to a multiple of 8.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.native import binding
from .format import ABSENT, Layer, Settings
from .products import gemm, joined, sum_of_products


def _slots(layers: Sequence[Layer]) -> list[int]:
    return [(rank := layer.down.size(0)) + -rank % 8 for layer in layers]


def adapter_operands(input: Tensor, layers: Sequence[Layer], settings: Settings) -> list[Tensor]:
    """Each layer's scaled `up`, and then `low`. That layer's adapter adds `low @ up.T`."""
    downs, ups, scales, drops = [], [], [], False
    for weight, _, down, up, dropped, scale in layers:
        downs.append(input.new_empty(0, input.size(-1)) if down is None else down)
        ups.append(input.new_empty(weight.size(0), 0) if up is None else up)
        scales.append(1.0 if up is None else scale)
        drops = drops or dropped is not None
    down, *ups = binding.join_adapters(downs, ups, scales, settings.dtype)
    if not drops:
        return [*ups, gemm(input, down, settings.config)]
    adapted = [layer for layer in layers if layer.down is not None]
    lows = [
        gemm(input if layer.dropped is None else layer.dropped, own, settings.config)
        for layer, own in zip(adapted, down.split(_slots(adapted)), strict=True)
    ]
    return [*ups, joined(lows, -1)]


class AdapterBackward:
    def __init__(
        self, layers: dict[int, Layer], grads: dict[int, Tensor], settings: Settings
    ) -> None:
        """Both dicts are keyed by layer index. At least one of `layers` must be in `grads`."""
        self.layers, self.grads, self.config = layers, grads, settings.config
        _, _, downs, self.ups, dropped, self.scales = zip(*layers.values(), strict=True)
        down, *ups = binding.join_adapters(downs, self.ups, self.scales, settings.dtype)
        operands = []
        for i, up in zip(layers, ups, strict=True):
            if i in grads:
                operands += [up.t(), grads[i]]
        operands[:2] = operands[1::-1]
        self.grad_low = sum_of_products(operands, None, None, self.config)
        # With dropout: each adapter's down, and its part of that gradient.
        self.apart: dict[int, tuple[Tensor, Tensor]] = {}
        # `[b, a]`, where `a @ b.T` is the adapters' part of the input's gradient.
        self.to_input = [down.t(), self.grad_low]
        if set(map(type, dropped)) != ABSENT:
            slots = _slots([*layers.values()])
            parts = zip(down.split(slots), self.grad_low.split(slots, -1), strict=True)
            self.apart, self.to_input = dict(zip(layers, parts, strict=True)), []
            if sharing := [self.apart[i] for i, x in layers.items() if x.dropped is None]:
                own_downs, own_grads = zip(*sharing, strict=True)
                self.to_input = [joined(own_downs, 0).t(), joined(own_grads, -1)]

    def _of_down(self, input: Tensor) -> Tensor:
        if not self.apart:
            found: Tensor = binding.weight_gradients([self.grad_low], input, True)[0]
            return found
        inputs = (input if x.dropped is None else x.dropped for x in self.layers.values())
        pairs = zip(self.apart.values(), inputs, strict=True)
        return joined([binding.weight_gradients([grad], x, True)[0] for (_, grad), x in pairs], 0)

    def gradients(
        self, input: Any, low: Tensor, wanted: Sequence[Layer], totals: Sequence[Layer]
    ) -> dict[int, tuple[Any, Any, Any]]:
        """The gradients of each layer's down, up and dropped input."""
        used = [i for i in self.layers if i in self.grads]
        of_down = self._of_down(input) if any([wanted[i].down for i in used]) else None
        of_ups = {i: self.grads[i] for i in used if wanted[i].up}
        if of_ups:
            products = binding.weight_gradients([*of_ups.values()], low, True)
            of_ups = dict(zip(of_ups, products, strict=True))
        sums: list[Tensor | None] = []
        own_totals: list[Tensor | None] = []
        dtypes: set[torch.dtype | None] = set()
        for i in self.layers:
            sums += [of_down if wanted[i].down and i in used else None, of_ups.get(i)]
            own_totals += totals[i][2:4]
            dtypes.update(wanted[i][2:4])
        dtypes.discard(None)
        dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        ranks = [up.size(1) for up in self.ups]
        parts = iter(binding.adapter_gradients(sums, ranks, self.scales, dtype, own_totals))
        found = {}
        for i in self.layers:
            dropped = None
            if wanted[i].dropped and i in used:
                down, grad = self.apart[i]
                dropped = gemm(grad, down.t(), self.config)
            found[i] = next(parts), next(parts), dropped
        return found
