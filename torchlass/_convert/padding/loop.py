"""Finds the loop over a stack's blocks, and gives its forward a way around that loop."""

import ast
import copy
import functools
import inspect
import itertools
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from ..assumptions import Obstacle
from ..read.source import codes_in, definition_of
from ..registry import LIBRARIES
from ..wrapping import rewrapped

# The calls are listed only if they may be packed. Otherwise the model's own loop runs.
_DETOUR = """
_torchlass_hidden = _torchlass_run({module}, {hidden}, lambda: [{calls}])
if _torchlass_hidden is None:
    pass
else:
    {hidden} = _torchlass_hidden
"""
_ITERATING = {"enumerate", "zip"}


class Call(NamedTuple):
    """A block, and its arguments after the hidden states."""

    block: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _call(block: Any, /, *args: Any, **kwargs: Any) -> Call:
    return Call(block, args, kwargs)


def _names_in(*nodes: ast.AST) -> list[str]:
    return [part.id for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name)]


def _only_looks_up(*nodes: ast.AST) -> bool:
    kinds = ast.Call, ast.NamedExpr, ast.Starred
    return not any(isinstance(part, kinds) for node in nodes for part in ast.walk(node))


def _detour(loop: ast.For, later: list[ast.stmt], module: str) -> list[ast.stmt] | None:
    """For `for block in self.blocks: x = block(x, ...)`, whose other arguments are just looked up.

    Nothing but the blocks then sees the hidden states, from the first block to the last.
    """
    match loop.body[-1]:
        case ast.Assign(
            [ast.Name(hidden)], ast.Call(ast.Name(block), [ast.Name(given), *args], named)
        ) if given == hidden and not loop.orelse:
            pass
        case _:
            return None
    clauses = [(loop.target, loop.iter)]
    for statement in loop.body[:-1]:
        match statement:
            case ast.Assign([ast.Name() as name], value) if _only_looks_up(value):
                clauses.append((name, ast.List([value])))
            case _:
                return None
    targets = set(_names_in(*(target for target, _ in clauses)))
    # The list of blocks may be gone through twice, so it has to be the module's own.
    callees = [part.func for part in ast.walk(loop.iter) if isinstance(part, ast.Call)]
    if (
        block not in _names_in(loop.target)
        or hidden in _names_in(*args, *named, *itertools.chain(*clauses))
        or not _only_looks_up(*args, *named)
        or not {module, *_ITERATING}.issuperset(_names_in(loop.iter))
        or not all(isinstance(callee, ast.Name) for callee in callees)
        or not targets.isdisjoint(_names_in(*later))
    ):
        return None
    call = ast.unparse(ast.Call(ast.Name("_torchlass_call"), [ast.Name(block), *args], named))
    calls = call + "".join(f" for {ast.unparse(x)} in {ast.unparse(y)}" for x, y in clauses)
    detour: Any = ast.parse(_DETOUR.format(module=module, hidden=hidden, calls=calls))
    for node in ast.walk(detour):
        ast.copy_location(node, loop)
    detour.body[1].body = [loop]
    statements: list[ast.stmt] = detour.body
    return statements


def _rewritten(function: FunctionType, run: Callable[..., Any]) -> FunctionType:
    source, code = definition_of(function), function.__code__
    body, module = copy.deepcopy(source.body), code.co_varnames[0]
    loops = [x for x in body if isinstance(x, ast.For)]
    found = [(x, _detour(x, body[body.index(x) + 1 :], module)) for x in loops]
    loop, detour = next(((x, made) for x, made in found if made), (None, None))
    if loop is None or detour is None:
        where = f": `{source.quote(loops[-1])}`" if loops else ""
        raise Obstacle(f"its forward has no loop that only calls the blocks in turn{where}")
    body[body.index(loop) : body.index(loop) + 1] = detour

    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    cells |= {"_torchlass_run": CellType(run), "_torchlass_call": CellType(_call)}
    for library in LIBRARIES:
        cells |= {name: CellType(x) for name, x in library.mask_makers(function).items()}
    tree: Any = ast.parse(f"def _torchlass_outer({', '.join(cells)}):\n def {code.co_name}(): pass")
    definition = tree.body[0].body[0]
    definition.args, definition.body = source.parameters, body
    codes = codes_in(compile(tree, code.co_filename, "exec", dont_inherit=True))
    new = next(each for each in codes if each.co_name == code.co_name)
    closure = tuple(cells[name] for name in new.co_freevars)
    made = FunctionType(new, function.__globals__, None, function.__defaults__, closure)
    made.__kwdefaults__, made.__qualname__ = function.__kwdefaults__, function.__qualname__
    return made


def _around(wrapper: Any, inner: FunctionType) -> FunctionType:
    if not hasattr(wrapper, "__wrapped__"):
        return inner
    if not any(
        cell.cell_contents is wrapper.__wrapped__
        for cell in getattr(wrapper, "__closure__", None) or ()
    ):
        raise Obstacle("its forward has a decorator that cannot be copied")
    return rewrapped(wrapper, _around(wrapper.__wrapped__, inner))


@functools.cache
def _copy_or_reason(forward: Any, code: CodeType | None, run: Any) -> FunctionType | str:
    """`code` is only a key, since a reload gives the same function new code."""
    try:
        return _around(forward, _rewritten(inspect.unwrap(forward), run))
    except Obstacle as obstacle:
        return str(obstacle)


def with_detour(forward: Any, run: Callable[..., Any]) -> FunctionType:
    """A copy of the forward, with its decorators, that first offers its loop to `run`.

    That takes the module, the hidden states, and a function that lists the calls. It returns the
    last block's result, or None.
    """
    found = _copy_or_reason(forward, getattr(inspect.unwrap(forward), "__code__", None), run)
    if isinstance(found, str):
        raise Obstacle(found)
    return found
