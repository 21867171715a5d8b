"""The 4-bit layers of bitsandbytes. Their weights stay the library's, and are read in place."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._convert.classes import encoding_of
from .._convert.registry import Encoding, LayerKind, Library
from .._ops.block.linears import frozen_linear
from .._ops.block.nodes import autocast_dtype
from .._runtime.recomputation import as_in_forward
from .._runtime.routing import KERNEL_DTYPES, announce_fallback, fallback_reason, is_plain
from .._weights.codebook import CODEBOOK, SCALES_IN_BLOCK, TABLES, CodebookWeight
from .._weights.format import Layer

# The last two only choose the table.
_CLASSES = "Linear4bit", "LinearFP4", "LinearNF4"
_BLOCKS = 32, 64, 128, 256, 512, 1024, 2048, 4096


def _weight_of(layer: Any) -> CodebookWeight:
    weight = layer._parameters["weight"]
    state = weight.quant_state
    outer: tuple[Any, Any, Any] = None, None, None
    if state.nested:
        outer = state.state2.absmax, state.state2.code, state.offset
    sizes = state.blocksize, layer.in_features, 0, layer.out_features
    # This gives a plain tensor, where the parameter is of the library's own class.
    values = weight.detach()
    return CodebookWeight(values, state.absmax, *outer, TABLES.index(state.quant_type), *sizes)


def _holders_of(layer: Any) -> list[Any]:
    weight = layer._parameters.get("weight")
    state = getattr(weight, "quant_state", None)
    if state is None:
        return []
    return [weight, state, state.state2] if state.nested else [weight, state]


def _obstacle(layer: Any) -> str | None:
    weight = layer._parameters.get("weight")
    state = getattr(weight, "quant_state", None)
    if state is None or not (type(weight).__name__ == "Params4bit" or is_plain(weight)):
        return "its weight is not quantised yet, or is sharded or offloaded"
    if getattr(state, "packing_format_for_cpu", False):
        return "bitsandbytes has repacked its weight for the CPU"
    if state.quant_type not in TABLES or state.blocksize not in _BLOCKS:
        return f"its weight is {state.quant_type} in blocks of {state.blocksize}"
    if state.nested and (state.state2.nested or state.state2.blocksize != SCALES_IN_BLOCK):
        return f"its scales are not quantised once, in blocks of {SCALES_IN_BLOCK}"
    if (
        state.shape != (layer.out_features, layer.in_features)
        or not _weight_of(layer).has_exact_sizes()
    ):
        return "its quant_state does not match its weight"
    if not layer.compute_type_is_set:
        return "its first call has yet to choose its compute_dtype"
    if layer.compute_dtype is not None and layer.compute_dtype not in KERNEL_DTYPES:
        return f"its compute_dtype is {layer.compute_dtype}"
    return None


def _describe(layer: Any) -> str:
    state = layer.weight.quant_state
    scales = " and quantised scales" if state.nested else ""
    return f"{state.quant_type} with blocks of {state.blocksize}{scales}"


def _forward(self: Any, x: Tensor) -> Any:
    """A call that has no kernel goes to the library, since torch would save the decoded weight."""
    if reason := fallback_reason(x, self.bias):
        shape = self.out_features, self.in_features
        announce_fallback(reason, x, torch.empty(shape, device="meta"), is_weight=True)
    is_left = reason or _obstacle(self) or x.numel() == 0 or x.shape[-1:] != (self.in_features,)
    # The library's forward may remove an obstacle, and a recomputation must save what forward did.
    if as_in_forward(self, bool(is_left)):
        return self._stock_class.forward(self, x)
    input = x.to(autocast_dtype(x) or self.compute_dtype or x.dtype)
    return frozen_linear(input, CODEBOOK, Layer(_weight_of(self), self.bias)).to(x.dtype)


_ENCODING = Encoding(
    CODEBOOK, _weight_of, _describe, _obstacle, _holders_of, compute_dtype="compute_dtype"
)
_KIND = LayerKind(encoding=_ENCODING, forward=_forward)


class Bitsandbytes(Library):
    def layer_kinds(self) -> dict[type[nn.Module], LayerKind]:
        source = sys.modules.get("bitsandbytes.nn.modules")
        return {getattr(source, name): _KIND for name in _CLASSES if hasattr(source, name)}

    def advice(self, model: nn.Module) -> Iterator[str]:
        """Reports a `compute_dtype` that prevents fusion. The embeddings give the inputs' dtype."""
        modules: list[Any] = list(model.modules())
        table = next((x.weight for x in modules if type(x) is nn.Embedding), None)
        if table is None or autocast_dtype(table):
            return
        dtypes = {x.compute_dtype for x in modules if encoding_of(x) is _ENCODING}
        for dtype in dtypes - {None, table.dtype}:
            yield (
                f"not fused (its 4-bit layers), as they compute in {dtype} "
                f"while it is {table.dtype}, and autocast is off"
            )
