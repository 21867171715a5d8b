"""A function's syntax tree, shown to be that of the code that runs."""

import ast
import collections
import functools
import inspect
import io
import linecache
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from ..assumptions import Obstacle

_NESTED_CODE = (
    *(ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef),
    *(ast.Global, ast.Nonlocal, ast.Yield, ast.YieldFrom, ast.Await),
)
# These would see the plan's frame, and not the function's.
_SEEING_THE_FRAME = {"locals", "globals", "vars", "eval", "exec", "super", "_getframe"}
# These may change a setting whose name is known only at run time.
_SETTING_ANY_NAME = {"setattr", "delattr", "__setattr__", "__dict__"}
# Functions that do not keep a generator that they are given.
_CONSUMING = {"all", "any", "max", "min", "sum", "prod", "next", "sorted", "join", "extend"}
_CONSUMING |= {"dict", "list", "set", "tuple"}


@dataclass(frozen=True, eq=False)
class Source:
    parameters: ast.arguments
    body: list[ast.stmt]
    lines: list[str]
    code: CodeType

    def standalone_code(self, node: ast.AST) -> CodeType | None:
        """The code of a nested function, if it has no decorator, default or free variable."""
        if not isinstance(node, ast.FunctionDef) or node.decorator_list:
            return None
        if node.args.defaults or any(node.args.kw_defaults):
            return None
        place = node.name, node.lineno, ()
        inner = (each for each in self.code.co_consts if isinstance(each, CodeType))
        return next(
            (x for x in inner if (x.co_name, x.co_firstlineno, x.co_freevars) == place), None
        )

    def quote(self, node: Any) -> str:
        """The first line of a statement, or all of a short one."""
        end = node.lineno if hasattr(node, "body") else node.end_lineno
        return textwrap.shorten(
            " ".join(self.lines[node.lineno - 1 : end]), 100, placeholder=" ..."
        )


def own_parts(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes and all inside them, but for what is inside a function that they define."""
    pending = collections.deque(nodes)
    while pending:
        yield (node := pending.popleft())
        if not isinstance(node, ast.FunctionDef):
            pending += ast.iter_child_nodes(node)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from codes_in(inner)


@functools.lru_cache(maxsize=32)
def _compiled(text: str, by_statement: bool) -> frozenset[CodeType]:
    """All code objects that the text compiles to, whole or else one statement at a time.

    A notebook does the latter, which can give other instructions.
    """
    units: list[Any] = [text]
    if by_statement:
        units = [ast.Module([statement], []) for statement in ast.parse(text).body]
    files = (compile(unit, "", "exec", dont_inherit=True) for unit in units)
    return frozenset(code for file in files for code in codes_in(file))


def _definition(code: CodeType, lines: list[str]) -> tuple[ast.arguments, list[ast.stmt]]:
    if code.co_name == "<lambda>":
        nodes = ast.walk(ast.parse("".join(lines)))
        (found,) = (
            n for n in nodes if isinstance(n, ast.Lambda) and n.lineno == code.co_firstlineno
        )
        return found.args, [ast.copy_location(ast.Return(found.body), found.body)]
    # Only its own lines are parsed, since a model's whole file takes far longer.
    block = inspect.getblock(lines[code.co_firstlineno - 1 :])
    is_indented = block[0][0].isspace()
    tree: Any = ast.parse("if 1:\n" * is_indented + "".join(block)).body[0]
    definition = tree.body[0] if is_indented else tree
    ast.increment_lineno(definition, code.co_firstlineno - 1 - is_indented)
    return definition.args, definition.body


def _name_in(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else getattr(node, "attr", "")


def _is_followable(node: ast.AST, consumed: set[ast.AST]) -> bool:
    name = _name_in(node)
    if name in _SEEING_THE_FRAME or name in _SETTING_ANY_NAME:
        return False
    if isinstance(node, ast.GeneratorExp):
        # It gets copies of its variables, so it must end before they change, and assign to none.
        return node in consumed and not any(isinstance(n, ast.NamedExpr) for n in ast.walk(node))
    return not isinstance(node, _NESTED_CODE)


@functools.lru_cache(maxsize=512)
def _source(code: CodeType, text: str) -> Source | str:
    """The code's source within a file's text, or else the reason why there is none."""
    # `splitlines` would also break at a form feed, which the compiler does not.
    lines = io.StringIO(text).readlines()
    try:
        if not any(code in _compiled(text, by_statement) for by_statement in (False, True)):
            return "has no source, or that has changed since it was imported"
        source = Source(*_definition(code, lines), lines, code)
    except (SyntaxError, ValueError):
        return "has source that cannot be told from its neighbours'"
    for node in (node for statement in source.body for node in ast.walk(statement)):
        # Outside its class, such a name would not be mangled.
        if (name := _name_in(node)).startswith("__") and not name.endswith("__"):
            return f"has `{source.quote(node)}`, which cannot be followed"
    return source


@functools.lru_cache(maxsize=512)
def _unfollowable(source: Source) -> ast.AST | None:
    nodes = [
        node
        for statement in source.body
        for node in own_parts([statement])
        if not source.standalone_code(node)
    ]
    calls = [n for n in nodes if isinstance(n, ast.Call) and _name_in(n.func) in _CONSUMING]
    consumed: set[ast.AST] = {argument for call in calls for argument in call.args}
    unpackings = (n for n in nodes if isinstance(n, ast.Assign))
    consumed |= {n.value for n in unpackings if all(isinstance(t, ast.Tuple) for t in n.targets)}
    return next((node for node in nodes if not _is_followable(node, consumed)), None)


def definition_of(function: Any) -> Source:
    """A function's source, which can be compiled again but may be beyond the reader."""
    if not isinstance(function, FunctionType):
        raise Obstacle(f"{getattr(function, '__name__', 'its forward')} is not written in Python")
    code = function.__code__
    found = _source(code, "".join(linecache.getlines(code.co_filename, function.__globals__)))
    if isinstance(found, str):
        raise Obstacle(f"{function.__qualname__} {found}")
    return found


def source_of(function: Any) -> Source:
    """A function's source. Raises `Obstacle` unless the reader can follow it."""
    source = definition_of(function)
    if (node := _unfollowable(source)) is not None:
        quoted = source.quote(node)
        raise Obstacle(f"{function.__qualname__} has `{quoted}`, which cannot be followed")
    return source
