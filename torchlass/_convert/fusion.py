"""A recognised MLP, the conditions under which it holds, and the forward that runs it fused."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .._ops.activations import torch_activation
from .._ops.block.encoded import hidden_of
from .._ops.block.layers import Layer
from .._runtime.recomputation import as_in_forward
from .._runtime.routing import fallback_reason
from . import sealing
from .guards import Children, Report, Trace, every_module_is_hooked, is_idle
from .layers import drops_input, layers_of, obstacle_among
from .stream import STREAM, Hidden, Stream, run_last_layer
from .wrapping import in_place_of


@dataclass(frozen=True)
class Projection:
    """A layer, or one half of the outputs of a packed one."""

    name: str
    half: int | None = None


@dataclass(frozen=True, kw_only=True)
class Fusion:
    """`after(activation(gate(x)) * up(x))` or `after(activation(up(x)))`, with `x = before(input)`.

    `before` and `after` are children called in turn. If there is a `down` projection, `after`
    starts with `between` and then `down`. In a long stack, `later` hidden layers follow.
    """

    before: tuple[str, ...]
    gate: Projection | None
    up: Projection
    activation: str
    after: tuple[str, ...]
    between: tuple[str, ...]
    down: str | None

    trace: Trace
    later: tuple["Fusion", ...] = ()

    def __str__(self) -> str:
        hidden = self.hidden_formula()
        return hidden if self.down is None else f"{self.down}({hidden})"

    def hidden_formula(self) -> str:
        hidden = f"{self.activation}({(self.gate or self.up).name})"
        return hidden if self.gate is None else f"{hidden} * {self.up.name}"

    def first_names(self) -> list[str]:
        is_one = self.gate is None or self.up.half is not None
        return [self.up.name] if is_one else [(self.gate or self.up).name, self.up.name]

    def last_names(self) -> tuple[str, ...]:
        """The children that follow `down`."""
        return self.after[len(self.between) + 1 :]

    def hidden(self, children: Children, x: Tensor) -> Hidden | None:
        """None, with nothing run, if gate and up have to be called."""
        layers = layers_of([children.get(name) for name in self.first_names()], x)
        return None if layers is None else Hidden(x, self.gate_and_up(layers), self.activation)

    def gate_and_up(self, layers: list[Layer]) -> list[Layer]:
        if self.up.half is None:
            return layers
        halves = layers[0].rows([layers[0].weight.size(0) // 2] * 2)
        return [halves[1 - self.up.half], halves[self.up.half]]

    def run(self, module: nn.Module, x: Tensor, stream: Stream | None) -> Tensor | None:
        """None, with nothing run, if this call needs the module's own forward."""
        children: Children = module._modules
        if not as_in_forward(module, self.trace.holds(module, x)):
            return None
        if self.before and (
            fallback_reason(x)
            or not as_in_forward(module, obstacle_among(module, self.first_names()) is None)
        ):
            return None
        for name in self.before:
            x = children[name](x)
        hidden = self.hidden(children, x)
        if hidden is None and not self.before:
            return None
        x = self._finish(module, x, hidden, None if self.later else stream)
        for stage in self.later:
            x = stage._finish(module, x, stage.hidden(children, x), None)
        return x

    def _finish(
        self, module: nn.Module, x: Tensor, hidden: Hidden | None, stream: Stream | None
    ) -> Tensor:
        children: Children = module._modules
        rest = self.after
        is_adjacent = not self.between or all(is_idle(children[name]) for name in self.between)
        if hidden is None:
            # A child has changed a layer, or returned a tensor that has no kernel.
            x = self._call_projections(children, x)
        elif self.down is not None and as_in_forward(module, is_adjacent):
            rest = self.last_names()
            x = run_last_layer(
                children[self.down], hidden, stream, [children[name] for name in rest]
            )
        else:
            x = hidden_of(*hidden)
        for name in () if stream is not None and stream.is_added else rest:
            x = children[name](x)
        return x

    def _call_projections(self, children: Children, x: Tensor) -> Tensor:
        activate = torch_activation(self.activation)
        first: Tensor = children[(self.gate or self.up).name](x)
        if self.gate is None:
            return activate(first)
        if self.up.half is None:
            second: Tensor = children[self.up.name](x)
            return activate(first) * second
        halves = first.chunk(2, -1)
        return activate(halves[1 - self.up.half]) * halves[self.up.half]

    def down_obstacle(self, module: nn.Module) -> str | None:
        """Why the last layer cannot join the first."""
        children: Children = module._modules
        if busy := [name for name in self.between if not is_idle(children[name])]:
            return f"{busy[0]} comes between"
        return (
            obstacle_among(module, [self.down]) if self.down else "no layer follows the activation"
        )

    def report(self, module: nn.Module) -> Report:
        if (obstacle := obstacle_among(module, self.first_names())) or self.down is None:
            yield str(self), obstacle
        elif drops_input(module._modules[self.down]):
            yield str(self), f"the adapter of {self.down} has dropout"
        elif obstacle := self.down_obstacle(module):
            yield from ((self.hidden_formula(), None), (self.down, obstacle))
        else:
            yield str(self), None


@dataclass(frozen=True)
class Mlp:
    """Training and evaluation may each have their own fusion. The first that holds is run."""

    fusions: tuple[Fusion, ...]
    input_name: str
    returns_tuple = False

    def current(self, module: nn.Module, x: Tensor | None = None) -> Fusion | None:
        for fusion in self.fusions:
            if fusion.trace.holds(module, x):
                return fusion
        return None

    def run(self, module: nn.Module, x: Any, stream: Stream | None) -> Tensor | None:
        """None, with nothing run, if no fusion holds."""
        if isinstance(x, Tensor) and as_in_forward(module, not every_module_is_hooked()):
            for fusion in self.fusions:
                result = fusion.run(module, x, stream)
                if result is not None:
                    return result
        return None

    def only_projects(self, module: nn.Module) -> bool:
        fusion = self.current(module)
        is_direct = fusion is not None and not fusion.before and not fusion.trace.same_dtype
        return (
            is_direct
            and fusion is not None
            and obstacle_among(module, fusion.first_names()) is None
        )

    def pending(self, module: nn.Module, x: Any) -> Hidden | None:
        """For one that is nothing but a hidden layer."""
        if fallback_reason(x):
            return None
        for fusion in self.fusions:
            if (
                not fusion.before
                and not (fusion.after or fusion.later)
                and as_in_forward(module, fusion.trace.holds(module, x))
            ):
                return fusion.hidden(module._modules, x)
        return None

    def _obstacle(self, module: nn.Module, fusion: Fusion | None) -> str | None:
        if fusion is None:
            return "its activation is hooked, or its code or settings changed"
        return obstacle_among(module, fusion.first_names())

    def sum_obstacle(self, module: nn.Module) -> str | None:
        fusion = self.current(module)
        if (obstacle := self._obstacle(module, fusion)) or fusion is None:
            return obstacle
        if fusion.later:
            return "that has several hidden layers"
        busy = [name for name in fusion.last_names() if not is_idle(module._modules[name])]
        return fusion.down_obstacle(module) or (f"{busy[0]} comes between" if busy else None)

    def report(self, module: nn.Module) -> Report:
        fusion = self.current(module)
        if fusion is None:
            yield str(self.fusions[0]), self._obstacle(module, fusion)
        else:
            for stage in (fusion, *fusion.later):
                yield from stage.report(module)


def mlp_forward(stock: type[nn.Module], mlp: Mlp) -> Callable[..., Any]:
    traced = stock.forward

    @in_place_of(traced)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        stream = kwargs.pop(STREAM, None)
        if len(args) + len(kwargs) == 1:
            x = args[0] if args else kwargs.get(mlp.input_name)
            if as_in_forward(self, stock.forward is traced):
                result = sealing.call(mlp.run, self, x, stream)
                if result is not None:
                    return result
        return stock.forward(self, *args, **kwargs)

    return forward
