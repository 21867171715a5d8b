"""Adds nodes to a graph, and works out the values that follow from a module's settings.

Such a value is `known`, and its node stays in the graph. Only when a branch or a rule depends on it
does it become an assumption.
"""

import builtins
import contextlib
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any

from torch import Tensor, nn

from ..assumptions import Assumptions, Obstacle, is_literal
from ..graph import Block, Effect, Known, Node, Place, Value
from ..layers import is_layer_or_wrapper
from ..registry import ask
from .writes import Writes

MOST_NODES = 20_000
# A longer loop over numbers stays a loop.
MOST_ITEMS = 64
CONTAINERS = nn.Sequential, nn.ModuleList
_ASKING_ONLY_THE_TYPE = ("is", "is not", "isinstance")


def _is_settled(value: object) -> bool:
    """Whether the forward cannot change the value in place, as it can a list or a tensor."""
    if isinstance(value, tuple):
        return all(map(_is_settled, value))
    is_frozen = isinstance(value, (str, range, frozenset, MappingProxyType, type, *CONTAINERS))
    return is_frozen or not (isinstance(value, Iterable) or hasattr(type(value), "__len__"))


def is_computed(owner: object, name: str) -> bool:
    """Whether looking the attribute up runs code, which must wait for the forward."""
    is_property = isinstance(
        getattr(type(owner), name, None), (property, functools.cached_property)
    )
    return is_property and not ask(lambda library: library.is_setting(owner, name))


def _reader_of(function: FunctionType, name: str) -> FunctionType:
    """`lambda: name`, in the function's scope. torch.compile follows this, but not a bare cell."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if name in cells:
        return FunctionType((lambda: name).__code__, function.__globals__, closure=(cells[name],))
    return FunctionType((lambda: object).__code__.replace(co_names=(name,)), function.__globals__)


class Builder:
    def __init__(self, seen: Assumptions) -> None:
        self.seen, self.block, self.place = seen, Block(), Place((), "")
        # Attributes and globals that the forward assigns to, and objects whose methods it calls.
        # What they hold when a call starts says nothing of what they hold later.
        self.written = Writes()
        self.touched: set[int] = set()
        # A new tensor that was changed in place, and the value that it has had since.
        self.changed_to: dict[Value, Value] = {}
        self._count = self._era = 0

    def add(
        self,
        op: str,
        code: str,
        inputs: Sequence[Value],
        effect: Effect = Effect.NONE,
        keywords: Sequence[str | None] = (),
        outputs: int = 1,
    ) -> Node:
        self._count += 1
        if self._count > MOST_NODES:
            raise Obstacle(f"its forward has over {MOST_NODES} operations")
        node = Node(op, list(inputs), code, effect, self.place, keywords, era=self._era)
        node.outputs += [Value(node) for _ in range(outputs)]
        if effect is Effect.ANY:
            self.give_any_effect(node)
        return self.block.add(node)

    def give_any_effect(self, node: Node) -> None:
        node.effect = Effect.ANY
        self._era += 1
        self.touched.update(id(value.known.value) for value in node.inputs if value.known)

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        outer, self.block = self.block, block
        try:
            yield
        finally:
            self.block = outer

    def constant(self, value: object) -> Value:
        name = self.seen.scope.name_of(value)
        return Value(code=name, known=Known(value, name, True), is_fixed=True)

    def without_literal(self, value: Value) -> Value:
        """Names a constant by a variable, since Python warns of a literal beside `is`."""
        known = value.known
        if not (known and known.is_constant and type(known.value) in (int, float, str)):
            return value
        name = self.seen.scope.variable_of(known.value)
        return Value(code=name, known=Known(known.value, name, True), is_fixed=True)

    def module(self, variable: str) -> Value:
        return Value(
            code=variable, known=Known(self.seen.modules[variable], variable), is_fixed=True
        )

    def child(self, parent: str, name: str) -> Value:
        variable = self.seen.child(parent, name)
        self.seen.require_value(f"type({variable})", type(self.seen.modules[variable]))
        return self.module(variable)

    def fold(
        self, op: str, code: str, inputs: Sequence[Value], keywords: Sequence[str | None] = ()
    ) -> Value:
        """A pure operation, whose result is known if its inputs are."""
        known = [value.known for value in inputs if value.known]
        result = None
        if len(known) == len(inputs) and (
            op in _ASKING_ONLY_THE_TYPE or all(_is_settled(each.value) for each in known)
        ):
            lookup = code.format(*(each.code for each in known))
            # An error is left to be raised when the forward gets there.
            with contextlib.suppress(Exception):
                result = Known(self.seen.peek(lookup), lookup, all(k.is_constant for k in known))
        if result and result.is_constant and is_literal(result.value):
            return self.constant(result.value)
        value = self.add(op, code, inputs, keywords=keywords).output
        value.known = result
        return value

    def pack(self, items: Sequence[tuple[str | None, Value]]) -> Value:
        """Builds a tuple. Each item comes with "*" if it is starred, or else None."""
        stars = [star for star, _ in items]
        code = "(" + "".join(f"{star or ''}{{{i}}}, " for i, star in enumerate(stars)) + ")"
        return self.fold("tuple", code, [value for _, value in items], stars)

    def truth(self, value: Value) -> bool | None:
        """The value's truth, which is then assumed. None if only the running forward knows it."""
        known = value.known
        if known is None or not (is_literal(known.value) or callable(known.value)):
            return None
        if not known.is_constant:
            self.seen.require(known.code if known.value else f"not ({known.code})")
        return bool(known.value)

    def fixed(self, known: Known) -> Any:
        if not known.is_constant:
            self.seen.require_value(known.code, known.value)
        return known.value

    def outer_name(self, function: FunctionType, name: str) -> Value:
        """A global, a builtin, or a variable of an enclosing function."""
        scope, is_free = function.__globals__, name in function.__code__.co_freevars
        if not is_free and name not in scope and hasattr(builtins, name):
            return self.constant(getattr(builtins, name))
        home = sys.modules.get(scope.get("__name__", ""))
        if not is_free and home is not None and vars(home) is scope:
            code = f"{self.seen.scope.name_of(home)}.{name}"
        else:
            code = f"{self.seen.scope.name_of(_reader_of(function, name))}()"
        value = self.add("global", code, []).output
        if name not in self.written:
            with contextlib.suppress(AttributeError, NameError):
                value.known = Known(self.seen.peek(code), code)
        return value

    def attribute(self, owner: Value, name: str) -> Value:
        code, known = f"{{0}}.{name}", owner.known
        if known is None:
            return self.add(f".{name}", code, [owner]).output
        target = known.value
        is_module = isinstance(target, nn.Module)
        if isinstance(target, inspect.Signature) and name == "parameters" and known.is_constant:
            return self.constant(target.parameters)
        if is_layer_or_wrapper(target) and name in ("weight", "bias"):
            return self.add(f".{name}", code, [owner]).output
        if isinstance(target, Tensor):
            is_setting = name == "dtype"
        else:
            is_stable = is_module or isinstance(target, (ModuleType, type))
            is_setting = name not in self.written and (is_stable or id(target) not in self.touched)
            if is_computed(target, name):
                if is_module and isinstance(getattr(type(target), name), property):
                    # It may be a parametrisation, which its class's other modules do not have.
                    self.seen.require(f"{name!r} not in {known.code}._parameters")
                return self.add(f".{name}", code, [owner], Effect.ANY).output
        if is_setting and is_module and owner.code and target._modules.get(name) is not None:
            return self.child(owner.code, name)
        if is_setting and is_module and target._parameters.get(name) is not None:
            # `nn.Module.__getattr__` is slow. If the parameter becomes a plain attribute, as under
            # FSDP1 or pruning, the source is read again.
            self.seen.require(f"{name!r} in {known.code}._parameters")
            code = f"{{0}}._parameters[{name!r}]"
        elif is_setting and is_module and isinstance(getattr(target, name, None), Tensor):
            self.seen.require(f"{name!r} not in {known.code}._parameters")
        value = self.add(f".{name}", code, [owner]).output
        if is_setting:
            with contextlib.suppress(Exception):
                value.known = Known(getattr(target, name), code.format(known.code))
        return value

    def items(self, value: Value) -> list[Value] | None:
        """What iterating over it gives, if that is known."""
        known = value.known
        if value.node and value.node.op == "tuple" and not any(value.node.keywords):
            return list(value.node.inputs)
        if known is None:
            return None
        if value.code and any(
            type(known.value).__iter__ is kind.__iter__
            for kind in CONTAINERS
            if isinstance(known.value, kind)
        ):
            names = self.seen.fix(f"tuple({value.code}._modules)")
            return [self.child(value.code, name) for name in names]
        is_short = isinstance(known.value, (tuple, range)) and not known.value[MOST_ITEMS:]
        if is_short and is_literal(tuple(known.value)):
            if not known.is_constant:
                self.seen.require_value(f"tuple({known.code})", tuple(known.value))
            return [self.constant(item) for item in known.value]
        return None

    def unpack(self, value: Value, stars: Sequence[str]) -> list[Value]:
        """Its items when the forward runs. `stars` has "*" or nothing for each."""
        # What unknown code returns may be a generator.
        effect = value.node.effect if value.node else Effect.NONE
        targets = "".join(f"{star}{{outputs[{i}]}}, " for i, star in enumerate(stars))
        node = self.add("unpack", f"({targets}) = {{0}}", [value], effect, outputs=len(stars))
        # `rows, columns = x.shape` may be there to check the rank.
        node.must_run = True
        return node.outputs

    def item(self, owner: Value, index: Value) -> Value:
        if index.known and type(index.known.value) is int:
            is_container = owner.known and isinstance(owner.known.value, CONTAINERS)
            is_packed = owner.node and owner.node.op == "tuple"
            items = self.items(owner) if is_container or is_packed else None
            if items and -len(items) <= index.known.value < len(items):
                found: Value = items[self.fixed(index.known)]
                return found
        if owner.known and not is_literal(owner.known.value):
            return self.add("getitem", "{0}[{1}]", [owner, index]).output
        return self.fold("getitem", "{0}[{1}]", [owner, index])

    def set_item(self, owner: Value, index: Value, value: Value) -> None:
        """Adds `owner[index] = value`, which is pure if it fills a new and still unused tensor."""
        maker, inputs = owner.node, [owner, index, value]
        is_new = maker and maker.op in ("empty_like", "filled") and maker.block is self.block
        if not is_new or owner._users or owner in inputs[1:] or (maker and maker.effect):
            self.add("setitem", "{0}[{1}] = {2}", inputs, Effect.ANY, outputs=0)
            return
        node = self.add("filled", "{0}[{1}] = {2}; {outputs[0]} = {0}", inputs)
        node.must_run, self.changed_to[owner] = True, node.output
