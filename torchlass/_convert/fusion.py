"""A recognised MLP, the conditions under which it holds, and the forward that runs it fused."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as _hooks

from .._ops.activations import torch_activation
from .._ops.mlp import Weights, hidden_layer
from .._runtime.flags import config_prefix
from .._runtime.native import operators
from .._runtime.recomputation import as_in_forward
from .._runtime.routing import fallback_reason
from .purity import Binding

Children = dict[str, Any]
_ABSENT: Weights = (None, None)


@dataclass(frozen=True)
class Child:
    """A child that the fused forward does not call, as it was when the MLP was recognised."""

    name: str
    kind: type[nn.Module]
    forward: Any

    def is_unchanged(self, children: Children) -> bool:
        child: Any = children.get(self.name)
        return (
            type(child) is self.kind
            and self.kind.forward is self.forward
            and not (
                child._forward_hooks
                or child._forward_pre_hooks
                or child._backward_hooks
                or child._backward_pre_hooks
                or "forward" in child.__dict__
            )
        )

    def does_nothing(self, children: Children) -> bool:
        """For an `nn.Identity` or an `nn.Dropout`."""
        child: Any = children.get(self.name)
        return self.is_unchanged(children) and (
            self.kind is nn.Identity or not child.training or child.p == 0
        )


@dataclass(frozen=True)
class Projection:
    """A converted layer, or one half of the outputs of a packed one."""

    child: Child
    is_transposed: bool
    half: int | None = None

    def can_skip(self, children: Children) -> bool:
        """Whether its weights can stand in for a call of the layer."""
        if not self.child.is_unchanged(children):
            return False
        parameters = children[self.child.name]._parameters
        return "weight" in parameters and "bias" in parameters

    def weights(self, children: Children) -> Weights:
        parameters = children[self.child.name]._parameters
        weight = parameters["weight"]
        return weight.t() if self.is_transposed else weight, parameters["bias"]


def _halves(weights: Weights) -> tuple[Weights, Weights]:
    weight, bias = weights
    first, second = weight.chunk(2)
    first_bias, second_bias = (None, None) if bias is None else bias.chunk(2)
    return (first, first_bias), (second, second_bias)


@dataclass(frozen=True, kw_only=True)
class Fusion:
    """`after(activation(gate(x)) * up(x))` or `after(activation(up(x)))`, with `x = before(input)`.

    `before` and `after` are children called in turn. If there is a `down` projection, `after`
    starts with `between` and then `down`.
    """

    before: tuple[str, ...]
    gate: Projection | None
    up: Projection
    activation: str
    after: tuple[str, ...]
    between: tuple[Child, ...]
    down: Projection | None

    # What the trace relied on.
    constants: tuple[tuple[tuple[str, ...], Any], ...]
    bindings: tuple[Binding, ...]
    unchanged: tuple[Child, ...]
    present: tuple[str, ...]
    order: tuple[str, ...] | None
    same_dtype: tuple[str, ...]

    def __str__(self) -> str:
        hidden = f"{self.activation}({(self.gate or self.up).child.name})"
        if self.gate is not None:
            hidden += f" * {self.up.child.name}"
        return hidden if self.down is None else f"{self.down.child.name}({hidden})"

    def holds(self, module: nn.Module, x: Tensor) -> bool:
        children: Children = module._modules
        for child in self.unchanged:
            if not child.is_unchanged(children):
                return False
        for name in self.present:
            if children.get(name) is None:
                return False
        for path, expected in self.constants:
            value: Any = module
            try:
                for name in path:
                    value = getattr(value, name)
            except AttributeError:
                return False
            # torch.compile mistakes a class's __eq__ for the way to compare the class itself.
            if isinstance(expected, type):
                if value is not expected:
                    return False
            elif isinstance(value, Tensor) or value != expected:
                return False
        for binding in self.bindings:
            if not binding.holds():
                return False
        for name in self.same_dtype:
            if children[name].weight.dtype != x.dtype or torch.is_autocast_enabled(x.device.type):
                return False
        return self.order is None or tuple(children) == self.order

    def run(self, module: nn.Module, x: Tensor) -> Tensor | None:
        """None, with nothing run, if this call needs the module's own forward."""
        children: Children = module._modules
        weights = self._kernel_weights(module, x)
        if weights is None or not as_in_forward(module, self.holds(module, x)):
            return None
        if self.before:
            for name in self.before:
                x = children[name](x)
            # A child may have changed a layer, or returned a tensor that has no kernel.
            weights = self._kernel_weights(module, x)

        if weights is None:
            x, rest = self._call_projections(children, x), self.after
        else:
            x, rest = self._run_kernels(x, *weights)
        for name in rest:
            x = children[name](x)
        return x

    def _kernel_weights(
        self, module: nn.Module, x: Tensor
    ) -> tuple[Weights, Weights, Weights] | None:
        """Those of gate, up and down. None if the first two have to be called."""
        children: Children = module._modules
        skips_first = self.up.can_skip(children) and (
            self.gate is None or self.gate.can_skip(children)
        )
        skips_first, skips_down = as_in_forward(module, (skips_first, self._skips_down(children)))
        if not skips_first:
            return None
        up = self.up.weights(children)
        gate = _ABSENT if self.gate is None else self.gate.weights(children)
        down = self.down.weights(children) if self.down is not None and skips_down else _ABSENT
        return None if fallback_reason(x, *up, *gate, *down) else (gate, up, down)

    def _run_kernels(
        self, x: Tensor, gate: Weights, up: Weights, down: Weights
    ) -> tuple[Tensor, tuple[str, ...]]:
        """The result so far, and the children that are still to be called."""
        if self.up.half is not None:
            halves = _halves(up)
            gate, up = halves[1 - self.up.half], halves[self.up.half]
        if down[0] is None:
            return hidden_layer(x, gate, up, self.activation), self.after
        weights, biases = (up[0], gate[0], down[0]), (up[1], gate[1], down[1])
        x = operators().mlp(x, *weights, *biases, None, self.activation, False, config_prefix())
        return x, self.after[len(self.between) + 1 :]

    def _call_projections(self, children: Children, x: Tensor) -> Tensor:
        activate = torch_activation(self.activation)
        first: Tensor = children[(self.gate or self.up).child.name](x)
        if self.gate is None:
            return activate(first)
        if self.up.half is None:
            second: Tensor = children[self.up.child.name](x)
            return activate(first) * second
        halves = first.chunk(2, -1)
        return activate(halves[1 - self.up.half]) * halves[self.up.half]

    def _skips_down(self, children: Children) -> bool:
        for child in self.between:
            if not child.does_nothing(children):
                return False
        return self.down is not None and self.down.can_skip(children)


def every_module_is_hooked() -> bool:
    return bool(
        _hooks._global_forward_hooks
        or _hooks._global_forward_pre_hooks
        or _hooks._global_backward_hooks
        or _hooks._global_backward_pre_hooks
    )


def fused_forward(
    stock: type[nn.Module], fusions: tuple[Fusion, ...], input_name: str
) -> Callable[..., Any]:
    """Runs the first fusion that holds. Training and evaluation may each have their own."""
    traced = stock.forward

    @functools.wraps(traced)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if len(args) + len(kwargs) == 1:
            x = args[0] if args else kwargs.get(input_name)
            may_fuse = stock.forward is traced and not every_module_is_hooked()
            if isinstance(x, Tensor) and as_in_forward(self, may_fuse):
                for fusion in fusions:
                    result = fusion.run(self, x)
                    if result is not None:
                        return result
        return stock.forward(self, *args, **kwargs)

    return forward
