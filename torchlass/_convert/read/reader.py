"""Walks a function's statements in order, and adds a node for each operation.

A branch that the module's settings decide is followed, and a loop over its children is unrolled.
Any other `if` becomes a node with two blocks. Other constructs are kept as they are, in one node.
"""

import ast
import copy
import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any, NoReturn

from torch import nn

from ..assumptions import RESERVED, Assumptions, Obstacle
from ..graph import Block, Effect, Node, Place, Value
from .builder import Builder
from .calls import Argument, Calls, Keywords
from .operations import OPERATORS
from .sharing import may_share_an_input
from .source import own_parts, source_of

Variables = dict[str, Value]
# The reader's own variables.
_ITERABLE, _CHOICE, _KEPT = "_torchlass_iterable", "_torchlass_choice", "_torchlass_kept"
_SIZES = "_torchlass_sizes"
_ARITHMETIC = (
    *(ast.Name, ast.Constant, ast.Tuple, ast.IfExp, ast.expr_context),
    *(ast.BinOp, ast.operator, ast.UnaryOp, ast.unaryop, ast.BoolOp, ast.boolop),
    *(ast.Compare, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE),
)


@dataclass
class Graph:
    body: Block
    parameters: dict[str, Value]
    seen: Assumptions
    # The variables of the children whose forwards are part of it.
    inlined: list[str]


def read(
    function: FunctionType,
    seen: Assumptions,
    *,
    is_method: bool = True,
    renamed: frozenset[str] = frozenset(),
    wanted: Collection[nn.Module] = (),
    absent: Collection[str] = (),
    inlines_all: bool = False,
) -> Graph:
    """See `Calls` for `wanted` and `inlines_all`.

    `renamed` are keywords that a decorator has taken away, and `absent` parameters will be None.
    """
    build = Builder(seen)
    calls: Calls = Calls(
        build, lambda *inlined: _Frame(calls, *inlined).result(), wanted, inlines_all
    )
    signature = source_of(function).parameters
    if is_method:
        build.written.add_module(seen.modules["self"])
    build.written.add_function(function)
    names = [node.arg for node in ast.iter_child_nodes(signature) if isinstance(node, ast.arg)]
    if taken := next(filter(RESERVED.fullmatch, names), None):
        raise Obstacle(f"a plan needs the name of its parameter {taken}")
    parameters = {
        name: build.constant(None) if name in absent else Value(code=name) for name in names
    }
    if is_method:
        if not (signature.posonlyargs or signature.args) or "self" in names[1:]:
            raise Obstacle("its forward does not take the module first")
        parameters[names[0]] = build.module("self")
    if signature.kwarg:
        others = parameters[signature.kwarg.arg]
        calls.keywords[others] = Keywords({}, others, renamed | set(names))
    frame = _Frame(calls, function, dict(parameters), "self", is_inlined=False)
    frame.statements(frame.source.body)
    build.block.drop_unused()
    return Graph(build.block, parameters, seen, calls.inlined)


def _unbound(name: str) -> NoReturn:
    raise UnboundLocalError(f"cannot access local variable {name!r} before it has a value")


def _names(nodes: Sequence[ast.AST], *contexts: type) -> list[str]:
    parts = [part for node in nodes for part in own_parts([node])]
    # A comprehension's variables are its own.
    own = {n for p in parts if isinstance(p, ast.comprehension) for n in ast.walk(p.target)}
    found = []
    for part in parts:
        match part:
            case ast.Name(name, context) if isinstance(context, contexts) and part not in own:
                found.append(name)
            case ast.FunctionDef(name) if ast.Store in contexts:
                found.append(name)
            case ast.alias(name, alias) if ast.Store in contexts:
                found.append((alias or name).partition(".")[0])
            case (
                ast.MatchAs(name=str(name))
                | ast.MatchStar(name=str(name))
                | ast.MatchMapping(rest=str(name))
            ) if ast.Store in contexts:
                found.append(name)
    return list(dict.fromkeys(found))


def _deleted_in(statement: ast.stmt) -> set[str]:
    """`except ... as name` deletes it too."""
    handlers = (part for part in ast.walk(statement) if isinstance(part, ast.ExceptHandler))
    return {*_names([statement], ast.Del), *(each.name for each in handlers if each.name)}


def _has(nodes: Sequence[ast.AST], *kinds: type) -> bool:
    return any(isinstance(part, kinds) for part in own_parts(nodes))


class _Frame:
    """One function while it is read."""

    def __init__(
        self,
        calls: Calls,
        function: FunctionType,
        variables: Variables,
        module: str,
        is_inlined: bool = True,
    ) -> None:
        self.calls, self.build, self.function, self.module = calls, calls.build, function, module
        self.source, self.variables, self.is_inlined = source_of(function), variables, is_inlined
        self.locals = {*variables, *_names(self.source.body, ast.Store)}
        self.returned: Value | None = None
        # How many `if` nodes are open, and how many of those contain all the rest of the function.
        self.open_branches = self.final_branches = 0
        # IPython's autoreload gives the same function new code.
        seen = self.build.seen
        seen.require_value(f"{seen.scope.name_of(function)}.__code__", function.__code__)

    def result(self) -> Value:
        place = self.build.place
        try:
            return self.result_of(self.start(self.source.body))
        finally:
            self.build.place = place

    def start(self, body: Sequence[ast.stmt]) -> Sequence[ast.stmt]:
        """Reads the statements before any that may end the function, and returns the others.

        If optional arguments keep layers from sharing an input, the statements up to those layers
        are read twice. The first reading is for calls that give none of those arguments.
        """
        build, variables = self.build, dict(self.variables)
        first, inlined = len(build.block.nodes), len(self.calls.inlined)
        changed_to, count, end = dict(build.changed_to), 0, 0
        while count < len(body) and end in (0, count) and not _has([body[count]], ast.Return):
            before = len(build.block.nodes) - first
            if self.statements([body[count]]):
                raise Obstacle(f"it ends in `{build.place.line}`")
            count, nodes = count + 1, build.block.nodes[first:]
            end = count if may_share_an_input(nodes[:before], nodes[before:]) else end
        if not end:
            return body[count:]
        for node in build.block.nodes[first:]:
            node.discard()
        del build.block.nodes[first:], self.calls.inlined[inlined:]
        self.variables, build.changed_to = variables, changed_to
        self.with_and_without_options(body[:end])
        return body[end:]

    def with_and_without_options(self, body: Sequence[ast.stmt]) -> None:
        parameters = inspect.signature(self.function, follow_wrapped=False).parameters
        names = [name for name in _names(body, ast.Load) if name in parameters]
        names = [x for x in names if parameters[x].default is None and not self.name(x).known]
        test = ast.parse(" and ".join(f"{name} is None" for name in names) or "False", mode="eval")

        def without() -> bool:
            self.variables |= dict.fromkeys(names, self.build.constant(None))
            return self.statements(body)

        self.branch(self.expression(test.body), without, lambda: self.statements(body))

    def result_of(self, rest: Sequence[ast.stmt]) -> Value:
        """Reads statements up to a return, and gives the returned value.

        If an `if` may return, the statements after it are read into each of its sides.
        """
        self.final_branches, self.returned = self.open_branches, None
        for index, statement in enumerate(rest):
            if isinstance(statement, ast.If) and _has([statement], ast.Return):
                self.move_to(statement)
                sides = (
                    functools.partial(self.final_side, [*side, *rest[index + 1 :]])
                    for side in (statement.body, statement.orelse)
                )
                return self.choice(self.expression(statement.test), *sides)
            if self.statements([statement]):
                if self.returned is None:
                    raise Obstacle(f"it ends in `{self.build.place.line}`")
                return self.returned
        return self.build.constant(None)

    def final_side(self, rest: Sequence[ast.stmt]) -> Value:
        """Reads one side of such an `if`, and then forgets the variables that it assigned."""
        before = dict(self.variables)
        result, self.variables = self.result_of(rest), before
        return result

    def move_to(self, statement: ast.stmt) -> None:
        path = self.build.seen.scope.path_of(self.module)
        self.build.place = Place(path, self.source.quote(statement))

    def statements(self, body: Sequence[ast.stmt]) -> bool:
        """Reads the statements, and returns whether they end in a return or a raise."""
        for statement in body:
            self.move_to(statement)
            if self.statement(statement):
                return True
        return False

    def statement(self, node: ast.stmt) -> bool:
        build = self.build
        match node:
            case ast.Assign(targets, value):
                result = self.expression(value)
                for target in targets:
                    self.assign(target, result)
            case ast.AnnAssign(target, value=value):
                if value is not None:
                    self.assign(target, self.expression(value))
            case ast.AugAssign(ast.Name(name), operator, value):
                self.variables[name] = self.update(name, operator, value)
            case ast.Expr(value):
                count = len(build.block.nodes)
                maker = self.expression(value).node
                is_last = maker in build.block.nodes[count:][-1:]
                if maker and is_last and maker.output not in build.changed_to.values():
                    # It is there for its effect, as `items.add(x)` is.
                    build.give_any_effect(maker)
            case ast.Return(value):
                self.finish(build.constant(None) if value is None else self.expression(value))
                return True
            case ast.If(test, body, orelse):
                sides = [lambda side=side: self.statements(side) for side in (body, orelse)]
                return self.branch(self.expression(test), *sides)
            case ast.Assert(test, message):
                error = ast.Call(
                    ast.Name("AssertionError", ast.Load()), [message] if message else [], []
                )
                check = ast.If(test, [], [ast.copy_location(ast.Raise(error), node)])
                return self.statement(check) if __debug__ else False
            case ast.For(target, iterable, body, []) if not _has(body, ast.Break, ast.Continue):
                return self.loop(node, target, iterable, body)
            case ast.Delete(targets) if all(isinstance(target, ast.Name) for target in targets):
                for name in _names(targets, ast.Del):
                    self.variables.pop(name, None)
            case ast.ImportFrom() if (imported := self.imported(node)) is not None:
                self.variables |= imported
            case ast.FunctionDef(name) if code := self.source.standalone_code(node):
                self.variables[name] = build.constant(FunctionType(code, self.function.__globals__))
            case ast.Pass():
                pass
            case ast.Raise():
                # Nothing runs after it, so other code may move across the check that it is in.
                self.keep(node, Effect.NONE).must_run = True
                return True
            case _:
                self.keep(node)
        return False

    def imported(self, node: ast.ImportFrom) -> Variables | None:
        """The variables that an import binds, or None if importing them could run code."""
        package = self.function.__globals__.get("__package__") or ""
        if node.level > package.count(".") + bool(package):
            return None
        name = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        home = sys.modules.get(name)
        if home is None or any(each.name not in vars(home) for each in node.names):
            return None
        owner = self.build.constant(home)
        return {x.asname or x.name: self.build.attribute(owner, x.name) for x in node.names}

    def finish(self, value: Value) -> None:
        if not self.is_inlined:
            self.build.add("return", "return {0}", [value], Effect.ANY, outputs=0)
        elif self.open_branches > self.final_branches:
            raise Obstacle(
                f"whether it reaches `{self.build.place.line}` is known only at run time"
            )
        self.returned = value

    def update(self, name: str, operator: ast.operator, operand: ast.expr) -> Value:
        inputs = [self.name(name), self.expression(operand)]
        op, symbol = OPERATORS[type(operator)]
        if inputs[0].known and type(inputs[0].known.value) in (int, float):
            return self.build.fold(op, f"({{0}} {symbol} {{1}})", inputs)
        code = f"{{outputs[0]}} = {{0}}; {{outputs[0]}} {symbol}= {{1}}"
        return self.build.add(f"{op}_", code, inputs, Effect.ANY).output

    def loop(self, node: ast.stmt, target: ast.expr, iterable: ast.expr, body: Any) -> bool:
        self.variables[_ITERABLE] = value = self.expression(iterable)
        items = self.build.items(value)
        if items is None:
            kept = ast.For(target, ast.Name(_ITERABLE, ast.Load()), body, [])
            self.keep(ast.copy_location(kept, node))
        del self.variables[_ITERABLE]
        for item in items or ():
            self.assign(target, item)
            if self.statements(body):
                return True
        return False

    def assign(self, target: ast.expr, value: Value) -> None:
        build = self.build
        match target:
            case ast.Name(name):
                self.variables[name] = value
            case ast.Tuple(parts) | ast.List(parts):
                stars = ["*" * isinstance(part, ast.Starred) for part in parts]
                items = None if any(stars) else build.items(value)
                if items is None or len(items) != len(parts):
                    items = build.unpack(value, stars)
                for part, item in zip(parts, items, strict=True):
                    self.assign(part.value if isinstance(part, ast.Starred) else part, item)
            case ast.Attribute(owner, name):
                inputs = [self.expression(owner), value]
                build.add("setattr", f"{{0}}.{name} = {{1}}", inputs, Effect.ANY, outputs=0)
            case ast.Subscript(owner, index):
                build.set_item(self.expression(owner), self.expression(index), value)

    def branch(self, test: Value, *sides: Callable[[], bool]) -> bool:
        """Reads the side that a known test picks, or else both into an `if` node.

        Each side returns whether it has ended the function, and so does this.
        """
        build = self.build
        if (outcome := build.truth(test)) is not None:
            return sides[not outcome]()
        node = build.add("if", "{0}", [test], outputs=0)
        node.blocks = Block(owner=node), Block(owner=node)
        before, place = self.variables, build.place
        open_ends: list[tuple[Block, Variables]] = []
        # A change in place on one side must not look like the first use of the tensor.
        for value in before.values():
            value._users.append(node)
        self.open_branches += 1
        try:
            for block, side in zip(node.blocks, sides, strict=True):
                self.variables, build.place = dict(before), place
                with build.inside(block):
                    if not side():
                        open_ends.append((block, self.variables))
        finally:
            for value in before.values():
                value._users.remove(node)
        self.open_branches -= 1
        build.place = place
        node.effect = max((inner.effect for inner in node.walk()), default=Effect.NONE)
        self.variables = self.join(node, before, open_ends)
        return not open_ends

    def join(self, node: Node, before: Variables, ends: list[tuple[Block, Variables]]) -> Variables:
        """A variable that a side has assigned to becomes an output of the `if`."""
        joined = {}
        for name in dict.fromkeys(name for _, variables in ends for name in variables):
            values = [variables.get(name) for _, variables in ends]
            if all(value is before.get(name) for value in values):
                joined[name] = before[name]
                continue
            node.outputs.append(output := Value(node))
            for (block, _), value in zip(ends, values, strict=True):
                inputs = [self.current(value) if value else self.build.constant(None)]
                block.add(Node("copy", inputs, "{0}", Effect.NONE, node.place, (), [output]))
            joined[name] = output
        return joined

    def choice(self, test: Value, *sides: Callable[[], Value]) -> Value:
        """The value of whichever side runs."""

        def assigning(side: Callable[[], Value]) -> bool:
            value = side()
            self.variables[_CHOICE] = value
            return False

        self.branch(test, *(lambda side=side: assigning(side) for side in sides))
        return self.variables.pop(_CHOICE)

    def current(self, value: Value) -> Value:
        while value in self.build.changed_to:
            value = self.build.changed_to[value]
        return value

    def name(self, name: str) -> Value:
        if name in self.variables:
            return self.current(self.variables[name])
        if name in self.locals and self.open_branches:
            # The stock code would fail here, so this side is probably never taken.
            code = f"{self.build.seen.scope.name_of(_unbound)}({name!r})"
            return self.build.add("unbound", code, [], Effect.ANY).output
        if name in self.locals:
            raise Obstacle(f"`{self.build.place.line}` uses {name} before it has a value")
        return self.build.outer_name(self.function, name)

    def expression(self, node: ast.expr) -> Value:
        build, evaluate = self.build, self.expression
        match node:
            case ast.Constant(value):
                return build.constant(value)
            case ast.Name(name):
                return self.name(name)
            case ast.NamedExpr(ast.Name(name), value):
                self.variables[name] = result = evaluate(value)
                return result
            case ast.Attribute(owner, name):
                return build.attribute(evaluate(owner), name)
            case ast.Subscript(owner, index):
                return build.item(evaluate(owner), evaluate(index))
            case ast.Slice(lower, upper, step):
                parts = [evaluate(x) if x else build.constant(None) for x in (lower, upper, step)]
                code = f"{build.seen.scope.name_of(slice)}({{0}}, {{1}}, {{2}})"
                return build.add("slice", code, parts).output
            case ast.Tuple(items):
                return build.pack(self.arguments(items, []))
            case ast.List(items):
                packed = build.pack(self.arguments(items, []))
                return build.add("list", "[*{0}]", [packed]).output
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                op, symbol = OPERATORS[type(operator)]
                inputs = [evaluate(left), evaluate(right)]
                if op in ("is", "is not"):
                    inputs = [build.without_literal(value) for value in inputs]
                if op in ("in", "not in") and isinstance(right, ast.List):
                    inputs[1] = inputs[1].node.inputs[0] if inputs[1].node else inputs[1]
                return build.fold(op, f"({{0}} {symbol} {{1}})", inputs)
            case ast.Compare(left, [operator, *others], [ast.Name() | ast.Constant(), *_]):
                middle, *rights = node.comparators
                tests = ast.Compare(left, [operator], [middle]), ast.Compare(middle, others, rights)
                return evaluate(ast.BoolOp(ast.And(), [ast.copy_location(x, node) for x in tests]))
            case ast.ListComp() if (sizes := self.of_sizes(node)) is not None:
                return sizes
            case ast.UnaryOp(operator, operand):
                op, symbol = OPERATORS[type(operator)]
                return build.fold(op, f"({symbol}{{0}})", [evaluate(operand)])
            case ast.IfExp(test, body, orelse):
                return self.choice(evaluate(test), lambda: evaluate(body), lambda: evaluate(orelse))
            case ast.BoolOp(operator, [first, *others]):
                head, rest = evaluate(first), ast.BoolOp(operator, others)
                sides = [lambda: evaluate(rest if others[1:] else others[0]), lambda: head]
                return self.choice(head, *(sides if isinstance(operator, ast.And) else sides[::-1]))
            case ast.Call(ast.Attribute(owner, name), positional, keywords):
                receiver = evaluate(owner)
                return self.calls.method(
                    receiver, name, self.arguments(positional, keywords), self.module
                )
            case ast.Call(callee, positional, keywords):
                function = evaluate(callee)
                return self.calls.call(function, self.arguments(positional, keywords), self.module)
        return self.kept_value(node)

    def kept_value(self, node: ast.expr, effect: Effect = Effect.ANY) -> Value:
        self.keep(ast.copy_location(ast.Assign([ast.Name(_KEPT, ast.Store())], node), node), effect)
        return self.variables.pop(_KEPT)

    def of_sizes(self, node: ast.ListComp) -> Value | None:
        """Keeps a comprehension as a pure node, if it is only arithmetic on a tensor's sizes."""
        copied = copy.deepcopy(node)
        loop, *others = copied.generators
        parts = own_parts([copied.elt, loop.target, *loop.ifs])
        if others or not all(isinstance(part, _ARITHMETIC) for part in parts):
            return None
        sizes = ast.Name(_SIZES, ast.Load())
        match loop.iter:
            case ast.Attribute(_, "shape") as shape:
                loop.iter = sizes
            case ast.Call(ast.Name(name), [ast.Attribute(_, "shape") as shape], []):
                callee = self.name(name).known
                if not (callee and callee.is_constant and callee.value is enumerate):
                    return None
                loop.iter.args = [sizes]
            case _:
                return None
        self.variables[_SIZES] = self.expression(shape)
        result = self.kept_value(copied, Effect.NONE)
        del self.variables[_SIZES]
        return result

    def arguments(self, positional: list[ast.expr], named: list[ast.keyword]) -> list[Argument]:
        found: list[Argument] = []
        for node in positional:
            if isinstance(node, ast.Starred):
                value = self.expression(node.value)
                items = self.build.items(value)
                found += [("*", value)] if items is None else [(None, item) for item in items]
            else:
                found.append((None, self.expression(node)))
        found += [(keyword.arg or "**", self.expression(keyword.value)) for keyword in named]
        return [(keyword, self.current(value)) for keyword, value in found]

    def keep(self, statement: ast.stmt, effect: Effect = Effect.ANY) -> Node:
        """Adds a statement as one opaque node.

        It is compiled as a function of the variables that it uses, in the original's scope.
        """
        if _has([statement], ast.Return):
            raise Obstacle(f"it returns from inside `{self.build.place.line}`")
        original, written = self.function, _names([statement], ast.Store)
        if not _deleted_in(statement).isdisjoint(written):
            raise Obstacle(f"it deletes a variable inside `{self.build.place.line}`")
        used = [n for n in _names([statement], ast.Load, ast.Store, ast.Del) if n in self.variables]
        # A variable that the statement may leave unassigned is None.
        unset = "".join(f"{name} = " for name in written if name not in used)
        results = "".join(f"{name}, " for name in written)
        tree: Any = ast.parse(
            f"def _torchlass_outer({', '.join(original.__code__.co_freevars)}):\n"
            f" def _torchlass_inner({', '.join(used)}): {unset}None; return ({results})"
        )
        tree.body[0].body[0].body.insert(1, statement)
        code = compile(ast.fix_missing_locations(tree), original.__code__.co_filename, "exec")
        for name in ("_torchlass_outer", "_torchlass_inner"):
            code = next(c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name)
        cells = dict(zip(original.__code__.co_freevars, original.__closure__ or (), strict=True))
        closure = tuple(cells[name] for name in code.co_freevars)
        function = FunctionType(code, original.__globals__, original.__name__, None, closure)

        arguments = ", ".join(f"{{{index}}}" for index in range(len(used)))
        call = f"{self.build.seen.scope.name_of(function)}({arguments})"
        inputs = [self.name(name) for name in used]
        targets = "".join(f"{{outputs[{index}]}}, " for index in range(len(written)))
        node = self.build.add("kept", f"({targets}) = {call}", inputs, effect, outputs=len(written))
        self.variables |= zip(written, node.outputs, strict=True)
        return node
