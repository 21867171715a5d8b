"""The base of formats whose weights are stored in few bits, and get no gradient.

A weight is a named tuple with its tensors first, and with `size`, `split` and `decoded(dtype)`.
With no more than that, every call decodes it and runs the dense kernels. A format adds `launch`,
and perhaps `activate` and `few_rows`, for the calls that it has kernels for. Backward decodes
afresh, so no wide copy is kept. Only `before_backward` lets a format save one.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.activations import activated
from .adapters import adapter_operands
from .dense import DENSE, Dense
from .format import Keep, Layer, NormArguments, Rotating, Saved, Settings
from .products import sum_of_products


class _ThreadState(threading.local):
    is_before_backward = False


this_thread = _ThreadState()


@contextlib.contextmanager
def before_backward() -> Iterator[None]:
    """Marks a block's recomputation. Backward follows at once, so decoded weights may be saved."""
    outer, this_thread.is_before_backward = this_thread.is_before_backward, True
    try:
        yield
    finally:
        this_thread.is_before_backward = outer


class _LazyWeight:
    """A weight in backward, which is decoded only when a GEMM reads it."""

    def __init__(self, weight: Any, dtype: torch.dtype) -> None:
        self.weight, self.dtype = weight, dtype

    def t(self) -> Any:
        return self.weight.decoded(self.dtype).t()


def _cast(layer: Layer, weight: Any, dtype: torch.dtype) -> Layer:
    bias, dropped = (t if t is None else t.to(dtype) for t in (layer.bias, layer.dropped))
    return Layer(weight, bias, layer.down, layer.up, dropped, layer.scale)


class Frozen(Dense):
    weight_class: Any
    tensor_count: int
    has_few_rows = False

    def has_kernels(self, input: Tensor, settings: Settings) -> bool:
        return False

    def multiply(
        self, input: Tensor, layers: Sequence[Layer], residual: Tensor | None, settings: Settings
    ) -> Sequence[Tensor]:
        """Each layer's output without its adapter, for a call that `has_kernels`."""
        if residual is not None and residual.dtype is torch.float32:
            return [self.multiply(input, layers, None, settings)[0] + residual]
        if outputs := self.launch(input, layers, residual, settings):
            return outputs
        if len(layers) > 1:
            return [self.multiply(input, [layer], None, settings)[0] for layer in layers]
        dense = Layer(layers[0].weight.decoded(settings.dtype), layers[0].bias)
        return DENSE.project(input, [dense], residual, settings)[0]

    def launch(
        self, input: Tensor, layers: Sequence[Layer], residual: Tensor | None, settings: Settings
    ) -> Sequence[Tensor] | None:
        """`multiply` in one launch, or None if no kernel takes it. The residual is not float32."""
        return None

    def decoded(self, weight: Any, dtype: torch.dtype) -> Tensor:
        found: Tensor = weight.decoded(dtype)
        return found

    def flatten(self, weight: Any) -> tuple[Sequence[Tensor | None], Sequence[int]]:
        return weight[: self.tensor_count], weight[self.tensor_count :]

    def unflatten(self, tensors: Sequence[Tensor | None], sizes: Sequence[int]) -> Any:
        return self.weight_class(*tensors, *sizes)

    def load(self, layers: Sequence[Layer], settings: Settings) -> tuple[Sequence[Layer], Saved]:
        for _, bias, _, _, dropped, _ in layers:
            if dropped is not None or (bias is not None and bias.dtype is not settings.dtype):
                return [_cast(layer, layer.weight, settings.dtype) for layer in layers], ()
        return layers, ()

    def reload(self, layers: Sequence[Layer], saved: Saved, settings: Settings) -> Sequence[Layer]:
        dtype = settings.dtype
        return [_cast(layer, _LazyWeight(layer.weight, dtype), dtype) for layer in layers]

    def _dense(self, layers: Sequence[Layer], settings: Settings) -> list[Layer]:
        if isinstance(layers[0].weight, Tensor):
            # `load` has decoded them.
            return [*layers]
        return [Layer(layer.weight.decoded(settings.dtype), *layer[1:]) for layer in layers]

    def project(
        self, operand: Any, layers: Sequence[Layer], residual: Tensor | None, settings: Settings
    ) -> tuple[Sequence[Tensor], Saved]:
        if not self.has_kernels(operand, settings):
            return DENSE.project(operand, self._dense(layers, settings), residual, settings)
        if all(layer.down is None for layer in layers):
            return self.multiply(operand, layers, residual, settings), (None,)
        # An adapter's result becomes its layer's residual.
        *ups, low = adapter_operands(operand, layers, settings)
        outputs: list[Tensor] = []
        for layer, up in zip(layers, ups, strict=True):
            addend = residual
            if layer.down is not None:
                addend = sum_of_products([low, up], None, residual, settings.config)
            outputs += self.multiply(operand, [layer], addend, settings)
        return outputs, (low,)

    def activate(
        self, operand: Any, layers: Sequence[Layer], last: Layer, settings: Settings, keep: Keep
    ) -> tuple[Any, Saved]:
        if not self.has_kernels(operand, settings):
            return DENSE.activate(operand, self._dense(layers, settings), last, settings, keep)
        pre, (low,) = self.project(operand, layers, None, settings)
        hidden = activated(settings.activation, pre)
        kept = pre if keep is Keep.PRE_ACTIVATIONS else ()
        return hidden, (low, hidden if keep is Keep.HIDDEN else None, *kept)

    def few_rows(
        self,
        input: Tensor,
        norm: NormArguments,
        layers: Sequence[Layer],
        activation: str,
        rotating: Rotating,
    ) -> Sequence[Tensor] | None:
        return None
