"""The classes that conversion gives to modules, and how a module changes class."""

import copy
import functools
import operator
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.utils import parametrize

from .._nn.linear import Linear
from .._nn.quantized import QuantizedLinear
from .._ops.block.encoded import run_layer
from .._ops.block.layers import Layer
from .._ops.fp8.selection import wants_fp8
from .._ops.linear import addmm, linear
from .encodings import FP8, fp8_layer_class
from .wrapping import forward_setters, in_place_of


class _CallOnLoad:
    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.call


class Converted(nn.Module):
    """The first base of each class that is derived from a model's own."""

    _stock_class: ClassVar[type[nn.Module]]
    # What the stock forward was found to compute, that forward, and the one that replaces it.
    _fusion: ClassVar[Any]
    _stock_forward: ClassVar[Any]
    _fused_forward: ClassVar[Any]
    _has_own_call: ClassVar[bool]
    # `convert` itself, which puts itself here since it is built on this module.
    _convert: ClassVar[Callable[..., Any]]
    # What it needs to be told to give this class again.
    _convert_options: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        """Hides the class from the stock one's hook, which may register it or wrap its forward."""
        # A `__deepcopy__` would also be found through a wrapper that passes on unknown attributes,
        # as PEFT's does, whose copy would then be the bare model.
        if not hasattr(cls, "__deepcopy__"):
            vars(copy)["_deepcopy_dispatch"][cls] = Converted._deep_copy

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A pickle holds the stock module and a call of `convert`, so it names nothing private."""
        # As a filter, `is_` refuses every layer. Those that were converted see to themselves.
        layer_filter = operator.is_ if self._modules else None
        options = self._convert_options | {"module_filter_fn": layer_filter}
        steps = (
            _CallOnLoad(operator.methodcaller("__setstate__", self.__getstate__()), self),
            _CallOnLoad(functools.partial(Converted._convert, **options), self),
        )
        # The steps come as state, after the object exists, so that it can be part of a cycle.
        # Loading them does the work, which leaves nothing for the state setter, `is_`.
        return object.__new__, (self._stock_class,), steps, None, None, operator.is_

    def __copy__(self) -> "Converted":
        twin = object.__new__(type(self))
        twin.__setstate__(self.__getstate__())
        return twin

    def _deep_copy(self, memo: dict[int, Any]) -> "Converted":
        twin = memo[id(self)] = object.__new__(type(self))
        # Not self.__getstate__, which a parametrised module refuses.
        twin.__setstate__(copy.deepcopy(self._stock_class.__getstate__(self), memo))
        return twin


def _derive(
    stock: type[nn.Module], fusion: Any, forward: Callable[..., Any], **more: Any
) -> type[nn.Module]:
    members = {"forward": forward, "_fused_forward": forward, "_fusion": fusion}
    members |= {"_stock_class": stock, "_stock_forward": stock.forward, **more}
    members["_has_own_call"] = stock.__call__ is not nn.Module.__call__
    # The name stays, because wrapping and placement policies match on it.
    return type(stock.__name__, (Converted, stock), members)


def conv1d_class() -> type[nn.Module] | None:
    """GPT-2's layer. No model can hold one unless transformers is already imported."""
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def layer_classes() -> tuple[type[nn.Module] | None, ...]:
    """The second is `nn.MultiheadAttention`'s, and differs only in its name."""
    return nn.Linear, NonDynamicallyQuantizableLinear, conv1d_class(), fp8_layer_class()


LAYER = "a linear layer"


def _conv1d_forward(self: Any, x: Tensor) -> Tensor:
    weight, bias = self.weight, self.bias
    fp8 = wants_fp8(self, x)
    if bias is None or fp8 or type(weight).__name__ == "DTensor":
        return linear(x, weight.t(), bias, fp8=fp8)
    # Backward must save the parameter itself: a view would pin the memory that ZeRO-3 lends it.
    return addmm(bias, x.reshape(-1, x.size(-1)), weight).view(*x.shape[:-1], weight.size(1))


def _linear_forward(self: Any, input: Tensor) -> Tensor:
    return linear(input, self.weight, self.bias, fp8=wants_fp8(self, input))


def _encoded_forward(self: Any, input: Tensor) -> Any:
    if self._encoding.obstacle(self):
        return self._stock_class.forward(self, input)
    return run_layer(input, Layer(self._encoding.weight_of(self), self.bias))


@functools.cache
def layer_class(stock: type[nn.Module]) -> type[nn.Module]:
    if stock is nn.Linear:
        return Linear
    forward = _linear_forward if issubclass(stock, nn.Linear) else _conv1d_forward
    members: dict[str, Any] = {"__module__": stock.__module__}
    if stock is fp8_layer_class():
        forward, members["_encoding"] = _encoded_forward, FP8
    return _derive(stock, LAYER, in_place_of(stock.forward)(forward), **members)


_fused_classes: list[tuple[tuple[Any, ...], type[nn.Module]]] = []


def fused_class(
    stock: type[nn.Module], make_forward: Callable[..., Any], fusion: Any, **members: Any
) -> type[nn.Module]:
    """Equal blocks share a class, and so share their compiled code."""
    key = stock, stock.forward, fusion
    for known, fused in _fused_classes:
        if known == key:
            return fused
    fused = _derive(stock, fusion, make_forward(stock, fusion), **members)
    _fused_classes.append((key, fused))
    return fused


def stock_class(kind: type) -> Any:
    return nn.Linear if kind in (Linear, QuantizedLinear) else vars(kind).get("_stock_class", kind)


def is_converted_layer(module: nn.Module) -> bool:
    kind = type(module)
    return kind is not stock_class(kind) and stock_class(kind) in layer_classes()


def class_owner(module: nn.Module) -> str | None:
    """The part of torch that has put a class of its own on this module, if one has."""
    if parametrize.is_parametrized(module):
        return "a parametrisation"
    bases = {base.__name__ for base in type(module).__mro__ if base.__module__.startswith("torch.")}
    return "FSDP2" if "FSDPModule" in bases else "replicate" if "DDP" in bases else None


def reverted_class(module: nn.Module) -> type[nn.Module]:
    """Keeps the class of a `class_owner` on top, but over the stock class."""

    def rebuild(kind: type) -> Any:
        if stock_class(kind) is not kind:
            return stock_class(kind)
        if not kind.__name__.startswith(("Parametrized", "FSDP", "DDP", "Replicate")):
            return kind
        bases = tuple(map(rebuild, kind.__bases__))
        return kind if bases == kind.__bases__ else type(kind.__name__, bases, dict(vars(kind)))

    reverted: type[nn.Module] = (rebuild if class_owner(module) else stock_class)(type(module))
    return reverted


def change_class(module: nn.Module, kind: type[nn.Module]) -> None:
    setters = forward_setters(module)
    module.__class__ = kind
    for setter in setters:
        setter(MethodType(kind.forward, module))
