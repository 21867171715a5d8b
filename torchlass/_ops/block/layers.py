"""Linear layers with low-rank adapters, and the GEMMs of those that share an input."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._plan.planner import has_every_family
from ..._runtime.native import binding
from ..._runtime.ownership import private
from ..linear import linear
from .nodes import Gradients, autocast_dtype

LAYERS_SCHEMA = "Tensor?[] layers, float[] scales"
TENSORS_PER_LAYER = 5
# A weight's gradient of no more elements has too few tiles for the chip, so it shares a launch.
MOST_OF_SMALLEST = 2**21
# That launch cannot split K finely enough for fewer in all, nor even out the waves of more.
FEWEST_TOGETHER, MOST_TOGETHER = 2**19, 2**23


def adapter_dtype(input: Tensor, down: Tensor) -> torch.dtype:
    """What an adapter multiplies in. Its small gradients would underflow in a model's float16."""
    return autocast_dtype(input) or (down.dtype if input.dtype is torch.float16 else input.dtype)


class Layer(NamedTuple):
    """`x @ weight.T + bias + scale * x @ down.T @ up.T`. Dropout gives the adapter its own x."""

    # A tensor, but for the functions of `encoded`.
    weight: Any
    bias: Tensor | None = None
    down: Any = None
    up: Any = None
    dropped: Tensor | None = None
    scale: float = 1.0

    def rows(self, widths: Sequence[int]) -> list["Layer"]:
        """The layers that make up a packed one."""
        absent = [None] * len(widths)
        weights, biases, ups = (
            absent if t is None else t.split(widths) for t in (self.weight, self.bias, self.up)
        )
        parts: Any = zip(weights, biases, ups, strict=True)
        return [self._replace(weight=weight, bias=bias, up=up) for weight, bias, up in parts]

    def adapter(self, input: Tensor, residual: Tensor | None) -> Tensor | None:
        """The residual, plus the adapter's result if there is one."""
        if self.down is None:
            return residual
        own = input if self.dropped is None else self.dropped
        dtype = adapter_dtype(input, self.down)
        own = private(own) if own is input and own.dtype is dtype else own.to(dtype)
        low = linear(own, self.down.to(dtype)) * self.scale
        if dtype is (autocast_dtype(input) or input.dtype):
            return linear(low, self.up.to(dtype), residual=residual)
        result = linear(low, self.up).to(input.dtype)
        return result if residual is None else result + residual

    def composed(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        """By calls of `linear`, which runs anywhere and can be differentiated again."""
        return linear(input, self.weight, self.bias, residual=self.adapter(input, residual))

    def to(self, dtype: torch.dtype) -> "Layer":
        return Layer._make((*(t if t is None else t.to(dtype) for t in self[:-1]), self.scale))


def has_adapter_on_input(layers: Sequence[Layer]) -> bool:
    """A node then saves the input, where PEFT may save only a cast of it."""
    return any([layer.down is not None and layer.dropped is None for layer in layers])


def tensors_of(layers: Sequence[Layer]) -> list[Any]:
    return [tensor for layer in layers for tensor in layer[:-1]]


def scales_of(layers: Sequence[Layer]) -> list[float]:
    return [layer.scale for layer in layers]


def unflatten(tensors: Sequence[Any], scales: Sequence[float]) -> list[Layer]:
    size = TENSORS_PER_LAYER
    return [
        Layer._make((*tensors[size * i : size * i + size], scale)) for i, scale in enumerate(scales)
    ]


def in_dtype(layers: Sequence[Layer], dtype: torch.dtype) -> tuple[Sequence[Layer], Sequence[Any]]:
    """Also the copies that it made, outside autograd, for a node to save. Autocast caches them."""
    for weight, bias, down, *_ in layers:
        if (
            weight.dtype is not dtype
            or down is not None
            or (bias is not None and bias.dtype is not dtype)
        ):
            copies = binding.weight_copies(tensors := tensors_of(layers), dtype)
            return with_copies(tensors, copies, scales_of(layers)), copies
    return layers, ()


def copies_or_originals(tensors: Sequence[Any], copies: Sequence[Any]) -> list[Any]:
    return [t if c is None else c for t, c in zip(tensors, copies, strict=True)]


def with_copies(
    tensors: Sequence[Any], copies: Sequence[Any], scales: Sequence[float]
) -> list[Layer]:
    return unflatten(copies_or_originals(tensors, copies) if copies else tensors, scales)


def node_dtype(input: Tensor, layers: Sequence[Layer]) -> torch.dtype | None:
    """What a node would multiply in. None if the layers have to be composed."""
    autocast = autocast_dtype(input)
    dtype = autocast or input.dtype
    for weight, bias, down, *_ in layers:
        if down is not None and adapter_dtype(input, down) is not dtype:
            return None
        if weight.numel() == 0 or not (autocast or weight.dtype is dtype):
            return None
        if bias is not None and not (autocast or bias.dtype is dtype):
            return None
    has_kernels = dtype is not torch.float32 and has_every_family(input.get_device())
    return dtype if has_kernels and input.numel() > 0 else None


def _gemm(a: Tensor, b: Tensor, config: str, alpha: float = 1.0) -> Tensor:
    product: Tensor = binding.gemm(a, b, None, None, alpha, 1.0, False, config, False, False)
    return product


def sum_of_products(
    operands: list[Tensor], bias: Tensor | None, addend: Tensor | None, config: str
) -> Tensor:
    """The operands are a and b, and then each further b and a."""
    is_float = addend is not None and addend.dtype is torch.float32
    if len(operands) == 2:
        total: Tensor = binding.gemm(
            *operands, bias, addend, 1.0, 1.0, is_float, config, False, False
        )
    else:
        family = "adapted_float_linear" if is_float else "products"
        total = binding.gemm_fused(
            family, operands, [bias], [], [addend], "", [], 1, False, config
        )[0]
    return total


def _joined(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat(list(tensors), dim) if len(tensors) > 1 else tensors[0]


def forward_operands(input: Tensor, layers: Sequence[Layer], config: str) -> list[Tensor]:
    """The adapters are one more segment along K. Its a, which comes last, has all their ranks."""
    operands, adapted = [input], []
    for layer in layers:
        operands.append(layer.weight)
        if layer.down is not None:
            adapted.append(layer)
    if not adapted:
        return operands
    if all(layer.dropped is None and layer.scale == adapted[0].scale for layer in adapted):
        lows = [
            _gemm(input, _joined([layer.down for layer in adapted], 0), config, adapted[0].scale)
        ]
    else:
        lows = [
            _gemm(input if a.dropped is None else a.dropped, a.down, config, a.scale)
            for a in adapted
        ]
    ups = [
        input.new_empty(layer.weight.size(0), 0) if layer.up is None else layer.up
        for layer in layers
    ]
    if len(ups) > 1:
        ups = list(torch.block_diag(*ups).split([up.size(0) for up in ups]))
    return [*operands, *ups, _joined(lows, -1)]


def low_rank_of(operands: Sequence[Tensor], layers: Sequence[Layer]) -> Tensor | None:
    return operands[-1] if len(operands) > 1 + len(layers) else None


class Backward:
    """Of layers that share an input, given each output's gradient in the dtype of the GEMMs."""

    def __init__(
        self, layers: Sequence[Layer], grads: Sequence[Tensor | None], config: str
    ) -> None:
        self.layers, self.config = layers, config
        self.grads = {i: grad for i, grad in enumerate(grads) if grad is not None}
        self.of_lows = {
            i: _gemm(grad, layers[i].up.t(), config, layers[i].scale)
            for i, grad in self.grads.items()
            if layers[i].up is not None
        }
        # These adapters read the layers' own input, so one GEMM serves them all.
        self.sharing = [i for i in self.of_lows if layers[i].dropped is None]
        self.of_shared: Any = (
            _joined([self.of_lows[i] for i in self.sharing], -1) if self.sharing else None
        )

    def input_operands(self) -> list[Tensor]:
        """Their products add up to the input's gradient."""
        pairs = [(self.layers[i].weight.t(), grad) for i, grad in self.grads.items()]
        if self.sharing:
            pairs.append(
                (_joined([self.layers[i].down for i in self.sharing], 0).t(), self.of_shared)
            )
        return [*pairs[0][::-1], *(tensor for pair in pairs[1:] for tensor in pair)]

    def _weights_together(self, input: Any, dtypes: Sequence[Any]) -> list[Tensor] | None:
        """All their gradients from one launch, if that pays. It sums no bias's on its way."""
        weights, wanted = [layer.weight for layer in self.layers], set(dtypes[::TENSORS_PER_LAYER])
        sizes = [weight.numel() for weight in weights]
        if (
            not 1 < len(weights) == len(self.grads)
            or min(sizes) > MOST_OF_SMALLEST
            or not FEWEST_TOGETHER <= sum(sizes) <= MOST_TOGETHER
            or len(wanted) > 1
            or None in wanted
            or any(dtypes[1::TENSORS_PER_LAYER])
            or any(map(_is_transposed, weights))
        ):
            return None
        first, *others = self.grads.values()
        operands = [x.reshape(-1, x.size(-1)).t() for x in (first, input, *others)]
        is_float = torch.float32 in wanted
        found: list[Tensor] = torch.ops.torchlass.gemm_fused.default(
            "weight_gradients", operands, [], [], [], "", [], 1, is_float, False, ""
        )
        return found

    def of_layers(self, input: Any, low: Any, dtypes: Sequence[torch.dtype | None]) -> Gradients:
        """In the order of `tensors_of`, as are the dtypes, which say what is wanted."""
        found: Gradients = [None] * len(dtypes)
        first_rank, together = 0, self._weights_together(input, dtypes)
        for i, layer in enumerate(self.layers):
            weight, bias, down, up, dropped = range(
                TENSORS_PER_LAYER * i, TENSORS_PER_LAYER * (i + 1)
            )
            rank = 0 if layer.up is None else layer.up.size(1)
            first_rank += rank
            if (grad := self.grads.get(i)) is None:
                continue
            if together:
                found[weight] = together[i]
            elif dtypes[weight] or dtypes[bias]:
                found[weight], found[bias] = binding.layer_gradients(
                    grad,
                    grad if input is None else input,
                    dtypes[weight],
                    dtypes[bias],
                    _is_transposed(layer.weight),
                )
            if dtypes[up]:
                found[up] = weight_gradient(
                    grad, low[..., first_rank - rank : first_rank], dtypes[up]
                )
            if dtypes[down] and layer.dropped is not None:
                found[down] = weight_gradient(self.of_lows[i], layer.dropped, dtypes[down])
            if dtypes[dropped]:
                found[dropped] = _gemm(self.of_lows[i], layer.down.t(), self.config)

        downs = [TENSORS_PER_LAYER * i + 2 for i in self.sharing]
        if wanted := {dtypes[down] for down in downs} - {None}:
            joined = weight_gradient(
                self.of_shared, input, wanted.pop() if len(wanted) == 1 else torch.float32
            )
            parts = joined.split([self.layers[i].down.size(0) for i in self.sharing])
            for down, part in zip(downs, parts, strict=True):
                found[down] = part if dtypes[down] else None
        return found


def _is_transposed(weight: Tensor) -> bool:
    return weight.stride(1) != 1 and weight.stride(0) == 1


def weight_gradient(
    grad: Tensor, input: Tensor, dtype: torch.dtype | None, like: Tensor | None = None
) -> Any:
    """None without a dtype. It lies as `like` does."""
    is_transposed = like is not None and _is_transposed(like)
    return dtype and binding.layer_gradients(grad, input, dtype, None, is_transposed)[0]
