"""The backward GEMMs of layers that share an input, for every format that has 16-bit gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.native import binding
from .format import Backward, Layer, Saved, Settings, as_layer

# A weight's gradient of no more elements has too few tiles for the chip, so it shares a launch.
MOST_OF_SMALLEST = 2**21
# That launch cannot split K finely enough for fewer in all, nor even out the waves of more.
FEWEST_TOGETHER, MOST_TOGETHER = 2**19, 2**23
_NOTHING = Layer(None, scale=None)


def gemm(a: Tensor, b: Tensor, config: str, alpha: float = 1.0) -> Tensor:
    product: Tensor = binding.gemm(a, b, None, None, alpha, 1.0, False, config, False, False)
    return product


def sum_of_products(
    operands: list[Tensor], bias: Tensor | None, addend: Tensor | None, config: str
) -> Tensor:
    """The operands are a and b, and then each further b and a. A float32 addend is not rounded."""
    is_float = addend is not None and addend.dtype is torch.float32
    if len(operands) == 2:
        options = 1.0, 1.0, is_float, config, False, False
        total: Tensor = binding.gemm(*operands, bias, addend, *options)
        return total
    family = "adapted_float_linear" if is_float else "products"
    totals: list[Tensor] = binding.gemm_fused(
        family, operands, [bias], [], [addend], "", [], 1, False, config
    )
    return totals[0]


def joined(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat(list(tensors), dim) if len(tensors) > 1 else tensors[0]


def _is_transposed(weight: Tensor) -> bool:
    return weight.stride(1) != 1 and weight.stride(0) == 1


def _weight_gradient(grad: Tensor, input: Tensor, dtype: torch.dtype) -> Tensor:
    found: Tensor = binding.layer_gradients(grad, input, dtype, None, False)[0]
    return found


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
        self.grad_lows = {
            i: gemm(grad, layers[i].up.t(), settings.config, layers[i].scale)
            for i, grad in self.grads.items()
            if layers[i].up is not None
        }
        # These adapters read the layers' own input, so one GEMM serves them all.
        self.sharing = [i for i in self.grad_lows if layers[i].dropped is None]
        self.grad_shared: Any = None
        if self.sharing:
            self.grad_shared = joined([self.grad_lows[i] for i in self.sharing], -1)

    def _input_operands(self) -> list[Tensor]:
        """Their products add up to the input's gradient."""
        operands = []
        for i, grad in self.grads.items():
            operands += [self.layers[i].weight.t(), grad]
        if self.sharing:
            downs = joined([self.layers[i].down for i in self.sharing], 0)
            operands += [downs.t(), self.grad_shared]
        return [operands[1], operands[0], *operands[2:]]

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
        if len(self.grads) == 2 and not self.sharing:
            # This family runs on every GPU and has a float32 output, but takes no addend.
            total = torch.ops.torchlass.gemm_fused.default(
                "pair", operands, [], [], [], "", [], 1, is_float, False, config
            )[0]
        else:
            total = sum_of_products(operands, None, None, config)
        return total if addend is None else addend + total

    def _weights_together(self, input: Tensor) -> list[Tensor] | None:
        """All their gradients from one launch, if that pays. It sums no bias's on its way."""
        if not (1 < len(self.layers) == len(self.grads) and self.settings.has_every_family):
            return None
        weights, dtypes = [x.weight for x in self.layers], {x.weight for x in self.wanted}
        if len(dtypes) > 1 or None in dtypes or any(wanted.bias for wanted in self.wanted):
            return None
        sizes = [weight.numel() for weight in weights]
        if (
            min(sizes) > MOST_OF_SMALLEST
            or not FEWEST_TOGETHER <= sum(sizes) <= MOST_TOGETHER
            or any(map(_is_transposed, weights))
        ):
            return None
        first, *others = self.grads.values()
        operands = [x.reshape(-1, x.size(-1)).t() for x in (first, input, *others)]
        found: list[Tensor] = torch.ops.torchlass.gemm_fused.default(
            "weight_gradients", operands, [], [], [], "", [], 1, torch.float32 in dtypes, False, ""
        )
        return found

    def _shared_downs(self, input: Tensor) -> dict[int, Tensor]:
        dtypes = {self.wanted[i].down for i in self.sharing} - {None}
        if not dtypes:
            return {}
        dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        ranks = [self.layers[i].down.size(0) for i in self.sharing]
        parts = _weight_gradient(self.grad_shared, input, dtype).split(ranks)
        return {i: part for i, part in zip(self.sharing, parts, strict=True) if self.wanted[i].down}

    def grad_layers(self, input: Saved, saved: Saved) -> list[Layer]:
        rows: Any = input[0]
        low: Any = saved[0]
        together = self._weights_together(rows)
        downs = self._shared_downs(rows) if self.sharing else {}
        found, end = [], 0
        for i, (layer, wanted) in enumerate(zip(self.layers, self.wanted, strict=True)):
            start, end = end, end + (0 if layer.up is None else layer.up.size(1))
            if (grad := self.grads.get(i)) is None:
                found.append(_NOTHING)
                continue
            weight = bias = up = dropped = None
            if together:
                weight = together[i]
            elif wanted.weight or wanted.bias:
                # A float32 gradient is given unrounded, so that the bias's sum can use all of it.
                weight, bias = binding.layer_gradients(
                    self.unrounded[i] if wanted.bias else grad,
                    grad if rows is None else rows,
                    wanted.weight,
                    wanted.bias,
                    bool(wanted.weight) and _is_transposed(layer.weight),
                )
            if wanted.up:
                up = _weight_gradient(grad, low[..., start:end], wanted.up)
            if wanted.down and layer.dropped is not None:
                downs[i] = _weight_gradient(self.grad_lows[i], layer.dropped, wanted.down)
            if wanted.dropped:
                dropped = gemm(self.grad_lows[i], layer.down.t(), self.settings.config)
            found.append(as_layer((weight, bias, downs.get(i), up, dropped, None)))
        return found

    def through_activation(
        self, first: Sequence[Layer], wanted: Sequence[Layer], wants_input: bool, saved: Saved
    ) -> tuple[Backward | None, Saved]:
        _, hidden, *pre = saved
        if not pre:
            return None, (hidden,)
        settings, (last,) = self.settings, self.wanted
        family = "adapted_" * bool(self.sharing) + ("gated" if len(pre) > 1 else "activation")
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
