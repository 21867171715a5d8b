"""A language model's forward, with a detour on which its output layer gives stand-in logits."""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from ..._nn.linear import Linear
from ..._ops.block.nodes import autocast_dtype
from ..._ops.linear import linear
from ..._ops.loss.restored import Origin
from ..._runtime.recomputation import as_in_forward
from ..._runtime.routing import fallback_reason
from ..classes import stock_class
from ..guards import Child, Report, every_module_is_hooked
from ..purity import Binding, Unprovable
from .flow import follow_logits
from .logits import Deferred, Logits, Stored, stored


@dataclass(frozen=True)
class FusedLoss:
    # From the model's child down to the head, and the stock forward of each but the head.
    path: tuple[Child, ...]
    forwards: tuple[Any, ...]
    keeps_logits: bool

    bindings: tuple[Binding, ...]
    loss_modules: tuple[Child, ...]
    loss_functions: tuple[Any, ...]

    def __str__(self) -> str:
        head = ".".join(child.name for child in self.path)
        return f"cross_entropy({head})" + ", without its logits" * (not self.keeps_logits)

    def report(self, model: Any) -> Report:
        yield (
            str(self),
            None if self.holds(model) else "its head is hooked or wrapped, or its loss has changed",
        )

    def holds(self, model: Any) -> bool:
        module = model
        for child in self.path:
            if not child.is_unchanged(module._modules):
                return False
            module = module._modules[child.name]
        for child in self.loss_modules:
            if not child.is_unchanged(model._modules):
                return False
        for binding in self.bindings:
            if not binding.holds():
                return False
        if self.loss_functions and not any(model.loss_function is f for f in self.loss_functions):
            return False
        return not every_module_is_hooked()


def head_of(module: Any) -> nn.Module | None:
    """The output layer, if this is a transformers model that has one and takes labels."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    if not isinstance(module, base):
        return None
    if "labels" not in inspect.signature(type(module).forward).parameters:
        return None
    try:
        head = module.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return None
    return head if any(head is child for child in module.modules()) else None


def recognise_loss(model: nn.Module, keeps_logits: bool) -> FusedLoss:
    """Raises `Unprovable` if its loss cannot be fused."""
    head = head_of(model)
    if type(head) is not Linear:
        raise Unprovable("its output layer is not a converted nn.Linear")
    names = next(name for name, module in model.named_modules() if module is head).split(".")
    modules = [model.get_submodule(".".join(names[:depth])) for depth in range(len(names) + 1)]
    forwards = [stock_class(type(module)).forward for module in modules[:-1]]
    found = follow_logits(list(zip(modules, forwards, names, strict=False)))
    return FusedLoss(
        tuple(Child(n, type(m), type(m).forward) for n, m in zip(names, modules[1:], strict=True)),
        tuple(forwards[1:]),
        keeps_logits,
        tuple(dict.fromkeys(found.bindings)),
        tuple(found.loss_modules),
        tuple(found.loss_functions),
    )


def _stand_in(head: Any, defers: bool, input: Tensor) -> Logits | Tensor:
    is_beside = input.device == head.weight.device
    if input.numel() == 0 or not is_beside or fallback_reason(input, head.weight, head.bias):
        logits: Tensor = head(input)
        return logits
    weight, bias, dtype = head.weight, head.bias, autocast_dtype(input) or input.dtype
    if defers:
        return Deferred(input, weight, bias, dtype)

    def remake(source: Tensor) -> Tensor:
        return linear(source, weight.to(dtype), bias if bias is None else bias.to(dtype))

    # Cast here, so that the head and the loss save one tensor.
    source = input.to(dtype)
    return stored(head(source), None if is_compiling() else Origin(source, remake))


class _Detour:
    """Takes the place of a module on the path. Unlike a hook, it is seen by this call alone."""

    def __init__(self, module: nn.Module, loss: FusedLoss, depth: int, defers: bool) -> None:
        self._detour = module, loss, depth, defers

    def __getattr__(self, name: str) -> Any:
        module, loss, depth, defers = self._detour
        value = getattr(module, name)
        is_next = depth < len(loss.path) and name == loss.path[depth].name
        return _Detour(value, loss, depth + 1, defers) if is_next else value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, loss, depth, defers = self._detour
        if depth == len(loss.path):
            return _stand_in(module, defers, *args, **kwargs)
        return loss.forwards[depth - 1](self, *args, **kwargs)


def _for_the_caller(value: Any) -> Any:
    if isinstance(value, Deferred):
        return None
    return value.tensor() if isinstance(value, Stored) else value


def forward_with_loss(stock: type[nn.Module], loss: FusedLoss) -> Callable[..., Any]:
    followed = stock.forward
    place = list(inspect.signature(followed).parameters).index("labels") - 1
    # transformers' warnings name the class of `self`.
    detour = type(stock.__name__, (_Detour,), {})

    @functools.wraps(followed)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        labels = args[place] if place < len(args) else kwargs.get("labels")
        if labels is None or not as_in_forward(
            self, stock.forward is followed and loss.holds(self)
        ):
            return stock.forward(self, *args, **kwargs)
        defers = self.training and not loss.keeps_logits
        output = followed(detour(self, loss, 0, defers), *args, **kwargs)
        if isinstance(output, tuple):
            return tuple(_for_the_caller(value) for value in output)
        if not isinstance(getattr(output, "logits", None), Logits):
            return output
        return type(output)(**{name: _for_the_caller(value) for name, value in output.items()})

    return forward
