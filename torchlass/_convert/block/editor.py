"""One method while it is being rewritten, and what the rules ask of its statements."""

import ast
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from torch import nn

from ..guards import fusion_of
from ..layers import base_of, is_layer
from ..norms import NormFusion, may_be_a_norm
from ..source.patterns import fill, match, name_of
from ..source.reading import definition_of, parameters_of
from ..stream import STREAM, Stream

Body = list[ast.stmt]
STREAM_CLASS = "torchlass_Stream"


def names_in(nodes: Iterable[ast.AST], context: type = ast.expr_context) -> list[str]:
    every = (part for node in nodes for part in ast.walk(node))
    return [
        part.id for part in every if isinstance(part, ast.Name) and isinstance(part.ctx, context)
    ]


def is_dead(name: str, rest: Body) -> bool:
    """Whether these statements, which end the function, never read what it holds now."""
    for statement in rest:
        if name in names_in([statement], ast.Load) + names_in([statement], ast.Del):
            return False
        if isinstance(statement, ast.Assign):
            if name in names_in(statement.targets, ast.Store):
                return True
        elif any(
            isinstance(n, ast.AugAssign) and name_of(n.target) == name for n in ast.walk(statement)
        ):
            return False
    return True


def child_called(node: ast.AST | None) -> str | None:
    """The name in `self.name(...)`."""
    found = match("self.NAME", node.func) if isinstance(node, ast.Call) else None
    return found["NAME"] if found else None


class Editor:
    def __init__(self, module: nn.Module, function: FunctionType) -> None:
        self.module, self.function = module, function
        self.definition = definition_of(function)
        self.parameters = parameters_of(self.definition)
        self.body = self.definition.body
        # Only `forward` is handed a stream.
        self.stream = fill(STREAM if self.definition.name == "forward" else "None")
        self.steps: dict[str, Any] = {}
        # Those that another step reports for.
        self.unreported: list[Any] = []
        # Calls that look like a step but are not known to be one, and why.
        self.leftovers: list[tuple[str, str]] = []
        # The earliest Branch, the names of its input and its residual, and its place.
        self.first_branch: tuple[Any, str | None, str, int] | None = None
        self._temporaries = 0

    def add(self, step: Any) -> str:
        """Returns the name by which the new code reaches it."""
        self.steps[name := f"torchlass_step_{len(self.steps)}"] = step
        return name

    def steps_in_order(self) -> list[Any]:
        steps = [
            self.steps[name] for name in dict.fromkeys(names_in(self.body)) if name in self.steps
        ]
        return [step for step in steps if step not in self.unreported]

    def temporary(self) -> str:
        self._temporaries += 1
        return f"torchlass_{self._temporaries}"

    def bodies(self, body: Body | None = None) -> Iterator[Body]:
        """The function's, and those of its `if`s."""
        yield (body := self.body if body is None else body)
        for statement in body:
            if isinstance(statement, ast.If):
                yield from self.bodies(statement.body)
                yield from self.bodies(statement.orelse)

    def child(self, name: str | None) -> nn.Module | None:
        return self.module._modules.get(name or "")

    def is_layer(self, name: str | None) -> bool:
        return is_layer(base_of(self.child(name)))

    def is_norm(self, name: str | None) -> bool:
        child = self.child(name)
        return child is not None and (
            isinstance(fusion_of(child), NormFusion) or may_be_a_norm(child)
        )

    def replace(self, body: Body, start: int, end: int, statements: Body) -> None:
        for statement in statements:
            if not hasattr(statement, "lineno"):
                ast.copy_location(statement, body[start])
        body[start:end] = statements

    def compiled(self) -> FunctionType:
        """With the original's globals and line numbers. The steps come to it as cells."""
        original, definition = self.function, self.definition
        arguments, is_forward = definition.args, definition.name == "forward"
        arguments.kwonlyargs += [ast.arg(STREAM)] * is_forward
        arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
        definition.decorator_list = []
        cells = {name: CellType(value) for name, value in self.steps.items()}
        cells[STREAM_CLASS] = CellType(Stream)
        cells |= zip(original.__code__.co_freevars, original.__closure__ or (), strict=True)

        tree: Any = ast.parse(f"def outer({', '.join(cells)}): pass")
        # A function that names itself must find the original.
        tree.body[0].body = [ast.Global([definition.name]), definition]
        code = compile(ast.fix_missing_locations(tree), original.__code__.co_filename, "exec")
        for name in ("outer", definition.name):
            code = next(c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name)
        closure = tuple(cells[name] for name in code.co_freevars)
        function = FunctionType(code, original.__globals__, None, original.__defaults__, closure)
        function.__kwdefaults__ = (original.__kwdefaults__ or {}) | dict.fromkeys(
            [STREAM] * is_forward
        )
        return function
