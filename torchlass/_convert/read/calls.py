"""A call: one of torch's operations, a layer, code that is inlined, or code that stays a call."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from operator import methodcaller
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from ..assumptions import Obstacle, is_literal
from ..classes import stock_forward
from ..graph import Block, Effect, Node, Value, call_arguments
from ..layers import is_fusable_layer, is_layer_or_wrapper
from ..registry import ask
from ..site import require_no_global_hook, require_unhooked
from ..wrapping import class_forward, undecorated
from .builder import Builder, is_computed
from .operations import ARITHMETIC, FOLDABLE, PURE, SIZE_QUERIES, torch_op
from .source import source_of
from .writes import CHILDREN

MOST_DEPTH = 8
# Operations whose result is a new tensor. Dropout is none, since it returns its input when idle.
_MAKING_A_NEW_TENSOR = ARITHMETIC - {"dropout"} | {"layer"}
# If a class inherits these from `nn.Module`, making and calling a module runs only its forward.
_OF_A_NEW_MODULE = "__init__", "__call__"
# A call's argument, after its keyword, "*" or "**", or None if it is positional.
Argument = tuple[str | None, Value]


class Keywords(NamedTuple):
    """What is known of a `**kwargs`, as long as it is only passed on."""

    items: dict[str, Value]
    # A dictionary with the others, and names that are not in that.
    rest: Value | None = None
    absent: frozenset[str] = frozenset()


def call_code(callee: str, keywords: list[str | None], first: int) -> str:
    return f"{callee}({', '.join(call_arguments(keywords, first))})"


def _refuse(function: str, keywords: dict[str, Any]) -> NoReturn:
    raise TypeError(f"{function}() got an unexpected keyword argument {next(iter(keywords))!r}")


def _inner_block(module: nn.Module) -> tuple[str, ...]:
    """The path to a module inside it that has children and is no layer, if there is one."""
    for name, child in module._modules.items():
        if isinstance(child, nn.ModuleList):
            if path := _inner_block(child):
                return name, *path
        elif child is not None and child._modules and not is_layer_or_wrapper(child):
            return (name,)
    return ()


def _may_hold_a_model(function: FunctionType) -> bool:
    """Whether its closure or defaults may hold a model, which inlining it would keep alive."""
    held = [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
    return not all(
        is_literal(value)
        or isinstance(value, (type, ModuleType, BuiltinFunctionType))
        or (isinstance(value, FunctionType) and not value.__closure__)
        for value in (*held, *(function.__defaults__ or ()))
    )


@dataclass
class Calls:
    build: Builder
    # Reads a function's body, given its parameters' values and the variable of its module.
    read_body: Callable[[FunctionType, dict[str, Value], str], Value]
    # Modules that are inlined however deep they are, because a rule needs what is inside them.
    wanted: Collection[nn.Module] = ()
    # Whether code is inlined even if no rule could gain from that.
    inlines_all: bool = False
    inlined: list[str] = field(default_factory=list)
    keywords: dict[Value, Keywords] = field(default_factory=dict)
    _depth: int = 0

    def known_keywords(self, value: Value) -> Keywords | None:
        """What is known of a `**kwargs`. None after any use but `**`, which could change it."""
        for user in value._users:
            uses = zip(user.inputs, user.keywords or [None] * len(user.inputs), strict=True)
            if any(each is value and keyword != "**" for each, keyword in uses):
                return None
        return self.keywords.get(value)

    def method(self, owner: Value, name: str, arguments: list[Argument], caller: str) -> Value:
        """`owner.name(...)`."""
        if owner.known and not isinstance(owner.known.value, (str, tuple, list, dict, set)):
            callee = self.build.attribute(owner, name)
            if not isinstance(owner.known.value, Tensor):
                result = self.call(callee, arguments, caller)
                if result.node and result.node.op == "call":
                    self.build.touched.add(id(owner.known.value))
                return result
        known, key = self.known_keywords(owner), arguments and arguments[0][1].known
        if known and name == "get" and known.rest is None and key and key.is_constant:
            default = arguments[1][1] if len(arguments) > 1 else self.build.constant(None)
            return known.items.get(key.value, default)
        keywords = [keyword for keyword, _ in arguments]
        inputs = [owner, *(value for _, value in arguments)]
        is_tensors = hasattr(Tensor, name)
        is_pure = name in PURE and is_tensors and "out" not in keywords
        op = name if is_tensors or name not in PURE else "method"
        code = call_code(f"{{0}}.{name}", keywords, 1)
        effect = Effect.NONE if is_pure else Effect.ANY
        node = self.build.add(op, code, inputs, effect, [None, *keywords])
        # The owner may be no tensor, and a set's `add` is called for its effect.
        node.must_run = name not in SIZE_QUERIES
        return node.output

    def call(self, callee: Value, arguments: list[Argument], caller: str) -> Value:
        result = (self._known_call if callee.known else self._looked_up)(callee, arguments, caller)
        if result:
            return result
        keywords = [keyword for keyword, _ in arguments]
        inputs = [callee, *(value for _, value in arguments)]
        code = call_code("{0}", keywords, 1)
        return self.build.add("call", code, inputs, Effect.ANY, [None, *keywords]).output

    def _known_call(self, callee: Value, arguments: list[Argument], caller: str) -> Value | None:
        build, seen = self.build, self.build.seen
        known: Any = callee.known
        function = known.value
        if isinstance(function, nn.Module) and callee.code:
            return self._child(callee, callee.code, arguments)
        if name := torch_op(function):
            return self._torch_op(name, build.fixed(known), arguments)
        if any(function is each for each in FOLDABLE):
            return self._foldable(function, arguments)
        if function is getattr and len(arguments) > 1:
            return self._getattr(*(value for _, value in arguments))
        if function is torch.backends.mha.get_fastpath_enabled:
            # It stays a call, which `rules/attention.py` looks for.
            return None
        if type(function) is functools.partial:
            return self._partial(callee, function, arguments, caller)
        if isinstance(function, MethodType):
            owners = [name for name, m in seen.modules.items() if m is function.__self__]
            build.written.add_function(function)
            if not owners:
                return None
            condition = f"{known.code}.__func__ is {seen.scope.name_of(function.__func__)}"
            if known.code != f"{owners[0]}.{function.__name__}":
                # It is kept in an attribute, which could get another module's.
                condition += f" and {known.code}.__self__ is {owners[0]}"
            arguments = [(None, build.module(owners[0])), *arguments]
            return self._try_inlining(function.__func__, arguments, owners[0], condition)
        plain = ask(lambda library: library.function_in(function, known.code, seen, caller))
        if isinstance(plain or function, FunctionType):
            build.written.add_function(plain or function)
            if not (plain or hasattr(function, "__wrapped__")) and _may_hold_a_model(function):
                seen.require_value(f"{known.code}.__code__", function.__code__)
                return None
            condition = f"{known.code} is {seen.scope.name_of(function)}"
            return self._try_inlining(plain or function, arguments, caller, condition)
        return self._processor(callee, arguments, caller)

    def _looked_up(self, callee: Value, arguments: list[Argument], caller: str) -> Value | None:
        """`table[name](...)`, where that is a new module of which only the class matters."""
        node, seen = callee.node, self.build.seen
        table, key = (
            (x.known for x in node.inputs) if node and node.op == "getitem" else (None, None)
        )
        if not (table and key and type(key.value) is str):
            return None
        kind = ask(lambda library: library.class_in(table.value, table.code, key.code, seen))
        if kind is None or any(
            getattr(kind, x) is not getattr(nn.Module, x) for x in _OF_A_NEW_MODULE
        ):
            return None
        condition = f"{seen.scope.name_of(kind)}.forward is {seen.scope.name_of(kind.forward)}"
        return self._try_inlining(kind.forward, [(None, callee), *arguments], caller, condition)

    def _processor(self, callee: Value, arguments: list[Argument], caller: str) -> Value | None:
        """An object that is called with a module, and runs that one's layers, as in diffusers."""
        known: Any = callee.known
        method = getattr(type(known.value), "__call__", None)  # noqa: B004
        has_module = any(x.known and isinstance(x.known.value, nn.Module) for _, x in arguments)
        if not (has_module and isinstance(method, FunctionType)) or _may_hold_a_model(method):
            return None
        if isinstance(known.value, (type, nn.Module)):
            return None
        self.build.written.add_function(known.value.__call__)
        condition = f"type({known.code}).__call__ is {self.build.seen.scope.name_of(method)}"
        return self._try_inlining(method, [(None, callee), *arguments], caller, condition)

    def _torch_op(self, name: str, function: Any, arguments: list[Argument]) -> Value:
        build, given = self.build, {}
        if all(keyword not in (None, "*") for keyword, _ in arguments):
            # Rules take a node's first input for the operation's.
            arguments = sorted(arguments, key=lambda argument: argument[0] != "input")
        keywords, inputs = [k for k, _ in arguments], [value for _, value in arguments]
        if isinstance(function, FunctionType) and not {"*", "**"} & set(keywords):
            positional = inputs[: keywords.count(None)]
            given = dict(zip(inspect.signature(function).parameters, positional, strict=False))
            given |= {keyword: value for keyword, value in arguments if keyword}
        if name == "dropout" and "input" in given:
            flags = [given[key] for key in ("training", "p") if key in given]
            if any(build.truth(flag) is False for flag in flags):
                return given["input"]
        effect = (
            Effect.NONE if name in PURE else Effect.ORDERED if name == "dropout" else Effect.ANY
        )
        target = None
        may_hide_inplace = "*" in keywords and isinstance(function, FunctionType)
        if "out" in keywords or "**" in keywords or may_hide_inplace:
            effect = Effect.ANY
        elif "inplace" in given and build.truth(given["inplace"]) is not False:
            # Changing a new tensor in place is pure, if this is its first use.
            target = given.get("input")
            maker = target and not target._users and target.node
            is_new = maker and maker.op in _MAKING_A_NEW_TENSOR
            if not (is_new and build.truth(given["inplace"])):
                effect, target = Effect.ANY, None
        code = call_code(build.seen.scope.name_of(function), keywords, 0)
        result = build.add(name, code, inputs, effect, keywords).output
        if target is not None:
            build.changed_to[target] = result
        return result

    def _foldable(self, function: Any, arguments: list[Argument]) -> Value | None:
        keywords, inputs = [k for k, _ in arguments], [value for _, value in arguments]
        if any(keywords) or not inputs:
            return None
        first = inputs[0]
        if function is inspect.signature:
            # It is far too slow to be asked again on every call.
            if not (first.known and isinstance(method := first.known.value, MethodType)):
                return None
            self.build.seen.require_value(f"{first.known.code}.__func__", method.__func__)
            return self.build.constant(inspect.signature(method))
        if function is len and first.node and (items := self.build.items(first)) is not None:
            return self.build.constant(len(items))
        if function is hasattr and (name := inputs[-1].known) and isinstance(name.value, str):
            is_property = first.known and is_computed(first.known.value, name.value)
            if is_property or name.value in self.build.written:
                return None
        may_be_generator = not first.known or isinstance(first.known.value, Iterator)
        if function in (tuple, max, min) and len(inputs) == 1 and may_be_generator:
            return None
        code = call_code(self.build.seen.scope.name_of(function), keywords, 0)
        # `tuple(x)` is not `(x,)`, and `math.sqrt` is not torch's.
        is_apart = function is tuple or function.__module__ == "math"
        op = "python " * is_apart + function.__name__
        return self.build.fold(op, code, inputs, keywords)

    def _getattr(self, owner: Value, name: Value, default: Value | None = None) -> Value | None:
        text = name.known and name.known.is_constant and name.known.value
        if not (owner.known and isinstance(text, str) and text.isidentifier()):
            return None
        if default is None:
            return self.build.attribute(owner, text)
        test = self._foldable(hasattr, [(None, owner), (None, name)])
        if test is None or (exists := self.build.truth(test)) is None:
            return None
        return self.build.attribute(owner, text) if exists else default

    def _partial(
        self, callee: Value, partial: Any, arguments: list[Argument], caller: str
    ) -> Value | None:
        """Copies of a model have equal partials, but not the same ones."""
        given = {keyword for keyword, _ in arguments}
        if partial.args or "**" in given or not is_literal(tuple(partial.keywords.values())):
            return None
        build, code = self.build, callee.known and callee.known.code
        build.seen.require(f"not {code}.args")
        keywords = build.seen.fix(f"tuple({code}.keywords.items())")
        bound = [(name, build.constant(value)) for name, value in keywords if name not in given]
        return self.call(build.attribute(callee, "func"), [*arguments, *bound], caller)

    def _is_unhooked(self, variable: str) -> bool:
        try:
            require_no_global_hook(self.build.seen)
            require_unhooked(variable, self.build.seen)
        except Obstacle:
            return False
        return True

    def _are_experts(self, variable: str) -> bool:
        """Whether calling it has no effect, and a step can add to its result."""
        is_known = ask(lambda library: library.experts_in(variable, self.build.seen))
        return is_known is not None and self._is_unhooked(variable)

    def _holds_experts(self, variable: str) -> bool:
        """Whether it has a layer of experts, and neither it nor its inner blocks are hooked.

        Such a module is inlined, so that the experts can add the sum after it. If it were inlined
        with a hook, its parent would lose its whole plan.
        """
        seen, children = self.build.seen, self.build.seen.modules[variable]._modules.items()
        managed = [
            name for name, x in children if x is not None and ask(methodcaller("manages", x))
        ]
        if not any(self._are_experts(seen.child(variable, name)) for name in managed):
            return False
        inner = [seen.child(variable, name) for name, x in children if getattr(x, "_modules", None)]
        return all(map(self._is_unhooked, (variable, *inner)))

    def _child(self, callee: Value, variable: str, arguments: list[Argument]) -> Value | None:
        build, seen = self.build, self.build.seen
        module = seen.modules[variable]
        kind = type(module)
        # The forward itself may have changed it, after the guard was checked.
        if id(module) in build.touched or CHILDREN in build.written:
            return None
        if is_layer_or_wrapper(module):
            if [keyword for keyword, _ in arguments] != [None] or not is_fusable_layer(module):
                return None
            return build.add("layer", "{0}({1})", [callee, arguments[0][1]], Effect.ORDERED).output
        if [keyword for keyword, _ in arguments] == [None] * 3 and self._are_experts(variable):
            inputs = [callee, *(value for _, value in arguments)]
            return build.add("experts", "{0}({1}, {2}, {3})", inputs).output
        if variable == "self" or kind.__call__ is not nn.Module.__call__ or not class_forward(kind):
            return None
        forward, name_of = stock_forward(kind), seen.scope.name_of
        # A deeper child is a block. It has a plan of its own, and may be sharded or compiled alone.
        is_wanted = any(module is each for each in self.wanted)
        if (path := _inner_block(module)) and not (is_wanted or self._holds_experts(variable)):
            inner = functools.reduce(seen.child, path, variable)
            inner_kind = seen.fix(f"type({inner})")
            if inner_forward := class_forward(inner_kind):
                seen.require_value(f"{name_of(inner_kind)}.forward", inner_forward)
            return None
        condition = f"{name_of(kind)}.forward is {name_of(kind.forward)}"
        if hasattr(kind, "_stock_class"):
            condition += f" and {name_of(kind._stock_class)}.forward is {name_of(forward)}"
        arguments = [(None, callee), *arguments]
        result = self._try_inlining(forward, arguments, variable, condition)
        if result is not None:
            self.inlined.append(variable)
        return result

    def _try_inlining(
        self, function: Any, arguments: list[Argument], module: str, condition: str
    ) -> Value | None:
        """Inlines the function if it calls a layer or all of it is understood, or returns None.

        `condition` is the assumption that the call still reaches this function.
        """
        build, trial = self.build, Block()
        inlined, changed_to = list(self.inlined), dict(build.changed_to)
        build.seen.require(condition)
        self._depth += 1
        try:
            if self._depth > MOST_DEPTH:
                raise Obstacle("its calls are nested too deeply")
            function, decorators = undecorated(function)
            if not all(decorator.is_transparent for decorator in decorators):
                raise Obstacle("its forward may be run again in backward")
            for test in filter(None, (decorator.acts_if for decorator in decorators)):
                if build.seen.decide(test.format(module=module)):
                    raise Obstacle("its forward's decorator runs hooks")
            renamed = frozenset[str]().union(*(decorator.renamed for decorator in decorators))
            with build.inside(trial):
                result = self.read_body(function, self._bind(function, arguments, renamed), module)
            if not (self.inlines_all or _is_worth_inlining([*trial.walk()])):
                raise Obstacle("it calls no layer, and part of it is not understood")
        except Obstacle:
            for node in trial.nodes:
                node.discard()
            # The assumptions stay, so that the refusal does not outlast its cause.
            self.inlined, build.changed_to = inlined, changed_to
            return None
        finally:
            self._depth -= 1
        for node in trial.nodes:
            build.block.add(node)
        return result

    def _without_star(self, signature: inspect.Signature, given: list[Argument]) -> list[Argument]:
        """Unpacks a last `*items`, whose length is known if all parameters left are required."""
        keywords, left = [k for k, _ in given], [*signature.parameters.values()][len(given) - 1 :]
        are_needed = all(x.kind is x.POSITIONAL_OR_KEYWORD and x.default is x.empty for x in left)
        if not (left and are_needed) or keywords != [*[None] * (len(given) - 1), "*"]:
            return given
        items = self.build.unpack(given[-1][1], [""] * len(left))
        return [*given[:-1], *((None, item) for item in items)]

    def _bind(
        self, function: Any, arguments: list[Argument], renamed: frozenset[str]
    ) -> dict[str, Value]:
        """Each parameter's value. Keywords that are known only at run time are looked up then."""
        source_of(function)
        build, signature = self.build, inspect.signature(function, follow_wrapped=False)
        arguments = self._without_star(signature, arguments)
        positional = [value for keyword, value in arguments if keyword is None]
        named = {k: value for k, value in arguments if k and k not in ("*", "**")}
        starred = [(keyword, value) for keyword, value in arguments if keyword in ("*", "**")]
        extra = Keywords({})
        if starred:
            extra = self.known_keywords(starred[0][1]) or Keywords({}, starred[0][1])
        kinds = {parameter.kind for parameter in signature.parameters.values()}
        is_open = extra.rest is not None
        if (
            [keyword for keyword, _ in starred] not in ([], ["**"])
            or named.keys() & extra.items.keys()
            or renamed & {*named, *extra.items}
            or (is_open and (inspect.Parameter.POSITIONAL_ONLY in kinds or renamed - extra.absent))
        ):
            raise Obstacle("it is given arguments that are known only at run time")
        try:
            given = signature.bind(*positional, **named, **extra.items).arguments
        except TypeError as error:
            raise Obstacle(f"its arguments do not fit: {error}") from None

        values, is_closed = {}, is_open and inspect.Parameter.VAR_KEYWORD not in kinds
        others = self._dictionary({}, extra.rest, extra.absent) if is_closed else None
        for name, parameter in reversed([*signature.parameters.items()]):
            if parameter.kind is parameter.VAR_KEYWORD:
                absent = extra.absent | set(signature.parameters)
                others = values[name] = self._dictionary(given.get(name, {}), extra.rest, absent)
            elif parameter.kind is parameter.VAR_POSITIONAL:
                values[name] = build.pack([(None, value) for value in given.get(name, ())])
            elif name in given:
                values[name] = given[name]
            elif others is not None and is_open and name not in extra.absent:
                inputs = [others, build.constant(name), build.constant(parameter.default)]
                # The dictionary is this call's own, so taking from it changes nothing else.
                values[name] = build.add("pop", "{0}.pop({1}, {2})", inputs, Effect.ORDERED).output
            else:
                values[name] = build.constant(parameter.default)
        if is_closed and others is not None:
            code = (
                f"{{0}} and {build.seen.scope.name_of(_refuse)}({function.__qualname__!r}, {{0}})"
            )
            build.add("check", code, [others], Effect.ORDERED, outputs=0)
        return values

    def _dictionary(
        self, items: dict[str, Value], rest: Value | None, absent: frozenset[str]
    ) -> Value:
        entries = [f"{name!r}: {{{index}}}" for index, name in enumerate(items)]
        entries += [f"**{{{len(items)}}}"] * (rest is not None)
        inputs, keywords = [*items.values()], [*items]
        if rest is not None:
            inputs, keywords = [*inputs, rest], [*keywords, "**"]
        code = "{{" + ", ".join(entries) + "}}"
        value = self.build.add("dict", code, inputs, keywords=keywords).output
        self.keywords[value] = Keywords(items, rest, absent)
        return value


def _is_worth_inlining(nodes: list[Node]) -> bool:
    has_layer = any(node.op in ("layer", "experts") for node in nodes)
    return has_layer or all(node.effect is not Effect.ANY for node in nodes)
