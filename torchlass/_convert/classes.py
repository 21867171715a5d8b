"""The classes that conversion gives to modules, and how a module changes class."""

import copy
import functools
import operator
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.utils import parametrize

from .._nn.fp8_selection import wants_fp8
from .._nn.linear import Linear
from .._nn.quantized import QuantizedLinear, describe
from .._ops.block.linears import frozen_linear
from .._ops.linear import addmm, linear
from .._weights.format import Layer
from .._weights.packed_format import PACKED
from .registry import LIBRARIES, Encoding, LayerKind
from .wrapping import class_forward, forward_setters, in_place_of, is_outermost

# The attribute in which a module keeps the plans that it has used lately.
PLANS = "_torchlass_plans"
_PACKED = Encoding(PACKED, QuantizedLinear.packed, lambda layer: describe(layer.packed()))


class _CallOnLoad:
    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.call


class Converted(nn.Module):
    """The first base of each class that is derived from a model's own."""

    _stock_class: ClassVar[type[nn.Module]]
    # The forward that it was made with. Other code may patch the class later.
    _own_forward: ClassVar[Any]
    # A converted layer has `_kind`, and a module with a plan has `_options`.
    _kind: ClassVar[LayerKind]
    _options: ClassVar[Any] = None
    # `convert`, for pickles to call. model.py sets it, since importing it here would be a cycle.
    _convert: ClassVar[Callable[..., Any]]
    # The keyword arguments with which `convert` gives this class again.
    _convert_options: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        """Hides the class from the stock one's hook, which may register it or wrap its forward."""
        # A `__deepcopy__` would also be found through a wrapper that passes on unknown attributes,
        # as PEFT's does, whose copy would then be the bare model.
        if not hasattr(cls, "__deepcopy__"):
            vars(copy)["_deepcopy_dispatch"][cls] = Converted._deep_copy

    def __getstate__(self) -> Any:
        state = self._stock_class.__getstate__(self)
        return {key: value for key, value in state.items() if key != PLANS}

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A pickle holds the stock module and a call of `convert`, so it names nothing private."""
        # As a filter, `is_` refuses every layer. Converted children have their own call of
        # `convert`.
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
        twin.__setstate__(copy.deepcopy(Converted.__getstate__(self), memo))
        return twin


def derive(stock: type[nn.Module], forward: Callable[..., Any], **members: Any) -> type[nn.Module]:
    # The names stay, because wrapping policies match on them, and libraries find sources by them.
    members |= {"__module__": stock.__module__, "__qualname__": stock.__qualname__}
    members |= {"forward": forward, "_own_forward": forward, "_stock_class": stock}
    return type(stock.__name__, (Converted, stock), members)


def layer_kinds() -> dict[type[nn.Module], LayerKind]:
    """The classes that are converted, each before its bases."""
    kinds = {stock: kind for library in LIBRARIES for stock, kind in library.layer_kinds().items()}
    # `nn.MultiheadAttention` uses this subclass of `nn.Linear`, which differs only in its name.
    return kinds | dict.fromkeys([NonDynamicallyQuantizableLinear, nn.Linear], LayerKind())


def encoding_of(layer: Any) -> Encoding | None:
    """How to read a converted layer's quantised weight. None for any other module."""
    if isinstance(layer, QuantizedLinear):
        return _PACKED
    is_layer = isinstance(layer, Converted) and layer._options is None
    return layer._kind.encoding if is_layer else None


def holders_in(modules: Iterable[nn.Module]) -> list[Any]:
    """The objects that hold parts of these modules' quantised weights: `Encoding.holders_of`."""
    encodings = ((x, encoding_of(x)) for x in modules)
    return [holder for x, encoding in encodings if encoding for holder in encoding.holders_of(x)]


def _transposed_forward(self: Any, x: Tensor) -> Tensor:
    weight, bias = self.weight, self.bias
    fp8 = wants_fp8(self, x)
    if bias is None or fp8 or type(weight).__name__ == "DTensor":
        return linear(x, weight.t(), bias, fp8=fp8)
    # Backward must save the parameter itself: a view would pin the memory that ZeRO-3 lends it.
    return addmm(bias, x.reshape(-1, x.size(-1)), weight).view(*x.shape[:-1], weight.size(1))


def _linear_forward(self: Any, input: Tensor) -> Tensor:
    return linear(input, self.weight, self.bias, fp8=wants_fp8(self, input))


def _encoded_forward(self: Any, input: Tensor) -> Any:
    encoding = self._kind.encoding
    if encoding.obstacle(self):
        return self._stock_class.forward(self, input)
    return frozen_linear(input, encoding.format, Layer(encoding.weight_of(self), self.bias))


@functools.cache
def layer_class(stock: type[nn.Module]) -> type[nn.Module]:
    if stock is nn.Linear:
        return Linear
    kind = layer_kinds()[stock]
    plain = _transposed_forward if kind.is_transposed else _linear_forward
    forward = kind.forward or (_encoded_forward if kind.encoding else plain)
    return derive(stock, in_place_of(stock.forward)(forward), _kind=kind)


def stock_forward(kind: type[nn.Module]) -> Any:
    """The forward whose source says what a module of this class computes, if there is one."""
    forward = class_forward(kind)
    if not issubclass(kind, Converted):
        return forward
    # A class that torch has put on top may wrap ours.
    own = kind._own_forward
    while forward is not own and is_outermost(forward):
        forward = forward.__wrapped__
    return kind._stock_class.forward if forward is own else forward


def stock_class(kind: type) -> Any:
    return nn.Linear if kind in (Linear, QuantizedLinear) else vars(kind).get("_stock_class", kind)


def is_converted_layer(module: nn.Module) -> bool:
    kind = type(module)
    return kind is not stock_class(kind) and stock_class(kind) in layer_kinds()


def class_owner(module: nn.Module) -> str | None:
    """The part of torch that has put a class of its own on this module, if one has."""
    if parametrize.is_parametrized(module):
        return "a parametrisation"
    bases = {base.__name__ for base in type(module).__mro__ if base.__module__.startswith("torch.")}
    return "FSDP2" if "FSDPModule" in bases else "replicate" if "DDP" in bases else None


def reverted_class(module: nn.Module) -> type[nn.Module]:
    """The class that `revert` gives. A `class_owner`'s class is rebuilt over the stock one."""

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
    setters, previous = forward_setters(module), type(module).forward
    module.__class__ = kind
    # torch 2.11's compiler checks a module's class again only if its attributes were written to.
    vars(module)[PLANS] = None
    del vars(module)[PLANS]
    for setter in setters:
        setter(MethodType(kind.forward, module))
    for library in LIBRARIES:
        library.follow_class(module, previous)
