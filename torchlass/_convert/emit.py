"""Writes a graph out as one Python function, with each resolved step's launch in its place."""

import inspect
import itertools
from collections import defaultdict
from collections.abc import Collection
from inspect import Parameter
from types import FunctionType

from .assumptions import Scope
from .graph import Block, Node, Value
from .site import Launch


class _Writer:
    def __init__(self, scope: Scope, launches: dict[Node, Launch]) -> None:
        self.scope, self.launches, self.line = scope, launches, ""
        numbers = itertools.count()
        self.names: dict[Value, str] = defaultdict(lambda: f"_v{next(numbers)}")

    def name(self, value: Value) -> str:
        return value.code or self.names[value]

    def block(self, block: Block) -> list[str]:
        """A block's lines. Each value is deleted after its last use, to free its memory at once."""
        results = block.owner.outputs if block.owner else ()
        last = {
            value: node
            for node in block.nodes
            for value in node.outputs
            if value._users or node.op != "if"
        }
        for node in block.nodes:
            last.update((value, node) for value in node.reads() if value in last)
        dying = defaultdict(list)
        for value, node in last.items():
            if value not in results and node.op != "return":
                dying[node].append(self.name(value))
        lines = []
        for node in block.nodes:
            lines += self.node(node)
            if dying[node]:
                lines.append(f"del {', '.join(dying[node])}")
        return lines

    def nested(self, block: Block) -> list[str]:
        return [f"    {line}" for line in self.block(block) or ["pass"]]

    def unfused(self, step: Node) -> str:
        """A call of a function that runs the nodes inside a step."""
        made = {value for node in step.walk() for value in node.outputs}
        used = (value for value in step.reads() if value not in made and not value.is_fixed)
        parameters = ", ".join(["self", *dict.fromkeys(map(self.name, used))])
        self.line, results = "", ", ".join(map(self.name, step.outputs))
        lines = [*self.block(step.blocks[0]), f"return {results},"]
        function = self.scope.function("unfused", parameters, [*self.scope.lookups(lines), *lines])
        return f"{self.scope.name_of(function)}({parameters})"

    def node(self, node: Node) -> list[str]:
        inputs, outputs = (list(map(self.name, values)) for values in (node.inputs, node.outputs))
        if node.op == "step" and node not in self.launches:
            return self.block(node.blocks[0])
        if node.op == "step":
            launch = self.launches[node]
            arguments = ", ".join(argument.format(*inputs) for argument in launch.arguments)
            call = f"{self.scope.name_of(launch.run)}({arguments})"
            return [f"# {node.step}", f"{', '.join(outputs)}, = {call} or {self.unfused(node)}"]
        comment = [f"# {node.place.line}"] * (node.place.line != self.line)
        self.line, code = node.place.line, node.code.format(*inputs, outputs=outputs)
        if node.op == "if":
            first, second = map(self.nested, node.blocks)
            return [*comment, f"if {code}:", *first, "else:", *second]
        is_statement = not outputs or "{outputs[" in node.code
        return [*comment, code if is_statement else f"{outputs[0]} = {code}"]


def _keyword_fallback(
    original: FunctionType, parameters: list[Parameter], keywords: Collection[str], scope: Scope
) -> list[str]:
    """Lines that call the original, if one of these keywords is among its `**kwargs`."""
    if not (keywords and parameters and parameters[-1].kind is Parameter.VAR_KEYWORD):
        return []
    test = " or ".join(f"{keyword!r} in {parameters[-1].name}" for keyword in sorted(keywords))
    arguments = (f"{x.name}={x.name}" if x.kind is x.KEYWORD_ONLY else str(x) for x in parameters)
    return [f"if {test}:", f"    return {scope.name_of(original)}(self, {', '.join(arguments)})"]


def emit(
    original: FunctionType,
    body: Block,
    scope: Scope,
    launches: dict[Node, Launch],
    refused: Collection[str] = (),
) -> FunctionType:
    """Writes the graph as a function with the original's signature.

    A call that has a `refused` keyword in its `**kwargs` goes to the original.
    """
    signature = inspect.signature(original, follow_wrapped=False)
    first, *others = (
        parameter.replace(annotation=parameter.empty, default=parameter.empty)
        for parameter in signature.parameters.values()
    )
    parameters = str(inspect.Signature([first.replace(name="self"), *others]))[1:-1]
    lines = _keyword_fallback(original, others, refused, scope) + _Writer(scope, launches).block(
        body
    )
    function = scope.function("forward", parameters, [*scope.lookups(lines), *lines])
    function.__defaults__, function.__kwdefaults__ = original.__defaults__, original.__kwdefaults__
    function.__qualname__ = original.__qualname__
    return function
