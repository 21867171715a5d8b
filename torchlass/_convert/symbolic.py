"""Runs a module's forward on symbols, and notes everything that the result depends on.

No weight is read and no hook fires, so it works on meta and sharded models.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._runtime.internals import disable_torch_function, unset_fake_temporarily
from .algebra import ACTIVATION_FORMULAS, Formula, variable
from .layers import is_fusable_layer
from .purity import Binding, Reached, Unprovable, is_literal, require_pure, traceable
from .wrapping import class_forward

INPUT = variable("input")
Path = tuple[str, ...]


def half(packed: Formula, index: int) -> Formula:
    return packed.through(f"half {index}")


def _power(x: Formula, exponent: float) -> Formula:
    if exponent not in (2, 3):
        raise Unprovable(f"it raises to the power {exponent}")
    return x * x if exponent == 2 else x * x * x


def _dropout(x: Formula, p: float = 0.5, training: bool = True) -> Formula:
    if training and p != 0:
        raise Unprovable("it applies dropout itself")
    return x


def _gelu(x: Formula, approximate: str = "none") -> Formula:
    return ACTIVATION_FORMULAS[{"none": "gelu", "tanh": "gelu_tanh"}[approximate]](x)


_ELEMENTWISE: dict[str, Callable[..., Formula]] = {
    "add": lambda x, other: x + other,
    "mul": lambda x, other: x * other,
    "div": lambda x, other: x * (1 / other),
    "pow": _power,
    "tanh": lambda x: x.through("tanh"),
    "erf": lambda x: x.through("erf"),
    "sigmoid": lambda x: x.through("sigmoid"),
    "square": lambda x: x * x,
    "relu": ACTIVATION_FORMULAS["relu"],
    "silu": ACTIVATION_FORMULAS["silu"],
    "gelu": _gelu,
    "dropout": _dropout,
}
_OPERATORS = {
    "__add__": "add",
    "__radd__": "add",
    "__mul__": "mul",
    "__rmul__": "mul",
    "__truediv__": "div",
    "__pow__": "pow",
}


class _CommonDtype:
    """The one dtype of the input and all the weights, whichever it is."""

    def __eq__(self, other: object) -> bool:
        if other is not self:
            raise Unprovable("it depends on a dtype")
        return True

    def __repr__(self) -> str:
        raise Unprovable("it depends on a dtype")


class Symbol(Tensor):
    """A tensor that stands for a formula."""

    formula: Formula


@dataclass(frozen=True)
class ChildCall:
    name: str
    argument: Formula
    result: Formula
    is_inlined: bool


def _refuse(*_: object) -> NoReturn:
    raise Unprovable("it uses a module or a setting in a way that cannot be followed")


class Tracer(TorchFunctionMode):
    """One run of `forward`, with every module in training mode or none."""

    def __init__(self, module: nn.Module, forward: Any, *, training: bool) -> None:
        super().__init__()
        self.calls: list[ChildCall] = []
        self.constants: dict[Path, Any] = {}
        self.children_read: set[str] = set()
        self.iterates_children = False
        self._training = training
        self._reached: Reached = {}
        self._dtype = _CommonDtype()
        self._reads_dtypes = False
        # Tensors whose memory may also be the caller's, a child's or another symbol's.
        self._shared = {INPUT: self._symbol(INPUT)}

        forward = traceable(forward, self._reached)
        with self:
            output = forward(self._stand_in(module, ()), self._shared[INPUT])
        if not isinstance(output, Symbol):
            raise Unprovable("it does not return one tensor")
        self.output = output.formula

    @property
    def inspects_tensors(self) -> bool:
        """Whether the path taken may depend on what the children return."""
        return self._reads_dtypes or isinstance in self._reached

    @property
    def bindings(self) -> tuple[Binding, ...]:
        return tuple(dict.fromkeys(itertools.chain(*self._reached.values())))

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        # A tensor that forward makes for itself could hold a random number.
        if not args or not isinstance(args[0], Symbol):
            raise Unprovable(f"its forward uses `{name}`, which is no part of an MLP")
        return self._apply(_OPERATORS.get(name, name), args[0], args[1:], dict(kwargs or {}))

    def _apply(self, name: str, x: Symbol, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name == "dtype":
            self._reads_dtypes = True
            return self._dtype
        if name == "to" and len(args) == 1 and args[0] is self._dtype and not kwargs:
            return x
        if name == "chunk" and (*args, *kwargs.values()) == (2, -1):
            halves = self._symbol(half(x.formula, 0)), self._symbol(half(x.formula, 1))
            self._share(x, *halves)
            return halves
        if name not in _ELEMENTWISE:
            raise Unprovable(f"its forward uses `{name}`, which is no part of an MLP")
        in_place = kwargs.pop("inplace", False)
        operands = [value.formula if isinstance(value, Symbol) else value for value in args]
        result = _ELEMENTWISE[name](x.formula, *operands, **kwargs)
        if name == "dropout":
            return x
        if not in_place:
            return self._symbol(result)
        if x.formula in self._shared:
            raise Unprovable("it changes a tensor in place whose memory may be shared")
        x.formula = result
        return x

    def _share(self, *symbols: Symbol) -> None:
        for symbol in symbols:
            self._shared.setdefault(symbol.formula, symbol)

    def _symbol(self, formula: Formula) -> Symbol:
        with disable_torch_function(), unset_fake_temporarily():
            symbol = Tensor._make_subclass(Symbol, torch.empty(0, device="meta"))
        symbol.formula = formula
        return symbol

    def _stand_in(self, target: Any, path: Path) -> Any:
        def read(stand_in: Any, name: str) -> Any:
            return self._read(stand_in, target, (*path, name))

        def call(stand_in: Any, *args: Any, **kwargs: Any) -> Symbol:
            if len(path) != 1 or not isinstance(target, nn.Module):
                raise Unprovable(f"it calls {'.'.join(path)}")
            if kwargs or len(args) != 1 or not isinstance(args[0], Symbol):
                raise Unprovable(f"it passes {path[0]} more than one tensor")
            return self._call_child(stand_in, target, path[0], args[0])

        def iterate(_: Any) -> Iterator[Any]:
            if path or type(target).__iter__ is not nn.Sequential.__iter__:
                _refuse()
            self.iterates_children = True
            return (self._stand_in(child, (name,)) for name, child in target._modules.items())

        methods = {"__getattribute__": read, "__call__": call, "__iter__": iterate}
        refused = dict.fromkeys(["__bool__", "__eq__", "__str__", "__repr__"], _refuse)
        return type("StandIn", (), methods | refused)()

    def _read(self, stand_in: Any, owner: Any, path: Path) -> Any:
        name = path[-1]
        if name.startswith("__"):
            _refuse()
        if isinstance(owner, nn.Module):
            if name == "weight" and len(path) == 2 and name in owner._parameters:
                self._reads_dtypes = True
                return self._symbol(variable(path))
            if name == "training":
                self.constants[path] = self._training
                return self._training
        # A property could do anything.
        if isinstance(getattr(type(owner), name, None), property):
            raise Unprovable(f"it reads the property {name}")
        value = getattr(owner, name)
        if is_literal(value):
            self.constants[path] = value
            return value
        if isinstance(value, nn.Module):
            if len(path) != 1:
                raise Unprovable(f"it reaches into {path[0]}")
            self.children_read.add(name)
        elif isinstance(value, MethodType) and value.__self__ is owner:
            return MethodType(self._function(value.__func__, (*path, "__func__")), stand_in)
        elif type(value) is functools.partial:
            # Copies of a model have equal partials, but not the same ones.
            if not is_literal((*value.args, *value.keywords.values())):
                _refuse()
            self._function(value.func, (*path, "func"))
            self.constants[(*path, "args")] = value.args
            self.constants[(*path, "keywords")] = dict(value.keywords)
            return value
        elif callable(value):
            return self._function(value, path)
        elif isinstance(value, (Tensor, list, dict, set)):
            raise Unprovable(f"it depends on {'.'.join(path)}")
        else:
            # A stand-in cannot see `is None`, so the object must stay of its kind.
            self.constants[(*path, "__class__")] = type(value)
        return self._stand_in(value, path)

    def _function(self, function: Any, path: Path) -> Any:
        require_pure(function, self._reached, ".".join(path))
        self.constants[path] = function
        return function

    def _call_child(self, stand_in: Any, child: nn.Module, name: str, x: Symbol) -> Symbol:
        argument = x.formula
        result = self._inline(stand_in, child, x) if _may_be_an_activation(child) else None
        is_inlined = result is not None
        if result is None:
            x.formula = argument
            result = self._opaque_result(child, name, x)
        self.calls.append(ChildCall(name, argument, result.formula, is_inlined))
        return result

    def _opaque_result(self, child: nn.Module, name: str, x: Symbol) -> Symbol:
        """Any child but a layer may change its argument in place, or return it."""
        result = self._symbol(variable((name, len(self.calls))))
        self._share(x)
        if not is_fusable_layer(child):
            # A fusion drops idle arithmetic such as `x * 1`, and would pass the original.
            if self._shared[x.formula] is not x:
                raise Unprovable(f"it passes {name} a copy")
            self._share(result)
        return result

    def _inline(self, stand_in: Any, child: nn.Module, x: Symbol) -> Symbol | None:
        constants, reached = dict(self.constants), dict(self._reached)
        forward: Any = type(child).forward
        try:
            require_pure(forward, self._reached)
            result = forward(stand_in, x)
        except Exception:
            result = None
        if isinstance(result, Symbol):
            return result
        self.constants, self._reached = constants, reached
        return None


def _may_be_an_activation(child: nn.Module) -> bool:
    kind = type(child)
    return (
        kind not in (nn.Dropout, nn.Identity)
        and not (child._parameters or child._buffers or child._modules)
        and isinstance(class_forward(kind), FunctionType)
        and kind.__call__ is nn.Module.__call__
    )
